/* ---- How a kernel is described. Part 3 fills these in. ---- */

typedef struct tn_call tn_call;

enum { TN_NONE = -1 };

typedef struct {
    int64_t number; /* as the header gives it to callers */
    const char *text;
    int64_t fallback; /* the value that stands in if this one was not built, or TURNOUT_AUTO */
} tn_value;

typedef struct {
    const char *name;
    int64_t (*pick)(tn_call *); /* It gives TURNOUT_AUTO if it refuses the call. An axis may have no pick. */
    int64_t otherwise;          /* for when nothing in the call decides, or TURNOUT_AUTO if the caller must */
    int64_t off;                /* or TURNOUT_AUTO if it has none */
    bool opt_in;
    int count;
    tn_value values[TN_MOST_VALUES];
} tn_axis;

typedef enum { TN_FIXED, TN_NAMED, TN_IS_AXIS, TN_FOLLOWS_AXIS } tn_binding;

/* A tensor's dtype, its dimension of unit stride or its alignment: one result, or one for each value of an axis. */
typedef struct {
    tn_binding binding;
    int axis;
    int results[TN_MOST_VALUES];
} tn_part;

typedef struct {
    const char *name;
    tn_binding binding;
    int64_t which; /* the fixed size, the name's number or the axis */
} tn_dimension;

typedef enum { TN_IN, TN_OUT, TN_IN_OUT } tn_role;

typedef struct {
    const char *name;
    tn_role role;
    bool optional;
    int rank;
    tn_dimension dimensions[TN_MOST_RANK];
    tn_part dtype, unit, align;
    const char *dtypes, *units; /* those that it may have, for messages */
} tn_tensor;

typedef struct {
    const char *name;
    int dtype;
    int position; /* among all the arguments */
} tn_scalar;

/* One compiled entry point. */
typedef struct {
    const char *symbol;
    const char *cubin, *ptx;
    unsigned threads, shared_bytes, cluster;
    bool can_be_dependent;
} tn_code;

typedef struct {
    const char *label;
    int branch;
    int64_t axes[TN_AXES + 1];
    int written[TN_TENSORS + 1]; /* It ends with TN_NONE. */
    size_t counter_bytes;        /* in the workspace */
    bool (*plan)(tn_call *);
    int codes[TN_MOST_LAUNCHES + 1]; /* It ends with TN_NONE. */
} tn_variant;

typedef struct {
    int branch;
    int64_t axes[TN_AXES + 1];
    int reason;
} tn_ruled_out;

typedef struct {
    const char *name, *arguments;
    const char *bundle, *built_with;
    const tn_tensor *tensors;
    const tn_scalar *scalars;
    const tn_axis *axes;
    const char *const *quoted_names; /* of the named dimensions */
    const tn_variant *variants;
    const tn_ruled_out *ruled_out;
    const char *const *reasons;
    int scalar_count, axis_count, variant_count, ruled_out_count;
} tn_kernel;

static int tn_switch(int branch, const int64_t *axes);
static const tn_code *tn_code_at(int number);

/* ---- A call, on its way from the caller's arguments to its launches. ---- */

/* The arguments, in the order of the kernel's tables. C has no empty arrays, so some have a spare element. */
typedef struct {
    const DLTensor *tensors[TN_TENSORS];
    int64_t scalars[TN_SCALARS + 1]; /* A float is held as its bits. */
    int64_t axes[TN_AXES + 1];
    int capability;
    bool dependent_launch;
    void *workspace;
    size_t workspace_bytes;
    bool workspace_is_zero;
} tn_request;

/* All about a tensor but its address. One that the caller left out has sizes of 0. */
typedef struct {
    bool given, empty;
    int dtype, rank;
    int misalignment; /* the address modulo 16 */
    int64_t shape[TN_MOST_RANK], strides[TN_MOST_RANK];
} tn_geometry;

typedef struct {
    turnout_code code;
    size_t length;
    char text[TN_MESSAGE_BYTES];
} tn_failure;

typedef struct tn_card {
    struct tn_card *next;
    int index, capability, multiprocessors, shared_limit;
    CUcontext context;
    CUfunction functions[TN_CODES + 1]; /* Each is NULL until it is loaded. */
} tn_card;

/* A parameter that holds an address, which changes from call to call. */
typedef struct {
    int word;   /* in the plan's parameters */
    int tensor; /* or TN_WORKSPACE */
    uint64_t shift;
} tn_slot;

enum { TN_WORKSPACE = TN_TENSORS, TN_MAP_RANK = 5, TN_MAP_WORDS = 16 };

/* A tensor map as the kernel declares it. The dimensions and the box go innermost first. */
typedef struct {
    int tensor, rank;
    int dimensions[TN_MAP_RANK];
    cuuint32_t box[TN_MAP_RANK];
    CUtensorMapSwizzle swizzle;
    int end;    /* the dimension along which a box may stop short, or TN_NONE */
    int folded; /* a dimension that is left out to make room for that, or TN_NONE */
} tn_map_type;

/* The arguments of cuTensorMapEncodeTiled. */
typedef struct {
    tn_slot slot;
    CUtensorMapDataType dtype;
    cuuint32_t rank, box[TN_MAP_RANK];
    cuuint64_t extents[TN_MAP_RANK], strides[TN_MAP_RANK];
    CUtensorMapSwizzle swizzle;
    bool is_small_on_blackwell;
    uint64_t encoded_for; /* the address that the parameter now holds, or 0 */
} tn_map;

typedef struct {
    bool is_dependent;
    CUfunction function;
    CUlaunchConfig config;
    CUlaunchAttribute attributes[2];
    void **parameters;
} tn_launch;

/* A tensor that has elements. */
typedef struct {
    int tensor;
    bool written;
    int64_t span; /* the bytes from its first element to the end of its last */
} tn_region;

enum { TN_KEY_WORDS = 1 + TN_SCALARS + TN_AXES + TN_TENSORS * (2 + 2 * TN_MOST_RANK) };

/* All that the calls with one set of sizes share. */
typedef struct {
    int key_words, launch_count, parameter_count, word_count, slot_count, map_count, region_count;
    const tn_variant *variant;
    tn_card *card;
    size_t workspace_bytes;
    int64_t key[TN_KEY_WORDS];
    tn_region regions[TN_TENSORS];
    tn_launch launches[TN_MOST_LAUNCHES + 1];
    tn_slot slots[TN_MOST_ADDRESSES + 1];
    tn_map maps[TN_MOST_MAPS + 1];
    void *parameters[TN_MOST_PARAMETERS + 1]; /* Each points into `words`. */
    uint64_t words[TN_MOST_PARAMETERS + TN_MOST_MAPS * TN_MAP_WORDS + 1];
} tn_plan;

struct tn_call {
    const tn_kernel *kernel;
    const tn_request *request;
    tn_failure *failure;
    tn_geometry tensors[TN_TENSORS];
    int branch;
    int64_t axes[TN_AXES + 1]; /* Each is TURNOUT_AUTO until it is selected. */
    tn_card *card;
    tn_plan *plan;
    tn_launch *launch; /* the one that is being planned, or NULL if it has no work */
    int launches_seen;
    char overflow[256]; /* the first result that did not fit, or "" */
};

static const tn_value *tn_value_of(const tn_axis *axis, int64_t number) {
    for (int n = 0; n < axis->count; n++) {
        if (axis->values[n].number == number) return &axis->values[n];
    }
    return NULL;
}

static const char *tn_spelled(const tn_kernel *kernel, int axis, int64_t number) {
    return tn_value_of(&kernel->axes[axis], number)->text;
}

/* What a part of a tensor's type is, for these values of the axes. */
static int tn_chosen(const tn_kernel *kernel, const tn_part *part, const int64_t *axes) {
    if (part->binding == TN_FIXED) return part->results[0];
    const tn_axis *axis = &kernel->axes[part->axis];
    return part->results[tn_value_of(axis, axes[part->axis]) - axis->values];
}

static int tn_element_bytes(int dtype) { return tn_dtypes[dtype].bits / 8; }

static uint64_t tn_address_of(const DLTensor *tensor) {
    return (uint64_t)(uintptr_t)tensor->data + tensor->byte_offset;
}

/* C++ may not read an enum that holds a number which an older dlpack.h does not list. */
static int32_t tn_device_type(const DLTensor *tensor) {
    int32_t type;
    memcpy(&type, &tensor->device.device_type, sizeof type);
    return type;
}

static int64_t tn_clamped(tn_wide value, int64_t least, int64_t most) {
    return value < least ? least : value > most ? most : (int64_t)value;
}

static uint64_t tn_common_divisor(uint64_t a, uint64_t b) {
    while (b) {
        const uint64_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

TN_HELPER float tn_float_from_bits(int64_t bits) {
    const uint32_t word = (uint32_t)bits;
    float value;
    memcpy(&value, &word, sizeof value);
    return value;
}

static __attribute__((unused)) int64_t tn_bits_of_float(float value) {
    uint32_t word;
    memcpy(&word, &value, sizeof word);
    return word;
}
