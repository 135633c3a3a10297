"""Makes a call of FlashAttention-3's functions on the attention kernel itself, which takes any axis by name."""

import inspect

import torch

from turnout.kernels.attention import attention

# The functions' names for tensors that the kernel takes as they are, and the kernel's.
RENAMED = {
    "cu_seqlens_q": "cu_q",
    "cu_seqlens_k": "cu_k",
    "seqused_q": "used_q",
    "seqused_k": "used_k",
    "cache_seqlens": "used_k",
    "cache_batch_idx": "cache_rows",
    "cache_leftpad": "leftpad",
    "page_table": "pages",
    "cu_seqlens_k_new": "cu_new",
    "rotary_cos": "cos",
    "rotary_sin": "sin",
    "rotary_seqlens": "rotary_at",
    "rotary_interleaved": "interleaved",
    "attention_chunk": "chunk",
    "softcap": "cap",
    **{name: name for name in ("q_descale", "k_descale", "v_descale", "pack_gqa")},
}


def call_by_hand(function, positional, keywords, axes):
    """Returns the output and the log-sum-exp."""
    given = inspect.signature(function).bind(*positional, **keywords).arguments
    q, k, v = map(in_rows, positional[:3])
    options = {RENAMED[name]: value for name, value in given.items() if name in RENAMED and value is not None}
    left, right = given.get("window_size", (-1, -1))
    options |= {"left": left, "right": 0 if given.get("causal") else right}
    if "k_cache" in given and "k" in given:
        options |= {"new_k": in_rows(given["k"]), "new_v": in_rows(given["v"]), "rotated_q": torch.empty_like(q)}
    rows, queries, heads, channels = q.shape
    out = q.new_empty((rows, queries, heads, v.shape[-1]), dtype=torch.bfloat16 if q.itemsize == 1 else q.dtype)
    if "qv" in given:
        options["qv"] = in_rows(given["qv"])
        channels += v.shape[-1]
    if (splits := given["num_splits"]) > 1:
        options["parts"] = q.new_empty((splits, *out.shape), dtype=torch.float32)
        options["part_lse"] = q.new_empty((splits, *q.shape[:-1]), dtype=torch.float32)

    lse = q.new_empty((rows, heads, queries), dtype=torch.float32)
    attention(q, k, v, out, lse, channels**-0.5, **options, **axes)
    return (out, lse) if positional[0].dim() == 4 else (out[0], lse[0])


def in_rows(tensor):
    """Packed sequences are a batch of one row."""
    return tensor if tensor.dim() == 4 else tensor[None]
