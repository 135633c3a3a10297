/* ---- Whether a tensor that is written shares a byte with another, or with itself. ----
 *
 * The test is exact, so views that only interleave pass. Two tensors meet if some choice of indices, each times its
 * stride, adds up to the distance between them. A search tries the largest strides first, and gives up a choice as soon
 * as the smaller ones cannot make up the rest. Slices and transposes of one buffer take a handful of steps. */

#define TN_MOST_SPAN ((int64_t)1 << 60)
enum { TN_MOST_WORK = 1000000 };

/* An index from 0 to `last`, times a stride in bytes. */
typedef struct {
    int64_t stride, last;
} tn_term;

/* The bytes that a tensor holds, counted from its address. */
typedef struct {
    int count, element_bytes;
    tn_term terms[TN_MOST_RANK];
} tn_footprint;

typedef struct {
    int count, work;
    tn_term terms[2 * TN_MOST_RANK];     /* by falling stride */
    int64_t reach[2 * TN_MOST_RANK + 1]; /* the most that the terms from each one on can add up to */
} tn_search;

typedef enum { TN_APART, TN_MEETING, TN_TOO_IRREGULAR } tn_overlap;

static tn_footprint tn_footprint_of(const tn_geometry *geometry) {
    tn_footprint footprint = {0, tn_element_bytes(geometry->dtype), {{0, 0}}};
    for (int n = 0; n < geometry->rank; n++) {
        if (geometry->shape[n] <= 1 || !geometry->strides[n]) continue;
        footprint.terms[footprint.count].stride = geometry->strides[n] * footprint.element_bytes;
        footprint.terms[footprint.count++].last = geometry->shape[n] - 1;
    }
    return footprint;
}

static int64_t tn_span(const tn_footprint *footprint) {
    tn_wide span = footprint->element_bytes;
    for (int n = 0; n < footprint->count; n++) span += (tn_wide)footprint->terms[n].stride * footprint->terms[n].last;
    return tn_clamped(span, 0, TN_MOST_SPAN);
}

static void tn_add_terms(tn_search *search, const tn_footprint *footprint) {
    for (int n = 0; n < footprint->count && search->count < 2 * TN_MOST_RANK; n++) {
        int at = search->count++;
        for (; at && search->terms[at - 1].stride < footprint->terms[n].stride; at--) {
            search->terms[at] = search->terms[at - 1];
        }
        search->terms[at] = footprint->terms[n];
    }
}

/* A term that fills every gap of the one before it makes one term with that. */
static void tn_join_terms(tn_search *search) {
    for (int n = search->count - 1; n > 0; n--) {
        const tn_term large = search->terms[n - 1], small = search->terms[n];
        if (small.stride * (small.last + 1) < large.stride || large.stride % small.stride) continue;
        search->terms[n].last += large.stride / small.stride * large.last;
        memmove(&search->terms[n - 1], &search->terms[n], (size_t)(search->count-- - n) * sizeof large);
    }
}

/* Whether the terms from `first` on can add up to anything from `low` to `high`. */
static tn_overlap tn_reaches(tn_search *search, int first, int64_t low, int64_t high) {
    int64_t divisor = 0;
    if (high < 0 || low > search->reach[first]) return TN_APART;
    if (first == search->count || first >= 2 * TN_MOST_RANK) return TN_MEETING; /* The bound is for GCC to see. */
    if (++search->work > TN_MOST_WORK) return TN_TOO_IRREGULAR;
    /* The larger terms add up to a multiple of their common divisor, and the others must bridge the gap from there. */
    for (int n = first; n < search->count; n++) {
        divisor = (int64_t)tn_common_divisor((uint64_t)divisor, (uint64_t)search->terms[n].stride);
        if (high - high % divisor + search->reach[n + 1] < low) return TN_APART;
    }
    const tn_term term = search->terms[first];
    int64_t taken = tn_min(term.last, high / term.stride) * term.stride;
    for (; taken >= 0 && low - taken <= search->reach[first + 1]; taken -= term.stride) {
        const tn_overlap found = tn_reaches(search, first + 1, low - taken, high - taken);
        if (found != TN_APART) return found;
    }
    return TN_APART;
}

/* For when the second starts `distance` bytes after the first. */
static tn_overlap tn_overlap_of(const tn_footprint *first, const tn_footprint *second, int64_t distance) {
    const int64_t first_span = tn_span(first), second_span = tn_span(second);
    tn_search search;
    if (first_span == TN_MOST_SPAN || second_span == TN_MOST_SPAN) return TN_TOO_IRREGULAR;
    if (distance >= first_span || distance <= -second_span) return TN_APART;
    search.count = search.work = 0;
    tn_add_terms(&search, first);
    tn_add_terms(&search, second);
    tn_join_terms(&search);
    search.reach[search.count] = 0;
    for (int n = search.count - 1; n >= 0; n--) {
        search.reach[n] = search.reach[n + 1] + search.terms[n].stride * search.terms[n].last;
    }
    /* The second's indices are counted back from its last element, so that every term adds. */
    const int64_t last_element = distance + second_span - second->element_bytes;
    return tn_reaches(&search, 0, last_element - first->element_bytes + 1, last_element + second->element_bytes - 1);
}

/* Two elements differ first along some dimension. So it is enough to compare each one's first slice with the rest. */
static tn_overlap tn_overlap_within(const tn_footprint *tensor) {
    tn_footprint rest = *tensor;
    while (rest.count) {
        tn_footprint slice = rest;
        slice.count--;
        memmove(slice.terms, slice.terms + 1, (size_t)slice.count * sizeof *slice.terms);
        rest.terms[0].last--;
        const tn_overlap found = tn_overlap_of(&slice, &rest, rest.terms[0].stride);
        if (found != TN_APART) return found;
        rest = slice;
    }
    return TN_APART;
}

static bool tn_fail_as_irregular(tn_call *call, turnout_code code) {
    return tn_fail(call, code,
                   "a tensor that is written to has strides so irregular that Turnout cannot tell whether it overlaps "
                   "itself or another argument. Pass a contiguous tensor");
}

static bool tn_writes(const tn_variant *variant, int tensor) {
    const int *written = variant->written;
    while (*written != TN_NONE && *written != tensor) written++;
    return *written == tensor;
}

/* Lists the tensors that have elements, and refuses a written one that overlaps itself. No address plays a part. */
static bool tn_plan_regions(tn_call *call) {
    tn_plan *plan = call->plan;
    for (const int *written = plan->variant->written; *written != TN_NONE; written++) {
        if (!tn_check_writable(call, *written)) return false;
    }
    TN_EACH_GIVEN(call, tensor) {
        const tn_geometry *geometry = &call->tensors[tensor];
        if (geometry->empty) continue;
        const tn_footprint footprint = tn_footprint_of(geometry);
        const tn_region region = {tensor, tn_writes(plan->variant, tensor), tn_span(&footprint)};
        const tn_overlap found = region.written ? tn_overlap_within(&footprint) : TN_APART;
        plan->regions[plan->region_count++] = region;
        if (found == TN_APART) continue;
        if (found == TN_TOO_IRREGULAR) return tn_fail_as_irregular(call, TURNOUT_ARGUMENT_ERROR);
        tn_fail(call, TURNOUT_ARGUMENT_ERROR, "%s is written to, but with shape ", call->kernel->tensors[tensor].name);
        tn_say_shape(call, tensor);
        tn_say(call, " and strides ");
        tn_say_tuple(call, geometry->strides, geometry->rank);
        return tn_say(call, " its elements overlap. Pass a contiguous tensor");
    }
    return true;
}

/* For two tensors whose spans meet. */
static bool tn_check_apart(tn_call *call, int output, int other, int64_t distance) {
    const char *name = call->kernel->tensors[output].name, *other_name = call->kernel->tensors[other].name;
    tn_describe(call->request->tensors[output], &call->tensors[output]);
    tn_describe(call->request->tensors[other], &call->tensors[other]);
    const tn_footprint first = tn_footprint_of(&call->tensors[output]), second = tn_footprint_of(&call->tensors[other]);
    const tn_overlap found = tn_overlap_of(&first, &second, distance);
    if (found == TN_APART) return true;
    if (found == TN_TOO_IRREGULAR) return tn_fail_as_irregular(call, TURNOUT_OVERLAP_ERROR);
    return tn_fail(call, TURNOUT_OVERLAP_ERROR,
                   "%s is written to, but it overlaps %s in memory. Give %s memory of its own, or pass a copy of %s",
                   name, other_name, name, other_name);
}

static bool tn_check_overlap(tn_call *call, const uint64_t *addresses) {
    const tn_region *regions = call->plan->regions, *end = regions + call->plan->region_count;
    for (const tn_region *output = regions; output < end; output++) {
        if (!output->written) continue;
        for (const tn_region *other = regions; other < end; other++) {
            const int64_t distance = (int64_t)(addresses[other->tensor] - addresses[output->tensor]);
            if (distance >= output->span || distance <= -other->span || (other->written && other >= output)) continue;
            if (!tn_check_apart(call, output->tensor, other->tensor, distance)) return false;
        }
    }
    return true;
}
