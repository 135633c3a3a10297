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

import turnout as tn
from turnout.kernels.mamba.chunk_backward.arguments import CHUNK, Call, Chunk, Flow, Weight
from turnout.kernels.mamba.f16_scaling import Scaling, scaling_for_rows, scaling_for_tile

SCORES_EXPONENT = 8  # With f16, a row's largest score is brought to 2 ** 8, which leaves it room to decay or to grow.


def multiply_chunks(call: Call, plan: tn.Schedule) -> None:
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
                    tn.store(chunk.tile(gradient, group, call.state_dim), total.to(gradient.dtype))
            with tn.when(is_shared):
                for gradient, total in ((memory.dB_shares, work.dB), (memory.dC_shares, work.dC)):
                    tn.store(chunk.tile(gradient[share], group, call.state_dim), total)


class _ChunkWork:
    """What a work item keeps from one head to the next."""

    def __init__(self, call: Call, plan: tn.Schedule, chunk: Chunk, slot: tn.Index, group: tn.Index) -> None:
        self.call = call
        self.plan = plan
        self.chunk = chunk
        self.slot = slot
        self.dtype = call.inputs.x.dtype
        self.B = tn.load(chunk.tile(call.inputs.B, group, call.state_dim))
        self.C = tn.load(chunk.tile(call.inputs.C, group, call.state_dim))
        self.scores = self.B @ self.C.T
        self.score_scaling = scaling_for_rows(self.scores, self.dtype, SCORES_EXPONENT)
        self.sequence_ends = chunk.sequence_ends()[:, None] if call.segments.packed else None
        self.dscores = tn.var(tn.zeros((CHUNK, CHUNK)))
        self.dB = tn.var(tn.zeros((CHUNK, call.state_dim)))
        self.dC = tn.var(tn.zeros((CHUNK, call.state_dim)))

    def add_head(self, head: tn.Index, part: tn.Index) -> None:
        """Does the work of tile `part` of a head's channels."""
        call, chunk, memory = self.call, self.chunk, self.call.memory
        channels = self.plan.tile[1]
        place = (chunk.segment.row, self.slot, head)
        flows = memory.flows[*place, part]

        x = tn.load(chunk.tile(call.inputs.x, head, channels, part), name="x")
        dy = tn.load(chunk.tile(call.dy, head, channels, part), name="dy")
        state = tn.load(memory.states[place].tiled(channels, call.state_dim)[part, 0])
        dstate = tn.load(memory.dstates[place].tiled(channels, call.state_dim)[part, 0])
        step, log_decay, from_start, to_end = (tn.load(memory.weights[*place, kind])[:, None] for kind in Weight)
        later_log_decay = tn.load(memory.weights[*place, Weight.LOG_DECAY])
        across_chunk = tn.load(memory.weights[*place, Weight.FROM_START, CHUNK - 1])
        skip = tn.load(call.inputs.D[head].tiled(channels)[part]).to(tn.f32)
        state_scale = dstate_scale = Scaling()
        if self.dtype is tn.f16:
            state_scale, dstate_scale = (
                Scaling(tn.load(memory.scales[*place, n].tiled(channels)[part])) for n in (0, 1)
            )

        # Between the chunk's own tokens
        earlier, later = tn.indices((CHUNK, CHUNK))
        is_visible = earlier <= later
        if self.sequence_ends is not None:
            is_visible = is_visible & (later < self.sequence_ends)
        dmixing = x @ dy.T
        decay = tn.where(is_visible, tn.exp2(later_log_decay - log_decay), 0.0)
        mixing = self.scores * decay
        self.dscores += dmixing * decay * step
        narrow_mixing = self._left_operand(self.score_scaling.apply(mixing), "mixing")
        between_tokens = tn.where(earlier < later, mixing * dmixing, 0.0)
        sent_within = between_tokens.sum(axis=1)
        tn.store(flows[Flow.RECEIVED], (between_tokens * step).sum(axis=0)[0])
        tn.store(flows[Flow.KEPT], tn.where(earlier == later, mixing * dmixing, 0.0).sum(axis=1)[:, 0])
        tn.store(flows[Flow.SKIPPED], tn.where(earlier == later, dmixing, 0.0).sum(axis=1)[:, 0])

        # From the state at the chunk's start
        weighed_dy = state_scale.apply(dy * from_start)
        tn.store(flows[Flow.INHERITED], (weighed_dy * (self.C @ state.T)).sum(axis=1)[:, 0])
        self.dC += self._left_operand(weighed_dy, "weighed_dy") @ state
        passing = (state.to(tn.f32) * dstate).sum(axis=1)[:, 0] * across_chunk
        tn.store(flows[Flow.PASSING, :channels], dstate_scale.apply(state_scale.apply(passing)))

        # To the state at its end
        self.dB += self._left_operand(dstate_scale.apply(x * (step * to_end)), "weighed_x") @ dstate
        dx = tn.var(dstate_scale.apply(self.B @ dstate.T) * to_end)
        tn.store(flows[Flow.SENT], (sent_within + (dx * x).sum(axis=1))[:, 0])
        dx.set(self.score_scaling.apply(dx))
        dx += narrow_mixing @ dy
        self.score_scaling.undo(dx)
        narrow_dx = tn.shared((dx * step + dy * skip).to(self.dtype), name="dx")
        tn.store(chunk.tile(call.gradients.dx, head, channels, part), narrow_dx)

    def apply_dscores(self) -> None:
        scaling = scaling_for_tile(self.dscores, self.dtype)
        dscores = tn.shared(scaling.apply(self.dscores).to(self.dtype), name="dscores")
        for total, left, right in ((self.dB, dscores, self.C), (self.dC, dscores.T, self.B)):
            total.set(scaling.apply(total))
            total += left @ right
            scaling.undo(total)

    def _left_operand(self, tile: tn.Tile, name: str) -> tn.Tile:
        """Warps that stand side by side each hold a part of every row, so they meet in shared memory."""
        narrow = tile.to(self.dtype)
        return tn.shared(narrow, name=name) if self.plan.warps[1] > 1 else narrow
