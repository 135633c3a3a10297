"""A GEMM of f16 activations and 4-bit weights, which are unpacked in registers on their way to the tensor cores."""

from typing import Annotated

import turnout as tn

GROUP = 128  # weights along k that share a scale
PER_WORD = 8


def schedule(arch: tn.Arch) -> tn.Schedule:
    # Where two blocks fit, one unpacks while the other multiplies.
    return tn.Schedule(tile=(64, 128), warps=(8, 1), depth=3, resident=1 if arch == tn.sm86 else 2)


@tn.kernel(schedule=schedule)
def int4_gemm(
    plan: tn.Schedule,
    x: Annotated[tn.In, tn.f16, "m", "k"],
    w: Annotated[tn.In, tn.i32, "n", "k / 8"],
    scales: Annotated[tn.In, tn.f16, "k / 128", "n"],
    y: Annotated[tn.Out, tn.f16, "m", "n"],
) -> None:
    """y = x @ w.T. A word of w holds eight weights from -8 to 7, lowest bits first, each times its group's scale."""
    bm, bn = plan.tile
    xs, ws, ys = x.tiled(bm, GROUP), w.tiled(bn, GROUP // PER_WORD), y.tiled(bm, bn)
    tn.require(w.shape[1] == tn.cdiv(x.shape[1], PER_WORD), "w needs one word for each 8 columns of x")
    tn.require(scales.shape[0] == xs.shape[1], "scales needs one row for each 128 columns of x")
    for i, j in tn.tiles(*ys.shape):
        acc = tn.var(tn.zeros((bn, bm)))  # transposed, since `wgmma` takes only its left operand from registers
        for step in tn.loop(xs.shape[1]):
            weights = tn.unpack4(tn.load(ws[j, step]), tn.f16, signed=True)
            acc += (weights * tn.load(scales[step].tiled(bn)[j])[:, None]) @ tn.load(xs[i, step]).T
        tn.store(ys[i, j], acc.T.to(y.dtype))
