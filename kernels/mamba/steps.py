"""What Mamba's three kernels share: how a step's length and the output's gate are worked out, and some axes."""

from typing import Any

import turnout as tn
from turnout.kernels.common.optional import optional_dtype

ANY = tn.Strides(unit=None)
DTYPES = (tn.f16, tn.bf16, tn.f32)
SKIP, BIAS = (optional_dtype(name)[1] for name in ("skip_dtype", "bias_dtype"))


def strides_axis(name: str) -> tn.Strides:
    """A flag that is off for rows of aligned 16 bytes, and on for any strides."""
    return tn.Strides(unit=tn.Flag(name).map(lambda strided: None if strided else -1))


def step_length(dt: tn.Tile, bias: tn.Tile, softplus: tn.Tile) -> Any:
    step = dt.to(tn.f32) + bias
    return tn.where(softplus & (step <= 20), tn.log1p(tn.exp(step)), step)


def gate(y: Any, z: tn.View) -> None:
    """Multiplies the variable by silu(z), if there is a z."""
    with tn.when(tn.given(z)):
        level = tn.load(z).to(tn.f32)
        y *= level * tn.sigmoid(level)
