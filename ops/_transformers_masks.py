"""Reads a model's boolean mask as sequences under one window, which the kernels run with no mask in memory."""

from typing import NamedTuple

import torch
from torch import Tensor


class Runs(NamedTuple):
    """Runs of queries, each with its run of keys, counted through the rows of the batch laid end to end."""

    cu_q: Tensor
    cu_k: Tensor
    used_q: Tensor
    used_k: Tensor
    real: Tensor  # (batch, queries): those that are in a run
    left: int | None  # If it is causal: how far back a query sees, or -1 for no bound.
    by_rows: bool  # Each row has one run, which ends at its last query.


def find_runs(seen: Tensor, own_keys: Tensor | None, real: Tensor) -> Runs | None:
    """`seen` is (batch, queries, keys). A causal mask has `own_keys`, each query's place among the keys."""
    (batch, queries, keys), marks = seen.shape, seen.view(torch.uint8)
    first, count = marks.argmax(2), seen.sum(2)
    end = first + count
    fits = (end == keys - marks.flip(2).argmax(2)) & (own_keys is None or end == own_keys + 1)
    if not (real.any() and (fits | ~real).all()):
        return None
    widest = int(count[real].max())
    slides = (count[:, 1:] == widest) & (count[:, :-1] == widest) & (own_keys is not None)
    stays = (first[:, 1:] == first[:, :-1]) & (own_keys is not None or end[:, 1:] == end[:, :-1])
    joined = torch.nn.functional.pad(real[:, 1:] & real[:, :-1] & (stays | slides), (1, 1))
    starts, lasts = ((real & ~side).flatten().nonzero()[:, 0] for side in (joined[:, :-1], joined[:, 1:]))
    origins = starts // queries * keys
    k_starts, k_ends = origins + first.flatten()[starts], origins + end.flatten()[lasts]
    if (k_starts[1:] < k_ends[:-1]).any():
        return None
    cu_q, cu_k = (torch.nn.functional.pad(x, (0, 1), value=batch * n) for x, n in ((starts, queries), (k_starts, keys)))
    left = None if own_keys is None else widest - 1 if int((k_ends - k_starts).max()) > widest else -1
    by_rows = len(starts) == batch and bool((lasts % queries == queries - 1).all())
    return Runs(cu_q.int(), cu_k.int(), (lasts + 1 - starts).int(), (k_ends - k_starts).int(), real, left, by_rows)
