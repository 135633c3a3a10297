"""One step of Mamba's recurrence, for decoding. It reads and writes each state once."""

from math import nan
from typing import Annotated, Any

import turnout as tn
from turnout.kernels.mamba.steps import ANY, BIAS, DTYPES, SKIP, gate, step_length, strides_axis

DTYPE, STEP, STATE, MIXER = (tn.Switch(f"{name}dtype", *DTYPES) for name in ("", "dt_", "state_", "mixer_"))
STATE_DIM = tn.Switch("state_dim", 16, 64, 128, 256, pick=lambda A: A.shape[2], fallback={16: 64, 64: 128, 128: 256})
DEFAULT_VARIANTS = [
    {"dtype": dtype, "dt_dtype": dtype, "mixer_dtype": dtype, "state_dim": (16, 128, 256)}
    | dict.fromkeys(("state_dtype", "skip_dtype", "bias_dtype"), (dtype, tn.f32))
    for dtype in DTYPES
]
OTHERS = 128  # how many of the batch's slots are compared with at a time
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
        before = tn.load(state[slot, h].tiled(*plan.tile)[i, 0])
        signal, delta, skip, offset = (tn.load(view.tiled(rows)[i]) for view in (x[b, h], dt[b, h], D[h], dt_bias[h]))
        writes, reads = (tn.load(mixer[b, h // (heads // groups)].tiled(state_dim)[0]) for mixer in (B, C))
        step = step_length(delta, offset, softplus)
        decay = tn.exp(step[:, None] * tn.load(A[h].tiled(*plan.tile)[i, 0]))
        after = before * decay + (step * signal)[:, None] * writes
        is_wrong = (slot >= state.shape[0]) | _is_repeated(slots, slot)
        tn.store(state[tn.where(is_wrong, -1, slot), h].tiled(*plan.tile)[i, 0], after.to(state.dtype))
        y = tn.var((after * reads).sum(axis=1)[:, 0] + signal.to(tn.f32) * skip)
        gate(y, z[b, h].tiled(rows)[i])
        y.set(tn.where(is_wrong, nan, y))
        tn.store(out[b, h].tiled(rows)[i], tn.where(slot < 0, 0.0, y).to(out.dtype))  # A negative slot marks padding.


def _is_repeated(slots: tn.View, slot: tn.Tile) -> Any:
    """Whether several items of the batch name this slot. Their updates would overwrite each other."""
    uses = tn.var(0)
    with tn.when(tn.given(slots)):
        pieces, matches = slots.tiled(OTHERS), tn.var(tn.zeros(OTHERS, tn.i32))
        for n in tn.loop(pieces.shape[0]):
            matches += (tn.load(pieces[n], fill=-1) == slot).to(tn.i32)
        uses.set(matches.sum(axis=0)[0])
    return uses > 1
