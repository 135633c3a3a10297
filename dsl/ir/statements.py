"""The statements of a traced kernel. Lowering adds statements of its own, on the same base."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self, TypeVar

from turnout.dsl.arch import Branch
from turnout.dsl.core import Layout
from turnout.dsl.dtypes import DType
from turnout.dsl.ir.expressions import TRUE, ZERO, Expr, Shape, Source, Value, as_expr, substitute, values_in
from turnout.dsl.schedule import Schedule


@dataclass(eq=False)
class Tensor:
    """A tensor argument. Only the dynamic leaves of its layout can become kernel parameters."""

    name: str
    dtype: DType
    layout: Layout
    address: Value
    unit: int | None  # the dimension whose stride is 1
    align: int  # bytes that divide the address, the other strides and, past one dimension, a row's length
    or_zero: dict[Value, Value] = field(default_factory=dict)  # If it may be absent: what each extent otherwise is.
    holds_booleans: bool = False  # Its dtype is then u8, and the tracer converts.

    @cached_property
    def extents(self) -> tuple[Expr, ...]:
        return tuple(map(as_expr, self.layout.shape))

    @cached_property
    def strides(self) -> tuple[Expr, ...]:
        return tuple(map(as_expr, self.layout.stride))


class Node:
    """A frozen dataclass whose fields may hold expressions, other nodes, or tuples of them."""

    def expressions(self) -> Iterator[Expr]:
        for name in self.__dataclass_fields__:  # type: ignore[attr-defined]
            if name != "target":
                yield from _expressions(getattr(self, name))

    def map(self, change: Callable[[Expr], Expr]) -> Self:
        """The same node with each expression that it reads changed. A nested body is left alone."""
        names = self.__dataclass_fields__.keys() - {"target", "body"}  # type: ignore[attr-defined]
        return self.but(**{name: _mapped(getattr(self, name), change) for name in sorted(names)})

    def but(self, **fields: Any) -> Self:
        return dataclasses.replace(self, **fields)  # type: ignore[type-var]


def _expressions(item: object) -> Iterator[Expr]:
    if isinstance(item, Expr):
        yield item
    elif isinstance(item, Node):
        yield from item.expressions()
    elif type(item) is tuple:
        for part in item:
            yield from _expressions(part)


def _mapped(item: object, change: Callable[[Expr], Expr]) -> object:
    if isinstance(item, Expr):
        return change(item)
    if isinstance(item, Node):
        return item.map(change)
    return tuple(_mapped(part, change) for part in item) if type(item) is tuple else item


@dataclass(frozen=True)
class Window(Node):
    """Coordinates of one dimension outside `start` to `stop` are past the edge."""

    dimension: int
    start: Expr
    stop: Expr


@dataclass(frozen=True)
class Box(Node):
    """Some elements of a tensor: axis `n` of the tile walks dimension `dimensions[n]` from `origin`.

    Where that is None the axis is gathered, and the origin has tiles of coordinates that vary along it. Where `inside`
    is false there is no element.
    """

    tensor: Tensor
    origin: tuple[Expr, ...]
    dimensions: tuple[int | None, ...]
    shape: Shape
    windows: tuple[Window, ...] = ()
    inside: Expr = TRUE

    @property
    def is_dense(self) -> bool:
        return None not in self.dimensions

    def size(self, dimension: int) -> int:
        """How far the box walks along one of the tensor's dimensions."""
        return dict(zip(self.dimensions, self.shape)).get(dimension, 1)


@dataclass(frozen=True, eq=False, kw_only=True)
class Stmt(Node):
    """A statement reads its expressions and writes its `target`: a value, a tuple of values, or nothing."""

    source: Source | None = None
    stage: str | None = None
    has_effect = False
    """Whether it is needed even if nothing reads its target. One with no target always is."""

    @cached_property
    def reads(self) -> tuple[Value, ...]:
        return tuple(value for expr in self.expressions() for value in values_in(expr))

    @cached_property
    def writes(self) -> tuple[Value, ...]:
        target = getattr(self, "target", ())
        return target if isinstance(target, tuple) else (target,)

    @cached_property
    def defines(self) -> tuple[Value, ...]:
        """The values whose scope starts here."""
        return tuple(value for value in self.writes if not value.mutable)

    @property
    def at(self) -> dict[str, Any]:
        """Keywords that give a derived statement this one's line and stage."""
        return {"source": self.source, "stage": self.stage}


Block = list[Stmt]


@dataclass(frozen=True, eq=False)
class Declare(Stmt):
    target: Value

    @cached_property
    def defines(self) -> tuple[Value, ...]:
        return (self.target,)


@dataclass(frozen=True, eq=False)
class Assign(Stmt):
    """`value` is broadcast to the target's shape."""

    target: Value
    value: Expr


class Access(Stmt):
    """A statement that reads or writes some elements of a tensor."""

    access: Box


@dataclass(frozen=True, eq=False)
class Load(Access):
    """What lies past an edge is `fill`, or else zero."""

    target: Value
    access: Box
    name: str
    fill: Expr | None = None


@dataclass(frozen=True, eq=False)
class Store(Access):
    """What lies past an edge is dropped. With `add`, each element is added to memory atomically."""

    access: Box
    value: Expr
    add: bool = False


@dataclass(frozen=True, eq=False)
class Atomic(Access):
    """Changes each element in one step, and gives what it held before. Past an edge that is zero.

    `op` is "add", "max", "min", "exchange" or "cas". The last has two operands: what it expects, and what it writes.
    """

    target: Value
    access: Box
    op: str
    operands: tuple[Expr, ...]
    has_effect = True

    @property
    def orders_memory(self) -> bool:
        """On one element it is a lock or a counter. It then does the work of both a `Signal` and a `Wait`."""
        return math.prod(self.access.shape) == 1


@dataclass(frozen=True, eq=False)
class Signal(Access):
    """Adds to a flag. Whoever sees that also sees all that this work item has stored before."""

    access: Box
    amount: Expr


@dataclass(frozen=True, eq=False)
class Wait(Access):
    """Waits until a flag is at least `count`."""

    access: Box
    count: Expr


@dataclass(frozen=True, eq=False)
class Share(Stmt):
    """Puts a tile in shared memory, where any thread can read it."""

    target: Value
    value: Expr
    name: str


@dataclass(frozen=True, eq=False)
class Matmul(Stmt):
    """Operands of f32 are cut to tf32. The tracer lets them through only where the kernel asks for that."""

    target: Value
    a: Expr
    b: Expr
    accumulate: bool = False

    @cached_property
    def reads(self) -> tuple[Value, ...]:
        operands = (*values_in(self.a), *values_in(self.b))
        return (*operands, self.target) if self.accumulate else operands

    @property
    def result_shape(self) -> Shape:
        return self.a.shape[0], self.b.shape[1]


@dataclass(frozen=True, eq=False)
class Reduce(Stmt):
    """Folds one axis down to size 1. A `partial` sum may stay spread over threads until a `Total` reads it."""

    target: Value
    op: str
    value: Expr
    axis: int
    partial: bool = False


@dataclass(frozen=True, eq=False)
class Total(Stmt):
    target: Value
    value: Expr


@dataclass(frozen=True, eq=False)
class Scan(Stmt):
    """Inclusive prefixes of several tiles along one axis.

    `combine` gives each result from `operand`s: first those that stand for the earlier elements, then the later.
    """

    target: tuple[Value, ...]
    values: tuple[Expr, ...]
    axis: int
    combine: tuple[Expr, ...]
    reverse: bool = False


@dataclass(frozen=True, eq=False)
class Fold(Scan):
    """Only the last prefix of a scan, so the axis has size 1. If `commutative`, the elements may meet in any order."""

    commutative: bool = False


@dataclass(frozen=True, eq=False)
class Random(Stmt):
    """The elements at `counters` of a seed's stream of bits, as `turnout.dsl.philox` defines it."""

    target: Value
    seed: Expr
    counters: Expr


@dataclass(frozen=True, eq=False)
class Print(Stmt):
    """A line of text and numbers, for each element of the tiles among them."""

    parts: tuple[str | Expr, ...]

    @property
    def tiles(self) -> list[Expr]:
        return [part for part in self.parts if isinstance(part, Expr) and part.shape]


@dataclass(frozen=True, eq=False)
class Stated(Stmt):
    """The schedule says which threads hold a tile, by a layout from (thread, value) to a column-major index."""

    value: Expr
    name: str
    layout: Layout


@dataclass(frozen=True, eq=False)
class Require(Stmt):
    condition: Expr
    message: str


@dataclass(frozen=True, eq=False, kw_only=True)
class Region(Stmt):
    """A statement with a body. Its targets are in scope only there."""

    body: Block = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Loop(Region):
    target: Value
    start: Expr
    stop: Expr
    reverse: bool = False
    condition: Expr | None = None
    """A boolean variable that is tested before each trip, if the loop may end early."""


@dataclass(frozen=True, eq=False)
class When(Region):
    condition: Expr
    split: bool = False


@dataclass(frozen=True, eq=False)
class Tiles(Region):
    """One launch: the body runs once for each work item, in no fixed order."""

    target: tuple[Value, ...]
    extents: tuple[Expr, ...]
    interleave: Expr
    spare: Expr = ZERO  # multiprocessors that a persistent launch leaves free
    schedule: Schedule | None = None  # if not the program's


@dataclass(frozen=True)
class Program:
    """One variant of a kernel: host arithmetic, requirements and launches."""

    name: str
    arch: Branch
    schedule: Schedule
    tensors: tuple[Tensor, ...]
    body: Block
    changes: dict[str, Any] = field(default_factory=dict)  # what tuning made of the kernel's own schedule
    label: str = ""  # the branch and the axes that are on, for titles and messages


S = TypeVar("S", bound=Stmt)


def walk(block: Iterable[Stmt]) -> Iterator[Stmt]:
    """Every statement, a region before its body."""
    for stmt in block:
        yield stmt
        if isinstance(stmt, Region):
            yield from walk(stmt.body)


def each(kind: type[S], block: Iterable[Stmt]) -> list[S]:
    return [stmt for stmt in walk(block) if isinstance(stmt, kind)]


def reads(block: Iterable[Stmt]) -> set[Value]:
    return {value for stmt in walk(block) for value in stmt.reads}


def writes(block: Iterable[Stmt]) -> set[Value]:
    return {value for stmt in walk(block) for value in stmt.writes}


def count_uses(block: Iterable[Stmt]) -> Counter[Value]:
    return Counter(value for stmt in walk(block) for value in stmt.reads)


def stored_tensors(block: Iterable[Stmt]) -> set[Tensor]:
    return {stmt.access.tensor for stmt in walk(block) if isinstance(stmt, Store | Atomic | Signal)}


def orders_memory(stmt: Stmt) -> bool:
    """Whether it orders this work item's accesses against those of others."""
    return isinstance(stmt, Signal | Wait) or (isinstance(stmt, Atomic) and stmt.orders_memory)


def waits(block: Iterable[Stmt]) -> bool:
    """Whether a work item may wait for others: by a flag, or by trying an atomic again and again."""
    spins = [loop.body for loop in each(Loop, block) if loop.condition]
    return bool(each(Wait, block)) or any(writes(each(Atomic, body)) & reads(body) for body in spins)


def transform(block: Block, rule: Callable[[Stmt], Iterable[Stmt] | None]) -> Block:
    """Replaces each statement, bodies first, by what `rule` returns. None keeps it."""
    result: Block = []
    for stmt in block:
        if isinstance(stmt, Region):
            stmt = stmt.but(body=transform(stmt.body, rule))
        replaced = rule(stmt)
        result.extend([stmt] if replaced is None else replaced)
    return result


def replace_values(block: Block, replacements: Mapping[Value, Expr]) -> Block:
    """Substitutes values where they are read, and where they are written."""

    def replaced(stmt: Stmt) -> list[Stmt]:
        if any(value in replacements for value in stmt.reads):
            stmt = stmt.map(lambda expr: substitute(expr, replacements))
        if any(value in replacements for value in stmt.writes):
            targets = tuple(replacements.get(value, value) for value in stmt.writes)
            stmt = stmt.but(target=targets if isinstance(stmt.target, tuple) else targets[0])  # type: ignore[attr-defined]
        return [stmt]

    return transform(block, replaced)


def clone(block: Block, replacements: Mapping[Value, Expr] | None = None) -> Block:
    """A copy of the block that defines values of its own."""
    fresh = {value: dataclasses.replace(value) for stmt in walk(block) for value in stmt.defines}
    return replace_values(transform(block, lambda stmt: [stmt.but()]), {**fresh, **(replacements or {})})
