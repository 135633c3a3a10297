/* ---- Messages, worded as in Python. Each function returns false, so that a check can end with it. ---- */

#define TN_NO_MEMORY "the host has no memory left"
#define TN_PRINTF(format_at) __attribute__((format(printf, format_at, format_at + 1)))

__attribute__((format(printf, 2, 0))) static void tn_append(tn_failure *failure, const char *format, va_list values) {
    const size_t room = sizeof failure->text - failure->length;
    const int wanted = vsnprintf(failure->text + failure->length, room, format, values);
    if (wanted > 0) failure->length += (size_t)wanted < room ? (size_t)wanted : room - 1;
}

/* Adds to the message. */
TN_PRINTF(2) static bool tn_say(tn_call *call, const char *format, ...) {
    va_list values;
    va_start(values, format);
    tn_append(call->failure, format, values);
    va_end(values);
    return false;
}

/* Starts the message. A refusal of the arguments has the kernel's name in front. */
TN_PRINTF(3) static bool tn_fail(tn_call *call, turnout_code code, const char *format, ...) {
    va_list values;
    call->failure->code = code;
    call->failure->length = 0;
    if (code != TURNOUT_DEVICE_ERROR) tn_say(call, "%s: ", call->kernel->name);
    va_start(values, format);
    tn_append(call->failure, format, values);
    va_end(values);
    return false;
}

static bool tn_say_tuple(tn_call *call, const int64_t *items, int count) {
    tn_say(call, "(");
    for (int n = 0; n < count; n++) tn_say(call, "%s%" PRId64, n ? ", " : "", items[n]);
    return tn_say(call, "%s", count == 1 ? ",)" : ")");
}

static bool tn_say_shape(tn_call *call, int tensor) {
    return tn_say_tuple(call, call->request->tensors[tensor]->shape, call->request->tensors[tensor]->ndim);
}

static bool tn_say_values(tn_call *call, const tn_axis *axis) {
    for (int n = 0; n < axis->count; n++) tn_say(call, "%s%s", n ? ", " : "", axis->values[n].text);
    return false;
}

typedef struct {
    char text[56];
} tn_digits;

/* With a comma between the thousands. */
static const char *tn_grouped(tn_digits *digits, tn_wide value) {
    const bool is_negative = value < 0;
    char *first = digits->text + sizeof digits->text - 1;
    *first = '\0';
    for (int count = 0; value || !count; count++, value /= 10) {
        if (count && count % 3 == 0) *--first = ',';
        *--first = (char)('0' + abs((int)(value % 10)));
    }
    if (is_negative) *--first = '-';
    return first;
}

/* With the fewest digits that tell it from other floats, and with a point whatever the locale. */
static bool tn_say_float(tn_call *call, float value) {
    char printed[32], digits[16];
    int count = 0;
    if (isnan(value)) return tn_say(call, "nan");
    if (signbit(value)) tn_say(call, "-");
    if (isinf(value)) return tn_say(call, "inf");
    for (int precision = 0; precision < 9; precision++) {
        snprintf(printed, sizeof printed, "%.*e", precision, (double)fabsf(value));
        if (strtof(printed, NULL) == fabsf(value)) break;
    }
    const char *at = printed;
    for (; *at != 'e'; at++) {
        if (*at >= '0' && *at <= '9') digits[count++] = *at;
    }
    digits[count] = '\0';
    const int exponent = atoi(at + 1);
    if (exponent < -4 || exponent >= 16) {
        return tn_say(call, "%c%s%se%+03d", digits[0], count > 1 ? "." : "", digits + 1, exponent);
    }
    if (exponent < 0) return tn_say(call, "0.%.*s%s", -exponent - 1, "000", digits);
    for (int n = 0; n <= exponent; n++) tn_say(call, "%c", n < count ? digits[n] : '0');
    return tn_say(call, ".%s", count > exponent + 1 ? digits + exponent + 1 : "0");
}

/* Ends a message with all the call's arguments. */
static bool tn_say_arguments(tn_call *call) {
    const tn_kernel *kernel = call->kernel;
    const char *separator = "; got ";
    int tensor = 0, scalar = 0;
    for (int position = 0; position < TN_TENSORS + kernel->scalar_count; position++) {
        if (scalar < kernel->scalar_count && kernel->scalars[scalar].position == position) {
            const int64_t value = call->request->scalars[scalar];
            const int dtype = kernel->scalars[scalar].dtype;
            tn_say(call, "%s%s=", separator, kernel->scalars[scalar++].name);
            if (dtype == TN_F32) {
                tn_say_float(call, tn_float_from_bits(value));
            } else if (dtype == TN_BOOLEAN) {
                tn_say(call, "%s", value ? "True" : "False");
            } else {
                tn_say(call, "%" PRId64, value);
            }
        } else if (tensor < TN_TENSORS && call->request->tensors[tensor]) {
            tn_say(call, "%s%s ", separator, kernel->tensors[tensor].name);
            tn_say_shape(call, tensor++);
        } else {
            tensor++;
            continue;
        }
        separator = ", ";
    }
    return false;
}

static bool tn_say_driver_error(tn_call *call, const char *function, CUresult result) {
    const char *name = NULL, *meaning = NULL;
    cuGetErrorName(result, &name);
    cuGetErrorString(result, &meaning);
    tn_say(call, "the CUDA driver's %s failed with ", function);
    if (name) {
        tn_say(call, "%s", name);
    } else {
        tn_say(call, "status %d", (int)result);
    }
    return tn_say(call, ": %s", meaning ? meaning : "it gave no description");
}

static bool tn_succeeded(tn_call *call, const char *function, CUresult result) {
    if (result == CUDA_SUCCESS) return true;
    tn_fail(call, TURNOUT_DEVICE_ERROR, "%s", "");
    return tn_say_driver_error(call, function, result);
}

/* Calls the driver, and gives whether that went well. */
#define TN_DRIVER(call, function, ...) tn_succeeded(call, #function, function(__VA_ARGS__))
