"""Matrix multiplication, in either order of each operand."""

from typing import Annotated

import turnout as tn
from turnout.kernels.gemm.schedules import DEFAULT_VARIANTS, SIZE, schedule

DTYPE = tn.Switch("dtype", tn.f16, tn.bf16)
A_MAJOR = tn.Strides(unit=tn.Switch("a_major", "k", "m"))
B_MAJOR = tn.Strides(unit=tn.Switch("b_major", "k", "n"))


@tn.kernel(schedule=schedule, default_variants=DEFAULT_VARIANTS)
def gemm(
    plan: tn.Schedule,
    a: Annotated[tn.In, DTYPE, "m", "k", A_MAJOR],
    b: Annotated[tn.In, DTYPE, "n", "k", B_MAJOR],
    c: Annotated[tn.Out, DTYPE, "m", "n"],
    parts: Annotated[tn.InOut, tn.f32, "splits", "m", "n"] = tn.absent,
    *,
    size: Annotated[str, SIZE],
) -> None:
    """c = a @ b.T, accumulated in f32. `parts` is working memory, with which several blocks share each sum."""
    (bm, bn, bk), split = plan.tile, size == "split"
    a_tiles, b_tiles, splits = a.tiled(bm, bk), b.tiled(bn, bk), parts.shape[0] if split else 1
    tn.require(not split or splits > 0, "size=split needs parts")
    steps, share = a_tiles.shape[1], tn.cdiv(a_tiles.shape[1], splits)
    for i, j, *part in tn.tiles(*c.tiled(bm, bn).shape, *[splits] * split):
        acc, first = tn.var(tn.zeros((bm, bn), tn.f32)), part[0] * share if split else 0
        for step in tn.loop(first, tn.minimum(first + share, steps) if split else steps):
            acc += tn.load(a_tiles[i, step]) @ tn.load(b_tiles[j, step]).T
        target = parts[part[0]] if split else c
        tn.store(target.tiled(bm, bn)[i, j], acc.to(target.dtype))
    if split:
        _add_up(parts, c)


def _add_up(parts: tn.View, c: tn.View) -> None:
    """In a fixed order, and with eight parts' loads in flight at once."""
    for j, i in tn.tiles(tn.cdiv(c.shape[1], 512), c.shape[0], schedule=tn.Schedule()):
        total = tn.var(tn.zeros((1, 512)))
        for group in tn.loop(tn.cdiv(parts.shape[0], 8)):
            total += sum(tn.load(parts[group * 8 + n].tiled(1, 512)[i, j]) for n in range(8))
        tn.store(c.tiled(1, 512)[i, j], total.to(c.dtype))
