/* ---- Checks a call's arguments against the kernel's signature, and selects a value on each axis. ---- */

/* A loop over the tensors that the caller gave. */
#define TN_EACH_GIVEN(call, tensor) \
    for (int tensor = 0; tensor < TN_TENSORS; tensor++) \
        if ((call)->request->tensors[tensor])

static int tn_dtype_of(const DLTensor *tensor) {
    for (int n = 0; n < TN_DTYPES && tensor->dtype.lanes <= 1; n++) {
        if (tn_dtypes[n].code == tensor->dtype.code && tn_dtypes[n].bits == tensor->dtype.bits) return n;
    }
    return TN_NONE;
}

/* By NumPy's name for it, even if no kernel could take it. */
static bool tn_say_dtype(tn_call *call, int tensor) {
    static const char *const kinds[] = {"int", "uint", "float", NULL, "bfloat", "complex"};
    DLTensor one_lane = *call->request->tensors[tensor];
    const DLDataType type = one_lane.dtype;
    one_lane.dtype.lanes = 1;
    if (tn_dtype_of(&one_lane) != TN_NONE) {
        tn_say(call, "%s", tn_dtypes[tn_dtype_of(&one_lane)].long_name);
    } else if (type.code < sizeof kinds / sizeof *kinds && kinds[type.code]) {
        tn_say(call, "%s%d", kinds[type.code], type.bits);
    } else {
        tn_say(call, "DLPack's code %d", type.code);
    }
    return type.lanes > 1 && tn_say(call, "x%d", type.lanes);
}

/* What no Python array can get wrong, and a DLTensor that is filled in by hand can. */
static bool tn_check_fields(tn_call *call, int tensor) {
    const DLTensor *given = call->request->tensors[tensor];
    const char *name = call->kernel->tensors[tensor].name;
    bool empty = false;
    if (given->ndim < 0 || (given->ndim && !given->shape)) {
        return tn_fail(call, TURNOUT_ARGUMENT_ERROR, "%s is no DLTensor: its ndim is %d%s", name, (int)given->ndim,
                       given->shape ? "" : ", and its shape is NULL");
    }
    for (int n = 0; n < given->ndim; n++) {
        empty |= given->shape[n] == 0;
        if (given->shape[n] >= 0) continue;
        tn_fail(call, TURNOUT_ARGUMENT_ERROR, "%s has a negative size: its shape is ", name);
        return tn_say_shape(call, tensor);
    }
    if (given->data || empty) return true;
    return tn_fail(call, TURNOUT_ARGUMENT_TYPE_ERROR, "%s has no memory of its own: its data is NULL", name);
}

static void tn_describe(const DLTensor *given, tn_geometry *geometry) {
    int64_t packed = 1;
    geometry->given = true;
    geometry->empty = false;
    geometry->dtype = tn_dtype_of(given);
    geometry->rank = given->ndim;
    geometry->misalignment = (int)(tn_address_of(given) % 16);
    for (int n = given->ndim - 1; n >= 0; n--) {
        geometry->shape[n] = given->shape[n];
        geometry->strides[n] = given->strides ? given->strides[n] : packed;
        geometry->empty |= given->shape[n] == 0;
        packed = tn_clamped((tn_wide)packed * given->shape[n], 0, INT64_MAX);
    }
}

static void tn_fail_for_shape(tn_call *call, int tensor, turnout_code code) {
    tn_fail(call, code, "%s has shape ", call->kernel->tensors[tensor].name);
    tn_say_shape(call, tensor);
}

static bool tn_check_kind(tn_call *call, int tensor) {
    const tn_tensor *type = &call->kernel->tensors[tensor];
    const DLTensor *given = call->request->tensors[tensor];
    const int dtype = tn_dtype_of(given);
    const int allowed = type->dtype.binding == TN_FIXED ? 1 : call->kernel->axes[type->dtype.axis].count;
    bool is_allowed = false;
    for (int n = 0; n < allowed; n++) is_allowed |= type->dtype.results[n] == dtype;
    if (!is_allowed) {
        tn_fail(call, TURNOUT_ARGUMENT_TYPE_ERROR, "%s has dtype ", type->name);
        tn_say_dtype(call, tensor);
        return tn_say(call, ", but must be %s", type->dtypes);
    }
    if (given->ndim != type->rank) {
        tn_fail_for_shape(call, tensor, TURNOUT_ARGUMENT_ERROR);
        tn_say(call, ", but must have the dimensions (");
        for (int n = 0; n < type->rank; n++) tn_say(call, "%s%s", n ? ", " : "", type->dimensions[n].name);
        return tn_say(call, ")");
    }
    tn_describe(given, &call->tensors[tensor]);
    return type->role != TN_OUT || tn_check_writable(call, tensor);
}

/* For a named dimension, the first tensor that has it, and its size there. */
typedef struct {
    bool is_known;
    int tensor;
    int64_t size;
} tn_first_use;

static bool tn_check_size(tn_call *call, int tensor, int n, tn_first_use *uses) {
    const tn_kernel *kernel = call->kernel;
    const tn_dimension *dimension = &kernel->tensors[tensor].dimensions[n];
    const int64_t size = call->tensors[tensor].shape[n];
    if (size > TN_MAX_EXTENT) {
        tn_digits digits;
        tn_fail_for_shape(call, tensor, TURNOUT_ARGUMENT_ERROR);
        return tn_say(call, ", and the limit for a dimension is %s", tn_grouped(&digits, TN_MAX_EXTENT));
    }
    if (dimension->binding == TN_FIXED) {
        if (size == dimension->which) return true;
        tn_fail_for_shape(call, tensor, TURNOUT_ARGUMENT_ERROR);
        return tn_say(call, ", but its dimension %d must be %" PRId64, n, dimension->which);
    }
    if (dimension->binding == TN_IS_AXIS) {
        if (tn_value_of(&kernel->axes[dimension->which], size)) return true;
        tn_fail_for_shape(call, tensor, TURNOUT_VARIANT_ERROR);
        tn_say(call, ", but its dimension %d is axis %s, which has no value %" PRId64 ": its values are ", n,
               dimension->name, size);
        return tn_say_values(call, &kernel->axes[dimension->which]);
    }
    tn_first_use *first = &uses[dimension->which];
    if (!first->is_known) {
        first->is_known = true;
        first->tensor = tensor;
        first->size = size;
    }
    if (size == first->size) return true;
    tn_fail(call, TURNOUT_ARGUMENT_ERROR, "dimension %s is %" PRId64 " in %s, of shape ",
            kernel->quoted_names[dimension->which], first->size, kernel->tensors[first->tensor].name);
    tn_say_shape(call, first->tensor);
    tn_say(call, ", but %" PRId64 " in %s, of shape ", size, kernel->tensors[tensor].name);
    return tn_say_shape(call, tensor);
}

/* The checks that need no axis. */
static bool tn_check_tensors(tn_call *call) {
    tn_first_use uses[TN_NAMES + 1];
    memset(uses, 0, sizeof uses);
    memset(call->tensors, 0, sizeof call->tensors);
    TN_EACH_GIVEN(call, tensor) {
        if (!tn_check_kind(call, tensor)) return false;
    }
    for (int tensor = 0; tensor < TN_TENSORS; tensor++) {
        tn_geometry *geometry = &call->tensors[tensor];
        if (!geometry->given) geometry->empty = true;
        for (int n = 0; n < geometry->rank; n++) {
            if (!tn_check_size(call, tensor, n, uses)) return false;
        }
    }
    return true;
}

static bool tn_follows(const tn_part *part, int axis) { return part->binding != TN_FIXED && part->axis == axis; }

/* The size of the tensor's dimension that is this axis, or TURNOUT_AUTO if it has none. */
static int64_t tn_size_on_axis(const tn_call *call, int tensor, int axis) {
    const tn_tensor *type = &call->kernel->tensors[tensor];
    for (int n = 0; n < type->rank; n++) {
        const tn_dimension *dimension = &type->dimensions[n];
        if (dimension->binding == TN_IS_AXIS && dimension->which == axis) return call->tensors[tensor].shape[n];
    }
    return TURNOUT_AUTO;
}

/* The first value of the axis that a tensor's dtype follows with which it has the dtype that it was given. */
static int64_t tn_value_for_dtype(const tn_call *call, int tensor) {
    const tn_part *dtype = &call->kernel->tensors[tensor].dtype;
    int n = 0;
    while (dtype->results[n] != call->tensors[tensor].dtype) n++; /* tn_check_kind has found one. */
    return call->kernel->axes[dtype->axis].values[n].number;
}

/* The value that the tensors' types give an axis, or TURNOUT_AUTO if none that was given names it. */
static int64_t tn_select_by_type(tn_call *call, int axis) {
    int users[TN_TENSORS], count = 0;
    TN_EACH_GIVEN(call, tensor) {
        const tn_tensor *type = &call->kernel->tensors[tensor];
        const int64_t size = tn_size_on_axis(call, tensor, axis);
        if (type->dtype.binding == TN_IS_AXIS && type->dtype.axis == axis) return tn_value_for_dtype(call, tensor);
        if (size != TURNOUT_AUTO) return size;
        if (tn_follows(&type->dtype, axis) || tn_follows(&type->unit, axis) || tn_follows(&type->align, axis)) {
            users[count++] = tensor;
        }
    }
    for (int n = 0; n < count; n++) {
        if (tn_follows(&call->kernel->tensors[users[n]].dtype, axis)) return tn_value_for_dtype(call, users[n]);
    }
    return count ? tn_select_for_strides(call, axis, users, count) : TURNOUT_AUTO;
}

/* The next four end a pick that refuses its call. */

TN_HELPER int64_t tn_refuse_pick(tn_call *call, const char *message) {
    tn_refuse(call, message);
    return TURNOUT_AUTO;
}

TN_HELPER int64_t tn_no_value(tn_call *call, const char *message) {
    if (tn_check_overflow(call)) tn_fail(call, TURNOUT_VARIANT_ERROR, "%s", message);
    return TURNOUT_AUTO;
}

TN_HELPER int64_t tn_no_value_for_integer(tn_call *call, const char *before, int64_t answer, const char *after) {
    if (tn_check_overflow(call)) tn_fail(call, TURNOUT_VARIANT_ERROR, "%s%" PRId64 "%s", before, answer, after);
    return TURNOUT_AUTO;
}

TN_HELPER int64_t tn_no_value_for_float(tn_call *call, const char *before, float answer, const char *after) {
    if (tn_check_overflow(call)) {
        tn_fail(call, TURNOUT_VARIANT_ERROR, "%s", before);
        tn_say_float(call, answer);
        tn_say(call, "%s", after);
    }
    return TURNOUT_AUTO;
}

/* An axis's value comes from the caller, else from its pick, else from the tensors' types, else from its default. */
static bool tn_select(tn_call *call, int axis) {
    const tn_axis *declared = &call->kernel->axes[axis];
    int64_t value = call->request->axes[axis];
    if (value != TURNOUT_AUTO) {
        if (!tn_value_of(declared, value)) {
            tn_fail(call, TURNOUT_VARIANT_ERROR, "axis %s has no value %" PRId64 ": its values are ", declared->name,
                    value);
            return tn_say_values(call, declared);
        }
    } else if (declared->pick) {
        call->overflow[0] = '\0';
        value = declared->pick(call);
        if (value == TURNOUT_AUTO || !tn_check_overflow(call)) return tn_say_arguments(call);
    } else {
        value = tn_select_by_type(call, axis);
        if (value == TURNOUT_AUTO) value = declared->otherwise;
        if (value == TURNOUT_AUTO) {
            tn_fail(call, TURNOUT_ARGUMENT_TYPE_ERROR, "the keyword %s is missing; it takes ", declared->name);
            return tn_say_values(call, declared);
        }
    }
    call->axes[axis] = value;
    return true;
}

static bool tn_fail_for_dtype(tn_call *call, int tensor) {
    const tn_kernel *kernel = call->kernel;
    const tn_tensor *type = &kernel->tensors[tensor];
    const int axis = type->dtype.axis;
    const char *name = kernel->axes[axis].name, *value = tn_spelled(kernel, axis, call->axes[axis]);
    const char *separator = "";
    if (type->dtype.binding == TN_FOLLOWS_AXIS) {
        tn_fail(call, TURNOUT_ARGUMENT_TYPE_ERROR, "%s has dtype ", type->name);
        tn_say_dtype(call, tensor);
        return tn_say(call, ", but with %s=%s must be %s", name, value,
                      tn_dtypes[tn_chosen(kernel, &type->dtype, call->axes)].name);
    }
    tn_fail(call, TURNOUT_ARGUMENT_TYPE_ERROR, "%s must have this call's dtype, %s=%s, but ", type->name, name, value);
    TN_EACH_GIVEN(call, other) {
        const tn_part *dtype = &kernel->tensors[other].dtype;
        if (dtype->binding != TN_IS_AXIS || dtype->axis != axis) continue;
        tn_say(call, "%s%s is ", separator, kernel->tensors[other].name);
        tn_say_dtype(call, other);
        separator = ", ";
    }
    return false;
}

static bool tn_check_against_axes(tn_call *call, int tensor) {
    const tn_tensor *type = &call->kernel->tensors[tensor];
    if (call->tensors[tensor].dtype != tn_chosen(call->kernel, &type->dtype, call->axes)) {
        return tn_fail_for_dtype(call, tensor);
    }
    for (int n = 0; n < type->rank; n++) {
        const tn_dimension *dimension = &type->dimensions[n];
        if (dimension->binding != TN_IS_AXIS) continue;
        if (call->tensors[tensor].shape[n] == call->axes[dimension->which]) continue;
        tn_fail_for_shape(call, tensor, TURNOUT_ARGUMENT_ERROR);
        return tn_say(call, ", but its dimension %d must be this call's %s, %" PRId64, n, dimension->name,
                      call->axes[dimension->which]);
    }
    return true;
}

/* Fills in `call->axes` as this branch would, and checks the tensors against them. */
static bool tn_select_axes(tn_call *call, int branch) {
    const tn_kernel *kernel = call->kernel;
    call->branch = branch;
    for (int axis = 0; axis <= TN_AXES; axis++) call->axes[axis] = TURNOUT_AUTO;
    /* Picked axes come last, so that a pick can read any axis that is not. */
    for (int axis = 0; axis < kernel->axis_count; axis++) {
        if (!kernel->axes[axis].pick && !tn_select(call, axis)) return false;
    }
    for (int axis = 0; axis < kernel->axis_count; axis++) {
        if (kernel->axes[axis].pick && !tn_select(call, axis)) return false;
    }
    TN_EACH_GIVEN(call, tensor) {
        if (!tn_check_against_axes(call, tensor)) return false;
    }
    TN_EACH_GIVEN(call, tensor) {
        if (!tn_check_strides(call, tensor)) return false;
    }
    return true;
}
