"""Puts a call of an operator into autograd's graph.

`torch.library` has code for this, but it takes every tangent for zero, leaves an argument that is written with the
history of its old values, and fails under `torch.func.grad`. This takes its place for all our operators.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function

from turnout.dsl.errors import UnsupportedError
from turnout.runtime.autograd import allow_new_history, base_of

Form = tuple[torch.Size, torch.dtype]
"""What a gradient must share with its tensor."""


class Rules(NamedTuple):
    """What autograd needs to know of an operator. The functions are those that `register_autograd` takes."""

    title: str  # for messages
    mutated: Sequence[int] = ()  # the positions of the arguments that it may write
    backward: Callable[..., Any] | None = None
    setup_context: Callable[..., None] | None = None


def record(rules: Rules, run: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """Gives `run(*arguments)`, with a history for its results and for the tensors that it writes."""
    if rules.mutated and torch._C._are_functorch_transforms_active():
        raise UnsupportedError(
            f"{rules.title} may write its arguments, so torch.func cannot differentiate it. Detach its inputs"
        )
    call = _Call(rules, run, arguments)
    # `Function.apply` would unwrap the tensors of torch.func itself. As for torch's own operators, the dispatcher does
    # that here, and calls this again for each transform.
    with enable_single_level_autograd_function():
        outputs = super(torch.autograd.Function, _TurnoutOperator).apply(*arguments, *call.bases, call)  # type: ignore[no-untyped-call]
    return call.as_returned(outputs)


def forms_of(arguments: Sequence[Any]) -> dict[int, Form]:
    """Of the tensors among these, by position."""
    return {n: (each.shape, each.dtype) for n, each in enumerate(arguments) if isinstance(each, Tensor)}


def missing_gradient(form: Form, given: Sequence[Any], what: str) -> Tensor:
    """Stands for a gradient of this form in a backward pass that was `given` these. It raises when it is computed."""
    gradient = next(each for each in given if each is not None)
    shape, dtype = form
    return torch.ops.turnout.no_backward(gradient, gradient.new_empty(shape, dtype=dtype), what)  # type: ignore[no-any-return]


class _Call:
    """One call on its way through autograd, which wants a flat list of tensors in and out."""

    def __init__(self, rules: Rules, run: Callable[..., Any], arguments: Sequence[Any]) -> None:
        self.rules, self.run, self.count = rules, run, len(arguments)
        self.mutated = [arguments[n] for n in rules.mutated if _takes_history(arguments[n], arguments)]
        # Autograd lets a function with several results write only whole tensors, so a view's base stands for it.
        self.bases = list({id(base): base for base in map(base_of, self.mutated)}.values())
        self.kind: type = tuple  # of what the operator returns
        self.results = 0

    def forward(self, ctx: Any, arguments: Sequence[Any]) -> tuple[Tensor, ...]:
        """The results, and then the bases of the tensors that were written."""
        versions = [tensor._version for tensor in self.mutated]
        returned = self.run(*arguments)
        if self.rules.setup_context:
            self.rules.setup_context(ctx=ctx, inputs=tuple(arguments), output=returned)
        written = [tensor for tensor, version in zip(self.mutated, versions) if tensor._version != version]
        for tensor in written:
            allow_new_history(tensor)
        dirty = [base for base in self.bases if any(base is base_of(tensor) for tensor in written)]
        ctx.mark_dirty(*dirty)
        results = [returned] if isinstance(returned, Tensor) else returned or []
        self.kind, self.results = type(returned), len(results)
        return *results, *dirty

    def as_returned(self, outputs: Sequence[Tensor]) -> Any:
        """The results as the operator's schema has them: one tensor, a tuple, a list or None."""
        if issubclass(self.kind, tuple | list):
            return self.kind(outputs[: self.results])
        return outputs[0] if self.results else None


def _takes_history(tensor: Any, arguments: Sequence[Any]) -> bool:
    """Whether a write to this argument must enter the graph.

    A leaf that is set from constants, as by an optimizer, stays a leaf. Autograd refuses any other write to one.
    """
    if tensor is None or not tensor.is_floating_point() or tensor.is_inference():
        return False
    base = base_of(tensor)
    if base.requires_grad and base.is_leaf:
        return any(isinstance(each, Tensor) and each.requires_grad and base_of(each) is not base for each in arguments)
    return True


class _TurnoutOperator(torch.autograd.Function):
    """Its inputs are the operator's arguments, the bases of those that it may write, and the call."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        call = inputs[-1]
        if call.rules.backward is None:
            ctx.forms = forms_of(inputs)
        outputs: tuple[Tensor, ...] = call.forward(ctx, inputs[: call.count])
        ctx.rules, ctx.returns_list = call.rules, call.kind is list  # The call itself would keep tensors alive.
        return outputs

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.rules.backward is None:
            return tuple(
                missing_gradient(ctx.forms[n], given, ctx.rules.title) if wanted else None
                for n, wanted in enumerate(ctx.needs_input_grad)
            )
        everything = ctx.needs_input_grad
        ctx.needs_input_grad = everything[:-1]  # The formula knows only the operator's own arguments.
        try:
            found = ctx.rules.backward(ctx, list(given)) if ctx.returns_list else ctx.rules.backward(ctx, *given)
        finally:
            ctx.needs_input_grad = everything
        return (*found, None) if isinstance(found, tuple) else (found, None)
