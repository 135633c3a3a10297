"""The reference interpreter: what a traced program means, in NumPy, with no layout, thread or schedule."""

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from turnout.dsl import philox
from turnout.dsl.dtypes import I32_RANGE, DType
from turnout.dsl.errors import ArgumentError, DeviceError
from turnout.dsl.ir import statements as ir
from turnout.dsl.ir.expressions import Apply, Const, Expr, Input, Value
from turnout.dsl.ir.regroups import Lookup, Regroup
from turnout.dsl.operations import OPERATIONS, saturated

Array = np.ndarray[Any, Any]
REDUCTIONS = {"add": np.add, "max": np.fmax, "min": np.fmin, "max_nan": np.maximum, "min_nan": np.minimum}


def interpret(
    program: ir.Program, arguments: Mapping[str, Any], backward: bool = False, max_trips: int | None = None
) -> None:
    """Runs a program on NumPy arrays and Python scalars, by name. Stores change the arrays in place.

    With `backward`, what has no fixed order runs in the opposite one: work items, and the elements of an atomic.
    `max_trips` limits each while loop. It is for made-up arguments, on which a sound kernel may never end.
    """
    with np.errstate(all="ignore"):
        Machine(arguments, backward, max_trips).run(program.body)


def typed_as(value: Any, dtype: DType) -> Array:
    """Converts as the hardware does."""
    if np.asarray(value).dtype == dtype.numpy:  # A value that is only moved is not saturated.
        return np.asarray(value)
    if dtype.kind == "int" and np.asarray(value).dtype.kind == "f":  # The hardware saturates, and NaN gives 0.
        limits, number = np.iinfo(dtype.numpy), np.nan_to_num(np.float64(value))
        truncated = np.maximum(number, limits.min).astype(dtype.numpy)
        return np.asarray(np.where(number >= limits.max, dtype.numpy.type(limits.max), truncated))
    return np.asarray(saturated(value, dtype)).astype(dtype.numpy, copy=False)


def _as_multiplied(operand: Array) -> Array:
    """An operand as tensor cores read it. Of an f32 they ignore the last 13 bits, which leaves a tf32.

    Floats are summed in f64, since BLAS's order of additions may depend on where in the tile an element lies.
    """
    if operand.dtype == np.float32:
        cut: Array = (operand.view(np.uint32) & 0xFFFF_E000).view(np.float32)
        return cut.astype(np.float64)
    return operand.astype(np.int32 if operand.dtype.kind in "iu" else np.float64)


def _in_atomic_order(number: Any) -> Any:
    """Atomics compare floats by their bits, so -0.0 is less than 0.0, and a NaN is past the infinity of its sign."""
    if number.dtype.kind != "f":
        return number
    bits = int(number.view(np.int32))
    return bits ^ (bits >> 31 & 0x7FFF_FFFF)


_ATOMICS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "max": lambda old, new: abs(new) if new != new else max(old, new, key=_in_atomic_order),
    "min": lambda old, new: -abs(new) if new != new else min(old, new, key=_in_atomic_order),
    "exchange": lambda old, new: new,
    "cas": lambda old, expected, new: new if old.tobytes() == expected.tobytes() else old,
}


class Machine:
    """Runs statements one after another. Each value of the program is one array, of its tile's shape."""

    def __init__(self, arguments: Mapping[str, Any], backward: bool, max_trips: int | None) -> None:
        self.arguments, self.order = arguments, slice(None, None, -1 if backward else 1)
        self.max_trips = max_trips
        self.values: dict[Value, Array] = {}
        self.operands: list[Array] = []  # of a scan's function
        self.changes = 0  # how often a tensor has been written

    def run(self, block: ir.Block) -> None:
        for stmt in block:
            self.execute(stmt)

    def execute(self, stmt: ir.Stmt) -> None:
        match stmt:
            case ir.Declare() | ir.Stated():
                pass
            case ir.Assign() | ir.Share() | ir.Total():
                self.set(stmt.target, self.evaluate(stmt.value))
            case ir.Load():
                self.load(stmt)
            case ir.Store():
                self.store(stmt)
            case ir.Atomic():
                self.atomic(stmt)
            case ir.Signal(access=flag, amount=amount):
                point, _ = self.locate(flag)
                self.arguments[flag.tensor.name][point] += self.evaluate(amount)
                self.changes += 1
            case ir.Wait():
                self.wait(stmt)
            case ir.Random(target=target, seed=seed, counters=counters):
                self.set(target, philox.stream(int(self.evaluate(seed)), self.evaluate(counters), target.dtype))
            case ir.Matmul(target=target, a=a, b=b):
                self.set(target, _as_multiplied(self.evaluate(a)) @ _as_multiplied(self.evaluate(b)))
            case ir.Reduce(target=target, op=op, value=value, axis=axis):
                self.set(target, REDUCTIONS[op].reduce(self.evaluate(value), axis=axis, keepdims=True))
            case ir.Scan():
                self.scan(stmt)
            case Regroup(target=target, values=values):
                self.set(target, stmt.of_arrays([self.evaluate(value) for value in values]))
            case Lookup():
                self.look_up(stmt)
            case ir.Print(parts=parts):
                columns = np.broadcast_arrays(*(self.evaluate(p) if isinstance(p, Expr) else p for p in parts))
                for line in zip(*(column.ravel().tolist() for column in columns)):
                    print("".join(f"{part:g}" if isinstance(part, float) else str(part) for part in line))
            case ir.Require(condition=condition, message=message):
                if not self.evaluate(condition):
                    raise ArgumentError(message)
            case ir.When(condition=condition, body=body):
                if self.evaluate(condition):
                    self.run(body)
            case ir.Loop():
                self.loop(stmt)
            case ir.Tiles(target=coordinates, extents=extents, body=body):
                order = slice(None) if ir.waits(body) else self.order
                numbers = [range(int(self.evaluate(extent)))[order] for extent in extents]
                for item in itertools.product(*reversed(numbers)):  # The first coordinate runs fastest.
                    for coordinate, number in zip(reversed(coordinates), item):
                        self.set(coordinate, number)
                    self.run(body)
            case _:
                raise AssertionError(f"{type(stmt).__name__} is not a statement of the language")

    def loop(self, loop: ir.Loop) -> None:
        trips = range(int(self.evaluate(loop.start)), int(self.evaluate(loop.stop)))
        is_while = len(trips) == I32_RANGE[-1] and loop.condition is not None
        # A while loop is stuck once a trip changes nothing, unless it looks at the trip's number.
        may_stick = is_while and loop.target not in ir.reads(loop.body)
        variables = [value for value in ir.writes(loop.body) if value.mutable] if may_stick else []
        last_state = None
        for done, trip in enumerate(reversed(trips) if loop.reverse else trips):
            if loop.condition and not self.evaluate(loop.condition):
                break
            state = self.changes, [self.values[value].tobytes() for value in variables if value in self.values]
            if may_stick and state == last_state:
                raise DeviceError(
                    f"{loop.source}: deadlock: this loop never ends, since a trip of it changes nothing. If it waits "
                    "for another work item, that must be an earlier one"
                )
            if is_while and done == self.max_trips:
                raise DeviceError(
                    f"{loop.source}: this loop has not ended after {done:,} trips. If it needs other arguments than "
                    "these to end, supply some with check_inputs"
                )
            last_state = state
            self.set(loop.target, trip)
            self.run(loop.body)

    def load(self, stmt: ir.Load) -> None:
        if (whole := self.whole_box(stmt.access)) is not None:
            self.set(stmt.target, whole.copy())
            return
        point, inside = self.locate(stmt.access)
        fill = self.evaluate(stmt.fill) if stmt.fill else 0
        tile = np.full(stmt.target.shape, fill, stmt.target.dtype.numpy)
        tile[inside] = self.arguments[stmt.access.tensor.name][point]
        self.set(stmt.target, tile)

    def store(self, stmt: ir.Store) -> None:
        if not stmt.add and (whole := self.whole_box(stmt.access)) is not None:
            whole[...] = self.evaluate(stmt.value)
            self.changes += 1
            return
        point, inside = self.locate(stmt.access)
        if not inside.any():
            return
        tensor = self.arguments[stmt.access.tensor.name]
        values = self.evaluate(stmt.value)[inside].squeeze()
        self.changes += 1
        if stmt.add:
            np.add.at(tensor, point, values)  # Unlike +=, it counts a coordinate that comes twice.
        else:
            tensor[point] = values

    def atomic(self, stmt: ir.Atomic) -> None:
        point, inside = self.locate(stmt.access)
        tensor = self.arguments[stmt.access.tensor.name]
        operands = [self.evaluate(operand)[inside] for operand in stmt.operands]
        before = np.zeros(inside.shape, tensor.dtype)
        found = before[inside]
        for n in range(len(found))[self.order]:
            at = tuple(coordinates[n] for coordinates in point)
            found[n] = tensor[at]
            tensor[at] = _ATOMICS[stmt.op](found[n], *(operand[n] for operand in operands))
            self.changes += tensor[at].tobytes() != found[n].tobytes()
        before[inside] = found
        self.set(stmt.target, before)

    def wait(self, stmt: ir.Wait) -> None:
        """All earlier items have run, so a flag that is too low now will stay so."""
        point, inside = self.locate(stmt.access)
        name, count = stmt.access.tensor.name, self.evaluate(stmt.count)
        if inside and (flag := self.arguments[name][point].item()) < count:
            raise DeviceError(
                f"{stmt.source}: deadlock: a work item waits for {name}{[at.item() for at in point]} to reach {count}, "
                f"and all earlier items have left it at {flag}. An item may wait only for earlier ones"
            )

    def scan(self, stmt: ir.Scan) -> None:
        """Combines one element after another along the axis, in place, through views that have that axis first."""
        results = [self.evaluate(value).copy() for value in stmt.values]
        direction = -1 if stmt.reverse else 1
        lines = [np.moveaxis(result, stmt.axis, 0)[::direction] for result in results]
        for n in range(1, len(lines[0])):
            self.operands = [line[at].copy() for at in (n - 1, n) for line in lines]
            for line, combine in zip(lines, stmt.combine):
                line[n] = self.evaluate(combine)
        for target, result in zip(stmt.target, results):
            self.set(target, result.take([-1], stmt.axis) if isinstance(stmt, ir.Fold) else result)

    def look_up(self, stmt: Lookup) -> None:
        tile, own = self.evaluate(stmt.tile), np.indices(stmt.target.shape, sparse=True)
        point = [own[index] if isinstance(index, int) else self.evaluate(index) for index in stmt.indices]
        nearest = tuple(np.clip(at, 0, size - 1) for at, size in zip(point, tile.shape))
        inside = functools.reduce(np.logical_and, map(np.equal, point, nearest))
        self.set(stmt.target, np.where(inside, tile[nearest], np.zeros((), tile.dtype)))

    def set(self, target: Value, value: Any) -> None:
        typed = typed_as(value, target.dtype)
        self.values[target] = typed if typed.shape == target.shape else np.broadcast_to(typed, target.shape)

    def evaluate(self, expr: Expr) -> Array:
        match expr:
            case Value():
                return self.values[expr]
            case Const(value=value):
                return typed_as(value, expr.dtype)
            case Input(kind="scalar", argument=name):
                return typed_as(self.arguments[name], expr.dtype)
            case Input(kind=kind, argument=name, dimension=n):
                # Arrays are indexed by coordinate here, so strides and addresses are never read.
                return typed_as(self.arguments[name].shape[n] if kind == "extent" else 0, expr.dtype)
            case Apply(op="operand", detail=int(number)):
                return self.operands[number]
            case Apply(op="iota"):
                return np.arange(max(expr.shape), dtype=np.int32).reshape(expr.shape)
            case Apply(op="rearrange", args=(tile,), detail=tuple(axes)):
                kept = [axis for axis in axes if axis is not None]
                dropped = [axis for axis in range(len(tile.shape)) if axis not in kept]
                return self.evaluate(tile).transpose(kept + dropped).reshape(expr.shape)
            case Apply(op="bitcast", args=(tile,)):
                return self.evaluate(tile).view(expr.dtype.numpy)
        assert isinstance(expr, Apply)
        return typed_as(OPERATIONS[expr.op].evaluate(*map(self.evaluate, expr.args)), expr.dtype)

    def whole_box(self, access: ir.Box) -> Array | None:
        """A view of a box that gathers nothing and passes no edge. It is many times quicker than its coordinates."""
        walked = [dimension for dimension in access.dimensions if dimension is not None]
        if not access.shape or len(set(walked)) < len(access.shape) or any(e.shape for e in access.expressions()):
            return None
        tensor: Array = self.arguments[access.tensor.name]
        starts = [int(self.evaluate(start)) for start in access.origin]
        edges = [(dimension, 0, extent) for dimension, extent in enumerate(tensor.shape)]
        for window in access.windows:
            edges.append((window.dimension, int(self.evaluate(window.start)), int(self.evaluate(window.stop))))
        is_within = all(low <= starts[n] <= high - access.size(n) for n, low, high in edges)
        if not (is_within and self.evaluate(access.inside)):
            return None
        index = tuple(slice(at, at + access.size(n)) if n in walked else at for n, at in enumerate(starts))
        return tensor[index].transpose([sorted(walked).index(dimension) for dimension in walked])

    def locate(self, access: ir.Box) -> tuple[tuple[Array, ...], Array]:
        """The tensor coordinates of the elements that exist, and which elements those are."""
        inside = np.ones(access.shape, bool)
        inside &= self.evaluate(access.inside)
        point = [self.evaluate(start).astype(np.int64) for start in access.origin]
        for dimension, steps in zip(access.dimensions, np.indices(access.shape, sparse=True)):
            if dimension is not None:
                point[dimension] = point[dimension] + steps
        for window in access.windows:
            at = point[window.dimension]
            inside &= (at >= self.evaluate(window.start)) & (at < self.evaluate(window.stop))
        for at, extent in zip(point, self.arguments[access.tensor.name].shape):
            inside &= (at >= 0) & (at < extent)
        return tuple(np.broadcast_to(at, access.shape)[inside] for at in point), inside
