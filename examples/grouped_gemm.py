"""The GEMM of a mixture of experts: tokens sorted by expert, each run multiplied by its own weights, in one launch."""

from itertools import pairwise
from typing import Annotated

import numpy as np

import turnout as tn

DTYPE = tn.Switch("dtype", tn.f16, tn.bf16)


def schedule(arch: tn.Arch) -> tn.Schedule:
    if arch.has("wgmma"):
        return tn.Schedule(tile=(128, 256, 64), warps=(8, 1), depth=4, persistent=True, group=16)
    return tn.Schedule(tile=(128, 128, 64), warps=(2, 2), depth=3, group=16)


@tn.kernel(schedule=schedule)
def grouped_gemm(
    plan: tn.Schedule,
    x: Annotated[tn.In, DTYPE, "tokens", "k"],
    w: Annotated[tn.In, DTYPE, "experts", "n", "k"],
    starts: Annotated[tn.In, tn.i32, "experts + 1"],
    y: Annotated[tn.Out, DTYPE, "tokens", "n"],
) -> None:
    """Rows starts[e] to starts[e + 1] of y are those of x times w[e].T. The host never reads `starts`."""
    bm, bn, bk = plan.tile
    experts, n, depth = w.shape
    tn.require(starts.shape[0] == experts + 1, "starts needs an entry for each expert, and one for the end")

    def first_slot(expert: tn.Index) -> tn.Tile:
        """Each expert may end in a partial tile, so each gets one slot more than its share."""
        return tn.load(starts[expert]) // bm + expert

    for slot, j in tn.tiles(x.shape[0] // bm + experts, tn.cdiv(n, bn)):
        expert = tn.var(0)
        for later in tn.loop(1, experts):
            expert += first_slot(later) <= slot
        first = tn.maximum(tn.load(starts[expert]), 0)
        end = tn.load(starts[expert + 1])
        i = slot - first_slot(expert)  # which of the expert's tiles this is
        with tn.when(first + i * bm < end):
            xs, ws = x[first:end].tiled(bm, bk), w[expert].tiled(bn, bk)
            acc = tn.var(tn.zeros((bm, bn)))
            for k in tn.loop(tn.cdiv(depth, bk)):
                acc += tn.load(xs[i, k]) @ tn.load(ws[j, k]).T
            tn.store(y[first:end].tiled(bm, bn)[i, j], acc.to(y.dtype))


def main() -> None:
    rng = np.random.default_rng(0)
    starts = np.cumsum([0, 130, 0, 5, 127, 1], dtype=np.int32)
    x, w = (rng.integers(-3, 4, shape).astype(np.float16) for shape in ((starts[-1], 72), (5, 136, 72)))
    y = np.empty((len(x), 136), np.float16)
    grouped_gemm(x, w, starts, y)
    np.testing.assert_array_equal(y, np.vstack([x[a:b] @ own.T for (a, b), own in zip(pairwise(starts), w)]))
    print(f"{len(x)} tokens through {len(w)} experts match NumPy")


if __name__ == "__main__":
    main()
