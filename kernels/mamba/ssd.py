"""The main loop of Mamba-2's scan: the state space duality (SSD) algorithm.

A head has one decay for each token, whatever the channel. So a chunk of tokens can be done with matrix products. Let
`log_decay[t]` be the sum of `step * A` over the chunk's tokens up to and including t. Then, for tokens s <= t:

    mixing[t, s] = (C[t] . B[s]) * exp(log_decay[t] - log_decay[s]) * step[s]

    y     = mixing @ x                                                from the chunk's own tokens
          + exp(log_decay) * (C @ state.T)                            from all earlier chunks
    state = exp(log_decay[last]) * state
          + (x.T * exp(log_decay[last] - log_decay) * step) @ B

The first product is causal attention with no softmax, in which C is the queries, B the keys and x the values. The code
works in powers of two, which the hardware has an instruction for.
"""

from typing import NamedTuple

import turnout as tn
from turnout.kernels.mamba.f16_scaling import read_state, scaling_for_scores, scaling_for_state_update
from turnout.kernels.mamba.segments import Segment
from turnout.kernels.mamba.steps import apply_gate, step_length

# A decay by this power of two leaves nothing of an f32 state, and such a growth overflows. A token's steeper one is
# cut to it, or it would take the digits that the gentle ones after it need in their running sum.
STEEPEST = 128.0


class HeadTensors(NamedTuple):
    """One head's part of each tensor, within one segment. Time is the first axis of each."""

    x: tn.View
    z: tn.View
    out: tn.View
    dt: tn.View
    B: tn.View
    C: tn.View


class HeadSteps(NamedTuple):
    """The scalars with which one head turns `dt` into steps and decays."""

    A_log2: tn.Tile
    """A * log2(e). Over a step, the state is multiplied by 2 ** (step * A_log2)."""
    bias: tn.Tile
    softplus: tn.Tile
    least: tn.Tile
    most: tn.Tile

    def length(self, dt: tn.Tile) -> tn.Tile:
        return tn.clamp(step_length(dt, self.bias, self.softplus), self.least, self.most)


def _tokens(size: int) -> tn.Tile:
    """0, 1, 2 and so on through a chunk."""
    return tn.indices(size)[0]


class Decays:
    """The four ways in which a chunk's decays weigh what flows through it.

        incoming state ---------------- across_chunk ----------------> outgoing state
                \\                                                        ^
              from_state                                             to_state
                  v                                                    /
                 y[t] <------------- between_tokens ------------- x[s]

    Where `restarts` says that a new sequence begins, every weight that crosses that point is 0.
    """

    def __init__(self, step: tn.Tile, A_log2: tn.Tile, restarts: tn.Tile | None) -> None:
        (size,) = step.shape
        log_decay = tn.cumsum(tn.clamp(step * A_log2, -STEEPEST, STEEPEST), axis=0)
        last_log_decay = tn.where(_tokens(size) == size - 1, log_decay, 0.0).sum(axis=0)[0]
        from_state = tn.exp2(log_decay)
        to_state = step * tn.exp2(last_log_decay - log_decay)
        across_chunk = tn.exp2(last_log_decay)

        self._later, self._earlier = tn.indices((size, size))
        self._sequence_start: tn.Tile | None = None
        if restarts is not None:
            # For each token, where its sequence starts, or -1 if that was before this chunk.
            sequence_start = tn.scan(tn.maximum, tn.where(restarts, _tokens(size), -1), axis=0)
            last_start = sequence_start.max(axis=0)[0]
            from_state = tn.where(sequence_start < 0, from_state, 0.0)
            to_state = tn.where(_tokens(size) >= last_start, to_state, 0.0)
            across_chunk = tn.where(last_start < 0, across_chunk, 0.0)
            self._sequence_start = tn.shared(sequence_start, name="since")[:, None]

        # These are read along the rows and the columns of products, by other threads than those that computed them.
        self._log_decay = tn.shared(log_decay, name="decays")
        self._step = tn.shared(step, name="decays")
        self.from_state = tn.shared(from_state, name="decays")
        self.to_state = to_state
        self.across_chunk = across_chunk

    def between_tokens(self, scores: tn.Tile) -> tn.Tile:
        """The mixing matrix, from `scores = C @ B.T`. Row t and column s say how much of x[s] is in y[t]."""
        is_visible = self._earlier <= self._later
        if self._sequence_start is not None:
            is_visible = is_visible & (self._earlier >= self._sequence_start)
        return tn.where(is_visible, scores * tn.exp2(self._log_decay[:, None] - self._log_decay) * self._step, 0.0)


def scan_by_chunks(
    state: tn.Var, head: HeadTensors, segment: Segment, steps: HeadSteps, skip: tn.Tile, part: tn.Index, size: int
) -> None:
    """Writes a segment's output for tile `part` of a head's channels, and moves their `state` to its end.

    A chunk has `size` tokens. `skip` is D for these channels.
    """
    channels, state_dim = state.shape
    dtype = head.x.dtype
    x_tiles = head.x.tiled(size, channels)
    z_tiles = head.z.tiled(size, channels)
    out_tiles = head.out.tiled(size, channels)
    B_tiles = head.B.tiled(size, state_dim)
    C_tiles = head.C.tiled(size, state_dim)
    dt_tiles = head.dt.tiled(size)

    next_dt = tn.var(tn.load(dt_tiles[0]))  # Each trip loads the next one's, so that it does not wait for its own.
    for chunk in tn.loop(x_tiles.shape[0]):
        x = tn.load(x_tiles[chunk, part])
        B = tn.load(B_tiles[chunk, 0])
        C = tn.load(C_tiles[chunk, 0])

        # These two products need no decay, so they start first, and the decays are worked out while they run.
        y = tn.var(read_state(C, state))
        scores = C @ B.T

        step = steps.length(next_dt)
        is_a_token = _tokens(size) < segment.length - chunk * size
        step = tn.where(is_a_token, step, 0.0)  # A step of 0 leaves the state as it is.
        next_dt.set(tn.load(dt_tiles[chunk + 1]))
        restarts = None if segment.labels is None else segment.restarts(chunk * size + _tokens(size))
        decays = Decays(step, steps.A_log2, restarts)

        state_scaling = scaling_for_state_update(decays.to_state, dtype)
        to_state = tn.shared(state_scaling.apply(decays.to_state), name="decays")
        score_scaling = scaling_for_scores(scores, step, steps.A_log2, restarts, dtype)
        mixing = score_scaling.apply(decays.between_tokens(scores)).to(dtype)

        if restarts is not None:  # Reading another sequence's state may overflow, and infinity times 0 is NaN.
            y.set(tn.where(decays.from_state[:, None] == 0, 0.0, y))
        score_scaling.accumulate(y, decays.from_state[:, None], mixing, x)
        state_scaling.accumulate(state, decays.across_chunk, (x.T * to_state).to(dtype), B)

        y += x * skip
        apply_gate(y, z_tiles[chunk, part])
        tn.store(out_tiles[chunk, part], y.to(dtype))


def scan_by_tokens(
    state: tn.Var, head: HeadTensors, segment: Segment, steps: HeadSteps, skip: tn.View, part: tn.Index
) -> None:
    """The same as `scan_by_chunks`, by the recurrence itself. It uses no tensor cores, and is many times slower."""
    channels, state_dim = state.shape
    for t in tn.loop(segment.length):
        step = steps.length(tn.load(head.dt[t], name="one_dt"))
        x = tn.load(head.x[t].tiled(channels)[part]).to(tn.f32)
        state.set(tn.where(segment.restarts(t), 0.0, state * tn.exp2(step * steps.A_log2)))
        state += (step * x)[:, None] * tn.load(head.B[t].tiled(state_dim)[0])
        C = tn.load(head.C[t].tiled(state_dim)[0])
        y = tn.var((state * C).sum(axis=1)[:, 0] + x * tn.load(skip))
        apply_gate(y, head.z[t].tiled(channels)[part])
        tn.store(head.out[t].tiled(channels)[part], y.to(head.out.dtype))
