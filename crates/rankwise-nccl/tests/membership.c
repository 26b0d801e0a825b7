/* Communicators that shrink and grow. */
#include "check.h"

static ncclComm_t comm;
static cudaStream_t stream;
static float *data;
/* It carries ids to new ranks. */
static int ids[2];

static void start(ncclUniqueId id, int rank, int size) {
    stream = new_stream(), data = new_buffer();
    OK(ncclCommInitRank(&comm, size, id, rank));
    check_sum(comm, rank, size, data, stream);
}

static ncclUniqueId invite(ncclComm_t parent, int count) {
    ncclUniqueId id;
    OK(ncclCommGetUniqueId(parent, &id));
    while (count-- > 0) CHECK(write(ids[1], &id, sizeof id) == sizeof id);
    return id;
}

static ncclUniqueId invitation(void) {
    ncclUniqueId id;
    CHECK(read(ids[0], &id, sizeof id) == sizeof id);
    return id;
}

static void check_and_destroy(ncclComm_t own, int rank, int size) {
    check_sum(own, rank, size, data, stream);
    OK(ncclCommDestroy(own));
}

static void join(int rank, int size) {
    ncclUniqueId id = invitation();
    stream = new_stream(), data = new_buffer();
    OK(ncclCommGrow(NULL, size, &id, rank, &comm, NULL));
    check_and_destroy(comm, rank, size);
}

/* Rank 0 of three is killed, and the fourth process fills the gap. The coordinator is the last rank,
 * and as in NCCL's manual passes no id. */
static void replaced(ncclUniqueId id, int rank, int size) {
    ncclComm_t rest, grown;
    if (rank == --size) {
        join(2, 3);
        return;
    }
    start(id, rank, size);
    if (rank == 0) await_signs(2), raise(SIGKILL);
    give_sign();
    FAILS(state_after(ncclSuccess, comm), ncclRemoteError, "rank 0 lost");
    FAILS(ncclCommGrow(comm, 4, NULL, -1, &grown, NULL), ncclRemoteError, "rank 0 lost");
    OK(ncclCommShrink(comm, (int[]){0}, 1, &rest, NULL, NCCL_SHRINK_ABORT));
    OK(ncclCommAbort(comm));
    if (rank == 2) invite(rest, 1);
    OK(ncclCommGrow(rest, 3, NULL, -1, &grown, NULL));
    check_and_destroy(rest, rank - 1, 2);
    check_and_destroy(grown, rank - 1, 3);
}

/* Rank 0 is left out while it lives. It still serves the parent, and then comes back as the last. */
static void readmitted(ncclUniqueId id, int rank, int size) {
    ncclComm_t rest, grown;
    start(id, rank, size);
    if (rank != 0) OK(ncclCommShrink(comm, (int[]){0}, 1, &rest, NULL, NCCL_SHRINK_DEFAULT));
    check_and_destroy(comm, rank, size);
    if (rank == 0) {
        join(size - 1, size);
        return;
    }
    if (rank == 1) id = invite(rest, 1);
    OK(ncclCommGrow(rest, size, rank == 1 ? &id : NULL, -1, &grown, NULL));
    OK(ncclCommDestroy(rest));
    check_and_destroy(grown, rank - 1, size);
}

/* Rank 3 is killed, and rank 0 is left out with it, as the ranks of one host would be. */
static void left_out_with_the_dead(ncclUniqueId id, int rank, int size) {
    ncclComm_t rest;
    start(id, rank, size);
    if (rank == 3) await_signs(3), raise(SIGKILL);
    give_sign();
    FAILS(state_after(ncclSuccess, comm), ncclRemoteError, "rank 3 lost");
    if (rank != 0) OK(ncclCommShrink(comm, (int[]){3, 0}, 2, &rest, NULL, NCCL_SHRINK_ABORT));
    OK(ncclCommAbort(comm));
    if (rank != 0) check_and_destroy(rest, rank - 1, 2);
}

/* The same, but rank 0 keeps its communicator and makes no call until the others have gone on. */
static void left_out_and_idle(ncclUniqueId id, int rank, int size) {
    ncclComm_t rest;
    char sign;
    start(id, rank, size);
    if (rank == 3) await_signs(3), raise(SIGKILL);
    give_sign();
    FAILS(state_after(ncclSuccess, comm), ncclRemoteError, "rank 3 lost");
    if (rank == 0) {
        for (int it = 0; it < 2; it++) CHECK(read(ids[0], &sign, 1) == 1);
    } else {
        OK(ncclCommShrink(comm, (int[]){3, 0}, 2, &rest, NULL, NCCL_SHRINK_ABORT));
        check_and_destroy(rest, rank - 1, 2);
        CHECK(write(ids[1], "", 1) == 1);
    }
    OK(ncclCommAbort(comm));
}

/* Rank 2 is killed. The part that lacks it goes on, and the other breaks. */
static void split_before_a_death(ncclUniqueId id, int rank, int size) {
    ncclComm_t part;
    start(id, rank, size);
    OK(ncclCommSplit(comm, rank / 2, 0, &part, NULL));
    check_sum(part, rank % 2, 2, data, stream);
    if (rank == 2) await_signs(3), raise(SIGKILL);
    give_sign();
    FAILS(state_after(ncclSuccess, comm), ncclRemoteError, "rank 2 lost");
    if (rank == 3) FAILS(state_after(ncclSuccess, part), ncclRemoteError, "rank 2 lost");
    OK(ncclCommAbort(comm));
    if (rank == 3) OK(ncclCommAbort(part));
    if (rank != 3) check_and_destroy(part, rank, 2);
}

/* Rank 1 is stopped, and the others are in a call that waits for it. */
static void frozen(ncclUniqueId id, int rank, int size) {
    ncclComm_t rest;
    pid_t victim = getpid();
    start(id, rank, size);
    if (rank == 1) {
        await_signs(2);
        CHECK(write(ids[1], &victim, sizeof victim) == sizeof victim);
        raise(SIGSTOP);
    }
    give_sign();
    if (rank == 0) CHECK(read(ids[0], &victim, sizeof victim) == sizeof victim);
    OK(ncclAllReduce(data, data, N, ncclFloat, ncclSum, comm, stream));
    OK(ncclCommShrink(comm, (int[]){1}, 1, &rest, NULL, NCCL_SHRINK_ABORT));
    OK(ncclCommAbort(comm));
    check_and_destroy(rest, rank / 2, 2);
    if (rank == 0) kill(victim, SIGKILL);
}

/* The first try waits for a rank that never comes, and is aborted. */
static void without_blocking(ncclUniqueId id, int rank, int size) {
    ncclComm_t grown;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    if (rank == 2) {
        id = invitation();
        await_signs(2);
        stream = new_stream(), data = new_buffer();
        CHECK(ncclCommGrow(NULL, size, &id, rank, &grown, &config) == ncclInProgress);
    } else {
        start(id, rank, 2);
        if (rank == 0) invite(comm, 0);
        CHECK(ncclCommGrow(comm, size, NULL, -1, &grown, &config) == ncclInProgress);
        check_sum(comm, rank, 2, data, stream);
        CHECK(state_of(grown) != ncclSuccess);
        OK(ncclCommAbort(grown));
        if (rank == 0) invite(comm, 1);
        CHECK(ncclCommGrow(comm, size, NULL, -1, &grown, &config) == ncclInProgress);
        give_sign();
    }
    OK(state_after(ncclInProgress, grown));
    if (rank != 2) check_and_destroy(comm, rank, 2);
    check_and_destroy(grown, rank, size);
}

/* One thread has the parent's only rank and two new ones. */
static void in_a_group(ncclUniqueId id, int rank, int size) {
    ncclComm_t grown[3], late;
    float *buffers[3];
    cudaStream_t streams[3];
    start(id, rank, size);
    ncclUniqueId replaced_id = invite(comm, 0);
    id = invite(comm, 0);
    OK(ncclGroupStart());
    OK(ncclCommGrow(comm, 3, &id, -1, &grown[0], NULL));
    for (int it = 1; it < 3; it++) OK(ncclCommGrow(NULL, 3, &id, it, &grown[it], NULL));
    OK(ncclGroupEnd());
    for (int it = 0; it < 3; it++) {
        buffers[it] = new_buffer(), streams[it] = new_stream();
        put(buffers[it], it, 1, streams[it]);
    }
    OK(ncclGroupStart());
    for (int it = 0; it < 3; it++) {
        OK(ncclAllReduce(buffers[it], buffers[it], N, ncclFloat, ncclSum, grown[it], streams[it]));
    }
    OK(ncclGroupEnd());
    for (int it = 0; it < 3; it++) CHECK(has(buffers[it], total(3), 3, streams[it]));
    CHECK(ncclCommGrow(NULL, 3, &id, 1, &late, NULL) != ncclSuccess && !late);
    CHECK(ncclCommGrow(NULL, 3, &replaced_id, 1, &late, NULL) != ncclSuccess && !late);
    for (int it = 0; it < 3; it++) OK(ncclCommDestroy(grown[it]));
    check_and_destroy(comm, rank, size);
}

static void misused(ncclUniqueId id, int rank, int size) {
    ncclComm_t grown;
    ncclUniqueId zeros = {{0}};
    ncclConfig_t unset;
    memset(&unset, 0, sizeof unset);
    start(id, rank, size);
    FAILS(ncclCommGetUniqueId(NULL, &id), ncclInvalidArgument, "`comm` is null");
    FAILS(ncclCommGetUniqueId(comm, NULL), ncclInvalidArgument, "`uniqueId` is null");
    FAILS(ncclCommGrow(comm, 3, NULL, -1, NULL, NULL), ncclInvalidArgument, "is null");
    FAILS(ncclCommGrow(comm, 2, NULL, -1, &grown, NULL), ncclInvalidArgument, "not more than");
    FAILS(ncclCommGrow(comm, -3, NULL, -1, &grown, NULL), ncclInvalidArgument, "`nRanks`");
    FAILS(ncclCommGrow(comm, 3, NULL, rank, &grown, NULL), ncclInvalidArgument, "must be -1");
    FAILS(ncclCommGrow(comm, 3, NULL, -1, &grown, &unset), ncclInvalidArgument, "`config`");
    FAILS(ncclCommGrow(NULL, 3, NULL, 2, &grown, NULL), ncclInvalidArgument, "`uniqueId`");
    FAILS(ncclCommGrow(NULL, 3, &zeros, 2, &grown, NULL), ncclInvalidArgument, "not from rankwise");
    FAILS(ncclCommGrow(NULL, 3, &id, -1, &grown, NULL), ncclInvalidArgument, "after the old");
    FAILS(ncclCommGrow(NULL, 3, &id, 3, &grown, NULL), ncclInvalidArgument, "from 0 to 2");

    FAILS(ncclCommGrow(comm, 3, NULL, -1, &grown, NULL), ncclInvalidUsage, "exactly one rank");
    invite(comm, 0);
    FAILS(ncclCommGrow(comm, 3, NULL, -1, &grown, NULL), ncclInvalidUsage, "exactly one rank");
    if (rank == 1) invite(comm, 0);
    FAILS(ncclCommGrow(comm, 3 + rank, NULL, -1, &grown, NULL), ncclInvalidUsage, "differ");
    CHECK(!grown);
    check_and_destroy(comm, rank, size);
}

int main(void) {
    CHECK(pipe(ids) == 0 && pipe(signs) == 0);
    run_job(4, 0, replaced);
    run_job(3, -1, readmitted);
    run_job(4, 3, left_out_with_the_dead);
    run_job(4, 3, left_out_and_idle);
    run_job(4, 2, split_before_a_death);
    run_job(3, 1, frozen);
    run_job(3, -1, without_blocking);
    run_job(1, -1, in_a_group);
    run_job(2, -1, misused);
    puts("passed");
}
