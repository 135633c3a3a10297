"""`tn.vjp` gives the gradients that torch's autograd gives in float64."""

import math
from typing import Annotated

import numpy as np
import pytest
import torch

import turnout as tn
from turnout.dsl.operations import COMPARISONS, IN_PAIRS, OPERATIONS
from turnout.dsl.tracing.derivatives import DERIVATIVES, WITHOUT_SLOPE

SHAPE = 16, 32
Matrix = Annotated[tn.In, tn.f32, *SHAPE]
Result = Annotated[tn.Out, tn.f32, *SHAPE]


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def expected(function, dy, *inputs):
    leaves = [x.double().requires_grad_() for x in inputs]
    return torch.autograd.grad(function(*leaves), leaves, dy.double())


def assert_close(got, wanted, tolerance=1e-4):
    np.testing.assert_allclose(got.numpy(), wanted.numpy(), rtol=tolerance, atol=tolerance)


# `m` is the module: torch or Turnout.
FUNCTIONS = [
    lambda m, x: -x * x + 3 - (2 - x) * 0.5 + x**3,
    lambda m, x: x / (x * x + 1) + 1 / (abs(x) + 1) + x / 3,
    lambda m, x: m.exp(x) + m.exp2(-x) + m.log(x * x + 1) + m.log2(abs(x) + 0.5) + m.log1p(x * x),
    lambda m, x: m.sqrt(x * x + 1) + m.rsqrt(x * x + 2),
    lambda m, x: m.sin(x * 5) + m.cos(x) * m.sigmoid(x * 3) + m.erf(x),
    lambda m, x: m.tanh(x),
    lambda m, x: m.floor(x) * x + m.ceil(x) + m.round(x * 2),
    lambda m, x: m.where(x > 0, x * x, -x) + m.where(x < 1, 2.0, x),
    lambda m, x: m.minimum(x, x * x) + m.maximum(-x, x * 2) + m.fmin(x, -x) + m.fmax(x * 3, x) + m.maximum(x, x),
    lambda m, x: m.clamp(x, -0.5, 0.7),
    lambda m, x: x,
]


def compiled_in_the_long_run(*branches):
    """Lowering sees only ordinary arithmetic, so most of these need no compiled run."""
    marked = [pytest.param(name, marks=[pytest.mark.long] * (name in branches)) for name in ("reference", "80", "90")]
    return pytest.mark.parametrize("backend", marked, indirect=True)


@compiled_in_the_long_run("80", "90")
def test_each_operation_has_torchs_derivative(backend):
    @tn.kernel
    def slopes(x: Matrix, dy: Matrix, dx: Annotated[tn.Out, tn.f32, "cases", *SHAPE]):
        for _ in tn.tiles(1):
            for n, function in enumerate(FUNCTIONS):
                tn.store(dx[n], tn.vjp(lambda x, f=function: f(tn, x), tn.load(x))[1](tn.load(dy)))

    x, dy, dx = random(*SHAPE), random(*SHAPE, seed=1), torch.empty(len(FUNCTIONS), *SHAPE)
    slopes(x, dy, dx)
    for function, got in zip(FUNCTIONS, dx):
        assert_close(got, *expected(lambda x, f=function: f(torch, x), dy, x), tolerance=3e-3)


def test_no_operation_on_floats_lacks_a_rule():
    on_floats = {name for name, operation in OPERATIONS.items() if "float" in operation.kinds}
    assert on_floats - {*COMPARISONS, *IN_PAIRS} == {*DERIVATIVES, *WITHOUT_SLOPE}


@compiled_in_the_long_run("80")
def test_tensors_that_are_loaded_or_gathered_get_gradients(backend):
    @tn.kernel
    def learn(
        x: Annotated[tn.In, tn.f32, "items", *SHAPE],
        dx: Annotated[tn.Out, tn.f32, "items", *SHAPE],
        gain: Annotated[tn.In, tn.bf16, "columns"],
        table: Annotated[tn.In, tn.f32, "items", "buckets", tn.Strides(unit=None)],
        dgain: Annotated[tn.InOut, tn.f32, "columns"],
        dtable: Annotated[tn.InOut, tn.f32, "items", "buckets", tn.Strides(unit=None)],
    ):
        for (i,) in tn.tiles(x.shape[0]):
            rows, columns = tn.indices((SHAPE[0], 1))[0], tn.indices((1, SHAPE[1]))[1]

            def function(x):
                total = tn.var(x * tn.load(gain.tiled(SHAPE[1])[0]))
                total += tn.load(table[i, abs(rows - columns) // 8])
                total *= tn.exp(tn.load(table[0, 1])) + tn.load(table[i, rows.T % 4]).T
                return total

            y, pullback = tn.vjp(function, tn.load(x[i]), gradients=[(gain, dgain), (table, dtable)])
            tn.store(dx[i], pullback(tn.cos(y * 0 + rows + columns)))

    rows, columns = torch.arange(SHAPE[0])[:, None], torch.arange(SHAPE[1])

    def in_torch(x, gain, table):
        gains = torch.nn.functional.pad(gain, (0, 8))  # The tile hangs over the vector's end.
        return (x * gains + table[:, abs(rows - columns) // 8]) * (table[0, 1].exp() + table[:, rows % 4])

    x, gain, table = random(3, *SHAPE), random(24, seed=1).bfloat16(), random(3, 4, seed=2)
    dx, dgain, dtable = torch.empty_like(x), torch.zeros(24), torch.zeros_like(table)
    learn(x, dx, gain, table, dgain, dtable)
    for got, wanted in zip(
        (dx, dgain, dtable), expected(in_torch, (rows + columns).cos().expand_as(x), x, gain, table)
    ):
        assert_close(got, wanted, tolerance=1e-3)


def run(function, x, dy, monkeypatch):
    """The gradient of `function(x, outer)` in `x`, where `outer` is the same tile, reached by the closure."""
    monkeypatch.setenv("TURNOUT_BACKEND", "reference")

    @tn.kernel
    def slope(x: Matrix, dy: Matrix, dx: Result):
        for _ in tn.tiles(1):
            tile = tn.load(x)
            tn.store(dx, tn.vjp(lambda x: function(x, tile), tile)[1](tn.load(dy)))

    dx = torch.empty(SHAPE)
    slope(x, dy, dx)
    return dx


def test_a_zero_gradient_stays_zero_through_a_slope_that_is_not_finite(monkeypatch):
    x = random(*SHAPE)
    x[0] = 0
    x[1] = math.nan
    dx = run(lambda x, _: tn.where(x > 0, tn.sqrt(x) * tn.log(x), 0.0), x, torch.ones(SHAPE), monkeypatch)
    assert_close(dx, torch.where(x > 0, (x.log() / 2 + 1) / x.sqrt(), 0))


def test_what_the_closure_holds_is_a_constant_and_casts_pass_gradients_on(monkeypatch):
    x, dy = random(*SHAPE), random(*SHAPE, seed=1)
    assert_close(run(lambda x, outer: x.to(tn.f16).to(tn.f32) * outer, x, dy, monkeypatch), x * dy)
    assert not run(lambda x, outer: x.to(tn.i32) + outer, x, dy, monkeypatch).any()


def _in_a_loop(x, _):
    total = tn.var(x)
    for _ in tn.loop(2):
        total *= x
    return total


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, _: x - x.max(axis=1), "cannot differentiate this reduce"),
        (lambda x, _: x[::-1], "cannot differentiate this slice"),
        (_in_a_loop, "cannot differentiate through a tn.loop"),
        (lambda x, _: (x, x), "must return one tile"),
    ],
)
def test_what_has_no_derivative_here_is_refused(function, message, monkeypatch):
    with pytest.raises(tn.KernelError, match=message):
        run(function, random(*SHAPE), random(*SHAPE), monkeypatch)


@pytest.mark.parametrize(
    ("pair", "message"),
    [
        (lambda x, counts, dx: (x, x), "which is declared tn.In"),
        (lambda x, counts, dx: (x[0], dx[0]), "whole tensor arguments"),
        (lambda x, counts, dx: (counts, dx), "only floats have gradients"),
        (lambda x, counts, dx: x, "pairs of a tensor argument and its gradient"),
    ],
)
def test_a_wrong_pair_of_tensors_is_refused(pair, message):
    @tn.kernel
    def wrong(x: Matrix, counts: Annotated[tn.In, tn.i32, *SHAPE], dx: Annotated[tn.InOut, tn.f32, *SHAPE]):
        for _ in tn.tiles(1):
            tn.vjp(tn.exp, tn.load(x), gradients=[pair(x, counts, dx)])

    with pytest.raises(tn.KernelError, match=message):
        wrong(torch.zeros(SHAPE), torch.zeros(SHAPE, dtype=torch.int32), torch.zeros(SHAPE))
