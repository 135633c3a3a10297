"""Mamba-2's scan, on tensor cores: the kernel's arguments and its launches.

A block walks some channels of one head through a sequence, a chunk of tokens at a time. Their state stays in its
registers all the way, so one launch does what takes five in `mamba_ssm`. `ssd.py` has the algorithm. If that gives too
few blocks, the sequences are cut into spans, as `spans.py` describes.
"""

from math import e, inf, log2
from typing import Annotated

import turnout as tn
from turnout.kernels.common.check_inputs import for_chunk_scan
from turnout.kernels.common.sequence_gaps import fill_gaps
from turnout.kernels.common.sequences import Sequences
from turnout.kernels.mamba.chunk_schedules import Plan, schedule
from turnout.kernels.mamba.segments import Packing, Segment, Segments
from turnout.kernels.mamba.spans import SpanMemory, Spans
from turnout.kernels.mamba.ssd import HeadSteps, HeadTensors, scan_by_chunks, scan_by_tokens, summarise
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


def check_scan(x: tn.View, B: tn.View, options: StepOptions, state_dim: int) -> None:
    """What both passes require."""
    heads, groups = x.shape[2], B.shape[2]
    tn.require(B.shape[3] <= state_dim, f"the state size must be at most state_dim, {state_dim}")
    tn.require((groups > 0) & (heads % groups == 0), "the heads must be a multiple of B's and C's groups")
    tn.require(options.least <= options.most, "least must not be above most, and neither may be NaN")


@tn.kernel(schedule=schedule, default_variants=DEFAULT_VARIANTS, check_inputs=for_chunk_scan)
def mamba_chunk_scan(
    plan: Plan,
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
    memory: SpanMemory,
    state_dim: Annotated[int, STATE_DIM],
    packed: Annotated[bool, PACKED],
) -> None:
    """Runs this recurrence over time, for each of the `p` channels of each head:

        step  = dt + dt_bias, then softplus if asked, then clamped from least to most
        state = exp(step * A) * state + step * B * x
        out   = (C . state + D * x) * silu(z)

    A channel's state has `n` numbers. Each group of B and C serves a run of heads. `seq_idx` and `cu_seqlens` mark
    packed sequences. `initial` gives the first states, `final` takes each row's last, and `ends` each sequence's.

    If the rows and heads are too few to fill the card, give `span_gains`, `span_decays` and `cut_table` as working
    memory. Each row is then cut in time as often as their shapes say.
    """
    chunk_size, tile_channels = plan.tile
    batch, time, heads, channels = x.shape
    groups = B.shape[2]
    check_scan(x, B, options, state_dim)
    segments = Segments(batch, time, packing, states.initial.shape[0], packed)
    spans = Spans(segments, memory, chunk_size)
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

    def head_steps(h: tn.Index) -> HeadSteps:
        return HeadSteps(tn.load(A[h]) * log2(e), tn.load(dt_bias[h]), options.softplus, options.least, options.most)

    def state_tile(head_states: tn.View, part: tn.Index) -> tn.View:
        return head_states.tiled(tile_channels, state_dim)[part, 0]

    def scan_item(part: tn.Index, h: tn.Index, row: tn.Index, item: tn.Tile, by_tokens: bool) -> tn.Tile:
        """Scans one work item, and returns whether its states were all finite."""

        def initial_state(index: tn.Index) -> tn.Tile:
            return tn.load(state_tile(states.initial[index, h], part))

        steps = head_steps(h)
        skip = D[h].tiled(tile_channels)[part]
        walk = spans.walk(row, item)
        state = tn.var(initial_state(segments.initial_index(row, walk.start.segment)))
        with tn.when(spans.is_cut & (item > 0)):
            spans.carry_in(state, row, item, h, part)

        is_finite = tn.var(True)
        for segment in segments.along(walk, state, initial_state):
            if by_tokens:
                scan_by_tokens(state, head_tensors(segment, h), segment, steps, skip, part)
            else:
                scan_by_chunks(state, head_tensors(segment, h), segment, steps, skip, part, plan)
            if packed:
                tn.store(state_tile(states.ends[segment.ends_sequence, h], part), state)
            with tn.when(segment.ends_row):
                tn.store(state_tile(states.final[row, h], part), state)
            is_finite &= abs(state).max() < inf
        return is_finite

    if packed:
        spans.find_cuts()

    parts = tn.cdiv(channels, tile_channels)
    for part, h, cut, row in tn.tiles(parts, heads, spans.cuts, batch, schedule=plan.for_summaries()):
        tail = spans.tail(row, cut)
        gain = tn.var(tn.load(state_tile(states.initial[tail.source, h], part)))
        decay = summarise(gain, head_tensors(tail.tokens, h), tail.tokens.length, head_steps(h), part, chunk_size)
        tn.store(state_tile(memory.span_gains[row, cut, h], part), gain)
        with tn.when(part == 0):
            tn.store(memory.span_decays[row, cut, h], decay)

    for part, h, item, row in tn.tiles(parts, heads, spans.items_in_a_row, batch):
        is_finite = scan_item(part, h, row, item, by_tokens=False)
        # Within a chunk, sequences are kept apart by factors of 0. That fails for an infinity or a NaN, and then the
        # state is never finite again. So that is the sign to do the item over, in a way that mixes nothing.
        if packed:
            with tn.when(tn.given(packing.seq_idx) & ~is_finite):
                scan_item(part, h, row, item, by_tokens=True)

    if packed:  # A last launch gives zeros to tokens in no sequence, and NaN to every result if cu_seqlens is wrong.
        results = [(segments.table, out)]
        for result in (states.final, states.ends):
            results.append((Sequences(result.shape[0], result.shape[1]), result))
        fill_gaps(results)
