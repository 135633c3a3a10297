"""What a survey finds. A *run* of a statement is one time that one work item comes to it.

The arrays of a survey have the runs along their last axis, so that scalars and tiles broadcast as they do for one run.
"""

import functools
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from turnout.dsl.interpreter import Array
from turnout.dsl.ir import statements as ir
from turnout.dsl.ir.expressions import Expr, Source

Evaluate = Callable[[Expr], Array]


class Boxes(NamedTuple):
    """The parts of a tensor that some runs of one access touch. A gather makes a box for each stretch of rows."""

    access: ir.Access
    low: Array  # by dimension and box
    high: Array
    items: Array
    clock: Array  # the weight of what the item has done before


class Flags(NamedTuple):
    """Some runs of a `tn.wait` or a `tn.signal`."""

    access: ir.Wait | ir.Signal
    flags: Array  # their flat indices in the tensor
    counts: Array  # what is added, or how much must have been added in this launch
    items: Array
    clock: Array


@dataclass
class Survey:
    amounts: Array
    """By the fields of `Amounts`, and by item."""
    is_traced: Array
    """By item: whether its boxes are among the `boxes`. In a very large launch only some are."""
    boxes: list[Boxes] = field(default_factory=list)
    flags: list[Flags] = field(default_factory=list)
    operations: Counter[Source | None] = field(default_factory=Counter)
    """Those of tensor cores, by line. Only their ratios hold if not every item was followed."""
    results: dict[str, Array] | None = None
    """The tensors that the launch writes, if the survey had to compute them."""


def boxes_of(access: ir.Box, extents: tuple[int, ...], evaluate: Evaluate, runs: int) -> tuple[Array, Array, Array]:
    """The low and the high corners of the boxes, and the run that each belongs to."""
    low = [evaluate(start).astype(np.int64) for start in access.origin]
    high = [np.minimum(at + access.size(n), extent) for n, (at, extent) in enumerate(zip(low, extents))]
    low = [np.maximum(at, 0) for at in low]
    for window in access.windows:
        low[window.dimension] = np.maximum(low[window.dimension], evaluate(window.start))
        high[window.dimension] = np.minimum(high[window.dimension], evaluate(window.stop))
    exists = functools.reduce(np.logical_and, map(np.less, low, high), evaluate(access.inside))

    shape = np.broadcast_shapes(exists.shape, (runs,))
    exists = _run_by_run(exists, shape)
    corners = np.array([_run_by_run(at, shape)[exists] for at in (np.arange(runs), *low, *high)])
    run, low_corners, high_corners = corners[0], corners[1 : 1 + len(low)], corners[1 + len(low) :]
    if len(shape) > 1:
        for dimension in np.argsort([-at.size for at in low]):
            if low[dimension].ndim > 1:
                low_corners, high_corners, run = _joined(low_corners, high_corners, run, dimension)
    return low_corners, high_corners, run


def _run_by_run(values: Array, shape: tuple[int, ...]) -> Array:
    return np.moveaxis(np.broadcast_to(values, shape), -1, 0)


def _joined(low: Array, high: Array, run: Array, dimension: int) -> tuple[Array, Array, Array]:
    """Makes one box of those that follow each other along a dimension, as the rows of a page do."""
    if not len(run):
        return low, high, run
    continues = (run[1:] == run[:-1]) & (low[dimension, 1:] == high[dimension, :-1])
    for other in set(range(len(low))) - {dimension}:
        continues &= (low[other, 1:] == low[other, :-1]) & (high[other, 1:] == high[other, :-1])
    firsts, lasts = np.flatnonzero(np.r_[True, ~continues]), np.flatnonzero(np.r_[~continues, True])
    return low[:, firsts], high[:, lasts], run[firsts]


def flags_of(
    stmt: ir.Wait | ir.Signal, before: Mapping[str, Array], evaluate: Evaluate, runs: int
) -> tuple[Array, Array, Array]:
    """The flags, the counts, and the run that each belongs to. `before` has the tensors as the launch finds them."""
    tensor = before[stmt.access.tensor.name]
    low, _, run = boxes_of(stmt.access, tensor.shape, evaluate, runs)
    count = stmt.count if isinstance(stmt, ir.Wait) else stmt.amount
    counts = np.broadcast_to(evaluate(count).ravel(), runs)[run].astype(np.int64)
    if isinstance(stmt, ir.Wait):
        counts -= tensor[tuple(low)]
    return np.ravel_multi_index(tuple(low), tensor.shape), counts, run
