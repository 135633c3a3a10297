"""Runs the reference kernels, and measures how far each is from float64.

data/reference_ptx.tar.xz holds their PTX: bf16 GEMM and attention kernels written directly in CuTe DSL and compiled
by its release 4.9.0. All but the sm80 GEMMs have been checked on an H100.
"""

import functools
import math
import re
import tarfile
from pathlib import Path

import numpy as np
from simulator.harness import Boxes, aligned, launch, nans, normal

from turnout.sim import Simulator

TOLERANCE = 5e-3  # of the relative error; rounding the result to bf16 alone gives about 2e-3


@functools.cache
def _archive():
    with tarfile.open(Path(__file__).parent / "data" / "reference_ptx.tar.xz") as archive:
        return {member.name.removesuffix(".ptx"): archive.extractfile(member).read().decode() for member in archive}


def ptx(name):
    return _archive()[name]


def error(got, want):
    """Infinite if anything is NaN."""
    return np.nan_to_num(
        np.linalg.norm(got.astype(np.float64) - want) / np.linalg.norm(want), nan=np.inf, posinf=np.inf
    )


def _boxes(x, rows):
    return Boxes(x, (64, rows, *[1] * (x.ndim - 2)), 128)


def _numbers(name):
    return [int(n) for n in re.findall(r"\d+", name.removeprefix("sm80"))]


def gemm(name, m, n, k, text=None, device=None):
    a, b, c = normal(1, m, k), normal(2, n, k), nans(m, n)
    text = text or ptx(name)
    if name.startswith("sm80"):
        rows, columns, warps = _numbers(name)
        grid, shared = (math.ceil(m / rows) * math.ceil(n / columns), 1, 1), 384 * (rows + columns)
        launch(text, [a, b, c, m, n, k], grid=grid, threads=32 * warps, shared=shared, device=device or Simulator(80))
    else:
        (cluster,) = _numbers(name)
        args = [_boxes(a, 128), _boxes(b, 256 // cluster), _boxes(c, 64), m, n, k]
        launch(text, args, grid=(2, 1, 1), threads=384, shared=229440, cluster=cluster, device=device)
    return error(c, a.astype(np.float64) @ b.astype(np.float64).T)


def _heads_first(x):
    return x.transpose(0, 2, 1, 3)


def _problem(batch, heads, queries, keys, d):
    """q, k and v, as (batch, head, position, feature) views."""
    return [_heads_first(normal(seed, batch, n, heads, d)) for seed, n in enumerate((queries, keys, keys))]


def _exact(q, k, causal):
    """The weights and the log-sum-exp. A row that sees no key has no weight."""
    scores = q.astype(np.float64) @ k.astype(np.float64).mT / math.sqrt(q.shape[-1])
    queries, keys = scores.shape[-2:]
    weights = np.exp(scores) * np.tri(queries, keys, keys - queries if causal else keys)
    total = weights.sum(-1, keepdims=True)
    with np.errstate(divide="ignore"):
        return weights / np.where(total, total, 1), np.log(total[..., 0])


def attention(name, batch, heads, queries, keys, text=None):
    d, rows, columns, *warps = _numbers(name)
    q, k, v = _problem(batch, heads, queries, keys, d)
    k[:, :, ::37] *= k.dtype.type(5)  # so that the running maximum jumps, and the output is rescaled
    out, lse = _heads_first(nans(batch, queries, heads, d)), nans(batch, heads, queries, dtype=np.float32)
    text, scale, counter = text or ptx(name), math.log2(math.e) / math.sqrt(d), aligned([0], np.int32)
    if warps:
        args, grid = [q, k, v, out, lse, queries, keys, scale], (math.ceil(queries / rows), heads, batch)
        launch(text, args, grid=grid, threads=32 * warps[0], shared=2 * (rows + 2 * columns) * d, device=Simulator(80))
    else:
        maps = [_boxes(q, rows), _boxes(k, columns), _boxes(v, columns), _boxes(out, 64)]
        args = [*maps, lse, counter, batch, heads, queries, keys, batch * heads, scale]
        shared = 2 * (rows + 4 * columns) * d + rows * 128 * (1 if d == 64 else 2) + 128
        blocks = min(2, math.ceil(queries / rows) * heads * batch)
        launch(text, args, grid=(blocks, 1, 1), threads=2 * rows + 128, shared=shared)
    weights, want_lse = _exact(q, k, "causal" in name)
    if counter[0] or not np.allclose(lse, want_lse, atol=1e-3):
        return math.inf
    return error(out, weights @ v.astype(np.float64))


def backward(name, batch, heads, queries, keys, text=None):
    """All three launches; the worst error of dq, dk and dv."""
    d, blocks = 128, math.ceil(queries / 64)
    q, k, v = _problem(batch, heads, queries, keys, d)
    do, out, dq = (
        _heads_first(x) for x in (normal(3, batch, queries, heads, d), *[nans(batch, queries, heads, d) for _ in "oq"])
    )
    dk, dv = (_heads_first(nans(batch, keys, heads, d)) for _ in "kv")
    weights, lse = _exact(q, k, "causal" in name)
    q64, k64, v64, do64 = (x.astype(np.float64) for x in (q, k, v, do))
    out[...] = weights @ v64
    stats, dq_sum = (nans(batch, heads, blocks, n, dtype=np.float32) for n in (128, 64 * d))
    grid, scale = (blocks, heads, batch), 1 / math.sqrt(d)

    launch(ptx("backward_prepare"), [out, do, aligned(lse, np.float32), stats, dq_sum, queries], grid=grid, threads=256)
    maps = [_boxes(x, rows) for x, rows in [(q, 64), (k, 128), (v, 128), (do, 64), (dk, 64), (dv, 64)]]
    args = [*maps, stats, dq_sum, queries, keys, scale]
    launch(text or ptx(name), args, grid=(math.ceil(keys / 128), heads, batch), threads=384, shared=197760)
    launch(ptx("backward_finish"), [_boxes(dq, 64), dq_sum, scale], grid=grid, threads=128, shared=16384)

    dp = do64 @ v64.mT
    ds = weights * (dp - (weights * dp).sum(-1, keepdims=True)) * scale
    return max(error(dq, ds @ k64), error(dk, ds.mT @ q64), error(dv, weights.mT @ do64))
