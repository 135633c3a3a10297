"""Random numbers. Each is a function of a seed and a counter alone, so no schedule or backend changes it."""

from turnout.dsl.dtypes import DType, f32, i64, u32
from turnout.dsl.ir.expressions import Const, Value
from turnout.dsl.ir.statements import Random
from turnout.dsl.operations import wrapped
from turnout.dsl.tracing.builder import builder, error
from turnout.dsl.tracing.operands import assigned, checked_dtype, convert, describe, operand
from turnout.dsl.tracing.tiles import Index, Tile

FRACTION_BITS = 24  # that an f32 holds exactly


def random_bits(seed: Index, counters: Index, dtype: DType = u32) -> Tile:
    """For each counter, that element of the seed's stream of Philox 4x32-10, read as integers of up to 32 bits.

    One call of the generator gives 16 bytes. So four neighbouring counters share one for `tn.u32`, and sixteen for
    `tn.u8`, where they are provably aligned, as `row * n + column` is if 16 divides `n`.
    """
    if isinstance(counters, tuple | list):
        raise error(
            f"random numbers take a tile of counters, one for each element, and not a shape such as {counters!r}. "
            "Number the elements, as in `rows, columns = tn.indices(shape)` and `tn.rand(seed, rows * n + columns)`"
        )
    key = Const(wrapped(seed, i64), i64) if isinstance(seed, int) and 0 <= seed < 2**64 else operand(seed)
    places = operand(counters)
    if key.shape or key.dtype.kind != "int":
        raise error(f"a seed must be a scalar integer, not {describe(key)}")
    if places.dtype.kind != "int":
        raise error(f"counters must be integers, not {describe(places)}")
    if checked_dtype(dtype).kind != "int" or dtype.bits > 32:
        raise error(f"tn.random_bits gives integers of up to 32 bits, not {dtype}; for floats there is tn.rand")
    bits = Value("", dtype, places.shape)
    builder().emit(Random(bits, assigned(convert(key, i64)), assigned(convert(places, places.dtype.computed_in))))
    return Tile(bits)


def rand(seed: Index, counters: Index) -> Tile:
    """For each counter, an f32 that is uniform in [0, 1): the highest 24 of its `random_bits`, as a fraction."""
    return (random_bits(seed, counters) >> 32 - FRACTION_BITS).to(f32) * 2.0**-FRACTION_BITS
