"""Keeps ldmatrix one step ahead of mma.sync, across the barrier and from one trip to the next, as CUTLASS's GEMM does.

With Fn for the fetches of step n, and Mn for its products, a loop with one sync point

    each trip:  sync; refill; F0 M0 F1 M1 F2 M2

becomes

    sync; F0;  then each trip:  F1; refill; M0 F2 M1; sync; F0; M2

The last step's products then hide the wait, the barrier and the next trip's first fetches. No later pass needs to know
the parts that `pipeline_cp_async` marked out, so this one dissolves them in every loop.
"""

from dataclasses import dataclass

from turnout.dsl.ir.statements import Block, Declare, Loop, Stmt, clone, each, reads, transform, writes
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.pipelines import AdvanceSlot, Bind, Refill, SyncPoint
from turnout.lowering.ir.products import Fetch, Mma
from turnout.lowering.ir.sync import AwaitCopies, Barrier
from turnout.lowering.passes.contracts import contract
from turnout.lowering.passes.properties import COPIES_PIPELINED, LOOPS_ARE_FLAT, PRODUCTS_EXPANDED


@dataclass(frozen=True)
class _Trip:
    """The parts of a loop's body that move."""

    sync: SyncPoint
    refill: Refill
    advance: AdvanceSlot
    slot: Stmt
    bind: Bind
    first_fetches: Block
    last_product: Mma


@contract(needs=[COPIES_PIPELINED, PRODUCTS_EXPANDED], leaves=[LOOPS_ARE_FLAT])
def prefetch_fragments(launch: Launch) -> None:
    def rewritten(stmt: Stmt) -> Block | None:
        if not isinstance(stmt, Loop):
            return None
        trip = _as_trip(stmt.body)
        return transform(_skewed(stmt, trip) if trip else [stmt], _dissolved)

    launch.body = transform(launch.body, rewritten)


def _dissolved(stmt: Stmt) -> Block | None:
    return stmt.body if isinstance(stmt, SyncPoint | Refill) else None


def _as_trip(body: Block) -> _Trip | None:
    """The body's parts, if it has one pipeline of several slots, which only mma.sync reads, in several steps."""
    match [stmt for stmt in body if isinstance(stmt, SyncPoint | Refill | AdvanceSlot | AwaitCopies | Barrier)]:
        case [SyncPoint() as sync, Refill() as refill, AdvanceSlot() as advance]:
            binds = each(Bind, body)
        case _:
            return None
    products = [stmt for stmt in body if isinstance(stmt, Mma)]
    if len(binds) != 1 or not products or products[-1].step == 0:
        return None
    (bind,) = binds
    users = [stmt for stmt in body if not reads([stmt]).isdisjoint(bind.target)]
    if not all(isinstance(stmt, Fetch) for stmt in users) or body.index(users[-1]) > body.index(products[-1]):
        return None
    first_fetches = [stmt for stmt in body[: body.index(products[0])] if stmt in users]
    if not first_fetches:
        return None
    slot = next(stmt for stmt in body if bind.slot in stmt.defines)
    return _Trip(sync, refill, advance, slot, bind, first_fetches, products[-1])


def _skewed(loop: Loop, trip: _Trip) -> Block:
    fragments = writes(trip.first_fetches)
    declarations: Block = [stmt for stmt in loop.body if isinstance(stmt, Declare) and stmt.target in fragments]
    start = [trip.sync, trip.slot, trip.bind, *trip.first_fetches]
    moved = {trip.sync, trip.refill, trip.advance, *declarations, *trip.first_fetches}

    body: Block = []
    refill: Block = [trip.refill]
    held: Mma | None = None  # A step's products wait here until the next step's fetches have been issued.
    for stmt in loop.body:
        if stmt in moved:
            continue
        if held and not isinstance(stmt, Fetch):
            body += [*refill, held]
            refill, held = [], None
        if stmt is trip.last_product:
            body += [trip.advance, *clone(start), stmt]
        elif isinstance(stmt, Mma):
            held = stmt
        else:
            body.append(stmt)
    return [*declarations, *clone(start), loop.but(body=body)]
