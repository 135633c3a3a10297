"""The high half of a product, and packed values of 4 bits."""

from turnout.dsl.dtypes import DType, bf16, f16, i32, u32
from turnout.dsl.operations import wrapped
from turnout.dsl.tracing.builder import error
from turnout.dsl.tracing.functions import indices, where
from turnout.dsl.tracing.operands import checked_dtype
from turnout.dsl.tracing.tiles import Index, Tile, pointwise


def mulhi(a: Index, b: Index) -> Tile:
    """The high 32 bits of the product of two `tn.i32`, or of two `tn.u32`. `a * b` gives the low ones."""
    product = pointwise("mul", a, b)
    if product.dtype not in (i32, u32):
        raise error(f"tn.mulhi works on i32 or on u32, not on {a!r} and {b!r}")
    return pointwise("mulhi", a, b)


def unpack4(words: Tile, dtype: DType, *, signed: bool = False) -> Tile:
    """The 4-bit values in a tile of integers, lowest first, as numbers of `dtype`. The last axis grows to hold them.

    They are 0 to 15, or with `signed` -8 to 7. Into `tn.f16` a value takes one and a half instructions.
    """
    if not (isinstance(words, Tile) and words.dtype.kind == "int"):
        raise error(f"tn.unpack4 takes a tile of integers, not {words!r}")
    if words.dtype.bits > 32:
        words = words.bitcast(i32)
    if checked_dtype(dtype) in (f16, bf16):
        values = _as_halves(words, dtype, signed)
    else:
        (place,) = indices(words.dtype.bits // 4)
        at_top = words.to(i32)[..., None] << 28 - 4 * place
        values = (at_top >> 28 if signed else at_top >> 28 & 15).to(dtype)
    return values.reshape(*words.shape[:-1], -1)


def _as_halves(words: Tile, dtype: DType, signed: bool) -> Tile:
    """Makes a pair of floats from each byte with no conversion, since conversions are slow and take one at a time.

    Four bits are put in the fraction of a float in which the lowest of them counts 1. That gives a power of two plus
    the value, and one subtraction then serves both floats of a register.
    """
    (byte,) = indices(words.dtype.bytes)
    word = words.to(i32)[..., None]
    if dtype is f16:  # It has the bits to take the upper value where it lies.
        upper, mask, bases = word, 0x00F0_000F, (1024.0, 64.0)
    else:
        upper, mask, bases = word >> 4, 0x000F_000F, (128.0, 128.0)
    in_both_halves = pointwise("pick_bytes", word, upper, byte * 0x1111 + 0x4400)
    exponents = sum(int(dtype.numpy.type(base).view("u2")) << 16 * n for n, base in enumerate(bases))
    signs = mask & 0x8888_8888 if signed else 0  # With its sign flipped, a value is 8 too large.
    pairs = (in_both_halves & mask ^ wrapped(exponents | signs, i32))[..., None].bitcast(dtype)
    (half,) = indices(2)
    return pairs - (where(half == 0, *bases) + 8 * signed).to(dtype)
