// What the test programs share.
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD
#define CHECK(condition)                                                                           \
  ((condition) ? (void)0                                                                           \
               : (fprintf(stderr, "%s:%d: rank %d: %s\n", __FILE__, __LINE__, rank, #condition), exit(1)))

static int rank, size;

static inline void start(void) {
  int level;
  MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &level);
  MPI_Comm_rank(WORLD, &rank), MPI_Comm_size(WORLD, &size);
  CHECK(level == MPI_THREAD_MULTIPLE);
}

static inline int class_of(int code) {
  MPI_Error_class(code, &code);
  return code;
}

static inline int is_mpich(void) {
  char version[MPI_MAX_LIBRARY_VERSION_STRING];
  MPI_Get_library_version(version, &(int){0});
  return !strncmp(version, "MPICH", 5);
}

// `count` ints with a gap after each.
static inline MPI_Datatype every_other(int count) {
  MPI_Datatype column, spaced;
  MPI_Type_vector(count, 1, 2, MPI_INT, &column);
  MPI_Type_create_resized(column, 0, 2 * count * sizeof(int), &spaced);
  MPI_Type_commit(&spaced), MPI_Type_free(&column);
  return spaced;
}
