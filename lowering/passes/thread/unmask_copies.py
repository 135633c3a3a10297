"""Gives a GEMM's main loop a twin whose copies test no edge, for the trips in which every box is whole.

Masks cost two instructions for each cp.async, an eighth of such a loop. So the twin runs first, and the loop itself
is left with the last few trips, or with all of them in a work item at an edge:

    seam = stop - depth  if the boxes are whole both at start and at seam - 1, else start
    for step in loop(start, seam): copies with no masks
    for step in loop(seam, stop):  copies with masks

A loop that does arithmetic on tiles is left alone, since its masks are a small part of it and its twin would be long.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from turnout.dsl.dtypes import boolean, i32
from turnout.dsl.ir.dependencies import definitions, depends_on
from turnout.dsl.ir.expressions import TRUE, Apply, Expr, Value, apply, values_in, wide
from turnout.dsl.ir.statements import Assign, Block, Declare, Loop, Stmt, clone, each, replace_values, transform
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.pipelines import AdvanceSlot, Bind, Fill
from turnout.lowering.ir.products import Fetch, Mma
from turnout.lowering.ir.sync import AwaitCopies, BlockBarrier, Commit
from turnout.lowering.ir.values import SlotOffset
from turnout.lowering.layouts.global_addresses import GlobalAddresses
from turnout.lowering.passes.contracts import contract, holds_if_none
from turnout.lowering.passes.properties import COPIES_PIPELINED, LOOPS_ARE_FLAT

_OF_A_GEMM = (Declare, Fill, Commit, AwaitCopies, BlockBarrier, Bind, Fetch, Mma)


@holds_if_none("a GEMM's loop has a twin with no masks")
def GEMMS_ARE_TWINNED(launch: Launch) -> Iterator[Stmt]:
    if not any(fill.is_whole for fill in each(Fill, launch.body)):
        yield from (loop for loop in each(Loop, launch.body) if _twinned(launch, loop))


@contract(needs=[COPIES_PIPELINED, LOOPS_ARE_FLAT], leaves=[GEMMS_ARE_TWINNED])
def unmask_copies(launch: Launch) -> None:
    launch.body = transform(launch.body, lambda stmt: _twinned(launch, stmt))


def _twinned(launch: Launch, stmt: Stmt) -> Block | None:
    if isinstance(stmt, Loop) and _is_a_gemm(stmt) and _boxes_move_steadily(launch, stmt):
        return _with_twin(launch, stmt)
    return None


def _fills(loop: Loop) -> list[Fill]:
    return [stmt for stmt in loop.body if isinstance(stmt, Fill)]


def _is_a_gemm(loop: Loop) -> bool:
    others = (stmt for stmt in loop.body if not isinstance(stmt, _OF_A_GEMM))
    are_scalars = all(isinstance(stmt, Assign) and not stmt.target.shape for stmt in others)
    fills = _fills(loop)
    is_plain = not loop.reverse and loop.condition is None
    return (
        is_plain and are_scalars and bool(fills) and all(fill.steady for fill in fills) and bool(each(Mma, loop.body))
    )


def _boxes_move_steadily(launch: Launch, loop: Loop) -> bool:
    """Whether each box moves by its own size in each trip. If it is whole in two trips, it then is between them."""
    (other,) = clone([loop])
    assert isinstance(other, Loop)
    ranges = replace(launch, body=[*launch.body, other]).ranges()
    trips = wide(loop.target) - wide(other.target)
    for fill, others in zip(_fills(loop), _fills(other)):
        box = fill.box
        edges = [box.inside, *(edge for window in box.windows for edge in (window.start, window.stop))]
        if box.tensor.unit is None or box.origin[box.tensor.unit].shape or any(_changes(loop, edge) for edge in edges):
            return False
        for n, (here, there) in enumerate(zip(box.origin, others.box.origin)):
            if _changes(loop, here) and (here.shape or ranges.divisor(wide(here) - wide(there) - trips * box.size(n))):
                return False
    return True


def _changes(loop: Loop, expr: Expr) -> bool:
    return any(value is loop.target or value.mutable for value in depends_on(values_in(expr), definitions(loop.body)))


def _with_twin(launch: Launch, loop: Loop) -> Block | None:
    in_tensor, defined = GlobalAddresses(launch), definitions(loop.body)
    whole: Expr = TRUE
    for fill in _fills(loop):
        whole &= fill.wanted & in_tensor.is_whole(fill.box)
    needed = depends_on(values_in(whole), defined)
    bounds = [*values_in(loop.start), *values_in(loop.stop)]
    if whole.shape or any(value.mutable for value in [*needed, *bounds]):
        return None
    test = [*(stmt for value, stmt in defined.items() if value in needed), Assign(Value("is_whole", boolean), whole)]

    # The copies run up to `depth - 1` trips ahead, and the very last box may be cut short.
    end = loop.stop - max(fill.buffer.depth for fill in _fills(loop))
    at_first, at_last = (clone(test, {loop.target: index}) for index in (loop.start, end - 1))
    is_long = (loop.start < end) & (end < loop.stop)  # The second fails if `end` wrapped.
    suits = is_long & at_first[-1].writes[0] & at_last[-1].writes[0]
    seam = Assign(Value("seam", i32), apply("where", suits, end, loop.start))

    unmasked = [stmt.but(wanted=TRUE, is_whole=True) if isinstance(stmt, Fill) else stmt for stmt in loop.body]
    twin = clone(_with_slots_in_bytes(loop.but(stop=apply("min", seam.target, loop.stop), body=unmasked)))
    scalars = [stmt.but(**loop.at) for stmt in [*at_first, *at_last, seam]]
    return [*scalars, *twin, loop.but(start=apply("max", seam.target, loop.start))]


def _with_slots_in_bytes(loop: Loop) -> Block:
    """ldmatrix can add a uniform register to its address for free, but only one that already counts bytes."""
    unit = math.gcd(*(fill.buffer.slot_bytes for fill in _fills(loop)))
    variables = [stmt.target for stmt in each(AdvanceSlot, loop.body)]
    numbering = [stmt for stmt in each(Assign, loop.body) if any(slot in stmt.reads for slot in variables)]
    offsets = {
        stmt.target: SlotOffset(f"{stmt.target.name}_offset", i32, (), stmt.target.mutable) for stmt in numbering
    }

    def in_bytes(expr: Expr) -> Expr:
        """Each number in such a statement is a slot's, or the step between two."""
        if isinstance(expr, Apply):
            return apply(expr.op, *map(in_bytes, expr.args))
        return offsets[expr] if isinstance(expr, Value) else expr * unit

    body = [
        stmt.but(target=offsets[stmt.target], value=in_bytes(stmt.value)) if stmt in numbering else stmt
        for stmt in loop.body
    ]
    numbers: dict[Value, Expr] = {slot: offset // unit for slot, offset in offsets.items()}
    before = [stmt for slot in variables for stmt in (Declare(offsets[slot]), Assign(offsets[slot], slot * unit))]
    return [*before, loop.but(body=replace_values(body, numbers)), *(Assign(slot, numbers[slot]) for slot in variables)]
