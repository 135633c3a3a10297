"""Chooses how the chunk scan cuts its work up to fill the card. The costs are estimates, which no card has checked."""

from math import ceil

from turnout.kernels.mamba.spans import MOST_CUTS

CHUNK, CHANNELS = 64, 64  # what a block scans in one trip, on most cards
FULL = 0.85  # Blocks that keep this share of the multiprocessors busy fill the card.
MOST_WAVES = 5  # More blocks than that leave no multiprocessor idle for long.
TOLERANCE = 1.06  # Each cut costs working memory and its traffic, so a slightly better estimate does not earn one.

# Costs, as multiples of a trip of the scan's main loop.
SUMMARY_TRIP = 0.4
COMBINING = 0.5  # for each summary that a block reads
BLOCK = 1.0  # to start a block, and to finish it
LAUNCH = 4.0
ALONE = 1.25  # a trip, on a multiprocessor with no second block to fill its waits

# Costs in the backward pass, as multiples of its work on one head of one chunk.
ITEM = 1.5  # to load B and C, and to finish and store their gradients
SHARE = 2.0  # to store a share of those in f32 instead, and to read it back


def count_cuts(batch: int, time: int, heads: int, channels: int, sequences: int, multiprocessors: int) -> int:
    """One of the counts whose estimated time is near the least: 0, or the lowest that fills the card, or the lowest.

    `sequences` counts those of `cu_seqlens`, and is 0 without that.
    """
    uncut_blocks = batch * heads * ceil(channels / CHANNELS)
    chunks = ceil(time / CHUNK)

    def fills_the_card(cuts: int) -> bool:
        blocks = uncut_blocks * (cuts + 1)
        return blocks >= FULL * multiprocessors * ceil(blocks / multiprocessors)

    def duration(blocks: int, each: float) -> float:
        """Of the multiprocessor that gets the most blocks."""
        return max(ceil(blocks / multiprocessors), ALONE) * (each + BLOCK)

    def cost(cuts: int) -> float:
        if cuts == 0:  # The host cannot see the sequences' lengths, so it allows for one that has most of the tokens.
            short_ones = uncut_blocks * sequences * BLOCK / multiprocessors
            return duration(uncut_blocks, chunks) + short_ones
        span = ceil((chunks + sequences) / (cuts + 1))
        summaries = duration(uncut_blocks * cuts, span * SUMMARY_TRIP)
        return summaries + LAUNCH + duration(uncut_blocks * (cuts + 1), span + cuts * COMBINING)

    if fills_the_card(0):
        return 0
    most = min(MOST_CUTS, chunks, MOST_WAVES * multiprocessors // uncut_blocks)
    costs = [cost(cuts) for cuts in range(most + 1)]
    good_enough = min(costs) * TOLERANCE
    if costs[0] <= good_enough:
        return 0
    candidates = [cuts for cuts, each in enumerate(costs) if each <= good_enough]
    return next(filter(fills_the_card, candidates), candidates[0])


def count_shares(chunks: int, heads: int, multiprocessors: int) -> int:
    """How many work items of the backward pass share the `heads` of a group. `chunks` counts those of every group."""

    def cost(shares: int) -> float:
        waves = ceil(chunks * shares / multiprocessors)
        return waves * (ceil(heads / shares) + ITEM + (SHARE if shares > 1 else 0))

    costs = {shares: cost(shares) for shares in range(1, max(heads, 1) + 1)}
    good_enough = min(costs.values()) * TOLERANCE
    return next(shares for shares, each in costs.items() if each <= good_enough)
