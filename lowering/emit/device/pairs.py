"""Two 16-bit floats in one register. They are joined and parted as integers, where the backend sees that cancel."""

from typing import Any

import cutlass.cute as cute
from cutlass import Int16, Int32, Uint16

from turnout.lowering.emit.device.scalars import bitcast


def pair_of(low: Any, high: Any) -> Int32:
    return Int32(Uint16(bitcast(low, Int16))) | Int32(Uint16(bitcast(high, Int16))) << 16


def half_of(pair: Int32, upper: int, dtype: Any) -> Any:
    return bitcast(Int16(pair >> 16 if upper else pair), dtype)


def on_pairs(op: str, kind: str, a: Int32, b: Int32) -> Int32:
    """It counts as an effect, so that it does not sink between the wgmmas that read its result, and stall them."""
    code = f"{op}.rn.f16x2 {{$w0}}, a, b;"
    if kind == "bf16":  # Before Hopper there is only the fma. The constants are 1, -1 and -0.
        constant, operands = {"add": (0x3F80, "b, k, a"), "sub": (0xBF80, "b, k, a"), "mul": (0x8000, "a, b, k")}[op]
        code = f"mov.b32 k, {constant * 0x10001:#x}; fma.rn.bf16x2 {{$w0}}, {operands};"
    code = f"{{ .reg .b32 a, b, k; mov.b32 a, {{$r0}}; mov.b32 b, {{$r1}}; {code} }}"
    return cute.arch.inline_ptx(code, write_only_types=[Int32], read_only_args=[a, b])
