/* ---- Packs a variant's parameters, and launches it. ----
 *
 * A tensor map cannot be empty, so one for an empty tensor points at a row of the workspace. All kernels lay the
 * workspace out alike, and all of it but the sink stays zero:
 *
 *     | the sink, for stores | a row of zeros, for loads | the variant's counters ... */

enum { TN_SINK = 0, TN_ZEROS = TN_EMPTY_ROW, TN_COUNTERS = 2 * TN_EMPTY_ROW };

/* Starts the variant's next launch, whose parameters follow. One with no blocks is left out. */
TN_HELPER void tn_begin_launch(tn_call *call, int64_t blocks) {
    tn_plan *plan = call->plan;
    const int number = plan->variant->codes[call->launches_seen++];
    const tn_code *code = tn_code_at(number);
    tn_launch *launch = call->launch = blocks ? &plan->launches[plan->launch_count++] : NULL;
    if (!launch) return;
    memset(launch, 0, sizeof *launch);
    launch->is_dependent = call->request->dependent_launch && code->can_be_dependent;
    launch->function = call->card->functions[number];
    launch->parameters = &plan->parameters[plan->parameter_count];

    CUlaunchConfig *config = &launch->config;
    config->gridDimX = (unsigned)blocks;
    config->blockDimX = code->threads;
    config->gridDimY = config->gridDimZ = config->blockDimY = config->blockDimZ = 1;
    config->sharedMemBytes = code->shared_bytes;
    config->attrs = launch->attributes;
    if (code->cluster > 1) {
        CUlaunchAttribute *shape = &launch->attributes[config->numAttrs++];
        shape->id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
        shape->value.clusterDim.x = code->cluster;
        shape->value.clusterDim.y = shape->value.clusterDim.z = 1;
    }
    if (launch->is_dependent) {
        CUlaunchAttribute *early_start = &launch->attributes[config->numAttrs++];
        early_start->id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        early_start->value.programmaticStreamSerializationAllowed = 1;
    }
}

/* Makes room for a parameter, and gives its first word. */
static int tn_next_parameter(tn_plan *plan, int words) {
    const int first = plan->word_count;
    plan->parameters[plan->parameter_count++] = &plan->words[first];
    plan->word_count += words;
    return first;
}

/* The driver copies as many of the low bytes as the parameter has. */
TN_HELPER void tn_pass_integer(tn_call *call, int64_t value) {
    if (call->launch) call->plan->words[tn_next_parameter(call->plan, 1)] = (uint64_t)value;
}

TN_HELPER void tn_pass_float(tn_call *call, float value) { tn_pass_integer(call, tn_bits_of_float(value)); }

TN_HELPER void tn_pass_is_dependent(tn_call *call) {
    tn_pass_integer(call, call->launch && call->launch->is_dependent);
}

static void tn_pass_slot(tn_call *call, int tensor, uint64_t shift) {
    if (!call->launch) return;
    const tn_slot slot = {tn_next_parameter(call->plan, 1), tensor, shift};
    call->plan->slots[call->plan->slot_count++] = slot;
}

TN_HELPER void tn_pass_address(tn_call *call, int tensor) {
    if (call->tensors[tensor].given) {
        tn_pass_slot(call, tensor, 0);
    } else {
        tn_pass_integer(call, 0);
    }
}

TN_HELPER void tn_pass_counters(tn_call *call, uint64_t offset) {
    tn_pass_slot(call, TN_WORKSPACE, TN_COUNTERS + offset);
}

/* A dimension's stride in bytes. */
static uint64_t tn_pitch(const tn_call *call, int tensor, int dimension) {
    if (dimension == TN_NONE) return 0;
    return (uint64_t)(tn_stride(call, tensor, dimension) * tn_element_bytes(call->tensors[tensor].dtype));
}

/* TMA clips a box only at a dimension's length. To let a box stop after any n rows, the map claims 2^30 rows, and the
 * box starts at row 2^30 - n. Two more dimensions then move it back to where it should be, since addresses wrap. */
static void tn_let_boxes_stop_short(const tn_call *call, const tn_map_type *type, tn_map *map) {
    const uint64_t pitch = tn_pitch(call, type->tensor, type->end), wrap = UINT64_MAX / TN_END_ROWS + 1;
    for (int n = 0; n < type->rank; n++) {
        if (type->dimensions[n] != type->end) continue;
        map->extents[n] = TN_END_ROWS;
        map->strides[n] = pitch;
    }
    map->extents[map->rank] = TN_MAX_EXTENT + 1;
    map->strides[map->rank] = tn_common_divisor(pitch, tn_pitch(call, type->tensor, type->folded));
    map->box[map->rank++] = 1;
    map->extents[map->rank] = TN_END_ROWS + 1;
    map->strides[map->rank] = (0 - pitch) % wrap;
    map->box[map->rank++] = 1;
}

TN_HELPER void tn_pass_tensor_map(tn_call *call, const tn_map_type *type) {
    if (!call->launch) return;
    tn_plan *plan = call->plan;
    tn_map *map = &plan->maps[plan->map_count++];
    const tn_geometry *geometry = &call->tensors[type->tensor];
    const int element_bytes = tn_element_bytes(geometry->dtype);
    int64_t packed = element_bytes, span = 0;

    memset(map, 0, sizeof *map);
    map->slot.word = tn_next_parameter(plan, TN_MAP_WORDS);
    map->slot.tensor = geometry->empty ? (int)TN_WORKSPACE : type->tensor;
    if (geometry->empty) {
        map->slot.shift = tn_writes(plan->variant, type->tensor) ? TN_SINK : TN_ZEROS;
        if (!plan->workspace_bytes) plan->workspace_bytes = TN_COUNTERS;
    }
    map->dtype = tn_dtypes[geometry->dtype].tma;
    map->rank = (cuuint32_t)type->rank;
    map->swizzle = type->swizzle;
    for (int n = 0; n < type->rank; n++) {
        const int dimension = type->dimensions[n];
        const int64_t extent = !geometry->empty ? geometry->shape[dimension] : n ? 1 : TN_EMPTY_ROW / element_bytes;
        map->extents[n] = (cuuint64_t)extent;
        /* A dimension of one element may have any stride, which TMA could refuse. It gets that of packed data. */
        map->strides[n] = extent > 1 ? tn_pitch(call, type->tensor, dimension) : (cuuint64_t)packed;
        map->box[n] = type->box[n];
        packed = tn_clamped((tn_wide)packed * extent, 0, TN_MAX_STRIDE_BYTES / 2);
    }
    if (type->end != TN_NONE) tn_let_boxes_stop_short(call, type, map);
    for (int n = 0; n < plan->region_count; n++) {
        if (plan->regions[n].tensor == type->tensor) span = plan->regions[n].span;
    }
    map->is_small_on_blackwell = tn_has_small_map_erratum(call->card->capability) && span < TN_SMALL_TENSOR_BYTES;
}

static bool tn_encode(tn_call *call, tn_map *map, uint64_t address) {
    static const cuuint32_t steps[TN_MAP_RANK] = {1, 1, 1, 1, 1};
    uint64_t *words = &call->plan->words[map->slot.word];
    CUtensorMap encoded __attribute__((aligned(128)));
    if (!TN_DRIVER(call, cuTensorMapEncodeTiled, &encoded, map->dtype, map->rank, (void *)(uintptr_t)address,
                   map->extents, map->strides + 1, map->box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, map->swizzle,
                   CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)) {
        return false;
    }
    memcpy(words, &encoded, TN_MAP_WORDS * sizeof *words);
    /* Drivers may set a bit with which such a map faults now and then. NVIDIA's remedy is to clear it. */
    if (map->is_small_on_blackwell) words[TN_LARGE_TENSOR_BIT / 64] &= ~((uint64_t)1 << TN_LARGE_TENSOR_BIT % 64);
    map->encoded_for = address;
    return true;
}

static bool tn_check_workspace(tn_call *call, const uint64_t *addresses) {
    const tn_plan *plan = call->plan;
    const size_t given = call->request->workspace ? call->request->workspace_bytes : 0;
    if (given < plan->workspace_bytes) {
        return tn_fail(call, TURNOUT_ARGUMENT_ERROR,
                       "this call needs a workspace of %zu bytes on the card, and has %zu. Set options.workspace and "
                       "options.workspace_bytes",
                       plan->workspace_bytes, given);
    }
    if (addresses[TN_WORKSPACE] % 16) {
        return tn_fail(call, TURNOUT_ARGUMENT_ERROR, "the workspace's address is not aligned to 16 bytes");
    }
    for (const tn_region *region = plan->regions; region < plan->regions + plan->region_count; region++) {
        const int64_t distance = (int64_t)(addresses[TN_WORKSPACE] - addresses[region->tensor]);
        if (distance >= region->span || distance <= -(int64_t)plan->workspace_bytes) continue;
        return tn_fail(call, TURNOUT_OVERLAP_ERROR, "the workspace lies within %s. Give it memory of its own",
                       call->kernel->tensors[region->tensor].name);
    }
    return true;
}

/* Puts this call's addresses into the plan, and launches it. The card's context is current. */
static bool tn_launch_all(tn_call *call, const uint64_t *addresses, CUstream stream) {
    tn_plan *plan = call->plan;
    for (const tn_slot *slot = plan->slots; slot < plan->slots + plan->slot_count; slot++) {
        plan->words[slot->word] = addresses[slot->tensor] + slot->shift;
    }
    for (tn_map *map = plan->maps; map < plan->maps + plan->map_count; map++) {
        const uint64_t address = addresses[map->slot.tensor] + map->slot.shift;
        if (address != map->encoded_for && !tn_encode(call, map, address)) return false;
    }
    if (plan->workspace_bytes && !call->request->workspace_is_zero &&
        !TN_DRIVER(call, cuMemsetD8Async, addresses[TN_WORKSPACE], 0, plan->workspace_bytes, stream)) {
        return false;
    }
    for (tn_launch *launch = plan->launches; launch < plan->launches + plan->launch_count; launch++) {
        launch->config.hStream = stream;
        if (!TN_DRIVER(call, cuLaunchKernelEx, &launch->config, launch->function, launch->parameters, NULL)) {
            return false;
        }
    }
    return true;
}
