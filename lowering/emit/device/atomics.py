"""Atomics and flags in global memory. Each does nothing unless it is `wanted`, and then gives zero."""

from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int16, Int32, Int64

from turnout.lowering.emit.device.scalars import at_run_time, bitcast, where


def if_wanted(wanted: Any, code: str, results: list[Any], *operands: Any) -> Any:
    """PTX that may use the predicate `on`. The operands start at `$r1`."""
    guarded = f"{{ .reg .pred on; setp.ne.s32 on, {{$r0}}, 0; {code} }}"
    arguments = [at_run_time(operand) for operand in (Int32(Boolean(wanted)), *operands)]
    return cute.arch.inline_ptx(guarded, write_only_types=results, read_only_args=arguments)


def atomic(order: str, form: str, wanted: Any, address: Int64, *operands: Any) -> Any:
    dtype = type(operands[0])
    word = {16: Int16, 32: Int32, 64: Int64}[dtype.width]
    # The operands go through registers, since a constant's bits would be taken for its value.
    bits, terms = f"b{dtype.width}", ["first", "second"][: len(operands)]
    code = f".reg .{bits} old, first, second; mov.{bits} old, 0; "
    code += "".join(f"mov.{bits} {term}, {{$r{n + 2}}}; " for n, term in enumerate(terms))
    code += f"@on atom.{order}.gpu.global.{form} old, [{{$r1}}], {', '.join(terms)}; mov.{bits} {{$w0}}, old;"
    return bitcast(if_wanted(wanted, code, [word], address, *(bitcast(x, word) for x in operands)), dtype)


def atomic_extreme(order: str, op: str, wanted: Any, address: Int64, x: Float32) -> Float32:
    """PTX has none for f32. But positive floats rise as signed integers, and negative ones fall as unsigned ones.

    A NaN gets the sign with which it wins.
    """
    bits = where(x == x, bitcast(x, Int32), 0x7FFFFFFF if op == "max" else -1, Int32)
    opposite = "min" if op == "max" else "max"
    positive = atomic(order, f"{op}.s32", Boolean(wanted) & (bits >= 0), address, bits)
    negative = atomic(order, f"{opposite}.u32", Boolean(wanted) & (bits < 0), address, bits)
    return bitcast(positive | negative, Float32)


def atomic_add_by_swaps(order: str, kind: str, wanted: Any, address: Int64, x: Any) -> Any:
    """For bf16 on cards that cannot add it. The first swap guesses that the element is zero."""
    code = (
        ".reg .b16 old, one, term, sum, seen; .reg .pred lost; "
        "mov.b16 seen, 0; mov.b16 one, 0x3f80; mov.b16 term, {$r2}; @!on bra DONE; "
        f"AGAIN: mov.b16 old, seen; fma.rn.{kind} sum, old, one, term; "
        f"atom.{order}.gpu.global.cas.b16 seen, [{{$r1}}], old, sum; setp.ne.b16 lost, seen, old; @lost bra AGAIN; "
        "DONE: mov.b16 {$w0}, seen;"
    )
    return bitcast(if_wanted(wanted, code, [Int16], address, bitcast(x, Int16)), type(x))


def signal_flag(wanted: Any, address: Int64, amount: Int32) -> None:
    if_wanted(wanted, "@on red.release.gpu.global.add.s32 [{$r1}], {$r2};", [], address, amount)


def await_flag(wanted: Any, address: Int64, count: Int32) -> None:
    code = (
        ".reg .b32 flag; .reg .pred low; @!on bra DONE; "
        "AGAIN: ld.acquire.gpu.global.s32 flag, [{$r1}]; setp.lt.s32 low, flag, {$r2}; @low bra AGAIN; DONE:"
    )
    if_wanted(wanted, code, [], address, count)


def draw_together(counter: Int64, draws: Int32, address: Int32) -> Int32:
    """The block's next work item, by way of a word of shared memory. After its last draw the counter is zero again."""
    code = ".reg .b32 item; @on atom.global.inc.u32 item, [{$r1}], {$r2}; @on st.shared.b32 [{$r3}], item;"
    if_wanted(cute.arch.thread_idx()[0] == 0, code, [], counter, draws - 1, address)
    cute.arch.sync_threads()
    item = cute.arch.inline_ptx("ld.shared.b32 {$w0}, [{$r0}];", write_only_types=[Int32], read_only_args=[address])
    cute.arch.sync_threads()
    return cute.arch.make_warp_uniform(item)
