"""Tensors of integers, which callers may give as int64 and kernels take as int32.

A plain conversion would wrap, and turn 2^32 into a valid 0. Each function here keeps the meaning instead.
"""

import torch
from torch import Tensor

from turnout.ops.library.tensors import check_devices, check_tensor


def checked_integers(function: str, beside: Tensor, **tensors: Tensor | None) -> dict[str, Tensor]:
    """Those of these tensors of integers that are given. They must be on the device of `beside`."""
    given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    for name, tensor in given.items():
        check_tensor(function, name, tensor, (torch.int32, torch.int64))
    check_devices(function, x=beside, **given)
    return given


def as_indices(indices: Tensor | None) -> Tensor | None:
    """One that is negative, or past the end of any tensor, stays so."""
    if indices is None or indices.dtype is torch.int32:
        return indices
    return indices.clamp(-1, torch.iinfo(torch.int32).max).int()


def as_labels(seq_idx: Tensor | None) -> Tensor | None:
    """Labels of (batch, time) that change and are negative at the same tokens. A row that starts with 0 still does."""
    if seq_idx is None or seq_idx.dtype is torch.int32:
        return seq_idx
    before = torch.nn.functional.pad(seq_idx, (1, 0))[:, :-1]
    changes = (seq_idx != before).cumsum(1, dtype=torch.int32)
    return torch.where(seq_idx < 0, -changes, changes)
