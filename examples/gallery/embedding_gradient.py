"""The gradient of an embedding table: each token's row is added to the row of its id."""

from typing import Annotated

import turnout as tn

DTYPE = tn.Switch("dtype", tn.f16, tn.bf16, tn.f32)


@tn.kernel(schedule=tn.Schedule(tile=(16, 256)))
def embedding_gradient(
    plan: tn.Schedule,
    dy: Annotated[tn.In, DTYPE, "tokens", "width"],
    ids: Annotated[tn.In, tn.i64, "tokens"],
    gradient: Annotated[tn.InOut, tn.f32, "vocabulary", "width"],
    padding_idx: tn.i64 = -1,
) -> None:
    """Adds to `gradient`, in no fixed order. Padding adds nothing, and nor does an id out of range."""
    bm, bn = plan.tile
    dys = dy.tiled(bm, bn)
    for i, j in tn.tiles(*dys.shape):
        rows = tn.load(ids.tiled(bm)[i], fill=-1)
        rows = tn.where(rows == padding_idx, -1, rows)  # A store past the edge is dropped.
        tn.store(gradient[rows, j * bn : j * bn + bn], tn.load(dys[i, j]).to(tn.f32), add=True)
