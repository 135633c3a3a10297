"""Repeats what a function did for the last call like this one, with none of its checks.

A function's second call with some sizes is watched. If it only allocates, takes views and launches kernels, later
calls do just that. One that copies, fills or reads a tensor's values runs in full every time.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from turnout.dsl.errors import OverlapError
from turnout.ops.library.operators import is_watched, needs_gradients, refuse_learned_numbers
from turnout.runtime.dispatch import Planned, Run, listener
from turnout.runtime.recall import Recall

Function = TypeVar("Function", bound=Callable[..., Any])
_ALLOCATES = torch.ops.aten.new_empty.default
_SEEN_ONCE, _IN_FULL = "seen once", "in full"


def replayed(function: Function) -> Function:
    """The function, with the short way for its repeated calls."""
    plans: Recall[_Plan | str] = Recall()
    parameters = inspect.signature(function).parameters.values()
    floats = [(n, p.name) for n, p in enumerate(parameters) if "float" in str(p.annotation)]
    title = f"turnout.ops.{function.__name__}"

    def in_full(*args: Any, **keywords: Any) -> Any:
        result = function(*args, **keywords)  # Its own checks come first, as they know a better way out.
        refuse_learned_numbers(title, floats, args, keywords)
        return result

    @functools.wraps(function)
    def call(*args: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling() or is_watched() or torch._C._is_any_autocast_enabled() or listener.get():
            return in_full(*args, **keywords)
        plan, given, addresses, key = plans.find(args, keywords)
        if key is None or plan is _IN_FULL or needs_gradients(given):
            return in_full(*args, **keywords)
        if isinstance(plan, _Plan):
            return plan.run(list(given), list(addresses))
        if plan is None:
            result = function(*args, **keywords)
            plans.keep(key, given, _SEEN_ONCE)
            return result
        plan = _Plan(given)
        result = plan.watch(function, args, keywords)
        plans.keep(key, given, plan if plan.is_whole else _IN_FULL)
        return result

    return call  # type: ignore[return-value]


class _Plan:
    """Tensors are numbered: the arguments, then the allocations. A place is such a number, and bytes from its start."""

    def __init__(self, given: Sequence[Tensor]) -> None:
        self.arguments = len(given)
        self.allocations: list[Callable[[], Tensor]] = []
        self.launches: list[tuple[str, Run, list[tuple[int, int]]]] = []  # each with its kernel's name
        self.written: set[int] = set()
        self.results: list[tuple[int, tuple[Any, ...] | None]] = []  # with the geometry, if it is a view
        self.is_tuple = False
        self.owners = list(given)
        self.origins = {tensor: number for number, tensor in enumerate(given)}
        self.is_whole = len(self.origins) == len(given)  # A tensor that is passed twice may be two the next time.

    def run(self, tensors: list[Tensor], addresses: list[int]) -> Any:
        for allocate in self.allocations:
            tensors.append(made := allocate())
            addresses.append(made.data_ptr())
        for kernel, run, places in self.launches:
            try:
                run(tuple([addresses[number] + offset for number, offset in places]))
            except OverlapError as error:
                raise OverlapError(f"{kernel}: {error}") from None
        if self.written:
            torch._C._increment_version([tensors[number] for number in self.written])
        results = [tensors[number].as_strided(*view) if view else tensors[number] for number, view in self.results]
        return tuple(results) if self.is_tuple else results[0]

    def watch(self, function: Callable[..., Any], args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        # Unlike a TorchDispatchMode, this sets no flag that other threads would see.
        torch._C._push_on_torch_dispatch_stack(self)  # type: ignore[arg-type]
        token = listener.set(self.launched)
        try:
            result = function(*args, **keywords)
        finally:
            listener.reset(token)
            torch._C._pop_torch_dispatch_stack(None)
        self.is_tuple = isinstance(result, tuple)
        results = result if self.is_tuple else [result]
        for each in results:
            number, offset = self.place(each)
            view = None if each is self.owners[number] else (each.shape, each.stride(), offset // each.itemsize)
            self.is_whole &= not view or (number >= self.arguments and each.dtype is self.owners[number].dtype)
            self.results.append((number, view))
        self.owners, self.origins = [], {}
        return result

    def place(self, tensor: Tensor) -> tuple[int, int]:
        self.is_whole &= tensor in self.origins
        number = self.origins.get(tensor, 0)
        return number, tensor.data_ptr() - self.owners[number].data_ptr()

    def launched(self, planned: Planned, tensors: dict[str, Tensor], addresses: tuple[int, ...]) -> None:
        places = {name: self.place(tensor) for name, tensor in tensors.items()}
        self.launches.append((planned.kernel, planned.run, list(places.values())))
        for name, (number, _) in places.items():
            if name in planned.written and number < self.arguments:
                self.written.add(number)
        # A launch finds its own workspace every time, perhaps with torch's help. That is no part of the function.
        torch._C._pop_torch_dispatch_stack(None)
        try:
            planned.run(addresses)
        finally:
            torch._C._push_on_torch_dispatch_stack(self)  # type: ignore[arg-type]

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), keywords: Any = None) -> Any:
        result = operation(*args, **(keywords or {}))
        if operation is _ALLOCATES:  # Of torch's factories, this one reads its arguments fastest.
            self.origins[result] = len(self.owners)
            self.owners.append(result)
            geometry, kind = (tuple(result.shape), result.stride()), result.dtype
            self.allocations.append(functools.partial(torch.empty_strided, *geometry, dtype=kind, device=result.device))
        elif operation.is_view and args[0] in self.origins:
            # Some, such as reshape, are views only if they can be.
            for view in [result] if isinstance(result, Tensor) else result:
                self.is_whole &= view.untyped_storage().data_ptr() == args[0].untyped_storage().data_ptr()
                self.origins.setdefault(view, self.origins[args[0]])
        else:
            self.is_whole = False
        return result
