#include <rankwise.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void check(rankwise_status status) {
    if (status != RANKWISE_OK) {
        fprintf(stderr, "%s\n", rankwise_last_error().text);
        exit(1);
    }
}

int main(void) {
    rankwise_comm *comm;
    int rank, size;
    check(rankwise_join(NULL, &comm));
    check(rankwise_rank(comm, &rank));
    check(rankwise_size(comm, &size));

    float gradients[1000];
    for (int i = 0; i < 1000; i++) gradients[i] = (float)rank;

    rankwise_call call;
    memset(&call, 0, sizeof call);
    call.collective = RANKWISE_ALL_REDUCE;
    call.type = RANKWISE_F32;
    call.op = RANKWISE_AVG;
    call.input = call.output = gradients;
    call.input_count = call.output_count = 1000;
    check(rankwise_run(comm, &call));

    printf("rank %d of %d has %g\n", rank, size, gradients[0]);
    check(rankwise_close(comm));
}
