"""The causal convolution of a few new tokens, for decoding. The tokens before them are kept in a state."""

from math import nan
from typing import Annotated, Any

import turnout as tn
from turnout.kernels.common.pools import is_repeated
from turnout.kernels.common.silu import silu
from turnout.kernels.conv.axes import ANY_STRIDES, DTYPE, DTYPES, USUAL_WIDTH, Bias, Weight
from turnout.kernels.conv.filters import Filter
from turnout.kernels.conv.schedules import update_schedule

STATE_DTYPE = tn.Switch("state_dtype", *DTYPES)
STATE_MAJOR = tn.Switch("state_major", "time", "channels")  # Either takes any strides, but is faster in its own order.
DEFAULT_VARIANTS = [
    {"dtype": dtype, "weight_dtype": dtype, "state_dtype": dtype, "width": USUAL_WIDTH} for dtype in DTYPES
]

Numbers = Annotated[tn.In, tn.i32, "batch", ANY_STRIDES]


def _check_inputs(width: int, random: Any) -> dict[str, Any]:
    """Left alone, the batch would be drawn around the tile of slots, which makes hundreds of work items."""
    batch = random.integers(1, 4)
    lengths = {"length": width - 1 + random.choice([0, 1, 10]), "time": random.choice([1, 2, 11])}
    return lengths | {"batch": batch, "pool": batch}


@tn.kernel(schedule=update_schedule, default_variants=DEFAULT_VARIANTS, check_inputs=_check_inputs)
def causal_conv1d_update(
    plan: tn.Schedule,
    x: Annotated[tn.In, DTYPE, "batch", "channels", "time", ANY_STRIDES],
    state: Annotated[tn.InOut, STATE_DTYPE, "pool", "channels", "length", ANY_STRIDES],
    weight: Weight,
    out: Annotated[tn.Out, DTYPE, "batch", "channels", "time", ANY_STRIDES],
    bias: Bias = tn.absent,
    counts: Numbers = tn.absent,
    slots: Numbers = tn.absent,
    activates: tn.boolean = False,
    *,
    state_major: Annotated[str, STATE_MAJOR] = "time",
) -> None:
    """Convolves `x` as `causal_conv1d` does, after the tokens in `state`, and then puts its tokens there.

    The state is shifted, so that its newest token is its last. With `counts` it is a ring instead: item b has seen
    `counts[b]` tokens, and token t lies at t modulo the state's length.

    With `slots`, `state` is a pool, and item b of the batch owns its row `slots[b]`. A negative slot marks padding,
    whose output is zero. A slot past the pool, or one that two items share, gives NaN. None of these changes a state.
    """
    strip, columns = plan.tile
    batch, channels, time = x.shape
    width, length = weight.shape[1], state.shape[2]
    tn.require(length >= width - 1, "the state must hold width - 1 tokens or more")
    tn.require(tn.given(slots) | (state.shape[0] == batch), "with no indices, state needs one row for each of x's")
    is_ring = tn.given(counts)

    for i, b in tn.tiles(tn.cdiv(channels, strip), batch):
        slot = tn.load(slots[b], fill=b)  # If there are no slots, every load is past the edge and gives b.
        oldest = tn.load(counts[b]) % length  # where the state's oldest token lies, which without counts is at 0
        is_bad_slot = (slot >= state.shape[0]) | is_repeated(slots, slot)
        own_state = state[tn.where(is_bad_slot, -1, slot)]  # Row -1 gives zeros, and a store to it is dropped.

        # Each thread takes one channel, and keeps its last tokens in registers: recent[0] is the newest.
        lags = columns - tn.indices(columns)[0]
        last_columns = tn.where(lags <= length, (oldest - lags) % length, -1)
        loaded_tokens = tn.load(own_state[:, last_columns].tiled(strip, columns)[i, 0])
        last_tokens = tn.var(tn.shared(loaded_tokens, name="shared_tokens"))
        recent = [tn.var(last_tokens[:, k].to(tn.f32)) for k in reversed(range(columns))]
        weights = Filter(weight, bias, i, strip)

        for t in tn.loop(time):
            new_token = tn.load(x[b, :, t].tiled(strip)[i], name="new_token")
            tokens = [new_token.to(tn.f32), *(each.copy() for each in recent)]
            y = weights.apply(tokens[:width])
            y = tn.where(activates, silu(y), y)
            y = tn.where(slot < 0, 0.0, tn.where(is_bad_slot, nan, y))
            tn.store(out[b, :, t].tiled(strip)[i], y.to(out.dtype))
            for held, token in zip(recent, tokens):
                held.set(token)

        # A shifted state is written whole. A ring gets only the new tokens, or the last of them that fit.
        written = tn.where(is_ring, tn.minimum(time, length), length)
        next_column = tn.where(is_ring, oldest + time % length, 0)

        # Only a long state needs tokens that the registers no longer hold. They move first, the oldest first.
        for j in tn.loop(1, tn.cdiv(written, columns), reverse=True):
            older_lags = j * columns + lags
            times = time - older_lags  # The old state's tokens have negative times.
            new = tn.load(x[b, :, times].tiled(strip, columns)[i, 0])
            old = tn.load(own_state[:, length + times].tiled(strip, columns)[i, 0], name="old")
            targets = tn.where(older_lags <= written, (next_column - older_lags) % length, -1)
            tn.store(own_state[:, targets].tiled(strip, columns)[i, 0], tn.where(times < 0, old, new.to(state.dtype)))

        targets = tn.where(lags <= written, (next_column - lags) % length, -1)
        by_channel = tn.stack([token.to(state.dtype) for token in reversed(recent)], axis=1)
        newest = tn.var(tn.shared(by_channel, name="by_channel"))
        tn.store(own_state[:, targets].tiled(strip, columns)[i, 0], newest)
