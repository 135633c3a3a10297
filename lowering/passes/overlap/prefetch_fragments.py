"""In a loop with one meeting, keeps ldmatrix a step ahead of mma.sync, across the barrier and the back edge too.

    meet; fill; F0 M0 F1 M1 F2 M2      becomes      meet; F0;  then each trip:  F1; fill; M0 F2 M1; meet; F0; M2

The last step's products then hide the wait, the barrier and the next trip's first fetch.
"""

from turnout.dsl.ir.statements import Assign, Block, Declare, Loop, Stmt, clone, each, reads, transform
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.machine import AwaitCopies, Barrier, Bind, Commit, Fetch, Mma, Shared


def prefetch_fragments(launch: Launch) -> None:
    launch.body = transform(launch.body, lambda stmt: _skewed(stmt) if isinstance(stmt, Loop) else None)


def _skewed(loop: Loop) -> Block | None:
    body = loop.body
    meeting = [stmt for stmt in body if isinstance(stmt, AwaitCopies | Barrier)]
    binds, products = each(Bind, body), [stmt for stmt in body if isinstance(stmt, Mma)]
    if meeting != body[:2] or len(binds) != 1 or not products or not products[-1].step:
        return None
    (bind,) = binds
    if not all(isinstance(tile, Shared) and tile.buffer.pipelined and tile.buffer.depth > 1 for tile in bind.target):
        return None
    users = [stmt for stmt in body if not reads([stmt]).isdisjoint(bind.target)]
    first = [stmt for stmt in body[: body.index(products[0])] if stmt in users]
    if not first or not all(isinstance(stmt, Fetch) for stmt in users):
        return None
    if body.index(users[-1]) > body.index(products[-1]):
        return None

    fragments = {value for fetch in first for value in fetch.writes}
    declarations: Block = [stmt for stmt in body if isinstance(stmt, Declare) and stmt.target in fragments]
    slot = next(stmt for stmt in body if isinstance(stmt, Assign) and stmt.target is bind.slot)
    advance = body[-1]
    start_trip = [*meeting, slot, bind, *first]
    rest = [stmt for stmt in body[:-1] if stmt not in (*meeting, *declarations, *first)]

    commit = next(n for n, stmt in enumerate(rest) if isinstance(stmt, Commit))
    fills, rest = rest[: commit + 1], rest[commit + 1 :]
    skewed: Block = []
    held: Stmt | None = None  # An mma.sync step waits here for the next step's fetches.
    for stmt in rest:
        if held and not isinstance(stmt, Fetch):
            skewed, fills, held = [*skewed, *fills, held], [], None
        if stmt is products[-1]:
            skewed += [advance, *clone(start_trip), stmt]
        elif isinstance(stmt, Mma):
            held = stmt
        else:
            skewed.append(stmt)
    return [*declarations, *clone(start_trip), loop.but(body=skewed)]
