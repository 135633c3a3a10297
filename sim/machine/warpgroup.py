"""The `wgmma`s that a warpgroup has in flight.

Each is one operation of four warps, computed when a wait first demands it. Until then its accumulators hold
tickets: signalling NaNs that name the operation and the register. A `mov` copies a ticket, as ptxas would have
given both names one register; arithmetic destroys it. The wait exchanges the tickets that it finds for values.
An integer may have the bits of a ticket by chance, so each lane's ticket differs, and one counts only if all are there.
"""

from collections import deque
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from turnout.sim.faults import Fault
from turnout.sim.machine.copy_groups import SharedRead
from turnout.sim.machine.lanes import WARP
from turnout.sim.machine.memory import SHARED_START, Memory, swizzled
from turnout.sim.numerics import fp8_sums, fragments
from turnout.sim.numerics.dtypes import DTYPES, Array, DType
from turnout.sim.ptx import Statement

WARPS = 4
ROWS = 64
_FIRST_TAG, _TAGS = 0xFF8001, 0x3FFF  # The first lane's ticket is `tag << 8 | register`.
_OF_LANES = np.arange(WARP, dtype=np.uint32) ** 2 % 251  # What each lane's ticket differs by.
_SPANS = (0, 128, 64, 32)


class Tile(NamedTuple):
    """An operand in shared memory: `rows` along M or N, and 32 bytes along K."""

    descriptor: int
    rows: int
    dtype: DType
    mn_major: bool


@lru_cache(4096)
def _chunks(tile: Tile, shared_bytes: int) -> Array:
    """The index of each 16 bytes of a tile, as (rows, 2) if it is K-major and (16, rows / 8) if not."""
    start, leading, stride = ((tile.descriptor >> shift & 0x3FFF) * 16 for shift in (0, 16, 32))
    span = _SPANS[tile.descriptor >> 62]
    if tile.descriptor >> 49 & 7:
        raise Fault(f"the simulator does not model the base offset of the matrix descriptor {tile.descriptor:#x}")
    line, chunk = np.ogrid[:16, : tile.rows // 8] if tile.mn_major else np.ogrid[: tile.rows, :2]
    if span:
        per_line = span // 16
        offset = line % 8 * span + line // 8 * stride + chunk % per_line * 16 + chunk // per_line * leading
    elif tile.mn_major:
        offset = line % 8 * 16 + line // 8 * leading + chunk * stride
    else:
        offset = line % 8 * 16 + line // 8 * stride + chunk * leading
    offset = swizzled(start + offset, span) - SHARED_START
    if offset.min() < 0 or offset.max() + 16 > shared_bytes:
        raise Fault(
            f"the matrix descriptor {tile.descriptor:#x} is out of bounds: it reads bytes {offset.min()} to "
            f"{offset.max() + 15} of shared memory, and there are {shared_bytes} bytes"
        )
    index: Array = offset >> 4
    return index


class Multiply:
    """One `wgmma`. `a` is None when that operand is in registers."""

    def __init__(self, statement: Statement, number: int, a: Tile | None, b: Tile, sign: int, shared: Memory) -> None:
        self.statement, self.number = statement, number
        self.tag = _FIRST_TAG + number % _TAGS
        self.a, self.b, self._sign = a, b, sign
        self.dtype = DTYPES["s32" if b.dtype.kind in "iu" else "f32"]  # of the accumulator
        self._reads = [
            (tile, SharedRead(statement, shared, _chunks(tile, len(shared.data)))) for tile in (a, b) if tile
        ]
        self.left: dict[int, Array] = {}  # by warp: A's rows, if they come from registers
        self.left_type = (a or b).dtype  # Whoever fills `left` sets it, since types of 8 bits may be mixed.
        self.addends: dict[int, Array | Multiply | None] = {}  # by warp: registers, an earlier result, or nothing
        self._result: Array | None = None
        self.chunks = [read.index for _, read in self._reads]  # what it reads of shared memory

    def tickets(self) -> Array:
        return _tickets(self.tag, self.b.rows // 2)

    def result(self) -> Array:
        """(warp, 16, N). What it chains on is complete by now, since operations complete in order."""
        if self._result is None:
            matrices = [(tile, fragments.widen(read.finish(), tile.dtype)) for tile, read in self._reads]
            *shared, right = (matrix.T if tile.mn_major else matrix for tile, matrix in matrices)
            left = shared[0] if shared else np.concatenate([self.left[warp] for warp in range(WARPS)])
            left, accumulator = left * self._sign, self._accumulator()
            if self.dtype.kind == "i":
                total = fragments.integer_sum(left, right, accumulator)
            elif self.b.dtype.itemsize == 1:
                total = fp8_sums.HOPPER.multiply_add(left, self.left_type, right, self.b.dtype, accumulator)
            else:
                total = fragments.product(left, right) + accumulator
            self._result = total.reshape(WARPS, ROWS // WARPS, -1)
            self._reads, self.addends = [], dict.fromkeys(self.addends)
        return self._result

    def _accumulator(self) -> Array:
        """The (64, N) matrix that the product is added to."""
        matrix = np.zeros((WARPS, ROWS // WARPS, self.b.rows), self.dtype)
        for warp, addend in self.addends.items():
            if isinstance(addend, Multiply):
                matrix[warp] = addend.result()[warp]
            elif addend is not None:
                matrix[warp] = fragments.accumulator_matrix(addend[None])[0]
        return matrix.reshape(ROWS, -1)


@lru_cache(1024)
def _tickets(tag: int, count: int) -> Array:
    return np.arange(tag << 8, (tag << 8) + count, dtype=np.uint32)[:, None] ^ _OF_LANES


class Issued(NamedTuple):
    """A warp's part in a `wgmma`, with the A registers that it may not change, and what they held."""

    multiply: Multiply
    borrowed: tuple[Array, bytes] | None


class MultiplyQueue:
    """One warp's `wgmma` groups."""

    def __init__(self) -> None:
        self.count = 0
        self.fenced = False  # since the last commit
        self.open: list[Issued] = []
        self.groups: deque[list[Issued]] = deque()
        self.by_tag: dict[int, Multiply] = {}

    def chained(self, held: Array) -> Multiply | None:
        """The operation in flight whose accumulators are exactly these registers."""
        earlier = self.by_tag.get(held.item(0) >> 8)
        return earlier if earlier and held.tobytes() == earlier.tickets().tobytes() else None

    def owner(self, words: Array, slots: Array) -> Multiply | None:
        """An operation in flight that has an accumulator in one of these registers."""
        tags = words[slots, 0] >> 8
        for tag in self.by_tag.keys() & tags.tolist():
            if _are_tickets(words[slots[tags == tag]]).any():
                return self.by_tag[tag]
        return None


def _are_tickets(registers: Array) -> Array:
    found: Array = (registers == registers[:, :1] ^ _OF_LANES).all(axis=1)
    return found


def redeem(words: Array, carriers: Array, done: list[Multiply], warp: int) -> None:
    """Replaces the tickets of finished operations, in the slots of `words` that might hold one."""
    tickets = words[carriers, 0]
    tags = tickets >> 8
    present = set(tags.tolist())
    for multiply in done:
        if multiply.tag in present:
            values = fragments.accumulator_registers(multiply.result()[warp, None])[0].view(np.uint32)
            found = np.flatnonzero(tags == multiply.tag)
            found = found[_are_tickets(words[carriers[found]])]
            words[carriers[found]] = values.take(tickets[found] & 0xFF, 0, mode="clip")
