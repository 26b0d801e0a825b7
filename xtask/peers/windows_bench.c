// Times MPI's windows and derived datatypes on 2 ranks. Prints `name,microseconds`.
// Rank 0 accesses rank 1, which waits in a barrier. Each figure is the median of several batches.
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BATCHES = 9, MOST = 1 << 19, PACKED = 1 << 16 };
static const double BATCH_SECONDS = 0.002;
static double data[MOST], packed[4 * PACKED];
static int rank, count, lengths[PACKED], places[PACKED];
static MPI_Win win;
static MPI_Datatype type;

static int ascending(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

static double batch(void (*call)(void), int calls) {
    double start = MPI_Wtime();
    for (int i = 0; i < calls; i++) call();
    return (MPI_Wtime() - start) / calls;
}

static void report(const char *name, const char *detail, void (*call)(void)) {
    double times[BATCHES];
    batch(call, 3);
    int calls = 1 + BATCH_SECONDS / batch(call, 10);
    for (int i = 0; i < BATCHES; i++) times[i] = batch(call, calls);
    qsort(times, BATCHES, sizeof *times, ascending);
    printf("%s%s,%f\n", name, detail, times[BATCHES / 2] * 1e6);
}

static void put(void) { MPI_Put(data, count, MPI_DOUBLE, 1, 0, count, MPI_DOUBLE, win), MPI_Win_flush(1, win); }
static void get(void) { MPI_Get(data, count, MPI_DOUBLE, 1, 0, count, MPI_DOUBLE, win), MPI_Win_flush(1, win); }
static void accumulate(void) {
    MPI_Accumulate(data, count, MPI_DOUBLE, 1, 0, count, MPI_DOUBLE, MPI_SUM, win), MPI_Win_flush(1, win);
}
static void fetch_and_op(void) { MPI_Fetch_and_op(data, data + 1, MPI_LONG, 1, 0, MPI_SUM, win), MPI_Win_flush(1, win); }
static void lock(void) { MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 1, 0, win), MPI_Win_unlock(1, win); }

static void time_window(const char *flavor) {
    const char *sizes[] = {"8 B", "4 KiB", "256 KiB", "4 MiB"};
    int counts[] = {1, 512, 1 << 15, MOST};
    char detail[40];
    if (rank == 0) {
        MPI_Win_lock(MPI_LOCK_SHARED, 1, 0, win);
        for (int i = 0; i < 4; i++) {
            count = counts[i], sprintf(detail, " of %s%s", sizes[i], flavor);
            report("Put", detail, put), report("Get", detail, get), report("Accumulate", detail, accumulate);
        }
        report("Fetch and add", flavor, fetch_and_op);
        MPI_Win_unlock(1, win);
        report("Lock and unlock", flavor, lock);
    }
    MPI_Barrier(MPI_COMM_WORLD), MPI_Win_free(&win);
}

static void pack(void) { MPI_Pack(data, count, type, packed, sizeof packed, &(int){0}, MPI_COMM_SELF); }
static void unpack(void) { MPI_Unpack(packed, sizeof packed, &(int){0}, data, count, type, MPI_COMM_SELF); }

__attribute__((noinline)) static void column_by_hand(void) {
    for (int i = 0; i < PACKED; i++) packed[i] = data[2 * i];
}

__attribute__((noinline)) static void indexed_by_hand(void) {
    for (int i = 0; i < PACKED; i++) packed[i] = data[places[i]];
}

__attribute__((noinline)) static void ragged_by_hand(void) {
    for (int i = 0, at = 0; i < PACKED; i++)
        for (int j = 0; j < lengths[i]; j++) packed[at++] = data[places[i] + j];
}

static void time_type(const char *name, int copies, void (*by_hand)(void)) {
    count = copies, MPI_Type_commit(&type);
    report("Pack ", name, pack), report("Unpack ", name, unpack), MPI_Type_free(&type);
    if (by_hand) report("A plain loop over ", name, by_hand);
}

static void time_types(void) {
    for (int i = 0; i < PACKED; i++) places[i] = 8 * i + rand() % 4, lengths[i] = 1 + rand() % 3;
    MPI_Type_vector(PACKED, 1, 2, MPI_DOUBLE, &type), time_type("a column", 1, column_by_hand);
    MPI_Type_create_indexed_block(PACKED, 1, places, MPI_DOUBLE, &type), time_type("single indices", 1, indexed_by_hand);
    MPI_Type_indexed(PACKED, lengths, places, MPI_DOUBLE, &type), time_type("ragged indices", 1, ragged_by_hand);
    int sizes[] = {64, 64, 64}, face[] = {62, 62, 2}, starts[] = {1, 1, 1};
    MPI_Type_create_subarray(3, sizes, face, starts, MPI_ORDER_C, MPI_DOUBLE, &type), time_type("a face of a cube", 1, NULL);
    MPI_Datatype fields[] = {MPI_INT, MPI_DOUBLE};
    MPI_Type_create_struct(2, (int[]){1, 3}, (MPI_Aint[]){0, 8}, fields, &type), time_type("structs", PACKED, NULL);
}

int main(int argc, char **argv) {
    double *own;
    MPI_Init(&argc, &argv), MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    memset(data, 0, sizeof data);
    MPI_Win_allocate(sizeof data, 8, MPI_INFO_NULL, MPI_COMM_WORLD, &own, &win);
    memset(own, 0, sizeof data), MPI_Barrier(MPI_COMM_WORLD), time_window(" (allocated)");
    MPI_Win_create(data, sizeof data, 8, MPI_INFO_NULL, MPI_COMM_WORLD, &win), time_window(" (created)");
    MPI_Alloc_mem(sizeof data, MPI_INFO_NULL, &own), memset(own, 0, sizeof data);
    MPI_Win_create(own, sizeof data, 8, MPI_INFO_NULL, MPI_COMM_WORLD, &win), time_window(" (created on MPI_Alloc_mem)");
    if (rank == 0) time_types();
    return MPI_Finalize();
}
