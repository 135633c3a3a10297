"""The main loop of Mamba-2's scan: the state space duality (SSD) algorithm.

A head has one decay for each token, whatever the channel. So a chunk of tokens can be done with matrix products. Let
`log_decay[t]` be the sum of `step * A` over the chunk's tokens up to and including t. Then, for tokens s <= t:

    mixing[t, s] = (C[t] . B[s]) * exp(log_decay[t] - log_decay[s]) * step[s]

    y     = mixing @ x                                                from the chunk's own tokens
          + exp(log_decay) * (C @ state.T)                            from all earlier chunks
    state = exp(log_decay[last]) * state
          + (x.T * exp(log_decay[last] - log_decay) * step) @ B

The first product is causal attention with no softmax, in which C is the queries, B the keys and x the values. The code
works in powers of two, which the hardware has an instruction for. It also computes y transposed. The state is then a
left operand, which the tensor cores take from the registers that it lies in.
"""

from collections.abc import Iterator
from typing import NamedTuple

import turnout as tn
from turnout.kernels.mamba.chunk_schedules import Plan
from turnout.kernels.mamba.f16_scaling import (
    scaling_for_rows,
    scaling_for_scores,
    scaling_for_state,
    sums_for_scores,
)
from turnout.kernels.mamba.segments import Segment
from turnout.kernels.mamba.steps import apply_gate, step_length

# A decay by this power of two leaves nothing of an f32 state, and such a growth overflows. A token's steeper one is
# cut to it, or it would take the digits that the gentle ones after it need in their running sum.
STEEPEST = 128.0
SUMMARY_CHUNKS = 8  # in a stretch of the launch that summarises spans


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


class Stretch(NamedTuple):
    """A few chunks whose steps are worked out together, before the main loop. One chunk has too few for a block."""

    chunks: tn.Index
    """How many of its chunks have tokens."""
    first_chunk: tn.Index
    token: tn.Tile
    """Counted from the segment's start. Like `step`, it has a row for each chunk."""
    step: tn.Tile


def _stretches(dt: tn.View, length: tn.Index, steps: HeadSteps, shape: tuple[int, int]) -> Iterator[Stretch]:
    """A run-time loop over `length` tokens. A stretch's `shape` is its chunks by the tokens of each."""
    most_chunks, size = shape
    chunks = tn.cdiv(length, size)
    row, column = tn.indices(shape)

    def tokens(stretch: tn.Index) -> tn.Tile:
        return (stretch * most_chunks + row) * size + column

    next_dt = tn.var(tn.load(dt[:length][tokens(0)]))  # Each trip loads the next one's, and so never waits for it.
    for stretch in tn.loop(tn.cdiv(chunks, most_chunks)):
        token = tokens(stretch)
        step = tn.where(token < length, steps.length(next_dt), 0.0)  # A step of 0 leaves the state as it is.
        next_dt.set(tn.load(dt[:length][tokens(stretch + 1)]))
        first_chunk = stretch * most_chunks
        yield Stretch(tn.minimum(chunks - first_chunk, most_chunks), first_chunk, token, step)


class Restarts(NamedTuple):
    """For each token, whether the state returns to zero just before it, and just after it."""

    before: tn.Tile
    after: tn.Tile


class Decays:
    """The four ways in which a chunk's decays weigh what flows through it, for each chunk of a stretch.

        incoming state ---------------- across_chunk ----------------> outgoing state
                \\                                                        ^
              from_state                                             to_state
                  v                                                    /
                 y[t] <------------- between_tokens ------------- x[s]

    Where `restarts` says that a new sequence begins, every weight that crosses that point is 0.

    They lie in shared memory, since they are read along the rows and the columns of products. Row k is for chunk k.
    """

    def __init__(self, step: tn.Tile, A_log2: tn.Tile, restarts: Restarts | None, dtype: tn.DType) -> None:
        self._size = size = step.shape[1]
        _, token = tn.indices(step.shape)
        log_decay = tn.cumsum(own_log_decay(step, A_log2), axis=1)
        last_log_decay = tn.where(token == size - 1, log_decay, 0.0).sum(axis=1)
        from_state = tn.exp2(log_decay)
        to_state = step * tn.exp2(last_log_decay - log_decay)

        self._sequence_end: tn.Tile | None = None
        if restarts is not None:
            # For each token, the first later one of its chunk that starts a sequence, or else the chunk's size.
            sequence_end = tn.scan(tn.minimum, tn.where(restarts.after, token + 1, size), axis=1, reverse=True)
            first_start = tn.where(restarts.before, token, size).min(axis=1)
            from_state = tn.where(token < first_start, from_state, 0.0)
            to_state = tn.where(sequence_end == size, to_state, 0.0)
            self._sequence_end = tn.shared(sequence_end, name="until")

        scaling = scaling_for_rows(to_state, dtype)
        self.state_scaling = scaling.shared(name="decays")
        self.to_state = tn.shared(scaling.apply(to_state), name="decays")
        self.from_state = tn.shared(from_state, name="decays")
        self._log_decay = tn.shared(log_decay, name="decays")
        self._step = tn.shared(step, name="decays")

    def across_chunk(self, k: tn.Index) -> tn.Tile:
        return self.from_state[k, self._size - 1]

    def between_tokens(self, scores: tn.Tile, k: tn.Index) -> tn.Tile:
        """The mixing matrix, from `scores = C @ B.T`. Row t and column s say how much of x[s] is in y[t]."""
        later, earlier = tn.indices(scores.shape)
        is_visible = earlier <= later
        if self._sequence_end is not None:
            is_visible = is_visible & (later < self._sequence_end[k])
        decay = tn.exp2(self._log_decay[k][:, None] - self._log_decay[k])
        return tn.where(is_visible, scores * decay * self._step[k], 0.0)


def own_log_decay(step: tn.Tile, A_log2: tn.Tile) -> tn.Tile:
    return tn.clamp(step * A_log2, -STEEPEST, STEEPEST)


def scan_by_chunks(
    state: tn.Var, head: HeadTensors, segment: Segment, steps: HeadSteps, skip: tn.View, part: tn.Index, plan: Plan
) -> None:
    """Writes a segment's output for tile `part` of a head's channels, and moves their `state` to its end.

    `skip` is D for these channels. Here x and y have a row for each channel, as the state has.
    """
    channels, state_dim = state.shape
    size = plan.tile[0]
    dtype = head.x.dtype
    x_tiles = head.x.tiled(size, channels)
    z_tiles = head.z.tiled(size, channels)
    out_tiles = head.out.tiled(size, channels)
    B_tiles = head.B.tiled(size, state_dim)
    C_tiles = head.C.tiled(size, state_dim)
    skip_column = tn.load(skip).to(tn.f32)[:, None]
    # A thread holds few rows of the scores' product, and many columns. So the rows are the earlier tokens, which have
    # more to look up. But f16 needs each later token's greatest score, and that is cheap only along a row.
    rows_are_later = dtype is tn.f16

    for stretch in _stretches(head.dt, segment.length, steps, (plan.stretch, size)):
        restarts = None
        if segment.labels is not None:
            restarts = Restarts(segment.restarts(stretch.token), segment.restarts(stretch.token + 1))
        decays = Decays(stretch.step, steps.A_log2, restarts, dtype)
        step_sums = sums_for_scores(stretch.step, steps.A_log2, restarts.before if restarts else None, dtype)

        for k in tn.loop(stretch.chunks):
            chunk = stretch.first_chunk + k
            with tn.stage("narrow"):
                read_scaling = scaling_for_state(state, dtype)
                narrow_state = read_scaling.apply(state).to(dtype)
                if plan.shares_state:
                    narrow_state = tn.shared(narrow_state, name="state")

            with tn.stage("scores"):
                C = tn.load(C_tiles[chunk, 0])
                B = tn.load(B_tiles[chunk, 0])
                product = C @ B.T if rows_are_later else B @ C.T

            with tn.stage("read"):
                y = tn.var(narrow_state @ C.T)

            with tn.stage("mix"):
                scores = product if rows_are_later else product.T
                score_scaling = scaling_for_scores(scores, step_sums, k)
                mixing = tn.shared(score_scaling.apply(decays.between_tokens(scores, k)).to(dtype), name="mixing")
                y_scaling = score_scaling.shared(name="score_scales")

            with tn.stage("add"):
                x_in_shared = tn.load(x_tiles[chunk, part], name="x").T
                x = tn.var(x_in_shared)  # The variable keeps it in registers, for all three of its uses if it can.
                x_as_y_lies = x if plan.warps[1] == 1 else x_in_shared
                read_scaling.undo(y)
                from_state = decays.from_state[k]
                if restarts is not None:  # Reading another sequence's state may overflow, and infinity times 0 is NaN.
                    y.set(tn.where(from_state == 0, 0.0, y))
                y.set(y_scaling.apply(y * from_state + x_as_y_lies * skip_column))
                y += x @ mixing.T

                # The state's operands are weighed while that product runs, and y is stored while the state's runs.
                state_scaling = decays.state_scaling.row(k)
                state *= state_scaling.apply(decays.across_chunk(k))
                weighed_x = (x * decays.to_state[k]).to(dtype)
                y_scaling.undo(y)
                apply_gate(y, z_tiles[chunk, part].permute(1, 0))
                state += weighed_x @ B
                tn.store(out_tiles[chunk, part].permute(1, 0), y.to(dtype))
                state_scaling.undo(state)


def summarise(
    state: tn.Var, head: HeadTensors, length: tn.Index, steps: HeadSteps, part: tn.Index, size: int
) -> tn.Tile:
    """Moves `state` over `length` tokens, among which it never restarts. Returns the factor by which they decay it.

    With no output to give, the state is not needed after each chunk. So a whole stretch counts as one long chunk.
    """
    channels, state_dim = state.shape
    dtype = head.x.dtype
    x_tiles = head.x.tiled(size, channels)
    B_tiles = head.B.tiled(size, state_dim)

    total_decay = tn.var(1.0)
    for stretch in _stretches(head.dt, length, steps, (SUMMARY_CHUNKS, size)):
        step = stretch.step.reshape(SUMMARY_CHUNKS * size)
        log_decay = own_log_decay(step, steps.A_log2)
        later_log_decay = tn.cumsum(log_decay, axis=0, reverse=True) - log_decay
        to_state = step * tn.exp2(later_log_decay)
        decay = tn.exp2(log_decay.sum())
        total_decay *= decay

        scaling = scaling_for_rows(to_state, dtype)
        weights = tn.shared(scaling.apply(to_state).reshape(SUMMARY_CHUNKS, size), name="weights")
        state *= scaling.apply(decay)
        for k in tn.loop(stretch.chunks):
            chunk = stretch.first_chunk + k
            x = tn.load(x_tiles[chunk, part])
            state += (x.T * weights[k]).to(dtype) @ tn.load(B_tiles[chunk, 0])
        scaling.undo(state)
    return total_decay


def scan_by_tokens(
    state: tn.Var, head: HeadTensors, segment: Segment, steps: HeadSteps, skip: tn.View, part: tn.Index
) -> None:
    """The same as `scan_by_chunks`, by the recurrence itself. It uses no tensor cores, and is many times slower."""
    channels, state_dim = state.shape
    for t in tn.loop(segment.length):
        step = steps.length(tn.load(head.dt[t], name="one_dt"))
        x = tn.load(head.x[t].tiled(channels)[part], name="one_x").to(tn.f32)
        state.set(tn.where(segment.restarts(t), 0.0, state * tn.exp2(step * steps.A_log2)))
        state += (step * x)[:, None] * tn.load(head.B[t].tiled(state_dim)[0])
        C = tn.load(head.C[t].tiled(state_dim)[0])
        y = tn.var((state * C).sum(axis=1)[:, 0] + x * tn.load(skip))
        apply_gate(y, head.z[t].tiled(channels)[part], name="one_z")
        tn.store(head.out[t].tiled(channels)[part], y.to(head.out.dtype))
