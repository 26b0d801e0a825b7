/* One thread drives all ranks. */
#include "check.h"

static cudaStream_t streams[MOST];
static float *buffers[MOST];

/* Sums, and passes the next block round the ring. */
static void check_calls(const ncclComm_t *comms, int size) {
    for (int rank = 0; rank < size; rank++) {
        put(buffers[rank], rank, 1, streams[rank]);
        put(buffers[rank] + N, -rank, 1, streams[rank]);
    }
    void *context = current_context();
    CU(cuCtxSetCurrent, 0);
    OK(ncclGroupStart());
    for (int rank = 0; rank < size; rank++) {
        float *own = buffers[rank];
        OK(ncclAllReduce(own, own, N, ncclFloat, ncclSum, comms[rank], streams[rank]));
        OK(ncclSend(own + N, N, ncclFloat, (rank + size - 1) % size, comms[rank], streams[rank]));
        OK(ncclRecv(own + 2 * N, N, ncclFloat, (rank + 1) % size, comms[rank], streams[rank]));
    }
    OK(ncclGroupEnd());
    CHECK(current_context() == NULL);
    CU(cuCtxSetCurrent, W(context));
    for (int rank = 0; rank < size; rank++) {
        CHECK(has(buffers[rank], total(size), size, streams[rank]));
        CHECK(has(buffers[rank] + 2 * N, -((rank + 1) % size), 1, streams[rank]));
    }
}

static void destroy(const ncclComm_t *comms, int size) {
    for (int rank = 0; rank < size; rank++) OK(ncclCommDestroy(comms[rank]));
}

static void check_all_at_once_with_splits_and_windows(void) {
    ncclComm_t comms[MOST], halves[MOST], twins[MOST];
    ncclWindow_t windows[MOST];
    int device = -1;
    FAILS(ncclCommInitAll(comms, 2, (int[]){0, 4096}), ncclInvalidArgument, "no GPU 4096");
    OK(ncclCommInitAll(comms, MOST, (int[MOST]){0}));
    OK(ncclCommCuDevice(comms[MOST - 1], &device));
    CHECK(device == 0);
    OK(ncclGroupStart());
    for (int rank = 0; rank < MOST; rank++) {
        OK(ncclCommSplit(comms[rank], rank / 2, 0, &halves[rank], NULL));
        OK(ncclCommSplit(comms[rank], rank ? 0 : NCCL_SPLIT_NOCOLOR, 0, &twins[rank], NULL));
        OK(ncclCommWindowRegister(comms[rank], buffers[rank], N, &windows[rank], NCCL_WIN_DEFAULT));
    }
    OK(ncclGroupEnd());
    check_calls(comms, MOST);
    for (int rank = 0; rank < MOST; rank++) OK(ncclCommWindowDeregister(comms[rank], windows[rank]));
    for (int rank = 0; rank < MOST; rank++) OK(ncclCommAbort(comms[rank]));
    check_calls(halves + 2, 2);
    check_calls(twins + 1, MOST - 1);
    destroy(halves, MOST);
    destroy(twins, MOST);
}

static void check_a_grouped_start(int size) {
    ncclComm_t comms[MOST];
    ncclUniqueId id;
    OK(ncclGetUniqueId(&id));
    OK(ncclGroupStart());
    for (int rank = size - 1; rank >= 0; rank--) OK(ncclCommInitRank(&comms[rank], size, id, rank));
    OK(ncclGroupEnd());
    check_calls(comms, size);
    destroy(comms, size);
}

static void check_a_start_in_the_background(void) {
    ncclComm_t comms[2];
    ncclUniqueId id;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    OK(ncclGetUniqueId(&id));
    CHECK(ncclCommInitRankConfig(&comms[1], 2, id, 1, &config) == ncclInProgress);
    CHECK(state_of(comms[1]) == ncclInProgress);
    FAILS(ncclBcast(NULL, 0, ncclInt, 0, comms[1], NULL), ncclInvalidArgument, "has yet to start");
    CHECK(ncclCommInitRankConfig(&comms[0], 2, id, 0, &config) == ncclInProgress);
    for (int rank = 0; rank < 2; rank++) OK(state_after(ncclInProgress, comms[rank]));
    check_calls(comms, 2);
    destroy(comms, 2);

    /* Rank 2 never comes, and rank 1 learns that rank 0 has given up. */
    OK(ncclGetUniqueId(&id));
    for (int rank = 0; rank < 2; rank++) {
        CHECK(ncclCommInitRankConfig(&comms[rank], 3, id, rank, &config) == ncclInProgress);
    }
    OK(ncclCommAbort(comms[0]));
    CHECK(state_after(ncclInProgress, comms[1]) != ncclSuccess);
    CHECK(strstr(ncclGetLastError(NULL), "rank 0"));
    OK(ncclCommDestroy(comms[1]));
}

/* The first abort frees memory, which waits for the other rank's failed call. */
static void check_aborts_in_turn(void) {
    ncclComm_t comms[2];
    OK(ncclCommInitAll(comms, 2, (int[2]){0}));
    check_calls(comms, 2);
    OK(ncclRecv(buffers[1], N, ncclFloat, 0, comms[1], streams[1]));
    for (int rank = 0; rank < 2; rank++) OK(ncclCommAbort(comms[rank]));
    CHECK(has(buffers[1], NAN, 0, streams[1]));
}

int main(void) {
    use_gpu();
    for (int rank = 0; rank < MOST; rank++) streams[rank] = new_stream(), buffers[rank] = new_buffer();
    check_a_grouped_start(1);
    check_a_grouped_start(2);
    check_all_at_once_with_splits_and_windows();
    check_a_start_in_the_background();
    check_aborts_in_turn();
    puts("passed");
}
