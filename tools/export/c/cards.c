/* ---- The cards, and the code that is loaded on them. ----
 *
 * Threads share these. They read without the lock, and take it to add a card or a function. Nothing is ever unloaded,
 * since a CUDA graph may hold it. */

enum { TN_PORTABLE_CLUSTER = 8 };

static pthread_mutex_t tn_lock = PTHREAD_MUTEX_INITIALIZER;
static tn_card *tn_cards;

static tn_card *tn_known_card(int index) {
    tn_card *card = __atomic_load_n(&tn_cards, __ATOMIC_ACQUIRE);
    while (card && card->index != index) card = card->next;
    return card;
}

static bool tn_ask_about_card(tn_call *call, tn_card *card) {
    CUdevice device = 0;
    int major_version = 0, minor_version = 0;
    const bool answered =
        TN_DRIVER(call, cuInit, 0) && TN_DRIVER(call, cuDeviceGet, &device, card->index) &&
        TN_DRIVER(call, cuDevicePrimaryCtxRetain, &card->context, device) && /* the one that the CUDA runtime uses */
        TN_DRIVER(call, cuDeviceGetAttribute, &major_version, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device) &&
        TN_DRIVER(call, cuDeviceGetAttribute, &minor_version, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device) &&
        TN_DRIVER(call, cuDeviceGetAttribute, &card->multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
                  device) &&
        TN_DRIVER(call, cuDeviceGetAttribute, &card->shared_limit,
                  CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, device);
    card->capability = 10 * major_version + minor_version;
    return answered;
}

static tn_card *tn_new_card(tn_call *call, int index) {
    tn_card *card = (tn_card *)calloc(1, sizeof *card);
    if (!card) {
        tn_fail(call, TURNOUT_DEVICE_ERROR, "%s", TN_NO_MEMORY);
        return NULL;
    }
    card->index = index;
    card->next = tn_cards;
    if (!tn_ask_about_card(call, card)) {
        free(card);
        return NULL;
    }
    __atomic_store_n(&tn_cards, card, __ATOMIC_RELEASE);
    return card;
}

/* Sets `call->card`. */
static bool tn_open_card(tn_call *call, int index) {
    call->card = tn_known_card(index);
    if (call->card) return true;
    pthread_mutex_lock(&tn_lock);
    call->card = tn_known_card(index);
    if (!call->card) call->card = tn_new_card(call, index);
    pthread_mutex_unlock(&tn_lock);
    return call->card != NULL;
}

static bool tn_is_on_card(const DLTensor *tensor) {
    return tn_device_type(tensor) == kDLCUDA || tn_device_type(tensor) == kDLCUDAManaged;
}

/* Opens the card that holds the tensors. */
static bool tn_find_card(tn_call *call) {
    const DLTensor *first = NULL;
    const char *separator = "";
    bool differ = false;
    TN_EACH_GIVEN(call, tensor) {
        const DLTensor *given = call->request->tensors[tensor];
        const int type = tn_device_type(given);
        if (!tn_is_on_card(given) && type != kDLCPU && type != kDLCUDAHost) {
            return tn_fail(call, TURNOUT_ARGUMENT_ERROR, "%s is on DLPack's device type %d, and this code runs on cuda",
                           call->kernel->tensors[tensor].name, type);
        }
        if (!first) first = given;
        differ |= tn_is_on_card(given) != tn_is_on_card(first);
        differ |= tn_is_on_card(given) && given->device.device_id != first->device.device_id;
    }
    if (!first) return tn_fail(call, TURNOUT_ARGUMENT_TYPE_ERROR, "give at least one tensor, to say on which card");
    if (!differ && tn_is_on_card(first)) return tn_open_card(call, first->device.device_id);
    if (!differ) {
        return tn_fail(call, TURNOUT_ARGUMENT_ERROR, "the tensors are on device cpu, and this code runs on cuda");
    }
    tn_fail(call, TURNOUT_ARGUMENT_ERROR, "the tensors must be on one device, but got ");
    TN_EACH_GIVEN(call, tensor) {
        const DLTensor *given = call->request->tensors[tensor];
        tn_say(call, "%s%s on ", separator, call->kernel->tensors[tensor].name);
        if (tn_is_on_card(given)) {
            tn_say(call, "cuda:%d", (int)given->device.device_id);
        } else {
            tn_say(call, "cpu");
        }
        separator = ", ";
    }
    return false;
}

/* Lists the branches that the call may take, best first, and counts them. `seen` is the capability to go by, or 0. */
static int tn_branches_for(tn_call *call, int seen, int *branches) {
    const int actual = call->card->capability;
    int count = 0;
    if (!seen) seen = actual;
    if (seen < 80 || actual < 80) {
        const int least = seen < actual ? seen : actual;
        return tn_fail(call, TURNOUT_DEVICE_ERROR, "Turnout needs compute capability 8.0 or later, and this is %d.%d",
                       least / 10, abs(least % 10));
    }
    const int own = tn_own_branch(seen), usual = tn_default_branch(seen);
    if (own && own != usual && tn_runs_on(own, actual)) branches[count++] = own;
    if (tn_runs_on(usual, actual)) branches[count++] = usual;
    if (count) return count;
    return tn_fail(call, TURNOUT_DEVICE_ERROR,
                   "options.capability selects the sm%d branch, which a card of capability %d.%d cannot run",
                   own ? own : usual, actual / 10, actual % 10);
}

/* Makes the card's context current, if it is not. `tn_leave` then gives the thread its own back. */
static bool tn_enter(tn_call *call, bool *pushed) {
    CUcontext current = NULL;
    *pushed = cuCtxGetCurrent(&current) != CUDA_SUCCESS || current != call->card->context;
    return !*pushed || TN_DRIVER(call, cuCtxPushCurrent, call->card->context);
}

static bool tn_leave(tn_call *call, bool pushed, bool went_well) {
    CUcontext popped = NULL;
    if (!pushed) return went_well;
    const CUresult result = cuCtxPopCurrent(&popped);
    return went_well && tn_succeeded(call, "cuCtxPopCurrent", result);
}

typedef struct {
    const char *function; /* the driver's last */
    CUresult result;
} tn_attempt;

static tn_attempt tn_try_image(const char *image, const char *symbol, CUfunction *function) {
    CUmodule loaded = NULL;
    tn_attempt attempt = {"cuModuleLoadData", cuModuleLoadData(&loaded, image)};
    if (attempt.result != CUDA_SUCCESS) return attempt;
    attempt.function = "cuModuleGetFunction";
    attempt.result = cuModuleGetFunction(function, loaded, symbol);
    return attempt;
}

/* Machine code runs only within its major version, and a driver may refuse it even there. It then compiles the PTX. */
static bool tn_entry_point(tn_call *call, int branch, const tn_code *code, CUfunction *function) {
    tn_attempt cubin = {NULL, CUDA_SUCCESS};
    if (branch / 10 == call->card->capability / 10) {
        cubin = tn_try_image(code->cubin, code->symbol, function);
        if (cubin.result == CUDA_SUCCESS) return true;
    }
    const tn_attempt ptx = tn_try_image(code->ptx, code->symbol, function);
    if (ptx.result == CUDA_SUCCESS) return true;
    tn_fail(call, TURNOUT_DEVICE_ERROR, "cannot load %s: with its PTX, ", code->symbol);
    tn_say_driver_error(call, ptx.function, ptx.result);
    tn_say(call, ".");
    if (!cubin.function) return false;
    tn_say(call, " Before that, with its cubin, ");
    return tn_say_driver_error(call, cubin.function, cubin.result);
}

static bool tn_load_code(tn_call *call, int branch, int number) {
    const tn_code *code = tn_code_at(number);
    CUfunction function = NULL;
    bool pushed = false;
    if (code->shared_bytes > (unsigned)call->card->shared_limit) {
        tn_digits digits[2];
        return tn_fail(call, TURNOUT_DEVICE_ERROR, "%s needs %s bytes of shared memory; this card has %s", code->symbol,
                       tn_grouped(&digits[0], code->shared_bytes), tn_grouped(&digits[1], call->card->shared_limit));
    }
    if (!tn_enter(call, &pushed)) return false;
    const bool loaded =
        tn_entry_point(call, branch, code, &function) &&
        TN_DRIVER(call, cuFuncSetAttribute, function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                  (int)code->shared_bytes) &&
        (code->cluster <= TN_PORTABLE_CLUSTER ||
         TN_DRIVER(call, cuFuncSetAttribute, function, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1));
    if (loaded) __atomic_store_n(&call->card->functions[number], function, __ATOMIC_RELEASE);
    return tn_leave(call, pushed, loaded);
}

static bool tn_load_variant(tn_call *call, const tn_variant *variant) {
    for (const int *number = variant->codes; *number != TN_NONE; number++) {
        if (__atomic_load_n(&call->card->functions[*number], __ATOMIC_ACQUIRE)) continue;
        pthread_mutex_lock(&tn_lock);
        const bool loaded = call->card->functions[*number] || tn_load_code(call, variant->branch, *number);
        pthread_mutex_unlock(&tn_lock);
        if (!loaded) return false;
    }
    return true;
}
