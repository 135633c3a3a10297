"""Mamba-2's scan, on tensor cores: the kernel's arguments, its schedule and its work items.

A block walks some channels of one head through a whole sequence, a chunk of tokens at a time. Their state stays in its
registers all the way, so one launch does what takes five in `mamba_ssm`. `ssd.py` has the algorithm.
"""

from math import e, inf, log2
from typing import Annotated

import turnout as tn
from turnout.kernels.common.check_inputs import for_chunk_scan
from turnout.kernels.common.sequence_gaps import fill_gaps
from turnout.kernels.common.sequences import Sequences
from turnout.kernels.mamba.segments import Packing, Segment, Segments
from turnout.kernels.mamba.ssd import HeadSteps, HeadTensors, scan_by_chunks, scan_by_tokens
from turnout.kernels.mamba.steps import ANY_STRIDES, BIAS_DTYPE, DTYPES, SKIP_DTYPE

DTYPE = tn.Switch("dtype", tn.f16, tn.bf16)
DT_DTYPE = tn.Switch("dt_dtype", *DTYPES)
STATE_DIM = tn.Switch("state_dim", 16, 64, 128, 256, pick=lambda B: B.shape[3], fallback={16: 64, 64: 128, 128: 256})
PACKED = tn.Flag(
    "packed", pick=lambda seq_idx, cu_seqlens: tn.given(seq_idx) | tn.given(cu_seqlens), fallback={False: True}
)
DEFAULT_VARIANTS = [
    {
        "dtype": dtype,
        "dt_dtype": dtype,
        "packed": (False, True),
        "skip_dtype": (dtype, tn.f32, "none"),
        "bias_dtype": (dtype, tn.f32, "none"),
    }
    for dtype in DTYPE.values
]

Tokens = Annotated[tn.In, DTYPE, "batch", "time", "heads", "p"]
Mixer = Annotated[tn.In, DTYPE, "batch", "time", "groups", "n"]


class States(tn.ArgumentGroup):
    """The states that a scan starts from, and those that it leaves."""

    initial: Annotated[tn.In, tn.f32, "starts", "heads", "p", "n"] = tn.absent
    """One for each row, or for each sequence of `cu_seqlens`. Without them, states start as zeros."""
    final: Annotated[tn.Out, tn.f32, "batch", "heads", "p", "n"] = tn.absent
    """After each row's last token."""
    ends: Annotated[tn.Out, tn.f32, "sequences", "heads", "p", "n"] = tn.absent
    """After the last token of each sequence of `cu_seqlens`."""


class StepOptions(tn.ArgumentGroup):
    """A step is `dt + dt_bias`, through softplus if that is asked for, and then clamped from `least` to `most`."""

    softplus: tn.boolean = False
    least: tn.f32 = 0.0
    most: tn.f32 = inf


def schedule(arch: tn.Arch, state_dim: int) -> tn.Schedule:
    """A tile is a chunk's tokens by some of a head's channels. Each warp has 16 of its rows."""
    has_large_state = state_dim > 128
    size = 32 if has_large_state and arch == tn.sm86 else 64  # sm86 has the least shared memory.
    warps = size // 16
    tokens_per_lane = size // 32
    return tn.Schedule(
        tile=(size, size),
        warps=(warps, 1),
        # Two blocks on a multiprocessor hide each other's waits for their asynchronous products.
        resident=2 if arch.has("wgmma") and not has_large_state else 1,
        # Only sm90 has room for two chunks of a large B and C.
        depth={...: 1 if has_large_state and arch != tn.sm90 else 2},
        # Every warp holds all of a chunk's steps (the warps' stride is 0), so that it can sum them with no barrier.
        register_layouts={"dt": tn.Layout(((32, warps), tokens_per_lane), ((tokens_per_lane, 0), 1))},
    )


@tn.kernel(schedule=schedule, default_variants=DEFAULT_VARIANTS, check_inputs=for_chunk_scan)
def mamba_chunk_scan(
    plan: tn.Schedule,
    x: Tokens,
    dt: Annotated[tn.In, DT_DTYPE, "batch", "time", "heads", ANY_STRIDES],
    A: Annotated[tn.In, tn.f32, "heads", ANY_STRIDES],
    B: Mixer,
    C: Mixer,
    out: Annotated[tn.Out, DTYPE, "batch", "time", "heads", "p"],
    D: Annotated[tn.In, SKIP_DTYPE, "heads", "p", ANY_STRIDES] = tn.absent,
    z: Tokens = tn.absent,
    dt_bias: Annotated[tn.In, BIAS_DTYPE, "heads", ANY_STRIDES] = tn.absent,
    *,
    packing: Packing,
    states: States,
    options: StepOptions,
    state_dim: Annotated[int, STATE_DIM],
    packed: Annotated[bool, PACKED],
) -> None:
    """Runs this recurrence over time, for each of the `p` channels of each head:

        step  = dt + dt_bias, then softplus if asked, then clamped from least to most
        state = exp(step * A) * state + step * B * x
        out   = (C . state + D * x) * silu(z)

    A channel's state has `n` numbers. Each group of B and C serves a run of heads. `seq_idx` and `cu_seqlens` mark
    packed sequences. `initial` gives the first states, `final` takes each row's last, and `ends` each sequence's.
    """
    chunk_size, tile_channels = plan.tile
    batch, time, heads, channels = x.shape
    groups = B.shape[2]
    tn.require(B.shape[3] <= state_dim, f"the state size must be at most state_dim, {state_dim}")
    tn.require((groups > 0) & (heads % groups == 0), "the heads must be a multiple of B's and C's groups")
    segments = Segments(batch, time, packing, states.initial.shape[0], packed)
    tn.require(options.least <= options.most, "least must not be above most, and neither may be NaN")
    tn.require(
        ~tn.given(states.ends) | (states.ends.shape[0] == segments.sequences),
        "ends needs cu_seqlens, and a state for each",
    )

    def head_tensors(segment: Segment, h: tn.Index) -> HeadTensors:
        return HeadTensors(
            x=segment.tokens_of(x)[:, h],
            z=segment.tokens_of(z)[:, h],
            out=segment.tokens_of(out)[:, h],
            dt=segment.tokens_of(dt)[:, h],
            B=segment.tokens_of(B)[:, h // (heads // groups)],
            C=segment.tokens_of(C)[:, h // (heads // groups)],
        )

    def store_state(state: tn.Tile, segment: Segment, h: tn.Index, part: tn.Index) -> None:
        """Writes the state at a segment's end to whichever results the caller asked for."""
        if packed:
            tn.store(states.ends[segment.number, h].tiled(tile_channels, state_dim)[part, 0], state)
        with tn.when(segment.is_last):
            tn.store(states.final[segment.row, h].tiled(tile_channels, state_dim)[part, 0], state)

    for part, h, item in tn.tiles(tn.cdiv(channels, tile_channels), heads, segments.work_items):
        A_log2 = tn.load(A[h]) * log2(e)
        steps = HeadSteps(A_log2, tn.load(dt_bias[h]), options.softplus, options.least, options.most)
        skip_view = D[h].tiled(tile_channels)[part]
        initial_view = states.initial[item, h].tiled(tile_channels, state_dim)[part, 0]
        skip = tn.load(skip_view).to(tn.f32)
        state = tn.var(tn.load(initial_view))
        for segment in segments.of_item(item):
            scan_by_chunks(state, head_tensors(segment, h), segment, steps, skip, part, chunk_size)
            store_state(state, segment, h, part)

        # Within a chunk, sequences are kept apart by factors of 0. That fails for an infinity or a NaN, and then the
        # state is never finite again. So that is the sign to do the item over, in a way that mixes nothing.
        if packed:
            is_finite = abs(state).max(axis=1).max(axis=0)[0, 0] < inf
            with tn.when(tn.given(packing.seq_idx) & ~is_finite):
                state.set(tn.load(initial_view))
                for segment in segments.of_item(item):
                    scan_by_tokens(state, head_tensors(segment, h), segment, steps, skip_view, part)
                    store_state(state, segment, h, part)

    if packed:  # A second launch gives zeros to tokens in no sequence, and NaN to every result if cu_seqlens is wrong.
        results = [(segments.table, out)]
        for result in (states.final, states.ends):
            results.append((Sequences(result.shape[0], result.shape[1]), result))
        fill_gaps(results)
