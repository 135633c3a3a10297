"""Attention's two kernels, bound to one set of hooks."""

from collections.abc import Callable, Collection, Mapping
from inspect import Parameter, Signature
from typing import Annotated, Any

import turnout as tn
from turnout._kernel import interface_of
from turnout.dsl.declarations import TensorType
from turnout.kernels.attention import attention
from turnout.kernels.attention.backward import attention_backward


def with_keywords(
    function: Callable[..., Any], annotations: Mapping[str, object], optional: Collection[str] = ()
) -> Callable[..., Any]:
    """Gives a hook these keyword-only parameters, as if they had been written out. It takes them as `**arguments`."""
    parameters = [Parameter(name, Parameter.KEYWORD_ONLY, annotation=kind) for name, kind in annotations.items()]
    parameters = [each.replace(default=tn.absent) if each.name in optional else each for each in parameters]
    function.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    return function


def gradient_name(tensor: str) -> str:
    """The backward kernel's argument for the gradient of one of the hooks' tensors."""
    return f"gradient_of_{tensor}"


class Kernels:
    """The forward kernel, and a backward one for each set of the hooks' tensors that need gradients."""

    def __init__(self, hooks: Mapping[str, Callable[..., Any]]) -> None:
        self.hooks = hooks
        self.forward = attention.bind(**hooks) if hooks else attention
        self._backward: dict[tuple[str, ...], tn.Kernel] = {}

        own, plain = interface_of(self.forward), interface_of(attention)
        taken = {parameter.name for parameter in plain.parameters}
        # What the hooks have added to the kernel's signature.
        self.parameters = {parameter.name: parameter for parameter in own.parameters if parameter.name not in taken}
        self.axes = {name: axis for name, axis in own.axes.items() if name not in plain.axes}

    def backward(self, learned: tuple[str, ...]) -> tn.Kernel:
        if learned not in self._backward:
            hooks = {**self.hooks, "learned": self._learned_hook(learned)} if learned else self.hooks
            self._backward[learned] = attention_backward.bind(**hooks) if hooks else attention_backward
        return self._backward[learned]

    def _learned_hook(self, names: tuple[str, ...]) -> Callable[..., Any]:
        """It declares each tensor as the score function did, and an f32 tensor for its gradient."""
        annotations: dict[str, object] = {}
        optional = []
        for name in names:
            tensor = self.parameters[name]
            assert isinstance(tensor, TensorType)
            annotations[name] = Annotated[tn.In, tensor.dtype, *tensor.dimensions, tensor.strides]
            if tensor.optional:
                optional.append(name)
            dimensions = [f"{gradient_name(name)}_size{n}" for n in range(len(tensor.dimensions))]
            annotations[gradient_name(name)] = Annotated[tn.InOut, tn.f32, *dimensions, tn.Strides(align=4)]

        def learned(**arguments: tn.View) -> list[tuple[tn.View, tn.View]]:
            return [(arguments[name], arguments[gradient_name(name)]) for name in names]

        return with_keywords(learned, annotations, optional)
