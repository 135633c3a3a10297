"""What a checked launch keeps for all its blocks. Each block keeps the shadow of its own shared memory."""

import re
from collections.abc import Sequence

import numpy as np

from turnout.runtime.device import Span
from turnout.sim.numerics.dtypes import Array
from turnout.sim.ptx import Statement
from turnout.sim.races.clocks import Channels
from turnout.sim.races.flags import Flags, Ordering
from turnout.sim.races.shadow import WRITE, Access, Shadow

LARGEST_TENSOR = 1 << 26  # bytes; a shadow takes several times as many
_CHANNELS_OF_A_BLOCK = 160  # for its mbarriers and bulk queues
_CHANNELS_OF_A_WARP = 3  # for its own accesses, its `cp.async`s and its `wgmma`s
_MAY_RELEASE = re.compile(r"(atom|red|st)\..*\b(release|acq_rel)\b|(fence|membar)\..*\b(gpu|sys|gl)\b")


class Races:
    """One launch's race detector. Of global memory it follows the tensors that the launch may write."""

    def __init__(self, statements: Sequence[Statement], spans: Sequence[Span]) -> None:
        self.statements = statements
        self._clusters_started = 0
        has_flags = any(_MAY_RELEASE.match(statement.opcode) for statement in statements)
        self._tensors = [
            (span, Shadow("global", f"`{span.name}`", span.size, statements, has_flags), Flags())
            for span in spans
            if span.writable and not span.unordered and 0 < span.size <= LARGEST_TENSOR
        ]

    def start_cluster(self, blocks: int, warps_of_a_block: int) -> Channels:
        """The channels that the new cluster's clocks will count."""
        self._clusters_started += 1
        capacity = blocks * (_CHANNELS_OF_A_BLOCK + _CHANNELS_OF_A_WARP * warps_of_a_block)
        return Channels(self._clusters_started, capacity)

    def access_global(
        self, access: Access, addresses: Array, size: int, record: bool, ordering: Ordering | None = None
    ) -> None:
        """Passes each access on to the shadow of the tensor that it falls in.

        An access is checked before it acquires, since it might as well have come before the release that it found.
        """
        for span, shadow, flags in self._tensors:
            inside = (addresses >= span.address) & (addresses < span.address + span.size)
            if inside.any():
                statements = np.broadcast_to(access.statements, inside.shape)[inside]
                offsets = addresses[inside] - span.address
                shadow.access(access._replace(statements=statements), offsets, size, record)
                if ordering:
                    flags.access(access.clock, ordering, offsets)
                elif access.kind == WRITE:
                    flags.overwrite(offsets, size)
