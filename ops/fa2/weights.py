"""The weights that `return_attn_probs` gives, for tests of dropout.

The kernel never stores its weights. But where the values are the rows of an identity matrix, its output *is* the
weights. So attention runs again on such values, for as many keys at a time as a head has channels. What comes back has
been through the very masks, biases and random numbers of the first call.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from turnout.ops.attention.options import Options
from turnout.ops.attention.tensors import Tensors

Attend = Callable[[Tensors, Options], tuple[Tensor, Tensor]]


@torch.no_grad()
def signed_weights(attend: Attend, tensors: Tensors, options: Options, seq_q: int, seq_k: int) -> Tensor:
    """The softmax, as (batch, heads, seq_q, seq_k), negated where dropout dropped it. A hidden key has zero."""
    if tensors.page_table is not None:
        tensors = _with_pages_apart(tensors, tensors.page_table)
    whole = _weights(attend, tensors, options._replace(dropout_p=0.0), seq_k)
    after_dropout = _weights(attend, tensors, options, seq_k)
    signed = torch.where((after_dropout == 0) & (whole > 0), -whole, whole)
    if tensors.cu_seqlens_q is not None:
        signed = _by_sequence(signed, tensors.cu_seqlens_q, seq_q)
    return signed.transpose(1, 2).contiguous()


def _weights(attend: Attend, tensors: Tensors, options: Options, seq_k: int) -> Tensor:
    """Shaped as the output is, but with a key for each channel."""
    v = tensors.v
    width = v.shape[-1]
    key_numbers = _key_numbers(tensors)[..., None, None]
    pieces = []
    for first in range(0, max(seq_k, 1), width):
        identity = key_numbers == torch.arange(first, first + width, device=v.device)
        out, _ = attend(tensors._replace(v=identity.to(v.dtype).expand(v.shape).contiguous()), options)
        pieces.append(out)
    return torch.cat(pieces, dim=-1)[..., :seq_k]


def _key_numbers(tensors: Tensors) -> Tensor:
    """Each token's number within its sequence. It broadcasts to the dimensions of v that come before the heads."""
    v, starts = tensors.v, tensors.cu_seqlens_k
    tokens = torch.arange(v.shape[-3], device=v.device)
    if tensors.page_table is not None:
        pages = torch.arange(v.shape[0], device=v.device) % tensors.page_table.shape[1]
        return pages[:, None] * v.shape[1] + tokens
    if starts is None:
        return tokens
    sequences = torch.searchsorted(starts.contiguous(), tokens, right=True) - 1
    return tokens - starts[sequences]


def _with_pages_apart(tensors: Tensors, table: Tensor) -> Tensors:
    """A copy in which each sequence has its own pages, in order. A shared page could hold two ranges of keys."""
    pages = table.flatten().clamp(0, tensors.k.shape[0] - 1)  # Past a sequence's end, a table may hold anything.
    in_order = torch.arange(table.numel(), dtype=torch.int32, device=table.device).view(table.shape)
    return tensors._replace(k=tensors.k[pages], v=tensors.v[pages], page_table=in_order)


def _by_sequence(packed: Tensor, starts: Tensor, seq_q: int) -> Tensor:
    """From (total_q, ...) to (batch, seq_q, ...), with zeros past each sequence's end."""
    rows = starts[:-1, None] + torch.arange(seq_q, device=starts.device)
    with_zeros = torch.cat([packed, packed.new_zeros((1, *packed.shape[1:]))])
    return with_zeros[torch.where(rows < starts[1:, None], rows, len(packed))]
