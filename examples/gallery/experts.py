"""A layer of a mixture of experts, from the router's logits to the output. The host never learns who went where."""

from typing import Annotated

import turnout as tn

EXPERTS = tn.Switch("experts", 64, 8, 128)
TOP = tn.Switch("top", 8, 2)
FEW = tn.Flag("few", pick=lambda x: x.shape[0] <= 256, fallback={True: False})  # tokens, as in decoding
ROUTED = 16  # tokens that a block routes


def schedule(arch: tn.Arch, few: bool) -> tn.Schedule:
    if few:  # Reading the weights takes all the time, and narrow tiles share that among more multiprocessors.
        return tn.Schedule(tile=(64, 64, 128), depth=3)
    if arch.has("wgmma"):
        return tn.Schedule(tile=(128, 256, 64), warps=(8, 1), depth=4)
    return tn.Schedule(tile=(128, 256, 64 if arch == tn.sm80 else 32), warps=(2, 4), depth=3)


@tn.kernel(schedule=schedule)
def experts(
    plan: tn.Schedule,
    x: Annotated[tn.In, tn.bf16, "tokens", "k"],
    logits: Annotated[tn.In, tn.f32, "tokens", EXPERTS],
    w: Annotated[tn.In, tn.bf16, EXPERTS, "n", "k"],
    y: Annotated[tn.InOut, tn.f32, "tokens", "n"],
    counts: Annotated[tn.InOut, tn.i32, EXPERTS],
    queues: Annotated[tn.InOut, tn.i32, EXPERTS, "tokens", tn.Strides(align=4)],
    gates: Annotated[tn.InOut, tn.f32, EXPERTS, "tokens", tn.Strides(align=4)],
    *,
    top: Annotated[int, TOP],
    few: Annotated[bool, FEW],
) -> None:
    """Adds to y[t] the products x[t] @ w[e].T of the token's `top` experts, weighted by a softmax of their logits.

    The last three tensors are working memory. Expert e is left with counts[e] tokens at the start of queues[e].
    """
    bm, bn, bk = plan.tile
    tokens = x.shape[0]
    for _ in tn.tiles(1, schedule=tn.Schedule()):
        tn.store(counts, 0)

    for (i,) in tn.tiles(tn.cdiv(tokens, ROUTED), schedule=tn.Schedule()):
        best, chosen = tn.topk(tn.load(logits.tiled(ROUTED)[i]), top, axis=1)
        shares = tn.exp(best - best.max(axis=1))
        token = i * ROUTED + tn.indices(chosen.shape)[0]
        chosen = tn.where(token < tokens, chosen, -1)  # past the edge, where nothing is written
        place = tn.atomic_add(counts[chosen], 1)
        tn.store(queues[chosen, place], token)
        tn.store(gates[chosen, place], shares / shares.sum(axis=1))

    # Several work items share a queue, and run side by side, so that its weights are read from memory once. There are
    # enough for an expert that gets a quarter more than the mean. In a longer queue, each takes several tiles.
    sharers = tn.maximum(tn.cdiv(tokens, 4 * bm * w.shape[0] // (5 * top)), 1)
    for sharer, expert, j in tn.tiles(sharers, w.shape[0], tn.cdiv(y.shape[1], bn)):
        queue, ws = queues[expert, : tn.load(counts[expert])].tiled(bm), w[expert].tiled(bn, bk)
        for trip in tn.loop(tn.cdiv(queue.shape[0] - sharer, sharers)):
            i = sharer + trip * sharers
            rows = tn.load(queue[i], fill=-1)
            acc = tn.var(tn.zeros((bm, bn)))
            for step in tn.loop(ws.shape[1]):
                acc += tn.load(x[rows].tiled(bm, bk)[0, step]) @ tn.load(ws[j, step]).T
            tn.store(y[rows].tiled(bm, bn)[0, j], acc * tn.load(gates[expert].tiled(bm)[i])[:, None], add=True)
