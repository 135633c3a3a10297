"""`cvt`, between every pair of integer and floating-point types."""

import numpy as np

from turnout.sim.faults import Fault
from turnout.sim.isa.forms import Action, Form, Spelling, instruction
from turnout.sim.numerics.dtypes import DTYPES, FLOATS, INTEGERS, Array, DType, element
from turnout.sim.numerics.rounding import MODES, TO_INTEGER, flush, limits, relu, round_to, saturate, sticky_sum

_INTEGERS = (*INTEGERS, "s8", "u8")
_TYPES = (*_INTEGERS, *FLOATS, "e4m3x2", "e5m2x2")
_INTEGRAL = {f"{mode}i": function for mode, function in TO_INTEGER.items()}


@instruction("cvt")
def _cvt(spelling: Spelling) -> Form:
    to, source = spelling.one_of(*_TYPES), spelling.one_of(*_TYPES)
    stages = _stages(spelling, to, source)

    def convert(x: Array) -> Array:
        for stage in stages:
            x = stage(x)
        return x

    if source.endswith("x2"):
        return Form(lambda x: convert(x.view(element(source))).view(DTYPES[to]), f"={to} {source}")
    if not to.endswith("x2"):
        return Form(stages[0] if len(stages) == 1 else convert, f"={to} {source}")

    def pack(high: Array, low: Array) -> Array:
        pairs = np.empty((*np.broadcast(high, low).shape, 2), element(to))
        pairs[..., 0], pairs[..., 1] = convert(low), convert(high)
        return pairs.view(DTYPES[to])[..., 0]

    return Form(pack, f"={to} {source} {source}")


@instruction("cvt.pack")
def _pack_bytes(spelling: Spelling) -> Form:
    """Two integers saturate into the low bytes of a word, above which go the low bytes of a third."""
    spelling.require("sat", "s32", "b32")
    info = np.iinfo(DTYPES[spelling.one_of("s8", "u8")])

    def pack(high: Array, low: Array, above: Array) -> Array:
        second, first = (np.clip(x, info.min, info.max).astype(np.uint32) & 0xFF for x in (high, low))
        word: Array = above << 16 | second << 8 | first
        return word

    return Form(pack, "=b32 s32 s32 b32")


def _stages(spelling: Spelling, to: str, source: str) -> list[Action]:
    dtype = element(to)
    if source in _INTEGERS and to in _INTEGERS:
        wanted, given = np.iinfo(dtype), np.iinfo(DTYPES[source])
        if spelling.flag("sat"):
            return [lambda x: np.clip(x, max(wanted.min, given.min), min(wanted.max, given.max)).astype(dtype)]
        return [lambda x: x.astype(dtype)]
    ftz = spelling.flag("ftz")  # it acts on f32 alone
    stages: list[Action] = [flush] if ftz and source == "f32" else []
    if to in _INTEGERS:
        spelling.flag("sat")  # implied
        integral = _INTEGRAL[spelling.one_of(*_INTEGRAL)]
        return [*stages, lambda x: _to_integer(integral(x.astype(np.float64)), dtype, source == "f64")]
    if rounding := spelling.option(*_INTEGRAL):
        stages.append(_INTEGRAL[rounding])
    mode = spelling.option(*MODES) or "rn"
    if to == "f64" and mode != "rn":
        raise Fault("the simulator converts to f64 only with .rn")
    if source in _INTEGERS and to != "f64":
        stages.append(_to_sticky_f64)
    if spelling.flag("satfinite"):
        largest = limits(dtype)[2]
        stages.append(lambda x: np.clip(x.astype(np.float32), -largest, largest))
    elif dtype.itemsize == 1 or element(source).itemsize == 1:
        stages.append(lambda x: x.astype(np.float64))
    stages.append(lambda x: round_to(x, dtype, mode))
    after = [(ftz and to == "f32", flush), (spelling.flag("relu"), relu), (spelling.flag("sat"), saturate)]
    return stages + [stage for wanted, stage in after if wanted]


def _to_sticky_f64(x: Array) -> Array:
    if x.itemsize < 8:
        return x.astype(np.float64)
    return sticky_sum((x >> 32 << 32).astype(np.float64), (x & 0xFFFFFFFF).astype(np.float64))


def _to_integer(x: Array, dtype: DType, from_f64: bool) -> Array:
    """Clamps. NaN gives 0, or only the top bit if either type has 64 bits."""
    info = np.iinfo(dtype)
    nan = np.array(1 << info.bits - 1 if from_f64 or info.bits == 64 else 0, np.uint64).astype(dtype)
    result = np.where(x >= info.max, dtype.type(info.max), np.fmax(x, info.min).astype(dtype))
    return np.where(np.isnan(x), nan, result)
