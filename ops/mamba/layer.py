"""`mamba_split_conv1d_scan_combined`: a whole Mamba-2 layer, from its input projection's result on."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from turnout.dsl.errors import ArgumentError, UnsupportedError
from turnout.kernels.mamba.steps import MAX_STATES
from turnout.ops.conv.functions import check_width, is_activated
from turnout.ops.library.indices import as_labels, checked_integers
from turnout.ops.library.operators import autocast
from turnout.ops.library.replay import replayed
from turnout.ops.library.shapes import check_shapes
from turnout.ops.library.tensors import check_floats, of_one_dtype
from turnout.ops.mamba.layer_calls import layer
from turnout.ops.mamba.options import check_scan_options
from turnout.ops.rows.checks import check_eps

NAME = "mamba_split_conv1d_scan_combined"
SHAPES = {
    "zxbcdt": "batch time projected",
    "conv1d_weight": "convolved width",
    "conv1d_bias": "convolved",
    "dt_bias": "heads",
    "A": "heads",
    "D": "heads | heads p",
    "initial_states": "batch heads p n",
    "seq_idx": "batch time",
    "rmsnorm_weight": "normalised",
    "outproj_weight": "outputs inputs",
    "outproj_bias": "outputs",
}


@replayed
def mamba_split_conv1d_scan_combined(
    zxbcdt: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    dt_bias: Tensor,
    A: Tensor,
    D: Tensor,
    chunk_size: int,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    dt_limit: Sequence[float] = (0.0, math.inf),
    return_final_states: bool = False,
    activation: str | None = "silu",
    rmsnorm_weight: Tensor | None = None,
    rmsnorm_eps: float = 1e-6,
    outproj_weight: Tensor | None = None,
    outproj_bias: Tensor | None = None,
    headdim: int | None = None,
    ngroups: int = 1,
    norm_before_gate: bool = True,
    state_dtype: torch.dtype | None = None,
) -> Any:
    """A Mamba-2 layer after its input projection. Returns the output, and the scan's final states if asked.

    The last dimension of `zxbcdt` holds z and x (heads * p each), B and C (ngroups * n each), and dt (heads). Then:

        x, B, C = causal_conv1d_fn of the three together
        y       = mamba_chunk_scan_combined of them, with softplus
        y       = rmsnorm_fn of y and z, in ngroups groups; or with no rmsnorm_weight, y * silu(z)
        out     = y @ outproj_weight.T + outproj_bias; or with no outproj_weight, y

    `headdim` is p, and is needed unless `D` or `initial_states` has it. `initial_states` is the scan's alone.
    `chunk_size` and `state_dtype` are checked, and change nothing.
    """
    (zxbcdt,) = autocast(zxbcdt)
    required = {"zxbcdt": zxbcdt, "conv1d_weight": conv1d_weight, "dt_bias": dt_bias, "A": A, "D": D}
    optional = {"conv1d_bias": conv1d_bias, "initial_states": initial_states, "rmsnorm_weight": rmsnorm_weight}
    optional |= {"outproj_weight": outproj_weight, "outproj_bias": outproj_bias}
    given = check_floats(NAME, required, optional) | checked_integers(NAME, zxbcdt, seq_idx=seq_idx)
    if zxbcdt.dtype == torch.float32:
        raise UnsupportedError(f"{NAME}: zxbcdt is float32, and tensor cores need float16 or bfloat16; convert it")
    if outproj_bias is not None and outproj_weight is None:
        raise ArgumentError(f"{NAME}: outproj_bias needs outproj_weight")
    check_scan_options(NAME, chunk_size, dt_limit, state_dtype)
    if rmsnorm_weight is not None:  # With no norm, some models pass None for its eps.
        check_eps(NAME, "rmsnorm_eps", rmsnorm_eps)
    sizes = check_shapes(NAME, given, SHAPES)
    p, mlp_channels = _checked_channels(sizes, headdim, ngroups)

    if mlp_channels:
        mlp_gate, mlp_input, zxbcdt = zxbcdt.tensor_split([mlp_channels, 2 * mlp_channels], dim=2)
    conv1d_weight, conv1d_bias = of_one_dtype(conv1d_weight, conv1d_bias)
    out, final, _ = layer(
        zxbcdt=zxbcdt,
        conv_weight=conv1d_weight,
        conv_bias=conv1d_bias,
        dt_bias=dt_bias,
        A=A,
        D=D,
        initial=initial_states,
        norm_weight=rmsnorm_weight,
        seq_idx=as_labels(seq_idx),
        p=p,
        groups=ngroups,
        activates=is_activated(NAME, activation),
        least=float(dt_limit[0]),
        most=float(dt_limit[1]),
        eps=0.0 if rmsnorm_weight is None else float(rmsnorm_eps),
        norm_before_gate=bool(norm_before_gate),
        gives_final=bool(return_final_states),
    )
    if mlp_channels:
        out = torch.cat([functional.silu(mlp_gate) * mlp_input, out], dim=2)
    if outproj_weight is not None:
        bias = None if outproj_bias is None else outproj_bias.to(out.dtype)
        out = functional.linear(out, outproj_weight.to(out.dtype), bias)
    return (out, final) if return_final_states else out


def _checked_channels(sizes: Mapping[str, int], headdim: int | None, groups: int) -> tuple[int, int]:
    """The channels of a head, and those of the gated MLP that some layers have beside their scan.

    Such a layer's `zxbcdt` starts with that MLP's gate and input, and its result comes before the scan's.
    """
    check_width(NAME, sizes["width"])
    p = sizes.get("p") if headdim is None else headdim
    if p is None:
        raise ArgumentError(f"{NAME}: headdim is needed, since D has one number for each head")
    for name, value in (("headdim", p), ("ngroups", groups)):
        if not isinstance(value, (numbers.Integral, torch.SymInt)) or value < 1:
            raise ArgumentError(f"{NAME}: {name} must be a positive integer, not {value!r}")
    heads, convolved = sizes["heads"], sizes["convolved"]
    if not heads or heads % groups:
        raise ArgumentError(f"{NAME}: the {heads} heads must be a positive multiple of ngroups, which is {groups}")

    inner = heads * p
    n = (convolved - inner) // (2 * groups)
    if not 0 < n <= MAX_STATES or convolved != inner + 2 * groups * n:
        raise ArgumentError(
            f"{NAME}: conv1d_weight has {convolved} channels, but must have {inner} for x and {2 * groups} * n for B "
            f"and C, with a state size n of 1 to {MAX_STATES}"
        )
    needed = inner + convolved + heads
    spare = sizes["projected"] - needed
    if spare < 0 or spare % 2:
        raise ArgumentError(f"{NAME}: zxbcdt has {sizes['projected']} channels, but z, x, B, C and dt take {needed}")

    for dimension, wanted, what in (
        ("p", p, "the head size of D or initial_states"),
        ("n", n, "the state size of initial_states"),
        ("normalised", inner, "the length of rmsnorm_weight"),
        ("inputs", inner + spare // 2, "the length of outproj_weight's rows"),
    ):
        if sizes.get(dimension, wanted) != wanted:
            raise ArgumentError(f"{NAME}: {what} is {sizes[dimension]}, but must be {wanted}")
    return p, spare // 2
