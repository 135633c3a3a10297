#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Tensors are DLPack's. Your own dlpack.h is used if it was included first, or lies in one of the usual places. */
#if !defined(DLPACK_DLPACK_H_) && !defined(TURNOUT_TYPES_1) && defined(__has_include)
#if __has_include(<dlpack/dlpack.h>)
#include <dlpack/dlpack.h>
#elif __has_include(<dlpack.h>)
#include <dlpack.h>
#elif __has_include(<ATen/dlpack.h>) && !defined(TORCH_STABLE_ONLY) && !defined(TORCH_TARGET_VERSION)
#include <ATen/dlpack.h>
#endif
#endif

/* Every exported header has this block, and a program may include any number of them. */
#ifndef TURNOUT_TYPES_1
#define TURNOUT_TYPES_1

#ifndef DLPACK_DLPACK_H_
/* With no dlpack.h, these stand for it. They have its names, its numbers and its layout. */
typedef int32_t DLDeviceType;
enum { kDLCPU = 1, kDLCUDA = 2, kDLCUDAHost = 3, kDLCUDAManaged = 13 };
typedef enum {
    kDLInt = 0,
    kDLUInt = 1,
    kDLFloat = 2,
    kDLBfloat = 4,
    kDLBool = 6,
    kDLFloat8_e4m3fn = 10,
    kDLFloat8_e5m2 = 12
} DLDataTypeCode;

typedef struct {
    DLDeviceType device_type;
    int32_t device_id;
} DLDevice;

typedef struct {
    uint8_t code; /* a DLDataTypeCode */
    uint8_t bits;
    uint16_t lanes; /* always 1 */
} DLDataType;

typedef struct {
    void *data;
    DLDevice device;
    int32_t ndim;
    DLDataType dtype;
    int64_t *shape;
    int64_t *strides;     /* in elements, or NULL for a contiguous tensor */
    uint64_t byte_offset; /* from `data` to the first element */
} DLTensor;
#endif

/* Both the driver's CUstream and the runtime's cudaStream_t point to this. */
struct CUstream_st;

/* Each failure is named after the exception that Python raises for it. */
typedef enum {
    TURNOUT_OK = 0,
    TURNOUT_ARGUMENT_ERROR,      /* An argument has the wrong shape, strides, device or value. */
    TURNOUT_ARGUMENT_TYPE_ERROR, /* An argument is missing, or has the wrong dtype. */
    TURNOUT_OVERLAP_ERROR,       /* A tensor that is written shares memory with another. */
    TURNOUT_VARIANT_ERROR,       /* An axis has no such value, or the variant was not built. */
    TURNOUT_DEVICE_ERROR         /* The card is not suited, or the driver refused. */
} turnout_code;

typedef struct {
    turnout_code code;
    const char *message; /* Why it failed, or "". It lasts until this thread next calls this kernel. */
    const char *variant; /* The variant that was launched, or "". It lasts for good. */
} turnout_status;

/* As an axis's value: the arguments decide. */
#define TURNOUT_AUTO INT64_MIN

#endif
