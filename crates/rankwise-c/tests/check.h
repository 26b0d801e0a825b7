// What the tests in C share. Each is a job of 3 ranks, unless it says otherwise.
#pragma once

#include <rankwise.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static inline void expect(bool holds, const char* claim, int line) {
    if (holds) return;
    fprintf(stderr, "line %d: %s\nthe last error: %s\n", line, claim, rankwise_last_error().text);
    exit(1);
}

#define EXPECT(claim) expect(claim, #claim, __LINE__)
#define OK(call) EXPECT((call) == RANKWISE_OK)
#define FAILS(call, status, words) \
    EXPECT((call) == RANKWISE_ERROR_##status && strstr(rankwise_last_error().text, words))

// A sum of `int32_t`.
static inline rankwise_call call_of(rankwise_collective collective, const void* input,
                                    size_t input_count, void* output, size_t output_count) {
    rankwise_call call;
    memset(&call, 0, sizeof call);
    call.collective = collective;
    call.type = RANKWISE_I32;
    call.input = input;
    call.input_count = input_count;
    call.output = output;
    call.output_count = output_count;
    return call;
}

static inline rankwise_status barrier(rankwise_comm* comm) {
    rankwise_call call = call_of(RANKWISE_BARRIER, NULL, 0, NULL, 0);
    return rankwise_run(comm, &call);
}

static inline rankwise_outcome finish(rankwise_request* request) {
    rankwise_outcome outcome;
    OK(rankwise_wait(request, &outcome));
    OK(rankwise_request_free(request));
    return outcome;
}
