"""Mamba-1's scan. Every channel has a decay of its own for each number of its state, so no matrix product helps.

A warp takes one channel, and walks through time a chunk at a time. Within a chunk, each of the state's n numbers gets
a parallel scan over the tokens, which starts from the value that the last chunk left:

                     chunk 0                chunk 1
    state[0]    0 -> scan over time ------> scan over time ------> ...
    state[1]    0 -> scan over time ------> scan over time ------> ...
    ...
    y           the sum of C[k] * state[k]
"""

from math import e, log2
from typing import Annotated

import turnout as tn
from turnout.kernels.common.check_inputs import for_selective_scan
from turnout.kernels.mamba.steps import (
    ANY_STRIDES,
    BIAS_DTYPE,
    DTYPES,
    MAX_STATES,
    SKIP_DTYPE,
    StepMap,
    apply_gate,
    step_length,
    strides_axis,
)

DTYPE = tn.Switch("dtype", *DTYPES)
MIXER_DTYPE = tn.Switch("mixer_dtype", *DTYPES)  # of B and C
STRIDES = strides_axis("strided")
MIXER_STRIDES = strides_axis("mixer_strided")
DEFAULT_VARIANTS = [
    {"dtype": dtype, "mixer_dtype": dtype, "strided": (False, True), "skip_dtype": tn.f32, "bias_dtype": tn.f32}
    for dtype in DTYPES
]

# A tile is 4 channels by 512 tokens. The layout maps ((lane, warp), value) to a column-major index in it: warp w holds
# channel w, and lane l its tokens from 16 * l on. With 16 neighbours in a lane, most of the scan needs no shuffle.
SCHEDULE = tn.Schedule(tile=(4, 512), register_layouts={"u": tn.Layout(((32, 4), 16), ((64, 1), 4))})

Signal = Annotated[tn.In, DTYPE, "batch", "channels", "time", STRIDES]


def check_mixers(channels: tn.Index, time: tn.Index, B: tn.View, C: tn.View) -> None:
    """What both passes require of B and C."""
    for mixer in (B, C):
        groups = mixer.shape[1]
        tn.require((groups > 0) & (channels % groups == 0), "the groups must divide the channels")
        tn.require(mixer.shape[3] >= time, "B and C must have a column for every step")


@tn.kernel(schedule=SCHEDULE, default_variants=DEFAULT_VARIANTS, check_inputs=for_selective_scan)
def selective_scan(
    plan: tn.Schedule,
    u: Signal,
    delta: Signal,
    A: Annotated[tn.In, tn.f32, "channels", "n", ANY_STRIDES],
    B: Annotated[tn.In, MIXER_DTYPE, "batch", "b_groups", "n", "b_room", MIXER_STRIDES],
    C: Annotated[tn.In, MIXER_DTYPE, "batch", "c_groups", "n", "c_room", MIXER_STRIDES],
    out: Annotated[tn.Out, DTYPE, "batch", "channels", "time", STRIDES],
    D: Annotated[tn.In, SKIP_DTYPE, "channels", ANY_STRIDES] = tn.absent,
    z: Signal = tn.absent,
    delta_bias: Annotated[tn.In, BIAS_DTYPE, "channels", ANY_STRIDES] = tn.absent,
    final: Annotated[tn.Out, tn.f32, "batch", "channels", "n", ANY_STRIDES] = tn.absent,
    softplus: tn.boolean = False,
) -> None:
    """Runs this recurrence over time for each channel, from a state of `n` zeros:

        step  = delta + delta_bias, then softplus if asked
        state = exp(step * A) * state + step * B * u
        out   = (C . state + D * u) * silu(z)

    Each group of B and C serves a run of channels. They may be padded with finite numbers past the last token.
    `final` takes the state after that token.
    """
    rows, chunk_size = plan.tile
    batch, channels, time = u.shape
    state_size = A.shape[1]
    tn.require(state_size <= MAX_STATES, f"the state size must be at most {MAX_STATES}")
    check_mixers(channels, time, B, C)

    for i, b in tn.tiles(tn.cdiv(channels, rows), batch):
        channel = i * rows + tn.indices(rows)[0]
        _, token = tn.indices((rows, chunk_size))
        _, state_index = tn.indices((1, MAX_STATES))
        skip = tn.load(D[channel])[:, None]
        bias = tn.load(delta_bias[channel])[:, None]
        states = tn.var(tn.zeros((rows, MAX_STATES)))  # as they are between chunks

        for chunk in tn.loop(tn.cdiv(time, chunk_size)):
            u_chunk = u[b].tiled(rows, chunk_size)[i, chunk]
            delta_chunk = delta[b].tiled(rows, chunk_size)[i, chunk]
            z_chunk = z[b].tiled(rows, chunk_size)[i, chunk]
            out_chunk = out[b].tiled(rows, chunk_size)[i, chunk]

            x = tn.load(u_chunk).to(tn.f32)
            is_a_token = token < time - chunk * chunk_size
            # Past the last token the step is 0, which leaves the state as it is.
            step = tn.where(is_a_token, step_length(tn.load(delta_chunk), bias, softplus), 0.0)
            step_x = step * x
            y = tn.var(x * skip)
            incoming_states = tn.shared(states)

            for k in tn.loop(state_size):
                B_tile = tn.load(B[b, channel // (channels // B.shape[1]), k].tiled(rows, chunk_size)[0, chunk])
                C_tile = tn.load(C[b, channel // (channels // C.shape[1]), k].tiled(rows, chunk_size)[0, chunk])
                A_log2 = tn.load(A[channel, k])[:, None] * log2(e)
                decay = tn.exp2(step * A_log2)

                # The state that comes in joins the first token's gain. Then each prefix's gain is the state itself.
                incoming = incoming_states[:, k][:, None]
                gain = tn.where(token == 0, decay * incoming + step_x * B_tile, step_x * B_tile)
                state = tn.scan(StepMap.then, StepMap(decay, gain), axis=1).gain
                y += state * C_tile
                states.set(tn.where(state_index == k, state[:, -1:], states))

            apply_gate(y, z_chunk)
            tn.store(out_chunk, y.to(out.dtype))
        tn.store(final[b].tiled(rows, MAX_STATES)[i, 0], states)
