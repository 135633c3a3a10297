"""Flash attention with no option but a causal mask. On sm90 its main loop is as tight as the shipped kernel's."""

from math import e, inf, log2
from typing import Annotated

import numpy as np

import turnout as tn

DTYPE, HEAD_DIM = tn.Switch("dtype", tn.f16, tn.bf16), tn.Switch("head_dim", 64, 128)
Heads = Annotated[tn.In, DTYPE, "heads", "seq", HEAD_DIM]
Result = Annotated[tn.Out, DTYPE, "heads", "seq", HEAD_DIM]


def attention_schedule(arch: tn.Arch) -> tn.Schedule:
    if not arch.has("wgmma"):
        return tn.Schedule(tile=(128, 64), warps=(4, 1))
    order = ("scores", tn.lag("output"), "softmax", "rescale")  # Each block's output runs under the next softmax.
    return tn.Schedule(tile=(128, 128), warps=(8, 1), depth={"q": 1, ...: 2}, order=order, turns=("scores", "output"))


@tn.kernel(schedule=attention_schedule)
def attention(plan: tn.Schedule, q: Heads, k: Heads, v: Heads, out: Result, *, causal: bool) -> None:
    block_m, block_n = plan.tile
    heads, seq, head_dim = q.shape
    scale = head_dim**-0.5 * log2(e)  # in base 2, since the card's exponential is exp2
    for i, head in tn.tiles(tn.cdiv(seq, block_m), heads):
        query = tn.load(q[head].tiled(block_m)[i])
        row_max = tn.var(tn.full((block_m, 1), -inf))
        row_sum = tn.var(tn.zeros((block_m, 1)))
        acc = tn.var(tn.zeros((block_m, head_dim)))
        seen_by_all, seen_by_any = (i * block_m, tn.minimum(i * block_m + block_m, seq)) if causal else (seq, seq)
        for j in tn.loop(tn.cdiv(seen_by_any, block_n)):
            with tn.stage("scores"):
                scores = tn.var(query @ tn.load(k[head].tiled(block_n)[j]).T)
            with tn.stage("softmax"):
                with tn.when(j >= seen_by_all // block_n, split=True):  # Earlier blocks run in a loop with no mask.
                    row, column = tn.indices(scores.shape)
                    last_key = i * block_m + row if causal else seq - 1
                    scores.set(tn.where(j * block_n + column <= last_key, scores, -inf))
                new_max = tn.maximum(row_max, scores.max(axis=1) * scale)
                correction = tn.exp2(row_max - new_max)
                weights = tn.exp2(scores * scale - new_max)
                row_sum.set(row_sum * correction + weights.partial_sum(axis=1))
                row_max.set(new_max)
            with tn.stage("rescale"):
                narrow_weights = weights.to(v.dtype)
                acc *= correction
            with tn.stage("output"):
                acc += narrow_weights @ tn.load(v[head].tiled(block_n)[j])
        tn.store(out[head].tiled(block_m)[i], (acc / row_sum.total()).to(out.dtype))


if __name__ == "__main__":
    q, k, v, out = np.random.default_rng(0).standard_normal((4, 2, 200, 64)).astype(np.float16)
    attention(q, k, v, out, causal=True)
    weights = np.tril(np.exp(q.astype(float) @ k.transpose(0, 2, 1) / 8))
    np.testing.assert_allclose(out, weights @ v / weights.sum(axis=2, keepdims=True), atol=3e-3)
    print("causal attention matches NumPy")
