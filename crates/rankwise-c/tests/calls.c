// Each collective in each form, messages, requests and subgroups.
#include <stdatomic.h>
#include <threads.h>

#include "check.h"

static rankwise_comm* comm;
static int rank;

#define HOLDS(array, ...) \
    EXPECT(!memcmp(array, (int32_t[]){__VA_ARGS__}, sizeof((int32_t[]){__VA_ARGS__})))

static void run(rankwise_call call) { OK(rankwise_run(comm, &call)); }

static void start_and_wait(rankwise_call call) {
    rankwise_request* request;
    OK(rankwise_start(comm, &call, 1, &request));
    finish(request);
}

static void run_in_slices(rankwise_call call) {
    rankwise_request* request;
    OK(rankwise_run_for(comm, &call, 0, &request));
    if (request) finish(request);
}

static rankwise_call rooted(rankwise_call call) {
    call.root = 1;
    return call;
}

static void each_collective(void (*make)(rankwise_call)) {
    const int32_t own[] = {rank, 10 + rank, 20 + rank};
    int32_t got[3] = {0};
    make(call_of(RANKWISE_ALL_REDUCE, own, 3, got, 3));
    HOLDS(got, 3, 33, 63);
    make(call_of(RANKWISE_ALL_GATHER, own + 1, 1, got, 3));
    HOLDS(got, 10, 11, 12);
    make(call_of(RANKWISE_REDUCE_SCATTER, own, 3, got, 1));
    HOLDS(got, 3 + 30 * rank);
    make(call_of(RANKWISE_ALL_TO_ALL, own, 3, got, 3));
    HOLDS(got, 10 * rank, 10 * rank + 1, 10 * rank + 2);
    make(call_of(RANKWISE_SCAN, own + 1, 1, got, 1));
    HOLDS(got, 10 * (rank + 1) + rank * (rank + 1) / 2);
    make(call_of(RANKWISE_EXCLUSIVE_SCAN, own + 1, 1, got, 1));
    HOLDS(got, 10 * rank + (rank == 2));
    // The other ranks needn't have the root's buffer, whatever its count.
    make(rooted(call_of(RANKWISE_BROADCAST, rank == 1 ? own : NULL, 3, got, 3)));
    HOLDS(got, 1, 11, 21);
    make(rooted(call_of(RANKWISE_SCATTER, rank == 1 ? own : NULL, 3, got, 1)));
    HOLDS(got, 10 * rank + 1);
    make(rooted(call_of(RANKWISE_GATHER, own + 2, 1, rank == 1 ? got : NULL, 3)));
    if (rank == 1) HOLDS(got, 20, 21, 22);
    make(rooted(call_of(RANKWISE_REDUCE, own, 3, rank == 1 ? got : NULL, 3)));
    if (rank == 1) HOLDS(got, 3, 33, 63);
    make(call_of(RANKWISE_BARRIER, NULL, 0, NULL, 0));

    int32_t whole[3] = {-1, -1, -1};
    whole[rank] = rank;
    make(call_of(RANKWISE_ALL_GATHER, whole + rank, 1, whole, 3));
    HOLDS(whole, 0, 1, 2);
    make(call_of(RANKWISE_REDUCE_SCATTER, whole, 3, whole + rank, 1));
    EXPECT(whole[rank] == 3 * rank && whole[(rank + 1) % 3] == (rank + 1) % 3);

    const size_t counts[] = {2, 0, 1}, each[] = {counts[rank], counts[rank], counts[rank]};
    rankwise_call uneven = call_of(RANKWISE_ALL_GATHER, own, counts[rank], got, 3);
    uneven.counts = counts;
    make(uneven);
    HOLDS(got, 0, 10, 2);
    int32_t many[6];
    uneven = call_of(RANKWISE_ALL_TO_ALL, own, 3, many, 3 * counts[rank]);
    uneven.counts = counts;
    uneven.output_counts = each;
    make(uneven);
    if (rank == 0) HOLDS(many, 0, 10, 1, 11, 2, 12);
    if (rank == 2) HOLDS(many, 20, 21, 22);
}

static void each_operator(void) {
    const int32_t expected[] = {
        [RANKWISE_SUM] = 15, [RANKWISE_PRODUCT] = 105, [RANKWISE_MIN] = 3,
        [RANKWISE_MAX] = 7,  [RANKWISE_AVG] = 5,       [RANKWISE_SCALED_SUM] = 30,
        [RANKWISE_AND] = 1,  [RANKWISE_OR] = 7,        [RANKWISE_XOR] = 1};
    for (rankwise_op op = RANKWISE_SUM; op <= RANKWISE_XOR; op++) {
        int32_t value = 3 + 2 * rank;
        rankwise_call call = call_of(RANKWISE_ALL_REDUCE, &value, 1, &value, 1);
        call.op = op;
        call.factor = 2;
        run(call);
        EXPECT(value == expected[op]);
    }
}

// The bits of 1 and of 3, as this little-endian machine has them.
static void each_type(void) {
    const uint64_t floats[][3] = {
        {RANKWISE_F16, 0x3c00, 0x4200},
        {RANKWISE_BF16, 0x3f80, 0x4040},
        {RANKWISE_F32, 0x3f800000, 0x40400000},
        {RANKWISE_F64, 0x3ff0000000000000, 0x4008000000000000},
        {RANKWISE_F8E4M3, 0x38, 0x44},
        {RANKWISE_F8E5M2, 0x3c, 0x42},
    };
    for (size_t i = 0; i < sizeof floats / sizeof *floats; i++) {
        uint64_t bits = floats[i][1];
        rankwise_call call = call_of(RANKWISE_ALL_REDUCE, &bits, 1, &bits, 1);
        call.type = (rankwise_type)floats[i][0];
        run(call);
        EXPECT(bits == floats[i][2]);
    }
    // All ones are the greatest of an unsigned type, and -1 in a signed one.
    for (rankwise_type type = RANKWISE_I8; type <= RANKWISE_U64; type++) {
        uint64_t bits = rank ? UINT64_MAX : 0, got = 0, width = 8 << (type - RANKWISE_I8) % 4;
        rankwise_call call = call_of(RANKWISE_ALL_REDUCE, &bits, 1, &got, 1);
        call.type = type;
        call.op = type < RANKWISE_U8 ? RANKWISE_MIN : RANKWISE_MAX;
        run(call);
        EXPECT(got == UINT64_MAX >> (64 - width));
    }
}

static void count_call(void* calls) { atomic_fetch_add((atomic_int*)calls, 1); }

static void requests(void) {
    static int32_t large[1 << 20];
    int32_t small = 1;
    large[12345] = rank;
    rankwise_call calls[] = {call_of(RANKWISE_ALL_REDUCE, large, 1 << 20, large, 1 << 20),
                             call_of(RANKWISE_ALL_REDUCE, &small, 1, &small, 1)};
    rankwise_request *request, *signal;
    atomic_int calls_back = 0;
    // Rank 2 makes its calls only once rank 0 has seen that they wait.
    if (rank == 2) {
        OK(rankwise_receive(comm, NULL, 0, 0, 0, NULL, &signal));
        finish(signal);
    }
    OK(rankwise_start(comm, calls, 2, &request));
    OK(rankwise_on_completion(request, count_call, &calls_back));
    if (rank == 0) {
        rankwise_outcome outcome;
        bool is_over;
        OK(rankwise_wait_for(request, 0.01, &outcome));
        OK(rankwise_test(request, &is_over));
        EXPECT(!outcome.is_over && !is_over && calls_back == 0);
        OK(rankwise_send(comm, NULL, 0, 2, 0, NULL, &signal));
        finish(signal);
    }
    OK(rankwise_request_free(request));
    while (calls_back == 0) thrd_yield();
    EXPECT(large[12345] == 3 && small == 3 && calls_back == 1);
}

static void messages(void) {
    char text[16] = "";
    rankwise_request *send, *receive;
    OK(rankwise_receive(comm, text, sizeof text, RANKWISE_ANY, 1, NULL, &receive));
    OK(rankwise_cancel(receive));
    FAILS(rankwise_wait(receive, NULL), OTHER, "cancel");
    OK(rankwise_request_free(receive));
    OK(rankwise_receive(comm, text, sizeof text, RANKWISE_ANY, RANKWISE_ANY, NULL, &receive));
    OK(rankwise_send(comm, "hello", 6, (rank + 1) % 3, UINT32_MAX, NULL, &send));
    finish(send);
    rankwise_outcome got = finish(receive);
    EXPECT(got.is_over && got.source == (rank + 2) % 3 && got.tag == UINT32_MAX && got.bytes == 6);
    EXPECT(!strcmp(text, "hello"));
}

static void subgroups(void) {
    rankwise_comm *part, *pair;
    int number;
    OK(rankwise_split(comm, rank == 1 ? -1 : 5, -rank, &part));
    EXPECT((part == NULL) == (rank == 1));
    if (!part) return;
    OK(rankwise_job_rank(part, 0, &number));
    EXPECT(number == 2);
    OK(rankwise_subgroup(comm, (int[]){0, 2}, 2, 0, &pair));
    OK(rankwise_rank(pair, &number));
    EXPECT(number == rank / 2);
    OK(barrier(part));
    OK(barrier(pair));
    OK(rankwise_close(part));
    OK(rankwise_close(pair));
}

int main(void) {
    OK(rankwise_join(NULL, &comm));
    OK(rankwise_rank(comm, &rank));
    each_collective(run);
    each_collective(start_and_wait);
    each_collective(run_in_slices);
    each_operator();
    each_type();
    requests();
    OK(barrier(comm));
    messages();
    subgroups();
    OK(rankwise_close(comm));
    puts("passed");
}
