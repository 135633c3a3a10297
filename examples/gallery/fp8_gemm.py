"""An FP8 GEMM with DeepSeek-V3's scales: one for each 1 x 128 of the activations, and each 128 x 128 of the weights."""

from typing import Annotated

import turnout as tn

BLOCK = 128


def schedule(arch: tn.Arch) -> tn.Schedule:
    tn.require(arch.has("fp8"), "this needs a card with FP8")
    if arch.has("wgmma"):
        return tn.Schedule(tile=(128,), warps=(8, 1), depth=5, persistent=True, group=16)
    return tn.Schedule(tile=(128,), warps=(4, 2), depth=2, group=16)


@tn.kernel(schedule=schedule)
def fp8_gemm(
    plan: tn.Schedule,
    x: Annotated[tn.In, tn.e4m3, "m", "k"],
    x_scales: Annotated[tn.In, tn.f32, "k / 128", "m", tn.Strides(align=4)],
    w: Annotated[tn.In, tn.e4m3, "n", "k"],
    w_scales: Annotated[tn.In, tn.f32, "n / 128", "k / 128", tn.Strides(align=4)],
    y: Annotated[tn.Out, tn.bf16, "m", "n"],
) -> None:
    """y = x @ w.T, where each element of x and w is times its block's scale."""
    (bm,) = plan.tile
    xs, ws, ys = x.tiled(bm, BLOCK), w.tiled(BLOCK, BLOCK), y.tiled(bm, BLOCK)
    tn.require((w_scales.shape[0] == ws.shape[0]) & (w_scales.shape[1] == ws.shape[1]), "each block needs one scale")
    for i, j in tn.tiles(*ys.shape):
        acc = tn.var(tn.zeros((bm, BLOCK)))
        for step in tn.loop(xs.shape[1]):
            scales = tn.load(x_scales[step].tiled(bm)[i]) * tn.load(w_scales[j, step])
            acc += tn.load(xs[i, step]) @ tn.load(ws[j, step]).T * scales[:, None]
        tn.store(ys[i, j], acc.to(y.dtype))
