"""Gives the torch functions their standing as `torch.library` operators, which autograd, compile and export can see."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from turnout.dsl.errors import UnsupportedError

_PLAIN = Tensor.__torch_dispatch__


def is_watched() -> bool:
    """Whether a mode, a transform or the tracer must see each operator."""
    return is_in_torch_dispatch_mode() or torch._C._are_functorch_transforms_active() or torch._C._is_tracing()


def needs_gradients(tensors: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors)


class Operator:
    """`turnout::name`, over a function whose annotations give the schema. `fake` only allocates its results.

    A call that nothing watches goes straight to the function, and spares the host torch's dispatcher.
    """

    def __init__(self, name: str, run: Callable[..., Any], fake: Callable[..., Any], mutates: Sequence[str] = ()):
        self.run, self.op = run, torch.library.custom_op(f"turnout::{name}", run, mutates_args=mutates)
        self.op.register_fake(fake)
        self.name, self.mutates = name, bool(mutates)
        if not mutates:
            refuse_gradients(self.op, f"turnout.ops.{name}")

    def __call__(self, *arguments: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.op(*arguments)
        tensors = [each for each in arguments if isinstance(each, Tensor)]
        if needs_gradients(tensors):
            return _NoBackward.apply(self, *arguments) if self.mutates else self.op(*arguments)  # type: ignore[no-untyped-call]
        if is_watched() or any(type(tensor).__torch_dispatch__ is not _PLAIN for tensor in tensors):
            return self.op(*arguments)
        return self.run(*arguments)


def differentiate(op: Any, backward: Callable[..., Sequence[Tensor | None]], keep: Callable[..., Any]) -> None:
    """`keep(inputs, output)` lists what `backward(needed, gradients, *kept)` takes. It returns the leading inputs'."""

    def setup(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        kept = keep(inputs, output)
        ctx.save_for_backward(*(each if isinstance(each, Tensor) else None for each in kept))
        ctx.others = [None if isinstance(each, Tensor) else each for each in kept]

    def gradients(ctx: Any, *given: Any) -> tuple[Tensor | None, ...]:
        kept = [other if tensor is None else tensor for tensor, other in zip(ctx.saved_tensors, ctx.others)]
        if sharded := [each for each in kept if hasattr(each, "placements")]:
            given = tuple(_as_dtensor(gradient, sharded[0]) for gradient in given)
        found, needed = list(backward(ctx.needs_input_grad, given, *kept)), ctx.needs_input_grad
        return tuple(found[n] if wanted and n < len(found) else None for n, wanted in enumerate(needed))

    op.register_autograd(gradients, setup_context=setup)


def _as_dtensor(gradient: Any, like: Any) -> Any:
    """For a result that nothing used, autograd makes plain zeros, even beside DTensors."""
    is_plain = isinstance(gradient, Tensor) and not hasattr(gradient, "placements")
    return type(like).from_local(gradient, like.device_mesh, run_check=False) if is_plain else gradient


@torch.library.custom_op("turnout::no_backward", mutates_args=())
def no_backward(gradient: Tensor, like: Tensor, what: str) -> Tensor:
    """Stands for a gradient. It raises only when it runs, so a model that never asks for one still compiles."""
    raise UnsupportedError(f"{what} has no backward pass")


no_backward.register_fake(lambda gradient, like, what: torch.empty_like(like))


def refuse_gradients(op: Any, what: str) -> None:
    def backward(needed: Sequence[bool], gradients: Any, *inputs: Any) -> list[Tensor | None]:
        first = gradients[0][0] if isinstance(gradients[0], list) else gradients[0]
        return [no_backward(first, each, what) if wanted else None for each, wanted in zip(inputs, needed)]

    differentiate(op, backward, lambda inputs, output: inputs)


class _NoBackward(torch.autograd.Function):
    """Torch takes no formula for an operator that writes its arguments."""

    @staticmethod
    def forward(ctx: Any, operator: Operator, *arguments: Any) -> Any:
        ctx.name = operator.name
        return operator.run(*arguments)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise UnsupportedError(f"turnout.ops.{ctx.name} has no backward pass")


def autocast(*tensors: Any) -> Any:
    """Under `torch.autocast`, the float tensors among these in its dtype, as torch's own matmul takes them."""
    device = tensors[0].device.type if isinstance(tensors[0], Tensor) else None
    if device not in ("cuda", "cpu") or not torch.is_autocast_enabled(device):
        return tensors
    dtype, eligible = torch.get_autocast_dtype(device), (torch.float32, torch.float16, torch.bfloat16)
    return [each.to(dtype) if isinstance(each, Tensor) and each.dtype in eligible else each for each in tensors]
