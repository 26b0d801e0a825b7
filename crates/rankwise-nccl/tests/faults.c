/* Ranks that die, differ or abort are named, and the others go on. */
#include "check.h"

static ncclComm_t comm;
static cudaStream_t stream;
static float *data;

static void start(ncclUniqueId id, int rank, int size) {
    stream = new_stream(), data = new_buffer();
    OK(ncclCommInitRank(&comm, size, id, rank));
    check_sum(comm, rank, size, data, stream);
}

/* A call is refused if the fault is known, and else holds its stream. Returns whether it does. */
static int check_failure(size_t count, ncclResult_t code, const char *words) {
    enum { CUDA_ERROR_NOT_READY = 600 };
    ncclResult_t result = ncclAllReduce(data, data, count, ncclFloat, ncclSum, comm, stream);
    FAILS(state_after(ncclSuccess, comm), code, words);
    usleep(200000);
    int progress = cu("cuStreamQuery", (uintptr_t[4]){W(stream)});
    CHECK(result == ncclSuccess ? progress == CUDA_ERROR_NOT_READY : result == code);
    return result == ncclSuccess;
}

/* Returns once all ranks are past their last call, so that no fault can reach that. */
static void settle(int rank) {
    ncclComm_t none;
    ncclResult_t result = ncclCommSplit(comm, NCCL_SPLIT_NOCOLOR, 0, &none, NULL);
    /* The rank that causes the fault may have gone on already. */
    CHECK(result == ncclSuccess || rank != 1);
}

static void go_on_without_rank_1(int rank, int size, int flags) {
    ncclComm_t rest;
    OK(ncclCommShrink(comm, (int[]){1}, 1, &rest, NULL, flags));
    CU(cuStreamSynchronize, W(stream));
    OK(ncclCommAbort(comm));
    check_sum(rest, rank - (rank > 1), size - 1, data, stream);
    OK(ncclCommDestroy(rest));
}

static void killed(ncclUniqueId id, int rank, int size) {
    start(id, rank, size);
    settle(rank);
    if (rank == 1) raise(SIGKILL);
    check_failure(N, ncclRemoteError, "rank 1 lost");
    go_on_without_rank_1(rank, size, NCCL_SHRINK_ABORT);
}

static void mismatched(ncclUniqueId id, int rank, int size) {
    start(id, rank, size);
    settle(rank);
    int was_held = check_failure(N + rank, ncclInvalidUsage, "but rank 1 made");
    OK(ncclCommDestroy(comm));
    CHECK(!was_held || has(data, NAN, 0, stream));
}

/* Rank 1 vanishes while rank 0 is in a call. */
static void lose_rank_1(ncclUniqueId id, int rank, int size) {
    start(id, rank, size);
    if (rank == 1) {
        await_signs(1);
        /* Time for rank 0 to fill its stream. */
        usleep(300000);
        _exit(0);
    }
    OK(ncclAllReduce(data, data, N, ncclInt32, ncclSum, comm, stream));
    give_sign();
}

/* With the status of a victim, and no core file. */
static void die(int number) {
    (void)number;
    raise(SIGKILL);
}

/* A program that only waits for its stream never sees the output. */
static void unaware(ncclUniqueId id, int rank, int size) {
    setenv("RANKWISE_TIMEOUT", "10", 1);
    signal(SIGABRT, die);
    lose_rank_1(id, rank, size);
    CU(cuStreamSynchronize, W(stream));
    CHECK(!"the stream went on");
}

static void told_by_a_call(ncclUniqueId id, int rank, int size) {
    lose_rank_1(id, rank, size);
    state_after(ncclSuccess, comm);
    FAILS(ncclAllReduce(data, data, N, ncclInt32, ncclSum, comm, stream), ncclRemoteError, "rank 1");
    CHECK(has(data, NAN, 0, stream));
}

/* A stream that is full holds up the thread that enqueues. */
static void told_while_enqueueing(ncclUniqueId id, int rank, int size) {
    lose_rank_1(id, rank, size);
    ncclResult_t result = ncclSuccess;
    while (result == ncclSuccess) result = ncclAllReduce(data, data, N, ncclFloat, ncclSum, comm, stream);
    CHECK(result == ncclRemoteError && has(data, NAN, 0, stream));
}

static void unwatched(ncclUniqueId id, int rank, int size) {
    setenv("RANKWISE_GPU_WATCHDOG", "off", 1);
    lose_rank_1(id, rank, size);
    CHECK(has(data, NAN, 0, stream));
    FAILS(state_of(comm), ncclRemoteError, "rank 1 lost");
}

/* Rank 1 waits for a message that never comes. */
static void aborted(ncclUniqueId id, int rank, int size) {
    start(id, rank, size);
    settle(rank);
    if (rank == 1) {
        OK(ncclRecv(data, N, ncclFloat, 0, comm, stream));
    } else {
        FAILS(state_after(ncclSuccess, comm), ncclRemoteError, "rank 1 aborted");
    }
    OK(ncclCommAbort(comm));
    CHECK(rank != 1 || has(data, NAN, 0, stream));
}

/* Rank 1 lives, and never makes the call that the others wait in. */
static void left_behind(ncclUniqueId id, int rank, int size) {
    start(id, rank, size);
    if (rank == 1) {
        FAILS(state_after(ncclSuccess, comm), ncclRemoteError, "NCCL_SHRINK_ABORT");
        raise(SIGKILL);
    }
    OK(ncclAllReduce(data, data, N, ncclFloat, ncclSum, comm, stream));
    go_on_without_rank_1(rank, size, NCCL_SHRINK_ABORT);
}

/* Rank 1 dies at about the time at which the others shrink. */
static void leaving(ncclUniqueId id, int rank, int size) {
    start(id, rank, size);
    settle(rank);
    if (rank == 1) raise(SIGKILL);
    go_on_without_rank_1(rank, size, NCCL_SHRINK_DEFAULT);
}

/* Rank 1 aborts while its replay of a graph waits for rank 0. */
static void replaying(ncclUniqueId id, int rank, int size) {
    void *graph, *executable;
    start(id, rank, size);
    CU(cuStreamBeginCapture_v2, W(stream), 0);
    OK(ncclAllReduce(data, data, N, ncclFloat, ncclSum, comm, stream));
    CU(cuStreamEndCapture, W(stream), W(&graph));
    CU(cuGraphInstantiateWithFlags, W(&executable), W(graph), 0);
    settle(rank);
    if (rank == 1) {
        CU(cuGraphLaunch, W(executable), W(stream));
    } else {
        FAILS(state_after(ncclSuccess, comm), ncclRemoteError, "rank 1 aborted");
    }
    OK(ncclCommAbort(comm));
    CHECK(rank != 1 || has(data, NAN, 0, stream));
}

int main(void) {
    CHECK(pipe(signs) == 0);
    run_job(3, 1, killed);
    run_job(2, -1, mismatched);
    run_job(2, 0, unaware);
    run_job(2, -1, told_by_a_call);
    run_job(2, -1, told_while_enqueueing);
    run_job(2, -1, unwatched);
    run_job(2, -1, aborted);
    run_job(3, 1, left_behind);
    run_job(3, 1, leaving);
    run_job(2, -1, replaying);
    puts("passed");
}
