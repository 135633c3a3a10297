"""Integer and bit instructions against Python's integers, on every combination of edge values."""

import itertools

import numpy as np
import pytest
from simulator.harness import evaluate


def dtype(name):
    return np.dtype(f"{'i' if name[0] == 's' else 'u'}{int(name[1:]) // 8}")


def edges(name):
    bits = int(name[1:])
    patterns = [0, 1, 2, 7, -1, -7, 1 << bits - 1, (1 << bits - 1) - 1, 0x9E3779B97F4A7C15, 0x123456789ABCDE80]
    return np.array([n % 2**bits for n in patterns], f"u{bits // 8}").view(dtype(name))


def check(opcode, result, model, *columns):
    rows = list(itertools.product(*(column.tolist() for column in columns)))
    arrays = [np.array(values, column.dtype) for values, column in zip(zip(*rows), columns)]
    text = opcode if " " in opcode else f"{opcode} d, {', '.join('abce'[: len(columns)])}"
    got = evaluate(text, f"u{int(result[1:]) // 8}", *arrays)
    assert dict(zip(rows, got.tolist())) == {row: model(*row) % 2 ** int(result[1:]) for row in rows}


def quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


TYPES = ["s16", "u16", "s32", "u32", "s64", "u64"]
COUNTS = np.array([0, 1, 5, 15, 16, 31, 32, 33, 63, 64, 200, 257, 2**32 - 1], np.uint32)


@pytest.mark.parametrize("name", TYPES)
def test_arithmetic(name):
    x, bits = edges(name), int(name[1:])
    for opcode, model in {
        "add": lambda a, b: a + b,
        "sub": lambda a, b: a - b,
        "mul.lo": lambda a, b: a * b,
        "mul.hi": lambda a, b: a * b >> bits,
        "min": min,
        "max": max,
    }.items():
        check(f"{opcode}.{name}", name, model, x, x)
    check(f"div.{name}", name, quotient, x, x[1:])
    check(f"rem.{name}", name, lambda a, b: a - b * quotient(a, b), x, x[1:])
    check(f"mad.lo.{name}", name, lambda a, b, c: a * b + c, x, x, x[4:7])
    check(f"mad.hi.{name}", name, lambda a, b, c: (a * b >> bits) + c, x, x, x[4:7])
    if name[0] == "s":
        check(f"abs.{name}", name, abs, x)
        check(f"neg.{name}", name, lambda a: -a, x)
    if bits < 64:
        wide = f"{name[0]}{2 * bits}"
        check(f"mul.wide.{name}", wide, lambda a, b: a * b, x, x)
        check(f"mad.wide.{name}", wide, lambda a, b, c: a * b + c, x, x, edges(wide)[4:7])


def test_saturation_and_relu():
    x = edges("s32")
    check("add.sat.s32", "s32", lambda a, b: max(-(2**31), min(a + b, 2**31 - 1)), x, x)
    check("sub.sat.s32", "s32", lambda a, b: max(-(2**31), min(a - b, 2**31 - 1)), x, x)
    check("min.relu.s32", "s32", lambda a, b: max(min(a, b), 0), x, x)


def test_carry_chains():
    x, split, join = edges("u64"), "mov.b64 {r1, r2}, a; mov.b64 {r3, r4}, b;", "mov.b64 d, {r5, r6}"
    check(f"{split} add.cc.u32 r5, r1, r3; addc.u32 r6, r2, r4; {join}", "u64", lambda a, b: a + b, x, x)
    check(f"{split} sub.cc.s32 r5, r1, r3; subc.cc.s32 r6, r2, r4; {join}", "u64", lambda a, b: a - b, x, x)
    square = f"{split} mad.lo.cc.u32 r5, r1, r1, r3; madc.hi.u32 r6, r1, r1, r4; {join}"
    check(square, "u64", lambda a, b: (a % 2**32) ** 2 + b, x, x)


def test_packed_halves_do_not_carry():
    x = edges("u32")
    check("add.u16x2", "u32", lambda a, b: (a >> 16) + (b >> 16) << 16 | a + b & 0xFFFF, x, x)


def test_division_by_zero_is_no_fault():
    check("div.s32 d, a, 0", "s32", lambda a: -1, edges("s32"))


@pytest.mark.parametrize("name", TYPES)
def test_shifts_clamp_their_count(name):
    check(f"shr.{name}", name, lambda a, n: a >> n, edges(name), COUNTS)
    check(f"shl.b{name[1:]}", name, lambda a, n: a << min(n, 64), edges(name), COUNTS)


@pytest.mark.parametrize(("mode", "limit"), [("wrap", lambda n: n % 32), ("clamp", lambda n: min(n, 32))])
def test_instructions_that_wrap_or_clamp_a_count(mode, limit):
    x = edges("u32")[5:]
    check(f"shf.l.{mode}.b32", "u32", lambda low, high, n: (high << 32 | low) << limit(n) >> 32, x, x, COUNTS)
    check(f"shf.r.{mode}.b32", "u32", lambda low, high, n: (high << 32 | low) >> limit(n), x, x, COUNTS)
    check(f"bmsk.{mode}.b32", "u32", lambda start, n: 2 ** limit(n) - 1 << limit(start), COUNTS, COUNTS)
    check(f"szext.{mode}.u32", "u32", lambda a, n: a % 2 ** limit(n), x, COUNTS)
    half = lambda n: 2 ** limit(n) // 2  # noqa: E731
    check(f"szext.{mode}.s32", "s32", lambda a, n: (a + half(n)) % 2 ** limit(n) - half(n), edges("s32"), COUNTS)


@pytest.mark.parametrize("bits", [32, 64])
def test_bit_counts(bits):
    x = edges(f"u{bits}")
    check(f"popc.b{bits}", "u32", int.bit_count, x)
    check(f"clz.b{bits}", "u32", lambda a: bits - a.bit_length(), x)
    check(f"brev.b{bits}", f"u{bits}", lambda a: int(f"{a:0{bits}b}"[::-1], 2), x)
    check(f"bfind.s{bits}", "u32", lambda a: max(a, ~a).bit_length() - 1, edges(f"s{bits}"))
    check(f"bfind.shiftamt.u{bits}", "u32", lambda a: bits - a.bit_length() if a else -1, x)


@pytest.mark.parametrize("name", TYPES[2:])
def test_bit_fields(name):
    top = int(name[1:]) - 1

    def extract(a, start, length):
        start, length = start & 255, length & 255
        sign = a >> min(start + length - 1, top) & 1 if length and name[0] == "s" else 0
        return sum((a >> start + i & 1 if i < length and start + i <= top else sign) << i for i in range(top + 1))

    def insert(field, a, start, length):
        start, length = start & 255, length & 255
        return sum((field >> i - start if start <= i < start + length else a >> i) % 2 << i for i in range(top + 1))

    check(f"bfe.{name}", name, extract, edges(name)[4:], COUNTS, COUNTS)
    check(f"bfi.b{name[1:]}", name, insert, edges(name)[8:], edges(name)[7:9], COUNTS, COUNTS)


def test_prmt():
    def model(a, b, selector):
        source = (b << 32 | a).to_bytes(8, "little")
        picks = [selector >> 4 * i & 15 for i in range(4)]
        return int.from_bytes(bytes(255 * (source[n & 7] >> 7) if n & 8 else source[n] for n in picks), "little")

    x = edges("u32")[6:]
    check("prmt.b32", "u32", model, x, x, np.array([0x3210, 0x5410, 0x7632, 0x8880, 0xFFFFBA9C], np.uint32))


def test_logic():
    x = edges("u32")[4:]
    check("lop3.b32 d, a, b, c, 0xEA", "u32", lambda a, b, c: a & b | c, x, x, x)
    check("lop3.b32 d, a, b, c, 0x1A", "u32", lambda a, b, c: (a & b | c) ^ a, x, x, x)
    check("xor.b32", "u32", lambda a, b: a ^ b, x, x)
    check("not.b32", "u32", lambda a: ~a, x)
    check("cnot.b32", "u32", lambda a: not a, edges("u32"))


def test_mov_packs_the_first_element_lowest():
    x = edges("u64")
    check("mov.b64 {r1, r2}, a; mov.b64 d, {r2, r1}", "u64", lambda a: a << 32 | a >> 32, x)
    check("mov.b64 {h1, _, h2, _}, a; mov.b32 d, {h2, h1}", "u32", lambda a: a << 16 | a >> 32 & 0xFFFF, x)
    check("mov.b32 d, {a, 3}", "u32", lambda a: 3 << 16 | a, edges("u16"))


@pytest.mark.parametrize("source", ["s8", "u8", *TYPES])
def test_integer_conversions(source):
    for to in ["s8", "u8", *TYPES]:
        low, high = np.iinfo(dtype(to)).min, np.iinfo(dtype(to)).max
        check(f"cvt.{to}.{source}", to, lambda a: a, edges(source))
        if not np.can_cast(dtype(source), dtype(to)):
            check(f"cvt.sat.{to}.{source}", to, lambda a, low=low, high=high: max(low, min(a, high)), edges(source))


def test_narrow_types_in_wide_registers():
    check("cvt.s32.s8", "s32", lambda a: (a + 128) % 256 - 128, edges("u32"))
    check("cvt.s8.u32", "s32", lambda a: (a + 128) % 256 - 128, edges("u32"))
    check("cvt.u16.u32", "u32", lambda a: a % 65536, edges("u32"))


@pytest.mark.parametrize(
    ("literal", "value"), [("-5", -5), ("0x1FU", 31), ("017", 15), ("0b101", 5), ("0f3F800000", 0x3F800000)]
)
def test_literals(literal, value):
    check(f"mov.b32 d, {literal}", "s32", lambda a: value, edges("s32")[:1])


@pytest.mark.parametrize("name", ["s32", "u64"])
def test_comparisons(name):
    x = edges(name)
    tests = {"eq": int.__eq__, "ne": int.__ne__, "lt": int.__lt__, "le": int.__le__, "gt": int.__gt__, "ge": int.__ge__}
    if name[0] == "u":
        tests |= {"lo": int.__lt__, "ls": int.__le__, "hi": int.__gt__, "hs": int.__ge__}
    for test, model in tests.items():
        check(f"setp.{test}.{name} p1, a, b; selp.b32 d, 1, 0, p1", "u32", model, x, x)
    check(f"set.lt.u32.{name}", "u32", lambda a, b: -(a < b), x, x)
    check(f"set.lt.f32.{name}", "u32", lambda a, b: 0x3F800000 * (a < b), x, x)


@pytest.mark.parametrize(("operator", "model"), [("and", bool.__and__), ("or", bool.__or__), ("xor", bool.__xor__)])
def test_combining_comparisons(operator, model):
    x, flags = edges("s32")[:3], np.array([False, True])
    both = f"setp.lt.{operator}.s32 p1|p2, a, b, !c; selp.b32 r1, 1, 0, p1; selp.b32 r2, 2, 0, p2; or.b32 d, r1, r2"
    check(both, "u32", lambda a, b, c: model(a < b, not c) + 2 * model(a >= b, not c), x, x, flags)
    check(f"set.lt.{operator}.u32.s32", "u32", lambda a, b, c: -model(a < b, c), x, x, flags)
    check(f"{operator}.pred p1, a, b; not.pred p1, p1; selp.b32 d, 0, 1, p1", "u32", model, flags, flags)


@pytest.mark.parametrize(("a_type", "b_type"), list(itertools.product(["s32", "u32"], repeat=2)))
def test_dot_products(a_type, b_type):
    def parts(word, name, size):
        return np.array([word], np.uint32).view(dtype(f"{name[0]}{size}")).tolist()

    def model(size, first):
        return lambda a, b, c: c + sum(map(int.__mul__, parts(a, a_type, size), parts(b, b_type, 8)[first:]))

    x = edges("u32")
    for opcode, size, first in [("dp4a", 8, 0), ("dp2a.lo", 16, 0), ("dp2a.hi", 16, 2)]:
        check(f"{opcode}.{a_type}.{b_type}", "u32", model(size, first), x, x, x[:5])
