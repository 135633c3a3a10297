"""Two GEMMs with their epilogues fused: a linear layer with a bias and GELU, and the gated pair of a SwiGLU."""

import math
from typing import Annotated

import numpy as np

import turnout as tn

DTYPE = tn.Switch("dtype", tn.f16, tn.bf16)
Tokens = Annotated[tn.In, DTYPE, "m", "k"]
Weights = Annotated[tn.In, DTYPE, "n", "k"]
Result = Annotated[tn.Out, DTYPE, "m", "n"]


def schedule(arch: tn.Arch) -> tn.Schedule:
    if arch.has("wgmma"):
        return tn.Schedule(tile=(128, 128, 64), warps=(8, 1), depth=4, persistent=True, group=16)
    return tn.Schedule(tile=(128, 64, 64), warps=(2, 2), depth=3, group=16)


def gelu(x: tn.Tile) -> tn.Tile:
    return 0.5 * x * (1 + tn.erf(x * 0.5**0.5))


@tn.kernel(schedule=schedule)
def linear_gelu(plan: tn.Schedule, x: Tokens, w: Weights, bias: Annotated[tn.In, DTYPE, "n"], y: Result) -> None:
    """y = gelu(x @ w.T + bias)"""
    bm, bn, bk = plan.tile
    xs, ws, ys = x.tiled(bm, bk), w.tiled(bn, bk), y.tiled(bm, bn)
    for i, j in tn.tiles(*ys.shape):
        acc = tn.var(tn.zeros((bm, bn)))
        for k in tn.loop(xs.shape[1]):
            acc += tn.load(xs[i, k]) @ tn.load(ws[j, k]).T
        tn.store(ys[i, j], gelu(acc + tn.load(bias.tiled(bn)[j])).to(y.dtype))


@tn.kernel(schedule=schedule)
def swiglu(plan: tn.Schedule, x: Tokens, w_gate: Weights, w_up: Weights, y: Result) -> None:
    """y = silu(x @ w_gate.T) * (x @ w_up.T). Each tile of x is loaded once, for both products."""
    bm, bn, bk = plan.tile
    xs, ys = x.tiled(bm, bk), y.tiled(bm, bn)
    for i, j in tn.tiles(*ys.shape):
        gate, up = tn.var(tn.zeros((bm, bn))), tn.var(tn.zeros((bm, bn)))
        for k in tn.loop(xs.shape[1]):
            tokens = tn.load(xs[i, k])
            gate += tokens @ tn.load(w_gate.tiled(bn, bk)[j, k]).T
            up += tokens @ tn.load(w_up.tiled(bn, bk)[j, k]).T
        tn.store(ys[i, j], (gate * tn.sigmoid(gate) * up).to(y.dtype))


def main() -> None:
    rng = np.random.default_rng(0)
    x, w, w_up, bias = (
        (rng.standard_normal(shape) / 3).astype(np.float16) for shape in ((150, 200), (136, 200), (136, 200), 136)
    )
    first, second = (x.astype(float) @ each.T for each in (w, w_up))
    y = np.empty((150, 136), np.float16)

    linear_gelu(x, w, bias, y)
    biased = first + bias
    np.testing.assert_allclose(y, biased / 2 * (1 + np.vectorize(math.erf)(biased / 2**0.5)), rtol=1e-3, atol=1e-4)
    print("linear_gelu matches NumPy")

    swiglu(x, w, w_up, y)
    np.testing.assert_allclose(y, first / (1 + np.exp(-first)) * second, rtol=1e-3, atol=1e-4)
    print("swiglu matches NumPy")


if __name__ == "__main__":
    main()
