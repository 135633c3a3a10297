"""Floating-point instructions against exact fractions, and at their special values."""

import math
import operator
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from simulator.harness import evaluate

from turnout.sim import Simulator

TYPES = {"f64": np.float64, "f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
MODES = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}
INF, NAN = math.inf, math.nan
TINY = 2.0**-140  # subnormal in f32


def rounded(exact, name, mode="rn"):
    info = ml_dtypes.finfo(TYPES[name])
    exponent = int(info.minexp)
    while abs(exact) >= Fraction(2) ** (exponent + 1):
        exponent += 1
    ulp = Fraction(2) ** (exponent - int(info.nmant))
    result, largest = MODES[mode](exact / ulp) * ulp, float(info.max)
    if abs(result) <= largest:
        return float(result)
    return math.copysign(INF if mode in ("rn", "rp" if exact > 0 else "rm") else largest, exact)


def samples(name, seed):
    """Finite and not zero: half of them any bits at all, and half near 1."""
    generator, dtype = np.random.default_rng(seed), np.dtype(TYPES[name])
    values = np.concatenate(
        [np.frombuffer(generator.bytes(32 * dtype.itemsize), dtype), generator.normal(size=32).astype(dtype)]
    )
    with np.errstate(invalid="ignore"):
        return np.where(np.isfinite(values) & (values != 0), values, dtype.type(1))


def fractions(*columns):
    return [[Fraction(float(x)) for x in row] for row in zip(*columns)]


def apply(opcode, result, source, *columns):
    """The results as text, which tells -0 from 0 and makes NaN equal itself."""
    arrays = [np.array(column, TYPES.get(source, source)) for column in columns]
    got = evaluate(f"{opcode} d, {', '.join('abc'[: len(columns)])}", TYPES.get(result, result), *arrays)
    return text(got.tolist())


def text(values):
    return [repr(float(value)) for value in values]


OPERATIONS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "fma": lambda a, b, c: a * b + c}


@pytest.mark.parametrize(("name", "mode"), [*(("f32", mode) for mode in MODES), ("f16", "rn"), ("bf16", "rn")])
def test_arithmetic_rounds_once(name, mode):
    more = {"div": operator.truediv, "rcp": lambda a: 1 / a} if name == "f32" else {}
    for opcode, model in (OPERATIONS | more).items():
        columns = [samples(name, seed) for seed in range({"fma": 3, "rcp": 1}.get(opcode, 2))]
        got = [float(x) for x in apply(f"{opcode}.{mode}.{name}", name, name, *columns)]
        assert got == [rounded(model(*row), name, mode) for row in fractions(*columns)], opcode


@pytest.mark.parametrize(("name", "tiny"), [("f32", 2.0**-100), ("bf16", 2.0**-100), ("f16", 2.0**-24)])
def test_fma_breaks_a_tie_by_a_term_too_small_for_f64(name, tiny):
    ulp = 2.0 ** -int(ml_dtypes.finfo(TYPES[name]).nmant)
    got = apply(f"fma.rn.{name}", name, name, [1 + ulp] * 3, [1.5] * 3, [-tiny, 0, tiny])
    assert got == text([1.5 + ulp, 1.5 + 2 * ulp, 1.5 + 2 * ulp])


@pytest.mark.parametrize(
    ("opcode", "columns", "want"),
    [
        ("add.rm.f32", [[1, 0], [-1, 0]], [-0.0, 0]),
        ("add.rz.f32", [[INF, 3e38, INF], [1, 3e38, -INF]], [INF, np.finfo("f4").max, NAN]),
        ("add.sat.f32", [[2, -2, NAN, 0.25], [0] * 4], [1, 0, 0, 0.25]),
        ("mul.ftz.f32", [[TINY, -(2.0**-70), 2.0**-126], [2.0**100, 2.0**-70, 1]], [0, -0.0, 2.0**-126]),
        ("mul.f32", [[TINY], [2]], [2 * TINY]),
        ("min.f32", [[NAN, 1, 0.0, -0.0, NAN], [1, NAN, -0.0, 0.0, NAN]], [1, 1, -0.0, -0.0, NAN]),
        ("max.f32", [[NAN, -INF, 0.0, -0.0], [-INF, NAN, -0.0, 0.0]], [-INF, -INF, 0, 0]),
        ("max.NaN.f32", [[NAN, 1, 1], [1, NAN, 2]], [NAN, NAN, 2]),
        ("max.bf16", [[NAN, 1, -0.0], [1, NAN, 0.0]], [1, 1, 0]),
        ("min.NaN.f16", [[NAN, 1], [1, 2]], [NAN, 1]),
        ("neg.f32", [[0, -INF]], [-0.0, INF]),
        ("abs.bf16", [[-0.0, -2]], [0, 2]),
        ("copysign.f32", [[-0.0, 1], [3, -4]], [-3, 4]),
        ("fma.rn.relu.f16", [[1, 1, NAN], [2, 2, 2], [-3, 3, 0]], [0, 5, NAN]),
        ("ex2.approx.ftz.f32", [[-INF, -130, 3, 128, NAN]], [0, 0, 8, INF, NAN]),
        ("ex2.approx.f32", [[-140]], [TINY]),
        ("ex2.approx.ftz.bf16", [[-130, 2]], [0, 4]),
        ("lg2.approx.ftz.f32", [[0, TINY, -1, 8]], [-INF, -INF, NAN, 3]),
        ("rcp.approx.ftz.f32", [[0, -0.0, INF, 4]], [INF, -INF, 0, 0.25]),
        ("div.full.f32", [[1, 0, 3], [0, 0, 4]], [INF, NAN, 0.75]),
        ("sqrt.rn.f32", [[-0.0, -1, 9]], [-0.0, NAN, 3]),
        ("sqrt.rp.f32", [[1 + 2.0**-23]], [1 + 2.0**-23]),
        ("sqrt.rz.f32", [[1 + 2.0**-22]], [1]),
        ("rsqrt.approx.f32", [[0, 4, INF]], [INF, 0.5, 0]),
        ("tanh.approx.f32", [[-INF, -0.0, 0.5]], [-1, -0.0, np.float32(math.tanh(0.5))]),
        ("sin.approx.f32", [[INF, 1]], [NAN, np.float32(math.sin(1))]),
        ("cos.approx.ftz.f32", [[0, 1]], [1, np.float32(math.cos(1))]),
        ("mul.rn.f64", [[0.1], [3]], [0.1 * 3]),
        ("cvt.sat.f32.f32", [[-1, NAN, 0.5, 7]], [0, 0, 0.5, 1]),
        ("cvt.ftz.f32.f32", [[-TINY]], [-0.0]),
        ("cvt.rni.f32.f32", [[0.5, 1.5, -0.5, INF]], [0, 2, -0.0, INF]),
        ("cvt.rmi.f16.f16", [[-0.5, 1.5]], [-1, 1]),
        ("cvt.rpi.ftz.f32.f32", [[TINY, 0.5]], [0, 1]),
        ("cvt.rzi.bf16.bf16", [[-1.5, NAN]], [-1, NAN]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_special_values(opcode, columns, want):
    name = opcode.rpartition(".")[2]
    assert apply(opcode, name, name, *columns) == text(want)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("to", ["f32", "f16", "bf16"])
def test_conversions_to_floats_round_once(to, mode):
    ties = [(1 << 62) + (1 << shift) + extra for shift in (38, 54) for extra in (-1, 0, 1)]
    sources = {
        "f64": np.array([*samples("f32", 0).tolist(), 1 + 2.0**-8 + 2.0**-40, 1 + 2.0**-11 + 2.0**-40, 1e300, -1e-300]),
        "s32": np.array([0, -1, 2049, 2051, 65519, 65520, 2**24 + 2**16 + 1, -(2**31), 2**31 - 1], np.int32),
        "s64": np.array([*ties, *(-n for n in ties), -(2**63)], np.int64),
        "u64": np.array([*ties, 2**64 - 1], np.uint64),
    }
    if to != "f32":
        sources["f32"] = samples("f32", 1)
    for source, values in sources.items():
        got = evaluate(f"cvt.{mode}.{to}.{source} d, a", TYPES[to], values)
        assert got.tolist() == [rounded(Fraction(x), to, mode) for x in values.tolist()], source


def test_conversions_between_floats():
    assert apply("cvt.f32.bf16", "f32", "bf16", [-0.0, INF, 1.5]) == text([-0.0, INF, 1.5])
    assert apply("cvt.f32.f16", "f32", "f16", [2.0**-24, NAN]) == text([2.0**-24, NAN])
    assert apply("cvt.rn.f16.bf16", "f16", "bf16", [1e10, 1.5]) == text([INF, 1.5])
    assert apply("cvt.rn.bf16.f16", "bf16", "f16", [257, 259]) == text([256, 260])
    assert apply("cvt.rn.satfinite.f16.f32", "f16", "f32", [INF, -1e9, NAN]) == text([65504, -65504, NAN])
    assert apply("cvt.rn.relu.bf16.f32", "bf16", "f32", [-1, 2, NAN]) == text([0, 2, NAN])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("to", ["s8", "u16", "s32", "u32", "s64", "u64"])
def test_conversions_to_integers_clamp(to, mode):
    info = np.iinfo(f"{'i' if to[0] == 's' else 'u'}{int(to[1:]) // 8}")
    values = np.array([0.5, 1.5, -0.5, -2.5, 126.75, 2**31, -(2**31), 2**32, 2**63, 2**64, -1e30], np.float32)
    got = evaluate(f"cvt.{mode}i.{to}.f32 d, a", info.dtype, np.append(values, np.float32([INF, -INF, NAN]))).tolist()
    assert got[:-3] == [max(info.min, min(MODES[mode](x), info.max)) for x in values.tolist()]
    assert got[-3:] == [info.max, info.min, {"s64": -(2**63), "u64": 2**63}.get(to, 0)]


@pytest.mark.parametrize("name", ["f16", "bf16"])
def test_packed_pairs(name):
    dtype = TYPES[name]
    high, low = np.float32([1.001, -3]), np.float32([2, 1e-3])
    pairs = evaluate(f"cvt.rn.{name}x2.f32 d, a, b", np.uint32, high, low)
    assert pairs.view(dtype).tolist() == np.array([2, 1.001, 1e-3, -3], dtype).tolist()
    columns = [samples(name, seed) for seed in range(3)]
    for opcode, count in [("add", 2), ("mul", 2), ("fma.rn", 3), ("max", 2), ("neg", 1)]:
        got = apply(f"{opcode}.{name}x2", np.uint32, np.uint32, *(x.view(np.uint32) for x in columns[:count]))
        halves = np.array([float(x) for x in got]).astype(np.uint32).view(dtype)
        assert text(halves.tolist()) == apply(f"{opcode}.{name}", name, name, *columns[:count])
    a, b = (np.array(x, dtype).view(np.uint32) for x in ([1, 5, 5, 1], [2, 2, 2, 2]))
    both = f"setp.lt.{name}x2 p1|p2, a, b; selp.b32 r1, 1, 0, p1; selp.b32 r2, 2, 0, p2; or.b32 d, r1, r2"
    assert evaluate(both, np.uint32, a, b).tolist() == [1, 2]
    assert evaluate(f"set.lt.{name}x2.{name}x2 d, a, b", np.uint32, a, b).view(dtype).tolist() == [1, 0, 0, 1]
    assert evaluate(f"set.lt.u32.{name}x2 d, a, b", np.uint32, a, b).tolist() == [0xFFFF, 0xFFFF0000]


def test_eight_bit_floats():
    pairs = evaluate("cvt.rn.satfinite.e4m3x2.f32 d, a, b", np.uint16, np.float32([1e9, NAN]), np.float32([17, -19]))
    assert text(pairs.view(ml_dtypes.float8_e4m3fn).tolist()) == text([16, 448, -20, NAN])
    wide = evaluate("cvt.rn.f16x2.e4m3x2 d, a", np.uint32, pairs)
    assert text(wide.view(np.float16).tolist()) == text([16, 448, -20, NAN])
    assert evaluate("cvt.rn.satfinite.e4m3x2.f16x2 d, a", np.uint16, wide)[0] == pairs[0]


@pytest.mark.parametrize("name", TYPES)
def test_comparisons_with_nan(name):
    a, b = (np.array(x, TYPES[name]) for x in ([1, 0.0, 3, NAN, 1], [2, -0.0, 2, 1, NAN]))
    ordered = {"eq": "010", "ne": "101", "lt": "100", "le": "110", "gt": "001", "ge": "011"}
    table = {test: bits + "00" for test, bits in ordered.items()} | {
        f"{test}u": bits + "11" for test, bits in ordered.items()
    }
    for test, want in (table | {"num": "11100", "nan": "00011"}).items():
        assert evaluate(f"setp.{test}.{name} d, a, b", bool, a, b).tolist() == [bit == "1" for bit in want], test


def test_classes_and_flushed_comparisons():
    x = np.float32([1, TINY, INF, NAN])
    classes = {"finite": "1100", "infinite": "0010", "number": "1110", "notanumber": "0001", "normal": "1000"}
    for name, want in (classes | {"subnormal": "0100"}).items():
        assert evaluate(f"testp.{name}.f32 d, a", bool, x).tolist() == [bit == "1" for bit in want], name
    assert evaluate("setp.gt.ftz.f32 d, a, 0f00000000", bool, x).tolist() == [True, False, True, False]
    assert evaluate("add.f32 d, a, 0.5", np.float32, x[:1]).tolist() == [1.5]


def test_an_approximate_quotient_by_a_huge_divisor_is_zero():
    a, b = np.float32([2.0**127, np.inf, 3]), np.float32([-(2.0**127), 2.0**127, 2])
    np.testing.assert_equal(evaluate("div.approx.f32 d, a, b", np.float32, a, b), [-0.0, np.nan, 1.5])


def test_an_atomic_add_to_global_memory_flushes_subnormals():
    text = "st.global.b32 [d0], a; red.global.add.f32 [d0], b; ld.global.b32 d, [d0]"
    assert evaluate(text, np.float32, np.float32([1e-40, 1]), np.float32([1e-40, 2])).tolist() == [0, 3]


ON_SM120 = {"target": "sm_120a", "device": Simulator(120)}


@pytest.mark.parametrize("name", ["f16", "bf16"])
def test_mixed_precision_widens_all_but_the_last_input(name):
    """Neither 129 * 129 nor 2^-10 beside 129 fits in 16 bits."""
    narrow, wide = np.array([129], TYPES[name]), np.float32([2.0**-10])
    assert evaluate(f"add.rn.f32.{name} d, a, b", np.float32, narrow, wide, **ON_SM120) == 129 + 2.0**-10
    assert evaluate(f"sub.rn.f32.{name} d, a, b", np.float32, narrow, wide, **ON_SM120) == 129 - 2.0**-10
    assert evaluate(f"fma.rp.f32.{name} d, a, a, b", np.float32, narrow, wide, **ON_SM120) == 129**2 + 2.0**-9


def test_a_pair_of_f32_in_one_register():
    a, b = np.float32([1.5, -2]).view(np.uint64), np.float32([4, 0.25]).view(np.uint64)
    assert evaluate("fma.rn.f32x2 d, a, b, b", np.uint64, a, b, **ON_SM120).view(np.float32).tolist() == [10, -0.25]


def test_a_maximum_of_three():
    columns = np.float32([[3, 1, NAN], [2, 3, 1], [1, 2, 3]])
    assert evaluate("max.f32 d, a, b, c", np.float32, *columns, **ON_SM120).tolist() == [3, 3, 3]
