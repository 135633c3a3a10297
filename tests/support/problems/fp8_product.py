"""A user's plain FP8 GEMM, with the default period and with none."""

from typing import Annotated

import turnout as tn


def schedule(arch, columns, promoted):
    tn.require(arch.has("fp8"), "FP8 needs sm89, sm90 or sm120")
    period = {} if promoted else {"promote_every": 0}
    if not arch.has("wgmma"):  # These cards have 99 KB of shared memory.
        return tn.Schedule(tile=(64, columns, 64), warps=(2, 4), depth=3, group=16, **period)
    return tn.Schedule(tile=(128, columns, 128), warps=(8, 1), depth=4, persistent=True, group=16, **period)


@tn.kernel(schedule=schedule)
def fp8_product(
    plan: tn.Schedule,
    a: Annotated[tn.In, tn.e4m3, "m", "k"],
    b: Annotated[tn.In, tn.e4m3, "n", "k"],
    c: Annotated[tn.Out, tn.f32, "m", "n"],
    *,
    columns: Annotated[int, tn.Switch("columns", 128, 256)],
    promoted: bool,
):
    bm, bn, bk = plan.tile
    a_tiles, b_tiles, c_tiles = a.tiled(bm, bk), b.tiled(bn, bk), c.tiled(bm, bn)
    for i, j in tn.tiles(*c_tiles.shape):
        acc = tn.var(tn.zeros((bm, bn)))
        for k in tn.loop(a_tiles.shape[1]):
            acc += tn.load(a_tiles[i, k]) @ tn.load(b_tiles[j, k]).T
        tn.store(c_tiles[i, j], acc)
