"""The backward passes of Mamba's two scans, as torch operators."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

import turnout as tn
from turnout.kernels.mamba.chunk_backward.arguments import CHUNK, FEWEST_CHANNELS, Flow, Total, Weight
from turnout.kernels.mamba.chunk_backward.kernel import mamba_chunk_scan_backward
from turnout.ops.library.operators import Operator, differentiate
from turnout.ops.library.tensors import capacity, is_readable, readable
from turnout.ops.mamba import calls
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
    dout: Tensor,
    dfinal: Tensor | None,
    dends: Tensor | None,
) -> list[Tensor]:
    """The gradient of each float input that is given, in order."""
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
    inputs = calls.chunk_scan_inputs(*floats)
    originals = dict(zip(inputs, floats, strict=True))
    x, B, D = inputs["x"], inputs["B"], originals["D"]
    state_shape = (*x.shape[2:], B.shape[3])

    # The kernel gives each gradient in the form in which it takes the input. But it sums that of a head's one D itself.
    is_by_channel = D is not None and D.dim() == 2
    forms = inputs if is_by_channel else inputs | {"D": D}
    found = {name: _room_for(form, into.get(f"d{name}")) for name, form in forms.items() if form is not None}
    outputs = {"dD_by_channel" if name == "D" and is_by_channel else f"d{name}": found[name] for name in found}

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

    shapes: dict[str, tuple[int, ...]] = {
        "weights": (*chunks, len(Weight), CHUNK),
        "flows": (*chunks, tn.cdiv(p, FEWEST_CHANNELS), len(Flow), CHUNK),
        "chunk_totals": (len(Total), batch * slots, heads),
    }
    if x.dtype is torch.float16:
        shapes["scales"] = (*chunks, 2, p)
    shares = count_shares(batch * slots * groups, heads // groups, capacity(x.device)[0])
    if shares > 1:
        shapes |= dict.fromkeys(("dB_shares", "dC_shares"), (shares, *B.shape))
    memory = {name: x.new_empty(shape, dtype=torch.float32) for name, shape in shapes.items()}
    return memory | {name: x.new_empty((*chunks, p, n)) for name in ("states", "dstates")}


def _allocating_gradients(count: int) -> Any:
    """What stands for a backward pass in `torch.compile`, if its first `count` arguments have gradients."""
    return lambda *arguments: [each.new_empty(each.shape) for each in arguments[:count] if each is not None]


def _in_their_places(inputs: Sequence[Tensor | None], gradients: Sequence[Tensor]) -> list[Tensor | None]:
    """With a None for each input that is not given."""
    remaining = iter(gradients)
    return [None if each is None else next(remaining) for each in inputs]


CHUNK_SCAN_FLOATS = 9  # The forward pass's first arguments, which have gradients.
chunk_scan_backward = Operator(
    "mamba_chunk_scan_backward", _run_chunk_scan_backward, _allocating_gradients(CHUNK_SCAN_FLOATS)
)


def _differentiate_chunk_scan(needed: Sequence[bool], given: Sequence[Any], *kept: Any) -> list[Tensor | None]:
    *arguments, gives_final, ends_dtype = kept
    dout, *dstates = given[0]
    dfinal = dstates[0] if gives_final else None
    dends = dstates[-1] if ends_dtype is not None else None
    return _in_their_places(arguments[:CHUNK_SCAN_FLOATS], chunk_scan_backward(*arguments, dout, dfinal, dends))


differentiate(calls.chunk_scan.op, _differentiate_chunk_scan, keep=lambda inputs, output: inputs)
