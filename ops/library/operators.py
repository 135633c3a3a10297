"""Gives the torch functions their standing as `torch.library` operators, which autograd, compile and export can see."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._library.custom_ops import CustomOpDef
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torch.utils._pytree import tree_map

from turnout.dsl.errors import OverlapError, UnsupportedError
from turnout.ops.library.autograd import Rules, forms_of, missing_gradient, record
from turnout.ops.library.compile_cache import add_to_cache_key
from turnout.ops.library.tensors import FLOATS
from turnout.runtime.autograd import is_forward_mode, refuse_tangents
from turnout.runtime.tensors import is_wrapper


def is_watched() -> bool:
    """Whether a mode, a transform or the tracer must see each operator."""
    return is_in_torch_dispatch_mode() or torch._C._are_functorch_transforms_active() or torch._C._is_tracing()


def needs_gradients(tensors: Sequence[Any]) -> bool:
    """Whether autograd must record a call that takes these."""
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors)


def refuse_learned_numbers(
    what: str, floats: Sequence[tuple[int, str]], args: Sequence[Any], keywords: Mapping[str, Any]
) -> None:
    """A tensor may stand for a float, but only its value is read, so no derivative can reach it.

    `floats` has the position and the name of each parameter that takes a float, or a pair of them.
    """
    for position, name in floats:
        given = args[position] if position < len(args) else keywords.get(name)
        numbers = given if isinstance(given, tuple | list) else [given]
        tensors = [each for each in numbers if isinstance(each, Tensor)]
        if not tensors:
            continue
        refuse_tangents(what, tensors)
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            raise UnsupportedError(
                f"{what}: {name} is read as a number, so it can have no gradient. Pass {name}.item(), or apply it to "
                "a tensor argument with torch"
            )


def title_of(op: CustomOpDef) -> str:
    """What messages call an operator. A shipped one is named as its function is."""
    return op._qualname.replace("turnout::", "turnout.ops.") if op._namespace == "turnout" else op._qualname


class Registered(CustomOpDef):
    """An operator in torch's dispatcher. Every one of ours is of this class, so that all keep torch's contracts.

    It refuses forward mode, and its backward pass raises until `differentiate` gives it one. `fake` only allocates
    the results of `run`.
    """

    def __init__(
        self, name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any], tags: Sequence[torch.Tag] = ()
    ) -> None:
        namespace, _, short = name.partition("::")
        super().__init__(namespace, short, schema, run, tags)
        self.title, self.run, self.fake = title_of(self), run, fake
        arguments = self._opoverload._schema.arguments
        self.mutated = [n for n, each in enumerate(arguments) if each.alias_info and each.alias_info.is_write]
        self.floats = [(n, each.name) for n, each in enumerate(arguments) if "float" in str(each.type)]
        self.defaults = tuple(each.default_value for each in arguments)
        self.register_kernel(None, self._run_real)
        self.register_fake(self._run_fake)
        self.register_vmap(self._run_batched)
        for device in ("CPU", "CUDA", "Meta"):  # A device's own key comes before the general one, which torch took.
            self._lib.impl(short, self._run_with_autograd, f"Autograd{device}", with_keyset=True)  # type: ignore[no-untyped-call]

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        """Torch turns a tensor into a float before the operator sees it, so that is checked here."""
        refuse_learned_numbers(self.title, self.floats, args, keywords)
        return self._opoverload(*args, **keywords)

    @property
    def rules(self) -> Rules:
        """With the formula that `register_autograd` was given, if any."""
        return Rules(self.title, self.mutated, self._backward_fn, self._setup_context_fn)

    def _run_real(self, *arguments: Any) -> Any:
        """On tensors with memory, below every transform."""
        try:
            if not self.mutated:
                return self.run(*arguments)
            with torch.no_grad():  # Autograd has this call already, so its kernels must add no history.
                return self.run(*arguments)
        except OverlapError as error:
            raise OverlapError(f"{error}. torch.compile may drop a clone, so copy outside what it compiles") from None

    def _run_fake(self, *arguments: Any) -> Any:
        """On tensors that have only shapes, as torch.compile traces with."""
        add_to_cache_key()
        return self.fake(*arguments)

    def _run_batched(self, batch: Any, dimensions: Sequence[int | None], *arguments: Any) -> tuple[Any, Any]:
        """Under `torch.vmap`, one call for each item. Gives the results, and the dimension that holds their batch."""
        if not batch.batch_size:
            raise UnsupportedError(f"{self.title} cannot be mapped over an empty batch; leave the call out")
        for n in self.mutated:
            if n < len(arguments) and arguments[n] is not None and dimensions[n] is None:
                name = self._opoverload._schema.arguments[n].name
                raise UnsupportedError(f"{self.title} may write {name}, so torch.vmap must map over {name} too")
        results = []
        for item in range(batch.batch_size):
            taken = [each.select(at, item) if isinstance(at, int) else each for each, at in zip(arguments, dimensions)]
            results.append(self._opoverload(*taken))
        if results[0] is None:
            return None, None
        return tree_map(lambda *items: torch.stack(items), *results), 0

    def _run_with_autograd(self, keys: torch._C.DispatchKeySet, *arguments: Any) -> Any:
        """The dispatcher calls this first, with the keys that say what else must see the call."""

        def below_autograd(*given: Any) -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return self._opoverload.redispatch(keys & torch._C._after_autograd_keyset, *given)

        def in_the_callers_modes(*given: Any) -> Any:
            """Autograd turns both modes off, but outer transforms read them, and so does torch.compile for a write."""
            with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(has_forward_mode):
                return below_autograd(*given)

        refuse_tangents(self.title, arguments)
        if not needs_gradients(arguments):
            return below_autograd(*arguments)
        arguments += self.defaults[len(arguments) :]  # The dispatcher leaves off the last ones if they are defaults.
        has_forward_mode = torch._C._is_fwd_grad_enabled()
        modes_matter = self.mutated or torch._C._are_functorch_transforms_active()
        return record(self.rules, in_the_callers_modes if modes_matter else below_autograd, arguments)


class Operator:
    """`turnout::name`, over a function whose annotations give the schema. `fake` only allocates its results.

    A call gives every argument, by position or by name. If nothing watches it, it goes straight to the function, and
    spares the host torch's dispatcher.
    """

    def __init__(
        self,
        name: str,
        run: Callable[..., Any],
        fake: Callable[..., Any],
        mutates: Sequence[str] = (),
        tags: Sequence[torch.Tag] = (),
    ) -> None:
        schema = torch.library.infer_schema(run, mutates_args=mutates)
        self.run = run
        self.op = Registered(f"turnout::{name}", schema, run, fake, tags)
        self.names = tuple(inspect.signature(run).parameters)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if keywords:  # Autograd and the dispatcher know an argument by its position.
            arguments += tuple([keywords.pop(name) for name in self.names[len(arguments) :]])
            if keywords:
                raise TypeError(f"{self.op.title} has no more arguments, but got {', '.join(keywords)}")
        if torch.compiler.is_compiling() or is_watched() or is_forward_mode():
            return self.op(*arguments)
        # For anything but a tensor `isinstance` is slow, and most arguments of some operators are None.
        tensors = [each for each in arguments if each is not None and isinstance(each, Tensor)]
        if any(map(is_wrapper, tensors)):  # Those that `torch.func.vjp` saves outlive their transform.
            return self.op(*arguments)
        if not needs_gradients(tensors):
            return self.run(*arguments)
        # The dispatcher would count a cache as written even by a call that only reads it.
        return record(self.op.rules, self.run, arguments) if self.op.mutated else self.op(*arguments)


def by_name(function: Callable[..., Any], run: Callable[..., Any]) -> Callable[..., Any]:
    """Lets `function`, which names only some of `run`'s parameters, be called with all of them by position."""
    names = list(inspect.signature(run).parameters)
    positions = {name: names.index(name) for name in inspect.signature(function).parameters}
    return lambda *arguments: function(**{name: arguments[position] for name, position in positions.items()})


def differentiate(op: CustomOpDef, backward: Callable[..., Sequence[Tensor | None]], keep: Callable[..., Any]) -> None:
    """Gives an operator its backward pass.

    In the forward pass, `keep(inputs, output)` lists the tensors and other values to save. Later,
    `backward(needed, gradients, *kept)` gets a flag for each input, the gradients of the results, and those values. It
    returns the inputs' gradients in order, and may stop after the last tensor's.

    If an input needs a gradient and gets None or nothing, the backward pass raises.
    """
    names = [each.name for each in op._opoverload._schema.arguments]

    def setup(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        kept = keep(inputs, output)
        ctx.save_for_backward(*(each if isinstance(each, Tensor) else None for each in kept))
        ctx.others = [None if isinstance(each, Tensor) else each for each in kept]
        ctx.forms = forms_of(inputs)

    def gradients(ctx: Any, *given: Any) -> tuple[Tensor | None, ...]:
        kept = [other if tensor is None else tensor for tensor, other in zip(ctx.saved_tensors, ctx.others)]
        sharded = [each for each in kept if hasattr(each, "placements")]
        if sharded:
            given = tuple(_as_dtensor(gradient, sharded[0]) for gradient in given)
        found = dict(enumerate(backward(ctx.needs_input_grad, given, *kept)))
        for n, wanted in enumerate(ctx.needs_input_grad):
            if wanted and found.get(n) is None:
                flat = given[0] if isinstance(given[0], list) else given
                found[n] = missing_gradient(ctx.forms[n], flat, f"{names[n]} of {title_of(op)}")
        return tuple(found[n] if wanted else None for n, wanted in enumerate(ctx.needs_input_grad))

    op.register_autograd(gradients, setup_context=setup)


def _as_dtensor(gradient: Any, like: Any) -> Any:
    """For a result that nothing used, autograd makes plain zeros, even beside DTensors."""
    is_plain = isinstance(gradient, Tensor) and not hasattr(gradient, "placements")
    return type(like).from_local(gradient, like.device_mesh, run_check=False) if is_plain else gradient


def _raise_for_gradient(gradient: Tensor, like: Tensor, what: str) -> Tensor:
    raise UnsupportedError(f"{what} has no backward pass. Detach what it takes, or call it under torch.no_grad()")


no_backward = Operator("no_backward", _raise_for_gradient, lambda gradient, like, what: torch.empty_like(like)).op
"""Stands for a gradient. It raises only when it runs, so a model that never asks for one still compiles."""


def autocast(*tensors: Any) -> Any:
    """Under `torch.autocast`, the float tensors among these in its dtype, as torch's own matmul takes them."""
    device = tensors[0].device.type if isinstance(tensors[0], Tensor) else None
    if device not in ("cuda", "cpu") or not torch.is_autocast_enabled(device):
        return tensors
    dtype = torch.get_autocast_dtype(device)
    return [each.to(dtype) if isinstance(each, Tensor) and each.dtype in FLOATS else each for each in tensors]
