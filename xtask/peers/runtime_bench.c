// Times what an MPI library does around its transfers, on 2 ranks. Prints `name,microseconds`.
// Each figure is the median of several batches, as rank 0 sees them.
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { BATCHES = 15, MOST = 20000 };
static const MPI_Comm WORLD = MPI_COMM_WORLD;
static int rank, peer;
static double in[MOST], out;
static MPI_Request requests[MOST];
static MPI_Message messages[MOST];

// A trial times its own work on `n` items, and gives seconds.
typedef double Trial(int n);

static double duplicate_use_free(int n) {
    double start = MPI_Wtime();
    for (int i = 0; i < n; i++) {
        MPI_Comm comm;
        MPI_Comm_dup(WORLD, &comm);
        MPI_Allreduce(&out, in, 1, MPI_DOUBLE, MPI_SUM, comm);
        MPI_Comm_free(&comm);
    }
    return MPI_Wtime() - start;
}

static double exchange(int n, int polls) {
    double start = MPI_Wtime();
    for (int i = 0; i < n; i++) {
        MPI_Request both[2];
        MPI_Status statuses[2];
        MPI_Irecv(in, 1, MPI_DOUBLE, peer, MOST, WORLD, both);
        MPI_Isend(&out, 1, MPI_DOUBLE, peer, MOST, WORLD, both + 1);
        for (int done = 0; polls && !done;) MPI_Testall(2, both, &done, statuses);
        if (!polls) MPI_Waitall(2, both, statuses);
    }
    return MPI_Wtime() - start;
}

static double exchange_waiting(int n) { return exchange(n, 0); }

static double exchange_polling(int n) { return exchange(n, 1); }

static double all_reduce(int n) {
    double start = MPI_Wtime();
    for (int i = 0; i < n; i++) MPI_Allreduce(&out, in, 1, MPI_DOUBLE, MPI_SUM, WORLD);
    return MPI_Wtime() - start;
}

static double all_reduce_request(int n) {
    double start = MPI_Wtime();
    for (int i = 0; i < n; i++) {
        MPI_Iallreduce(&out, in, 1, MPI_DOUBLE, MPI_SUM, WORLD, requests);
        MPI_Wait(requests, MPI_STATUS_IGNORE);
    }
    return MPI_Wtime() - start;
}

// Leaves `n` messages waiting at each rank, with the tags below `n`.
static void send_all(int n) {
    for (int tag = 0; tag <= n; tag++) MPI_Send(&out, 1, MPI_DOUBLE, peer, tag, WORLD);
    MPI_Recv(in, 1, MPI_DOUBLE, peer, n, WORLD, MPI_STATUS_IGNORE);
}

static void post_all(int n) {
    for (int tag = 0; tag < n; tag++) MPI_Irecv(in + tag, 1, MPI_DOUBLE, peer, tag, WORLD, requests + tag);
}

static double cancel_all(int n) {
    double start = MPI_Wtime();
    for (int tag = n; tag--;) {
        MPI_Cancel(requests + tag);
        MPI_Wait(requests + tag, MPI_STATUS_IGNORE);
    }
    return MPI_Wtime() - start;
}

static double receive_by_tag(int n) {
    send_all(n);
    double start = MPI_Wtime();
    for (int tag = n; tag--;) MPI_Recv(in, 1, MPI_DOUBLE, peer, tag, WORLD, MPI_STATUS_IGNORE);
    return MPI_Wtime() - start;
}

static double matched_probe(int n) {
    send_all(n);
    double start = MPI_Wtime();
    for (int i = 0; i < n; i++) MPI_Mprobe(peer, MPI_ANY_TAG, WORLD, messages + i, MPI_STATUS_IGNORE);
    for (int i = n; i--;) MPI_Mrecv(in, 1, MPI_DOUBLE, messages + i, MPI_STATUS_IGNORE);
    return MPI_Wtime() - start;
}

static double cancel(int n) {
    post_all(n);
    return cancel_all(n);
}

// Each of `n` exchanges, beside as many unrelated receives.
static double exchange_beside_receives(int n) {
    post_all(n);
    MPI_Barrier(WORLD);
    double time = exchange_waiting(n);
    cancel_all(n);
    return time;
}

// Each of `n` requests, in one call that finds only the last one done.
static double wait_any(int n) {
    post_all(n);
    MPI_Barrier(WORLD);
    MPI_Send(&out, 1, MPI_DOUBLE, peer, n - 1, WORLD);
    int index;
    double start = MPI_Wtime();
    MPI_Waitany(n, requests, &index, MPI_STATUS_IGNORE);
    double time = MPI_Wtime() - start;
    cancel_all(n - 1);
    return time;
}

static int by_value(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void report(const char *name, Trial *trial, int n) {
    double times[BATCHES];
    for (int batch = 0; batch < BATCHES; batch++) {
        MPI_Barrier(WORLD);
        times[batch] = trial(n);
    }
    qsort(times, BATCHES, sizeof *times, by_value);
    if (rank == 0) printf("%s,%.4f\n", name, times[BATCHES / 2] / n * 1e6);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    peer = 1 - rank;
    report("duplicate + all-reduce + free", duplicate_use_free, 1000);
    report("exchange by waiting", exchange_waiting, 5000);
    report("exchange by polling", exchange_polling, 5000);
    report("all-reduce", all_reduce, 5000);
    report("all-reduce as a request", all_reduce_request, 5000);
    report("receive by tag among 1000", receive_by_tag, 1000);
    report("receive by tag among 10000", receive_by_tag, 10000);
    report("matched probe among 1000", matched_probe, 1000);
    report("matched probe among 10000", matched_probe, 10000);
    report("cancel among 1000", cancel, 1000);
    report("cancel among 10000", cancel, 10000);
    report("exchange beside 1000 receives", exchange_beside_receives, 1000);
    report("exchange beside 10000 receives", exchange_beside_receives, 10000);
    report("wait for any: each of 1000", wait_any, 1000);
    report("wait for any: each of 10000", wait_any, 10000);
    return MPI_Finalize();
}
