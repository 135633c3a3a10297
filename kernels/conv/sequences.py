"""Which earlier tokens a token sees, in a row of packed sequences."""

import turnout as tn
from turnout.kernels.conv.runs import Runs

MASK_BITS = 32  # A run and the places on both sides of it are at most 22.


class Sight:
    """For some places of a tile's runs. With no `seq_idx` a token sees all, and nothing here costs an instruction.

    Each run has two masks, with a bit for each place. One says where a sequence starts, and one marks padding.
    """

    def __init__(self, runs: Runs, seq_idx: tn.View | None, places: range) -> None:
        self.is_packed = seq_idx is not None
        self.first_place = places.start
        if seq_idx is not None:
            run, bit = tn.indices((runs.count, MASK_BITS))
            times = runs.start + run * runs.length + places.start + bit
            labels = tn.load(seq_idx[runs.b, times])
            labels_before = tn.load(seq_idx[runs.b, times - 1])
            self.starts = tn.where(labels != labels_before, 1 << bit, 0).sum(axis=1)
            self.padding = tn.where(labels < 0, 1 << bit, 0).sum(axis=1)

    def if_seen(self, value: tn.Tile, place: int, lag: int) -> tn.Tile:
        """`value` where the token at `place` sees the one that came `lag` before it, and elsewhere zero.

        A factor of zero would not do, since a NaN would then pass from one sequence into the next.
        """
        if not self.is_packed or lag == 0:
            return value
        since_that_token = sum(self._bit(place - back) for back in range(lag))
        return tn.where(self.starts & since_that_token == 0, value, 0.0)

    def unless_padding(self, value: tn.Tile, place: int) -> tn.Tile:
        """`value`, but zero for padding, which a negative label marks."""
        return tn.where(self.padding & self._bit(place) == 0, value, 0.0) if self.is_packed else value

    def _bit(self, place: int) -> int:
        return 1 << (place - self.first_place)


def require_fitting_edges(seq_idx: tn.View, states: list[tn.View], width: int, packed: bool, stateful: bool) -> None:
    """A variant must not ignore a tensor that its caller gave."""
    tn.require(not (packed and stateful), "seq_idx cannot go with initial or final states")
    tn.require(tn.given(seq_idx) == packed, "seq_idx goes with packed=True: leave that axis out")
    for state in states:
        tn.require(~tn.given(state) | (state.shape[2] == width - 1), "a state must have width - 1 tokens")
        if not stateful:
            tn.require(~tn.given(state), "stateful=False would ignore the states: leave that axis out")
