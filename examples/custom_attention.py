"""The shipped attention kernel with your own score function and mask: ALiBi, within packed documents."""

from typing import Annotated

import numpy as np

import turnout as tn
from turnout.kernels.attention import attention


def alibi(
    score: tn.Tile,
    batch: tn.Index,
    head: tn.Tile,
    query: tn.Tile,
    key: tn.Tile,
    *,
    slopes: Annotated[tn.In, tn.f32, "heads"],
) -> tn.Tile:
    """Each head forgets at its own rate. `slopes` becomes an argument of the kernel."""
    return score - tn.load(slopes[head]) * (query - key)


def document(
    batch: tn.Index, query: tn.Tile, *, document_start: Annotated[tn.In, tn.i32, "rows", "seq_q", tn.Strides(align=4)]
) -> tuple[tn.Tile, tn.Tile]:
    """A query sees the keys from the start of its document up to itself. Blocks outside that are skipped."""
    return tn.load(document_start[batch, query]), query + 1


alibi_in_documents = attention.bind(score=alibi, span=document)


def main() -> None:
    lengths, heads, d = [150, 3, 147], 2, 64
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, sum(lengths), heads, d)).astype(np.float16)
    slopes, starts = np.float32([0.5, 0.01]), np.repeat(np.cumsum([0, *lengths[:-1]]), lengths).astype(np.int32)
    out, lse = np.empty_like(q), np.empty((1, heads, sum(lengths)), np.float32)
    alibi_in_documents(q, k, v, out, lse, d**-0.5, slopes=slopes, document_start=starts[None])

    query, key = np.indices((sum(lengths),) * 2)
    scores = np.einsum("qhd,khd->hqk", q[0].astype(float), k[0]) * d**-0.5 - slopes[:, None, None] * (query - key)
    weights = np.exp(np.where((key >= starts[:, None]) & (key <= query), scores, -np.inf))
    exact = np.einsum("hqk,khd->qhd", weights / weights.sum(axis=2, keepdims=True), v[0])
    np.testing.assert_allclose(out[0], exact, atol=3e-3)
    print(f"ALiBi in {len(lengths)} documents matches NumPy")


if __name__ == "__main__":
    main()
