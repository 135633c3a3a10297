"""The backward pass of Mamba-1's scan. As in the forward pass, a warp takes one channel, a chunk of tokens at a time.

The gradient of the state follows the state's own recurrence, but backward in time. So each of the state's n numbers
gets two parallel scans over a chunk. With `dearlier[t]` for the gradient of the state just before token t:

    state[t]    = decay[t] * state[t - 1] + step[t] * B[t] * u[t]
    dstate[t]   = dearlier[t + 1] + C[t] * dy[t]
    dearlier[t] = decay[t] * dstate[t]

The forward pass saves nothing. So a first launch finds the state at each chunk's start, which needs a sum and no scan.
The second walks the chunks from the last to the first, and gives every gradient.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import e, log2
from typing import Annotated

import turnout as tn
from turnout.kernels.mamba import selective_scan
from turnout.kernels.mamba.check_inputs import SELECTIVE_CHUNK, for_selective_scan_backward
from turnout.kernels.mamba.selective_scan import DTYPE, MIXER_DTYPE, MIXER_STRIDES, STRIDES, Signal, check_mixers
from turnout.kernels.mamba.steps import (
    ANY_STRIDES,
    BIAS_DTYPE,
    MAX_STATES,
    SKIP_DTYPE,
    StepMap,
    gate_gradients,
    step_length,
    step_slope,
    values_before,
)

ROWS, CHUNK = 4, SELECTIVE_CHUNK  # a tile's channels and tokens


def _splits_a_tile(mixer: tn.View, channels: tn.Index) -> tn.Tile | bool:
    """Whether some tile has channels of two of this tensor's groups."""
    groups = tn.maximum(mixer.shape[1], 1)
    return (groups > 1) & (channels // groups % ROWS != 0)


def _needs_each_channel(
    u: tn.View, B: tn.View, C: tn.View, dB: tn.View, dC: tn.View, dB_constant: tn.View, dC_constant: tn.View
) -> tn.Tile:
    needs = tn.given(dB_constant) | tn.given(dC_constant)
    for mixer in (B, C, dB, dC):
        needs = needs | _splits_a_tile(mixer, u.shape[1])
    return needs


BY_CHANNEL = tn.Flag("by_channel", pick=_needs_each_channel, fallback={False: True})
STATE_DIM = tn.Switch("state_dim", 32, MAX_STATES, pick=lambda A: A.shape[1], fallback={32: MAX_STATES})
DEFAULT_VARIANTS = [each | {"by_channel": (False, True)} for each in selective_scan.DEFAULT_VARIANTS]

# Warp w holds channel w, and lane l its tokens from 8 * l on.
BY_WARP = tn.Layout(((32, ROWS), 8), ((8 * ROWS, 1), ROWS))
# The terms of dB and dC are (channels, tokens, 2). To sum them, a thread takes two tokens of every channel.
BY_TOKEN = tn.Layout((CHUNK // 2, (ROWS, 2, 2)), (2 * ROWS, (1, ROWS, ROWS * CHUNK)))
# They get there through shared memory, where this spreads the lanes' runs of 8 over the banks.
SPREAD_RUNS = tn.Swizzle(1, 2, 3) @ tn.Layout((ROWS, CHUNK, 2), (CHUNK, 1, ROWS * CHUNK))
FOR_STARTS = tn.Schedule(warps=(ROWS, 1), resident=8, register_layouts={"u": BY_WARP})


def schedule(by_channel: bool) -> tn.Schedule:
    """None of this has been timed."""
    if by_channel:
        return tn.Schedule(warps=(ROWS, 1), register_layouts={"u": BY_WARP})
    return tn.Schedule(
        warps=(ROWS, 1),
        resident=3,
        depth={"terms": 2, "B": 2, "C": 2},
        register_layouts={"u": BY_WARP, "by_token": BY_TOKEN},
        layouts={"terms": SPREAD_RUNS},
    )


Mixer = Callable[[tn.Index, tn.Index], tn.View]
"""For a number of the state and a chunk: a vector that serves all of a tile's channels, or else a row for each."""

SignalOut = Annotated[tn.Out, DTYPE, "batch", "channels", "time", STRIDES]
StateOut = Annotated[tn.Out, tn.f32, "batch", "channels", "n", ANY_STRIDES]
ChannelOut = Annotated[tn.Out, tn.f32, "batch", "channels", ANY_STRIDES]


class Inputs(tn.ArgumentGroup):
    """What the forward pass took."""

    u: Signal
    delta: Signal
    A: Annotated[tn.In, tn.f32, "channels", "n", ANY_STRIDES]
    B: Annotated[tn.In, MIXER_DTYPE, "batch", "b_groups", "n", "b_room", MIXER_STRIDES]
    C: Annotated[tn.In, MIXER_DTYPE, "batch", "c_groups", "n", "c_room", MIXER_STRIDES]
    D: Annotated[tn.In, SKIP_DTYPE, "channels", ANY_STRIDES] = tn.absent
    z: Signal = tn.absent
    delta_bias: Annotated[tn.In, BIAS_DTYPE, "channels", ANY_STRIDES] = tn.absent
    softplus: tn.boolean = False


class Gradients(tn.ArgumentGroup):
    """The gradients of the inputs. Those of the weights are left for the caller to sum over the batch."""

    du: SignalOut
    ddelta: SignalOut
    dA: StateOut
    dB: Annotated[tn.InOut, tn.f32, "batch", "db_groups", "n", "db_room"] = tn.absent
    """Each run of channels adds to its group of this. It may have more groups than B."""
    dC: Annotated[tn.InOut, tn.f32, "batch", "dc_groups", "n", "dc_room"] = tn.absent
    dB_constant: StateOut = tn.absent
    """In place of dB: each channel's sum over time, for a B that does not change with time."""
    dC_constant: StateOut = tn.absent
    dD: ChannelOut = tn.absent
    dz: SignalOut = tn.absent
    ddelta_bias: ChannelOut = tn.absent


@tn.kernel(schedule=schedule, default_variants=DEFAULT_VARIANTS, check_inputs=for_selective_scan_backward)
def selective_scan_backward(
    *,
    inputs: Inputs,
    dout: Signal,
    dfinal: Annotated[tn.In, tn.f32, "batch", "channels", "n", ANY_STRIDES] = tn.absent,
    gradients: Gradients,
    starts: Annotated[tn.InOut, tn.f32, "batch", "cuts", "channels", "n", ANY_STRIDES] = tn.absent,
    state_dim: Annotated[int, STATE_DIM],
    by_channel: Annotated[bool, BY_CHANNEL],
) -> None:
    """The gradients of `selective_scan`, whose arguments these are.

    `starts` is working memory, with a cut between every 256 tokens and the next. dB and dC must hold zeros. They are
    added to in no fixed order, unless they have a group for every 4 channels, or for every channel.
    """
    batch, channels, time = dout.shape
    chunks = tn.cdiv(time, CHUNK)
    tn.require(inputs.A.shape[1] <= state_dim, f"the state size must be at most state_dim, {state_dim}")
    check_mixers(channels, time, inputs.B, inputs.C)
    for total in (gradients.dB, gradients.dC):
        tn.require(channels % tn.maximum(total.shape[1], 1) == 0, "the groups of dB and dC must divide the channels")
    tn.require(starts.shape[1] == tn.maximum(chunks - 1, 0), f"starts needs a cut after every {CHUNK} tokens")
    tn.require(tn.given(inputs.z) | ~tn.given(gradients.dz), "dz needs z")
    if not by_channel:
        mixers = (inputs.B, inputs.C, gradients.dB, gradients.dC, gradients.dB_constant, gradients.dC_constant)
        tn.require(~_needs_each_channel(dout, *mixers), "these groups of B and C need by_channel=True")

    tiles = tn.cdiv(channels, ROWS)
    for i, b in tn.tiles(tiles, tn.where(chunks > 1, batch, 0), schedule=FOR_STARTS):
        _find_starts(_Channels(inputs, b, i, state_dim, by_channel), starts)
    for i, b in tn.tiles(tiles, batch):
        _walk_back(_Channels(inputs, b, i, state_dim, by_channel), dout, dfinal, gradients, starts)


@dataclass(frozen=True, eq=False)
class _Channels:
    """A work item: tile `number` of the channels of one `row` of the batch."""

    inputs: Inputs
    row: tn.Index
    number: tn.Index
    state_dim: int
    by_channel: bool

    def signal(self, tensor: tn.View, chunk: tn.Index) -> tn.View:
        return tensor[self.row].tiled(ROWS, CHUNK)[self.number, chunk]

    def states(self, tensor: tn.View) -> tn.View:
        """Of a tensor of (channels, n)."""
        return tensor.tiled(ROWS, self.state_dim)[self.number, 0]

    def column(self, tensor: tn.View) -> tn.Tile:
        """Of a tensor of (channels)."""
        return tn.load(tensor.tiled(ROWS)[self.number]).to(tn.f32)[:, None]

    def mixer(self, tensor: tn.View) -> Mixer:
        """Of B, C or a gradient of theirs. The division is done here, once."""
        run = tn.maximum(self.inputs.u.shape[1] // tn.maximum(tensor.shape[1], 1), 1)
        if not self.by_channel:
            group = self.number * ROWS // run
            return lambda k, chunk: tensor[self.row, group, k].tiled(CHUNK)[chunk]
        groups = (self.number * ROWS + tn.indices(ROWS)[0]) // run
        return lambda k, chunk: tensor[self.row, groups, k].tiled(ROWS, CHUNK)[0, chunk]

    def is_a_token(self, chunk: tn.Index) -> tn.Tile:
        return tn.indices((ROWS, CHUNK))[1] < self.inputs.u.shape[2] - chunk * CHUNK

    def steps(self, chunk: tn.Index, bias: tn.Tile) -> tn.Tile:
        """Past the last token the step is 0, which leaves the state and its gradient as they are."""
        step = step_length(tn.load(self.signal(self.inputs.delta, chunk)), bias, self.inputs.softplus)
        return tn.where(self.is_a_token(chunk), step, 0.0)


def _set_column(states: tn.Var, k: tn.Index, column: tn.Tile) -> None:
    states.set(tn.where(tn.indices((1, states.shape[1]))[1] == k, column, states))


def _add_to_column(states: tn.Var, k: tn.Index, column: tn.Tile) -> None:
    _set_column(states, k, states + column)


def _find_starts(item: _Channels, starts: tn.View) -> None:
    """What a token adds to the state decays by the sum of the later steps. So the chunk's tokens add up directly."""
    inputs = item.inputs
    bias = item.column(inputs.delta_bias)
    B_of = item.mixer(inputs.B)
    A_log2 = tn.load(item.states(inputs.A)) * log2(e)
    rates = tn.shared(A_log2, name="rates")
    states = tn.var(tn.zeros((ROWS, item.state_dim)))
    for chunk in tn.loop(starts.shape[1]):
        step = item.steps(chunk, bias)
        step_x = step * tn.load(item.signal(inputs.u, chunk))
        later_steps = values_before(StepMap(tn.full(step.shape, 1.0), step), 0.0, reverse=True)
        gains = tn.var(tn.zeros((ROWS, item.state_dim)))
        for k in tn.loop(inputs.A.shape[1]):
            added = step_x * tn.load(B_of(k, chunk)) * tn.exp2(later_steps * rates[:, k][:, None])
            _add_to_column(gains, k, added.sum(axis=1))
        states.set(states * tn.exp2(step.sum(axis=1) * A_log2) + gains)
        tn.store(item.states(starts[item.row, chunk]), states)


def _walk_back(item: _Channels, dout: tn.View, dfinal: tn.View, gradients: Gradients, starts: tn.View) -> None:
    inputs = item.inputs
    dtype = dout.dtype
    bias, skip = item.column(inputs.delta_bias), item.column(inputs.D)
    B_of, C_of = item.mixer(inputs.B), item.mixer(inputs.C)
    rates = tn.shared(tn.load(item.states(inputs.A)) * log2(e), name="rates")
    dstates = tn.var(tn.load(item.states(dfinal[item.row])))  # as they are between chunks
    mixer_gradients = _MixerGradients(item, gradients)
    dA = tn.var(tn.zeros((ROWS, item.state_dim)))
    dD = tn.var(tn.zeros((ROWS, 1)))
    dbias = tn.var(tn.zeros((ROWS, 1)))

    for chunk in tn.loop(tn.cdiv(dout.shape[2], CHUNK), reverse=True):
        x = tn.load(item.signal(inputs.u, chunk))
        step = item.steps(chunk, bias)
        step_x = step * x
        dy = tn.var(tn.load(item.signal(dout, chunk)).to(tn.f32))
        with tn.when(tn.given(inputs.z)):
            dy.set(gate_gradients(dy, tn.load(item.signal(inputs.z, chunk)))[0])
        incoming_states = tn.shared(tn.load(item.states(starts[item.row, chunk - 1])), name="states")
        incoming_dstates = tn.shared(dstates, name="dstates")

        dD += (dy * x).sum(axis=1)
        y = tn.var(x * skip)
        dstep_x = tn.var(tn.zeros((ROWS, CHUNK)))
        dstep_by_decay = tn.var(tn.zeros((ROWS, CHUNK)))  # times log2(e), as the rates are
        for k in tn.loop(inputs.A.shape[1]):
            B = tn.load(B_of(k, chunk))
            C = tn.load(C_of(k, chunk))
            rate = rates[:, k][:, None]
            decay = tn.exp2(step * rate)

            gain, dy_C = step_x * B, dy * C
            earlier = values_before(StepMap(decay, gain), incoming_states[:, k][:, None])
            state = decay * earlier + gain
            dstate = values_before(StepMap(decay, decay * dy_C), incoming_dstates[:, k][:, None], reverse=True) + dy_C
            dearlier = decay * dstate
            _set_column(dstates, k, dearlier[:, :1])

            dlog_decay = dearlier * earlier
            y += state * C
            dstep_x += dstate * B
            dstep_by_decay += dlog_decay * rate
            _add_to_column(dA, k, (dlog_decay * step).sum(axis=1))
            mixer_gradients.add(dstate * step_x, dy * state, k, chunk)

        # What is needed again is loaded again, which leaves the loop above more registers.
        dstep = dstep_x * tn.load(item.signal(inputs.u, chunk)) + dstep_by_decay * (1 / log2(e))
        slope = step_slope(tn.load(item.signal(inputs.delta, chunk)), bias, inputs.softplus)
        ddelta = tn.where(item.is_a_token(chunk), dstep * slope, 0.0)
        tn.store(item.signal(gradients.ddelta, chunk), ddelta.to(dtype))
        tn.store(item.signal(gradients.du, chunk), (dstep_x * step + dy * skip).to(dtype))
        with tn.when(tn.given(inputs.z)):
            _, dz_for_y = gate_gradients(tn.load(item.signal(dout, chunk)), tn.load(item.signal(inputs.z, chunk)))
            tn.store(item.signal(gradients.dz, chunk), (dz_for_y * y).to(dtype))
        dbias += ddelta.sum(axis=1)

    tn.store(item.states(gradients.dA[item.row]), dA)
    tn.store(gradients.dD[item.row].tiled(ROWS)[item.number], dD[:, 0])
    tn.store(gradients.ddelta_bias[item.row].tiled(ROWS)[item.number], dbias[:, 0])
    mixer_gradients.finish()


class _MixerGradients:
    """Sums the terms of dB and dC over the channels of a group or, if B or C is constant, over time."""

    def __init__(self, item: _Channels, gradients: Gradients) -> None:
        self.item = item
        self.totals = (item.mixer(gradients.dB), item.mixer(gradients.dC))
        self.constants = (gradients.dB_constant, gradients.dC_constant)
        self.over_time = [tn.var(tn.zeros((ROWS, item.state_dim))) for _ in self.constants if item.by_channel]

    def add(self, for_B: tn.Tile, for_C: tn.Tile, k: tn.Index, chunk: tn.Index) -> None:
        item = self.item
        if not item.by_channel:  # The block sums its own channels first, which leaves a quarter of the additions.
            by_token = tn.var(tn.shared(tn.stack([for_B, for_C], axis=2), name="terms"))
            sums = by_token.sum(axis=0)[0]
            for which, total in enumerate(self.totals):
                tn.store(total(k, chunk), sums[:, which], add=True)
            return
        for total, over_time, terms in zip(self.totals, self.over_time, (for_B, for_C), strict=True):
            own_terms = tn.where(item.is_a_token(chunk), terms, 0.0)
            _add_to_column(over_time, k, own_terms.sum(axis=1))
            tn.store(total(k, chunk), own_terms, add=True)

    def finish(self) -> None:
        for constant, over_time in zip(self.constants, self.over_time):
            tn.store(self.item.states(constant[self.item.row]), over_time)
