// The library's own traffic and threads stay out of the program's way.
#include <pthread.h>

#include "check.h"

enum { THREADS = 3, ROUNDS = 20, TAG = 5 };

struct Worker {
  int number;
  MPI_Comm bridge, side;
  pthread_t thread;
};

static pthread_barrier_t in_step;

// Only the communicators that they start from tell these threads' calls apart.
static void *join_sides(void *argument) {
  struct Worker *worker = argument;
  for (int round = 0; round < ROUNDS; round++) {
    MPI_Comm both;
    int highest = -1;
    pthread_barrier_wait(&in_step);
    MPI_Intercomm_create(worker->side, 0, worker->bridge, rank % 2 ? 0 : 1, TAG, &both);
    MPI_Allreduce(&worker->number, &highest, 1, MPI_INT, MPI_MAX, both);
    CHECK(highest == worker->number);
    MPI_Comm_free(&both);
  }
  return NULL;
}

static void threads_make_intercommunicators_side_by_side(void) {
  struct Worker workers[THREADS];
  pthread_barrier_init(&in_step, NULL, THREADS);
  for (int at = 0; at < THREADS; at++) {
    workers[at].number = at;
    MPI_Comm_dup(WORLD, &workers[at].bridge);
    MPI_Comm_split(WORLD, rank % 2, rank, &workers[at].side);
  }
  for (int at = 0; at < THREADS; at++) pthread_create(&workers[at].thread, NULL, join_sides, workers + at);
  for (int at = 0; at < THREADS; at++) {
    pthread_join(workers[at].thread, NULL);
    MPI_Comm_free(&workers[at].bridge), MPI_Comm_free(&workers[at].side);
  }
}

static void no_receive_matches_the_making_of_a_communicator(void) {
  int leader = rank % 2 ? 0 : 1, early = 100 + rank, heard[64] = {0}, is_over;
  MPI_Comm side, both, twin, again;
  MPI_Group all;
  MPI_Request any, duplication;
  MPI_Comm_split(WORLD, rank % 2, rank, &side), MPI_Comm_group(WORLD, &all);

  // A message of the program's with the same tag is under way.
  if (rank < 2) MPI_Send(&early, 1, MPI_INT, leader, TAG, WORLD);
  MPI_Intercomm_create(side, 0, WORLD, leader, TAG, &both), MPI_Comm_free(&both);
  if (rank < 2) MPI_Recv(heard, 64, MPI_INT, leader, TAG, WORLD, MPI_STATUS_IGNORE);
  CHECK(rank >= 2 || heard[0] == 100 + leader);

  MPI_Irecv(heard, 64, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &any);
  MPI_Intercomm_create(side, 0, WORLD, leader, TAG, &both);
  MPI_Comm_create_group(WORLD, all, TAG, &again);
  MPI_Comm_idup(WORLD, &twin, &duplication), MPI_Wait(&duplication, MPI_STATUS_IGNORE);
  MPI_Test(&any, &is_over, MPI_STATUS_IGNORE);
  CHECK(!is_over);
  MPI_Cancel(&any), MPI_Wait(&any, MPI_STATUS_IGNORE), MPI_Barrier(WORLD);
  MPI_Comm_free(&both), MPI_Comm_free(&side), MPI_Comm_free(&twin), MPI_Comm_free(&again);
  MPI_Group_free(&all);
}

static void a_freed_receive_goes_on(void) {
  int heard = -1, next = (rank + 1) % size, previous = (rank + size - 1) % size;
  MPI_Request request;
  MPI_Irecv(&heard, 1, MPI_INT, previous, TAG, WORLD, &request), MPI_Request_free(&request);
  MPI_Barrier(WORLD);
  MPI_Send(&rank, 1, MPI_INT, next, TAG, WORLD);
  int second = rank + 50;
  MPI_Sendrecv_replace(&second, 1, MPI_INT, next, TAG, previous, TAG, WORLD, MPI_STATUS_IGNORE);
  for (int tries = 0; tries < 5000 && *(volatile int *)&heard < 0; tries++) usleep(1000);
  CHECK(heard == previous && second == previous + 50);
}

int main(void) {
  start();
  if (size > 1) threads_make_intercommunicators_side_by_side(), no_receive_matches_the_making_of_a_communicator();
  a_freed_receive_goes_on();
  return MPI_Finalize();
}
