"""One step of Mamba's recurrence, for decoding. It reads and writes each state once."""

from typing import Annotated

import turnout as tn
from turnout.kernels.mamba_steps import ANY, BIAS, DTYPES, SKIP, gate, step_length, strides_axis

DTYPE, STEP, STATE, MIXER = (tn.Switch(f"{name}dtype", *DTYPES) for name in ("", "dt_", "state_", "mixer_"))
STATE_DIM = tn.Switch("state_dim", 16, 64, 128, 256, pick=lambda A: A.shape[2], fallback={16: 64, 64: 128, 128: 256})
DEFAULT_VARIANTS = [
    {"dtype": dtype, "dt_dtype": dtype, "mixer_dtype": dtype, "state_dim": (16, 128, 256)}
    | dict.fromkeys(("state_dtype", "skip_dtype", "bias_dtype"), (dtype, tn.f32))
    for dtype in DTYPES
]
Channels = Annotated[tn.In, DTYPE, "batch", "heads", "p", ANY]
Mixer = Annotated[tn.In, MIXER, "batch", "groups", "n", ANY]


@tn.kernel(
    schedule=lambda state_dim: tn.Schedule(tile=(2048 // state_dim, state_dim)), default_variants=DEFAULT_VARIANTS
)
def selective_state_update(
    plan: tn.Schedule,
    state: Annotated[tn.InOut, STATE, "pool", "heads", "p", "n", strides_axis("strided")],
    x: Channels,
    dt: Annotated[tn.In, STEP, "batch", "heads", "p", ANY],
    A: Annotated[tn.In, tn.f32, "heads", "p", "n", ANY],
    B: Mixer,
    C: Mixer,
    out: Annotated[tn.Out, DTYPE, "batch", "heads", "p", ANY],
    D: Annotated[tn.In, SKIP, "heads", "p", ANY] = tn.absent,
    z: Channels = tn.absent,
    dt_bias: Annotated[tn.In, BIAS, "heads", "p", ANY] = tn.absent,
    slots: Annotated[tn.In, tn.i32, "batch", ANY] = tn.absent,
    softplus: tn.boolean = False,
    *,
    state_dim: Annotated[int, STATE_DIM],
) -> None:
    """docs/mamba.md describes the arguments."""
    rows, (batch, heads, channels), groups = plan.tile[0], x.shape, B.shape[1]
    tn.require(A.shape[2] <= state_dim, f"the state size must be at most state_dim, {state_dim}")
    tn.require((groups > 0) & (heads % groups == 0), "the heads must be a multiple of B's and C's groups")
    tn.require(tn.given(slots) | (state.shape[0] == batch), "with no indices, state needs one row for each of x's")

    for i, h, b in tn.tiles(tn.cdiv(channels, rows), heads, batch):
        slot = tn.load(slots[b], fill=b)
        own = state[slot, h].tiled(*plan.tile)[i, 0]
        before = tn.load(own)
        signal, delta, skip, offset = (tn.load(view.tiled(rows)[i]) for view in (x[b, h], dt[b, h], D[h], dt_bias[h]))
        writes, reads = (tn.load(mixer[b, h // (heads // groups)].tiled(state_dim)[0]) for mixer in (B, C))
        step = step_length(delta, offset, softplus)
        decay = tn.exp(step[:, None] * tn.load(A[h].tiled(*plan.tile)[i, 0]))
        after = before * decay + (step * signal)[:, None] * writes
        tn.store(own, after.to(state.dtype))
        y = tn.var((after * reads).sum(axis=1)[:, 0] + signal.to(tn.f32) * skip)
        gate(y, z[b, h].tiled(rows)[i])
        tn.store(out[b, h].tiled(rows)[i], tn.where((slot >= 0) & (slot < state.shape[0]), y, 0.0).to(out.dtype))
