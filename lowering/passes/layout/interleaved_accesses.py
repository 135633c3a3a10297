"""For `find_dense_axes`: accesses that take every second or fourth element, as one access that takes them all."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from turnout.dsl.ir.expressions import Expr, Value, rearrange, substitute, wide
from turnout.dsl.ir.regroups import Concatenate, Reshape, Slice
from turnout.dsl.ir.statements import (
    Access,
    Assign,
    Block,
    Box,
    Load,
    Region,
    Stmt,
    Store,
    Window,
    each,
    orders_memory,
    stored_tensors,
)
from turnout.lowering.ir.launch import Launch
from turnout.lowering.layouts import boxes
from turnout.lowering.layouts.axis_links import FEW_VALUES
from turnout.lowering.targets.limits import MAX_REGISTERS, VECTOR_BYTES

MOST_INTERLEAVED = 8


class Strided(NamedTuple):
    """An access takes the first of every `step` elements of this box, along its contiguous axis."""

    box: Box
    step: int


Group = dict[Load | Store, int]
"""Accesses to one box, each with the number of the element that it takes first."""


def is_shared_out(launch: Launch, box: Box) -> bool:
    """Whether the threads divide its tile well enough. One that is taken apart can no longer be rounded up for them."""
    layouts = launch.threads.coalesced(box.shape, {}, [frozenset()] * len(box.shape))
    count = math.prod(along.count for along in layouts.values())
    return count <= FEW_VALUES or (count <= MAX_REGISTERS and count * launch.threads.count == math.prod(box.shape))


def as_one_axis(stmt: Load | Store, box: Box, outer: int, inner: int) -> Block:
    """For an access whose `inner` axis counts the parts of each pair. The box's `outer` axis has room for them."""
    kept = [axis for axis in range(len(box.shape)) if axis != inner]
    box = box.but(dimensions=tuple(box.dimensions[n] for n in kept), shape=tuple(box.shape[n] for n in kept))
    order = kept.copy()
    order.insert(kept.index(outer) + 1, inner)
    whole = Value("", box.tensor.dtype, box.shape)
    parts = replace(whole, shape=tuple(stmt.access.shape[axis] for axis in order))
    if isinstance(stmt, Store):
        ordered = Assign(parts, rearrange(stmt.value, tuple(order)), **stmt.at)
        return [ordered, Reshape(whole, (parts,), **stmt.at), stmt.but(access=box, value=whole)]
    ordered = Assign(stmt.target, rearrange(parts, tuple(map(order.index, range(len(order))))), **stmt.at)
    return [stmt.but(target=whole, access=box), Reshape(parts, (whole,), **stmt.at), ordered]


def join_strided(launch: Launch, strided: Mapping[Stmt, Strided]) -> Block:
    return _Joiner(launch, strided).block(launch.body) if strided else launch.body


class _Joiner:
    def __init__(self, launch: Launch, strided: Mapping[Stmt, Strided]) -> None:
        self.launch, self.strided, self.ranges = launch, strided, launch.ranges()
        self.stored = stored_tensors(launch.body)
        self.originals: dict[Value, Expr] = {}  # for each value, the first that was worked out in the same way
        firsts: dict[object, Value] = {}
        for stmt in each(Assign, launch.body):
            if not any(value.mutable for value in (stmt.target, *stmt.reads)):
                key = substitute(stmt.value, self.originals), stmt.target.shape
                self.originals[stmt.target] = firsts.setdefault(key, stmt.target)

    def block(self, block: Block) -> Block:
        replaced: dict[Stmt, Block] = {}
        for n, stmt in enumerate(block):
            if isinstance(stmt, Region):
                replaced[stmt] = [stmt.but(body=self.block(stmt.body))]
            elif isinstance(stmt, Load | Store) and stmt in self.strided and stmt not in replaced:
                group = self.group(stmt, [later for later in block[n + 1 :] if later not in replaced], block[n + 1 :])
                replaced |= self.joined(group) or self.joined({stmt: 0})
        return [new for stmt in block for new in replaced.get(stmt, [stmt])]

    def group(self, first: Load | Store, free: Block, following: Block) -> Group:
        """The accesses that take the elements between the first's, up to whatever they must not be moved across."""
        group: Group = {first: 0}
        step = self.strided[first].step
        for stmt in following:
            if len(group) == step or isinstance(stmt, Region) or orders_memory(stmt):
                break
            if not isinstance(stmt, Access) or stmt.access.tensor is not first.access.tensor:
                continue
            offset = self.offset(first, stmt) if stmt in free else None
            taken = list(group.values())
            if offset is not None and offset not in taken and all(abs(offset - other) < step for other in taken):
                assert isinstance(stmt, Load | Store)
                group[stmt] = offset
            elif not (isinstance(first, Load) and isinstance(stmt, Load)):
                break
        return {stmt: offset - min(group.values()) for stmt, offset in group.items()}

    def offset(self, first: Load | Store, other: Access) -> int | None:
        """How many elements after the first an access of the same kind starts, if that is less than a step."""
        if other not in self.strided or self.kind(first) != self.kind(other):
            return None
        if any(value.mutable for value in (*first.reads, *other.reads)):
            return None
        step, distance = self.strided[first].step, _difference(self.start(other), self.start(first))
        return next((n for n in range(1 - step, step) if self.ranges.divisor(distance - n) == 0), None)

    def kind(self, stmt: Stmt) -> tuple[object, ...]:
        common = type(stmt), stmt.stage, self.strided[stmt].step
        if isinstance(stmt, Load):
            return *common, stmt.name, stmt.fill and substitute(stmt.fill, self.originals)
        return *common, isinstance(stmt, Store) and stmt.add

    def start(self, stmt: Stmt) -> Expr:
        box = self.strided[stmt].box
        return box.origin[box.tensor.unit or 0]

    def whole_box(self, stmt: Stmt, offset: int) -> Box:
        """The box of which an access takes element `offset` first. An edge on one of its elements moves too."""
        (box, step), start = self.strided[stmt], self.start(stmt) - offset

        def moved(edge: Expr) -> Expr:
            earlier = wide(edge) - offset
            return earlier if self.ranges.divisor(earlier - wide(start)) % step == 0 else edge

        unit = box.tensor.unit
        windows = (Window(unit, moved(w.start), moved(w.stop)) if w.dimension == unit else w for w in box.windows)
        origin = (start if n == unit else at for n, at in enumerate(box.origin))
        return box.but(origin=tuple(origin), windows=tuple(windows))

    def is_same(self, box: Box, other: Box) -> bool:
        def is_equal(a: Expr, b: Expr) -> bool:
            if substitute(a, self.originals) == substitute(b, self.originals):
                return True
            return a.dtype.kind == b.dtype.kind == "int" and self.ranges.divisor(_difference(a, b)) == 0

        forms = [(each.dimensions, each.shape, [w.dimension for w in each.windows]) for each in (box, other)]
        return forms[0] == forms[1] and all(map(is_equal, box.expressions(), other.expressions()))

    def joined(self, group: Group) -> dict[Stmt, Block]:
        """What takes the place of each access, or nothing if they are better left alone."""
        first = next(iter(group))
        step = self.strided[first].step
        if len(group) < step:  # The box may then start earlier, where it is aligned.
            spare = step - max(group.values())
            start = self.start(first) - group[first]
            early = next((n for n in range(spare) if self.ranges.divisor(start - n) % step == 0), 0)
            group = {stmt: offset + early for stmt, offset in group.items()}
        box, *others = (self.whole_box(stmt, offset) for stmt, offset in group.items())
        if not all(self.is_same(box, other) for other in others):
            return {}
        if isinstance(first, Store):
            return _joined_stores(group, box) if len(group) == step else {}
        return _joined_loads(group, box, step) if len(group) == step or self.may_load_more(box, step) else {}

    def may_load_more(self, box: Box, step: int) -> bool:
        """Whether nothing writes the elements that are not wanted, and a vector holds several that are."""
        width = math.gcd(VECTOR_BYTES // box.tensor.dtype.bytes, box.size(box.tensor.unit or 0))
        return box.tensor not in self.stored and width > step and boxes.shifts(box, width, self.ranges) == (0,)


def _difference(a: Expr, b: Expr) -> Expr:
    """Where an index of i32 has wrapped, it is past the edge, as is the one just before it."""
    return a - b if a.dtype is b.dtype else wide(a) - wide(b)


def _joined_loads(group: Group, box: Box, step: int) -> dict[Stmt, Block]:
    first, axis = next(iter(group)), boxes.unit_axis(box) or 0
    whole = Value("", box.tensor.dtype, box.shape)
    replaced: dict[Stmt, Block] = {
        stmt: [Slice(stmt.writes[0], (whole,), axis, range(offset, box.shape[axis], step), **stmt.at)]
        for stmt, offset in group.items()
    }
    replaced[first].insert(0, first.but(target=whole, access=box))
    return replaced


def _joined_stores(group: Group, box: Box) -> dict[Stmt, Block]:
    *_, last = group
    axes: list[int | None] = list(range(len(box.shape)))
    new_axis = (boxes.unit_axis(box) or 0) + 1
    axes.insert(new_axis, None)
    replaced: dict[Stmt, Block] = {}
    parts = []
    for stmt in sorted(group, key=group.__getitem__):
        assert isinstance(stmt, Store)
        part = rearrange(stmt.value, tuple(axes))
        parts.append(Value("", part.dtype, part.shape))
        replaced[stmt] = [Assign(parts[-1], part, **stmt.at)]
    stacked = replace(parts[0], shape=tuple(len(parts) if n == new_axis else size for n, size in enumerate(part.shape)))
    whole = replace(stacked, shape=box.shape)
    replaced[last] += [
        Concatenate(stacked, tuple(parts), new_axis, **last.at),
        Reshape(whole, (stacked,), **last.at),
        last.but(access=box, value=whole),
    ]
    return replaced
