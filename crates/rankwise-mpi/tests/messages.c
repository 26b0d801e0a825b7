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

static void *converse(void *comm) {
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
  for (int i = 0; i < 3; i++) MPI_Comm_dup(WORLD, comms + i), pthread_create(threads + i, NULL, converse, comms[i]);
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

// By now the thread's own variables have been destroyed.
static void at_exit(void) { freeing_is_local(), MPI_Finalize(); }

int main(void) {
  start();
  next = (rank + 1) % size, previous = (rank + size - 1) % size;
  MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN), MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
  truncation(6), truncation(1 << 20), buffered_send(1 << 20);
  MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
  short_message_in_a_derived_type(), synchronous_send(), freed_requests_go_on(), cancellation(), threads();
  return atexit(at_exit);
}
