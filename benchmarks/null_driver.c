/* A libcuda.so.1 for one sm90 card that does no work, so that only its caller's time is left. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>

#define NOTHING(name) int name(void) { return 0; }
#define GIVES(name, type, value) int name(type *result) { *result = (type)(value); return 0; }

long launches;

NOTHING(cuInit) NOTHING(cuCtxSetCurrent) NOTHING(cuCtxGetLimit) NOTHING(cuCtxSetLimit) NOTHING(cuGetErrorString)
NOTHING(cuFuncSetAttribute) NOTHING(cuFuncSetCacheConfig) NOTHING(cuTensorMapEncodeTiled) NOTHING(cuMemsetD8Async)
NOTHING(cuThreadExchangeStreamCaptureMode) NOTHING(cuStreamGetId) NOTHING(cuGetErrorName)
NOTHING(cuCtxPushCurrent_v2) NOTHING(cuCtxPopCurrent_v2)
GIVES(cuDriverGetVersion, int, 13000) GIVES(cuDeviceGet, int, 0) GIVES(cuMemAlloc, long, 1 << 20)
GIVES(cuCtxGetCurrent, long, 8) GIVES(cuDevicePrimaryCtxRetain, long, 8)
GIVES(cuModuleLoadData, long, 8) GIVES(cuModuleGetFunction, long, 8)

int cuLaunchKernelEx(void) { return launches++, 0; }
int cuStreamIsCapturing(void *stream, int *status) { return *status = 0, 0; }
int cuFuncGetAttribute(int *value, int which) { return *value = which == 0 ? 1024 : 0, 0; }
int cuPointerGetAttribute(long *value, int which, long pointer) { return *value = pointer, 0; }
int cuDeviceGetAttribute(int *value, int which) {
    return *value = which == 75 ? 9 : which == 76 ? 0 : which == 16 ? 132 : 232448, 0;
}

int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long long flags, int *status) {
    *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), name);
    if (status) *status = !*function;
    return 0;
}
