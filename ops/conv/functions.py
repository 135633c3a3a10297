"""The two functions of the package `causal_conv1d`, with its argument names, order and defaults."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from turnout.dsl.errors import ArgumentError, UnsupportedError
from turnout.kernels.conv.axes import WIDTHS
from turnout.ops.conv import calls
from turnout.ops.library.indices import as_indices, as_labels, checked_integers
from turnout.ops.library.replay import replayed
from turnout.ops.library.shapes import check_shapes
from turnout.ops.library.tensors import check_floats, of_one_dtype

# Each argument's dimensions, as `check_shapes` reads them.
SHAPES = {
    "x": "batch channels time",
    "weight": "channels width",
    "bias": "channels",
    "seq_idx": "batch time",
    "initial_states": "batch channels past",
    "final_states_out": "batch channels past",
}
UPDATE_SHAPES = SHAPES | {
    "x": "batch channels | batch channels time",
    "conv_state": "batch channels length",
    "cache_seqlens": "batch",
    "conv_state_indices": "batch",
}


@replayed
def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Any:
    """Convolves each channel with its own past. Returns the output, or with `return_final_states` that and the states.

        x                   (batch, channels, time), with either its channels or its time contiguous
        weight, bias        (channels, width) and (channels). The last weight multiplies the token itself.
        seq_idx             (batch, time): no token sees across a change of it. A negative one marks padding.
        initial_states      (batch, channels, width - 1): the tokens before each row's first, by default zeros
        final_states_out    the same shape: where to put each row's last tokens, by default in a new tensor

    `activation` is None, "silu", or "swish", which is the same.
    """
    name = "causal_conv1d_fn"
    states = {"initial_states": initial_states, "final_states_out": final_states_out}
    given = check_floats(name, {"x": x, "weight": weight}, {"bias": bias, **states})
    sizes = _checked_sizes(name, given | checked_integers(name, x, seq_idx=seq_idx), SHAPES)
    past = sizes["width"] - 1
    if sizes.get("past", past) != past:
        raise ArgumentError(f"{name}: a state must hold width - 1 = {past} tokens, not {sizes['past']}")
    if final_states_out is not None and not return_final_states:
        raise ArgumentError(f"{name}: final_states_out needs return_final_states=True")
    if seq_idx is not None and (initial_states is not None or return_final_states):
        raise UnsupportedError(f"{name}: seq_idx cannot go with initial_states or return_final_states")

    weight, bias = of_one_dtype(weight, bias)
    channels_last = _has_channels_last(x)
    out, final = calls.forward(
        signal=x.mT if channels_last else x,
        weight=weight,
        bias=bias,
        initial=initial_states if initial_states is None else initial_states.to(x.dtype),
        seq_idx=as_labels(seq_idx),
        channels_last=channels_last,
        activates=is_activated(name, activation),
        gives_final=bool(return_final_states),
    )
    out = out.mT if channels_last else out
    if not return_final_states:
        return out
    return out, final.mT if final_states_out is None else final_states_out.copy_(final.mT)


@replayed
def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """The convolution of new tokens, for decoding: puts them into `conv_state` in place, and returns their output.

    x                     (batch, channels) for one token, or (batch, channels, time)
    conv_state            (batch, channels, length): the last tokens, at least width - 1 of them, the newest last
    weight, bias          (channels, width) and (channels)
    cache_seqlens         (batch): the tokens seen so far. The state is then a ring, with token t at t % length.
    conv_state_indices    (batch): each item's row of `conv_state`, which is then a pool. A negative one marks padding.
    """
    name = "causal_conv1d_update"
    given = check_floats(name, {"x": x, "conv_state": conv_state, "weight": weight}, {"bias": bias})
    given |= checked_integers(name, x, cache_seqlens=cache_seqlens, conv_state_indices=conv_state_indices)
    pool = {} if conv_state_indices is None else {"conv_state": "pool channels length"}
    sizes = _checked_sizes(name, given, UPDATE_SHAPES | pool)
    past, length = sizes["width"] - 1, sizes["length"]
    if length < past:
        raise ArgumentError(f"{name}: conv_state must hold at least width - 1 = {past} tokens, not {length}")

    counts = cache_seqlens
    if (
        counts is not None and counts.dtype is torch.int64
    ):  # Only its place in the ring matters, and that fits an int32.
        counts = (counts % length).int()
    weight, bias = of_one_dtype(weight, bias)
    channels_last = x.dim() == 3 and _has_channels_last(x)
    out: Tensor = calls.update(
        state=conv_state,
        signal=x.mT if channels_last else x,
        weight=weight,
        bias=bias,
        counts=counts,
        slots=as_indices(conv_state_indices),
        channels_last=channels_last,
        activates=is_activated(name, activation),
    )
    return out.mT if channels_last else out


def _has_channels_last(x: Tensor) -> bool:
    """Whether a token's channels are neighbours in memory. The result is then laid out in the same way."""
    return x.stride(1) == 1 and x.shape[1] > 1


def is_activated(function: str, activation: str | None) -> bool:
    """Whether this value of `activation` asks for silu."""
    if activation not in (None, "silu", "swish"):
        raise UnsupportedError(f'{function}: activation must be None, "silu" or "swish", not {activation!r}')
    return activation is not None


def check_width(function: str, width: int) -> None:
    """Each width is a variant of the kernels."""
    if not WIDTHS[0] <= width <= WIDTHS[-1]:
        raise UnsupportedError(f"{function}: the weight's width is {width}, and must be {WIDTHS[0]} to {WIDTHS[-1]}")


def _checked_sizes(function: str, tensors: Mapping[str, Tensor], shapes: Mapping[str, str]) -> dict[str, int]:
    sizes = check_shapes(function, tensors, shapes)
    check_width(function, sizes["width"])
    return sizes
