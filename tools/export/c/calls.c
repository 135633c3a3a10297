/* ---- From a call to its launches. ----
 *
 * Each thread keeps the plans of its latest calls, so no lock is taken. A call with the sizes, strides and scalars of
 * one of them skips the checks and the arithmetic. Only its addresses are checked, and put into the parameters. */

enum { TN_KEPT_PLANS = 64 };

typedef struct {
    tn_failure failure;
    int next_plan; /* the oldest, which makes way for a new one */
    uint64_t hashes[TN_KEPT_PLANS];
    tn_plan plans[TN_KEPT_PLANS];
} tn_thread;

static pthread_once_t tn_once = PTHREAD_ONCE_INIT;
static pthread_key_t tn_thread_key;
static bool tn_has_thread_key;

/* The C library's own `free` cleans up, so a thread may outlive a plugin that holds this code. */
static void tn_make_thread_key(void) { tn_has_thread_key = !pthread_key_create(&tn_thread_key, free); }

static tn_thread *tn_this_thread(void) {
    pthread_once(&tn_once, tn_make_thread_key);
    if (!tn_has_thread_key) return NULL;
    tn_thread *thread = (tn_thread *)pthread_getspecific(tn_thread_key);
    if (thread) return thread;
    thread = (tn_thread *)calloc(1, sizeof *thread);
    if (!thread || !pthread_setspecific(tn_thread_key, thread)) return thread;
    free(thread);
    return NULL;
}

/* All that a plan depends on. */
typedef struct {
    int count; /* It is 0 for a call that is sure to be refused. */
    uint64_t hash;
    int64_t words[TN_KEY_WORDS];
} tn_key;

/* Reads the tensors once, for their key and their addresses. */
static void tn_read_request(const tn_kernel *kernel, const tn_request *request, tn_key *key, uint64_t *addresses) {
    int64_t *word = key->words;
    uint64_t hash = 0;
    key->count = 0;
    key->hash = 0;
    *word++ = (int64_t)request->capability * 2 + request->dependent_launch;
    for (int n = 0; n < kernel->scalar_count; n++) *word++ = request->scalars[n];
    for (int n = 0; n < kernel->axis_count; n++) *word++ = request->axes[n];
    for (int tensor = 0; tensor < TN_TENSORS; tensor++) {
        const DLTensor *given = request->tensors[tensor];
        uint32_t dtype;
        if (!given) continue;
        if (given->ndim != kernel->tensors[tensor].rank || (given->ndim && !given->shape)) return;
        addresses[tensor] = tn_address_of(given);
        memcpy(&dtype, &given->dtype, sizeof dtype);
        const int traits = tensor * 64 + (int)(addresses[tensor] % 16) * 4 + !given->data * 2 + !given->strides;
        *word++ = (int64_t)traits << 32 | dtype;
        memcpy(word++, &given->device, sizeof *word);
        for (int n = 0; n < given->ndim; n++) {
            *word++ = given->shape[n];
            if (given->strides) *word++ = given->strides[n];
        }
    }
    addresses[TN_WORKSPACE] = (uint64_t)(uintptr_t)request->workspace;
    key->count = (int)(word - key->words);
    for (const int64_t *each = key->words; each != word; each++) hash = (hash << 7 | hash >> 57) + (uint64_t)*each;
    key->hash = hash;
}

static tn_plan *tn_kept_plan(tn_thread *thread, const tn_key *key) {
    for (int n = 0; n < TN_KEPT_PLANS && key->count; n++) {
        tn_plan *plan = &thread->plans[n];
        if (thread->hashes[n] != key->hash || plan->key_words != key->count) continue;
        if (!memcmp(plan->key, key->words, (size_t)key->count * sizeof *key->words)) return plan;
    }
    return NULL;
}

static bool tn_check_given(tn_call *call) {
    const tn_kernel *kernel = call->kernel;
    for (int tensor = 0; tensor < TN_TENSORS; tensor++) {
        if (call->request->tensors[tensor] || kernel->tensors[tensor].optional) continue;
        return tn_fail(call, TURNOUT_ARGUMENT_TYPE_ERROR, "%s is missing; the arguments are %s",
                       kernel->tensors[tensor].name, kernel->arguments);
    }
    TN_EACH_GIVEN(call, tensor) {
        if (!tn_check_fields(call, tensor)) return false;
    }
    return true;
}

/* Checks a call in full, and gives the variant that serves it. */
static const tn_variant *tn_dispatch(tn_call *call) {
    int branches[2] = {0, 0}, count = 0;
    tn_wish wishes[2];
    if (!tn_check_given(call) || !tn_find_card(call)) return NULL;
    const int branch_count = tn_branches_for(call, call->request->capability, branches);
    if (!branch_count || !tn_check_tensors(call)) return NULL;
    for (int n = 0; n < branch_count; n++) {
        /* The first branch must take the call. A second one that does not is only passed over. */
        if (!tn_select_axes(call, branches[n])) break;
        wishes[count].branch = branches[n];
        memcpy(wishes[count++].axes, call->axes, sizeof call->axes);
    }
    const tn_variant *variant = count ? tn_find_variant(call, wishes, count) : NULL;
    if (!variant) return NULL;

    const int64_t *axes = wishes[variant->branch != wishes[0].branch].axes;
    for (int tensor = 0; tensor < TN_TENSORS; tensor++) { /* Only now is the dtype of an absent tensor known. */
        if (call->tensors[tensor].given) continue;
        call->tensors[tensor].dtype = tn_chosen(call->kernel, &call->kernel->tensors[tensor].dtype, axes);
    }
    return variant;
}

static bool tn_make_plan(tn_call *call, tn_thread *thread, const tn_key *key) {
    const tn_variant *variant = tn_dispatch(call);
    if (!variant || !tn_load_variant(call, variant)) return false;

    tn_plan *plan = call->plan = &thread->plans[thread->next_plan];
    memset(plan, 0, offsetof(tn_plan, key));
    plan->variant = variant;
    plan->card = call->card;
    plan->workspace_bytes = variant->counter_bytes ? TN_COUNTERS + variant->counter_bytes : 0;
    call->launches_seen = 0;
    call->overflow[0] = '\0';
    if (!tn_plan_regions(call) || !variant->plan(call) || !tn_check_overflow(call)) return tn_say_arguments(call);
    if (!plan->launch_count) plan->workspace_bytes = 0;

    plan->key_words = key->count;
    memcpy(plan->key, key->words, (size_t)key->count * sizeof *key->words);
    thread->hashes[thread->next_plan] = key->hash;
    thread->next_plan = (thread->next_plan + 1) % TN_KEPT_PLANS;
    return true;
}

static bool tn_run(tn_call *call, tn_thread *thread, CUstream stream) {
    uint64_t addresses[TN_TENSORS + 1];
    tn_key key;
    bool pushed = false;
    tn_read_request(call->kernel, call->request, &key, addresses);
    call->plan = tn_kept_plan(thread, &key);
    if (!call->plan && !tn_make_plan(call, thread, &key)) return false;
    call->card = call->plan->card;
    if (!tn_check_overlap(call, addresses)) return false;
    if (call->plan->workspace_bytes && !tn_check_workspace(call, addresses)) return false;
    return tn_enter(call, &pushed) && tn_leave(call, pushed, tn_launch_all(call, addresses, stream));
}

static turnout_status tn_status(turnout_code code, const char *message, const char *variant) {
    const turnout_status status = {code, message, variant};
    return status;
}

static turnout_status tn_call_kernel(const tn_kernel *kernel, const tn_request *request, CUstream stream) {
    tn_thread *thread = tn_this_thread();
    tn_call call;
    if (!thread) return tn_status(TURNOUT_DEVICE_ERROR, TN_NO_MEMORY, "");
    call.kernel = kernel;
    call.request = request;
    call.failure = &thread->failure;
    if (!tn_run(&call, thread, stream)) return tn_status(thread->failure.code, thread->failure.text, "");
    return tn_status(TURNOUT_OK, "", call.plan->variant->label);
}

static bool tn_load_branches(tn_call *call, int index) {
    int branches[2] = {0, 0}, loaded = 0;
    if (!tn_open_card(call, index) || !tn_branches_for(call, 0, branches)) return false;
    for (int n = 0; n < call->kernel->variant_count; n++) {
        const tn_variant *variant = &call->kernel->variants[n];
        if (variant->branch != branches[0] && variant->branch != branches[1]) continue;
        if (!tn_load_variant(call, variant)) return false;
        loaded++;
    }
    if (loaded) return true;
    return tn_fail(call, TURNOUT_VARIANT_ERROR, "the bundle %s has no variant for this card: build with --arch sm%d",
                   call->kernel->bundle, branches[0]);
}

static turnout_status tn_load_kernel(const tn_kernel *kernel, int index) {
    tn_thread *thread = tn_this_thread();
    tn_call call;
    if (!thread) return tn_status(TURNOUT_DEVICE_ERROR, TN_NO_MEMORY, "");
    call.kernel = kernel;
    call.failure = &thread->failure;
    if (!tn_load_branches(&call, index)) return tn_status(thread->failure.code, thread->failure.text, "");
    return tn_status(TURNOUT_OK, "", "");
}
