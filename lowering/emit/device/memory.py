"""One thread's accesses to global and shared memory, at byte addresses."""

from collections.abc import Sequence
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int16, Int32, Int64, Uint16

from turnout.lowering.emit.device.scalars import bitcast, pure
from turnout.lowering.emit.device.tiles import key_of

GMEM = cutlass.AddressSpace.gmem
SMEM = cutlass.AddressSpace.smem


def vector(address: Any, dtype: Any, width: int, space: Any) -> cute.Tensor:
    pointer = cute.make_ptr(dtype, address, space, assumed_align=width * dtype.width // 8)
    return cute.make_tensor(pointer, width)


def neighbours(index: Sequence[int], axis: int, width: int) -> list[tuple[int, ...]]:
    """The coordinates of the elements in vector number `index` of a register tile."""
    return [tuple(i * width + e if n == axis else i for n, i in enumerate(index)) for e in range(width)]


def load_vector(tile: cute.Tensor, index: Sequence[int], axis: int, width: int, address: Any, space: Any) -> None:
    values = cute.make_rmem_tensor(width, tile.element_type)
    values.store(vector(address, tile.element_type, width, space).load())
    for e, coordinate in enumerate(neighbours(index, axis, width)):
        tile[coordinate] = values[e]


def elements_of(tile: Any, index: Sequence[int], axis: int, width: int) -> list[Any]:
    return [tile[key_of(at)] for at in neighbours(index, axis, width)]


def store_vector(tile: Any, index: Sequence[int], axis: int, width: int, address: Any, space: Any) -> None:
    elements = elements_of(tile, index, axis, width)
    values = cute.make_rmem_tensor(width, type(elements[0]))
    for e, element in enumerate(elements):
        values[e] = element
    vector(address, values.element_type, width, space).store(values.load())


def load_scalar(address: Any, dtype: type, space: Any) -> Any:
    """CuTe would give every integer as a signed one."""
    return dtype(vector(address, dtype, 1, space)[0])


def load_or(fill: Any, wanted: Any, address: Int64) -> Any:
    """An element of 16 or 32 bits from global memory, or `fill` unless it is `wanted`. It takes no branch."""
    bits = {16: Int16, 32: Int32}[fill.width]
    code = (
        f"{{ .reg .b{fill.width} found; mov.b{fill.width} found, {{$r0}}; .reg .pred skips; not.pred skips, {{$r1}}; "
        f"@!skips ld.global.b{fill.width} found, [{{$r2}}]; mov.b{fill.width} {{$w0}}, found; }}"
    )
    arguments = [bitcast(fill, bits), Boolean(wanted), address]
    return bitcast(cute.arch.inline_ptx(code, write_only_types=[bits], read_only_args=arguments), type(fill))


def store_scalar(value: Any, dtype: type, address: Int64) -> None:
    vector(address, dtype, 1, GMEM)[0] = dtype(value)


def store_in_cluster(elements: list[Any], address: Int32, blocks: int) -> None:
    """Every block gets a copy, so that each reads only its own shared memory."""
    size = elements[0].width // 8
    for rank in range(blocks):
        there = pure(f"mapa.shared::cluster.u32 {{$w0}}, {{$r0}}, {rank};", Int32, Int32(address))
        for n, element in enumerate(elements):
            bits = Uint16(element) if size == 1 else element.bitcast({2: Int16, 4: Int32, 8: Int64}[size])
            code = f"st.shared::cluster.b{8 * size} [{{$r0}}+{n * size}], {{$r1}};"
            cute.arch.inline_ptx(code, read_only_args=[there, bits])


def add_words(kind: str, most: int, elements: list[Any], address: Int64) -> None:
    """Adds neighbours of 32 or 64 bits to memory atomically, with at most so many in one instruction."""
    count = min(len(elements), most)
    terms = ", ".join(f"{{$r{n + 1}}}" for n in range(count))
    if count == 1:
        code = f"red.global.add.{kind} [{{$r0}}], {terms};"
    else:
        code = f"red.global.add.v{count}.{kind} [{{$r0}}], {{ {terms} }};"
    for n in range(0, len(elements), count):
        cute.arch.inline_ptx(code, read_only_args=[address + elements[0].width // 8 * n, *elements[n : n + count]])


def add_halves(kind: str, has_instruction: bool, elements: list[Any], address: Int64) -> None:
    """Adds neighbours of 16 bits to memory atomically, in pairs. Old cards must compare and swap for bf16."""
    if len(elements) > 1:
        count, bits, kind, terms, one = 2, "b32", f"{kind}x2", "{$r2}, {$r1}", "0x3f803f80"
    else:
        count, bits, terms, one = 1, "b16", "{$r1}", "0x3f80"
    code = f"{{ .reg .{bits} term, old, one, sum, seen; cvt.rn.{kind}.f32 term, {terms}; "
    if has_instruction:
        code += f"red.global.add.noftz.{kind} [{{$r0}}], term; }}"
    else:
        code += (
            f".reg .pred lost; mov.{bits} one, {one}; ld.volatile.global.{bits} seen, [{{$r0}}]; "
            f"AGAIN: mov.{bits} old, seen; fma.rn.{kind} sum, old, one, term; "
            f"atom.global.cas.{bits} seen, [{{$r0}}], old, sum; setp.ne.{bits} lost, seen, old; @lost bra AGAIN; }}"
        )
    widened = [Float32(element) for element in elements]
    for n in range(0, len(widened), count):
        cute.arch.inline_ptx(code, read_only_args=[address + 2 * n, *widened[n : n + count]])


def copy_async(destination: Int32, source: Int64, wanted: Any = None) -> None:
    """Starts copying 16 bytes to shared memory. Unless `wanted`, it reads nothing and writes zeros."""
    instruction = "cp.async.cg.shared.global.L2::128B [{$r0}], [{$r1}], 16"
    if wanted is None:
        cute.arch.inline_ptx(instruction + ";", read_only_args=[destination, source])
    else:
        # A constant in the predicate's place would be taken for a size.
        guarded = "{ .reg .pred ignore; not.pred ignore, {$r2}; " + instruction + ", ignore; }"
        cute.arch.inline_ptx(guarded, read_only_args=[destination, source, Boolean(wanted)])


def shared_tensor(address: Int32, dtype: type, swizzle: Any, layout: cute.Layout, align: int) -> cute.Tensor:
    pointer = cute.make_ptr(dtype, address, SMEM, assumed_align=align)
    return cute.make_tensor(cute.recast_ptr(pointer, swizzle, dtype=dtype), layout)
