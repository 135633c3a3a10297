"""Rounds up the sizes of tiles that the threads do not divide.

Threads share an axis only in equal parts, so each of them would hold all of a tile of 5 x 100, and work on all of it.
As 6 x 128 it gives each of 96 threads eight values. What is added lies past an edge for every access, and takes no part
in reductions and scans. A slice, a reshape or a concatenation goes by the sizes that its tiles had.

A size is rounded up wherever it stands in the launch, so tiles that broadcast together still do.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from turnout.dsl.dtypes import i32
from turnout.dsl.ir.expressions import Apply, Const, Expr, Shape, Value, apply, const, iota, rewrite, wide
from turnout.dsl.ir.regroups import Lookup, Partner, Regroup, Slice
from turnout.dsl.ir.statements import (
    Access,
    Assign,
    Block,
    Box,
    Fold,
    Load,
    Matmul,
    Print,
    Reduce,
    Scan,
    Share,
    Stated,
    Stmt,
    Window,
    replace_values,
    transform,
    walk,
)
from turnout.dsl.operations import integer_range
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.values import round_up
from turnout.lowering.layouts.axis_layouts import USUAL_RUN
from turnout.lowering.layouts.axis_links import FEW_VALUES, untouched_axes
from turnout.lowering.passes.contracts import contract, holds_if_none
from turnout.lowering.passes.properties import ONE_LOOP_OF_WORK

MOST_ROUNDS = 8  # Each serves one shape, and what suits one may not suit the last.


@holds_if_none("no tile would give each thread half as many values if it were larger")
def TILES_ARE_SHARED_OUT(launch: Launch) -> Iterator[Stmt]:
    sizes = _rounded_sizes(launch)
    return (stmt for stmt in walk(launch.body) if any(size in sizes for tile in stmt.defines for size in tile.shape))


@contract(needs=[ONE_LOOP_OF_WORK], leaves=[TILES_ARE_SHARED_OUT])
def pad_tiles(launch: Launch) -> None:
    for _ in range(MOST_ROUNDS):
        if not (sizes := _rounded_sizes(launch)):
            return
        launch.body = _Padder(sizes).block(launch.body)


def _rounded_sizes(launch: Launch) -> dict[int, int]:
    """New sizes for the tile that would gain most from them, if any would."""
    shapes = {tile.shape for stmt in walk(launch.body) for tile in stmt.defines if tile.shape}
    counts = {shape: _values_of_a_thread(launch, shape) for shape in shapes}
    fixed = {1} | {size for stmt in walk(launch.body) for size in _fixed_sizes(launch, stmt)}
    for shape in sorted(shapes, key=lambda shape: (-counts[shape], shape)):
        if counts[shape] <= FEW_VALUES or counts[shape] * launch.threads.count < 2 * math.prod(shape):
            continue
        free = sorted(set(shape) - fixed)
        choices = [dict(zip(free, sizes)) for sizes in itertools.product(*(_roundings(launch, size) for size in free))]
        costs = [(_values_of_a_thread(launch, _padded(shape, each)), sum(each.values())) for each in choices]
        if 2 * min(costs)[0] <= counts[shape]:
            return {size: new for size, new in choices[costs.index(min(costs))].items() if new != size}
    return {}


def _roundings(launch: Launch, size: int) -> set[int]:
    """Multiples of the warps' odd factor, and of that and of powers of two, that are less than twice the size."""
    odd = math.prod(radix for radix in launch.threads.radices if radix != 2)
    multiples = (factor << bit for factor in (1, odd) for bit in range(size.bit_length() + 1))
    return {rounded for multiple in multiples if (rounded := round_up(size, multiple)) < 2 * size}


def _values_of_a_thread(launch: Launch, shape: Shape) -> int:
    layouts = launch.threads.coalesced(shape, {len(shape) - 1: USUAL_RUN}, [frozenset()] * len(shape))
    return math.prod(along.count for along in layouts.values())


def _fixed_sizes(launch: Launch, stmt: Stmt) -> Shape:
    """The sizes that are a part of what a statement means, or of what the schedule says."""
    shapes = [tile.shape for tile in (*stmt.reads, *stmt.writes)]
    match stmt:
        case Load(name=name) | Share(name=name) if name in launch.schedule.layouts:
            return stmt.target.shape
        case Matmul() | Print() | Stated():
            return tuple(itertools.chain(*shapes))
        case Regroup() if launch.schedule.blocks > 1:  # Its elements could not pass from one block to another.
            return tuple(itertools.chain(*shapes))
        case Partner(axis=axis):
            return (stmt.target.shape[axis],)
    return ()


def _padded(shape: Shape, sizes: dict[int, int]) -> Shape:
    return tuple(sizes.get(size, size) for size in shape)


class _Padder:
    def __init__(self, sizes: dict[int, int]) -> None:
        self.sizes = sizes

    def block(self, block: Block) -> Block:
        """Masks what will be added, by each axis's present size, and then gives every tile its new shape."""
        block = transform(block, self.masked)
        tiles = [tile for stmt in walk(block) for tile in stmt.defines if tile.shape]
        block = replace_values(block, {tile: replace(tile, shape=_padded(tile.shape, self.sizes)) for tile in tiles})
        return transform(block, lambda stmt: [stmt.map(lambda expr: rewrite(expr, self.longer))])

    def longer(self, expr: Expr) -> Expr:
        if isinstance(expr, Apply) and expr.op == "iota":
            return replace(expr, shape=_padded(expr.shape, self.sizes))
        return expr

    def masked(self, stmt: Stmt) -> Block | None:
        before: Block = []

        def named(expr: Expr, shape: Shape) -> Value:
            before.append(Assign(value := Value("", expr.dtype, shape), expr, **stmt.at))
            return value

        match stmt:
            case Access(access=box):
                box = self.with_edges(box)
                origin = [named(at, at.shape) if isinstance(at, Apply) else at for at in box.origin]
                stmt = stmt.but(access=box.but(origin=tuple(origin)))
            case Reduce(value=value, axis=axis) if value.shape[axis] in self.sizes:
                real = apply("where", _is_real(value.shape, axis), value, _neutral(stmt))
                stmt = stmt.but(value=named(real, value.shape))
            case Scan(values=(first, *_), axis=axis) if first.shape[axis] in self.sizes:
                if stmt.reverse or isinstance(stmt, Fold):  # Going forward, a scan meets the padding last.
                    flags = named(apply("where", _is_real(first.shape, axis), 1, 0), first.shape)
                    stmt = _passing_over(stmt, flags)
            case Lookup():
                indices = list(stmt.indices)
                for axis, (index, size) in enumerate(zip(indices, stmt.tile.shape)):
                    if size in self.sizes and isinstance(index, Expr):  # An index of -1 is past the edge.
                        indices[axis] = named(apply("where", index < size, index, -1), index.shape)
                stmt = stmt.but(indices=tuple(indices))
            case Regroup() if not stmt.unpadded:
                stmt = self.regrouped(stmt)
        return [*before, stmt] if before or isinstance(stmt, Access | Regroup) else None

    def regrouped(self, stmt: Regroup) -> Regroup:
        """The same statement if it means the same for the larger tiles, since its elements may then stay in place."""
        new_shape, *shapes = stmt.shapes
        if isinstance(stmt, Slice):
            count, size = _padded((new_shape[stmt.axis], shapes[0][stmt.axis]), self.sizes)
            longer = range(stmt.taken.start, stmt.taken.start + count * stmt.taken.step, stmt.taken.step)
            return stmt.but(taken=longer) if longer[-1] in range(size) else stmt.but(unpadded=stmt.shapes)
        new_axes, axes = ({pair[side] for pair in untouched_axes(stmt)} for side in (0, 1))
        cut = [size for axis, size in enumerate(new_shape) if axis not in new_axes]
        cut += [size for shape in shapes for axis, size in enumerate(shape) if axis not in axes]
        return stmt if self.sizes.keys().isdisjoint(cut) else stmt.but(unpadded=stmt.shapes)

    def with_edges(self, box: Box) -> Box:
        origin, windows = list(box.origin), list(box.windows)
        for axis, (dimension, size) in enumerate(zip(box.dimensions, box.shape)):
            if size in self.sizes and dimension is not None:
                windows.append(Window(dimension, origin[dimension], wide(origin[dimension]) + size))
            elif size in self.sizes:  # An index of -1 is past the edge.
                gathered = [n for n in range(len(origin)) if n not in box.dimensions]
                n = max(gathered, key=lambda n: len(origin[n].shape))
                origin[n] = apply("where", _is_real(box.shape, axis), origin[n], -1)
        return box.but(origin=tuple(origin), windows=tuple(windows), shape=_padded(box.shape, self.sizes))


def _is_real(shape: Shape, axis: int) -> Expr:
    return iota(shape, axis) < shape[axis]


def _neutral(stmt: Reduce) -> Const:
    dtype = stmt.value.dtype
    least, most = (-math.inf, math.inf) if dtype.kind == "float" else (integer_range(dtype)[n] for n in (0, -1))
    return const({"add": -0.0, "max": least, "min": most}[stmt.op.removesuffix("_nan")], dtype)


def _passing_over(scan: Scan, flags: Value) -> Scan:
    """The user's function has no known neutral element. So one more tile is scanned, which says what is real."""
    count = len(scan.values)

    def operand(number: int, like: Expr) -> Expr:
        return Apply("operand", (), like.dtype, (), number)

    def renumbered(expr: Expr) -> Expr:
        match expr:
            case Apply(op="operand", detail=int(number)) if number >= count:
                return operand(number + 1, expr)
        return expr

    has_earlier, has_later = operand(count, flags), operand(2 * count + 1, flags)
    combine = []
    for n, result in enumerate(scan.combine):
        with_earlier = apply("where", has_later > 0, rewrite(result, renumbered), operand(n, result))
        combine.append(apply("where", has_earlier > 0, with_earlier, operand(count + 1 + n, result)))
    return scan.but(
        target=(*scan.target, Value("", i32, scan.target[0].shape)),
        values=(*scan.values, flags),
        combine=(*combine, has_earlier | has_later),
    )
