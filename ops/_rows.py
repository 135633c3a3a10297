"""`softmax`, `rms_norm` and `layer_norm`, over the row kernels."""

import numbers
from typing import Any

import torch

from turnout import Kernel
from turnout.dsl.errors import ArgumentError, ArgumentTypeError
from turnout.kernels import norms, rows
from turnout.kernels import softmax as softmaxes
from turnout.ops._tensors import FLOATS, check_floats, check_tensor, forward_only, of_one_dtype

MAX_ROW = max(rows.SHAPES)


def softmax(x: torch.Tensor, dim: int = -1) -> torch.Tensor:
    """Softmax along `dim`, computed in float32."""
    check_tensor("softmax", "x", x, FLOATS)
    if not isinstance(dim, numbers.Integral) or not -x.dim() <= dim < x.dim():
        raise ArgumentError(f"softmax: x has shape {tuple(x.shape)}, and so no dimension {dim!r}")

    def run() -> torch.Tensor:
        is_last = dim in (-1, x.dim() - 1)
        moved = x if is_last else x.movedim(dim, -1)
        out = moved.new_empty(moved.shape)
        if out.numel():
            softmaxes.softmax(_as_rows("softmax", moved), out.view(-1, out.shape[-1]))
        return out if is_last else out.movedim(-1, dim).contiguous()

    return forward_only("softmax", run, x)


def rms_norm(
    x: torch.Tensor,
    weight: torch.Tensor | None = None,
    eps: float = 1e-6,
    *,
    residual: torch.Tensor | None = None,
    prenorm: bool = False,
) -> Any:
    """`s / sqrt(mean(s * s) + eps) * weight` along the last dimension, where `s` is `x + residual`.

    With `prenorm` it returns `(out, s)`, with `s` in the residual's dtype.
    """
    return _norm(norms.rms_norm, x, eps, residual, prenorm, weight=weight)


def layer_norm(
    x: torch.Tensor,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: torch.Tensor | None = None,
    prenorm: bool = False,
) -> Any:
    """`(s - mean(s)) / sqrt(var(s) + eps) * weight + bias` along the last dimension, where `s` is `x + residual`.

    With `prenorm` it returns `(out, s)`, with `s` in the residual's dtype.
    """
    return _norm(norms.layer_norm, x, eps, residual, prenorm, weight=weight, bias=bias)


def _norm(
    kernel: Kernel, x: torch.Tensor, eps: float, residual: torch.Tensor | None, prenorm: bool, **vectors: Any
) -> Any:
    name = kernel.__name__
    given = check_floats(name, {"x": x}, {"residual": residual, **vectors})
    if not x.dim():
        raise ArgumentError(f"{name}: x needs a dimension to normalise along")
    for what, tensor in given.items():
        if tensor.shape != (wanted := x.shape[-1:] if what in vectors else x.shape):
            shapes = f"{tuple(tensor.shape)}, but with x of shape {tuple(x.shape)} must have {tuple(wanted)}"
            raise ArgumentError(f"{name}: {what} has shape {shapes}")
    if not isinstance(eps, numbers.Real):
        raise ArgumentTypeError(f"{name}: eps must be a number, not {type(eps).__name__}")

    def run() -> Any:
        out, n = x.new_empty(x.shape), x.shape[-1]
        summed = residual.new_empty(x.shape) if prenorm and residual is not None else None
        if out.numel():
            alike = [None if each is None else each.contiguous() for each in of_one_dtype(*vectors.values())]
            added = [None if each is None else _as_rows(name, each) for each in (residual, summed)]
            kernel(_as_rows(name, x), out.view(-1, n), eps, *alike, *added)
        return (out, x if summed is None else summed) if prenorm else out

    return forward_only(name, run, *given.values())


def _as_rows(function: str, x: torch.Tensor) -> torch.Tensor:
    """A matrix with contiguous rows: a view if there is one."""
    if x.shape[-1] > MAX_ROW:
        raise ArgumentError(f"{function}: a row has {x.shape[-1]:,} elements, and the limit is {MAX_ROW:,}")
    matrix = x.reshape(-1, x.shape[-1]).resolve_neg()
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()
