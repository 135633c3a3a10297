// One step of an inference server: attention over a paged cache, and then a kernel of our own on its output.
// The result is compared with plain C++. docs/from-cpp.md says how to build and run it.

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <random>

#include "attention.h"
#include "card.h"
#include "output_gate.h"

constexpr int kBatch = 3, kQueries = 2;  // Each sequence has two new tokens, whose keys are in the cache already.
constexpr int kHeads = 4, kKvHeads = 2, kHeadDim = 128;
constexpr int kPages = 8, kPageSize = 16, kMostPages = 3;
constexpr float kGain = 2;
const float kScale = 1 / std::sqrt(float{kHeadDim});

std::vector<BFloat16> random_values(size_t count) {
    static std::mt19937 generator(0);
    std::normal_distribution<float> normal;
    std::vector<BFloat16> values(count);
    for (BFloat16 &value : values) value = BFloat16::truncated(normal(generator));
    return values;
}

struct Step {
    static constexpr size_t kOutputs = kBatch * kQueries * kHeads * kHeadDim;
    static constexpr size_t kCached = kPages * kPageSize * kKvHeads * kHeadDim;

    Tensor<BFloat16> q{{kBatch, kQueries, kHeads, kHeadDim}, random_values(kOutputs)};
    Tensor<BFloat16> k{{kPages, kPageSize, kKvHeads, kHeadDim}, random_values(kCached)};
    Tensor<BFloat16> v{{kPages, kPageSize, kKvHeads, kHeadDim}, random_values(kCached)};
    Tensor<int32_t> lengths{{kBatch}, {5, 40, 23}};
    Tensor<int32_t> pages{{kBatch, kMostPages}, {6, 0, 0, /**/ 2, 7, 4, /**/ 1, 5, 0}};  // a row for each sequence
    Tensor<BFloat16> gate{{kBatch * kQueries, kHeads * kHeadDim}, random_values(kOutputs)};

    Tensor<BFloat16> out{{kBatch, kQueries, kHeads, kHeadDim}};
    Tensor<float> lse{{kBatch, kHeads, kQueries}};
    Tensor<float> gated{{kBatch * kQueries, kHeads * kHeadDim}};

    // One workspace serves all the kernels of a stream. It starts as zeros, and every call leaves it so.
    Tensor<uint8_t> workspace{{static_cast<int64_t>(
        std::max({size_t{16}, turnout_attention_workspace_size(), turnout_output_gate_workspace_size()}))}};
};

turnout_status attend(Step &step, int32_t left, CUstream stream) {
    const DLTensor q = step.q.view(), k = step.k.view(), v = step.v.view();
    const DLTensor out = step.out.view(), lse = step.lse.view();
    const DLTensor pages = step.pages.view(), lengths = step.lengths.view();

    turnout_attention_options options = turnout_attention_defaults();
    options.pages = &pages;
    options.used_k = &lengths;
    options.left = left;  // how many keys before its own a query sees, or -1 for all
    options.right = 0;    // It sees none after its own, which selects the causal variant.
    options.workspace = step.workspace.data();
    options.workspace_bytes = step.workspace.bytes();
    options.workspace_is_zero = true;
    return turnout_attention(&q, &k, &v, &out, &lse, kScale, &options, stream);
}

turnout_status apply_gate(Step &step, CUstream stream) {
    std::vector<int64_t> as_matrix = {kBatch * kQueries, kHeads * kHeadDim};
    const DLTensor x = step.out.view(as_matrix), gate = step.gate.view(), y = step.gated.view();

    turnout_output_gate_options options = turnout_output_gate_defaults();
    options.gain = kGain;
    options.workspace = step.workspace.data();
    options.workspace_bytes = step.workspace.bytes();
    options.workspace_is_zero = true;
    return turnout_output_gate(&x, &gate, &y, &options, stream);
}

// Attention for one query of one head, in plain C++.
std::vector<double> expected_row(const Step &step, int sequence, int query, int head) {
    const BFloat16 *q = &step.q.values[((sequence * kQueries + query) * kHeads + head) * kHeadDim];
    const int visible = step.lengths.values[sequence] - (kQueries - 1 - query);
    std::vector<double> row(kHeadDim);
    double total = 0;
    for (int key = 0; key < visible; key++) {
        const int slot = step.pages.values[sequence * kMostPages + key / kPageSize] * kPageSize + key % kPageSize;
        const int first = (slot * kKvHeads + head / (kHeads / kKvHeads)) * kHeadDim;
        double score = 0;
        for (int d = 0; d < kHeadDim; d++) score += double{q[d]} * step.k.values[first + d];
        const double weight = std::exp(score * kScale);
        for (int d = 0; d < kHeadDim; d++) row[d] += weight * step.v.values[first + d];
        total += weight;
    }
    for (double &value : row) value /= total;
    return row;
}

double relative_error(const Step &step) {
    double error = 0, size = 0;
    for (int row = 0; row < kBatch * kQueries * kHeads; row++) {
        const auto attended = expected_row(step, row / (kQueries * kHeads), row / kHeads % kQueries, row % kHeads);
        for (int d = 0; d < kHeadDim; d++) {
            const int at = row * kHeadDim + d;
            const double expected = kGain * attended[d] / (1 + std::exp(-double{step.gate.values[at]}));
            error += std::pow(step.gated.values[at] - expected, 2);
            size += expected * expected;
        }
    }
    return std::sqrt(error / size);
}

bool run(CUstream stream) {
    Step step;
    check(cuCtxSynchronize());  // Its copies went to the default stream.
    std::printf("attention ran as %s\n", check(attend(step, -1, stream)).variant);
    std::printf("output_gate ran as %s\n", check(apply_gate(step, stream)).variant);
    check(cuStreamSynchronize(stream));
    step.gated.fetch();
    const double error = relative_error(step);
    std::printf("relative error: %.4f\n", error);

    // A sliding window needs a variant that we did not build. The call says so, and launches nothing.
    std::printf("with a window: %s\n", attend(step, 8, stream).message);
    return error < 0.01;
}

int main() try {
    CUdevice device;
    CUcontext context;
    CUstream stream;
    check(cuInit(0));
    check(cuDeviceGet(&device, 0));
    check(cuDevicePrimaryCtxRetain(&context, device));
    check(cuCtxSetCurrent(context));
    check(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    const bool is_right = run(stream);
    check(cuStreamDestroy(stream));
    return is_right ? 0 : 1;
} catch (const std::exception &error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
}
