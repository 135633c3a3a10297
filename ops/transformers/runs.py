"""Cuts a mask into packed sequences, which the kernels run with no mask in memory.

It starts from each query's span: the first key that it sees, and the one after its last. A run is a stretch of
queries whose spans move as those of one sequence do. In a causal run each span ends one key later than the one before.
In any other, all end at the same key. The spans' starts stay in place, and may then slide under a window. This mask, of
two packed documents and a token of padding, has three runs:

    x . . . . .     a causal run
    x x . . . .
    . . x . . .     a causal run under a window of 2, whose last span has slid
    . . x x . .
    . . . x x .
    x x x x x .     a run of one query, whose keys are those of the other runs too

A pass is one launch. Its runs share their options, and no two of them share a key. Most masks take one pass. Padding on
the right takes a second, since it sees the keys of the tokens before it.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# A mask may take this many passes, and one more for each row. Past that, reading it as a bias is cheaper.
SPARE_PASSES = 8


class Pass(NamedTuple):
    """Runs of queries, each with its run of keys, counted through the rows of the batch laid end to end."""

    cu_q: Tensor
    cu_k: Tensor
    used_q: Tensor
    used_k: Tensor
    covered: Tensor  # (batch, queries): those that are in a run
    causal: bool
    left: int  # how far back a query sees, or -1 for no bound
    by_rows: bool  # Each row has one run, which ends at its last query.


class _Run(NamedTuple):
    first_query: int
    queries: int
    first_key: int
    keys: int
    causal: bool | None  # None for a single query, which is both
    reach: int  # how far back from its last key the last query sees


@dataclass
class _Group:
    """The runs of a pass that is being gathered."""

    runs: list[_Run]
    causal: bool | None = None
    window: int | None = None  # the reach of its runs that slide
    reach: int = 0  # the longest of any run

    def takes(self, run: _Run) -> bool:
        last = self.runs[-1]
        if run.first_key < last.first_key + last.keys or {run.causal, self.causal} == {True, False}:
            return False
        if self.window is not None:
            return run.reach == self.window if _slides(run) else run.reach <= self.window
        return not _slides(run) or run.reach >= self.reach

    def add(self, run: _Run) -> None:
        self.runs.append(run)
        self.causal = self.causal if run.causal is None else run.causal
        self.window = run.reach if _slides(run) else self.window
        self.reach = max(self.reach, run.reach)


def spans_of(mask: Tensor, batch: int, queries: int, keys: int) -> Tensor:
    """(batch, queries, 2): the first key that each query sees, and the one after its last.

    `mask` broadcasts to (batch, 1, queries, keys). A query has -1 if its keys have gaps, or if the mask weights them.
    """
    mask = mask[:, 0].expand(-1, -1, keys)
    seen = mask if mask.dtype is torch.bool else mask == 0
    marks = seen.to(torch.uint8)
    first, count = marks.argmax(2), seen.sum(2)
    has_span = (count == 0) | (first + count == keys - marks.flip(2).argmax(2))
    if mask.dtype is not torch.bool:
        has_span = has_span & (seen | is_hidden(mask)).all(2)
    spans = torch.stack([first, first + count], dim=2)
    return torch.where(has_span[..., None], spans, -1).expand(batch, queries, 2)


def is_hidden(mask: Tensor) -> Tensor:
    """transformers hides a key by the least float, and not by -inf."""
    return mask <= torch.finfo(mask.dtype).min


def find_passes(spans: NDArray[np.int64], keys: int, device: torch.device) -> list[Pass] | None:
    """The passes for `spans`, of (batch, queries, 2). A query with an empty span is in none.

    None if a span is negative, which stands for a mask that has no spans, or if they would be too many.
    """
    if (spans < 0).any():
        return None
    batch, queries, _ = spans.shape
    groups: list[_Group] = []
    for run in _find_runs(spans[..., 0], spans[..., 1], keys):
        group = next((each for each in groups if each.takes(run)), None)
        if group is None:
            if len(groups) == batch + SPARE_PASSES:
                return None
            group = _Group(runs=[])
            groups.append(group)
        group.add(run)
    return [_as_pass(group, batch, queries, keys, device) for group in groups]


def _slides(run: _Run) -> bool:
    """Whether the run's last query no longer sees its first key."""
    return run.reach + 1 < run.keys


def _find_runs(first: NDArray[np.int64], end: NDArray[np.int64], keys: int) -> list[_Run]:
    """The runs in the order of their queries. `first` and `end` are (batch, queries)."""
    sees = first < end
    # Each of these describes the step from one query to the next.
    slide, growth = np.diff(first), np.diff(end)
    shares_a_key = sees[:, 1:] & sees[:, :-1] & (first[:, 1:] < end[:, :-1])
    joins = shares_a_key & np.isin(slide, (0, 1)) & np.isin(growth, (0, 1))
    turns = (growth[:, 1:] != growth[:, :-1]) | (slide[:, 1:] < slide[:, :-1])
    joins[:, 1:] &= ~(joins[:, :-1] & turns)
    joins = np.pad(joins, ((0, 0), (1, 1)))
    starts, lasts = np.flatnonzero(sees & ~joins[:, :-1]), np.flatnonzero(sees & ~joins[:, 1:])
    origins = np.arange(len(first))[:, None] * keys
    first, end = (first + origins).ravel(), (end + origins).ravel()
    return [
        _Run(
            first_query=start,
            queries=last + 1 - start,
            first_key=int(first[start]),
            keys=int(end[last] - first[start]),
            causal=None if start == last else bool(end[last] > end[start]),
            reach=int(end[last] - first[last]) - 1,
        )
        for start, last in zip(starts.tolist(), lasts.tolist())
    ]


def _as_pass(group: _Group, batch: int, queries: int, keys: int, device: torch.device) -> Pass:
    runs = group.runs
    covered = np.zeros(batch * queries, dtype=bool)
    for run in runs:
        covered[run.first_query : run.first_query + run.queries] = True

    def vector(values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    ends = [run.first_query + run.queries for run in runs]
    return Pass(
        cu_q=vector([run.first_query for run in runs] + [batch * queries]),
        cu_k=vector([run.first_key for run in runs] + [batch * keys]),
        used_q=vector([run.queries for run in runs]),
        used_k=vector([run.keys for run in runs]),
        covered=torch.from_numpy(covered).view(batch, queries).to(device),
        causal=group.causal is not False,
        left=-1 if group.window is None else group.window,
        by_rows=ends == [(row + 1) * queries for row in range(batch)],
    )
