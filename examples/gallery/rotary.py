"""Rotary embedding, which pairs a head's two halves as Llama does, or neighbours as GPT-J does."""

from typing import Annotated

import turnout as tn

DTYPE = tn.Switch("dtype", tn.f16, tn.bf16)
HEAD_DIM = tn.Switch("head_dim", 64, 128, 256)


@tn.kernel(schedule=tn.Schedule(tile=(32,)))
def rotary(
    plan: tn.Schedule,
    x: Annotated[tn.In, DTYPE, "tokens", "heads", HEAD_DIM],
    positions: Annotated[tn.In, tn.i64, "tokens"],
    table: Annotated[tn.In, tn.f32, "positions", HEAD_DIM],
    out: Annotated[tn.Out, DTYPE, "tokens", "heads", HEAD_DIM],
    *,
    interleaved: bool,
) -> None:
    """Turns each pair by its angle at the token's position. A row of `table` has the cosines, and then the sines."""
    (heads,), half = plan.tile, x.shape[2] // 2
    for token, j in tn.tiles(x.shape[0], tn.cdiv(x.shape[1], heads)):
        angles = table[tn.load(positions[token])]
        cos, sin = tn.load(angles[:half]), tn.load(angles[half:])
        t = tn.load(x[token].tiled(heads)[j]).to(tn.f32)
        a, b = (t[:, ::2], t[:, 1::2]) if interleaved else (t[:, :half], t[:, half:])
        turned = [a * cos - b * sin, a * sin + b * cos]
        joined = tn.stack(turned, axis=2 if interleaved else 1).reshape(heads, 2 * half)
        tn.store(out[token].tiled(heads)[j], joined.to(out.dtype))
