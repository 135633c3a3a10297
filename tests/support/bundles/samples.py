"""Kernels that compile in a moment. Some tests copy this file and edit it."""

from typing import Annotated

import turnout as tn

DTYPE = tn.Switch("dtype", tn.f32, tn.f16)
DEPTH = tn.Switch("depth", 32, 64, pick=lambda a: a.shape[1])
OFFSET = 1.0


@tn.kernel
def affine(
    x: Annotated[tn.In, DTYPE, "m", "n"],
    y: Annotated[tn.Out, DTYPE, "m", "n"],
    scale: tn.f32 = 2.0,
    *,
    negate: bool = False,
):
    """y = scale * x + OFFSET"""
    xs, ys = x.tiled(4, 32), y.tiled(4, 32)
    for i, j in tn.tiles(*xs.shape):
        tn.store(ys[i, j], (tn.load(xs[i, j]) * (-scale if negate else scale) + OFFSET).to(y.dtype))


def drawing(arch, depth):
    """On sm90 the variant has tensor maps, and a counter in its workspace."""
    tn.require(depth == 32 or arch == tn.sm90, "a depth of 64 needs sm90")
    return tn.Schedule(persistent=arch == tn.sm90, balance=arch == tn.sm90)


@tn.kernel(schedule=drawing)
def product(
    a: Annotated[tn.In, tn.f16, "m", "k"],
    b: Annotated[tn.In, tn.f16, "n", "k"],
    c: Annotated[tn.Out, tn.f16, "m", "width"],
    scale: tn.f32 = 1.0,
    *,
    depth: Annotated[int, DEPTH],
):
    """c = max(scale, 0.25) * a @ b.T, for at most 32 columns."""
    tn.require(c.shape[1] <= 32, "c must have at most 32 columns")
    rate = tn.maximum(scale, 0.25)
    for (i,) in tn.tiles(tn.cdiv(a.shape[0], 64)):
        result = tn.load(a.tiled(64, depth)[i, 0]) @ tn.load(b.tiled(32, depth)[0, 0]).T
        tn.store(c.tiled(64, 32)[i, 0], (result * rate).to(tn.f16))
