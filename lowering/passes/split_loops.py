"""Compiles a loop once for each side of a `tn.when(..., split=True)`, so that neither copy has the branch.

It runs after pipelining, which therefore does not drain at the seam.
"""

from dataclasses import replace

from turnout.dsl.ir.expressions import Apply, Expr, Value, apply, as_expr, substitute, values_in
from turnout.dsl.ir.statements import Block, Loop, Stmt, When, clone, each, transform, writes
from turnout.lowering.facts import Facts
from turnout.lowering.launch import Launch


def check_splits(launch: Launch) -> None:
    """Runs before rotation, while each branch is still inside its loop."""
    facts = launch.facts()
    served = {branch.condition for loop in each(Loop, launch.body) for branch, _, _ in _branches(loop, facts)}
    for branch in each(When, launch.body):
        if branch.split and branch.condition not in served:
            raise launch.refuse(
                "split=True needs one comparison (<, <=, > or >=) of an enclosing tn.loop's index with a bound "
                "that is fixed before that loop",
                branch.source,
            )


def split_loops(launch: Launch) -> None:
    def split(loop: Stmt) -> Block | None:
        if not isinstance(loop, Loop) or not any(branch.split for branch in each(When, loop.body)):
            return None
        facts = replace(launch, body=[*launch.body, loop]).facts()
        found = _branches(loop, facts)
        if not found:
            return None
        branch, seam, holds_above = found[0]
        sides = []
        for above in (False, True):
            bounds = {"start": apply("max", loop.start, seam)} if above else {"stop": apply("min", loop.stop, seam)}
            side = loop.but(body=_decided(loop.body, branch, above == holds_above), **bounds)
            (copy,) = clone([side])
            sides.append(split(copy) or [copy])
        low, high = sides
        return high + low if loop.reverse else low + high

    launch.body = transform(launch.body, split)


def _decided(body: Block, branch: When, holds: bool) -> Block:
    def resolved(stmt: Stmt) -> Block | None:
        same = isinstance(stmt, When) and stmt.split and stmt.condition == branch.condition
        return stmt.body * holds if isinstance(stmt, When) and same else None

    return transform(body, resolved)


def _branches(loop: Loop, facts: Facts) -> list[tuple[When, Expr, bool]]:
    """The branches that split this loop, the first index above each one's seam, and whether it holds there."""
    inside, found = writes(loop.body), []
    for branch in each(When, loop.body):
        condition = _expanded(branch.condition, inside, facts) if branch.split else None
        if not (isinstance(condition, Apply) and condition.op in ("lt", "le", "gt", "ge")):
            continue
        if condition.args[0].dtype.kind != "int" or any(v in inside or v.mutable for v in values_in(condition)):
            continue
        low, high = condition.args if condition.op in ("lt", "le") else condition.args[::-1]
        slack = high - low - int(condition.op in ("lt", "gt"))  # The condition is slack >= 0.
        at_zero = substitute(slack, {loop.target: as_expr(0)})
        for sign in (1, -1):
            if facts.divisor(slack - at_zero - loop.target * sign) == 0:
                found.append((branch, 0 - at_zero if sign > 0 else at_zero + 1, sign > 0))
    return found


def _expanded(expr: Expr, inside: set[Value], facts: Facts) -> Expr:
    """Writes a scalar in terms of what the loop's body does not define."""
    local = [value for value in values_in(expr) if value in inside and value in facts.definitions]
    return substitute(expr, {value: _expanded(facts.definitions[value], inside, facts) for value in local})
