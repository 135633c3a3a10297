"""Lets a warp skip `x *= factor` when all its factors are 1, in the stages that the schedule names."""

from turnout.dsl.dtypes import boolean
from turnout.dsl.ir.expressions import Apply, Value, apply
from turnout.dsl.ir.statements import Assign, Block, Stmt, When, transform, walk
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.machine import Commit, Registers, Vote


def skip_if_one(launch: Launch) -> None:
    served: set[str | None] = set()

    def guarded(stmt: Stmt) -> Block | None:
        match stmt:
            case Assign(target=target, value=Apply(op="mul" | "rounded_mul", args=args)) if (
                stmt.stage in launch.schedule.skip_if_one
            ):
                factors = [arg for arg in args if arg is not target]
            case _:
                return None
        if len(factors) != 1 or not isinstance(target, Registers):
            return None
        served.add(stmt.stage)
        (factor,) = factors
        shape = factor.shape or (1,) * len(target.shape)
        spreads = launch.threads.projected(target.spreads, shape)
        differs, needed = Registers("differs", boolean, shape, spreads=spreads), Value("needed", boolean)
        # Among mma.sync, ptxas would predicate the multiplies, and they would still be issued. It keeps a branch
        # that holds a commit, and an empty group changes nothing.
        keep_branch = [Commit()] * (not launch.wgmma)
        return [
            Assign(differs, apply("ne", factor, 1), **stmt.at),
            Vote(needed, differs, **stmt.at),
            When(needed, body=[stmt, *keep_branch], **stmt.at),
        ]

    launch.body = transform(launch.body, guarded)
    for stmt in walk(launch.body):
        if stmt.stage in launch.schedule.skip_if_one and stmt.stage not in served:
            raise launch.refuse(f"skip_if_one names stage {stmt.stage!r}, which has no `x *= factor`", stmt.source)
