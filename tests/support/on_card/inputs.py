"""Which card and branches the GPU tests run on, and random tensors there."""

import os

import torch

from turnout.dsl.arch import Branch

REHEARSED = int(os.environ.get("TURNOUT_TEST_REHEARSAL") or 0)  # the capability of the card that is stood in for
DEVICE = "cpu" if REHEARSED else "cuda:0"
# A card kit names the branches that it has, which spares its workers the search for the others' cases.
BRANCHES = os.environ.get("TURNOUT_TEST_BRANCHES", ",".join(map(str, Branch))).split(",")


def randn(*shape, dtype=torch.bfloat16, device=DEVICE):
    return torch.randn(shape, dtype=dtype, device=device)


def ints(values):
    return torch.tensor(list(values), dtype=torch.int32, device=DEVICE)


def attention_inputs(batch, seq_q, seq_k, heads, kv_heads, d, **where):
    """q is scaled up, so that a few keys decide each row and a wrong one shows."""
    return [3 * randn(batch, seq_q, heads, d, **where), *(randn(batch, seq_k, kv_heads, d, **where) for _ in "kv")]


def spread(tensor, dimension):
    """A copy whose last slice along `dimension` starts more than 2^31 elements after its first."""
    strides = list(tensor.contiguous().stride())
    strides[dimension] = (2**31 // (tensor.shape[dimension] - 1) // 64 + 1) * 64
    memory = tensor.new_empty(strides[dimension] * (tensor.shape[dimension] - 1) + tensor.numel())
    return memory.as_strided(tensor.shape, strides).copy_(tensor)
