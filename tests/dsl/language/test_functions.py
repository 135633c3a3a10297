"""The math functions that are built from others, `tn.print`, and hooks."""

import copy
import math
from typing import Annotated

import numpy as np
import pytest

import turnout as tn

Vector = Annotated[tn.In, tn.f32, "n"]
Result = Annotated[tn.Out, tn.f32, "n"]
EXACT = {
    tn.ceil: (np.ceil, 0, 0),
    tn.log1p: (np.log1p, 2e-6, 0),
    tn.sin: (np.sin, 0, 2e-6),
    tn.cos: (np.cos, 0, 2e-6),
    tn.sigmoid: (lambda x: 1 / (1 + np.exp(-x)), 1e-5, 1e-37),
    tn.erf: (np.vectorize(math.erf), 2e-6, 0),
}


def test_math_functions_over_their_range(backend):
    @tn.kernel
    def table(x: Vector, y: Annotated[tn.Out, tn.f32, len(EXACT), "n"]):
        for (i,) in tn.tiles(tn.cdiv(x.shape[0], 128)):
            for row, function in enumerate(EXACT):
                tn.store(y[row].tiled(128)[i], function(tn.load(x.tiled(128)[i])))

    sizes = np.geomspace(1e-20, 1000, 400)
    x = np.float32([*sizes, *-sizes, *np.linspace(-5, 5, 404), 0, np.inf, -np.inf, np.nan])
    y = np.empty((len(EXACT), len(x)), np.float32)
    table(x, y)
    for got, (exact, rtol, atol) in zip(y, EXACT.values()):
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(got, exact(x.astype(float)), rtol, atol, err_msg=str(exact))


def test_print_gives_each_line_once_and_its_text_stays_text(backend, capsys):
    text = "100% {0} %s \"é\\'"

    @tn.kernel
    def talk(x: Annotated[tn.In, tn.f16, 2, 8]):
        for (i,) in tn.tiles(2):
            tn.print(text)
            tn.print("item", i, i > 0, tn.load(x[i, 1]))
            with tn.when(i == 1):
                tn.print("is", tn.load(x))

    talk(np.arange(16, dtype=np.float16).reshape(2, 8) / 2)
    elements = [f"[{n // 8}, {n % 8}] is {n / 2:g}" for n in range(16)]
    assert sorted(capsys.readouterr().out.splitlines()) == sorted(
        [text, text, "item 0 0 0.5", "item 1 1 4.5", *elements]
    )


@tn.kernel
def each(x: Vector, y: Result, *, function: tn.Hook = abs):
    for (i,) in tn.tiles(tn.cdiv(x.shape[0], 128)):
        tn.store(y.tiled(128)[i], function(tn.load(x.tiled(128)[i])))


def affine(x, *, gain: tn.f32, table: Annotated[tn.In, tn.f32, "entries"], negate: bool = False):
    return (x * gain + tn.load(table[1])) * (-1 if negate else 1)


def test_a_hook_brings_its_own_arguments_and_axes(backend):
    x, y, bound = np.float32([-1, 2, -3]), np.empty(3, np.float32), each.bind(function=affine)
    bound(x, y, gain=2, table=np.float32([0, 10]), negate=True)
    assert (bound.__name__, y.tolist()) == ("each_affine", [-8, -14, -4])
    copy.copy(bound)(x, y, gain=1, table=x)
    assert y.tolist() == [1, 4, -1]
    each(x, y)
    assert y.tolist() == [1, 2, 3]


def test_two_lambdas_never_share_code(backend):
    x, y = np.float32([1]), np.empty(1, np.float32)
    for step in (1, 2):
        each.bind(function=lambda tile, step=step: tile + step)(x, y)
        assert y[0] == 1 + step


def clashing(tile, *, x: tn.f32):
    return tile


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ({"fun": abs}, "no hook 'fun' to bind; its hooks are: function"),
        ({"function": 3}, "must be a function, not 3"),
        ({"function": clashing}, "declares x, which is taken"),
    ],
)
def test_bad_hooks(hooks, message):
    with pytest.raises(tn.Error, match=message):
        each.bind(**hooks)
