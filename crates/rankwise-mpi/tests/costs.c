// What calls cost, counted and never timed. It takes an even number of ranks, which work in pairs.
// With an argument, they share one core.
#define _GNU_SOURCE
#include <dirent.h>
#include <malloc.h>
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include "check.h"

enum { MANY = 10000 };

static int peer;
static MPI_Request requests[MANY];
static __thread long allocations, yields;

void *__libc_malloc(size_t);
void *malloc(size_t bytes) { return allocations++, __libc_malloc(bytes); }
int sched_yield(void) { return yields++, syscall(SYS_sched_yield); }

static int entries(const char *path) {
  DIR *folder = opendir(path);
  int count = -2;
  while (readdir(folder)) count++;
  return closedir(folder), count;
}

static long heap(void) { return mallinfo2().uordblks + mallinfo2().hblkhd; }

static void sum(MPI_Comm comm) {
  int total;
  MPI_Allreduce(&(int){1}, &total, 1, MPI_INT, MPI_SUM, comm);
  CHECK(total == size);
}

static void the_first_broadcast_needs_nothing_of_its_receivers(void) {
  int word = rank;
  if (rank == 1) MPI_Recv(NULL, 0, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
  MPI_Bcast(&word, 1, MPI_INT, 0, WORLD);
  if (rank == 0) MPI_Send(NULL, 0, MPI_INT, 1, 0, WORLD);
  CHECK(word == 0);
}

static void a_root_may_send_from_read_only_memory(void) {
  int bytes = 1 << 20;
  char *data = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (rank == 0) data[bytes - 1] = 7, mprotect(data, bytes, PROT_READ);
  MPI_Bcast(data, bytes, MPI_BYTE, 0, WORLD);
  MPI_Ibcast(data, bytes, MPI_BYTE, 0, WORLD, requests), MPI_Wait(requests, MPI_STATUS_IGNORE);
  CHECK(data[bytes - 1] == 7);
  munmap(data, bytes);
}

static void small_sends_do_not_wait_for_their_receives(void) {
  for (int i = 0; i < 100000; i++) MPI_Send(&i, 1, MPI_INT, peer, 0, WORLD);
  for (int i = 0, heard; i < 100000; i++) {
    MPI_Recv(&heard, 1, MPI_INT, peer, 0, WORLD, MPI_STATUS_IGNORE);
    CHECK(heard == i);
  }
}

// The message is there before the receive is tested, and the progress thread is seldom that quick.
static void one_test_is_enough(void) {
  for (int round = 0; round < 120; round++) {
    MPI_Comm comm;
    int is_over = 1, index;
    MPI_Comm_dup(WORLD, &comm);
    if (rank == 0) MPI_Ssend(&round, 1, MPI_INT, 1, 0, comm);
    if (rank == 1) MPI_Irecv(&index, 1, MPI_INT, 0, 0, comm, requests);
    MPI_Barrier(comm);
    if (rank == 1) {
      MPI_Status status;
      if (round % 5 == 0) MPI_Test(requests, &is_over, &status);
      if (round % 5 == 1) MPI_Testall(1, requests, &is_over, &status);
      if (round % 5 == 2) MPI_Testany(1, requests, &(int){0}, &is_over, &status);
      if (round % 5 == 3) MPI_Testsome(1, requests, &is_over, &(int){0}, &status);
      if (round % 5 == 4) MPI_Request_get_status(requests[0], &is_over, &status);
      MPI_Wait(requests, MPI_STATUS_IGNORE);
    }
    CHECK(is_over);
    MPI_Comm_free(&comm);
  }
}

static void exchange(int polls) {
  double heard;
  MPI_Irecv(&heard, 1, MPI_DOUBLE, peer, 0, WORLD, requests);
  MPI_Isend(&(double){1}, 1, MPI_DOUBLE, peer, 0, WORLD, requests + 1);
  for (int is_over = !polls; !is_over;) MPI_Testall(2, requests, &is_over, MPI_STATUSES_IGNORE);
  if (!polls) MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
}

static void by_waiting(void) { exchange(0); }
static void by_polling(void) { exchange(1); }
static void blocking_sum(void) { sum(WORLD); }

static void started_sum(void) {
  MPI_Iallreduce(MPI_IN_PLACE, &(int){0}, 1, MPI_INT, MPI_SUM, WORLD, requests);
  MPI_Wait(requests, MPI_STATUS_IGNORE);
}

// The fewest, since a call that has to sleep may need more.
static long allocations_of(void (*call)(void)) {
  long fewest = MANY;
  for (int round = 0; round < 300; round++) {
    allocations = 0, call();
    if (round >= 100 && allocations < fewest) fewest = allocations;
  }
  return fewest;
}

static void a_request_takes_at_most_one_allocation(void) {
  CHECK(allocations_of(blocking_sum) == 0 && allocations_of(started_sum) <= 1);
  CHECK(allocations_of(by_waiting) == 1 && allocations_of(by_polling) == 1);
}

static void a_fruitless_call_yields_once(void) {
  static int indices[MANY];
  MPI_Message message;
  int flag;
  for (int i = 0; i < MANY; i++) MPI_Irecv(NULL, 0, MPI_INT, peer, i + 1, WORLD, requests + i);
  for (int way = 0; way < 7; way++) {
    yields = 0;
    for (int round = 0; round < 10; round++) {
      if (way == 0) MPI_Iprobe(MPI_ANY_SOURCE, 0, WORLD, &flag, MPI_STATUS_IGNORE);
      if (way == 1) MPI_Improbe(peer, 0, WORLD, &flag, &message, MPI_STATUS_IGNORE);
      if (way == 2) MPI_Test(requests, &flag, MPI_STATUS_IGNORE);
      if (way == 3) MPI_Request_get_status(requests[0], &flag, MPI_STATUS_IGNORE);
      if (way == 4) MPI_Testall(MANY, requests, &flag, MPI_STATUSES_IGNORE);
      if (way == 5) MPI_Testany(MANY, requests, indices, &flag, MPI_STATUS_IGNORE);
      if (way == 6) MPI_Testsome(MANY, requests, &flag, indices, MPI_STATUSES_IGNORE);
      CHECK(!flag);
    }
    // A contended lock yields too.
    CHECK(yields >= 5 && yields < 100);
  }
  for (int i = 0; i < MANY; i++) MPI_Cancel(requests + i);
  MPI_Waitall(MANY, requests, MPI_STATUSES_IGNORE), MPI_Barrier(WORLD);
}

static void *compute(void *is_wanted) {
  while (__atomic_load_n((int *)is_wanted, __ATOMIC_RELAXED)) {}
  return NULL;
}

// Each yield would cost a whole time slice.
static void beside_a_busy_thread_a_wait_sleeps(void) {
  pthread_t thread;
  int is_wanted = 1;
  pthread_create(&thread, NULL, compute, &is_wanted);
  yields = 0;
  for (int round = 0; round < 2000; round++) sum(WORLD);
  CHECK(yields < 500);
  __atomic_store_n(&is_wanted, 0, __ATOMIC_RELAXED), pthread_join(thread, NULL);
}

static void communicators_are_small(void) {
  static MPI_Comm comms[MANY];
  int descriptors = entries("/proc/self/fd");
  long before = heap();
  for (int i = 0; i < MANY; i++) MPI_Comm_dup(WORLD, comms + i), sum(comms[i]);
  CHECK(heap() - before <= MANY * (16L << 10));
  // A monitor may yet connect to each peer, and of two calls that crossed one closes.
  CHECK(entries("/proc/self/fd") <= descriptors + 2 * size);
  for (int i = 0; i < MANY; i++) MPI_Comm_free(comms + i);
}

static void freed_communicators_leave_nothing(void) {
  long before = 0;
  for (int round = 0; round < 3000; round++) {
    MPI_Comm comm;
    if (round == 500) before = heap();
    MPI_Comm_dup(WORLD, &comm), sum(comm);
    MPI_Sendrecv(NULL, 0, MPI_INT, peer, 0, NULL, 0, MPI_INT, peer, 0, comm, MPI_STATUS_IGNORE);
    MPI_Comm_free(&comm);
  }
  CHECK(heap() - before < 2500 * 100);
}

// Rank 0 has all under way before any other starts.
static void duplications_take_no_thread(void) {
  MPI_Comm comms[20];
  if (rank > 0) MPI_Recv(NULL, 0, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
  for (int i = 0; i < 20; i++) MPI_Comm_idup(WORLD, comms + i, requests + i);
  CHECK(entries("/proc/self/task") <= 4);
  for (int to = 1; rank == 0 && to < size; to++) MPI_Send(NULL, 0, MPI_INT, to, 0, WORLD);
  MPI_Waitall(20, requests, MPI_STATUSES_IGNORE);
  for (int i = 0; i < 20; i++) sum(comms[i]), MPI_Comm_free(comms + i);
}

static void sends_that_no_one_wants_are_no_error(void) {
  MPI_Comm comm;
  MPI_Comm_dup(WORLD, &comm);
  if (rank % 2) MPI_Comm_free(&comm);
  MPI_Barrier(WORLD);
  for (int i = 0; i < MANY && rank % 2 == 0; i++) {
    MPI_Send(&i, 1, MPI_INT, peer, 0, comm);
    MPI_Send(&i, 1, MPI_INT, peer, 0, WORLD);
  }
}

static void use_only_the_first_core(void) {
  cpu_set_t cores;
  int first = 0;
  sched_getaffinity(0, sizeof cores, &cores);
  while (!CPU_ISSET(first, &cores)) first++;
  CPU_ZERO(&cores);
  CPU_SET(first, &cores);
  CHECK(!sched_setaffinity(0, sizeof cores, &cores));
}

int main(int argc, char **argv) {
  (void)argv;
  CHECK(!setrlimit(RLIMIT_NOFILE, &(struct rlimit){1024, 1024}));
  if (argc > 1) use_only_the_first_core();
  start();
  peer = rank ^ 1;
  if (argc > 1) {
    a_fruitless_call_yields_once(), beside_a_busy_thread_a_wait_sleeps();
    return MPI_Finalize();
  }
  the_first_broadcast_needs_nothing_of_its_receivers(), a_root_may_send_from_read_only_memory();
  small_sends_do_not_wait_for_their_receives();
  // Over a network, a barrier may overtake a message, and buffers are allocated.
  if (size == 2) one_test_is_enough(), a_request_takes_at_most_one_allocation();
  freed_communicators_leave_nothing(), communicators_are_small(), duplications_take_no_thread();
  sends_that_no_one_wants_are_no_error();
  return MPI_Finalize();
}
