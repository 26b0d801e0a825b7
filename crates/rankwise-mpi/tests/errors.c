// What goes wrong, on two ranks. The argument names a way to end the job; without one it goes on.
#include <signal.h>

#include "check.h"

#define FAILS(class, call) (heard = 0, CHECK(class_of(call) == MPI_ERR_##class), CHECK(class_of(heard) == MPI_ERR_##class))

static int heard, barriers;
static MPI_Comm culprit;

static void hear(MPI_Comm *comm, int *code, ...) { culprit = *comm, heard = *code; }

// As a profiling tool would.
int MPI_Barrier(MPI_Comm comm) { return barriers++, PMPI_Barrier(comm); }

static int says(const char *words) {
  char text[MPI_MAX_ERROR_STRING];
  MPI_Error_string(heard, text, &(int){0});
  return strstr(text, words) || (fprintf(stderr, "%s\n", text), 0);
}

static void bad_arguments(void) {
  int word = 0;
  MPI_Comm twin, stale;
  MPI_Datatype loose;
  MPI_Request request = (MPI_Request)(intptr_t)&word;
  MPI_Comm_dup(WORLD, &twin), stale = twin, MPI_Comm_free(&twin);
  MPI_Type_contiguous(2, MPI_INT, &loose);
  FAILS(COMM, MPI_Send(&word, 1, MPI_INT, 0, 0, stale));
  FAILS(COMM, MPI_Send(&word, 1, MPI_INT, 0, 0, (MPI_Comm)loose));
  CHECK(culprit == MPI_COMM_SELF);
  FAILS(TYPE, MPI_Send(&word, 1, loose, 0, 0, WORLD));
  FAILS(TYPE, MPI_Send(&word, 1, (MPI_Datatype)(intptr_t)&word, 0, 0, WORLD));
  FAILS(COUNT, MPI_Send(&word, -1, MPI_INT, 0, 0, WORLD));
  FAILS(COUNT, MPI_Send_c(&word, INT64_MAX, MPI_INT, 0, 0, WORLD));
  FAILS(BUFFER, MPI_Send(NULL, 1, MPI_INT, 0, 0, WORLD));
  FAILS(BUFFER, MPI_Bcast(MPI_IN_PLACE, 1, MPI_INT, 0, WORLD));
  FAILS(TAG, MPI_Send(&word, 1, MPI_INT, 0, MPI_ANY_TAG, WORLD));
  FAILS(RANK, MPI_Recv(&word, 1, MPI_INT, 2, 0, WORLD, MPI_STATUS_IGNORE));
  CHECK(culprit == WORLD && says("MPI_Recv: there is no rank 2 among 2"));
  FAILS(ROOT, MPI_Bcast(&word, 1, MPI_INT, -7, WORLD));
  FAILS(OP, MPI_Allreduce(MPI_IN_PLACE, &word, 1, MPI_FLOAT, MPI_BAND, WORLD));
  FAILS(OP, MPI_Allreduce(MPI_IN_PLACE, &word, 1, MPI_INT, MPI_OP_NULL, WORLD));
  FAILS(REQUEST, MPI_Wait(&request, MPI_STATUS_IGNORE));
  MPI_Request first, copy, second;
  MPI_Irecv(NULL, 0, MPI_INT, MPI_PROC_NULL, 0, WORLD, &first), copy = first, MPI_Wait(&first, MPI_STATUS_IGNORE);
  MPI_Irecv(NULL, 0, MPI_INT, MPI_PROC_NULL, 0, WORLD, &second);
  FAILS(REQUEST, MPI_Wait(&copy, MPI_STATUS_IGNORE));
  CHECK(MPI_Request_fromint(MPI_Request_toint(second)) == second && !MPI_Wait(&second, MPI_STATUS_IGNORE));
  FAILS(ARG, MPI_Comm_rank(WORLD, NULL));
  twin = WORLD;
  FAILS(DIMS, MPI_Cart_create(WORLD, 1, &(int){3}, &word, 0, &twin));
  CHECK(twin == MPI_COMM_NULL);
  FAILS(TOPOLOGY, MPI_Cartdim_get(WORLD, &word));
  FAILS(VALUE_TOO_LARGE, MPI_Type_vector_c(INT64_MAX, 2, 2, MPI_INT, &loose));
  FAILS(UNSUPPORTED_OPERATION, MPI_Comm_accept("port", MPI_INFO_NULL, 0, WORLD, &twin));
  CHECK(culprit == WORLD && says("spawning and connecting"));
  FAILS(UNSUPPORTED_OPERATION, MPI_Psend_init(&word, 1, 1, MPI_INT, 0, 0, WORLD, MPI_INFO_NULL, &request));
  CHECK(culprit == WORLD && MPI_Barrier(WORLD) == MPI_SUCCESS && barriers == 1);
}

static void error_in_status(void) {
  MPI_Request requests[3] = {[2] = MPI_REQUEST_NULL};
  MPI_Status statuses[3];
  MPI_Isend(&rank, 1, MPI_INT, rank, 0, WORLD, requests), MPI_Irecv(NULL, 0, MPI_INT, rank, 0, WORLD, requests + 1);
  CHECK(MPI_Waitall(3, requests, statuses) == MPI_ERR_IN_STATUS && culprit == WORLD);
  CHECK(!statuses[0].MPI_ERROR && class_of(statuses[1].MPI_ERROR) == MPI_ERR_TRUNCATE && !statuses[2].MPI_ERROR);
}

static void mismatch(void) {
  MPI_Comm twin;
  float values[4] = {0};
  MPI_Comm_dup(WORLD, &twin);
  FAILS(NOT_SAME, MPI_Allreduce(MPI_IN_PLACE, values, 3 + rank, MPI_FLOAT, MPI_SUM, twin));
  CHECK(says("rank 0 made call 1, all_reduce(3 f32, sum), but rank 1 made call 1, all_reduce(4 f32, sum)"));
}

static void stall(int signal) { (void)signal, usleep(200000); }

// As on a busy host, the rank is held up after the others have heard.
static void abort_slowly(int code) { signal(SIGALRM, stall), ualarm(50000, 0), MPI_Abort(WORLD, code); }

int main(int argc, char **argv) {
  start();
  const char *end = argc > 1 ? argv[1] : "";
  if (!strcmp(end, "abort") && rank == 1) abort_slowly(17);
  if (!strcmp(end, "fatal") && rank == 1) MPI_Bcast(NULL, -3, MPI_INT, 0, WORLD);
  if (!strcmp(end, "abort") || !strcmp(end, "fatal")) MPI_Barrier(WORLD);
  // With `computing`, the other rank makes no call by which it would learn.
  if (!strcmp(end, "zero") && rank == 1) MPI_Abort(WORLD, 0);
  if (!strcmp(end, "zero")) argc > 2 ? (int)sleep(600) : MPI_Barrier(WORLD), exit(3);
  MPI_Errhandler handler;
  MPI_Comm_create_errhandler(hear, &handler);
  // Until `MPI_COMM_SELF` has a handler, the world's gets the errors of no communicator.
  MPI_Comm_set_errhandler(WORLD, handler);
  FAILS(COUNT, MPI_Type_contiguous(-1, MPI_INT, &(MPI_Datatype){0}));
  FAILS(GROUP, MPI_Group_size(MPI_GROUP_NULL, &(int){0}));
  FAILS(WIN, MPI_Win_fence(0, MPI_WIN_NULL));
  CHECK(culprit == WORLD);
  MPI_Comm_set_errhandler(MPI_COMM_SELF, handler);
  MPI_Errhandler_free(&handler);
  if (!strcmp(end, "kill")) {
    if (rank == 1) raise(SIGKILL);
    FAILS(PROC_ABORTED, MPI_Barrier(WORLD));
    CHECK(says("MPI_Barrier: barrier failed on rank 0: rank 1 lost: it exited or was killed"));
    return puts("the survivor was told"), 0;
  }
  if (!strcmp(end, "leave")) {
    // A rank that exits has not freed its communicators.
    MPI_Comm twin;
    MPI_Comm_dup(WORLD, &twin);
    if (rank == 0) CHECK(MPI_Recv(NULL, 0, MPI_INT, 1, 0, twin, MPI_STATUS_IGNORE) && says("rank 1 lost"));
    return 0;
  }
  bad_arguments(), error_in_status(), mismatch();
  return MPI_Finalize();
}
