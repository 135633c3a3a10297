"""A stream-K GEMM. It takes k in whole steps only, which saves it the masks of its loads.

Its waits end only if all its workers are resident, or start in order.
"""

import triton
import triton.language as tl

from turnout.tools.bench.gallery.triton.operands import operand


@triton.jit
def stream_k_kernel(
    a, b, c, parts, flags, m, n, k, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, TMA: tl.constexpr
):
    worker, down, steps = tl.program_id(0), tl.cdiv(m, BM), k // BK
    total = down * tl.cdiv(n, BN) * steps
    share = tl.cdiv(total, tl.num_programs(0))
    start = worker * share
    stop = tl.minimum(start + share, total)
    parts += tl.arange(0, BM)[:, None] * BN + tl.arange(0, BN)
    for tile in range(tl.cdiv(stop, steps) - 1, start // steps - 1, -1):
        i, j, first = tile % down, tile // down, tile * steps
        rows, columns, depth = i * BM + tl.arange(0, BM), j * BN + tl.arange(0, BN), tl.arange(0, BK)
        if not TMA:
            lefts, rights = a + (rows % m)[:, None] * k + depth, b + (columns % n)[:, None] * k + depth
        acc = tl.zeros((BM, BN), tl.float32)
        for step in range(tl.maximum(start - first, 0), tl.minimum(stop - first, steps)):
            if TMA:
                left, right = a.load([i * BM, step * BK]), b.load([j * BN, step * BK])
            else:
                left, right = tl.load(lefts + step * BK), tl.load(rights + step * BK)
            acc = tl.dot(left, right.T, acc)
        if stop < first + steps:
            tl.store(parts + worker * BM * BN, acc)
            tl.debug_barrier()
            tl.atomic_xchg(flags + worker, 1, sem="release")
        else:
            for earlier in range(first // share, worker):
                while tl.atomic_cas(flags + earlier, 1, 0, sem="acquire") == 0:
                    pass
                acc += tl.load(parts + earlier * BM * BN, cache_modifier=".cg")
            tl.store(c + rows[:, None] * n + columns, acc.to(tl.bfloat16), (rows[:, None] < m) & (columns < n))


def stream_k(launch, a, b, c, parts, flags, bk, tma):
    (m, k), n, (workers, bm, bn) = a.shape, len(b), parts.shape
    a, b = operand(a, bm, bk, tma), operand(b, bn, bk, tma)
    launch(stream_k_kernel, (workers,), a, b, c, parts, flags, m, n, k, bm, bn, bk, tma)
