"""What Mamba's kernels share: the step's length, the output's gate, the recurrence as a scan, and some axes."""

from typing import NamedTuple

import turnout as tn
from turnout.kernels.common.optional import optional_dtype
from turnout.kernels.common.silu import silu, silu_slope

ANY_STRIDES = tn.Strides(unit=None)
DTYPES = (tn.f16, tn.bf16, tn.f32)
_, SKIP_DTYPE = optional_dtype("skip_dtype")  # of D
_, BIAS_DTYPE = optional_dtype("bias_dtype")
MAX_STATES = 256  # the greatest state size, n
SOFTPLUS_THRESHOLD = 20  # Past it, softplus(x) is x to the last bit of an f32, and exp(x) would soon overflow.


class StepMap(NamedTuple):
    """What a run of tokens does to a state: it becomes `state * decay + gain`.

    One such map after another is a third, so the recurrence can be computed as a parallel scan.
    """

    decay: tn.Tile
    gain: tn.Tile

    def then(self, later: "StepMap") -> "StepMap":
        """The one map that does this, and then `later`."""
        return StepMap(self.decay * later.decay, self.gain * later.decay + later.gain)


def values_before(maps: StepMap, incoming: tn.Tile | float, reverse: bool = False) -> tn.Tile:
    """Runs `incoming` through the maps along each row, and gives the value that each of them receives.

    Shifting a scan's result by one place would send the tile through shared memory. So the scan carries, beside each
    run's map, the map of that run without its last token. Of that, the compiler keeps about one operation a token.
    """

    def join(earlier: tuple[tn.Tile, ...], later: tuple[tn.Tile, ...]) -> tuple[tn.Tile, ...]:
        whole = StepMap(*earlier[:2])
        return *whole.then(StepMap(*later[:2])), *whole.then(StepMap(*later[2:]))

    shape = maps.gain.shape
    is_first = tn.indices(shape)[1] == (shape[1] - 1 if reverse else 0)
    with_incoming = StepMap(maps.decay, tn.where(is_first, maps.decay * incoming + maps.gain, maps.gain))
    no_token = StepMap(tn.full(shape, 1.0), tn.where(is_first, incoming, -0.0))  # Unlike 0, adding -0 is no operation.
    return tn.scan(join, (*with_incoming, *no_token), axis=1, reverse=reverse)[3]


def strides_axis(name: str) -> tn.Strides:
    """Strides that follow a flag. It is off for contiguous rows aligned to 16 bytes, and on for any others."""
    return tn.Strides(unit=tn.Flag(name).map(lambda strided: None if strided else -1))


def step_length(dt: tn.Tile, bias: tn.Tile, softplus: tn.Tile) -> tn.Tile:
    """`dt + bias` in f32, through softplus if that scalar is true. The papers call it delta."""
    step = dt.to(tn.f32) + bias
    needs_softplus = softplus & (step <= SOFTPLUS_THRESHOLD)
    return tn.where(needs_softplus, tn.log1p(tn.exp(step)), step)


def step_slope(dt: tn.Tile, bias: tn.Tile, softplus: tn.Tile) -> tn.Tile:
    """The derivative of `step_length` by dt."""
    return tn.where(softplus, tn.sigmoid(dt.to(tn.f32) + bias), 1.0)


def gate_gradients(dout: tn.Tile, z: tn.Tile) -> tuple[tn.Tile, tn.Tile]:
    """For `out = y * silu(z)`, in f32: the gradient of y, and what y must be multiplied by to give that of z."""
    gate = z.to(tn.f32)
    return dout * silu(gate), dout * silu_slope(gate)


def apply_gate(y: tn.Var, z: tn.View, name: str = "z") -> None:
    """Multiplies `y` by silu(z), if the caller gave a z. A schedule knows the load by `name`."""
    with tn.when(tn.given(z)):
        y *= silu(tn.load(z, name=name).to(tn.f32))
