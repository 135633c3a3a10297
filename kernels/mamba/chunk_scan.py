"""Mamba-2's scan on tensor cores. A block walks one head of one sequence, and the state never leaves its registers.

Within a chunk, y = (C @ B.T * decays) @ x is attention with no softmax. The state brings in all earlier chunks.
"""

from math import e, inf, log2
from typing import Annotated, Any, NamedTuple

import turnout as tn
from turnout.kernels.common.check_inputs import for_chunk_scan
from turnout.kernels.common.sequence_gaps import fill_gaps
from turnout.kernels.common.sequences import Sequences
from turnout.kernels.mamba.ranges import read_state, scaling_for_pairs, scaling_for_writes
from turnout.kernels.mamba.segments import Segment, Segments
from turnout.kernels.mamba.steps import ANY, BIAS, DTYPES, SKIP, gate, step_length

DTYPE = tn.Switch("dtype", tn.f16, tn.bf16)
STEP = tn.Switch("dt_dtype", *DTYPES)
STATE = tn.Switch("state_dim", 16, 64, 128, 256, pick=lambda B: B.shape[3], fallback={16: 64, 64: 128, 128: 256})
PACKED = tn.Flag(
    "packed", pick=lambda seq_idx, cu_seqlens: tn.given(seq_idx) | tn.given(cu_seqlens), fallback={False: True}
)
DEFAULT_VARIANTS = [
    {"dtype": dtype, "dt_dtype": dtype, "packed": (False, True), "skip_dtype": kinds, "bias_dtype": kinds}
    for dtype in DTYPE.values
    for kinds in [(dtype, tn.f32, "none")]
]
Tokens = Annotated[tn.In, DTYPE, "batch", "time", "heads", "p"]
Mixer = Annotated[tn.In, DTYPE, "batch", "time", "groups", "n"]
# A decay by this power of two leaves nothing of an f32 state, and such a growth overflows. A token's steeper one is
# cut to it, or it would take the digits that the gentle ones after it need in their running sum.
STEEPEST = 128.0


class Steps(NamedTuple):
    """How one head turns `dt` into steps. Over a step, the state is multiplied by 2 ** (step * rate)."""

    rate: tn.Tile
    bias: tn.Tile
    softplus: tn.Tile
    least: tn.Tile
    most: tn.Tile

    def length(self, dt: tn.Tile) -> Any:
        return tn.clamp(step_length(dt, self.bias, self.softplus), self.least, self.most)


class Head(NamedTuple):
    """One head's part of each tensor within one segment, with time first."""

    x: tn.View
    z: tn.View
    out: tn.View
    dt: tn.View
    B: tn.View
    C: tn.View


def schedule(arch: tn.Arch, state_dim: int) -> tn.Schedule:
    """A tile is a chunk's tokens by a head's channels. Two blocks on a multiprocessor hide each other's waits."""
    size = 32 if arch == tn.sm86 and state_dim > 128 else 64
    warps, each = size // 16, size // 32
    return tn.Schedule(
        tile=(size, size),
        warps=(warps, 1),
        resident=2 if arch == tn.sm90 and state_dim <= 128 else 1,
        depth=2 if arch == tn.sm90 or state_dim <= 128 else 1,
        # Every warp holds a whole chunk's steps, so that it can sum them with no barrier.
        register_layouts={"dt": tn.Layout(((32, warps), each), ((each, 0), 1))},
    )


@tn.kernel(schedule=schedule, default_variants=DEFAULT_VARIANTS, check_inputs=for_chunk_scan)
def mamba_chunk_scan(
    plan: tn.Schedule,
    x: Tokens,
    dt: Annotated[tn.In, STEP, "batch", "time", "heads", ANY],
    A: Annotated[tn.In, tn.f32, "heads", ANY],
    B: Mixer,
    C: Mixer,
    out: Annotated[tn.Out, DTYPE, "batch", "time", "heads", "p"],
    D: Annotated[tn.In, SKIP, "heads", "p", ANY] = tn.absent,
    z: Tokens = tn.absent,
    dt_bias: Annotated[tn.In, BIAS, "heads", ANY] = tn.absent,
    seq_idx: Annotated[tn.In, tn.i32, "batch", "time", ANY] = tn.absent,
    cu_seqlens: Annotated[tn.In, tn.i32, "sequences + 1", ANY] = tn.absent,
    initial: Annotated[tn.In, tn.f32, "starts", "heads", "p", "n"] = tn.absent,
    final: Annotated[tn.Out, tn.f32, "batch", "heads", "p", "n"] = tn.absent,
    ends: Annotated[tn.Out, tn.f32, "sequences", "heads", "p", "n"] = tn.absent,
    softplus: tn.boolean = False,
    least: tn.f32 = 0.0,
    most: tn.f32 = inf,
    *,
    state_dim: Annotated[int, STATE],
    packed: Annotated[bool, PACKED],
) -> None:
    """docs/mamba.md describes the arguments."""
    (size, width), (batch, time, heads, channels), groups = plan.tile, x.shape, B.shape[2]
    tn.require(B.shape[3] <= state_dim, f"the state size must be at most state_dim, {state_dim}")
    tn.require((groups > 0) & (heads % groups == 0), "the heads must be a multiple of B's and C's groups")
    segments = Segments(batch, time, seq_idx, cu_seqlens, initial.shape[0], packed)
    tn.require(least <= most, "least must not be above most, and neither may be NaN")
    tn.require(~tn.given(ends) | (ends.shape[0] == segments.sequences), "ends needs cu_seqlens, and a state for each")

    def head_in(segment: Segment, h: tn.Index) -> Head:
        mixers = (segment.of(tensor)[:, h // (heads // groups)] for tensor in (B, C))
        return Head(*(segment.of(tensor)[:, h] for tensor in (x, z, out, dt)), *mixers)

    def hand_over(state: tn.Tile, segment: Segment, h: tn.Index, part: tn.Index) -> None:
        if packed:
            tn.store(ends[segment.number, h].tiled(width, state_dim)[part, 0], state)
        with tn.when(segment.is_last):
            tn.store(final[segment.row, h].tiled(width, state_dim)[part, 0], state)

    for part, h, item in tn.tiles(tn.cdiv(channels, width), heads, segments.items):
        steps = Steps(tn.load(A[h]) * log2(e), tn.load(dt_bias[h]), softplus, least, most)
        skips, first_state = D[h].tiled(width)[part], initial[item, h].tiled(width, state_dim)[part, 0]
        skip, state = tn.load(skips).to(tn.f32), tn.var(tn.load(first_state))
        for segment in segments.of(item):
            _scan_by_chunks(state, head_in(segment, h), segment, part, size, steps, skip)
            hand_over(state, segment, h, part)

        # Within a chunk, sequences are kept apart by factors of 0. That fails for an infinity or a NaN, and then the
        # state is never finite again. So that is the sign to do the item over, in a way that mixes nothing.
        if packed:
            is_finite = abs(state).max(axis=1).max(axis=0)[0, 0] < inf
            with tn.when(tn.given(seq_idx) & ~is_finite):
                state.set(tn.load(first_state))
                for segment in segments.of(item):
                    _scan_by_tokens(state, head_in(segment, h), segment, part, steps, skips)
                    hand_over(state, segment, h, part)

    if packed:
        states = [(Sequences(each.shape[0], each.shape[1]), each) for each in (final, ends)]
        fill_gaps([(segments.table, out), *states])


def _scan_by_chunks(
    state: Any, own: Head, segment: Segment, part: tn.Index, size: int, steps: Steps, skip: tn.Tile
) -> None:
    """Writes one part of a head's channels for a whole segment, and moves the variable `state` to its end."""
    (width, state_dim), dtype = state.shape, own.x.dtype
    xs, zs, outs = (view.tiled(size, width) for view in (own.x, own.z, own.out))
    bs, cs, dts = own.B.tiled(size, state_dim), own.C.tiled(size, state_dim), own.dt.tiled(size)
    coming = tn.var(tn.load(dts[0]))
    for c in tn.loop(xs.shape[0]):
        tile, writes, reads = tn.load(xs[c, part]), tn.load(bs[c, 0]), tn.load(cs[c, 0])
        y = tn.var(read_state(reads, state))
        pairs = reads @ writes.T
        step = steps.length(coming)  # This runs under both products.
        step = tn.where(tn.indices(size)[0] < segment.length - c * size, step, 0.0)
        coming.set(tn.load(dts[c + 1]))
        restarts = None if segment.labels is None else segment.restarts(c * size + tn.indices(size)[0])
        within, inward, outward, kept = _decays(step, steps.rate, restarts)
        for_writes = scaling_for_writes(outward, dtype)
        outward = tn.shared(for_writes.applied(outward), name="decays")
        for_pairs = scaling_for_pairs(pairs, step, steps.rate, restarts, dtype)
        mixed = for_pairs.applied(within(pairs)).to(dtype)
        if restarts is not None:  # Reading another sequence's state may overflow, even though that state is finite.
            y.set(tn.where(inward[:, None] == 0, 0.0, y))
        for_pairs.add_product(y, inward[:, None], mixed, tile)
        for_writes.add_product(state, kept, (tile.T * outward).to(dtype), writes)
        y += tile * skip
        gate(y, zs[c, part])
        tn.store(outs[c, part], y.to(dtype))


def _decays(step: tn.Tile, rate: tn.Tile, restarts: tn.Tile | None) -> tuple[Any, ...]:
    """How much of each token reaches later ones, of the state each token, of each token the next state, and of the
    state the next. Each is a power of two of a difference in level, which falls by `step * rate` at every token."""
    level, size = tn.cumsum(tn.clamp(step * rate, -STEEPEST, STEEPEST), axis=0), step.shape[0]
    last = tn.where(tn.indices(size)[0] == size - 1, level, 0.0).sum(axis=0)[0]
    inward, outward, kept = tn.exp2(level), step * tn.exp2(last - level), tn.exp2(last)
    now, then = tn.indices((size, size))
    since: Any = 0  # the first token that each token hears
    if restarts is not None:
        latest = tn.scan(tn.maximum, tn.where(restarts, tn.indices(size)[0], -1), axis=0)
        final = latest.max(axis=0)[0]
        inward, outward = tn.where(latest < 0, inward, 0.0), tn.where(tn.indices(size)[0] >= final, outward, 0.0)
        kept, since = tn.where(final < 0, kept, 0.0), tn.shared(latest, name="since")[:, None]
    level, step, inward = (tn.shared(each, name="decays") for each in (level, step, inward))

    def within(pairs: tn.Tile) -> Any:
        heard = (then <= now) & (restarts is None or then >= since)
        return tn.where(heard, pairs * tn.exp2(level[:, None] - level) * step, 0.0)

    return within, inward, outward, kept


def _scan_by_tokens(state: Any, own: Head, segment: Segment, part: tn.Index, steps: Steps, skips: tn.View) -> None:
    """The recurrence as it is defined. It uses no tensor cores, and is many times slower."""
    width, state_dim = state.shape
    for t in tn.loop(segment.length):
        step = steps.length(tn.load(own.dt[t], name="one_dt"))
        signal = tn.load(own.x[t].tiled(width)[part]).to(tn.f32)
        state.set(tn.where(segment.restarts(t), 0.0, state * tn.exp2(step * steps.rate)))
        state += (step * signal)[:, None] * tn.load(own.B[t].tiled(state_dim)[0])
        y = tn.var((state * tn.load(own.C[t].tiled(state_dim)[0])).sum(axis=1)[:, 0] + signal * tn.load(skips))
        gate(y, own.z[t].tiled(width)[part])
        tn.store(own.out[t].tiled(width)[part], y.to(own.out.dtype))
