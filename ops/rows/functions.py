"""`softmax`, `rms_norm` and `layer_norm`, over the row kernels."""

import numbers
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from turnout.dsl.errors import ArgumentError, ArgumentTypeError
from turnout.kernels.rows import axes, norms
from turnout.kernels.rows import softmax as softmaxes
from turnout.ops.library.operators import Operator, differentiate
from turnout.ops.library.replay import replayed
from turnout.ops.library.tensors import FLOATS, as_rows, check_floats, check_tensor, of_one_dtype
from turnout.ops.rows.gradients import norm_backward, softmax_backward

MAX_ROW = max(axes.SHAPES)


@replayed
def softmax(x: Tensor, dim: int = -1) -> Tensor:
    """Softmax along `dim`, computed in float32."""
    check_tensor("softmax", "x", x, FLOATS)
    if not isinstance(dim, numbers.Integral) or not -x.dim() <= dim < x.dim():
        raise ArgumentError(f"softmax: x has shape {tuple(x.shape)}, and so no dimension {dim!r}")

    _check_length("softmax", x.shape[dim])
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
    return _normalised("rms_norm", x, eps, residual, prenorm, weight=weight)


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
    return _normalised("layer_norm", x, eps, residual, prenorm, weight=weight, bias=bias)


def _normalised(name: str, x: Tensor, eps: float, residual: Tensor | None, prenorm: bool, **vectors: Any) -> Any:
    given = check_floats(name, {"x": x}, {"residual": residual, **vectors})
    if not x.dim():
        raise ArgumentError(f"{name}: x needs a dimension to normalise along")
    for what, tensor in given.items():
        if tensor.shape != (wanted := x.shape[-1:] if what in vectors else x.shape):
            shapes = f"{tuple(tensor.shape)}, but with x of shape {tuple(x.shape)} must have {tuple(wanted)}"
            raise ArgumentError(f"{name}: {what} has shape {shapes}")
    if not isinstance(eps, (float, numbers.Real)):
        raise ArgumentTypeError(f"{name}: eps must be a number, not {type(eps).__name__}")
    _check_length(name, x.shape[-1])
    sums = bool(prenorm) and residual is not None
    out, summed = _norm(x, vectors["weight"], vectors.get("bias"), residual, float(eps), name == "layer_norm", sums)
    return (out, summed if sums else x) if prenorm else out


def _check_length(function: str, length: int) -> None:
    if length > MAX_ROW:
        raise ArgumentError(f"{function}: a row has {length:,} elements, and the limit is {MAX_ROW:,}")


def _run_softmax(x: Tensor) -> Tensor:
    out = x.new_empty(x.shape)
    if out.numel():
        softmaxes.softmax(as_rows(x), out.view(-1, out.shape[-1]))
    return out


def _norm_results(x: Tensor, weight: Any, bias: Any, residual: Any, eps: Any, centred: Any, sums: bool) -> Any:
    return x.new_empty(x.shape), residual.new_empty(x.shape) if sums else x.new_empty(0)


def _run_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    eps: float,
    centred: bool,
    sums: bool,
) -> tuple[Tensor, Tensor]:
    out, summed = _norm_results(x, weight, bias, residual, eps, centred, sums)
    if out.numel():
        vectors = [None if each is None else each.contiguous() for each in of_one_dtype(weight, bias)[: 1 + centred]]
        added = [] if residual is None else [as_rows(residual), *([as_rows(summed)] if sums else [])]
        (norms.layer_norm if centred else norms.rms_norm)(as_rows(x), out.view(-1, x.shape[-1]), eps, *vectors, *added)
    return out, summed


def _norm_gradients(needed: Sequence[bool], given: Sequence[Tensor], *inputs: Any) -> list[Tensor | None]:
    *arguments, sums = inputs
    dx, dresidual, dvectors = norm_backward(*arguments, given[0], given[1] if sums else None)
    return [
        dx,
        *(None if each is None else dvectors[n].to(each.dtype) for n, each in enumerate(inputs[1:3])),
        dresidual,
    ]


_softmax: Operator = Operator("softmax", _run_softmax, lambda x: x.new_empty(x.shape))
differentiate(_softmax.op, lambda needed, given, out: [softmax_backward(out, *given)], lambda inputs, out: [out])
_norm = Operator("norm", _run_norm, _norm_results)
differentiate(_norm.op, _norm_gradients, lambda inputs, output: inputs)
