"""Dropout that stores no mask: the same seed makes the same choices again, for the gradient."""

from typing import Annotated

import turnout as tn

DTYPE = tn.Switch("dtype", tn.f16, tn.bf16, tn.f32)


@tn.kernel(schedule=tn.Schedule(tile=(4096,)), check_inputs=lambda: {"p": 0.25})
def dropout(
    plan: tn.Schedule,
    x: Annotated[tn.In, DTYPE, "n"],
    out: Annotated[tn.Out, DTYPE, "n"],
    p: tn.f32,
    seed: tn.i64,
) -> None:
    """Each choice takes one random byte, so `p` is rounded to 256ths. What is kept is scaled to keep the mean."""
    (size,) = plan.tile
    tn.require((p >= 0) & (p <= 1), "p must be from 0 to 1")
    threshold = tn.round(256 * p).to(tn.i32)
    scale = 256 / tn.maximum(256 - threshold, 1)
    for (i,) in tn.tiles(tn.cdiv(x.shape[0], size)):
        values = tn.load(x.tiled(size)[i])  # The random numbers are worked out while it arrives.
        (offsets,) = tn.indices((size,))
        drawn = tn.random_bits(seed, i * size + offsets, tn.u8)
        # A thread draws 16 bytes at once. They serve two runs of 8 elements, so that a warp's accesses have no gaps.
        is_kept = drawn.reshape(size // 512, 32, 2, 8).permute(0, 2, 1, 3).reshape(size) >= threshold
        tn.store(out.tiled(size)[i], (values * tn.where(is_kept, scale, 0.0)).to(out.dtype))
