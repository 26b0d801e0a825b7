/* What the C tests share. They load CUDA's driver themselves, so building them needs no toolkit. */
#ifndef CHECK_H
#define CHECK_H

#define _GNU_SOURCE
#include <dlfcn.h>
#include <math.h>
#include <nccl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static inline void check(int holds, const char *file, int line, const char *condition) {
    if (holds) return;
    fprintf(stderr, "%s:%d: %s is false; the last error is: %s\n", file, line, condition,
            ncclGetLastError(NULL));
    exit(1);
}

#define CHECK(condition) check(!!(condition), __FILE__, __LINE__, #condition)
#define OK(call) CHECK((call) == ncclSuccess)
#define FAILS(call, code, words) CHECK((call) == (code) && strstr(ncclGetLastError(NULL), words))

/* Each of the driver's functions that is used takes up to four words. */
#define CU(name, ...) CHECK(cu(#name, (uintptr_t[5]){0, __VA_ARGS__} + 1) == 0)
#define W(value) ((uintptr_t)(value))

static inline int cu(const char *name, const uintptr_t *words) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    CHECK(driver);
    int (*function)(uintptr_t, uintptr_t, uintptr_t, uintptr_t);
    *(void **)&function = dlsym(driver, name);
    CHECK(function);
    return function(words[0], words[1], words[2], words[3]);
}

static inline void *current_context(void) {
    void *context;
    CU(cuCtxGetCurrent, W(&context));
    return context;
}

static inline void use_gpu(void) {
    void *context;
    CU(cuInit, 0);
    CU(cuDevicePrimaryCtxRetain, W(&context), 0);
    CU(cuCtxSetCurrent, W(context));
}

static inline cudaStream_t new_stream(void) {
    cudaStream_t stream;
    CU(cuStreamCreate, W(&stream), 1);
    return stream;
}

/* Odd, so that blocks lie at odd places. */
enum { N = 1001, MOST = 4 };

static inline float *new_buffer(void) {
    void *buffer;
    OK(ncclMemAlloc(&buffer, MOST * N * sizeof(float)));
    return (float *)buffer;
}

/* Gives element i of a block the value first + i * step. */
static inline void put(float *block, float first, float step, cudaStream_t stream) {
    float values[N];
    for (int i = 0; i < N; i++) values[i] = first + i * step;
    CU(cuMemcpyHtoDAsync_v2, W(block), W(values), sizeof values, W(stream));
    CU(cuStreamSynchronize, W(stream));
}

/* Whether a block is so, once the stream has done its work. NaN counts as equal to itself. */
static inline int has(const float *block, float first, float step, cudaStream_t stream) {
    float values[N];
    CU(cuStreamSynchronize, W(stream));
    CU(cuMemcpyDtoHAsync_v2, W(values), W(block), sizeof values, W(stream));
    CU(cuStreamSynchronize, W(stream));
    for (int i = 0; i < N; i++) {
        if (isnan(first) ? !isnan(values[i]) : values[i] != first + i * step) {
            fprintf(stderr, "element %d is %g, not %g\n", i, values[i], first + i * step);
            return 0;
        }
    }
    return 1;
}

/* The sum of all ranks' numbers. */
static inline float total(int size) { return size * (size - 1) / 2; }

static inline void check_sum(ncclComm_t comm, int rank, int size, float *data, cudaStream_t stream) {
    int told_rank, told_size;
    OK(ncclCommUserRank(comm, &told_rank));
    OK(ncclCommCount(comm, &told_size));
    CHECK(told_rank == rank && told_size == size);
    put(data, rank, 1, stream);
    OK(ncclAllReduce(data, data, N, ncclFloat, ncclSum, comm, stream));
    CHECK(has(data, total(size), size, stream));
}

static inline ncclResult_t state_of(ncclComm_t comm) {
    ncclResult_t state;
    OK(ncclCommGetAsyncError(comm, &state));
    return state;
}

static inline ncclResult_t state_after(ncclResult_t passing, ncclComm_t comm) {
    while (state_of(comm) == passing) usleep(1000);
    return state_of(comm);
}

/* A pipe from one rank to another, which `main` opens. */
static int signs[2];

static inline void give_sign(void) { CHECK(write(signs[1], "", 1) == 1); }

static inline void await_signs(int count) {
    for (char sign; count > 0; count--) CHECK(read(signs[0], &sign, 1) == 1);
}

/* Runs each rank in a child. This process has none, and makes the id. Rank `victim` must be killed. */
static inline void run_job(int size, int victim, void (*work)(ncclUniqueId, int rank, int size)) {
    ncclUniqueId id;
    OK(ncclGetUniqueId(&id));
    pid_t children[MOST];
    for (int rank = 0; rank < size; rank++) {
        children[rank] = fork();
        CHECK(children[rank] >= 0);
        if (children[rank] == 0) {
            use_gpu();
            work(id, rank, size);
            exit(0);
        }
    }
    for (int rank = 0, status; rank < size; rank++) {
        CHECK(waitpid(children[rank], &status, 0) > 0);
        CHECK(status == (rank == victim ? SIGKILL : 0));
    }
}

#endif
