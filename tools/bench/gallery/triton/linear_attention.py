"""Gated linear attention. It takes whole chunks only, which saves it all its masks. TMA makes its loop longer."""

import triton
import triton.language as tl


@triton.jit
def linear_attention_kernel(
    q, k, v, gates, out, length, D: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr, COLUMNS: tl.constexpr
):
    first, tokens = tl.program_id(1) * length, tl.arange(0, CHUNK)
    key_at = tokens[:, None] * D + tl.arange(0, D)
    value_at = tokens[:, None] * WIDTH + tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    state = tl.zeros((COLUMNS, D), tl.float32)
    for at in range(first, first + length, CHUNK):
        queries, keys = tl.load(q + at * D + key_at), tl.load(k + at * D + key_at)
        values = tl.load(v + at * WIDTH + value_at)
        steps = tl.load(gates + at + tokens) * 1.4426950408889634
        decay, whole = tl.cumsum(steps), tl.sum(steps)

        scores = tl.where(tokens[:, None] >= tokens, tl.dot(queries, keys.T) * tl.exp2(decay[:, None] - decay), 0)
        before = tl.dot(queries, state.to(tl.bfloat16).T) * tl.exp2(decay)[:, None]
        tl.store(out + at * WIDTH + value_at, tl.dot(scores.to(tl.bfloat16), values, before).to(tl.bfloat16))

        faded = values.T * tl.exp2(whole - decay)
        state = tl.dot(faded.to(tl.bfloat16), keys, state * tl.exp2(whole))


def linear_attention(launch, q, k, v, gates, out, chunk, columns):
    (batch, heads, length, d), width = q.shape, v.shape[3]
    grid = (width // columns, batch * heads)
    launch(linear_attention_kernel, grid, q, k, v, gates, out, length, d, width, chunk, columns)
