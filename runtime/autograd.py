"""What a kernel owes torch when it is called on torch's tensors directly, where autograd and tracers cannot see it.

The runtime works without torch, so this uses the module only if the program has imported it.
"""

import sys
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import Any

from turnout.dsl.errors import UnsupportedError

Recorder = Callable[[Sequence[Any]], None]
"""Tells autograd that these tensors have just been written."""


def is_forward_mode() -> bool:
    """Whether a tensor can have a tangent now: inside `torch.func.jvp`, or a `dual_level`."""
    return sys.modules["torch"].autograd.forward_ad._current_level >= 0  # type: ignore[no-any-return]


def refuse_tangents(what: str, arguments: Iterable[Any]) -> None:
    """No kernel computes a tangent, and torch takes a missing one for zero."""
    torch = sys.modules.get("torch")
    if not torch or not is_forward_mode():
        return
    # Unpacking takes a view. Inside an operator that writes, torch 2.11 has turned off the key that makes views.
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False):
        duals = [torch.autograd.forward_ad.unpack_dual(each) for each in arguments if isinstance(each, torch.Tensor)]
    if any(dual.tangent is not None for dual in duals):
        raise UnsupportedError(
            f"{what} has no forward-mode derivative, and an argument has a tangent. Use reverse mode, such as "
            "torch.func.vjp or jacrev, or detach that argument"
        )


def is_traced() -> bool:
    """Whether `torch.jit.trace` or `make_fx` is recording the operators that run."""
    torch = sys.modules.get("torch")
    if not torch:
        return False
    return torch._C._is_tracing() or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def refuse_tracing(kernel: str) -> None:
    """A kernel is no operator, so the recorded graph would leave its outputs unwritten."""
    if not is_traced():
        return
    torch = sys.modules["torch"]
    # `torch.jit.trace` records an `autograd.Function` whole, and calls it again. Inside one, forward mode is off.
    in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    if not (torch._C._is_tracing() and in_function):
        raise UnsupportedError(
            f"{kernel} is called while torch traces, and the graph would leave it out. Call it through "
            "turnout.ops.custom_op"
        )


def recorder(kernel: str, written: Sequence[Any]) -> Recorder:
    """For these torch tensors, and for any others that agree with them in `requires_grad`."""
    if any(tensor.requires_grad for tensor in written):
        return partial(_record_with_history, kernel)
    # With a new version, a backward pass that saved the old values raises.
    return sys.modules["torch"]._C._increment_version  # type: ignore[no-any-return]


def record_writes(kernel: str, written: Iterable[Any]) -> None:
    """Tells autograd of those among a call's written tensors that are torch's."""
    if torch := sys.modules.get("torch"):
        tensors = [each for each in written if isinstance(each, torch.Tensor)]
        recorder(kernel, tensors)(tensors)


def _record_with_history(kernel: str, written: Sequence[Any]) -> None:
    """The history of a computed tensor describes its old values, so a backward pass must not follow it.

    A leaf has no history. Under `no_grad` the caller answers for the gradient, as with torch's own operations.
    """
    torch = sys.modules["torch"]
    torch._C._increment_version(written)
    if torch.is_grad_enabled():
        for tensor in written:
            if base_of(tensor).grad_fn is not None:
                allow_new_history(tensor)
                _overwritten().apply(base_of(tensor), kernel)


def base_of(tensor: Any) -> Any:
    """The tensor that a view was taken from, or else the tensor itself. After a write, a view follows its history."""
    return tensor._base if tensor._is_view() else tensor


def allow_new_history(tensor: Any) -> None:
    """Torch forbids the use of some views after a write, such as those of `unbind`, as it could not differentiate it.

    The history that we give a written tensor only raises, so a program that asks for no gradient may go on.
    """
    if tensor._is_view():
        autograd = sys.modules["torch"]._C._autograd
        autograd._set_creation_meta(tensor, autograd.CreationMeta.DEFAULT)


@cache
def _overwritten() -> Any:
    class Overwritten(sys.modules["torch"].autograd.Function):  # type: ignore[misc]
        """The history of a tensor that a kernel wrote."""

        @staticmethod
        def forward(ctx: Any, tensor: Any, kernel: str) -> Any:
            ctx.kernel = kernel
            ctx.mark_dirty(tensor)
            return tensor

        @staticmethod
        def backward(ctx: Any, gradient: Any) -> None:
            raise UnsupportedError(
                f"{ctx.kernel} overwrote a tensor that this backward pass goes through, and a kernel has no gradient. "
                "Give it a new tensor to write, or use turnout.ops.custom_op with a backward kernel"
            )

    return Overwritten
