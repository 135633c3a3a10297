"""Transposes a matrix and quantises it to FP8, with a scale for each block, as FP8 training does to its weights."""

from typing import Annotated

import turnout as tn

DTYPE = tn.Switch("dtype", tn.f16, tn.bf16)
BLOCK = 128
LARGEST = 448.0  # of e4m3
TINY = 1e-12  # A block of zeros must not divide by zero.

# A thread holds 16 rows of 8 columns, so it reads and writes 16 bytes at a time, and no element changes threads.
PATCHES = tn.Layout(((4, 8, 4), (16, 8)), ((8 * BLOCK, 16, 32 * BLOCK), (1, BLOCK)))


def schedule(arch: tn.Arch) -> tn.Schedule:
    tn.require(arch.has("fp8"), "this needs a card with FP8")
    return tn.Schedule(register_layouts={"block": PATCHES})


@tn.kernel(schedule=schedule)
def transpose_fp8(
    x: Annotated[tn.In, DTYPE, "m", "n"],
    out: Annotated[tn.Out, tn.e4m3, "n", "m"],
    scales: Annotated[tn.Out, tn.f32, "n / 128", "m / 128", tn.Strides(align=4)],
) -> None:
    """Block (j, i) of `out`, times scales[j, i], is about that block of x.T."""
    xs, outs = x.tiled(BLOCK, BLOCK), out.tiled(BLOCK, BLOCK)
    tn.require((scales.shape[0] == outs.shape[0]) & (scales.shape[1] == outs.shape[1]), "each block needs one scale")
    for i, j in tn.tiles(*xs.shape):
        block = tn.load(xs[i, j]).to(tn.f32)
        peak = tn.maximum(abs(block).max(), TINY)
        tn.store(scales[j, i], peak / LARGEST)
        tn.store(outs[j, i], (block.T * (LARGEST / peak)).to(tn.e4m3))
