"""Attention in a step of continuous batching, whose requests lie end to end in one row.

transformers runs a step in one of two ways. If every request decodes one token, it hands over the cache and a page
table, and the kernel appends to the pages and reads them where they lie. In any other step, transformers writes the
cache itself, and gathers each request's keys into a packed tensor.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.generation.continuous_batching import PagedAttentionCache

from turnout.dsl.errors import UnsupportedError
from turnout.ops.attention.functions import flash_attn_varlen_func
from turnout.ops.attention.operators import attend_over_cache
from turnout.ops.attention.options import read_options
from turnout.ops.attention.tensors import Tensors
from turnout.ops.transformers.names import NAME
from turnout.ops.transformers.spans import Options, Results

# The keywords of a step, besides those that any packed row has.
STEP_KEYWORDS = (
    *("block_table", "k_cache", "v_cache", "read_index", "write_index"),
    *("logits_indices", "logits_processor_args"),
)


class Step(NamedTuple):
    """What all layers of one step share. The two tensors are None if transformers gathers the keys."""

    cache: Any
    pages: Tensor | None  # the page table, for `_own_pages`
    filled: Tensor | None  # how many keys each request has in the cache already


def step_of(cache: Any, given: Mapping[str, Any]) -> Step | None:
    """From the arguments of a model's call. None unless the cache is that of continuous batching."""
    if not isinstance(cache, PagedAttentionCache):
        return None
    tables = given.get("block_table")
    if tables is None:
        return Step(cache=cache, pages=None, filled=None)
    # There is a table only if all layers have full attention, and so share it.
    (keys,) = given["cu_seq_lens_k"].values()
    return Step(cache=cache, pages=tables[0] // 2, filled=(keys - given["cu_seq_lens_q"]).diff())


@torch.compiler.disable  # type: ignore[untyped-decorator]  # It cannot write to views of one tensor that overlap.
def attend_in_step(
    step: Step, layer: Any, q: Tensor, k: Tensor, v: Tensor, given: Mapping[str, Any], options: Options
) -> Results:
    """Causal attention within each request. q, k and v are (1, tokens, heads, head size).

    For a CUDA graph, transformers pads the step with tokens that are in no request. They get zeros.
    """
    allocator = step.cache.layer_to_allocator.get(getattr(layer, "layer_idx", None))
    if allocator is None or not isinstance(given.get("cu_seq_lens_k"), Tensor):
        raise UnsupportedError(
            f"{NAME}: {type(layer).__name__} keeps no keys in the cache of continuous batching; use generate instead"
        )
    # Not every layer names its window, and the cache holds no more than that.
    left = getattr(allocator, "sliding_window", 0) - 1
    common: dict[str, Any] = {"softmax_scale": options.scale, "softcap": options.cap, "num_splits": 0}
    common |= {"causal": True, "window_size": (left, -1)}
    cu_q = given["cu_seq_lens_q"]
    if step.pages is None:
        out, lse = flash_attn_varlen_func(
            q[0], k[0], v[0], cu_q, given["cu_seq_lens_k"], None, None, return_attn_probs=True, **common
        )
    else:
        tensors = Tensors(
            q=q[0],
            k=_own_pages(given["k_cache"]),
            v=_own_pages(given["v_cache"]),
            new_k=k[0],
            new_v=v[0],
            cu_seqlens_q=cu_q,
            cu_seqlens_k_new=cu_q,
            seqused_k=step.filled,
            page_table=step.pages,
            is_cache=True,
        )
        out, lse, _, _ = attend_over_cache(
            NAME, tensors, read_options(NAME, **common), interleaved=False, shows_parts=False
        )
    return out[None], lse[None]


def _own_pages(cache: Tensor) -> Tensor:
    """Every second page, so that the keys and the values share no memory, as a kernel that writes both requires.

    In transformers' memory, pages of keys and of values alternate. Its two views each cover nearly all of that memory,
    one page apart, and its table names only even pages.
    """
    return cache[::2]
