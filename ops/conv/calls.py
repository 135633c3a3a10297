"""From checked arguments to one call of a kernel of the convolution.

The kernels see every sequence as (batch, channels, time), whichever dimension is contiguous. The operators take a
`signal` as it lies in memory, which is (batch, time, channels) if `channels_last`. So their results are contiguous.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import turnout as tn
from turnout.kernels.conv.backward import causal_conv1d_backward
from turnout.kernels.conv.forward import causal_conv1d
from turnout.kernels.conv.schedules import schedule
from turnout.kernels.conv.update import causal_conv1d_update
from turnout.ops.library.operators import Operator, by_name, differentiate
from turnout.ops.library.tensors import capacity

BLOCKS_FOR_A_MULTIPROCESSOR = 16  # in the backward pass: enough waves that the last one's idle places count little
SHORTEST_SPAN = 128  # tokens. A span's part of the weights' gradient then adds a twentieth to the bytes.


def convolve(
    signal: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    initial: Tensor | None,
    seq_idx: Tensor | None,
    channels_last: bool,
    activates: bool,
    gives_final: bool,
) -> tuple[Tensor, Tensor]:
    """The output, and the final states as (batch, width - 1, channels). Without `gives_final`, those are empty."""
    out, final = _forward_results(signal, weight, gives_final)
    if len(signal) and len(weight):
        causal_conv1d(
            out=_by_channel(out, channels_last),
            final=final.mT if gives_final else None,
            **_inputs(signal, weight, bias, initial, seq_idx, channels_last, activates),
        )
    return out, final


def _forward_results(signal: Tensor, weight: Tensor, gives_final: bool) -> tuple[Tensor, Tensor]:
    channels, width = weight.shape
    return signal.new_empty(signal.shape), signal.new_empty(
        (signal.shape[0], width - 1, channels) if gives_final else 0
    )


def find_gradients(
    signal: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    initial: Tensor | None,
    seq_idx: Tensor | None,
    channels_last: bool,
    activates: bool,
    dout: Tensor,
    dfinal: Tensor | None,
    dsignal: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Gives the gradients of the weight, the bias and the initial states. The signal's is written to `dsignal`."""
    dweight, dbias, dinitial = _other_gradients(weight, bias, initial)
    if not len(signal) or not len(weight):
        return dweight.zero_(), dbias.zero_(), dinitial
    inputs = _inputs(signal, weight, bias, initial, seq_idx, channels_last, activates)
    batch, channels, _ = inputs["x"].shape
    width = weight.shape[1]
    parts_shape = (width + 1, batch * _count_spans(inputs["x"], inputs["major"], width), channels)
    causal_conv1d_backward(
        dout=_by_channel(_with_contiguous_rows(dout), channels_last),
        dx=_by_channel(dsignal, channels_last),
        dweight=dweight,
        parts=signal.new_empty(parts_shape, dtype=torch.float32),
        dbias=None if bias is None else dbias,
        dinitial=None if initial is None else dinitial,
        dfinal=None if dfinal is None else dfinal.mT,
        **inputs,
    )
    return dweight, dbias, dinitial


def _other_gradients(weight: Tensor, bias: Tensor | None, initial: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Only allocates them. That of a tensor which was left out is empty."""
    dbias = weight.new_empty(0 if bias is None else bias.shape)
    dinitial = weight.new_empty(0) if initial is None else initial.new_empty(initial.shape)
    return weight.new_empty(weight.shape), dbias, dinitial


def _count_spans(x: Tensor, major: str, width: int) -> int:
    """Into how many spans to cut each row. Each is a work item, and leaves a part of the weights' gradient."""
    batch, channels, time = x.shape
    runs, run_length, strip = schedule(major, width).tile
    multiprocessors, _ = capacity(x.device)
    wanted = tn.cdiv(multiprocessors * BLOCKS_FOR_A_MULTIPROCESSOR, batch * tn.cdiv(channels, strip))
    tiles = max(tn.cdiv(time, runs * run_length), 1)
    tiles_in_a_span = max(tn.cdiv(tiles, wanted), tn.cdiv(SHORTEST_SPAN, runs * run_length))
    return tn.cdiv(tiles, tiles_in_a_span)


def _inputs(
    signal: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    initial: Tensor | None,
    seq_idx: Tensor | None,
    channels_last: bool,
    activates: bool,
) -> dict[str, Any]:
    """The arguments that the forward and the backward kernel both take."""
    return {
        "x": _by_channel(_with_contiguous_rows(signal), channels_last),
        "weight": weight,
        "bias": bias,
        "initial": initial,
        "seq_idx": seq_idx,
        "activates": activates,
        "major": "channels" if channels_last else "time",
    }


def _by_channel(signal: Tensor, channels_last: bool) -> Tensor:
    """As (batch, channels, time)."""
    if signal.dim() == 2:
        return signal[:, :, None]
    return signal.mT if channels_last else signal


def _with_contiguous_rows(signal: Tensor) -> Tensor:
    return signal if signal.stride(2) == 1 else signal.clone(memory_format=torch.contiguous_format)


def _run_backward(
    signal: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    initial: Tensor | None,
    seq_idx: Tensor | None,
    channels_last: bool,
    activates: bool,
    dout: Tensor,
    dfinal: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    dsignal = signal.new_empty(signal.shape)
    others = find_gradients(signal, weight, bias, initial, seq_idx, channels_last, activates, dout, dfinal, dsignal)
    return dsignal, *others


def _backward_results(signal: Tensor, weight: Tensor, bias: Tensor | None, initial: Tensor | None) -> Any:
    return signal.new_empty(signal.shape), *_other_gradients(weight, bias, initial)


def _gradients(needed: Sequence[bool], given: Sequence[Tensor], *kept: Any) -> Any:
    *inputs, gives_final = kept
    dout, dfinal = given
    return backward(*inputs, dout, dfinal if gives_final else None)


def _run_update(
    state: Tensor,
    signal: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    counts: Tensor | None,
    slots: Tensor | None,
    channels_last: bool,
    activates: bool,
) -> Tensor:
    out = signal.new_empty(signal.shape)
    if out.numel():
        causal_conv1d_update(
            x=_by_channel(signal, channels_last),
            state=state,
            weight=weight,
            out=_by_channel(out, channels_last),
            bias=bias,
            counts=counts,
            slots=slots,
            activates=activates,
            state_major="channels" if state.stride(1) == 1 else "time",
        )
        torch.autograd.graph.increment_version(state)
    return out


def _update_result(signal: Tensor) -> Tensor:
    return signal.new_empty(signal.shape)


forward = Operator("causal_conv1d", convolve, by_name(_forward_results, convolve))
backward = Operator("causal_conv1d_backward", _run_backward, by_name(_backward_results, _run_backward))
update = Operator("causal_conv1d_update", _run_update, by_name(_update_result, _run_update), mutates=("state",))
differentiate(forward.op, _gradients, keep=lambda inputs, output: inputs)
