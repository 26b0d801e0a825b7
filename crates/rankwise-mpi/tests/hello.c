// Rank 0 tells of its job. It is C and C++.
#include <mpi.h>
#include <stdio.h>
#include <string.h>

int main(int argc, char **argv) {
  char version[MPI_MAX_LIBRARY_VERSION_STRING];
  int rank, size, *program, is_set, last, len;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank), MPI_Comm_size(MPI_COMM_WORLD, &size);
  MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_APPNUM, &program, &is_set);
  last = is_set ? *program : 0;
  MPI_Allreduce(MPI_IN_PLACE, &last, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
  MPI_Get_library_version(version, &len);
  if (rank == 0) printf("%d ranks of %d programs on %s\n", size, last + 1, strtok(version, " "));
  return MPI_Finalize();
}
