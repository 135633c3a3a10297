"""What fences and strong accesses mean for other blocks. The strong ones are `atom`, `red`, and an `ld` or `st` with an
order or `.volatile`.

Memory is sequentially consistent here, so none of this changes a value. It tells the race detector what is ordered, and
the scheduler who spins.
"""

from typing import NamedTuple

from turnout.sim.isa.forms import Form, Kind, Spelling, nothing
from turnout.sim.machine.memory import GlobalMemory, Memory
from turnout.sim.machine.spins import until_changed
from turnout.sim.machine.state import Warp
from turnout.sim.numerics.dtypes import Array
from turnout.sim.races.flags import Ordering
from turnout.sim.races.shadow import ATOMIC, POLL, READ, WRITE, Access

SCOPES = ("cta", "cluster", "gpu", "sys")
_WHOLE_CARD = ("gpu", "sys", "gl")


class Semantics(NamedTuple):
    ordering: Ordering
    is_card_wide: bool  # At a narrower scope, the race detector takes it to order nothing.


def semantics(spelling: Spelling, order: str) -> Semantics:
    ordering = Ordering(
        reads=spelling.name not in ("st", "red"),
        writes=spelling.name in ("st", "atom", "red"),
        replaces=spelling.name == "st",
        acquires=order in ("acquire", "acq_rel"),
        releases=order in ("release", "acq_rel"),
    )
    return Semantics(ordering, (spelling.option(*SCOPES) or "gpu") in _WHOLE_CARD)


def after_strong_access(warp: Warp, how: Semantics, memory: Memory, address: Array, found: Array) -> None:
    """`found` has the units that were at these addresses before it."""
    ordering, size = how.ordering, found.itemsize
    if not isinstance(memory, GlobalMemory):
        if warp.races:
            plain = WRITE if ordering.replaces else READ
            warp.check_access(ATOMIC if ordering.writes and not ordering.replaces else plain, memory, address, size)
        return
    if warp.races:
        epoch = warp.clock.now
        if ordering.writes and not ordering.releases and warp.clock.has_just_fenced:
            epoch = epoch._replace(count_=epoch.count_ - 1)  # It ends the fence's release, so it is a part of that.
        access = Access(ATOMIC if ordering.writes else POLL, warp.clock, epoch, warp.statement.number)
        warp.races.access_global(access, address, size, True, ordering if how.is_card_wide else None)

    warp.steps_aside |= ordering.writes and len(address) == 1
    watch = warp.block.watch
    if ordering.writes and memory.load(address, size).tobytes() != found.tobytes():
        watch.advance()
    elif ordering.reads:
        is_idle = watch.is_idle((warp.index, warp.statement.number, address.tobytes(), found.tobytes()))
        warp.spin = until_changed(memory, address, size, warp.statement) if is_idle else None


def fence(spelling: Spelling) -> Form:
    """Any fence but a proxy's."""
    spelling.flag("mbarrier_init")
    order = spelling.option("sc", "acq_rel", "acquire", "release")
    if spelling.one_of(*SCOPES, "gl") not in _WHOLE_CARD:
        return Form(nothing, "", Kind.ORDERED)

    def action(warp: Warp) -> None:
        if warp.races and order != "release":
            warp.clock.learn(warp.clock.observed)
        if warp.races and order != "acquire":
            warp.clock.at_fence = warp.clock.release()

    return Form(action, "", Kind.ORDERED)
