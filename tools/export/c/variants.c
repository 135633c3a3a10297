/* ---- Finds the variant that serves a call, or says why the bundle has none. ---- */

/* A variant that would serve a call. A call has one wish for each branch that its card may take. */
typedef struct {
    int branch;
    int64_t axes[TN_AXES + 1];
} tn_wish;

/* How many fallbacks a built value is from the wished one, or TN_NONE. An axis that the caller set has none. */
static int tn_distance(const tn_call *call, const tn_wish *wish, int axis, int64_t built) {
    const tn_axis *declared = &call->kernel->axes[axis];
    int64_t value = wish->axes[axis];
    for (int steps = 0; steps < declared->count && value != TURNOUT_AUTO; steps++) {
        if (value == built) return steps;
        if (call->request->axes[axis] != TURNOUT_AUTO) break;
        value = tn_value_of(declared, value)->fallback;
    }
    return TN_NONE;
}

/* On how many axes, counted from the first, a variant can serve. For one of another branch it is TN_NONE. */
static int tn_axes_served(const tn_call *call, const tn_wish *wish, const tn_variant *variant, int *distances) {
    int axis = 0;
    if (variant->branch != wish->branch) return TN_NONE;
    for (; axis < call->kernel->axis_count; axis++) {
        distances[axis] = tn_distance(call, wish, axis, variant->axes[axis]);
        if (distances[axis] == TN_NONE) break;
    }
    return axis;
}

/* The last axis counts most. */
static bool tn_is_nearer(const int *distances, const int *others, int count) {
    while (count--) {
        if (distances[count] != others[count]) return distances[count] < others[count];
    }
    return false;
}

static const char *tn_why_ruled_out(const tn_kernel *kernel, const tn_wish *wish) {
    const size_t bytes = (size_t)kernel->axis_count * sizeof *wish->axes;
    for (int n = 0; n < kernel->ruled_out_count; n++) {
        const tn_ruled_out *row = &kernel->ruled_out[n];
        if (row->branch == wish->branch && !memcmp(row->axes, wish->axes, bytes)) return kernel->reasons[row->reason];
    }
    return NULL;
}

/* The axes that are on, with `first` in front of them and `between` between them. */
static bool tn_say_axes(tn_call *call, const tn_wish *wish, const char *first, const char *between) {
    for (int axis = 0; axis < call->kernel->axis_count; axis++) {
        const tn_axis *declared = &call->kernel->axes[axis];
        if (wish->axes[axis] == declared->off) continue;
        tn_say(call, "%s%s=%s", first, declared->name, tn_spelled(call->kernel, axis, wish->axes[axis]));
        first = between;
    }
    return false;
}

/* Names the first axis on which no variant is left, where TN_NONE stands for the branch. */
static bool tn_say_miss(tn_call *call, const tn_wish *wish) {
    const tn_kernel *kernel = call->kernel;
    const char *reason = tn_why_ruled_out(kernel, wish);
    int distances[TN_AXES + 1], axis = TN_NONE, count = 0;
    int64_t held[TN_MOST_VALUES + TN_BRANCHES];
    if (reason) {
        tn_say(call, "there is no variant sm%d", wish->branch);
        tn_say_axes(call, wish, " ", " ");
        return tn_say(call, ": %s", reason);
    }
    for (int n = 0; n < kernel->variant_count; n++) {
        const int served = tn_axes_served(call, wish, &kernel->variants[n], distances);
        if (served > axis) axis = served;
    }
    const char *name = axis == TN_NONE ? "arch" : kernel->axes[axis].name;
    if (axis == TN_NONE) {
        tn_say(call, "this call needs arch=sm%d", wish->branch);
    } else {
        tn_say(call, "this call needs %s=%s", name, tn_spelled(kernel, axis, wish->axes[axis]));
    }
    tn_say(call, " (sm%d", wish->branch);
    tn_say_axes(call, wish, " ", " ");
    tn_say(call, "), but the bundle %s has only %s=", kernel->bundle, name);
    for (int n = 0; n < kernel->variant_count; n++) {
        const tn_variant *variant = &kernel->variants[n];
        const int64_t value = axis == TN_NONE ? variant->branch : variant->axes[axis];
        bool is_new = tn_axes_served(call, wish, variant, distances) == axis;
        for (int earlier = 0; earlier < count; earlier++) is_new &= held[earlier] != value;
        if (!is_new) continue;
        if (axis == TN_NONE) {
            tn_say(call, "%ssm%d", count ? ", " : "", variant->branch);
        } else {
            tn_say(call, "%s%s", count ? ", " : "", tn_spelled(kernel, axis, value));
        }
        held[count++] = value;
    }
    tn_say(call, " for it");
    if (*kernel->built_with) tn_say(call, ". It was built %s", kernel->built_with);
    if (axis != TN_NONE && kernel->axes[axis].opt_in && count == 1 && held[0] == kernel->axes[axis].off) {
        tn_say(call, ". The axis is opt-in: build with --enable %s", name);
    }
    return false;
}

static bool tn_has_branch(const tn_kernel *kernel, int branch) {
    for (int n = 0; n < kernel->variant_count; n++) {
        if (kernel->variants[n].branch == branch) return true;
    }
    return false;
}

/* Says what is lacking in the branches that the bundle holds, and what to build if the card's own is not one. */
static void tn_fail_for_variant(tn_call *call, const tn_wish *wishes, int count) {
    int said = 0;
    tn_fail(call, TURNOUT_VARIANT_ERROR, "%s", "");
    for (int n = 0; n < count; n++) {
        if (!tn_has_branch(call->kernel, wishes[n].branch)) continue;
        if (said++) tn_say(call, ". And ");
        tn_say_miss(call, &wishes[n]);
    }
    if (!said) tn_say_miss(call, &wishes[count - 1]);
    if (count > 1 && !tn_has_branch(call->kernel, wishes[0].branch)) {
        tn_say(call, ". This card has a branch of its own, which the bundle lacks: build with --arch sm%d",
               wishes[0].branch);
        tn_say_axes(call, &wishes[0], " --only ", ",");
    }
}

/* The switch finds the very variant. If that was not built, the branch is given up first, then the axes in order. */
static const tn_variant *tn_find_variant(tn_call *call, const tn_wish *wishes, int count) {
    const tn_kernel *kernel = call->kernel;
    const tn_variant *best = NULL;
    int distances[TN_AXES + 1] = {0}, least[TN_AXES + 1] = {0};
    const int exact = tn_switch(wishes[0].branch, wishes[0].axes);
    if (exact != TN_NONE) return &kernel->variants[exact];
    for (const tn_wish *wish = wishes; wish < wishes + count; wish++) {
        if (tn_why_ruled_out(kernel, wish)) continue;
        for (int n = 0; n < kernel->variant_count; n++) {
            if (tn_axes_served(call, wish, &kernel->variants[n], distances) != kernel->axis_count) continue;
            if (best && !tn_is_nearer(distances, least, kernel->axis_count)) continue;
            best = &kernel->variants[n];
            memcpy(least, distances, sizeof least);
        }
    }
    if (!best) tn_fail_for_variant(call, wishes, count);
    return best;
}
