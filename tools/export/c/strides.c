/* ---- Whether compiled code can use a tensor's strides and address, and which value of an axis suits them. ---- */

/* The checks, in the order in which they run. */
typedef enum { TN_BAD_STRIDE, TN_BAD_UNIT, TN_BAD_ADDRESS, TN_BAD_ROW_START, TN_BAD_ROW_END, TN_FITS } tn_verdict;

/* In bytes. With no dimension of unit stride, only an element need be aligned. */
static int tn_alignment(const tn_kernel *kernel, const tn_tensor *type, const int64_t *axes) {
    const int size = tn_element_bytes(tn_chosen(kernel, &type->dtype, axes));
    const int declared = tn_chosen(kernel, &type->align, axes);
    return tn_chosen(kernel, &type->unit, axes) == TN_NONE || declared < size ? size : declared;
}

static tn_verdict tn_judge(const tn_call *call, int tensor, const int64_t *axes) {
    const tn_tensor *type = &call->kernel->tensors[tensor];
    const tn_geometry *geometry = &call->tensors[tensor];
    const int unit = tn_chosen(call->kernel, &type->unit, axes), size = tn_element_bytes(geometry->dtype);
    const int low_bits = tn_alignment(call->kernel, type, axes) - 1;
    int64_t pitches = 0; /* all of their bits together */
    for (int n = 0; n < geometry->rank; n++) {
        const int64_t stride = tn_stride(call, tensor, n);
        if (stride < 0 || (tn_wide)stride * size >= TN_MAX_STRIDE_BYTES) return TN_BAD_STRIDE;
        if (n != unit) pitches |= stride * size;
    }
    /* An empty tensor has no strides or address to speak of. Its row length counts, as other tensors may share it. */
    if (!geometry->empty) {
        if (unit != TN_NONE && geometry->shape[unit] > 1 && geometry->strides[unit] != 1) return TN_BAD_UNIT;
        if (geometry->misalignment & low_bits) return TN_BAD_ADDRESS;
    }
    if (pitches & low_bits) return TN_BAD_ROW_START;
    if (unit != TN_NONE && geometry->rank > 1 && (geometry->shape[unit] * size & low_bits)) return TN_BAD_ROW_END;
    return TN_FITS;
}

/* The best verdict that any values of the axes which are not yet selected would give. */
static tn_verdict tn_judge_at_best(const tn_call *call, int tensor, int64_t *axes) {
    const tn_tensor *type = &call->kernel->tensors[tensor];
    const tn_part *parts[] = {&type->dtype, &type->unit, &type->align};
    for (int n = 0; n < 3; n++) {
        if (parts[n]->binding == TN_FIXED || axes[parts[n]->axis] != TURNOUT_AUTO) continue;
        const tn_axis *axis = &call->kernel->axes[parts[n]->axis];
        tn_verdict best = TN_BAD_STRIDE;
        for (int value = 0; value < axis->count && best != TN_FITS; value++) {
            axes[parts[n]->axis] = axis->values[value].number;
            const tn_verdict verdict = tn_judge_at_best(call, tensor, axes);
            if (verdict > best) best = verdict;
        }
        axes[parts[n]->axis] = TURNOUT_AUTO;
        return best;
    }
    return tn_judge(call, tensor, axes);
}

/* The first value that fits all the `users`. Failing that the nearest, so that the refusal names the true cause. */
static int64_t tn_select_for_strides(tn_call *call, int axis, const int *users, int user_count) {
    const tn_axis *declared = &call->kernel->axes[axis];
    tn_verdict best = TN_BAD_STRIDE;
    int64_t nearest = TURNOUT_AUTO;
    for (int value = 0; value < declared->count && best != TN_FITS; value++) {
        tn_verdict worst = TN_FITS;
        call->axes[axis] = declared->values[value].number;
        for (int n = 0; n < user_count; n++) {
            const tn_verdict verdict = tn_judge_at_best(call, users[n], call->axes);
            if (verdict < worst) worst = verdict;
        }
        if (worst >= best) {
            best = worst;
            nearest = call->axes[axis];
        }
    }
    return nearest;
}

static void tn_fail_as_unusable(tn_call *call, int tensor) {
    tn_fail(call, TURNOUT_ARGUMENT_ERROR, "%s, of shape ", call->kernel->tensors[tensor].name);
    tn_say_shape(call, tensor);
    tn_say(call, " and strides ");
    tn_say_tuple(call, call->tensors[tensor].strides, call->tensors[tensor].rank);
    tn_say(call, ", cannot be used as it is: ");
}

static bool tn_say_unit_fault(tn_call *call, int tensor) {
    const tn_tensor *type = &call->kernel->tensors[tensor];
    const int axis = type->unit.axis;
    for (int n = 0; type->unit.binding != TN_FIXED && n < call->kernel->axes[axis].count; n++) {
        const int allowed = type->unit.results[n] == TN_NONE ? 0 : type->unit.results[n];
        if (call->tensors[tensor].strides[allowed] != 1) continue;
        return tn_say(call, "with %s=%s, dimension %d must have a unit stride", call->kernel->axes[axis].name,
                      tn_spelled(call->kernel, axis, call->axes[axis]),
                      tn_chosen(call->kernel, &type->unit, call->axes));
    }
    tn_say(call, "dimension %s must have a unit stride. ", type->units);
    return tn_say(call, "Pass a contiguous copy, or declare tn.Strides(unit=None)");
}

static bool tn_check_strides(tn_call *call, int tensor) {
    const tn_verdict verdict = tn_judge(call, tensor, call->axes);
    if (verdict == TN_FITS) return true;

    const tn_tensor *type = &call->kernel->tensors[tensor];
    const int align = tn_alignment(call->kernel, type, call->axes);
    const int size = tn_element_bytes(call->tensors[tensor].dtype);
    tn_fail_as_unusable(call, tensor);
    switch (verdict) {
    case TN_BAD_STRIDE:
        return tn_say(call, "a stride is negative, or 2^40 bytes or more. Pass a copy");
    case TN_BAD_UNIT:
        return tn_say_unit_fault(call, tensor);
    case TN_BAD_ADDRESS:
        tn_say(call, "its address is not aligned to %d bytes. Pass a copy", align);
        break;
    case TN_BAD_ROW_START:
        tn_say(call, "its rows are not aligned to %d bytes. Pad them", align);
        break;
    default:
        tn_say(call, "its rows, of %" PRId64 " elements, do not end aligned to %d bytes. Pad them",
               call->tensors[tensor].shape[tn_chosen(call->kernel, &type->unit, call->axes)], align);
    }
    return align > size && tn_say(call, ", or declare it with tn.Strides(align=%d)", size);
}

static bool tn_check_writable(tn_call *call, int tensor) {
    const tn_geometry *geometry = &call->tensors[tensor];
    for (int n = 0; n < geometry->rank && !geometry->empty; n++) {
        if (geometry->shape[n] == 1 || geometry->strides[n]) continue;
        tn_fail_as_unusable(call, tensor);
        return tn_say(call, "it is written to, and a stride of 0 makes its elements overlap. Pass a copy");
    }
    return true;
}
