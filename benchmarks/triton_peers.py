# mypy: ignore-errors
"""GEMM and attention in Triton, for `loops.py` to count. They take whole tiles only, which saves them every mask.

With `TMA` a matrix comes as a descriptor, and otherwise as a pointer to rows of `WIDTH` elements.
"""

import triton
import triton.language as tl


@triton.jit
def _rows(matrix, first, ROWS: tl.constexpr, WIDTH: tl.constexpr, TMA: tl.constexpr):
    if TMA:
        return matrix.load([first, 0])
    else:
        return tl.load(matrix + first * WIDTH + (tl.arange(0, ROWS)[:, None] * WIDTH + tl.arange(0, WIDTH)))


@triton.jit
def _write(matrix, first, tile):
    places = (first + tl.arange(0, tile.shape[0]))[:, None] * tile.shape[1] + tl.arange(0, tile.shape[1])
    tl.store(matrix + places, tile.to(matrix.dtype.element_ty))


@triton.jit
def gemm(a, b, c, k, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, TMA: tl.constexpr):
    rows, columns = tl.program_id(0) * BM, tl.program_id(1) * BN
    if not TMA:
        a += (rows + tl.arange(0, BM))[:, None] * k + tl.arange(0, BK)
        b += (columns + tl.arange(0, BN))[:, None] * k + tl.arange(0, BK)
    acc = tl.zeros((BM, BN), tl.float32)
    for at in range(0, k, BK):
        if TMA:
            left, right = a.load([rows, at]), b.load([columns, at])
        else:
            left, right = tl.load(a + at), tl.load(b + at)
        acc = tl.dot(left, right.T, acc)
    _write(c + columns, rows, acc)


@triton.jit
def forward(q, k, v, out, length, scale, BM: tl.constexpr, BN: tl.constexpr, D: tl.constexpr, TMA: tl.constexpr):
    """`scale` has log2(e) in it."""
    first = tl.program_id(0) * BM
    query = _rows(q, first, BM, D, TMA)
    top, total = tl.full((BM,), -float("inf"), tl.float32), tl.zeros((BM,), tl.float32)
    acc = tl.zeros((BM, D), tl.float32)
    for at in range(0, length, BN):
        scores = tl.dot(query, _rows(k, at, BN, D, TMA).T)
        new_top = tl.maximum(top, tl.max(scores, 1) * scale)
        weights, decay = tl.exp2(scores * scale - new_top[:, None]), tl.exp2(top - new_top)
        total, top = total * decay + tl.sum(weights, 1), new_top
        acc = tl.dot(weights.to(tl.bfloat16), _rows(v, at, BN, D, TMA), acc * decay[:, None])
    _write(out, first, acc / total[:, None])


@triton.jit
def backward(
    q,
    k,
    v,
    dout,
    dq,
    lse,
    delta,
    dk,
    dv,
    length,
    scale,
    BM: tl.constexpr,
    BN: tl.constexpr,
    D: tl.constexpr,
    TMA: tl.constexpr,
):
    """Five products: a block holds its keys, walks the queries, and adds into dq."""
    first = tl.program_id(0) * BN
    key, value = _rows(k, first, BN, D, TMA), _rows(v, first, BN, D, TMA)
    key_sum, value_sum = tl.zeros((BN, D), tl.float32), tl.zeros((BN, D), tl.float32)
    for at in range(0, length, BM):
        query, gradient = _rows(q, at, BM, D, TMA), _rows(dout, at, BM, D, TMA)
        rows = at + tl.arange(0, BM)
        weights = tl.exp2(tl.dot(key, query.T) * scale - tl.load(lse + rows))
        dscores = (weights * (tl.dot(value, gradient.T) - tl.load(delta + rows))).to(tl.bfloat16)
        value_sum = tl.dot(weights.to(tl.bfloat16), gradient, value_sum)
        key_sum = tl.dot(dscores, query, key_sum)
        if TMA:
            dq.atomic_add([at, 0], tl.dot(dscores.T, key))
        else:
            tl.atomic_add(dq + rows[:, None] * D + tl.arange(0, D), tl.dot(dscores.T, key), sem="relaxed")
    _write(dk, first, key_sum)
    _write(dv, first, value_sum)
