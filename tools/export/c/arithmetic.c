/* ---- The arithmetic that a kernel does outside tn.tiles. Every integer is held in an int64_t. ---- */

TN_HELPER int64_t tn_extent(const tn_call *call, int tensor, int dimension) {
    return call->tensors[tensor].shape[dimension];
}

/* A stride that no element uses can be anything, and TMA would refuse most values. So it counts as 0. */
TN_HELPER int64_t tn_stride(const tn_call *call, int tensor, int dimension) {
    const tn_geometry *geometry = &call->tensors[tensor];
    return geometry->shape[dimension] > 1 && !geometry->empty ? geometry->strides[dimension] : 0;
}

TN_HELPER int64_t tn_integer_argument(const tn_call *call, int scalar) { return call->request->scalars[scalar]; }

TN_HELPER bool tn_boolean_argument(const tn_call *call, int scalar) { return call->request->scalars[scalar] != 0; }

TN_HELPER float tn_float_argument(const tn_call *call, int scalar) {
    return tn_float_from_bits(call->request->scalars[scalar]);
}

TN_HELPER int64_t tn_multiprocessors(const tn_call *call) { return call->card->multiprocessors; }

/* For a tn.require that does not hold. */
TN_HELPER bool tn_refuse(tn_call *call, const char *message) {
    return tn_fail(call, TURNOUT_ARGUMENT_ERROR, "%s", message);
}

/* An overflow is reported only after the requirements, since their messages say more. */
static bool tn_check_overflow(tn_call *call) {
    if (!call->overflow[0]) return true;
    return tn_fail(call, TURNOUT_ARGUMENT_ERROR, "its arithmetic outside tn.tiles overflows: %s", call->overflow);
}

static int64_t tn_most(int dtype) {
    return (int64_t)(((tn_wide)1 << (tn_dtypes[dtype].bits - tn_dtypes[dtype].is_signed)) - 1);
}

static int64_t tn_least(int dtype) { return tn_dtypes[dtype].is_signed ? -tn_most(dtype) - 1 : 0; }

/* The integer of this dtype that has the same low bits. */
TN_HELPER int64_t tn_wrapped(int dtype, tn_wide value) {
    const tn_wide count = (tn_wide)1 << tn_dtypes[dtype].bits;
    return (int64_t)(((value - tn_least(dtype)) & (count - 1)) + tn_least(dtype));
}

/* The result of `a symbol b`, or with no symbol that of an operation on `a`. Sizes may not wrap, and others do. */
TN_HELPER int64_t tn_result(tn_call *call, int dtype, tn_wide result, int64_t a, const char *symbol, int64_t b) {
    tn_digits digits[3];
    if (dtype == TN_I32 ? result == (int32_t)result : dtype == TN_I64 && result == (int64_t)result) {
        return (int64_t)result;
    }
    if (dtype != TN_I32 && dtype != TN_I64) return tn_wrapped(dtype, result);
    if (!call->overflow[0]) {
        snprintf(call->overflow, sizeof call->overflow, "%s%s%s gives %s, which does not fit %s",
                 tn_grouped(&digits[0], a), symbol, *symbol ? tn_grouped(&digits[1], b) : "",
                 tn_grouped(&digits[2], result), tn_dtypes[dtype].name);
    }
    return tn_clamped(result, INT64_MIN, INT64_MAX);
}

static tn_wide tn_magnitude(int64_t a) { return a < 0 ? -(tn_wide)a : a; }

/* As in Python it rounds down. As in NumPy a divisor of 0 gives 0. */
static tn_wide tn_quotient(int64_t a, int64_t b) {
    if (b == 0 || b == -1) return (tn_wide)a * b;
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

static bool tn_shifts_all_out(int dtype, int64_t count) { return count < 0 || count >= tn_dtypes[dtype].bits; }

TN_HELPER int64_t tn_add(tn_call *call, int dtype, int64_t a, int64_t b) {
    return tn_result(call, dtype, (tn_wide)a + b, a, " + ", b);
}

TN_HELPER int64_t tn_sub(tn_call *call, int dtype, int64_t a, int64_t b) {
    return tn_result(call, dtype, (tn_wide)a - b, a, " - ", b);
}

TN_HELPER int64_t tn_mul(tn_call *call, int dtype, int64_t a, int64_t b) {
    return tn_result(call, dtype, (tn_wide)a * b, a, " * ", b);
}

TN_HELPER int64_t tn_floordiv(tn_call *call, int dtype, int64_t a, int64_t b) {
    return tn_result(call, dtype, tn_quotient(a, b), a, " // ", b);
}

TN_HELPER int64_t tn_udiv(tn_call *call, int dtype, int64_t a, int64_t b) {
    return tn_result(call, dtype, tn_quotient(a, b), a, " udiv ", b);
}

TN_HELPER int64_t tn_shl(tn_call *call, int dtype, int64_t a, int64_t b) {
    return tn_shifts_all_out(dtype, b) ? 0 : tn_result(call, dtype, a * ((tn_wide)1 << b), a, " << ", b);
}

TN_HELPER int64_t tn_gcd(tn_call *call, int dtype, int64_t a, int64_t b) {
    const uint64_t divisor = tn_common_divisor((uint64_t)tn_magnitude(a), (uint64_t)tn_magnitude(b));
    return tn_result(call, dtype, divisor, a, " gcd ", b);
}

TN_HELPER int64_t tn_neg(tn_call *call, int dtype, int64_t a) { return tn_result(call, dtype, -(tn_wide)a, a, "", 0); }

TN_HELPER int64_t tn_abs(tn_call *call, int dtype, int64_t a) {
    return tn_result(call, dtype, tn_magnitude(a), a, "", 0);
}

TN_HELPER int64_t tn_cast(tn_call *call, int dtype, int64_t a) { return tn_result(call, dtype, a, a, "", 0); }

/* The rest cannot overflow. */

TN_HELPER int64_t tn_mod(int64_t a, int64_t b) { return b ? (int64_t)(a - tn_quotient(a, b) * b) : 0; }

TN_HELPER int64_t tn_shr(int dtype, int64_t a, int64_t b) { return tn_shifts_all_out(dtype, b) ? -(a < 0) : a >> b; }

TN_HELPER int64_t tn_min(int64_t a, int64_t b) { return a < b ? a : b; }

TN_HELPER int64_t tn_max(int64_t a, int64_t b) { return a > b ? a : b; }

TN_HELPER int64_t tn_mulhi(int dtype, int64_t a, int64_t b) { return tn_wrapped(dtype, ((tn_wide)a * b) >> 32); }

TN_HELPER int64_t tn_bit_length(int64_t a) { return a ? 64 - __builtin_clzll((uint64_t)tn_magnitude(a)) : 0; }

/* Each of the selector's four hexadecimal digits picks one of the two words' eight bytes. */
TN_HELPER int64_t tn_bytes_of(int dtype, int64_t low, int64_t high, int64_t selector) {
    const uint64_t both = (uint64_t)high << 32 | (uint32_t)low;
    uint64_t picked = 0;
    for (int n = 0; n < 4; n++) picked |= (both >> 8 * (selector >> 4 * n & 7) & 0xFF) << 8 * n;
    return tn_wrapped(dtype, picked);
}

/* As on the card it saturates, and a NaN gives 0. */
TN_HELPER int64_t tn_truncated(int dtype, float value) {
    if (isnan(value)) return 0;
    if (value >= (float)tn_most(dtype)) return tn_most(dtype);
    return value <= (float)tn_least(dtype) ? tn_least(dtype) : (int64_t)value;
}

/* Rounds one operation's result. The volatile keeps a compiler from fusing it with the next. */
TN_HELPER float tn_f32(double value) {
    volatile float rounded = (float)value;
    return rounded;
}

/* In these two, a NaN loses to a number. */
TN_HELPER float tn_fmin(float a, float b) { return isnan(b) || a < b ? a : b; }

TN_HELPER float tn_fmax(float a, float b) { return isnan(b) || a > b ? a : b; }

/* And in these it wins. */
TN_HELPER float tn_min_nan(float a, float b) { return isnan(a) || a < b ? a : b; }

TN_HELPER float tn_max_nan(float a, float b) { return isnan(a) || a > b ? a : b; }

static int tn_exponent_bias(const tn_dtype *type) { return (1 << (type->bits - type->fraction_bits - 2)) - 1; }

/* The power of two that the last bit stands for, in a narrow float of this size. */
static int tn_last_place(const tn_dtype *type, float value) {
    const int least = 1 - tn_exponent_bias(type), exponent = value == 0 ? least : ilogbf(value);
    return (exponent > least ? exponent : least) - type->fraction_bits;
}

/* Rounds to a float of under 32 bits, which is then held in a C float. */
TN_HELPER float tn_narrowed(int dtype, float value) {
    const tn_dtype *type = &tn_dtypes[dtype];
    if (type->saturates && fabsf(value) > type->largest) return copysignf(type->largest, value);
    if (!isfinite(value)) return value;
    const int place = tn_last_place(type, value);
    const float rounded = ldexpf(rintf(ldexpf(value, -place)), place);
    return fabsf(rounded) > type->largest ? copysignf(INFINITY, value) : rounded;
}

TN_HELPER int64_t tn_bits_of_narrow(int dtype, float value) {
    const tn_dtype *type = &tn_dtypes[dtype];
    const int64_t sign = signbit(value) ? (int64_t)1 << (type->bits - 1) : 0;
    const float size = isfinite(value) ? fabsf(value) : type->largest;
    const int place = tn_last_place(type, size), binades = place - tn_last_place(type, 0);
    const int64_t bits = sign | (((int64_t)binades << type->fraction_bits) + (int64_t)ldexpf(size, -place));
    if (isfinite(value)) return bits;
    /* Infinity follows the largest number, and a quiet NaN has the first bit of its fraction set too. */
    return (bits + 1) | (isnan(value) ? 1 << (type->fraction_bits - 1) : 0);
}

TN_HELPER float tn_narrow_from_bits(int dtype, int64_t bits) {
    const tn_dtype *type = &tn_dtypes[dtype];
    const int64_t sign = (int64_t)1 << (type->bits - 1), one = (int64_t)1 << type->fraction_bits;
    const int64_t fraction = bits & (one - 1), exponent = (bits & (sign - 1)) >> type->fraction_bits;
    const int place = tn_last_place(type, 0) + (exponent ? (int)exponent - 1 : 0);
    float size = ldexpf((float)(exponent ? one + fraction : fraction), place);
    if (size > type->largest) size = fraction ? NAN : INFINITY;
    return bits & sign ? -size : size;
}
