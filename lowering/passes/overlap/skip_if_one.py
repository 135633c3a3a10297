"""Lets a warp skip `x *= factor` when all its factors are 1, in the stages that the schedule names."""

from collections.abc import Iterator

from turnout.dsl.dtypes import boolean
from turnout.dsl.ir.expressions import Apply, Expr, Value, apply
from turnout.dsl.ir.statements import Assign, Block, Stmt, When, each, transform, walk
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.sync import Commit
from turnout.lowering.ir.tiles import Vote
from turnout.lowering.ir.values import Registers, layouts_of
from turnout.lowering.passes.contracts import contract, holds_if_none
from turnout.lowering.passes.properties import LAYOUTS_INFERRED


@holds_if_none("each scaling in those stages stands in a branch")
def SCALINGS_ARE_GUARDED(launch: Launch) -> Iterator[Stmt]:
    guarded = {stmt for branch in each(When, launch.body) for stmt in branch.body}
    return (stmt for stmt in walk(launch.body) if _factor(launch, stmt) and stmt not in guarded)


@contract(needs=[LAYOUTS_INFERRED], leaves=[SCALINGS_ARE_GUARDED])
def skip_if_one(launch: Launch) -> None:
    served: set[str | None] = set()

    def guarded(stmt: Stmt) -> Block | None:
        factor = _factor(launch, stmt)
        if factor is None:
            return None
        (target,) = stmt.writes
        served.add(stmt.stage)
        shape = factor.shape or (1,) * len(target.shape)
        axis_layouts = launch.threads.projected(layouts_of(target), shape)
        differs, needed = Registers("differs", boolean, shape, axis_layouts=axis_layouts), Value("needed", boolean)
        # Among mma.sync, ptxas would predicate the multiplies, and they would still be issued. It keeps a branch
        # that holds a commit, and an empty group changes nothing.
        keep_branch = [] if launch.has_asynchronous_products else [Commit(keeps_a_branch=True)]
        return [
            Assign(differs, apply("ne", factor, 1), **stmt.at),
            Vote(needed, differs, **stmt.at),
            When(needed, body=[stmt, *keep_branch], **stmt.at),
        ]

    launch.body = transform(launch.body, guarded)
    for stmt in walk(launch.body):
        if stmt.stage in launch.schedule.skip_if_one and stmt.stage not in served:
            raise launch.refuse(f"skip_if_one names stage {stmt.stage!r}, which has no `x *= factor`", stmt.source)


def _factor(launch: Launch, stmt: Stmt) -> Expr | None:
    """The factor, if the statement is `x *= factor` on a tile, in one of the stages."""
    if stmt.stage not in launch.schedule.skip_if_one:
        return None
    match stmt:
        case Assign(target=Registers() as target, value=Apply(op="mul" | "rounded_mul", args=args)):
            factors = [arg for arg in args if arg is not target]
            return factors[0] if len(factors) == 1 else None
    return None
