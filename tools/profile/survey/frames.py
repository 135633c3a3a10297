"""The values of many runs of one block of statements, and how the statements that steer compute them."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from functools import cached_property

import numpy as np

from turnout.dsl.interpreter import REDUCTIONS, Array, typed_as
from turnout.dsl.ir import statements as ir
from turnout.dsl.ir.expressions import Apply, Const, Expr, Value
from turnout.dsl.ir.regroups import Regroup
from turnout.dsl.operations import OPERATIONS

COMPUTED = (ir.Declare, ir.Assign, ir.Share, ir.Total, ir.Load, ir.Reduce, ir.Scan, Regroup, ir.Region)
"""The statements that a frame can compute. A launch that others steer is surveyed an item at a time."""


class Frame:
    """A value's last axis is the runs, or has size 1 if all have the same. `picks` are the parent's runs, in order."""

    def __init__(self, items: Array, values: dict[Value, Array], parent: Frame | None, picks: Array) -> None:
        self.items, self.values, self.parent, self.picks = items, values, parent, picks
        self.clock = np.zeros(len(items))  # the weight of what each run has done
        self.offset = np.zeros(len(items))  # the parent's clock when it started
        self._operands: list[Array] = []  # of a scan's function

    def __len__(self) -> int:
        return len(self.items)

    @cached_property
    def start(self) -> Array:
        """The weight of what each run's item had done before. It is known once the outermost frame has ended."""
        return self.offset + self.parent.start[self.picks] if self.parent else self.offset

    def enter(self, picks: Array) -> Frame:
        return Frame(self.items[picks], {}, self, picks)

    def leave(self, variables: list[Value]) -> None:
        """Hands the variables that it changed, and its time, back to its parent."""
        parent, picks = self.parent, self.picks
        assert parent is not None
        for variable in variables:
            merged = np.broadcast_to(parent.get(variable), (*variable.shape, len(parent))).copy()
            merged[..., picks] = self.get(variable)
            parent.values[variable] = merged
        before = np.cumsum(self.clock) - self.clock
        self.offset = parent.clock[picks] + before - before[np.searchsorted(picks, picks)]
        parent.clock = parent.clock + np.bincount(picks, self.clock, len(parent))
        self.values = {}

    def get(self, value: Value) -> Array:
        if value not in self.values:
            assert self.parent is not None
            outer = self.parent.get(value)
            self.values[value] = outer if outer.shape[-1] == 1 else outer[..., self.picks]
        return self.values[value]

    def set(self, target: Value, value: Array) -> None:
        self.values[target] = np.broadcast_to(typed_as(value, target.dtype), (*target.shape, value.shape[-1]))

    def each(self, expr: Expr) -> Array:
        """A scalar, for each run."""
        return np.broadcast_to(self.evaluate(expr).ravel(), len(self))

    def evaluate(self, expr: Expr) -> Array:
        match expr:
            case Value():
                return self.get(expr)
            case Const(value=value):
                return np.broadcast_to(typed_as(value, expr.dtype), (*expr.shape, 1))
            case Apply(op="operand", detail=int(number)):
                return self._operands[number]
            case Apply(op="iota"):
                return np.arange(max(expr.shape), dtype=np.int32).reshape(*expr.shape, 1)
            case Apply(op="rearrange", args=(tile,), detail=tuple(axes)):
                kept = [axis for axis in axes if axis is not None]
                dropped = [axis for axis in range(len(tile.shape)) if axis not in kept]
                return self._whole(tile).transpose([*kept, *dropped, len(tile.shape)]).reshape(*expr.shape, -1)
            case Apply(op="bitcast", args=(tile,)):
                return self.evaluate(tile).view(expr.dtype.numpy)
        assert isinstance(expr, Apply)
        return typed_as(OPERATIONS[expr.op].evaluate(*map(self.evaluate, expr.args)), expr.dtype)

    def _whole(self, expr: Expr) -> Array:
        value = self.evaluate(expr)
        return np.broadcast_to(value, (*expr.shape, value.shape[-1]))

    def _for_all_runs(self, expr: Expr) -> Array:
        return np.broadcast_to(self.evaluate(expr), (*expr.shape, len(self)))

    def compute(self, stmt: ir.Stmt, tensors: Mapping[str, Array]) -> None:
        match stmt:
            case ir.Declare(target=target):
                self.set(target, np.zeros(1))
            case ir.Assign() | ir.Share() | ir.Total():
                self.set(stmt.target, self.evaluate(stmt.value))
            case ir.Load():
                self._load(stmt, tensors[stmt.access.tensor.name])
            case ir.Reduce(target=target, op=op, value=value, axis=axis):
                self.set(target, REDUCTIONS[op].reduce(self._whole(value), axis=axis, keepdims=True))
            case ir.Scan():
                self._scan(stmt)
            case Regroup():
                self._regroup(stmt)

    def _load(self, stmt: ir.Load, tensor: Array) -> None:
        access = stmt.access
        point = [self.evaluate(start).astype(np.int64) for start in access.origin]
        for dimension, steps in zip(access.dimensions, np.indices((*access.shape, 1), sparse=True)):
            if dimension is not None:
                point[dimension] = point[dimension] + steps
        tests = [(at >= 0) & (at < extent) for at, extent in zip(point, tensor.shape)]
        for window in access.windows:
            at = point[window.dimension]
            tests.append((at >= self.evaluate(window.start)) & (at < self.evaluate(window.stop)))
        inside = functools.reduce(np.logical_and, tests, self.evaluate(access.inside))
        fill = self.evaluate(stmt.fill) if stmt.fill else np.zeros(1, tensor.dtype)
        nearest = tuple(np.clip(at, 0, extent - 1) for at, extent in zip(point, tensor.shape))
        self.set(stmt.target, np.where(inside, tensor[nearest], fill) if tensor.size else fill)

    def _scan(self, stmt: ir.Scan) -> None:
        """Each step joins elements that lie twice as far apart as in the last."""
        results = [self._for_all_runs(value).copy() for value in stmt.values]
        lines = [np.moveaxis(result, stmt.axis, 0)[:: -1 if stmt.reverse else 1] for result in results]
        distance = 1
        while distance < len(lines[0]):
            self._operands = [line[part].copy() for part in (np.s_[:-distance], np.s_[distance:]) for line in lines]
            for line, combine in zip(lines, stmt.combine):
                line[distance:] = self.evaluate(combine)
            distance *= 2
        for target, result in zip(stmt.target, results):
            self.set(target, result.take([-1], stmt.axis) if isinstance(stmt, ir.Fold) else result)

    def _regroup(self, stmt: Regroup) -> None:
        """The statement is applied to the elements' numbers, which then pick from all runs at once."""
        sizes = [math.prod(value.shape) for value in stmt.values]
        numbers = np.split(np.arange(sum(sizes)), np.cumsum(sizes))
        picked = stmt.of_arrays([part.reshape(value.shape) for part, value in zip(numbers, stmt.values)])
        elements = np.concatenate([self._for_all_runs(value).reshape(-1, len(self)) for value in stmt.values])
        self.set(stmt.target, elements[picked])
