"""Puts a loop's stages in the schedule's order, and runs the lagged ones a trip late.

With order=("scores", lag("output"), "softmax"):

    for j in trips:                     scores(first); softmax(first)
        scores(j)                       for j in trips[1:]:
        softmax(j)          becomes         scores(j); output(j - 1); softmax(j)
        output(j)                       output(last)
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from turnout.dsl.ir.expressions import Expr, Value
from turnout.dsl.ir.statements import (
    Assign,
    Block,
    Declare,
    Loop,
    Stmt,
    Tensor,
    When,
    clone,
    each,
    orders_memory,
    reads,
    replace_values,
    transform,
    walk,
    writes,
)
from turnout.dsl.schedule import Lag
from turnout.lowering.analysis.slices import loaded_tensors, recomputable_part, written_tensors
from turnout.lowering.ir.launch import Launch
from turnout.lowering.passes.contracts import contract, holds_if_none
from turnout.lowering.passes.properties import BUFFERS_ASSIGNED, LAYOUTS_INFERRED


@dataclass
class _Part:
    """Neighbouring statements of one stage."""

    stage: str
    late: bool
    position: int
    body: Block

    @property
    def read(self) -> set[Value | Tensor]:
        return {*reads(self.body), *loaded_tensors(self.body)}

    @property
    def written(self) -> set[Value | Tensor]:
        return {*writes(self.body), *written_tensors(self.body)}


@holds_if_none("each loop works on its tiles in the schedule's order of stages")
def STAGES_ARE_IN_ORDER(launch: Launch) -> Iterator[Stmt]:
    stages = launch.schedule.stages
    for loop in each(Loop, launch.body):
        on_tiles = [stmt for stmt in loop.body if any(value.shape for value in stmt.writes)]
        positions = [stages.index(stmt.stage) for stmt in on_tiles if stmt.stage in stages]
        if not loop.stage and positions != sorted(positions):
            yield loop


@contract(needs=[BUFFERS_ASSIGNED, LAYOUTS_INFERRED], leaves=[STAGES_ARE_IN_ORDER])
def software_pipeline(launch: Launch) -> None:
    written = written_tensors(launch.body)

    def pipelined(loop: Stmt) -> Block | None:
        if not isinstance(loop, Loop) or loop.stage:
            return None
        scalars = recomputable_part(loop.body, written)  # Each copy of the body works these out for its own trip.
        rest = [stmt for stmt in loop.body if stmt not in scalars]
        if not any(stmt.stage in launch.schedule.stages for stmt in rest):
            return None
        if loop.condition or any(map(orders_memory, walk(loop.body))):
            raise launch.refuse(
                "the schedule orders this loop's stages, so the loop can neither end early, nor signal or wait",
                loop.source,
            )
        parts = _parts(launch, rest)
        _check_dependencies(launch, parts)
        parts.sort(key=lambda part: part.position)
        if not any(part.late for part in parts):
            return [loop.but(body=scalars + [stmt for part in parts for stmt in part.body])]
        return _peel(loop, scalars, parts, _carry(launch, parts))

    launch.body = transform(launch.body, pipelined)


def _parts(launch: Launch, body: Block) -> list[_Part]:
    parts, plan = [], launch.schedule
    for stage, group in itertools.groupby(body, key=lambda stmt: stmt.stage):
        statements = list(group)
        if stage is None or stage not in plan.stages:
            where = "outside any tn.stage" if stage is None else f"in stage {stage!r}, which the order leaves out"
            raise launch.refuse(
                f"the schedule orders this loop's stages, but this line is {where}", statements[0].source
            )
        position = plan.stages.index(stage)
        parts.append(_Part(stage, isinstance(plan.order[position], Lag), position, statements))
    return parts


def _check_dependencies(launch: Launch, parts: list[_Part]) -> None:
    """Parts that touch the same thing must keep their order, within a trip and from one trip to the next."""
    local = {value for part in parts for stmt in part.body for value in stmt.defines}
    for first, second in itertools.combinations(parts, 2):
        touched = (first.written & (second.read | second.written)) | (first.read & second.written)
        if (first.late, first.position) > (second.late, second.position):
            early, late, trip = second, first, "the same trip's"
        elif (second.late, second.position) > (first.late + 1, first.position):
            early, late, trip, touched = first, second, "the previous trip's", touched - local
        else:
            continue
        if touched:
            name = max(item.name for item in touched)
            what = f"`{name}`" if name else "a value"
            raise launch.refuse(
                f"the schedule's order runs stage {early.stage!r} before {trip} stage {late.stage!r} "
                f"({late.body[0].source}), but it depends on that stage through {what}",
                early.body[0].source,
            )


def _carry(launch: Launch, parts: list[_Part]) -> Block:
    """Hands each value that a late stage takes from an early one over in a variable. Returns the declarations."""
    declarations: Block = []
    for value in [value for part in parts if not part.late for stmt in part.body for value in stmt.defines]:
        users = [part for part in parts if part.late and value in part.read | part.written]
        if not users:
            continue
        writers = [part for part in parts if not part.late and value in part.written]
        if value.shared:
            raise launch.refuse(
                f"{value.name!r} is put in shared memory in stage {writers[0].stage!r}, and stage {users[0].stage!r} "
                "would read it a trip late. Move its tn.load or tn.shared into the stage that reads it",
                users[0].body[0].source,
            )
        carried = replace(value, mutable=True)
        declarations.append(Declare(carried, source=writers[0].body[0].source))
        if writers[0].position > users[-1].position:  # The last trip's value is spent before this trip's is made.
            for part in parts:
                kept = [stmt for stmt in part.body if not (isinstance(stmt, Declare) and stmt.target is value)]
                part.body = replace_values(kept, {value: carried})
        else:
            for part in users:
                part.body = replace_values(part.body, {value: carried})
            parts.append(_Part(writers[-1].stage, False, parts[-1].position, [Assign(carried, value)]))
    return declarations


def _peel(loop: Loop, scalars: Block, parts: list[_Part], declarations: Block) -> Block:
    """The early stages of the first trip, the steady loop, and the late stages of the last trip."""

    def index(expr: Expr, name: str) -> Assign:
        return Assign(replace(loop.target, name=f"{loop.target.name or 'index'}_{name}"), expr, source=loop.source)

    def alone(late: bool, trip: Assign) -> Block:
        body = scalars + [stmt for part in parts if part.late == late for stmt in part.body]
        return [trip, *clone(body, {loop.target: trip.target})]

    first, last = (loop.stop - 1, loop.start) if loop.reverse else (loop.start, loop.stop - 1)
    previous = index(loop.target + (1 if loop.reverse else -1), "previous")
    behind: dict[Value, Expr] = {value: replace(value) for value in writes(scalars)}
    behind[loop.target] = previous.target
    body = [*scalars, previous, *clone(scalars, behind)]
    for part in parts:
        body += replace_values(part.body, behind) if part.late else part.body
    steady = loop.but(stop=loop.stop - 1, body=body) if loop.reverse else loop.but(start=loop.start + 1, body=body)
    whole = [*declarations, *alone(False, index(first, "first")), steady, *alone(True, index(last, "last"))]
    return [When(loop.start < loop.stop, body=whole, source=loop.source)]
