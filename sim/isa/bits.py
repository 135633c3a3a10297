"""Moves, logic, shifts, bit fields and products of packed integers."""

import numpy as np

from turnout.sim.faults import Fault
from turnout.sim.isa.forms import Action, Form, Role, Spelling, instruction
from turnout.sim.numerics.dtypes import BITS, DTYPES, INTEGERS, Array, bits_of

_LOGIC: dict[str, Action] = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_WORDS = ("u32", "s32", "u64", "s64")
_REVERSED_BYTES = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], np.uint8)
_ONE = np.uint64(1)


def _width(type_name: str) -> int:
    return 8 * DTYPES[type_name].itemsize


@instruction("mov")
def _mov(spelling: Spelling) -> Form:
    whole = spelling.one_of("pred", *BITS, *INTEGERS, "f32", "f64")
    count = spelling.length(0) or spelling.length(1)
    if count <= 1:
        return Form(lambda x: x, f"={whole} {whole}", role=Role.MOVE)
    part = f"b{_width(whole) // count}"
    if count not in (2, 4) or part not in DTYPES:
        raise Fault(f"a .{whole} does not divide into {count} registers")

    def unpack(x: Array) -> Array:
        return np.ascontiguousarray(x)[..., None].view(DTYPES[part]).swapaxes(-1, -2)

    def pack(parts: Array) -> Array:
        return np.ascontiguousarray(parts.swapaxes(-1, -2)).view(DTYPES[whole])[..., 0]

    if spelling.length(0):
        return Form(unpack, f"={part}*{count} {whole}")
    return Form(pack, f"={whole} {part}*{count}")


@instruction(*_LOGIC)
def _logic(spelling: Spelling) -> Form:
    name = spelling.one_of("pred", *BITS)
    return Form(_LOGIC[spelling.name], f"={name} {name} {name}")


@instruction("not", "cnot")
def _not(spelling: Spelling) -> Form:
    name = spelling.one_of("pred", *BITS)
    return Form(np.invert if spelling.name == "not" else np.logical_not, f"={name} {name}")


@instruction("lop3")
def _lop3(spelling: Spelling) -> Form:
    spelling.require("b32")
    table = spelling.literal(4)

    def action(a: Array, b: Array, c: Array) -> Array:
        result: Array = a & b & c & 0
        for row in range(8):
            if table >> row & 1:
                result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    return Form(action, "=b32 b32 b32 b32 #")


@instruction("shl", "shr")
def _shift(spelling: Spelling) -> Form:
    """NumPy, like PTX, shifts everything out when the count passes the width."""
    name = spelling.one_of(*BITS, *INTEGERS)
    return Form(np.left_shift if spelling.name == "shl" else np.right_shift, f"={name} {name} u32")


@instruction("shf")
def _funnel_shift(spelling: Spelling) -> Form:
    left, clamp = spelling.one_of("l", "r") == "l", spelling.one_of("clamp", "wrap") == "clamp"
    spelling.require("b32")

    def action(low: Array, high: Array, count: Array) -> Array:
        count = np.minimum(count, 32) if clamp else count & 31
        result: Array = (high.astype(np.uint64) << 32 | low) >> (32 - count if left else count)
        return result

    return Form(action, "=b32 b32 b32 u32")


def _bit_length(x: Array) -> Array:
    for shift in (1, 2, 4, 8, 16, 32):
        x = x | x >> shift
    return np.bitwise_count(x).astype(np.int32)


@instruction("popc", "clz")
def _count(spelling: Spelling) -> Form:
    name = spelling.one_of("b32", "b64")
    return Form(
        np.bitwise_count if spelling.name == "popc" else lambda x: _width(name) - _bit_length(x), f"=u32 {name}"
    )


@instruction("bfind")
def _bfind(spelling: Spelling) -> Form:
    as_shift, name = spelling.flag("shiftamt"), spelling.one_of(*_WORDS)

    def action(x: Array) -> Array:
        length = _bit_length(bits_of(np.where(x < 0, ~x, x)))
        return np.where(length > 0, _width(name) - length if as_shift else length - 1, -1)

    return Form(action, f"=u32 {name}")


@instruction("brev")
def _brev(spelling: Spelling) -> Form:
    name = spelling.one_of("b32", "b64")
    return Form(lambda x: _REVERSED_BYTES[x.byteswap().view(np.uint8)].view(x.dtype), f"={name} {name}")


def _ones(count: Array) -> Array:
    """In 64 bits, for any count."""
    result: Array = (_ONE << count) - _ONE
    return result


def _extend(x: Array, length: Array) -> Array:
    """The low `length` bits, extended by the sign if the type has one."""
    mask = _ones(length).astype(x.dtype)
    negative = (x.dtype.kind == "i") & (x & mask & ~(bits_of(mask) >> 1).view(x.dtype) != 0)
    result: Array = np.where(negative, x | ~mask, x & mask)
    return result


@instruction("bfe")
def _bfe(spelling: Spelling) -> Form:
    name = spelling.one_of(*_WORDS)
    return Form(
        lambda x, start, length: _extend((x >> (start & 255)).astype(x.dtype), length & 255), f"={name} {name} u32 u32"
    )


@instruction("szext")
def _szext(spelling: Spelling) -> Form:
    clamp, name = spelling.one_of("clamp", "wrap") == "clamp", spelling.one_of("u32", "s32")
    return Form(lambda x, length: _extend(x, length if clamp else length & 31), f"={name} {name} u32")


@instruction("bfi")
def _bfi(spelling: Spelling) -> Form:
    name = spelling.one_of("b32", "b64")

    def action(field: Array, x: Array, start: Array, length: Array) -> Array:
        mask = _ones(length & 255) << (start & 255)
        result: Array = x & ~mask | field << (start & 255) & mask
        return result

    return Form(action, f"={name} {name} {name} u32 u32")


@instruction("bmsk")
def _bmsk(spelling: Spelling) -> Form:
    clamp = spelling.one_of("clamp", "wrap") == "clamp"
    spelling.require("b32")
    return Form(lambda start, n: _ones(n) << start if clamp else _ones(n & 31) << (start & 31), "=b32 u32 u32")


@instruction("prmt")
def _prmt(spelling: Spelling) -> Form:
    spelling.require("b32")
    nibbles = np.arange(0, 16, 4, dtype=np.uint32)

    def action(a: Array, b: Array, selector: Array) -> Array:
        picks = selector[..., None] >> nibbles
        chosen = ((b.astype(np.uint64) << 32 | a)[..., None] >> 8 * (picks & 7)).astype(np.int8)
        return np.ascontiguousarray(np.where(picks & 8, chosen >> 7, chosen)).view(np.uint32)[..., 0]

    return Form(action, "=b32 b32 b32 b32")


@instruction("dp2a", "dp4a")
def _dot_product(spelling: Spelling) -> Form:
    """The four bytes of `a` with those of `b`, or the two halves of `a` with the low or the high bytes of `b`."""
    count = int(spelling.name[2])
    first = 2 if count == 2 and spelling.one_of("lo", "hi") == "hi" else 0
    a_type, b_type = spelling.one_of("u32", "s32"), spelling.one_of("u32", "s32")
    a_part, b_part = DTYPES[f"{a_type[0]}{32 // count}"], DTYPES[f"{b_type[0]}8"]

    def action(a: Array, b: Array, c: Array) -> Array:
        for n in range(count):
            left, right = (a >> 32 // count * n).astype(a_part), (b >> 8 * (first + n)).astype(b_part)
            c = c + left.astype(np.uint32) * right.astype(np.uint32)
        return c

    return Form(action, "=b32 b32 b32 b32")
