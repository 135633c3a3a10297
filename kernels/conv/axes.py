"""What the convolution's kernels share: their axes, and their tensors' types."""

from typing import Annotated, Any

import turnout as tn

ANY_STRIDES = tn.Strides(unit=None)
HALVES = (tn.f16, tn.bf16)
DTYPES = (*HALVES, tn.f32)
WIDTHS = range(2, 9)
USUAL_WIDTH = 4

DTYPE = tn.Switch("dtype", *DTYPES)
WEIGHT_DTYPE = tn.Switch("weight_dtype", *DTYPES)  # of the bias too
WIDTH = tn.Switch("width", *WIDTHS)
MAJOR = tn.Switch("major", "channels", "time")  # which dimension is contiguous
ALIGNMENT = tn.Switch("align", 16, 2)
PACKED = tn.Flag("packed", pick=lambda seq_idx: tn.given(seq_idx))

_STRIDES = tn.Strides(unit=MAJOR, align=ALIGNMENT)
Signal = Annotated[tn.In, DTYPE, "batch", "channels", "time", _STRIDES]
Result = Annotated[tn.Out, DTYPE, "batch", "channels", "time", _STRIDES]
Weight = Annotated[tn.In, WEIGHT_DTYPE, "channels", WIDTH, ANY_STRIDES]
Bias = Annotated[tn.In, WEIGHT_DTYPE, "channels", ANY_STRIDES]
Labels = Annotated[tn.In, tn.i32, "batch", "time", ANY_STRIDES]
StateIn = Annotated[tn.In, DTYPE, "batch", "channels", "past", ANY_STRIDES]
StateOut = Annotated[tn.Out, DTYPE, "batch", "channels", "past", ANY_STRIDES]


def _default_variants(dtype: tn.DType) -> list[dict[str, Any]]:
    """Mamba-2 passes its channels contiguous. Mamba-1 passes its time so, at any length."""
    usual = {"dtype": dtype, "weight_dtype": dtype, "width": USUAL_WIDTH}
    mamba2 = usual | {"major": "channels", "align": 16}
    return [mamba2, mamba2 | {"packed": True}, mamba2 | {"stateful": True}, usual | {"major": "time", "align": (16, 2)}]


DEFAULT_VARIANTS = [each for dtype in HALVES for each in _default_variants(dtype)]


def check_inputs(width: int, packed: bool, stateful: bool, batch: int, time: int, random: Any) -> dict[str, Any]:
    """Sequences must be short for many tokens to lie at their edges."""
    labels = (random.random((batch, time)) < 0.3).cumsum(axis=1) - 1
    inputs = {"past": width - 1, "seq_idx": labels if packed else None}
    return inputs if stateful else inputs | {"initial": None}
