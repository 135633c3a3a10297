"""The launch that carries the state forward through time, and its gradient backward.

Both are one recurrence, with one product for each chunk. So they are two kinds of work item in one launch:

    state  = across_chunk * state  + (x.T * step * to_end) @ B        from the first chunk to the last
    dstate = across_chunk * dstate + (dy.T * from_start) @ C          from the last chunk to the first

Each is carried in f32, and stored in 16 bits as it enters a chunk. After that, no chunk depends on another.
"""

import turnout as tn
from turnout.kernels.mamba.chunk_backward.arguments import CHUNK, Call, Chunk, Weight
from turnout.kernels.mamba.f16_scaling import scaling_for_rows


def carry_states(call: Call, plan: tn.Schedule) -> None:
    """Fills `states`, `dstates` and `scales`, and gives dinitial."""
    batch, _, heads, p = call.inputs.x.shape
    across = tn.maximum(tn.cdiv(call.inputs.B.shape[3], plan.tile[1]), 1)
    tiles = tn.cdiv(p, plan.tile[0]) * across
    for tile, h, direction, first, row in tn.tiles(tiles, heads, 2, call.segments.in_a_row, batch, schedule=plan):
        carrier = _Carrier(call, plan.tile, row, h, tile // across, tile % across)
        last = call.segments.last_of_run(first) if call.segments.packed else 0
        with tn.when(direction == 0):
            carrier.forward(first, last)
        with tn.when(direction == 1):
            carrier.backward(first, last)


class _Carrier:
    """One tile of a head's state, on its way through a run of segments."""

    def __init__(
        self, call: Call, shape: tuple[int, ...], row: tn.Index, head: tn.Index, part: tn.Index, column: tn.Index
    ) -> None:
        self.call = call
        self.shape = shape
        self.row = row
        self.head = head
        self.part = part
        self.column = column

    def forward(self, first: tn.Index, last: tn.Index) -> None:
        call, segments = self.call, self.call.segments
        state = tn.var(tn.load(self._tile(call.inputs.initial[segments.initial_index(self.row, first)])))
        for number in tn.loop(first, last + 1) if segments.packed else [0]:
            segment = segments.whole(self.row, number)
            for k in tn.loop(tn.cdiv(segment.length, CHUNK)):
                self._cross(state, Chunk(segment, k, True), call.first_slot(segment, number) + k, is_gradient=False)

    def backward(self, first: tn.Index, last: tn.Index) -> None:
        call, segments = self.call, self.call.segments
        dstate = tn.var(tn.zeros(self.shape))
        for number in tn.loop(first, last + 1, reverse=True) if segments.packed else [0]:
            segment = segments.whole(self.row, number)
            dstate += tn.load(self._tile(call.given.dfinal[tn.where(segment.ends_row, self.row, -1)]))
            if segments.packed:
                dstate += tn.load(self._tile(call.given.dends[number]))
            for k in tn.loop(tn.cdiv(segment.length, CHUNK), reverse=True):
                self._cross(dstate, Chunk(segment, k, True), call.first_slot(segment, number) + k, is_gradient=True)
        with tn.when(last >= first):
            tn.store(self._tile(call.gradients.dinitial[segments.initial_index(self.row, first)]), dstate)

    def _cross(self, state: tn.Var, chunk: Chunk, slot: tn.Index, is_gradient: bool) -> None:
        """Stores the state, or its gradient, and then moves it to the chunk's other end."""
        inputs, memory = self.call.inputs, self.call.memory
        channels, columns = self.shape
        dtype = inputs.x.dtype
        group = self.head // (inputs.x.shape[2] // inputs.B.shape[2])
        weights = memory.weights[self.row, slot, self.head]
        if is_gradient:
            values, mixer, stored = self.call.dy, inputs.C, memory.dstates
            weight = tn.load(weights[Weight.FROM_START])
        else:
            values, mixer, stored = inputs.x, inputs.B, memory.states
            weight = tn.load(weights[Weight.STEP]) * tn.load(weights[Weight.TO_END])

        row_scaling = scaling_for_rows(state, dtype)
        narrow_state = tn.shared(row_scaling.apply(state).to(dtype), name="state")
        if row_scaling.inverse is not None:
            scales = memory.scales[self.row, slot, self.head, int(is_gradient)]
            tn.store(scales.tiled(channels)[self.part], row_scaling.inverse[:, 0])

        scaling = scaling_for_rows(weight[None, :], dtype)
        state *= scaling.apply(tn.load(weights[Weight.FROM_START, CHUNK - 1]))
        weighed = tn.load(chunk.tile(values, self.head, channels, self.part)).T * scaling.apply(weight)
        state += weighed.to(dtype) @ tn.load(chunk.tile(mixer, group, columns, self.column))
        tn.store(self._tile(stored[self.row, slot]), narrow_state)
        scaling.undo(state)

    def _tile(self, states: tn.View) -> tn.View:
        """Of a tensor of (heads, p, n)."""
        return states[self.head].tiled(*self.shape)[self.part, self.column]
