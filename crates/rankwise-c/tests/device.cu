// Collectives and messages on a GPU's memory, for 2 ranks.
#include <cuda_runtime.h>

#include "check.h"

#define CUDA(call) EXPECT((call) == cudaSuccess)

const size_t COUNT = 1 << 20;

__global__ void fill(int32_t* data, int32_t value) {
    data[blockIdx.x * blockDim.x + threadIdx.x] = value;
}

static int32_t at(const int32_t* element, cudaStream_t stream) {
    int32_t value;
    CUDA(cudaMemcpyAsync(&value, element, sizeof value, cudaMemcpyDeviceToHost, stream));
    CUDA(cudaStreamSynchronize(stream));
    return value;
}

int main() {
    rankwise_comm* comm;
    int rank;
    OK(rankwise_join(NULL, &comm));
    OK(rankwise_rank(comm, &rank));
    int32_t *own, *got;
    cudaStream_t stream;
    CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    CUDA(cudaMalloc(&own, COUNT * sizeof *own));
    CUDA(cudaMalloc(&got, 2 * COUNT * sizeof *got));
    const rankwise_stream on = {0, stream};

    // What the last element of the output comes to, when rank r gives r + 1 and the root is rank 0.
    const struct {
        rankwise_collective collective;
        size_t output_count;
        int32_t expected[2];
    } cases[] = {
        {RANKWISE_ALL_REDUCE, COUNT, {3, 3}},
        {RANKWISE_REDUCE, COUNT, {3, -1}},
        {RANKWISE_BROADCAST, COUNT, {1, 1}},
        {RANKWISE_ALL_GATHER, 2 * COUNT, {2, 2}},
        {RANKWISE_REDUCE_SCATTER, COUNT / 2, {3, 3}},
        {RANKWISE_ALL_TO_ALL, COUNT, {2, 2}},
        {RANKWISE_GATHER, 2 * COUNT, {2, -1}},
        {RANKWISE_SCATTER, COUNT / 2, {1, 1}},
        {RANKWISE_SCAN, COUNT, {1, 3}},
        {RANKWISE_EXCLUSIVE_SCAN, COUNT, {0, 1}},
    };
    rankwise_request *request, *receive;
    for (auto& it : cases) {
        fill<<<COUNT / 256, 256, 0, stream>>>(own, rank + 1);
        fill<<<2 * COUNT / 256, 256, 0, stream>>>(got, -1);
        rankwise_call call = call_of(it.collective, own, COUNT, got, it.output_count);
        OK(rankwise_enqueue(comm, &call, &on, &request));
        EXPECT(at(got + it.output_count - 1, stream) == it.expected[rank]);
        finish(request);
    }

    int32_t on_host = 0;
    rankwise_call wrong = call_of(RANKWISE_ALL_REDUCE, &on_host, 1, &on_host, 1);
    FAILS(rankwise_enqueue(comm, &wrong, &on, NULL), ARGUMENT, "");

    fill<<<COUNT / 256, 256, 0, stream>>>(own, 7 + rank);
    fill<<<2 * COUNT / 256, 256, 0, stream>>>(got, -1);
    OK(rankwise_receive(comm, got, 2 * COUNT * sizeof *got, 1 - rank, 0, &on, &receive));
    OK(rankwise_send(comm, own, COUNT * sizeof *own, 1 - rank, 0, &on, &request));
    finish(request);
    EXPECT(finish(receive).bytes == COUNT * sizeof *own);
    EXPECT(at(got + COUNT - 1, stream) == 8 - rank && at(got + COUNT, stream) == -1);
    OK(rankwise_close(comm));
    puts("passed");
}
