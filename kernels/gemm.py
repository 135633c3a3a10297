"""Matrix multiplication, in either order of each operand."""

from typing import Annotated

import turnout as tn

DTYPE = tn.Switch("dtype", tn.f16, tn.bf16)
A_MAJOR = tn.Strides(unit=tn.Switch("a_major", "k", "m"))
B_MAJOR = tn.Strides(unit=tn.Switch("b_major", "k", "n"))


def schedule(arch: tn.Arch) -> tn.Schedule:
    if arch == tn.sm90:
        return tn.Schedule(tile=(128, 256, 64), warps=(8, 1), depth=4, persistent=True, group=16)
    if arch == tn.sm80:
        return tn.Schedule(tile=(128, 256, 64), warps=(2, 4), depth=3, group=16)
    return tn.Schedule(tile=(128, 128, 64), warps=(2, 2), depth=3, group=16)


@tn.kernel(schedule=schedule)
def gemm(
    plan: tn.Schedule,
    a: Annotated[tn.In, DTYPE, "m", "k", A_MAJOR],
    b: Annotated[tn.In, DTYPE, "n", "k", B_MAJOR],
    c: Annotated[tn.Out, DTYPE, "m", "n"],
) -> None:
    """c = a @ b.T, accumulated in f32."""
    bm, bn, bk = plan.tile
    a_tiles, b_tiles, c_tiles = a.tiled(bm, bk), b.tiled(bn, bk), c.tiled(bm, bn)
    for i, j in tn.tiles(*c_tiles.shape):
        acc = tn.var(tn.zeros((bm, bn), tn.f32))
        for step in tn.loop(a_tiles.shape[1]):
            acc += tn.load(a_tiles[i, step]) @ tn.load(b_tiles[j, step]).T
        tn.store(c_tiles[i, j], acc.to(c.dtype))
