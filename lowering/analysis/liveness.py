"""Which register tiles hold a value that a later statement may read."""

from turnout.dsl.ir.statements import Block, Region, Stmt, When
from turnout.lowering.ir.values import Registers

Live = frozenset[Registers]


def live_after_each(block: Block, at_end: Live) -> dict[Stmt, Live]:
    """For each statement of a block, the tiles that are live once it has run."""
    found, live = {}, at_end
    for stmt in reversed(block):
        found[stmt] = live
        live = live_before(stmt, live)
    return found


def live_before(stmt: Stmt, after: Live) -> Live:
    read = frozenset(value for value in stmt.reads if isinstance(value, Registers))
    if isinstance(stmt, Region):  # Its body may not run, so it ends no tile's life.
        return after | read | _read_first(stmt.body)
    return after.difference(stmt.writes) | read


def live_at_end_of(region: Region, after: Live) -> Live:
    """At the end of a region's body, given what is live after the region. Any but a branch may go round again."""
    return after if isinstance(region, When) else after | _read_first(region.body)


def _read_first(block: Block) -> Live:
    """The tiles that a block may read before it writes them."""
    live = Live()
    for stmt in reversed(block):
        live = live_before(stmt, live)
    return live
