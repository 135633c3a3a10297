"""Stream-K: every block takes an equal share of a GEMM's steps, so that none idles when the tiles do not divide evenly.

    tiles    |  0  |  1  |  2  |  3  |
    workers  |   0   |   1   |   2   |

The worker that has a tile's last step adds what earlier workers left of it. They leave it before they do anything
else, so the wait is short. The order of the sum is fixed, and the result is the same on every run.

It shows flags between blocks. `tn.StreamK` does without them, and keeps large operands in L2 better.
"""

from typing import Annotated

import turnout as tn

BM, BN = 128, 256


def schedule(arch: tn.Arch) -> tn.Schedule:
    if arch.has("wgmma"):
        return tn.Schedule(tile=(64,), warps=(8, 1), depth=4)
    warps = (4, 2) if arch.has("tma") else (2, 4)
    return tn.Schedule(tile=(64 if arch == tn.sm80 else 32,), warps=warps, depth=3)


@tn.kernel(schedule=schedule, check_inputs=lambda workers: {"flags": [0] * workers})
def stream_k(
    plan: tn.Schedule,
    a: Annotated[tn.In, tn.bf16, "m", "k"],
    b: Annotated[tn.In, tn.bf16, "n", "k"],
    c: Annotated[tn.Out, tn.bf16, "m", "n"],
    parts: Annotated[tn.InOut, tn.f32, "workers", BM, BN],
    flags: Annotated[tn.InOut, tn.i32, "workers"],
) -> None:
    """c = a @ b.T. Give a worker to each multiprocessor. `flags` must be zeros, and is left so for the next call."""
    (bk,) = plan.tile
    a_tiles, b_tiles, c_tiles = a.tiled(BM, bk), b.tiled(BN, bk), c.tiled(BM, BN)
    (down, across), workers = c_tiles.shape, flags.shape[0]
    tn.require(workers > 0, "there must be a worker")
    steps = tn.maximum(a_tiles.shape[1], 1)  # Even an empty sum has a result to store.
    total = down * across * steps
    share = tn.cdiv(total, workers)
    for (worker,) in tn.tiles(workers):
        start = worker * share
        stop = tn.minimum(start + share, total)
        for tile in tn.loop(start // steps, tn.cdiv(stop, steps), reverse=True):
            i, j, first = tile % down, tile // down, tile * steps
            acc = tn.var(tn.zeros((BM, BN)))
            for step in tn.loop(tn.maximum(start - first, 0), tn.minimum(stop - first, steps)):
                acc += tn.load(a_tiles[i, step]) @ tn.load(b_tiles[j, step]).T
            is_unfinished = stop < first + steps
            with tn.when(is_unfinished):
                tn.store(parts[worker], acc)
                tn.signal(flags[worker])
            tn.continue_if(is_unfinished)
            # The maximum shows the compiler that these loads need no masks, which would cost registers.
            for earlier in tn.loop(tn.maximum(first // share, 0), worker):
                tn.wait(flags[earlier])
                acc += tn.load(parts[earlier])
                tn.store(flags[earlier], 0)
            tn.store(c_tiles[i, j], acc.to(c.dtype))
