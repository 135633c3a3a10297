"""`softmax`, `rms_norm` and `layer_norm`, over the row kernels."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from turnout.dsl.errors import ArgumentError
from turnout.kernels.rows import axes, backward, norms
from turnout.kernels.rows.softmax import MOST_PARTS, SPLIT_PIECE
from turnout.kernels.rows.softmax import softmax as softmax_kernel
from turnout.ops.library.operators import Operator, by_name, differentiate
from turnout.ops.library.replay import replayed
from turnout.ops.library.tensors import FLOATS, arch_of, as_rows, capacity, check_tensor, of_one_dtype
from turnout.ops.rows.checks import check_norm
from turnout.ops.rows.gradients import norm_backward, softmax_backward

SPLIT_GAIN = 8  # A second launch pays if it brings so many times the multiprocessors.


@replayed
def softmax(x: Tensor, dim: int = -1) -> Tensor:
    """Softmax along `dim`, computed in float32."""
    check_tensor("softmax", "x", x, FLOATS)
    if not isinstance(dim, numbers.Integral) or not -x.dim() <= dim < x.dim():
        raise ArgumentError(f"softmax: x has shape {tuple(x.shape)}, and so no dimension {dim!r}")

    if dim in (-1, x.dim() - 1):
        return _softmax(x)
    return _softmax(x.movedim(dim, -1)).movedim(-1, dim).contiguous()


@replayed
def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    residual: Tensor | None = None,
    prenorm: bool = False,
) -> Any:
    """`s / sqrt(mean(s * s) + eps) * weight` along the last dimension, where `s` is `x + residual`.

    With `prenorm` it returns `(out, s)`, with `s` in the residual's dtype.
    """
    return _normalised("rms_norm", x=x, weight=weight, bias=None, eps=eps, residual=residual, prenorm=prenorm)


@replayed
def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    prenorm: bool = False,
) -> Any:
    """`(s - mean(s)) / sqrt(var(s) + eps) * weight + bias` along the last dimension, where `s` is `x + residual`.

    With `prenorm` it returns `(out, s)`, with `s` in the residual's dtype.
    """
    return _normalised("layer_norm", x=x, weight=weight, bias=bias, eps=eps, residual=residual, prenorm=prenorm)


def _normalised(
    name: str, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, residual: Tensor | None, prenorm: bool
) -> Any:
    """Checks the arguments of the norm that is called `name`, and runs it."""
    check_norm(name, {"x": x}, {"residual": residual, "weight": weight, "bias": bias}, eps)
    sums = bool(prenorm) and residual is not None
    centred = name == "layer_norm"
    out, summed = _norm(x, weight, bias, residual, float(eps), centred, sums)
    if not prenorm:
        return out
    return out, summed if sums else x


def _run_softmax(x: Tensor) -> Tensor:
    out = x.new_empty(x.shape)
    if out.numel():
        matrix = as_rows(x)
        softmax_kernel(matrix, out.view(matrix.shape), _softmax_parts(matrix))
    return out


def _softmax_parts(matrix: Tensor) -> Tensor | None:
    """Working memory to split the rows, if none would be held in registers and they leave most of the card idle."""
    m, n = matrix.shape
    has_clusters = arch_of(matrix.device).has("clusters")
    longest_held = axes.MOST_IN_A_CLUSTER if has_clusters else axes.MOST_IN_A_BLOCK
    blocks = m * axes.LARGEST_CLUSTER if has_clusters else m
    multiprocessors, _ = capacity(matrix.device)
    if n <= longest_held or blocks * SPLIT_GAIN > multiprocessors:
        return None
    count = min(-(-n // SPLIT_PIECE), MOST_PARTS)
    return matrix.new_empty((2, m, count), dtype=torch.float32)


def _norm_results(x: Tensor, residual: Tensor | None, sums: bool) -> tuple[Tensor, Tensor]:
    """Only allocates them. Without `sums`, the second is empty."""
    out = x.new_empty(x.shape)
    summed = residual.new_empty(x.shape) if sums and residual is not None else x.new_empty(0)
    return out, summed


def _run_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    eps: float,
    centred: bool,
    sums: bool,
) -> tuple[Tensor, Tensor]:
    """Layer norm if `centred`, or else RMS norm. Gives the result, and with `sums` also x + residual."""
    out, summed = _norm_results(x, residual, sums)
    if not out.numel():
        return out, summed
    weight, bias = of_one_dtype(weight, bias)
    x_rows = as_rows(x)
    out_rows = out.view(-1, x.shape[-1])
    weight = None if weight is None else weight.contiguous()
    residual_rows = None if residual is None else as_rows(residual)
    summed_rows = as_rows(summed) if sums else None
    if centred:
        bias = None if bias is None else bias.contiguous()
        norms.layer_norm(x_rows, out_rows, eps, weight=weight, bias=bias, residual=residual_rows, summed=summed_rows)
    else:
        norms.rms_norm(x_rows, out_rows, eps, weight=weight, residual=residual_rows, summed=summed_rows)
    return out, summed


def _softmax_gradients(needed: Sequence[bool], given: Sequence[Tensor], out: Tensor) -> list[Tensor]:
    (dout,) = given
    return [softmax_backward(out=out, dout=dout)]


def _norm_gradients(
    needed: Sequence[bool],
    given: Sequence[Tensor],
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    eps: float,
    centred: bool,
    sums: bool,
) -> list[Tensor | None]:
    dout, dsummed = given
    dx, dresidual, dvectors = norm_backward(
        x=x,
        weight=weight,
        bias=bias,
        residual=residual,
        eps=eps,
        centred=centred,
        dout=dout,
        dsummed=dsummed if sums else None,
    )
    dweight = None if weight is None else dvectors[backward.WEIGHT].to(weight.dtype)
    dbias = None if bias is None else dvectors[backward.BIAS].to(bias.dtype)
    return [dx, dweight, dbias, dresidual]


_softmax: Operator = Operator("softmax", _run_softmax, lambda x: x.new_empty(x.shape))
differentiate(_softmax.op, _softmax_gradients, keep=lambda inputs, out: [out])
_norm = Operator("norm", _run_norm, by_name(_norm_results, _run_norm))
differentiate(_norm.op, _norm_gradients, keep=lambda inputs, output: inputs)
