/* Times calls of exported kernels, in this thread's CPU time. c_calls.py builds it, and reads what it prints. */

#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "attention.h"
#include "gemm.h"
#include "rms_norm.h"

enum { ROUNDS = 51, CALLS = 4000, LAYERS = 32 };

extern long launches; /* which the driver counts */

/* What changes from one call to the next. */
typedef struct {
    int layer;  /* It moves every tensor, so that each tensor map is encoded again. */
    int tokens; /* It changes their sizes, so that no plan can be reused. */
} Step;

static const DLDataType BF16 = {kDLBfloat, 16, 1}, F32 = {kDLFloat, 32, 1}, I32 = {kDLInt, 32, 1};
#define WORKSPACE ((void *)4096)

/* The driver touches no memory, so each tensor gets an address of its own and nothing more. */
static DLTensor tensor(int number, Step step, DLDataType dtype, int rank, int64_t *shape, int64_t *strides) {
    const uint64_t address = ((uint64_t)(number + 1) << 44) + ((uint64_t)step.layer << 36);
    const DLTensor made = {(void *)(uintptr_t)address, {kDLCUDA, 0}, rank, dtype, shape, strides, 0};
    return made;
}

static turnout_status rms_norm(Step step) {
    int64_t shape[] = {step.tokens, 4096}, strides[] = {4096, 1};
    const DLTensor x = tensor(0, step, BF16, 2, shape, strides), y = tensor(1, step, BF16, 2, shape, strides);
    const DLTensor weight = tensor(2, step, BF16, 1, shape + 1, strides + 1);
    turnout_rms_norm_options options = turnout_rms_norm_defaults();
    options.weight = &weight;
    options.warps = 4;
    return turnout_rms_norm(&x, &y, 1e-5f, &options, NULL);
}

static turnout_status gemm(Step step) {
    int64_t rows[] = {step.tokens, 4096}, square[] = {4096, 4096}, strides[] = {4096, 1};
    const DLTensor a = tensor(0, step, BF16, 2, rows, strides), b = tensor(1, step, BF16, 2, square, strides);
    const DLTensor c = tensor(2, step, BF16, 2, rows, strides);
    turnout_gemm_options options = turnout_gemm_defaults();
    options.size = TURNOUT_GEMM_SIZE_LARGE;
    options.workspace = WORKSPACE;
    options.workspace_bytes = turnout_gemm_workspace_size();
    return turnout_gemm(&a, &b, &c, &options, NULL);
}

static turnout_status paged_attention(Step step) {
    int64_t queries[] = {step.tokens, 1, 32, 128}, query_strides[] = {4096, 4096, 128, 1};
    int64_t cache[] = {4096, 128, 8, 128}, cache_strides[] = {131072, 1024, 128, 1};
    int64_t rows[] = {step.tokens, 32, 1}, table[] = {step.tokens, 64};
    const DLTensor q = tensor(0, step, BF16, 4, queries, query_strides);
    const DLTensor k = tensor(1, step, BF16, 4, cache, cache_strides);
    const DLTensor v = tensor(2, step, BF16, 4, cache, cache_strides);
    const DLTensor out = tensor(3, step, BF16, 4, queries, query_strides), lse = tensor(4, step, F32, 3, rows, NULL);
    const DLTensor pages = tensor(5, step, I32, 2, table, NULL), lengths = tensor(6, step, I32, 1, table, NULL);
    turnout_attention_options options = turnout_attention_defaults();
    options.pages = &pages;
    options.used_k = &lengths;
    options.right = 0;
    options.workspace = WORKSPACE;
    options.workspace_bytes = turnout_attention_workspace_size();
    return turnout_attention(&q, &k, &v, &out, &lse, 0.088f, &options, NULL);
}

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

/* Prints each round's time for one call. */
static void measure(const char *title, turnout_status (*call)(Step), int layers, int sizes) {
    printf("%s", title);
    for (int round = 0; round < ROUNDS; round++) {
        const long before = launches;
        const double start = seconds();
        for (int n = 0; n < CALLS; n++) {
            const Step step = {n % layers, 64 + n % sizes};
            const turnout_status status = call(step);
            if (status.code == TURNOUT_OK) continue;
            fprintf(stderr, "%s\n", status.message);
            exit(1);
        }
        printf("\t%g", (seconds() - start) / CALLS);
        if (launches - before < CALLS) exit(1);
    }
    printf("\n");
}

static void measure_each_way(const char *name, turnout_status (*call)(Step)) {
    printf("%s\t", name);
    measure("same", call, 1, 1);
    printf("%s\t", name);
    measure("addresses", call, LAYERS, 1);
    printf("%s\t", name);
    measure("sizes", call, LAYERS, 1000);
}

int main(void) {
    measure_each_way("rms_norm", rms_norm);
    measure_each_way("gemm", gemm);
    measure_each_way("paged attention", paged_attention);
    return 0;
}
