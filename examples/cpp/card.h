// What any CUDA program has some form of: error checks, bf16 numbers, and tensors in the card's memory.

#pragma once

#include <cuda.h>

#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <utility>
#include <vector>

#include "attention.h"  // for DLTensor and turnout_status, which every exported header has

inline void check(CUresult result) {
    const char *name = "an unknown error";
    if (result == CUDA_SUCCESS) return;
    cuGetErrorName(result, &name);
    throw std::runtime_error(name);
}

inline turnout_status check(turnout_status status) {
    if (status.code != TURNOUT_OK) throw std::runtime_error(status.message);
    return status;
}

// The upper half of a float.
struct BFloat16 {
    uint16_t bits;

    static BFloat16 truncated(float value) {
        uint32_t word;
        std::memcpy(&word, &value, sizeof word);
        return {static_cast<uint16_t>(word >> 16)};
    }

    operator float() const {
        const uint32_t word = uint32_t{bits} << 16;
        float value;
        std::memcpy(&value, &word, sizeof value);
        return value;
    }
};

inline DLDataType dtype_of(BFloat16) { return {kDLBfloat, 16, 1}; }
inline DLDataType dtype_of(float) { return {kDLFloat, 32, 1}; }
inline DLDataType dtype_of(int32_t) { return {kDLInt, 32, 1}; }
inline DLDataType dtype_of(uint8_t) { return {kDLUInt, 8, 1}; }

// A contiguous tensor on the first card, with a copy of its values on the host.
template <class Element>
class Tensor {
  public:
    std::vector<Element> values;

    // With no values, it holds zeros.
    explicit Tensor(std::vector<int64_t> shape, std::vector<Element> first = {})
        : values(std::move(first)), shape_(std::move(shape)) {
        size_t count = 1;
        for (int64_t size : shape_) count *= static_cast<size_t>(size);
        values.resize(count);
        check(cuMemAlloc(&address_, bytes()));
        check(cuMemcpyHtoD(address_, values.data(), bytes()));
    }
    Tensor(const Tensor &) = delete;
    Tensor &operator=(const Tensor &) = delete;
    ~Tensor() { cuMemFree(address_); }

    size_t bytes() const { return values.size() * sizeof(Element); }
    void *data() const { return reinterpret_cast<void *>(address_); }
    void fetch() { check(cuMemcpyDtoH(values.data(), address_, bytes())); }

    // A DLTensor owns nothing, not even its shape. With no strides, it is contiguous.
    DLTensor view(std::vector<int64_t> &shape) const {
        return {data(), {kDLCUDA, 0}, static_cast<int32_t>(shape.size()), dtype_of(Element{}), shape.data(), nullptr, 0};
    }
    DLTensor view() { return view(shape_); }

  private:
    std::vector<int64_t> shape_;
    CUdeviceptr address_ = 0;
};
