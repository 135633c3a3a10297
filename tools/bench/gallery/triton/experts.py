"""A mixture of experts. It takes k in whole steps only, which saves it the masks of its loads."""

import triton
import triton.language as tl

from turnout.tools.bench.gallery.triton.operands import operand


@triton.jit
def route_kernel(logits, counts, queues, gates, tokens, EXPERTS: tl.constexpr, TOP: tl.constexpr, ROWS: tl.constexpr):
    token, expert = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, EXPERTS)
    scores = tl.load(logits + token * EXPERTS + expert, token < tokens)
    # `tl.topk` gives no indices, so each expert's number rides below the bits of its score, which are made to sort.
    bits = scores.to(tl.int32, bitcast=True)
    keys = tl.topk((bits ^ (bits >> 31 & 0x7FFFFFFF)).to(tl.int64) << 32 | EXPERTS - 1 - expert, TOP)
    chosen = EXPERTS - 1 - keys.to(tl.int32)
    best = tl.gather(scores, chosen, 1)
    shares = tl.exp(best - tl.max(best, 1, keep_dims=True))
    at = chosen * tokens + tl.atomic_add(counts + chosen, 1, token < tokens, sem="relaxed")
    tl.store(queues + at, token, token < tokens)
    tl.store(gates + at, shares / tl.sum(shares, 1, keep_dims=True), token < tokens)


@triton.jit
def experts_kernel(
    x, w, y, counts, queues, gates, m, n, k, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, TMA: tl.constexpr
):
    sharer, expert, j = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    columns, depth, count = j * BN + tl.arange(0, BN), tl.arange(0, BK), tl.load(counts + expert)
    if not TMA:
        w += (expert * n + columns % n).to(tl.int64)[:, None] * k + depth
    for first in range(sharer * BM, count, tl.num_programs(0) * BM):
        places = first + tl.arange(0, BM)[:, None]
        rows = tl.load(queues + expert * m + places, places < count, 0)
        acc = tl.zeros((BM, BN), tl.float32)
        for at in range(0, k, BK):
            right = w.load([expert * n + j * BN, at]) if TMA else tl.load(w + at)
            acc = tl.dot(tl.load(x + rows * k + depth + at), right.T, acc)
        acc *= tl.load(gates + expert * m + places, places < count)
        tl.atomic_add(y + rows * n + columns, acc, (places < count) & (columns < n), sem="relaxed")


def experts(launch, x, logits, w, y, counts, queues, gates, top, routed, bm, bn, bk, tma):
    m, (number, n, k) = len(x), w.shape
    launch(route_kernel, (triton.cdiv(m, routed),), logits, counts.zero_(), queues, gates, m, number, top, routed)
    w = operand(w.view(-1, k), bn, bk, tma)
    grid = (triton.cdiv(m, 4 * bm * number // (5 * top)), number, triton.cdiv(n, bn))
    launch(experts_kernel, grid, x, w, y, counts, queues, gates, m, n, k, bm, bn, bk, tma)
