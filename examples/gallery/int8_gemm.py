"""A GEMM of 8-bit integers, summed exactly, with a scale for each token and for each output channel."""

from typing import Annotated

import turnout as tn


def schedule(arch: tn.Arch) -> tn.Schedule:
    if arch.has("wgmma"):
        return tn.Schedule(tile=(128, 256, 128), warps=(8, 1), depth=4, persistent=True, group=16)
    return tn.Schedule(tile=(128, 128, 128), warps=(2, 2), depth=3, group=16)


@tn.kernel(schedule=schedule)
def int8_gemm(
    plan: tn.Schedule,
    x: Annotated[tn.In, tn.i8, "m", "k"],
    x_scales: Annotated[tn.In, tn.f32, "m"],
    w: Annotated[tn.In, tn.i8, "n", "k"],
    w_scales: Annotated[tn.In, tn.f32, "n"],
    y: Annotated[tn.Out, tn.bf16, "m", "n"],
) -> None:
    """y = x @ w.T, where each row of x and w is times its scale."""
    bm, bn, bk = plan.tile
    xs, ws, ys = x.tiled(bm, bk), w.tiled(bn, bk), y.tiled(bm, bn)
    for i, j in tn.tiles(*ys.shape):
        acc = tn.var(tn.zeros((bm, bn), tn.i32))
        for step in tn.loop(xs.shape[1]):
            acc += tn.load(xs[i, step]) @ tn.load(ws[j, step]).T
        scaled = acc.to(tn.f32) * tn.load(x_scales.tiled(bm)[i])[:, None] * tn.load(w_scales.tiled(bn)[j])
        tn.store(ys[i, j], scaled.to(y.dtype))
