"""Tells a block that spins on global memory from one that works.

A poll is an atomic or acquiring read that changes nothing. It is idle if it finds what it found before, and since then
every memory instruction of its block has only repeated itself. Registers are ignored, as a spin may count its trips.
"""

from collections.abc import Hashable

from turnout.sim.machine.barriers import Wait
from turnout.sim.machine.memory import GlobalMemory
from turnout.sim.numerics.dtypes import Array
from turnout.sim.ptx import Statement

MOST_IDLE_POLLS = 1000  # After so many, a spin is taken never to give up of itself.


class Watch:
    """What one block has done before."""

    def __init__(self) -> None:
        self.is_on = False  # Other instructions are noted only once a poll has repeated, which few kernels pay for.
        self.progress = 0  # how many new things it has done
        self.idle_polls = 0  # since the last of those
        self._seen: dict[int, int] = {}  # by the hash of a thing done: `progress` when it was last done

    @property
    def is_hopeless(self) -> bool:
        return self.idle_polls >= MOST_IDLE_POLLS

    def advance(self) -> None:
        self.progress += 1
        self.idle_polls = 0

    def note(self, event: Hashable) -> None:
        key = hash(event)
        if key not in self._seen:
            self.advance()
        self._seen[key] = self.progress

    def is_idle(self, poll: Hashable) -> bool:
        """Notes a poll."""
        before = self._seen.get(hash(poll))
        self.is_on |= before is not None
        self.note(poll)
        self.idle_polls += before == self.progress
        return before == self.progress


def until_changed(memory: GlobalMemory, address: Array, size: int, poll: Statement) -> Wait:
    """What a warp waits for after an idle poll."""
    units, index = memory.units[size], memory.locate(address, size, False).ravel()
    found = units.take(index).tobytes()

    def describe() -> str:
        value = int.from_bytes(found[:size], "little", signed=True)
        return f"{memory.place(int(address.flat[0]))} to change from {value}"

    return Wait(lambda: units.take(index).tobytes() != found, describe, expires=True, poll=poll)
