// Checks and times MPI collectives on f32 with sum. ../contender is its twin for rankwise.
//
// Usage:  mpi_bench COLLECTIVE[,...] BYTES[,...] [fresh] [in-place]
// Prints: collective,ranks,bytes,microseconds
//
// BYTES is the larger of a rank's input and output, as in nccl-tests. With "fresh" the input is
// rewritten before each call, and only the call is timed. "in-place" is for all_reduce alone.
#include <mpi.h>
#include <stdio.h>

#include "timing.h"

enum { ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL, BROADCAST, REDUCE, BARRIER, PING_PONG, KINDS };
static const char *names[KINDS] = {"all_reduce", "all_gather", "reduce_scatter", "all_to_all",
                                   "broadcast",  "reduce",     "barrier",        "ping_pong"};

static int rank, ranks, kind, fresh, in_place;
static float *in, *out;

static void fail(const char *problem, const char *subject) {
  fprintf(stderr, "mpi_bench: %s: %s\n", problem, subject);
  MPI_Abort(MPI_COMM_WORLD, 1);
}

static void barrier(void) { MPI_Barrier(MPI_COMM_WORLD); }

static double slowest(double seconds) {
  MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return seconds;
}

static void call(size_t count) {
  MPI_Comm world = MPI_COMM_WORLD;
  int n = count;
  switch (kind) {
  case ALL_REDUCE: MPI_Allreduce(in_place ? MPI_IN_PLACE : in, out, n, MPI_FLOAT, MPI_SUM, world); break;
  case ALL_GATHER: MPI_Allgather(in, n / ranks, MPI_FLOAT, out, n / ranks, MPI_FLOAT, world); break;
  case REDUCE_SCATTER: MPI_Reduce_scatter_block(in, out, n / ranks, MPI_FLOAT, MPI_SUM, world); break;
  case ALL_TO_ALL: MPI_Alltoall(in, n / ranks, MPI_FLOAT, out, n / ranks, MPI_FLOAT, world); break;
  case BROADCAST: MPI_Bcast(rank ? out : in, n, MPI_FLOAT, 0, world); break;
  case REDUCE: MPI_Reduce(in, out, n, MPI_FLOAT, MPI_SUM, 0, world); break;
  case PING_PONG:
    if (rank == 0) MPI_Send(in, n, MPI_FLOAT, 1, 0, world);
    if (rank < 2) MPI_Recv(out, n, MPI_FLOAT, 1 - rank, 0, world, MPI_STATUS_IGNORE);
    if (rank == 1) MPI_Send(in, n, MPI_FLOAT, 0, 0, world);
    break;
  default: MPI_Barrier(world);
  }
}

static float sum(size_t i) {
  float total = 0;
  for (int r = 0; r < ranks; r++) total += value(r, i);
  return total;
}

static size_t wrong(size_t n) {
  size_t part = n / ranks, bad = 0;
  for (size_t i = 0; i < n; i++) {
    int whole = i < part * ranks;
    if (kind == ALL_REDUCE || (kind == REDUCE && rank == 0)) bad += out[i] != sum(i);
    if (kind == ALL_GATHER && whole) bad += out[i] != value(i / part, i % part);
    if (kind == REDUCE_SCATTER && i < part) bad += out[i] != sum(rank * part + i);
    if (kind == ALL_TO_ALL && whole) bad += out[i] != value(i / part, rank * part + i % part);
    if (kind == PING_PONG && rank < 2) bad += out[i] != value(1 - rank, i);
    if (kind == BROADCAST && rank) bad += out[i] != value(0, i);
  }
  return bad;
}

static void measure(size_t bytes) {
  size_t n = bytes / sizeof(float);
  float *master = malloc(bytes);
  in = malloc(bytes), out = malloc(bytes);
  if (bytes && !(master && in && out)) fail("out of memory", names[kind]);
  for (size_t i = 0; i < n; i++) master[i] = in[i] = value(rank, i), out[i] = in_place ? in[i] : -1;
  call(n);
  if (wrong(n)) fail("wrong result", names[kind]);
  double time = microseconds_per_call(&(Trial){call, n, in_place ? out : in, fresh ? master : NULL});
  if (rank == 0) printf("%s,%d,%zu,%.3f\n", names[kind], ranks, bytes, time), fflush(stdout);
  free(in), free(out), free(master);
}

int main(int argc, char **argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  if (argc < 3) fail("usage", "mpi_bench COLLECTIVES BYTES [fresh] [in-place]");
  if (argv[2][strspn(argv[2], "0123456789,")]) fail("not a list of byte counts", argv[2]);
  for (int i = 3; i < argc; i++) {
    if (!strcmp(argv[i], "fresh")) fresh = 1;
    else if (!strcmp(argv[i], "in-place")) in_place = 1;
    else fail("unknown option", argv[i]);
  }
  char *rest;
  for (char *name = strtok_r(argv[1], ",", &rest); name; name = strtok_r(NULL, ",", &rest)) {
    for (kind = 0; kind < KINDS && strcmp(name, names[kind]);) kind++;
    if (kind == KINDS) fail("unknown collective", name);
    if (in_place && kind != ALL_REDUCE) fail("no in-place form", name);
    for (char *size = argv[2]; *size; size += *size == ',') {
      measure(strtoull(size, &size, 10));
      if (kind == BARRIER) break;
    }
  }
  return MPI_Finalize();
}
