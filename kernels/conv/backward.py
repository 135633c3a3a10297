"""The convolution's backward pass. It reads x and the output's gradient once, and computes the output again."""

from typing import Annotated, Any

import turnout as tn
from turnout.kernels.common.silu import silu_slope
from turnout.kernels.conv import axes
from turnout.kernels.conv.axes import (
    ANY_STRIDES,
    MAJOR,
    PACKED,
    WEIGHT_DTYPE,
    WIDTH,
    Bias,
    Labels,
    Result,
    Signal,
    StateIn,
    StateOut,
    Weight,
)
from turnout.kernels.conv.filters import Filter
from turnout.kernels.conv.runs import Places, Runs
from turnout.kernels.conv.schedules import backward_schedule
from turnout.kernels.conv.sequences import Sight, require_fitting_edges

STATEFUL = tn.Flag(
    "stateful",
    pick=lambda initial, dinitial, dfinal: tn.given(initial) | tn.given(dinitial) | tn.given(dfinal),
    fallback={False: True},
)
PARTS_SCHEDULE = tn.Schedule(tile=(32, 32))  # parts, by channels


def _check_inputs(width: int, packed: bool, stateful: bool, batch: int, time: int, random: Any) -> dict[str, Any]:
    inputs = axes.check_inputs(width, packed, stateful, batch, time, random)
    inputs |= {"sums": width + 1, "parts_count": batch * random.integers(1, 4)}
    return inputs if stateful else inputs | {"dinitial": None, "dfinal": None}


@tn.kernel(schedule=backward_schedule, default_variants=axes.DEFAULT_VARIANTS, check_inputs=_check_inputs)
def causal_conv1d_backward(
    plan: tn.Schedule,
    x: Signal,
    weight: Weight,
    dout: Signal,
    dx: Result,
    dweight: Annotated[tn.Out, WEIGHT_DTYPE, "channels", WIDTH, ANY_STRIDES],
    parts: Annotated[tn.InOut, tn.f32, "sums", "parts_count", "channels", tn.Strides(align=4)],
    bias: Bias = tn.absent,
    dbias: Annotated[tn.Out, WEIGHT_DTYPE, "channels", ANY_STRIDES] = tn.absent,
    seq_idx: Labels = tn.absent,
    initial: StateIn = tn.absent,
    dinitial: StateOut = tn.absent,
    dfinal: StateIn = tn.absent,
    activates: tn.boolean = False,
    *,
    major: Annotated[str, MAJOR],
    packed: Annotated[bool, PACKED],
    stateful: Annotated[bool, STATEFUL],
) -> None:
    """The gradients of `causal_conv1d`. With dy the gradient of the output before its activation:

        dx[t]      = the sum over k of weight[k] * dy[t + (width - 1) - k]
        dweight[k] = the sum over the tokens of dy[t] * x[t - (width - 1) + k]
        dbias      = the sum over the tokens of dy[t]

    `parts` is working memory of (width + 1, batch * spans, channels). Each row is cut into so many spans, and a block
    sums over one of them in its registers. A second launch adds the parts up, in a fixed order.
    """
    run_count, run_length, strip = plan.tile
    batch, channels, time = x.shape
    width = int(weight.shape[1])
    past = width - 1
    require_fitting_edges(seq_idx, [initial, dinitial, dfinal], width, packed, stateful)
    spans = parts.shape[1] // tn.maximum(batch, 1)
    tn.require(parts.shape[0] == width + 1, "parts needs width + 1 sums")
    tn.require((parts.shape[1] == batch * spans) & ((spans > 0) | (batch == 0)), "parts needs some spans for each row")
    tiles = tn.maximum(tn.cdiv(time, run_count * run_length), 1)  # An empty row still has its states' gradients.
    tiles_in_a_span = tn.cdiv(tiles, tn.maximum(spans, 1))

    for i, span, b in tn.tiles(tn.cdiv(channels, strip), spans, batch):
        weights = Filter(weight, bias, i, strip)
        dtaps = [tn.var(tn.zeros((run_count, strip))) for _ in range(width)]
        dbias_sum = tn.var(tn.zeros((run_count, strip)))
        first = tn.clamp(span * tiles_in_a_span, 0, tiles)
        for j in tn.loop(first, tn.minimum(first + tiles_in_a_span, tiles)):
            runs = Runs(plan, major, b, i, j)
            tokens = runs.read(x, range(-past, run_length + past))
            douts = runs.read(dout, range(run_length + past))
            sight = Sight(runs, seq_idx if packed else None, range(-past, run_length + past))
            if stateful:
                runs.add_state(tokens, range(-past, 0), initial, first=-past)

            dys = {}
            for place, gradient in douts.items():
                seen = [sight.if_seen(tokens[place - lag], place, lag) for lag in range(width)]
                dy = tn.where(activates, gradient * silu_slope(weights.apply(seen)), gradient)
                dys[place] = sight.unless_padding(dy, place)
                if place < run_length:  # The later places are the next run's to sum.
                    dbias_sum += dys[place]
                    for dtap, token in zip(dtaps, seen):
                        dtap += dys[place] * sight.unless_padding(token, place)

            dxs = {place: _token_gradient(weights, dys, sight, place) for place in range(run_length)}
            if stateful:
                runs.add_state(dxs, range(run_length), dfinal, first=time - past)
                with tn.when(tn.given(dinitial) & (j == 0)):
                    for place in range(-past, 0):
                        kept = tn.load(runs.at(dfinal, place + past - time))  # by a row that is shorter than a state
                        dtoken = _token_gradient(weights, dys, sight, place) + kept
                        tn.store(runs.at(dinitial, place + past), dtoken.to(dinitial.dtype))
            runs.write(dx, dxs)

        # Through shared memory, neighbouring threads get neighbouring channels to store.
        totals = [tn.shared(sums.sum(axis=0)[0], name="total") for sums in (*reversed(dtaps), dbias_sum)]
        for k, total in enumerate(totals):
            tn.store(parts[k, b * spans + span].tiled(strip)[i], total)

    _sum_parts(parts, dweight, dbias)


def _token_gradient(weights: Filter, dys: Places, sight: Sight, place: int) -> tn.Tile:
    """What the token at `place` gets from the outputs that saw it, as far as those are in `dys`."""
    first, *others = (
        tap * sight.if_seen(dys[place + lag], place + lag, lag)
        for lag, tap in enumerate(weights.taps)
        if place + lag in dys
    )
    return sum(others, first)


def _sum_parts(parts: tn.View, dweight: tn.View, dbias: tn.View) -> None:
    """A block adds up one of the sums for a strip of channels. The last sum is the bias's, which has no column."""
    count, strip = PARTS_SCHEDULE.tile
    channels, width = dweight.shape
    for i, k in tn.tiles(tn.cdiv(channels, strip), width + 1, schedule=PARTS_SCHEDULE):
        sums = tn.var(tn.zeros((count, strip)))
        for j in tn.loop(tn.cdiv(parts.shape[1], count)):
            sums += tn.load(parts[k].tiled(count, strip)[j, i])
        total = sums.sum(axis=0)[0].to(dweight.dtype)
        tn.store(dweight[:, k].tiled(strip)[i], total)
        with tn.when(k == width):
            tn.store(dbias.tiled(strip)[i], total)
