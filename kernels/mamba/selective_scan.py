"""Mamba-1's scan, in which every channel and state has a decay of its own. A warp walks one channel."""

from math import e, log2
from typing import Annotated, Any

import turnout as tn
from turnout.kernels.common.check_inputs import for_selective_scan
from turnout.kernels.mamba.steps import ANY, BIAS, DTYPES, SKIP, gate, step_length, strides_axis

DTYPE, MIXER = tn.Switch("dtype", *DTYPES), tn.Switch("mixer_dtype", *DTYPES)
STRIDES, MIXER_STRIDES = strides_axis("strided"), strides_axis("mixer_strided")
MAX_STATES = 256
DEFAULT_VARIANTS = [
    {"dtype": dtype, "mixer_dtype": dtype, "strided": (False, True), "skip_dtype": tn.f32, "bias_dtype": tn.f32}
    for dtype in DTYPES
]
Signal = Annotated[tn.In, DTYPE, "batch", "channels", "time", STRIDES]
# A lane holds 16 neighbouring steps whatever the strides, so that most of the scan stays within it.
IN_RUNS = tn.Layout(((32, 4), 16), ((64, 1), 4))


def _chained(earlier: Any, later: Any) -> tuple[tn.Tile, tn.Tile]:
    """Each is a map from state to state * decay + gain."""
    (decay, gain), (next_decay, next_gain) = earlier, later
    return decay * next_decay, gain * next_decay + next_gain


@tn.kernel(
    schedule=tn.Schedule(tile=(4, 512), register_layouts={"u": IN_RUNS}),
    default_variants=DEFAULT_VARIANTS,
    check_inputs=for_selective_scan,
)
def selective_scan(
    plan: tn.Schedule,
    u: Signal,
    delta: Signal,
    A: Annotated[tn.In, tn.f32, "channels", "n", ANY],
    B: Annotated[tn.In, MIXER, "batch", "b_groups", "n", "b_room", MIXER_STRIDES],
    C: Annotated[tn.In, MIXER, "batch", "c_groups", "n", "c_room", MIXER_STRIDES],
    out: Annotated[tn.Out, DTYPE, "batch", "channels", "time", STRIDES],
    D: Annotated[tn.In, SKIP, "channels", ANY] = tn.absent,
    z: Signal = tn.absent,
    delta_bias: Annotated[tn.In, BIAS, "channels", ANY] = tn.absent,
    final: Annotated[tn.Out, tn.f32, "batch", "channels", "n", ANY] = tn.absent,
    softplus: tn.boolean = False,
) -> None:
    """docs/mamba.md describes the arguments. B and C may be padded with finite numbers past the last step."""
    (rows, size), (batch, channels, time), n = plan.tile, u.shape, A.shape[1]
    tn.require(n <= MAX_STATES, f"the state size must be at most {MAX_STATES}")
    for mixer in (B, C):
        tn.require((mixer.shape[1] > 0) & (channels % mixer.shape[1] == 0), "the groups must divide the channels")
        tn.require(mixer.shape[3] >= time, "B and C must have a column for every step")

    for i, b in tn.tiles(tn.cdiv(channels, rows), batch):
        channel, (_, place), (_, slot) = i * rows + tn.indices(rows)[0], *map(tn.indices, (plan.tile, (1, MAX_STATES)))
        skip, offset = (tn.load(vector[channel])[:, None] for vector in (D, delta_bias))
        states = tn.var(tn.zeros((rows, MAX_STATES)))
        for c in tn.loop(tn.cdiv(time, size)):
            us, deltas, zs, outs = (tensor[b].tiled(rows, size)[i, c] for tensor in (u, delta, z, out))
            signal = tn.load(us).to(tn.f32)
            step = tn.where(place < time - c * size, step_length(tn.load(deltas), offset, softplus), 0.0)
            drive, y = step * signal, tn.var(signal * skip)
            for k in tn.loop(n):
                writes, reads = (
                    tn.load(mixer[b, channel // (channels // mixer.shape[1]), k].tiled(rows, size)[0, c])
                    for mixer in (B, C)
                )
                decay = tn.exp2(step * (tn.load(A[channel, k])[:, None] * log2(e)))
                carried = tn.where(slot == k, states, 0.0).sum(axis=1)
                gain = tn.where(place == 0, decay * carried + drive * writes, drive * writes)
                _, state = tn.scan(_chained, (decay, gain), axis=1)
                y += state * reads
                states.set(tn.where(slot == k, tn.where(place == size - 1, state, 0.0).sum(axis=1), states))
            gate(y, zs)
            tn.store(outs, y.to(out.dtype))
        tn.store(final[b].tiled(rows, MAX_STATES)[i, 0], states)
