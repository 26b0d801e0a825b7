// Windows of each flavour, under each kind of epoch. It must pass on MPICH too.
#include "check.h"

#define FAILS(class, call) CHECK(class_of(call) == MPI_ERR_##class)

// More than an accumulation changes at a time.
enum { COUNT = 100003 };

typedef struct {
  MPI_Win win;
  int flavor, *own;
  // Of each rank's first int, and between two.
  MPI_Aint *starts, step;
} Window;

static int next, previous;

static MPI_Aint at(const Window *it, int owner, int index) { return it->starts[owner] + index * it->step; }

static Window make(int flavor, MPI_Comm comm) {
  MPI_Aint bytes = COUNT * sizeof(int);
  Window it = {.flavor = flavor, .starts = calloc(size, sizeof(MPI_Aint)), .step = 1};
  if (flavor == MPI_WIN_FLAVOR_ALLOCATE) MPI_Win_allocate(bytes, 4, MPI_INFO_NULL, comm, &it.own, &it.win);
  if (flavor == MPI_WIN_FLAVOR_SHARED) MPI_Win_allocate_shared(bytes, 4, MPI_INFO_NULL, comm, &it.own, &it.win);
  if (flavor == MPI_WIN_FLAVOR_CREATE) {
    // Peers map what the odd ranks have.
    if (rank % 2) MPI_Alloc_mem(bytes + 4, MPI_INFO_NULL, &it.own), it.own++;
    MPI_Win_create(rank % 2 ? it.own : (it.own = malloc(bytes)), bytes, 4, MPI_INFO_NULL, comm, &it.win);
  }
  if (flavor == MPI_WIN_FLAVOR_DYNAMIC) {
    MPI_Win_create_dynamic(MPI_INFO_NULL, comm, &it.win);
    MPI_Win_attach(it.win, it.own = malloc(bytes), bytes);
    MPI_Get_address(it.own, it.starts + rank), it.step = 4;
    MPI_Allgather(MPI_IN_PLACE, 1, MPI_AINT, it.starts, 1, MPI_AINT, comm);
  }
  int *found, flag;
  MPI_Win_get_attr(it.win, MPI_WIN_CREATE_FLAVOR, &found, &flag);
  CHECK(flag && *found == flavor);
  return it;
}

static void clear(const Window *it) {
  MPI_Barrier(WORLD);
  MPI_Win_lock(MPI_LOCK_EXCLUSIVE, rank, 0, it->win);
  memset(it->own, 0, COUNT * sizeof(int));
  MPI_Win_unlock(rank, it->win), MPI_Barrier(WORLD);
}

// Gaps at the origin, at the target and at both.
static void fences(const Window *it) {
  enum { HALF = COUNT / 2 };
  MPI_Datatype spaced = every_other(HALF);
  int *data = malloc(COUNT * sizeof(int));
  for (int i = 0; i < COUNT; i++) data[i] = rank + i;
  MPI_Win_fence(MPI_MODE_NOPRECEDE, it->win);
  MPI_Put(data, HALF, MPI_INT, next, at(it, next, 1), 1, spaced, it->win);
  MPI_Put(NULL, 0, MPI_INT, MPI_PROC_NULL, 0, 0, MPI_INT, it->win);
  MPI_Win_fence(0, it->win);
  for (int i = 0; i < 2 * HALF; i++) CHECK(it->own[i] == (i % 2 ? previous + i / 2 : 0));
  MPI_Win_fence(0, it->win);
  for (int owner = 0; owner < size; owner++)
    MPI_Accumulate(data, 1, spaced, owner, at(it, owner, 0), 1, spaced, MPI_SUM, it->win);
  MPI_Win_fence(0, it->win);
  memset(data, -1, COUNT * sizeof(int));
  MPI_Get(data, 1, spaced, next, at(it, next, 0), 1, spaced, it->win);
  MPI_Win_fence(MPI_MODE_NOSUCCEED, it->win);
  for (int i = 0; i < 2 * HALF; i++) CHECK(data[i] == (i % 2 ? -1 : size * i + size * (size - 1) / 2));
  MPI_Type_free(&spaced), free(data);
}

static void posts(const Window *it) {
  MPI_Group all, origins, targets;
  MPI_Win_get_group(it->win, &all);
  MPI_Group_incl(all, 1, &previous, &origins), MPI_Group_incl(all, 1, &next, &targets);
  for (int round = 1; round <= 4; round++) {
    MPI_Win_post(origins, 0, it->win), MPI_Win_start(targets, 0, it->win);
    MPI_Put(&round, 1, MPI_INT, next, at(it, next, 5), 1, MPI_INT, it->win);
    MPI_Win_complete(it->win);
    if (round % 2) MPI_Win_wait(it->win);
    for (int is_over = round % 2; !is_over;) MPI_Win_test(it->win, &is_over);
    CHECK(it->own[5] == round);
  }
  MPI_Group_free(&all), MPI_Group_free(&origins), MPI_Group_free(&targets);
}

// Writers add one to two counters with plain gets and puts, and readers never see those differ.
static void locks(const Window *it) {
  enum { ROUNDS = 30 };
  int pair[2];
  for (int round = 0; round < 2 * ROUNDS; round++) {
    MPI_Request request;
    MPI_Win_lock(round % 2 ? MPI_LOCK_SHARED : MPI_LOCK_EXCLUSIVE, 0, 0, it->win);
    MPI_Rget(pair, 2, MPI_INT, 0, at(it, 0, 0), 2, MPI_INT, it->win, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(pair[0]++ == pair[1]++);
    for (int i = 0; i < 2 && round % 2 == 0; i++)
      MPI_Put(pair + i, 1, MPI_INT, 0, at(it, 0, i), 1, MPI_INT, it->win), MPI_Win_flush(0, it->win);
    MPI_Win_unlock(0, it->win);
  }
  MPI_Barrier(WORLD), MPI_Win_lock(MPI_LOCK_SHARED, rank, 0, it->win);
  CHECK(rank || it->own[1] == size * ROUNDS);
  MPI_Win_unlock(rank, it->win);
}

static void atomics(const Window *it) {
  enum { ROUNDS = 50, TICKETS = 0, WINNER = 1, PAIR = 2 };
  int one = 1, drawn, totals[2] = {0}, mine = rank + 1, nobody = 0, pair[2] = {rank / 2 + 1, rank};
  MPI_Win_lock_all(0, it->win);
  for (int round = 0; round < ROUNDS; round++) {
    MPI_Fetch_and_op(&one, &drawn, MPI_INT, 0, at(it, 0, TICKETS), MPI_SUM, it->win);
    MPI_Win_flush_local(0, it->win), totals[0] += drawn;
  }
  MPI_Compare_and_swap(&mine, &nobody, &drawn, MPI_INT, 0, at(it, 0, WINNER), it->win);
  MPI_Accumulate(pair, 1, MPI_2INT, 0, at(it, 0, PAIR), 1, MPI_2INT, MPI_MAXLOC, it->win);
  MPI_Win_flush_all(it->win), totals[1] = drawn == nobody;
  MPI_Allreduce(MPI_IN_PLACE, totals, 2, MPI_INT, MPI_SUM, WORLD);
  MPI_Get_accumulate(NULL, 0, MPI_DATATYPE_NULL, pair, 1, MPI_2INT, 0, at(it, 0, PAIR), 1, MPI_2INT, MPI_NO_OP, it->win);
  MPI_Win_unlock_all(it->win);
  CHECK(totals[0] == size * ROUNDS * (size * ROUNDS - 1) / 2 && totals[1] == 1);
  CHECK(pair[0] == (size - 1) / 2 + 1 && pair[1] == (size - 1) / 2 * 2);
}

// More pairs than are swapped at a time, of a size that doesn't divide that. None is ever torn.
static void swapped_pairs(const Window *it) {
  enum { PAIRS = COUNT / 4, ROUNDS = 6 };
  struct {
    double value;
    int index;
  } *given = calloc(2 * PAIRS, sizeof *given), *found = given + PAIRS;
  MPI_Win_lock_all(0, it->win);
  for (int round = 1; round <= ROUNDS; round++) {
    for (int i = 0; i < PAIRS; i++) given[i].index = round * size + rank, given[i].value = given[i].index / 7.0;
    MPI_Get_accumulate(given, PAIRS, MPI_DOUBLE_INT, found, PAIRS, MPI_DOUBLE_INT, 0, at(it, 0, 0), PAIRS,
                       MPI_DOUBLE_INT, MPI_REPLACE, it->win);
    MPI_Win_flush(0, it->win);
    for (int i = 0; i < PAIRS; i++) CHECK(found[i].value == found[i].index / 7.0);
  }
  MPI_Win_unlock_all(it->win), free(given);
}

// Rank 0 makes no call until all the others have locked, added and unlocked.
static void while_the_owner_computes(const Window *it) {
  int one = 1;
  while (rank == 0 && __atomic_load_n(it->own, __ATOMIC_RELAXED) < size - 1) usleep(100);
  if (rank == 0) return;
  MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, it->win);
  MPI_Accumulate(&one, 1, MPI_INT, 0, at(it, 0, 0), 1, MPI_INT, MPI_SUM, it->win);
  MPI_Win_unlock(0, it->win);
}

static void mistakes(const Window *it) {
  int pair[2] = {0};
  MPI_Win win = it->win;
  MPI_Win_set_errhandler(win, MPI_ERRORS_RETURN);
  FAILS(RMA_SYNC, MPI_Put(pair, 1, MPI_INT, next, at(it, next, 0), 1, MPI_INT, win));
  FAILS(RMA_SYNC, MPI_Win_unlock(next, win));
  FAILS(RMA_SYNC, MPI_Win_complete(win));
  FAILS(RMA_SYNC, MPI_Win_wait(win));
  FAILS(LOCKTYPE, MPI_Win_lock(0, next, 0, win));
  MPI_Win_lock(MPI_LOCK_SHARED, next, 0, win);
  FAILS(RMA_SYNC, MPI_Win_lock(MPI_LOCK_SHARED, next, 0, win));
  FAILS(RMA_SYNC, MPI_Win_free(&win));
  FAILS(RMA_RANGE, MPI_Put(pair, 2, MPI_INT, next, at(it, next, COUNT - 1), 2, MPI_INT, win));
  FAILS(RMA_RANGE, MPI_Get(pair, 1, MPI_INT, next, INTPTR_MAX, 1, MPI_INT, win));
  FAILS(TRUNCATE, MPI_Get(pair, 1, MPI_INT, next, at(it, next, 0), 2, MPI_INT, win));
  FAILS(RANK, MPI_Get(pair, 1, MPI_INT, size, 0, 1, MPI_INT, win));
  FAILS(OP, MPI_Accumulate(pair, 1, MPI_FLOAT, next, at(it, next, 0), 1, MPI_FLOAT, MPI_BOR, win));
  // A result gets all of the target, whatever the origin's length.
  int found[2] = {-1, -1};
  MPI_Get_accumulate(pair, 1, MPI_INT, found, 2, MPI_INT, next, at(it, next, 0), 2, MPI_INT, MPI_SUM, win);
  MPI_Win_unlock(next, win);
  CHECK(found[0] == 0 && found[1] == 0);
  int class = it->flavor == MPI_WIN_FLAVOR_DYNAMIC ? MPI_ERR_RMA_ATTACH : MPI_ERR_RMA_FLAVOR;
  CHECK(class_of(MPI_Win_attach(win, it->own + 1, 4)) == class);
}

// The parts lie end to end, and rank 0 has none.
static void shared_memory(MPI_Comm host) {
  int own_rank, ranks, unit, *own, *first;
  MPI_Aint bytes;
  MPI_Win win;
  MPI_Comm_rank(host, &own_rank), MPI_Comm_size(host, &ranks);
  MPI_Win_allocate_shared(own_rank ? 4 : 0, 4, MPI_INFO_NULL, host, &own, &win);
  MPI_Win_shared_query(win, MPI_PROC_NULL, &bytes, &unit, &first);
  MPI_Win_lock_all(MPI_MODE_NOCHECK, win);
  if (own_rank) *own = own_rank;
  MPI_Win_sync(win), MPI_Barrier(host), MPI_Win_sync(win);
  for (int r = 1; r < ranks; r++) CHECK(first[r - 1] == r && bytes == 4 && unit == 4);
  MPI_Win_unlock_all(win), MPI_Win_free(&win);
}

static void wrong_on_one_rank(void) {
  MPI_Win win;
  void *base;
  MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
  FAILS(SIZE, MPI_Win_allocate(rank == size - 1 ? -1 : 8, 1, MPI_INFO_NULL, WORLD, &base, &win));
  FAILS(NO_MEM, MPI_Win_allocate(rank ? 8 : INTPTR_MAX, 1, MPI_INFO_NULL, WORLD, &base, &win));
  MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

int main(void) {
  MPI_Comm host;
  int neighbours;
  start();
  next = (rank + 1) % size, previous = (rank + size - 1) % size;
  MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host), MPI_Comm_size(host, &neighbours);
  int flavors[] = {MPI_WIN_FLAVOR_CREATE, MPI_WIN_FLAVOR_ALLOCATE, MPI_WIN_FLAVOR_DYNAMIC, MPI_WIN_FLAVOR_SHARED};
  // The last three are more than MPI promises.
  void (*parts[])(const Window *) = {fences, posts, locks, atomics, swapped_pairs, while_the_owner_computes, mistakes};
  for (int i = 0; i < 3 + (neighbours == size); i++) {
    Window it = make(flavors[i], WORLD);
    for (int part = 0; part < (is_mpich() ? 4 : 7); part++) clear(&it), parts[part](&it);
    MPI_Barrier(WORLD);
    if (it.flavor == MPI_WIN_FLAVOR_DYNAMIC) MPI_Win_detach(it.win, it.own);
    MPI_Win_free(&it.win), free(it.starts);
    if (it.flavor == MPI_WIN_FLAVOR_CREATE && rank % 2) MPI_Free_mem(it.own - 1);
    else if (it.flavor == MPI_WIN_FLAVOR_CREATE || it.flavor == MPI_WIN_FLAVOR_DYNAMIC) free(it.own);
  }
  shared_memory(host), MPI_Comm_free(&host);
  if (!is_mpich()) wrong_on_one_rank();
  return MPI_Finalize();
}
