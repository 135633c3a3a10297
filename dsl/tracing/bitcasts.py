"""Records `t.bitcast(dtype)`. Where the widths differ, it is spelled with shifts along a new last axis."""

from turnout.dsl.dtypes import DTYPES, DType, i32, i64
from turnout.dsl.ir import expressions as ir
from turnout.dsl.ir.expressions import Expr, Value
from turnout.dsl.tracing.builder import error
from turnout.dsl.tracing.operands import assigned, convert, describe
from turnout.dsl.tracing.regrouping import rearranged, reshaped, sliced


def reinterpreted(value: Value, dtype: DType) -> Value:
    if dtype.kind == "bool":
        raise error(f"no bits can be read as booleans; .to(tn.boolean) says where {describe(value)} is not zero")
    if value.dtype.kind == "bool":
        raise error(f"a boolean has no bits to reinterpret; convert {describe(value)} with .to(tn.{dtype})")
    if value.dtype.bits == dtype.bits:
        return assigned(ir.bitcast(value, dtype))
    bits = assigned(ir.bitcast(value, _integers_like(value.dtype)))
    regrouped = _parted(bits, dtype.bits) if dtype.bits < bits.dtype.bits else _joined(bits, dtype, value)
    return assigned(ir.bitcast(convert(regrouped, _integers_like(dtype)), dtype))


def _integers_like(dtype: DType) -> DType:
    if dtype.kind == "int":
        return dtype
    return next(other for other in DTYPES.values() if (other.kind, other.bits) == ("int", dtype.bits))


def _parted(words: Value, bits: int) -> Expr:
    """Each word's parts, lowest first, in the low bits of as many elements."""
    count, rank = words.dtype.bits // bits, len(words.shape)
    shape = (*words.shape, count)
    wide = rearranged(assigned(convert(words, words.dtype.computed_in)), [*range(rank), None])
    parts = assigned(wide >> ir.cast(ir.iota(shape, rank) * bits, wide.dtype), shape)
    return reshaped(parts, (*words.shape[:-1], -1))


def _joined(parts: Value, dtype: DType, given: Value) -> Expr:
    bits, last = parts.dtype.bits, len(parts.shape) - 1
    count, wide = dtype.bits // bits, i64 if dtype is i64 else i32
    if not parts.shape or parts.shape[last] % count:
        raise error(f"one {dtype} takes {count} elements along the last axis, which {describe(given)} cannot give")
    word: Expr = ir.const(0, wide)
    for n in range(count):
        part = sliced(parts, last, range(n, parts.shape[last], count))
        word = assigned(word | (convert(part, wide) & (2**bits - 1)) << n * bits)
    return word
