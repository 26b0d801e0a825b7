// Point-to-point calls round a ring. It must pass on MPICH too.
#include <pthread.h>

#include "check.h"

static int next, previous;

// However it is received, the message is consumed, and nothing is written past the buffer.
static void truncation(int count) {
  int *sent = calloc(count, 4), *room = malloc(4 * count), is_there;
  for (int way = 0; way < 3; way++) {
    MPI_Request send, receive;
    MPI_Message message;
    int code = 0;
    memset(room, -1, 4 * count);
    MPI_Isend(sent, count, MPI_INT, next, 1, WORLD, &send);
    if (way == 0) code = MPI_Recv(room, count / 2, MPI_INT, previous, 1, WORLD, MPI_STATUS_IGNORE);
    if (way == 1) MPI_Irecv(room, count / 2, MPI_INT, previous, 1, WORLD, &receive);
    if (way == 1) code = MPI_Wait(&receive, MPI_STATUS_IGNORE);
    if (way == 2) MPI_Mprobe(previous, 1, WORLD, &message, MPI_STATUS_IGNORE);
    if (way == 2) code = MPI_Mrecv(room, count / 2, MPI_INT, &message, MPI_STATUS_IGNORE);
    CHECK(class_of(code) == MPI_ERR_TRUNCATE && MPI_Wait(&send, MPI_STATUS_IGNORE) == MPI_SUCCESS);
    for (int i = count / 2; i < count; i++) CHECK(room[i] == -1);
  }
  MPI_Barrier(WORLD), MPI_Iprobe(previous, 1, WORLD, &is_there, MPI_STATUS_IGNORE), MPI_Barrier(WORLD);
  CHECK(!is_there);
  free(sent), free(room);
}

static void short_message_in_a_derived_type(void) {
  MPI_Datatype pair = every_other(2);
  MPI_Status status;
  int room[8], count, elements;
  memset(room, -1, sizeof room);
  MPI_Sendrecv((int[]){1, 2, 3}, 3, MPI_INT, next, 2, room, 2, pair, MPI_ANY_SOURCE, 2, WORLD, &status);
  MPI_Get_count(&status, pair, &count), MPI_Get_elements(&status, pair, &elements);
  CHECK(status.MPI_SOURCE == previous && count == MPI_UNDEFINED && elements == 3);
  CHECK(!memcmp(room, (int[]){1, -1, 2, -1, 3, -1, -1, -1}, sizeof room));
}

static void synchronous_send(void) {
  MPI_Request send;
  int is_over;
  MPI_Issend(NULL, 0, MPI_INT, next, 3, WORLD, &send);
  MPI_Probe(previous, 3, WORLD, MPI_STATUS_IGNORE), MPI_Barrier(WORLD);
  MPI_Test(&send, &is_over, MPI_STATUS_IGNORE), MPI_Barrier(WORLD);
  CHECK(!is_over);
  MPI_Recv(NULL, 0, MPI_INT, previous, 3, WORLD, MPI_STATUS_IGNORE), MPI_Wait(&send, MPI_STATUS_IGNORE);
}

// Each rank sends before any receives, and then overwrites what it has sent.
static void buffered_send(int count) {
  int bytes = 4 * count + MPI_BSEND_OVERHEAD, *data = calloc(count, 8);
  void *buffer = malloc(bytes);
  MPI_Buffer_attach(buffer, bytes);
  CHECK(class_of(MPI_Bsend(data, 2 * count, MPI_INT, next, 4, WORLD)) == MPI_ERR_BUFFER);
  data[count - 1] = rank;
  MPI_Bsend(data, count, MPI_INT, next, 4, WORLD);
  data[count - 1] = -1;
  MPI_Recv(data, count, MPI_INT, previous, 4, WORLD, MPI_STATUS_IGNORE);
  CHECK(data[count - 1] == previous);
  MPI_Buffer_detach(&buffer, &bytes), free(buffer), free(data);
}

static void freed_requests_go_on(void) {
  MPI_Datatype pair = every_other(2);
  MPI_Request request;
  static volatile int room[4];
  MPI_Irecv((int *)room, 1, pair, previous, 5, WORLD, &request), MPI_Request_free(&request);
  MPI_Barrier(WORLD), MPI_Ssend((int[]){7, 8}, 2, MPI_INT, next, 5, WORLD);
  for (int flag; room[2] != 8; usleep(100)) MPI_Iprobe(previous, 5, WORLD, &flag, MPI_STATUS_IGNORE);
}

// A receive stays pending when its sender has freed the communicator.
static void cancellation(void) {
  MPI_Comm twin;
  MPI_Request receive;
  MPI_Status status;
  int flag;
  MPI_Comm_dup(WORLD, &twin), MPI_Barrier(twin);
  if (rank == 0) MPI_Irecv(NULL, 0, MPI_INT, next, 6, twin, &receive), usleep(200000);
  if (rank == 0) CHECK(!MPI_Iprobe(next, 6, twin, &flag, &status) && !flag);
  if (rank == 0) CHECK(!MPI_Test(&receive, &flag, &status) && !flag);
  if (rank == 0) MPI_Cancel(&receive), MPI_Wait(&receive, &status), MPI_Test_cancelled(&status, &flag);
  CHECK(rank || flag);
  MPI_Comm_free(&twin);
}

static void *converse(void *handle) {
  MPI_Comm comm = *(MPI_Comm *)handle;
  for (int round = 0; round < 50; round++) {
    MPI_Request requests[2];
    int heard, index, sum;
    MPI_Irecv(&heard, 1, MPI_INT, previous, MPI_ANY_TAG, comm, requests);
    MPI_Issend(&round, 1, MPI_INT, next, round, comm, requests + 1);
    do MPI_Waitany(2, requests, &index, MPI_STATUS_IGNORE);
    while (index != MPI_UNDEFINED);
    MPI_Allreduce(&heard, &sum, 1, MPI_INT, MPI_SUM, comm);
    CHECK(sum == size * round);
  }
  return NULL;
}

static void threads(void) {
  MPI_Comm comms[3];
  pthread_t threads[3];
  for (int i = 0; i < 3; i++) MPI_Comm_dup(WORLD, comms + i), pthread_create(threads + i, NULL, converse, comms + i);
  for (int i = 0; i < 3; i++) pthread_join(threads[i], NULL);
}

// A rank that frees a communicator waits for no one, and leaves the others' calls on it alone.
static void freeing_is_local(void) {
  MPI_Comm comm;
  MPI_Request send, receive;
  int heard = -1, is_over;
  MPI_Comm_dup(WORLD, &comm);
  MPI_Isend(&rank, 1, MPI_INT, next, 0, comm, &send), MPI_Recv_init(&heard, 1, MPI_INT, previous, 0, comm, &receive);
  MPI_Comm_free(&comm), MPI_Test(&send, &is_over, MPI_STATUS_IGNORE), MPI_Barrier(WORLD);
  MPI_Start(&receive), MPI_Wait(&receive, MPI_STATUS_IGNORE), MPI_Wait(&send, MPI_STATUS_IGNORE);
  MPI_Request_free(&receive);
  CHECK(heard == previous);

  MPI_Comm_dup(WORLD, &comm), MPI_Barrier(comm);
  if (rank == 0) {
    MPI_Irecv(&heard, 1, MPI_INT, MPI_ANY_SOURCE, 0, comm, &receive), usleep(300000);
    MPI_Send(&size, 1, MPI_INT, 0, 0, comm), MPI_Wait(&receive, MPI_STATUS_IGNORE);
    CHECK(heard == size);
  }
  MPI_Comm_free(&comm);
}

// What a rank has sent outlives its freeing, and what it is sent afterwards does no harm.
static void freeing_early(int count) {
  MPI_Comm comm;
  MPI_Comm_dup(WORLD, &comm);
  if (rank == 0)
    for (int i = 0; i < count; i++) MPI_Send(&i, 1, MPI_INT, size - 1, 0, comm);
  if (rank < size - 1) MPI_Comm_free(&comm);
  MPI_Barrier(WORLD);
  if (rank < size - 1) return;
  for (int i = 0, heard; i < count; i++) {
    MPI_Recv(&heard, 1, MPI_INT, 0, 0, comm, MPI_STATUS_IGNORE);
    CHECK(heard == i);
  }
  MPI_Comm_free(&comm);
}

static void a_buffered_send_outlives_its_communicator(int count) {
  int bytes = 4 * count + MPI_BSEND_OVERHEAD, *data = calloc(count, 4);
  void *buffer = malloc(bytes);
  MPI_Comm comm;
  MPI_Buffer_attach(buffer, bytes), MPI_Comm_dup(WORLD, &comm);
  if (rank == 0) data[count - 1] = 7, MPI_Bsend(data, count, MPI_INT, size - 1, 0, comm);
  if (rank < size - 1) MPI_Comm_free(&comm);
  MPI_Barrier(WORLD);
  if (rank == size - 1) MPI_Recv(data, count, MPI_INT, 0, 0, comm, MPI_STATUS_IGNORE), MPI_Comm_free(&comm);
  CHECK(rank < size - 1 || data[count - 1] == 7);
  MPI_Buffer_detach(&buffer, &bytes), free(buffer), free(data);
}

static void duplication_ends_like_any_request(void) {
  for (int way = 0; way < 4; way++) {
    MPI_Comm grid, twin;
    MPI_Request requests[2];
    int index, is_over = 0, heard[2];
    MPI_Cart_create(WORLD, 1, &size, (int[]){1}, 0, &grid);
    MPI_Irecv(NULL, 0, MPI_INT, previous, 7, WORLD, requests);
    MPI_Comm_idup(grid, &twin, requests + 1), MPI_Comm_free(&grid);
    while (way == 0 && !is_over) MPI_Test(requests + 1, &is_over, MPI_STATUS_IGNORE);
    while (way == 1 && !is_over) MPI_Request_get_status(requests[1], &is_over, MPI_STATUS_IGNORE);
    while (way == 2 && !is_over) MPI_Testany(2, requests, &index, &is_over, MPI_STATUS_IGNORE);
    if (way == 3) MPI_Waitany(2, requests, &index, MPI_STATUS_IGNORE);
    CHECK(way < 2 || index == 1);
    MPI_Neighbor_allgather(&rank, 1, MPI_INT, heard, 1, MPI_INT, twin), MPI_Barrier(twin);
    CHECK(heard[0] == previous && heard[1] == next);
    MPI_Send(NULL, 0, MPI_INT, next, 7, WORLD), MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    MPI_Comm_free(&twin);
  }
}

static int query(void *state, MPI_Status *status) { return (void)state, MPI_Status_set_cancelled(status, 0); }
static int release(void *state) { return ++*(int *)state, MPI_SUCCESS; }
static int ignore(void *state, int is_complete) { return (void)state, (void)is_complete, MPI_SUCCESS; }
static void *complete_later(void *request) { return usleep(20000), MPI_Grequest_complete(*(MPI_Request *)request), NULL; }

static void another_thread_ends_a_wait(void) {
  MPI_Request requests[2];
  pthread_t thread;
  int index, releases = 0;
  MPI_Irecv(NULL, 0, MPI_INT, previous, 8, WORLD, requests);
  MPI_Grequest_start(query, release, ignore, &releases, requests + 1);
  pthread_create(&thread, NULL, complete_later, &(MPI_Request){requests[1]});
  MPI_Waitany(2, requests, &index, MPI_STATUS_IGNORE), pthread_join(thread, NULL);
  CHECK(index == 1 && releases == 1);
  MPI_Cancel(requests), MPI_Wait(requests, MPI_STATUS_IGNORE);
}

// Their handles may be the same, and each still ends by itself.
static void sends_that_are_over_at_once(void) {
  MPI_Request requests[5];
  int flag, count, indices[5];
  for (int round = 0; round < 3; round++) {
    for (int i = 0; i < 5; i++) MPI_Isend(&rank, 1, MPI_INT, next, 9, WORLD, requests + i);
    for (int i = 0; i < 5; i++) MPI_Recv(&flag, 1, MPI_INT, previous, 9, WORLD, MPI_STATUS_IGNORE);
    for (flag = 0; !flag;) MPI_Request_get_status(requests[0], &flag, MPI_STATUS_IGNORE);
    CHECK(requests[0] != MPI_REQUEST_NULL && MPI_Request_fromint(MPI_Request_toint(requests[0])) == requests[0]);
    MPI_Request_free(requests), MPI_Wait(requests + 1, MPI_STATUS_IGNORE);
    MPI_Waitany(5, requests, indices, MPI_STATUS_IGNORE);
    CHECK(indices[0] >= 2 && requests[indices[0]] == MPI_REQUEST_NULL);
    for (int left = 2; left; left -= count) {
      MPI_Waitsome(5, requests, &count, indices, MPI_STATUSES_IGNORE);
      CHECK(count >= 1 && count <= left);
    }
    for (int i = 0; i < 5; i++) CHECK(requests[i] == MPI_REQUEST_NULL);
  }
}

// By now the thread's own variables have been destroyed.
static void at_exit(void) { freeing_is_local(), MPI_Finalize(); }

int main(void) {
  start();
  next = (rank + 1) % size, previous = (rank + size - 1) % size;
  MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN), MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
  truncation(6), truncation(1 << 20), buffered_send(1 << 20);
  MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
  short_message_in_a_derived_type(), synchronous_send(), freed_requests_go_on(), cancellation(), threads();
  freeing_early(1), freeing_early(3000), a_buffered_send_outlives_its_communicator(1 << 18);
  duplication_ends_like_any_request(), another_thread_ends_a_wait(), sends_that_are_over_at_once();
  return atexit(at_exit);
}
