"""One step of Mamba's recurrence, for decoding. It reads and writes each state once, so memory bounds it."""

from math import nan
from typing import Annotated

import turnout as tn
from turnout.kernels.common.pools import is_repeated
from turnout.kernels.mamba.steps import (
    ANY_STRIDES,
    BIAS_DTYPE,
    DTYPES,
    SKIP_DTYPE,
    apply_gate,
    step_length,
    strides_axis,
)

DTYPE = tn.Switch("dtype", *DTYPES)
DT_DTYPE = tn.Switch("dt_dtype", *DTYPES)
STATE_DTYPE = tn.Switch("state_dtype", *DTYPES)
MIXER_DTYPE = tn.Switch("mixer_dtype", *DTYPES)  # of B and C
STATE_DIM = tn.Switch("state_dim", 16, 64, 128, 256, pick=lambda A: A.shape[2], fallback={16: 64, 64: 128, 128: 256})
DEFAULT_VARIANTS = [
    {
        "dtype": dtype,
        "dt_dtype": dtype,
        "mixer_dtype": dtype,
        "state_dim": (16, 128, 256),
        "state_dtype": (dtype, tn.f32),
        "skip_dtype": (dtype, tn.f32),
        "bias_dtype": (dtype, tn.f32),
    }
    for dtype in DTYPES
]
STATES_PER_BLOCK = 4096
THREADS = 128

Channels = Annotated[tn.In, DTYPE, "batch", "heads", "p", ANY_STRIDES]
Mixer = Annotated[tn.In, MIXER_DTYPE, "batch", "groups", "n", ANY_STRIDES]


def schedule(state_dim: int) -> tn.Schedule:
    """A tile is the whole states of some of a head's channels."""
    rows = STATES_PER_BLOCK // state_dim
    # Neighbouring threads load neighbours of A. A layout maps (thread, value) to a column-major index in the tile.
    across = min(state_dim, THREADS)
    down = THREADS // across
    of_A = tn.Layout(((across, down), (state_dim // across, rows // down)), ((rows, 1), (rows * across, down)))
    return tn.Schedule(tile=(rows, state_dim), register_layouts={"A_tile": of_A})


@tn.kernel(schedule=schedule, default_variants=DEFAULT_VARIANTS)
def selective_state_update(
    plan: tn.Schedule,
    state: Annotated[tn.InOut, STATE_DTYPE, "pool", "heads", "p", "n", strides_axis("strided")],
    x: Channels,
    dt: Annotated[tn.In, DT_DTYPE, "batch", "heads", "p", ANY_STRIDES],
    A: Annotated[tn.In, tn.f32, "heads", "p", "n", ANY_STRIDES],
    B: Mixer,
    C: Mixer,
    out: Annotated[tn.Out, DTYPE, "batch", "heads", "p", ANY_STRIDES],
    D: Annotated[tn.In, SKIP_DTYPE, "heads", "p", ANY_STRIDES] = tn.absent,
    z: Channels = tn.absent,
    dt_bias: Annotated[tn.In, BIAS_DTYPE, "heads", "p", ANY_STRIDES] = tn.absent,
    slots: Annotated[tn.In, tn.i32, "batch", ANY_STRIDES] = tn.absent,
    softplus: tn.boolean = False,
    tied: tn.boolean = False,
    *,
    state_dim: Annotated[int, STATE_DIM],
) -> None:
    """Advances `state` by one token, in place, and writes that token's output.

        step  = dt + dt_bias, then softplus if asked
        state = exp(step * A) * state + step * B * x
        out   = (C . state + D * x) * silu(z)

    A head has `p` channels, each with a state of `n` numbers. Each group of B and C serves a run of heads.

    With `slots`, `state` is a pool, and item b of the batch owns its row `slots[b]`. A negative slot marks padding,
    whose output is zero. A slot past the pool, or one that two items share, gives NaN. None of these changes a state.

    With `tied`, as in Mamba-2, a head's first element of A serves for all, and the others are not read.
    """
    rows = plan.tile[0]
    batch, heads, channels = x.shape
    groups = B.shape[1]
    tn.require(A.shape[2] <= state_dim, f"the state size must be at most state_dim, {state_dim}")
    tn.require((groups > 0) & (heads % groups == 0), "the heads must be a multiple of B's and C's groups")
    tn.require(tn.given(slots) | (state.shape[0] == batch), "with no indices, state needs one row for each of x's")

    for i, h, b in tn.tiles(tn.cdiv(channels, rows), heads, batch):
        slot = tn.load(slots[b], fill=b)  # If there are no slots, every load is past the edge and gives b.
        old_state = tn.load(state[slot, h].tiled(rows, state_dim)[i, 0])

        # The other tensors may have any strides. So they are loaded an element to a thread, and reach the threads that
        # hold the state through shared memory.
        x_tile = tn.load(x[b, h].tiled(rows)[i]).to(tn.f32)
        dt_tile = tn.load(dt[b, h].tiled(rows)[i])
        skip = tn.load(D[h].tiled(rows)[i])
        bias = tn.load(dt_bias[h].tiled(rows)[i])
        group = h // (heads // groups)
        B_tile = tn.load(B[b, group].tiled(state_dim)[0])
        C_tile = tn.load(C[b, group].tiled(state_dim)[0])
        first_A = tn.load(A[h, 0, 0])

        step = step_length(dt_tile, bias, softplus)
        step_column = tn.shared(step, name="step")[:, None]
        drive_column = tn.shared(step * x_tile, name="drive")[:, None]
        B_row = tn.shared(B_tile, name="B_row")
        C_row = tn.shared(C_tile, name="C_row")

        decay = tn.var(tn.zeros((rows, state_dim)))
        decay.set(tn.exp(step_column * first_A))
        with tn.when(~tied):
            A_tile = tn.load(A[h].tiled(rows, state_dim)[i, 0])
            decay.set(tn.exp(step_column * tn.shared(A_tile, name="A_shared")))
        new_state = old_state * decay + drive_column * B_row

        is_bad_slot = (slot >= state.shape[0]) | is_repeated(slots, slot)
        target_slot = tn.where(is_bad_slot, -1, slot)  # A store to row -1 is dropped.
        tn.store(state[target_slot, h].tiled(rows, state_dim)[i, 0], new_state.to(state.dtype))

        y = tn.var(tn.shared((new_state * C_row).sum(axis=1)[:, 0], name="sums") + x_tile * skip)
        apply_gate(y, z[b, h].tiled(rows)[i])
        y.set(tn.where(is_bad_slot, nan, y))
        is_padding = slot < 0
        tn.store(out[b, h].tiled(rows)[i], tn.where(is_padding, 0.0, y).to(out.dtype))
