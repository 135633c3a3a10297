"""Arithmetic on single values, where CuTe's own would be undefined, slow or unlike NumPy's."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64, Uint8, Uint16, Uint32, Uint64


def pure(code: str, dtype: type, *operands: Any) -> Any:
    """PTX with one result and no other effect."""
    return cute.arch.inline_ptx(code, write_only_types=[dtype], read_only_args=list(operands), has_side_effects=False)


def at_run_time(x: Any) -> Any:
    """The same number, which Python and CuTe then leave alone. They would not wrap it, or keep the sign of a zero."""
    return type(x)(x.ir_value())


def where(condition: Any, a: Any, b: Any, dtype: type) -> Any:
    return dtype(cutlass.select_(Boolean(condition), dtype(a), dtype(b)))


def unsigned(x: Int32) -> Int64:
    return Int64(Uint32(x))


def unsigned_min(a: Any, b: Any) -> Any:
    """`a`, or `b` if `a` is greater or negative."""
    bits = Uint64 if type(a) is Int64 else Uint32
    return type(a)(cutlass.min(bits(a), bits(b)))


def narrowed_min(a: Int64, most: int) -> Int32:
    """`unsigned_min` as an i32. The backend would select both halves, and compute addresses from the two."""
    low = pure("cvt.sat.u32.u64 {$w0}, {$r0};", Int32, a)
    return unsigned_min(low, Int32(most))


def udiv(a: Int32, b: Int32) -> Int32:
    return Int32(Uint32(a) // Uint32(b))


def umod(a: Int32, b: Int32) -> Int32:
    return Int32(Uint32(a) % Uint32(b))


def is_special_divisor(b: Any) -> Boolean:
    """The backend's division is undefined by 0, and for the least integer by -1."""
    return (b == 0) | (b == -1) if type(b).signed else b == Uint32(0)


def floor_divide(a: Any, b: Any) -> Any:
    """`a // b` for any signs."""
    is_special = is_special_divisor(b)
    return where(is_special, a * b, a // where(is_special, 1, b, type(b)), type(a))


def remainder(a: Any, b: Any) -> Any:
    return a % where(is_special_divisor(b), 1, b, type(b))


def by_reciprocal(a: Int32, reciprocal: Int32, shift: Int32) -> Int32:
    """`a // b`, from the reciprocal and the shift that the host worked out for `b`."""
    product = Uint64(Uint32(a) * 2) * Uint64(Uint32(reciprocal))
    return Int32(Uint32(product >> 32) >> Uint32(shift))


def hidden_sign(x: Int32) -> Int32:
    """Zero for the values that it is given, which the backend cannot tell."""
    return pure("shr.u32 {$w0}, {$r0}, 31;", Int32, x)


def hidden_zero(x: Int32) -> Int32:
    """The same for every value. A square leaves 0 or 1 when it is divided by 4."""
    return pure("{ .reg .b32 square; mul.lo.s32 square, {$r0}, {$r0}; and.b32 {$w0}, square, 2; }", Int32, x)


def rounded_mul(a: Float32, b: Float32) -> Float32:
    """A product that the backend will not fuse into a later sum."""
    return cute.math.mul(a, b, rounding=cute.math.RoundingMode.NEAREST_EVEN)


def minimum(a: Float32, b: Float32) -> Float32:
    return cute.arch.fmin(a, b, nan=True)


def maximum(a: Float32, b: Float32) -> Float32:
    return cute.arch.fmax(a, b, nan=True)


def special(instruction: str, x: Float32) -> Float32:
    """One use of the special-function unit. The backend would repeat its own forms of these, to save registers."""
    return pure(instruction + ".f32 {$w0}, {$r0};", Float32, x)


def truncate(kind: str, x: Float32, dtype: Any) -> Any:
    """Saturates, where a plain conversion of a value out of range is undefined."""
    code = f"cvt.rzi.{kind}.f32 {{$w0}}, {{$r0}};"
    if dtype is Int64:  # The hardware gives the least i64 for a NaN, where the narrower types get 0.
        return where(x == x, pure(code, Int64, x), 0, Int64)
    return dtype(pure(code, Int32, x))


def bitcast(x: Any, dtype: Any) -> Any:
    """Between two types of one width. An 8-bit float is held as an integer already."""
    x = at_run_time(x)
    return x.bitcast(dtype) if type(x).is_float != dtype.is_float else dtype(x)


def high_half(a: Any, b: Any) -> Any:
    wide = Int64 if type(a).signed else Uint64
    return type(a)(wide(a) * wide(b) >> wide(32))


def to_fp8(kind: str, x: Float32) -> Uint8:
    """The bits of the nearest finite value. CuTe has no arithmetic on single 8-bit floats, so they are held as bits."""
    return Uint8(pure(f"cvt.rn.satfinite.{kind}x2.f32 {{$w0}}, {{$r0}}, {{$r0}};", Uint16, x))


def from_fp8(kind: str, bits: Uint8) -> Float32:
    code = (
        "{ .reg .b32 pair; .reg .b16 low, high; "
        f"cvt.rn.f16x2.{kind}x2 pair, {{$r0}}; "
        "mov.b32 { low, high }, pair; cvt.f32.f16 {$w0}, low; }"
    )
    return pure(code, Float32, Uint16(bits))


def mask_then(op: str, x: Any, mask: int, bits: int) -> Any:
    """`x & mask | bits`, or the same with `^`. Left to itself, ptxas takes an instruction for each constant."""
    table = {"or": 0xEA, "xor": 0x6A}[op]
    return pure(f"lop3.b32 {{$w0}}, {{$r0}}, {mask}, {bits}, {table};", type(x), x)


def ones_from(first: Int32) -> Int32:
    """The hardware's shift gives zero from 32 on, where CuTe's is undefined."""
    return pure("shl.b32 {$w0}, -1, {$r0};", Int32, first)


def bit_of(number: int, *words: Int32) -> Uint32:
    """A bit in its place. ptxas takes tests of this form together, into R2P."""
    return Uint32(words[number // 32]) & Uint32(1 << number % 32)


def pick_bytes(low: Int32, high: Int32, selector: Any) -> Int32:
    """Each hexadecimal digit of the selector picks one of the two words' eight bytes."""
    return pure("prmt.b32 {$w0}, {$r0}, {$r1}, {$r2};", Int32, low, high, selector)
