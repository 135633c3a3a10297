"""The backward pass of Mamba-2's scan, as a torch operator."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

import turnout as tn
from turnout.kernels.mamba.chunk_backward.arguments import ACROSS, CHUNK, DOWN, FEWEST_CHANNELS, Flow, Total, Weight
from turnout.kernels.mamba.chunk_backward.kernel import mamba_chunk_scan_backward
from turnout.kernels.mamba.chunk_backward.schedules import largest_state
from turnout.ops.library.tensors import arch_of, capacity, is_readable, readable
from turnout.ops.mamba import calls
from turnout.ops.mamba.autograd import backward_operator
from turnout.ops.mamba.cuts import count_shares


def _run_chunk_scan_backward(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    dt_bias: Tensor | None,
    initial_states: Tensor | None,
    seq_idx: Tensor | None,
    cu_seqlens: Tensor | None,
    softplus: bool,
    least: float,
    most: float,
    gives_final: bool,
    ends_dtype: torch.dtype | None,
    dout: Tensor,
    dsecond: Tensor | None,
    dthird: Tensor | None,
) -> list[Tensor]:
    dfinal, dends = (dsecond, dthird) if gives_final else (None, dsecond)
    floats = (x, dt, A, B, C, D, z, dt_bias, initial_states)
    settings = {"seq_idx": seq_idx, "cu_seqlens": cu_seqlens, "softplus": softplus, "least": least, "most": most}
    return list(chunk_scan_gradients(floats, settings, dout, dfinal, dends, into={}).values())


def chunk_scan_gradients(
    floats: Sequence[Any],
    settings: Mapping[str, Any],
    dout: Tensor,
    dfinal: Tensor | None,
    dends: Tensor | None,
    into: Mapping[str, Tensor],
) -> dict[str, Tensor]:
    """The chunk scan's backward pass, for use within an operator. Gives the gradient of each input that is given.

    `floats` are the forward operator's arguments from `x` to `initial_states`, and `settings` those from `seq_idx` to
    `most`, by name. The results are named dx, ddt, dA, dB, dC, dD, dz, ddt_bias and dinitial. `into` may hold the
    tensor for any of them, such as a slice of a larger gradient.
    """
    most = largest_state(arch_of(dout.device))
    if floats[3].shape[3] > most:
        return _in_two_parts(floats, settings, dout, dfinal, dends, into, cut=most)

    inputs = calls.chunk_scan_inputs(*floats)
    originals = dict(zip(inputs, floats, strict=True))
    x, B, D = inputs["x"], inputs["B"], originals["D"]
    state_shape = (*x.shape[2:], B.shape[3])

    is_by_channel = D is not None and D.dim() == 2
    if not is_by_channel:
        inputs["D"] = D

    # The kernel gives each gradient in the form in which it takes the input.
    found = {name: _room_for(form, into.get(f"d{name}")) for name, form in inputs.items() if form is not None}
    outputs = {f"d{name}": found[name] for name in found}
    if is_by_channel:
        inputs["D_by_channel"], outputs["dD_by_channel"] = inputs.pop("D"), outputs.pop("dD")

    gate = {}
    if "z" in found:  # The output cannot give y back where the gate is 0, so the forward pass runs again without it.
        (y,) = calls.chunk_scan.run(*(originals | {"z": None}).values(), **settings, gives_final=False, ends_dtype=None)
        gate = {"y": readable(y), "dy": x.new_empty(x.shape)}

    mamba_chunk_scan_backward(
        **inputs,
        **settings,
        **outputs,
        **gate,
        **_working_memory(x, B, calls.count_sequences(settings["cu_seqlens"])),
        dout=readable(dout),
        dfinal=calls.padded_states(dfinal, state_shape),
        dends=calls.padded_states(dends, state_shape),
    )
    return {f"d{name}": _delivered(found[name], originals[name], into.get(f"d{name}")) for name in found}


def _in_two_parts(
    floats: Sequence[Any],
    settings: Mapping[str, Any],
    dout: Tensor,
    dfinal: Tensor | None,
    dends: Tensor | None,
    into: Mapping[str, Tensor],
    cut: int,
) -> dict[str, Tensor]:
    """The numbers of a state never meet. So the output is the sum of two scans, of which each has some of them."""
    x, dt, A, B, C, D, z, dt_bias, initial_states = floats

    def gradients_of(part: slice, skip: Tensor | None) -> dict[str, Tensor]:
        with_n = (B, C, initial_states, dfinal, dends)
        own_B, own_C, own_initial, own_dfinal, own_dends = (
            None if each is None else each[..., part] for each in with_n
        )
        own_floats = (x, dt, A, own_B, own_C, skip, z, dt_bias, own_initial)
        return chunk_scan_gradients(own_floats, settings, dout, own_dfinal, own_dends, into={})

    found = gradients_of(slice(cut), D)
    for name, second in gradients_of(slice(cut, None), None).items():
        has_n = name in ("dB", "dC", "dinitial")
        found[name] = torch.cat([found[name], second], dim=-1) if has_n else found[name] + second
    return {name: _delivered(gradient, gradient, into.get(name)) for name, gradient in found.items()}


def _room_for(form: Tensor, wanted: Tensor | None) -> Tensor:
    """Where a kernel writes a gradient of this form: in the tensor that the caller wants it in, if it can."""
    if wanted is None or (wanted.shape, wanted.dtype) != (form.shape, form.dtype):
        return form.new_empty(form.shape)
    takes_any_strides = wanted.dim() < 4
    return wanted if takes_any_strides or is_readable(wanted, -1) else form.new_empty(form.shape)


def _delivered(found: Tensor, like: Tensor, wanted: Tensor | None = None) -> Tensor:
    """What a kernel found for an input, without its padding and in the input's dtype."""
    if found is wanted:
        return found
    cropped = found[tuple(map(slice, like.shape))]
    return cropped.to(like.dtype).contiguous() if wanted is None else wanted.copy_(cropped)


def _working_memory(x: Tensor, B: Tensor, sequences: int) -> dict[str, Tensor]:
    batch, time, heads, p = x.shape
    groups, n = B.shape[2:]
    slots = tn.cdiv(time, CHUNK) + sequences
    chunks = (batch, slots, heads)
    parts = tn.cdiv(p, FEWEST_CHANNELS)

    shapes: dict[str, tuple[int, ...]] = {
        "weights": (*chunks, len(Weight), CHUNK),
        "flows": (*chunks, parts, len(Flow), ACROSS, CHUNK),
        "received": (*chunks, parts, DOWN, CHUNK),
        "passing": (*chunks, p),
        "chunk_totals": (len(Total), batch * slots, heads),
    }
    if x.dtype is torch.float16:
        shapes["scales"] = (*chunks, 2, p)
    shares = count_shares(batch * slots * groups, heads // groups, capacity(x.device)[0])
    if shares > 1:
        shapes |= dict.fromkeys(("dB_shares", "dC_shares"), (shares, *B.shape))
    memory = {name: x.new_empty(shape, dtype=torch.float32) for name, shape in shapes.items()}
    return memory | {name: x.new_empty((*chunks, p, n)) for name in ("states", "dstates")}


chunk_scan_backward = backward_operator(
    calls.chunk_scan, "mamba_chunk_scan_backward", _run_chunk_scan_backward, floats=9
)
