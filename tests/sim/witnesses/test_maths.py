"""The e4m3 conversions, and the special functions. These show what each computes, and not a card's last bits."""

import numpy as np
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from witnesses.claims import case, witness
from witnesses.tiles import assert_equal, exact, zeros

LARGEST_E4M3 = 448


def every_e4m3():
    return torch.arange(256).to(torch.uint8).view(torch.float8_e4m3fn)


@triton.jit
def convert(source, target, size: tl.constexpr):
    index = tl.arange(0, size)
    tl.store(target + index, tl.load(source + index).to(target.dtype.element_ty))


@witness(*[case("cvt.rn.f16x2.e4m3x2", capability=capability) for capability in (89, 90, 120)])
def test_from_e4m3(card):
    source, target = every_e4m3(), zeros(256, "f32")
    card.run(convert, source, target, size=256)
    assert_equal(target, exact(source))


@witness(
    case(
        "cvt.rn.satfinite.e4m3x2.f16x2", capability=89, dtype="float16"
    ),  # There Triton takes even an f32 through f16.
    case("cvt.rn.satfinite.e4m3x2.f32", capability=90, dtype="float32"),
    case("cvt.rn.satfinite.e4m3x2.f32", capability=120, dtype="float32"),
)
def test_to_e4m3_rounds_to_even_and_saturates(card, dtype):
    """torch is the judge of rounding, since the simulator's e4m3 comes from ml_dtypes."""
    values = np.sort(every_e4m3().float().numpy().astype(dtype))[:-2]  # Two of them are NaN.
    ties = (values[:-1] + values[1:]) / 2
    near_ties = [np.nextafter(ties, limit, dtype=dtype) for limit in (-np.inf, np.inf)]
    extremes = [465, -6e4, np.inf, -np.inf, np.nan]
    inputs = np.concatenate([values, ties, *near_ties, extremes], dtype=dtype)

    source, target = torch.from_numpy(np.resize(inputs, 1024)), zeros(1024, "e4m3")
    card.run(convert, source, target, size=1024)
    assert_equal(target, exact(source.clamp(-LARGEST_E4M3, LARGEST_E4M3).to(torch.float8_e4m3fn)))


@triton.jit
def apply(source, target, name: tl.constexpr):
    index = tl.arange(0, 256)
    x = tl.load(source + index)
    if name == "exp2":
        y = tl.exp2(x)
    elif name == "log2":
        y = libdevice.fast_log2f(x)
    elif name == "sqrt":
        y = tl.sqrt(x)
    elif name == "rsqrt":
        y = tl.rsqrt(x)
    elif name == "sin":
        y = libdevice.fast_sinf(x)
    elif name == "cos":
        y = libdevice.fast_cosf(x)
    else:
        y = libdevice.tanh(x)
    tl.store(target + index, y)


FUNCTIONS = {
    "exp2": np.exp2,
    "log2": np.log2,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: x**-0.5,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
}


@witness(
    case("ex2.approx.ftz.f32", name="exp2", flushes=True),
    case("lg2.approx.f32", name="log2", flushes=False),
    case("sqrt.approx.f32", name="sqrt", flushes=False),
    case("rsqrt.approx.f32", name="rsqrt", flushes=False),
    case("sin.approx.f32", name="sin", flushes=False),
    case("cos.approx.f32", name="cos", flushes=False),
    case("rcp.approx.ftz.f32", name="tanh", flushes=False),  # NVIDIA's library builds it from `ex2` and `rcp`.
)
def test_special_function(card, name, flushes):
    source, target = torch.logspace(-3, 1, 256), zeros(256, "f32")
    card.run(apply, source, target, name=name, enable_reflect_ftz=flushes)
    np.testing.assert_allclose(exact(target), FUNCTIONS[name](exact(source)), rtol=1e-6)
