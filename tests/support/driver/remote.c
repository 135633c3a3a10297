/* A libcuda.so.1 for a program that runs as a process of its own. It sends each call to remote.py, and waits.
 *
 * A request has a name, a thread and a count of arguments. Each argument follows, with the bytes that it points to if
 * those are read. The reply has a status, and then the bytes of the arguments that are written. */

#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { NO_DEVICE = 100, SLOT_BYTES = 128, MOST_PARAMETERS = 1024, ATTRIBUTE_BYTES = 72, TEXT_BYTES = 64 };

typedef struct {
    uint64_t value, size;
    uint64_t is_written;
} Argument;

typedef struct {
    unsigned grid[3], block[3], shared_bytes;
    void *stream, *attributes;
    unsigned attribute_count;
} Config;

#define VALUE(number) {(uint64_t)(number), 0, 0}
#define READ(pointer, size) {(uint64_t)(pointer), (size), 0}
#define WRITTEN(pointer, size) {(uint64_t)(pointer), (size), 1}
#define RESULT(pointer) WRITTEN(pointer, sizeof *(pointer))
#define SEND(name, ...) forward(#name, (Argument[]){__VA_ARGS__}, sizeof((Argument[]){__VA_ARGS__}) / sizeof(Argument))

static void transfer(int is_sent, int channel, void *bytes, uint64_t size) {
    for (ssize_t done; size; bytes = (char *)bytes + done, size -= done) {
        done = is_sent ? write(channel, bytes, size) : read(channel, bytes, size);
        if (done <= 0) {
            fputs("The stand-in for the driver has gone.\n", stderr);
            _exit(1);
        }
    }
}

static int forward(const char *function, Argument *arguments, uint64_t count) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    const char *number = getenv("TURNOUT_TEST_DRIVER");
    struct {
        char name[TEXT_BYTES];
        uint64_t thread, count;
    } head = {"", (uint64_t)pthread_self(), count};
    int status;
    if (!number) return NO_DEVICE;
    const int channel = atoi(number);
    strncpy(head.name, function, TEXT_BYTES - 1);

    pthread_mutex_lock(&lock);
    transfer(1, channel, &head, sizeof head);
    for (Argument *each = arguments; each < arguments + count; each++) {
        transfer(1, channel, each, sizeof *each);
        if (!each->is_written) transfer(1, channel, (void *)each->value, each->size);
    }
    transfer(0, channel, &status, sizeof status);
    for (Argument *each = arguments; each < arguments + count; each++) {
        if (each->is_written) transfer(0, channel, (void *)each->value, each->size);
    }
    pthread_mutex_unlock(&lock);
    return status;
}

int cuInit(unsigned flags) { return SEND(cuInit, VALUE(flags)); }
int cuDeviceGet(int *device, int index) { return SEND(cuDeviceGet, RESULT(device), VALUE(index)); }
int cuCtxGetCurrent(void **context) { return SEND(cuCtxGetCurrent, RESULT(context)); }
int cuCtxSetCurrent(void *context) { return SEND(cuCtxSetCurrent, VALUE(context)); }
int cuCtxPushCurrent_v2(void *context) { return SEND(cuCtxPushCurrent, VALUE(context)); }
int cuCtxPopCurrent_v2(void **context) { return SEND(cuCtxPopCurrent, RESULT(context)); }
int cuCtxSynchronize(void) { return SEND(cuStreamSynchronize, VALUE(0)); }
int cuDevicePrimaryCtxRelease_v2(int device) { return 0; }
int cuMemAlloc_v2(uint64_t *address, size_t size) { return SEND(cuMemAlloc, RESULT(address), VALUE(size)); }
int cuMemFree_v2(uint64_t address) { return SEND(cuMemFree, VALUE(address)); }
int cuStreamCreate(void **stream, unsigned flags) { return SEND(cuStreamCreate, RESULT(stream), VALUE(flags)); }
int cuStreamSynchronize(void *stream) { return SEND(cuStreamSynchronize, VALUE(stream)); }
int cuStreamDestroy_v2(void *stream) { return 0; }

int cuDevicePrimaryCtxRetain(void **context, int device) {
    return SEND(cuDevicePrimaryCtxRetain, RESULT(context), VALUE(device));
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    return SEND(cuDeviceGetAttribute, RESULT(value), VALUE(attribute), VALUE(device));
}

int cuMemcpyHtoD_v2(uint64_t address, const void *source, size_t size) {
    return SEND(cuMemcpyHtoD, VALUE(address), READ(source, size), VALUE(size));
}

int cuMemcpyDtoH_v2(void *target, uint64_t address, size_t size) {
    return SEND(cuMemcpyDtoH, WRITTEN(target, size), VALUE(address), VALUE(size));
}

int cuMemsetD8Async(uint64_t address, unsigned char value, size_t size, void *stream) {
    return SEND(cuMemsetD8Async, VALUE(address), VALUE(value), VALUE(size), VALUE(stream));
}

int cuMemsetD8_v2(uint64_t address, unsigned char value, size_t size) {
    return cuMemsetD8Async(address, value, size, 0);
}

int cuGetErrorName(int status, const char **text) {
    static __thread char name[TEXT_BYTES];
    *text = name;
    if (SEND(name_of_error, VALUE(status), WRITTEN(name, sizeof name))) strcpy(name, "CUDA_ERROR_NO_DEVICE");
    return 0;
}

int cuGetErrorString(int status, const char **text) {
    *text = status == NO_DEVICE ? "start this program through the stand-in's remote.py" : "the stand-in refused";
    return 0;
}

/* An image comes with no length. PTX ends with a null, and a cubin with its table of segments or of sections. */
static uint64_t image_bytes(const char *image) {
    uint64_t tables[2];
    uint16_t sizes[4];
    if (memcmp(image, "\177ELF", 4)) return strlen(image) + 1;
    memcpy(tables, image + 32, sizeof tables);
    memcpy(sizes, image + 54, sizeof sizes);
    const uint64_t segments = tables[0] + sizes[0] * sizes[1], sections = tables[1] + sizes[2] * sizes[3];
    return segments > sections ? segments : sections;
}

int cuModuleLoadData(void **module, const char *image) {
    return SEND(cuModuleLoadData, RESULT(module), READ(image, image_bytes(image)));
}

int cuModuleGetFunction(void **function, void *module, const char *symbol) {
    return SEND(cuModuleGetFunction, RESULT(function), VALUE(module), READ(symbol, strlen(symbol) + 1));
}

int cuFuncSetAttribute(void *function, int attribute, int value) {
    return SEND(cuFuncSetAttribute, VALUE(function), VALUE(attribute), VALUE(value));
}

int cuTensorMapEncodeTiled(void *map, int dtype, unsigned rank, void *address, const uint64_t *extents,
                           const uint64_t *strides, const unsigned *box, const unsigned *steps, int interleave,
                           int swizzle, int promotion, int fill) {
    return SEND(cuTensorMapEncodeTiled, WRITTEN(map, SLOT_BYTES), VALUE(dtype), VALUE(rank), VALUE(address),
                READ(extents, 8 * rank), READ(strides, 8 * (rank - 1)), READ(box, 4 * rank), READ(steps, 4 * rank),
                VALUE(interleave), VALUE(swizzle), VALUE(promotion), VALUE(fill));
}

/* Its arguments point to others, so those go beside them: the attributes, and each parameter in a slot of its own. */
int cuLaunchKernelEx(const Config *config, void *function, void **parameters, void **extra) {
    unsigned char sizes[MOST_PARAMETERS];
    int count = 0, status = SEND(parameter_sizes, VALUE(function), WRITTEN(sizes, sizeof sizes));
    char *slots = calloc(MOST_PARAMETERS, SLOT_BYTES);
    for (; !status && count < MOST_PARAMETERS && sizes[count]; count++) {
        memcpy(slots + count * SLOT_BYTES, parameters[count], sizes[count]);
    }
    if (!status) {
        status = SEND(launch, READ(config, sizeof *config), VALUE(function), READ(slots, count * SLOT_BYTES),
                      VALUE(count), READ(config->attributes, config->attribute_count * ATTRIBUTE_BYTES));
    }
    free(slots);
    return status;
}
