// Collectives with awkward types, operators and addresses. It must pass on MPICH too.
#include <complex.h>
#include <sys/mman.h>

#include "check.h"

// x -> ax + b for each pair, wherever the datatype has them. The lower rank's comes first.
static void compose(void *in, void *inout, int *count, MPI_Datatype *type) {
  MPI_Aint lower, extent;
  int bytes;
  MPI_Type_get_extent(*type, &lower, &extent), MPI_Type_size(*type, &bytes);
  unsigned *first = in, *then = inout, gap = extent / bytes;
  for (size_t i = 0; i < *count * extent / sizeof(int); i += 2 * gap)
    then[i + gap] += then[i] * first[i + gap], then[i] *= first[i];
}

static unsigned composed(int ranks, unsigned place) {
  unsigned b = 0;
  for (int r = 0; r < ranks; r++) b = 3 * b + r + place;
  return b;
}

// Elements of `pairs` pairs, whose ints are `gap` apart.
static void ordered_operator(int pairs, int gap) {
  MPI_Datatype type = every_other(2 * pairs);
  MPI_Op op;
  if (gap == 1) MPI_Type_contiguous(2 * pairs, MPI_UNSIGNED, &type), MPI_Type_commit(&type);
  MPI_Op_create(compose, 0, &op);
  int each = 5, count = each * size, ints = 2 * gap * pairs * count;
  unsigned *in = malloc(ints * sizeof(int)), *out = malloc(ints * sizeof(int));
  // MPICH 5.0.2 corrupts its heap in the last of them, if the type has gaps.
  for (int kind = 0; kind < 6 - (gap == 2 && is_mpich()); kind++) {
    for (int i = 0; i < ints; i++) out[i] = in[i] = i % gap ? 77 : i / gap % 2 ? rank + i : 3;
    int ranks = size, first = 0, len = ints;
    MPI_Request request = MPI_REQUEST_NULL;
    if (kind == 0) MPI_Allreduce(in, out, count, type, op, WORLD);
    if (kind == 1) MPI_Iallreduce(MPI_IN_PLACE, out, count, type, op, WORLD, &request);
    if (kind == 2) MPI_Reduce(in, rank == size - 1 ? out : NULL, count, type, op, size - 1, WORLD);
    if (kind == 2 && rank < size - 1) len = 0;
    if (kind == 3) MPI_Scan(in, out, count, type, op, WORLD), ranks = rank + 1;
    if (kind == 4) MPI_Exscan(MPI_IN_PLACE, out, count, type, op, WORLD), ranks = rank ? rank : 1;
    if (kind == 5) MPI_Reduce_scatter_block(MPI_IN_PLACE, out, each, type, op, WORLD);
    if (kind == 5) len = ints / size, first = rank * len;
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    for (int i = gap; i < len; i += 2 * gap) CHECK(out[i] == composed(ranks, first + i));
    for (int i = 1; i < ints && gap == 2; i += 2) CHECK(out[i] == 77);
  }
  MPI_Op_free(&op), MPI_Type_free(&type), free(in), free(out);
}

static void predefined_operators(void) {
  struct { double value; int index; } least[2] = {{rank ? 1 : 2, rank}, {5, size - rank}};
  MPI_Allreduce(MPI_IN_PLACE, least, 2, MPI_DOUBLE_INT, MPI_MINLOC, WORLD);
  CHECK(least[0].index == (size > 1) && least[1].value == 5 && least[1].index == 1);
  struct { short value; int index; } most = {rank / 2, rank};
  MPI_Allreduce(MPI_IN_PLACE, &most, 1, MPI_SHORT_INT, MPI_MAXLOC, WORLD);
  CHECK(most.index == (size - 1) / 2 * 2);

  long double fine = 1 + 0x1p-60L;
  MPI_Allreduce(MPI_IN_PLACE, &fine, 1, MPI_LONG_DOUBLE, MPI_SUM, WORLD);
  CHECK(fine == size + size * 0x1p-60L);
  double complex turn = I, turns[] = {1, I, -1, -I};
  MPI_Allreduce(MPI_IN_PLACE, &turn, 1, MPI_C_DOUBLE_COMPLEX, MPI_PROD, WORLD);
  CHECK(turn == turns[size % 4]);
  int truths[] = {256, 0, 2}, others[] = {4, 9, 0};
  MPI_Reduce_local(truths, others, 3, MPI_INT, MPI_LXOR);
  CHECK(others[0] == 0 && others[1] == 1 && others[2] == 1);
}

static void odd_addresses(int count) {
  char *in = malloc(8 * count + 8), *out = malloc(8 * count + 8);
  for (int shift = 1; shift < 8; shift += 2) {
    double value;
    for (int i = 0; i < count; i++) value = rank + i, memcpy(in + shift + 8 * i, &value, 8);
    MPI_Allreduce(in + shift, out + 8 - shift, count, MPI_DOUBLE, MPI_MAX, WORLD);
    for (int i = 0; i < count; i++) memcpy(&value, out + 8 - shift + 8 * i, 8), CHECK(value == size - 1 + i);
  }
  free(in), free(out);
}

static void read_only_root(int count) {
  int *all = mmap(NULL, 4 * count * size, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  int *own = memset(malloc(4 * count), 1, 4 * count);
  MPI_Bcast(rank ? own : all, count, MPI_INT, 0, WORLD);
  CHECK(rank == 0 || own[count - 1] == 0);
  own[0] = 1;
  MPI_Scatter(all, count, MPI_INT, rank ? own : MPI_IN_PLACE, count, MPI_INT, 0, WORLD);
  CHECK(rank == 0 || own[0] == 0);
  munmap(all, 4 * count * size), free(own);
}

// Blocks in reverse order and with gaps, which a persistent call packs anew at each start.
static void scattered_blocks(void) {
  int counts[size], places[size], all[4 * size], own[4];
  MPI_Datatype pair = every_other(2);
  MPI_Request request;
  for (int r = 0; r < size; r++) counts[r] = 2, places[r] = 4 * (size - 1 - r);
  MPI_Allgatherv_init(own, 1, pair, all, counts, places, MPI_INT, WORLD, MPI_INFO_NULL, &request);
  MPI_Type_free(&pair);
  for (int round = 0; round < 3; round++) {
    memset(all, -1, sizeof all), own[0] = rank, own[2] = round;
    MPI_Start(&request), MPI_Wait(&request, MPI_STATUS_IGNORE);
    for (int r = 0; r < size; r++) CHECK(!memcmp(all + places[r], (int[]){r, round, -1, -1}, 16));
  }
  MPI_Request_free(&request);
}

// Each rank starts them in its own order, and an operator still gets a datatype that was freed.
static void persistent_calls_keep_apart(void) {
  unsigned maps[2][2] = {{3, rank}, {3, rank + 50}};
  int said[2] = {rank, rank + 50}, heard[2][2];
  MPI_Request requests[4];
  MPI_Datatype pair;
  MPI_Comm ring;
  MPI_Op op;
  MPI_Type_contiguous(2, MPI_UNSIGNED, &pair), MPI_Type_commit(&pair), MPI_Op_create(compose, 0, &op);
  MPI_Cart_create(WORLD, 1, &size, (int[]){1}, 0, &ring);
  for (int i = 0; i < 2; i++) {
    MPI_Allreduce_init(MPI_IN_PLACE, maps[i], 1, pair, op, WORLD, MPI_INFO_NULL, requests + i);
    MPI_Neighbor_allgather_init(said + i, 1, MPI_INT, heard[i], 1, MPI_INT, ring, MPI_INFO_NULL, requests + 2 + i);
  }
  MPI_Type_free(&pair);
  for (int i = 0; i < 4; i++) MPI_Start(requests + (rank % 2 ? 3 - i : i));
  MPI_Waitall(4, requests, MPI_STATUSES_IGNORE);
  for (int i = 0; i < 2; i++) CHECK(maps[i][1] == composed(size, 50 * i) && heard[i][1] == (rank + 1) % size + 50 * i);
  for (int i = 0; i < 4; i++) MPI_Request_free(requests + i);
}

// The odd ranks and the even ones.
static void between_groups(void) {
  MPI_Comm side, both, twin;
  MPI_Request requests[2];
  int remote, own, sum, expected = 0, word = rank == 1 ? 42 : 0;
  MPI_Comm_split(WORLD, rank % 2, 0, &side);
  MPI_Intercomm_create(side, 0, WORLD, 1 - rank % 2, 7, &both);
  MPI_Comm_idup(both, &twin, requests), MPI_Wait(requests, MPI_STATUS_IGNORE);
  MPI_Comm_remote_size(twin, &remote), MPI_Comm_rank(twin, &own);
  for (int r = 0; r < remote; r++) expected += 2 * r + 1 - rank % 2;
  MPI_Iallreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, twin, requests);
  MPI_Ibcast(&word, 1, MPI_INT, rank == 1 ? MPI_ROOT : rank % 2 ? MPI_PROC_NULL : 0, twin, requests + 1);
  MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
  CHECK(own == rank / 2 && sum == expected && word == (rank % 2 && rank > 1 ? 0 : 42));
  MPI_Comm_free(&twin), MPI_Comm_free(&both), MPI_Comm_free(&side);
}

static void on_a_grid(void) {
  int sides[2] = {0}, shape[3] = {0}, heard[4] = {-1, -1, -1, -1};
  MPI_Comm grid;
  MPI_Dims_create(size, 2, sides), MPI_Dims_create(72, 3, shape);
  CHECK(!memcmp(shape, (int[]){6, 4, 3}, sizeof shape));
  MPI_Cart_create(WORLD, 2, sides, (int[]){1, 0}, 0, &grid);
  int said[4] = {4 * rank, 4 * rank + 1, 4 * rank + 2, 4 * rank + 3};
  MPI_Neighbor_alltoall(said, 1, MPI_INT, heard, 1, MPI_INT, grid);
  for (int axis = 0; axis < 2; axis++) {
    int near[2];
    MPI_Cart_shift(grid, axis, 1, near, near + 1);
    for (int way = 0; way < 2; way++)
      CHECK(heard[2 * axis + way] == (near[way] == MPI_PROC_NULL ? -1 : 4 * near[way] + 2 * axis + 1 - way));
  }
  MPI_Comm_free(&grid);
}

int main(void) {
  start();
  // The largest are beyond what rankwise reduces on the way.
  for (int pairs = 1; pairs < 1000; pairs *= 24) ordered_operator(pairs, 1), ordered_operator(pairs, 2);
  for (int count = 3; count < 1000000; count *= 400) odd_addresses(count), read_only_root(count);
  predefined_operators(), scattered_blocks(), persistent_calls_keep_apart(), on_a_grid();
  if (size > 1) between_groups();
  return MPI_Finalize();
}
