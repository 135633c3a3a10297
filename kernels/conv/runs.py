"""How a block reads and writes its tokens, so that one kernel serves both orders of memory.

A thread takes a *run* of neighbouring tokens, and so has the earlier tokens that each needs in its own registers. The
kernel sees one tile of (runs, channels) for each place in a run:

    time      0  1  2  3  4  5  6  7 |  8  9 10 11 12 13 14 15 | 16 ...
    place     0  1  2  3  4  5  6  7 |  0  1  2  3  4  5  6  7 |  0 ...
                            -3 -2 -1 ^ the places just before this run

Places outside a run are loaded by its neighbour too, at about the same time, so the caches serve them.
"""

from collections.abc import Mapping

import turnout as tn

Places = dict[int, tn.Tile]


class Runs:
    """Those of tile `j` of the time, in strip `i` of the channels of row `b`."""

    def __init__(self, plan: tn.Schedule, major: str, b: tn.Index, i: tn.Index, j: tn.Index) -> None:
        self.count, self.length, self.channels = plan.tile
        self.major, self.b, self.i, self.j = major, b, i, j
        self.tokens = self.count * self.length
        self.start = j * self.tokens
        self.firsts = self.start + tn.indices(self.count)[0] * self.length
        """The time at which each run starts."""

    def read(self, signal: tn.View, places: range) -> Places:
        """These places of a (batch, channels, time) tensor, in f32. Outside the row they are zero."""
        if self.major == "channels":
            return {place: tn.load(self.at(signal, place), name="signal").to(tn.f32) for place in places}
        # Along time, one access holds a whole run. The tiles that lie a run earlier and later hold the other places.
        shifts = sorted({place // self.length for place in places})
        tiles = {shift: tn.load(self._shifted(signal, shift), name="signal") for shift in shifts}
        return {place: tiles[place // self.length][place % self.length :: self.length].to(tn.f32) for place in places}

    def write(self, signal: tn.View, values: Mapping[int, tn.Tile]) -> None:
        """Stores every place of the runs, in that tensor's dtype."""
        rounded = [values[place].to(signal.dtype) for place in range(self.length)]
        tn.store(self._shifted(signal, 0), tn.stack(rounded, axis=1).reshape(self.tokens, self.channels))

    def at(self, tensor: tn.View, place: tn.Index) -> tn.View:
        """One place of every run, in a (batch, channels, time) tensor."""
        by_time = tensor[self.b].permute(1, 0)
        return by_time[self.firsts + place].tiled(self.count, self.channels)[0, self.i]

    def _shifted(self, signal: tn.View, runs: int) -> tn.View:
        start = self.start + runs * self.length
        by_time = signal[self.b].permute(1, 0)
        return by_time[start : start + self.tokens].tiled(self.tokens, self.channels)[0, self.i]

    def add_state(self, values: Places, places: range, state: tn.View, first: tn.Index) -> None:
        """Adds to these places of `values` the tokens of `state`, whose first is that of time `first`."""
        sums = {place: tn.var(values[place]) for place in places}
        is_reached = (self.start + places.start < first + state.shape[2]) & (first < self.start + self.tokens)
        with tn.when(tn.given(state) & is_reached):
            for place in places:
                sums[place] += tn.load(self.at(state, place - first))
        values.update(sums)
