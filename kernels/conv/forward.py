"""The causal convolution of whole sequences. It reads and writes each token once, so memory bounds it."""

from typing import Annotated, Any

import turnout as tn
from turnout.kernels.common.silu import silu
from turnout.kernels.conv import axes
from turnout.kernels.conv.axes import MAJOR, PACKED, Bias, Labels, Result, Signal, StateIn, StateOut, Weight
from turnout.kernels.conv.filters import Filter
from turnout.kernels.conv.runs import Runs
from turnout.kernels.conv.schedules import schedule
from turnout.kernels.conv.sequences import Sight, require_fitting_edges

STATEFUL = tn.Flag("stateful", pick=lambda initial, final: tn.given(initial) | tn.given(final), fallback={False: True})
TILES_FOR_AN_ITEM = 2  # They share one load of the weights.
FINAL_CHANNELS = 128  # in a block of the launch that stores the final states


def _check_inputs(width: int, packed: bool, stateful: bool, batch: int, time: int, random: Any) -> dict[str, Any]:
    inputs = axes.check_inputs(width, packed, stateful, batch, time, random)
    return inputs if stateful else inputs | {"final": None}


@tn.kernel(schedule=schedule, default_variants=axes.DEFAULT_VARIANTS, check_inputs=_check_inputs)
def causal_conv1d(
    plan: tn.Schedule,
    x: Signal,
    weight: Weight,
    out: Result,
    bias: Bias = tn.absent,
    seq_idx: Labels = tn.absent,
    initial: StateIn = tn.absent,
    final: StateOut = tn.absent,
    activates: tn.boolean = False,
    *,
    major: Annotated[str, MAJOR],
    packed: Annotated[bool, PACKED],
    stateful: Annotated[bool, STATEFUL],
) -> None:
    """out[t] = bias + the sum over k of weight[k] * x[t - (width - 1) + k], through silu if it `activates`.

    The `width - 1` tokens before a row's first are `initial`, or else zeros, and `final` takes its last so many.
    No token sees across a change of `seq_idx`, and one with a negative label is padding, whose output is zero.
    """
    run_count, run_length, strip = plan.tile
    batch, channels, time = x.shape
    width = int(weight.shape[1])
    past = width - 1
    require_fitting_edges(seq_idx, [initial, final], width, packed, stateful)
    tiles = tn.cdiv(time, run_count * run_length)

    for i, span, b in tn.tiles(tn.cdiv(channels, strip), tn.cdiv(tiles, TILES_FOR_AN_ITEM), batch):
        weights = Filter(weight, bias, i, strip)
        first = span * TILES_FOR_AN_ITEM
        for j in tn.loop(first, tn.minimum(first + TILES_FOR_AN_ITEM, tiles)):
            runs = Runs(plan, major, b, i, j)
            tokens = runs.read(x, range(-past, run_length))
            sight = Sight(runs, seq_idx if packed else None, range(-past, run_length))
            if stateful:
                runs.add_state(tokens, range(-past, 0), initial, first=-past)

            outputs = {}
            for place in range(run_length):
                y = weights.apply([sight.if_seen(tokens[place - lag], place, lag) for lag in range(width)])
                outputs[place] = sight.unless_padding(tn.where(activates, silu(y), y), place)
            runs.write(out, outputs)

    if stateful:
        _store_final_states(x, initial, final, past)


def _store_final_states(x: tn.View, initial: tn.View, final: tn.View, past: int) -> None:
    """A row that is shorter than a state leaves some of the initial state's tokens in it."""
    batch, channels, _ = final.shape
    time = x.shape[2]
    for i, b in tn.tiles(tn.cdiv(channels, FINAL_CHANNELS), batch, schedule=tn.Schedule()):
        for k in range(past):
            t = time - past + k
            token = tn.load(x[b, :, t].tiled(FINAL_CHANNELS)[i])
            older = tn.load(initial[b, :, t + past].tiled(FINAL_CHANNELS)[i])
            tn.store(final[b, :, k].tiled(FINAL_CHANNELS)[i], tn.where(t < 0, older, token))
