/* A libcuda.so.1 whose functions are Python's. cuda.bindings asks one function for every other, and C links to each. */

#include <stdint.h>

void *(*find)(const char *name); /* set from Python */

int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long long flags, int *status) {
    *function = find(name);
    if (status) *status = !*function;
    return 0;
}

/* Every argument is an integer or a pointer, and none has more than twelve, so one type serves them all. */
#define PARAMETERS \
    uintptr_t a, uintptr_t b, uintptr_t c, uintptr_t d, uintptr_t e, uintptr_t f, uintptr_t g, uintptr_t h, \
        uintptr_t i, uintptr_t j, uintptr_t k, uintptr_t l
#define AS(symbol, name) \
    int symbol(PARAMETERS) { return ((int (*)(PARAMETERS))find(#name))(a, b, c, d, e, f, g, h, i, j, k, l); }
#define FORWARD(name) AS(name, name)

FORWARD(cuInit)
FORWARD(cuGetErrorName)
FORWARD(cuGetErrorString)
FORWARD(cuDeviceGet)
FORWARD(cuDeviceGetAttribute)
FORWARD(cuDevicePrimaryCtxRetain)
FORWARD(cuCtxGetCurrent)
AS(cuCtxPushCurrent_v2, cuCtxPushCurrent)
AS(cuCtxPopCurrent_v2, cuCtxPopCurrent)
FORWARD(cuMemsetD8Async)
FORWARD(cuModuleLoadData)
FORWARD(cuModuleGetFunction)
FORWARD(cuFuncSetAttribute)
FORWARD(cuTensorMapEncodeTiled)
FORWARD(cuLaunchKernelEx)
