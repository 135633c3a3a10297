"""Each of torch's functions that a `score_mod` may use has torch's value and torch's gradient.

They run in a small kernel, through the hook that `flex_attention` makes of them, since attention is slow to trace.
"""

import math
from typing import Annotated

import numpy as np
import pytest
import torch
from torch.nn import functional

import turnout as tn
from turnout.ops.flex.formulas import Formula
from turnout.ops.flex.function import record_score
from turnout.ops.flex.hooks import FIRST_QUERY, hooks_of
from turnout.ops.flex.spellings import SPELLINGS
from turnout.ops.flex.symbols import Captured, Recording

SHAPE = 32, 32
BYTES, FLAGS, HALVES = torch.arange(224, 256, dtype=torch.uint8), torch.arange(32) % 3 == 0, torch.arange(32).half() / 8
WIDE, ONE = torch.arange(32) << 33, torch.tensor([1.5])

# Each takes the score, the query and the key, and gives several results.
FUNCTIONS = {
    "arithmetic": lambda s, q, k: (
        s + q - 0.5 * k,
        torch.add(2, s, alpha=3) * s.sub(k, alpha=0.5) / (s.abs() + 1),
        -(+s) * np.float32(3) + torch.tensor(2.0) - (1 - s) / 3 + ONE * s,
        s.square() + (s * s + 1).reciprocal() + s.sign() + (q - k).sign() + s.detach() * s.clone(),
    ),
    "divisions": lambda s, q, k: (
        (q - k) // 3 + (q - k) % 5 * 100 + (k + 1) % (q + 1) + 40 // (k + 1),
        torch.div(q - k, -4, rounding_mode="trunc") + torch.fmod(q - k, 7) * 100,
        (q / 7).long() + (21 * k / (q + 1)).floor(),
        s // 0.75 + s % -0.75 + torch.fmod(s, 0.5) + torch.div(s, -0.25, rounding_mode="trunc") + (q * 3.0) // 3,
    ),
    "powers": lambda s, q, k: (
        s**3 + (s * s + 1) ** -2 + (s * s + 1) ** 0.3 + (q + 1.0) ** 0,
        2 ** (-8 * q / 32) + 1.5**s + (2 ** (k % 9)) + (q - k) ** 2,
        torch.pow((q % 5 - 2).float(), (k % 4).float()),
    ),
    "maths": lambda s, q, k: (
        s.exp() + torch.exp2(s) + torch.special.erf(s) + s.sin() * s.cos() + s.tanh() + s.sigmoid(),
        (s * s + 1).log() + (q + 1).log2() + (s * s).log1p() + (k + 1).log10() + q.sqrt() + (s * s + 1).rsqrt(),
        s.floor() + s.ceil() * 10 + s.round() * 100 + s.trunc() * 1000 + q.floor(),
        functional.relu(s) + functional.leaky_relu(s, 0.1) + functional.silu(s) + functional.softplus(s * 9, beta=2),
        functional.gelu(s) + 2 * functional.gelu(s, approximate="tanh"),
    ),
    "logic": lambda s, q, k: (
        (q < k) + 2 * (q <= 9) + 4 * (s > 0) + 8 * (3 >= k) + 16 * (q == k) + 32 * (q != 4) + 64 * torch.ge(q, k),  # noqa: SIM300
        ((q & k) | 64) ^ (~q << 2) + (k >> 1),
        ~(q > k) & (q > 3) | (k == 0) ^ FLAGS[q],
        torch.logical_and(q, k > 5).int() + q.logical_or(k) * 2 + q.logical_xor(k) * 4 + q.logical_not() * 8,
        (s / q).isinf() + (q / q).isnan() * 2 + (s / k).isfinite() * 4,
        (q > 3) + (k > 3) * (q > k),
    ),
    "choices": lambda s, q, k: (
        torch.where(q >= k, s, -math.inf),
        s.where(q > k, 2 * s) + ONE.where(q > 9, s) + torch.where(q > 4, 1, 2.5) + s.masked_fill(q == k, 7),
        torch.maximum(s, -s) + torch.min(s, s * s) + s.max(q / 9) + torch.minimum(q, k) + s.fmin(-s) + s.fmax(s * 2),
        s.clamp(-0.5, 0.5) + s.clamp(min=0) + s.clamp_max(0) + (q - k).clip(-3, 4) + q.clamp_min(2.5),
    ),
    "types": lambda s, q, k: (
        (q / 3).half().float() + (k / 7).bfloat16().to(s.dtype) + (s * 3).int() + q.bool() + q.type_as(s).to(s.device),
        BYTES[q] + 20 + (BYTES[q] - BYTES[k]) // 2,
        ((WIDE[q] + 2**40) >> 33) + HALVES[k - q] + WIDE[3] // 2**33,
        torch.zeros_like(s) + torch.ones_like(q) + torch.full_like(q, 2.7) + q.new_full((), 4, dtype=torch.float32),
        q.new_ones((), dtype=torch.bool) | q.new_zeros((), dtype=torch.bool),
    ),
}


@tn.kernel
def with_slope(
    x: Annotated[tn.In, tn.f32, *SHAPE],
    y: Annotated[tn.Out, tn.f32, *SHAPE],
    slope: Annotated[tn.Out, tn.f32, *SHAPE],
    score: tn.Hook = None,
):
    for _ in tn.tiles(1):
        rows, columns = tn.indices((SHAPE[0], 1))[0], tn.indices((1, SHAPE[1]))[1]
        result, pullback = tn.vjp(lambda x: score(x, 0, 0, rows, columns), tn.load(x))
        tn.store(y, result)
        tn.store(slope, pullback(1.0))


def recorded(function, number):
    captured = Captured(torch.device("cpu"))
    steps = record_score(lambda s, b, h, q, k: function(s, q, k)[number], captured)
    return Formula.from_text(Formula(captured.arguments, steps, []).to_text()), captured.values


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("backend", ["reference", pytest.param("90", marks=pytest.mark.long)], indirect=True)
def test_values_and_gradients(name, backend):
    x = torch.randn(SHAPE, generator=torch.Generator().manual_seed(0))
    x[3, :3] = torch.tensor([0.5, -0.5, 1.5])  # ties, for clamp and round
    leaf = x.clone().requires_grad_()
    for number, wanted in enumerate(FUNCTIONS[name](leaf, *torch.meshgrid(*map(torch.arange, SHAPE), indexing="ij"))):
        formula, values = recorded(FUNCTIONS[name], number)
        y, slope = torch.empty(SHAPE), torch.empty(SHAPE)
        with_slope.bind(**hooks_of(formula))(x, y, slope, **values, **{FIRST_QUERY: 0})
        close = {"rtol": 1e-3, "atol": 5e-3, "msg": lambda text, n=number: f"result {n}: {text}"}
        torch.testing.assert_close(y, wanted.float().expand(SHAPE), **close)
        if not wanted.requires_grad:
            assert not slope.any()
        elif (name, number) != ("divisions", 3):  # Torch has no derivative for `//`.
            torch.testing.assert_close(slope, torch.autograd.grad(wanted.sum(), leaf, retain_graph=True)[0], **close)


def test_the_functions_above_use_every_spelling():
    used = set()

    def noting(spelling):
        return lambda *args, **keywords: used.add(spelling) or spelling(*args, **keywords)

    for function in FUNCTIONS.values():
        spellings = {name: noting(spelling) for name, spelling in SPELLINGS.items()}
        recording = Recording("score_mod", Captured(torch.device("cpu")), spellings)
        function(*(recording.step("input", dtype) for dtype in (torch.float32, torch.int32, torch.int32)))
    assert not [name for name, spelling in SPELLINGS.items() if spelling not in used]
