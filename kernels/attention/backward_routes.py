"""Which blocks of queries a work item of the main launch walks, and which of those need care."""

from collections.abc import Iterator
from typing import NamedTuple

import turnout as tn
from turnout.kernels.attention.axes import Condition
from turnout.kernels.attention.backward_grid import MOST_STEPS, Step, Walk
from turnout.kernels.attention.blocks import Blocks
from turnout.kernels.attention.sparsity import TileList


class Visit(NamedTuple):
    """One trip of the main loop."""

    step: Step
    needs_care: Condition
    is_partial: tn.Tile | None = None  # under a block mask


def along_range(walk: Walk, blocks: Blocks, may_be_quick: tn.Tile, most_blocks: tn.Index) -> Iterator[Visit]:
    """A run-time loop over the blocks that a mask leaves. Those at its edges come first and last."""
    quick_start = walk.steps_before(tn.where(may_be_quick, blocks.unmasked_start, blocks.stop))
    quick_stop = walk.steps_before(blocks.unmasked_stop)
    for number in tn.loop(walk.steps_before(blocks.start), walk.steps_before(blocks.stop), reverse=True):
        needs_care = number < quick_start
        if blocks.has_two_edges:
            needs_care = needs_care | (number >= quick_stop)
        yield Visit(walk.step(number, most_blocks), needs_care)


def along_list(walk: Walk, blocks: Blocks, may_be_quick: tn.Tile, listed: TileList) -> Iterator[Visit]:
    """A run-time loop over the blocks that a block mask lists. Any of them may also lie at an edge of `blocks`."""
    for number in tn.loop(walk.steps_before(listed.length), reverse=True):
        head, position = walk.step(number, MOST_STEPS)
        block = listed.tile_at(position)
        is_partial = position < listed.partial
        needs_care = is_partial | ~may_be_quick | (block < blocks.unmasked_start)
        if blocks.has_two_edges:
            needs_care = needs_care | (block >= blocks.unmasked_stop)
        yield Visit(Step(head, block), needs_care, is_partial)
