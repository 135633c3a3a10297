"""The main launch. A work item holds one chunk's B and C, and walks over the heads that share them.

Each square matrix has a row for the earlier token s, and a column for the later token t. With `decay[s, t]` for what is
left at t of a state at s, and `dstate` for the gradient of the state at the chunk's end, a head takes six products:

    dx       = step * ((scores * decay) @ dy + to_end * (B @ dstate.T)) + D * dy
    dscores += step * decay * (x @ dy.T)
    dB      += (step * to_end * x) @ dstate
    dC      += (from_start * dy) @ state
    read     = C @ state.T                                        for the gradients of the decays

The heads of a group have the same `scores = B @ C.T`. So it is worked out once, and its gradient is applied once:

    dB += dscores @ C
    dC += dscores.T @ B

The sums over heads stay in registers. So nothing is added to memory, and every run gives the same bits.
"""

from typing import NamedTuple

import turnout as tn
from turnout.kernels.mamba.chunk_backward.arguments import ACROSS, CHUNK, DOWN, Call, Chunk, Flow, Weight
from turnout.kernels.mamba.chunk_backward.schedules import Plan
from turnout.kernels.mamba.f16_scaling import Scaling, scaling_for_rows, scaling_for_tile

SCORES_EXPONENT = 8  # With f16, a row's largest score is brought to 2 ** 8, which leaves it room to decay or to grow.


def multiply_chunks(call: Call, plan: Plan) -> None:
    """Gives dx, and dB and dC or their shares. Fills `flows`."""
    inputs, memory = call.inputs, call.memory
    batch, _, heads, p = inputs.x.shape
    groups = inputs.B.shape[2]
    is_shared = tn.given(memory.dB_shares)
    shares = tn.maximum(memory.dB_shares.shape[0], 1)
    parts = tn.cdiv(p, plan.tile[1])
    # A trip takes some of one head's channels.
    trips_of_group = heads // groups * parts
    trips_of_share = tn.cdiv(trips_of_group, shares)

    for share, group, slot, row in tn.tiles(shares, groups, call.slots, batch):
        chunk = call.chunk(row, slot)
        with tn.when(chunk.exists):
            work = _ChunkWork(call, plan, chunk, slot, group)
            first = share * trips_of_share
            for trip in tn.loop(first, tn.minimum(first + trips_of_share, trips_of_group)):
                work.add_head(group * (heads // groups) + trip // parts, trip % parts)
            work.apply_dscores()

            with tn.when(~is_shared):
                for gradient, total in ((call.gradients.dB, work.dB), (call.gradients.dC, work.dC)):
                    tn.store(chunk.tile(gradient, group, call.width), total.to(gradient.dtype))
            with tn.when(is_shared):
                for sums, total in ((memory.dB_shares, work.dB), (memory.dC_shares, work.dC)):
                    tn.store(chunk.tile(sums[share], group, call.width), total)


class _Head(NamedTuple):
    """What a trip reads: some of one head's channels, in one chunk. A token's weights are columns."""

    x: tn.Tile
    dy: tn.Tile
    state: tn.Tile
    dstate: tn.Tile
    state_scale: Scaling  # With f16, these two give each channel of those two its true size.
    dstate_scale: Scaling
    step: tn.Tile
    log_decay: tn.Tile
    from_start: tn.Tile
    to_end: tn.Tile
    later_log_decay: tn.Tile  # as a row


class _ChunkWork:
    """What a work item keeps from one head to the next."""

    def __init__(self, call: Call, plan: Plan, chunk: Chunk, slot: tn.Index, group: tn.Index) -> None:
        self.call = call
        self.channels = plan.tile[1]
        self.frugal = plan.frugal
        self.chunk = chunk
        self.slot = slot
        self.dtype = call.inputs.x.dtype
        self.B = tn.load(chunk.tile(call.inputs.B, group, call.width))
        self.C = tn.load(chunk.tile(call.inputs.C, group, call.width))

        # A token's score with itself crosses no decay, so it is kept apart.
        earlier, later = tn.indices((CHUNK, CHUNK))
        scores = self.B @ self.C.T
        self.own_score = tn.where(earlier == later, scores, 0.0).sum(axis=1)
        scores = self._within_sequences(tn.where(earlier < later, scores, 0.0))
        self.score_scaling = scaling_for_rows(scores, self.dtype, SCORES_EXPONENT)
        self.scores = self.score_scaling.apply(scores)

        self.dscores = tn.var(tn.zeros((CHUNK, CHUNK)))
        self.dB = tn.var(tn.zeros((CHUNK, call.width)))
        self.dC = tn.var(tn.zeros((CHUNK, call.width)))

    def add_head(self, h: tn.Index, part: tn.Index) -> None:
        """Does the work of tile `part` of a head's channels.

        The products go in two batches of three. Each batch is followed by work that does not need it, to hide its time.
        A frugal plan has no registers for that, and uses each product up before it starts the next.
        """
        memory, dtype = self.call.memory, self.dtype
        place = (self.chunk.segment.row, self.slot, h)
        head = self._load_head(h, part)

        dmixing = head.x @ head.dy.T
        if not self.frugal:
            read, read_back = self.C @ head.state.T, self.B @ head.dstate.T

        passing = head.state.to(tn.f32) * head.dstate
        tn.store(memory.passing[place].tiled(self.channels)[part], passing.sum(axis=1)[:, 0])
        earlier, later = tn.indices((CHUNK, CHUNK))
        decay = tn.where(earlier <= later, tn.exp2(head.later_log_decay - head.log_decay), 0.0)
        # Two warps each hold half of every row, so the left operands are put together in shared memory.
        mixing = tn.shared((self.scores * decay).to(dtype), name="mixing")
        if self.frugal:
            sent_within, x_dot_dy = self._within_chunk(dmixing, decay, head.step, memory.received[*place, part])
            read = self.C @ head.state.T

        weighed_dy = head.state_scale.apply(head.dy * head.from_start)
        narrow_dy = tn.shared(weighed_dy.to(dtype), name="weighed_dy")
        inherited = _half_sums(weighed_dy * read)
        if self.frugal:
            read_back = self.B @ head.dstate.T

        weighed_x = head.dstate_scale.apply(head.x * head.to_end)
        narrow_x = tn.shared((weighed_x * head.step).to(dtype), name="weighed_x")
        sent_past_chunk = _half_sums(weighed_x * read_back)

        dx = tn.var(head.dstate_scale.apply(read_back) * self.score_scaling.apply(head.to_end))
        dx += mixing @ head.dy
        self.dC += narrow_dy @ head.state
        self.dB += narrow_x @ head.dstate

        if not self.frugal:
            sent_within, x_dot_dy = self._within_chunk(dmixing, decay, head.step, memory.received[*place, part])
        flows = {
            Flow.SENT: sent_past_chunk + sent_within,
            Flow.KEPT: x_dot_dy * self.own_score,
            Flow.INHERITED: inherited,
            Flow.SKIPPED: x_dot_dy,
        }
        tn.store(memory.flows[*place, part].permute(0, 2, 1), tn.stack([flows[kind] for kind in Flow]))
        self.score_scaling.undo(dx)
        self._store_dx(dx, head, h, part)

    def apply_dscores(self) -> None:
        dscores = self._within_sequences(self.dscores)
        scaling = scaling_for_tile(dscores, self.dtype)
        narrow_dscores = tn.shared(scaling.apply(dscores).to(self.dtype), name="dscores")
        for total, left, right in ((self.dB, narrow_dscores, self.C), (self.dC, narrow_dscores.T, self.B)):
            total.set(scaling.apply(total))
            total += left @ right
            scaling.undo(total)

    def _load_head(self, h: tn.Index, part: tn.Index) -> _Head:
        call, chunk, memory = self.call, self.chunk, self.call.memory
        place = (chunk.segment.row, self.slot, h)

        def scale(which: int) -> Scaling:
            if self.dtype is not tn.f16:
                return Scaling()
            return Scaling(tn.load(memory.scales[*place, which].tiled(self.channels)[part]))

        def weight(kind: Weight) -> tn.Tile:
            return tn.load(memory.weights[*place, kind])

        return _Head(
            x=tn.load(chunk.tile(call.inputs.x, h, self.channels, part)),
            dy=tn.load(chunk.tile(call.dy, h, self.channels, part), name="dy"),
            state=tn.load(memory.states[place].tiled(self.channels, call.width)[part, 0]),
            dstate=tn.load(memory.dstates[place].tiled(self.channels, call.width)[part, 0]),
            state_scale=scale(0),
            dstate_scale=scale(1),
            step=weight(Weight.STEP)[:, None],
            log_decay=weight(Weight.LOG_DECAY)[:, None],
            from_start=weight(Weight.FROM_START)[:, None],
            to_end=weight(Weight.TO_END)[:, None],
            later_log_decay=weight(Weight.LOG_DECAY),
        )

    def _within_chunk(
        self, dmixing: tn.Tile, decay: tn.Tile, step: tn.Tile, received: tn.View
    ) -> tuple[tn.Tile, tn.Tile]:
        """Adds to dscores, and stores what each token `received`. Gives half sums of what it sent, and of x * dy."""
        decayed = dmixing * decay
        self.dscores += decayed * step
        flows = decayed * self.scores
        as_received = flows * self.score_scaling.undone(step)
        tn.store(received, as_received.reshape(DOWN, CHUNK // DOWN, CHUNK).sum(axis=1)[:, 0])
        earlier, later = tn.indices((CHUNK, CHUNK))
        return self.score_scaling.undone(_half_sums(flows)), _half_sums(tn.where(earlier == later, dmixing, 0.0))

    def _within_sequences(self, pairs: tn.Tile) -> tn.Tile:
        """With 0 where a sequence starts between the two tokens. Masking the scores spares each head's decays that."""
        if not self.call.segments.packed:
            return pairs
        _, later = tn.indices((CHUNK, CHUNK))
        return tn.where(later < self.chunk.sequence_ends()[:, None], pairs, 0.0)

    def _store_dx(self, dx: tn.Var, head: _Head, h: tn.Index, part: tn.Index) -> None:
        """So far `dx` has what comes through later tokens, without the step."""
        inputs = self.call.inputs
        dx.set(dx * head.step + head.dy * (self.own_score * head.step + tn.load(inputs.D[h])))
        with tn.when(tn.given(inputs.D_by_channel)):
            dx += head.dy.to(tn.f32) * tn.load(inputs.D_by_channel[h].tiled(self.channels)[part])
        narrow_dx = tn.shared(dx.to(self.dtype), name="dx")  # From there it is stored in whole rows.
        tn.store(self.chunk.tile(self.call.gradients.dx, h, self.channels, part), narrow_dx)


def _half_sums(tile: tn.Tile) -> tn.Tile:
    """For each row, the sum of each warp's half. Adding the two here would take a barrier."""
    return tile.reshape(CHUNK, ACROSS, tile.shape[1] // ACROSS).sum(axis=2)[:, :, 0]
