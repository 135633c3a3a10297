"""Puts a torch function behind the call cache, by recording a `Replay` of what it does.

    first call with some sizes    runs in full, since those sizes may never come again
    second call                   runs in full, and is recorded
    later calls                   are replayed

A function can be replayed if it only allocates, takes views and launches kernels. One that copies, fills or reads a
tensor's values runs in full every time.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, TypeVar

import torch
from torch import Tensor

from turnout.ops.library.operators import is_watched, needs_gradients, refuse_learned_numbers
from turnout.runtime.call_cache import CallCache, Miss, picker
from turnout.runtime.dispatch import Planned, listener
from turnout.runtime.replay import KernelCall, Pointer, Replay

Function = TypeVar("Function", bound=Callable[..., Any])
Maker = Callable[[tuple[Tensor, ...]], Any]
"""Makes a function's result of a replay's tensors."""

_ALLOCATES = torch.ops.aten.new_empty.default


@dataclass
class _Seen:
    """The call cache's entry for a kind of call that has run before."""

    was_recorded: bool = False
    replay: Replay | None = None


def replayed(function: Function) -> Function:
    """The function, with the short way for its repeated calls."""
    cache: CallCache[_Seen] = CallCache()
    parameters = inspect.signature(function).parameters.values()
    floats = [(n, parameter.name) for n, parameter in enumerate(parameters) if "float" in str(parameter.annotation)]
    title = f"turnout.ops.{function.__name__}"

    def in_full(*args: Any, **keywords: Any) -> Any:
        result = function(*args, **keywords)  # Its own checks come first, as they know a better way out.
        refuse_learned_numbers(title, floats, args, keywords)
        return result

    @functools.wraps(function)
    def call(*args: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling() or is_watched() or torch._C._is_any_autocast_enabled() or listener.get():
            return in_full(*args, **keywords)
        seen, tensors, addresses = cache.find(args, keywords)
        if seen is None or not tensors or needs_gradients(tensors):
            return in_full(*args, **keywords)
        if isinstance(seen, Miss):
            result = function(*args, **keywords)
            cache.keep(seen, _Seen())
            return result
        if seen.replay:
            return seen.replay.run(tensors, addresses)
        if seen.was_recorded:
            return in_full(*args, **keywords)
        result, seen.replay = _Recorder(tensors).record(function, args, keywords)
        seen.was_recorded = True
        return result

    return call  # type: ignore[return-value]


class _Recorder:
    """Sees each of torch's operations and each kernel call that a function makes, and lets them run."""

    def __init__(self, arguments: Sequence[Tensor]) -> None:
        self.argument_count = len(arguments)
        self.tensors = list(arguments)
        """The arguments and then the allocations, as a `Replay` numbers them."""
        self.numbers = {tensor: number for number, tensor in enumerate(arguments)}
        """For each of those and each view of one, the number of the tensor whose memory it has."""
        self.allocations: list[Callable[[], Tensor]] = []
        self.calls: list[KernelCall] = []
        self.written: set[int] = set()
        self.can_replay = len(self.numbers) == len(arguments)  # A tensor that is passed twice may be two the next time.

    def record(
        self, function: Callable[..., Any], args: Sequence[Any], keywords: dict[str, Any]
    ) -> tuple[Any, Replay | None]:
        """The function's result, and a replay of the call if there can be one."""
        # Unlike a TorchDispatchMode, this sets no flag that other threads would see.
        torch._C._push_on_torch_dispatch_stack(self)  # type: ignore[arg-type]
        token = listener.set(self._call_kernel)
        try:
            result = function(*args, **keywords)
        finally:
            listener.reset(token)
            torch._C._pop_torch_dispatch_stack(None)
        replay = Replay(
            allocations=self.allocations,
            calls=self.calls,
            written=picker(sorted(self.written)) if self.written else None,
            record_writes=torch._C._increment_version,  # A call that needs gradients is never replayed.
            results=self._maker_of(result),
        )
        return result, replay if self.can_replay else None

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), keywords: Any = None) -> Any:
        result = operation(*args, **(keywords or {}))
        if operation is _ALLOCATES:
            self._note_allocation(result)
        elif operation.is_view and args[0] in self.numbers:
            self._note_views(args[0], [result] if isinstance(result, Tensor) else result)
        else:
            self.can_replay = False
        return result

    def _note_allocation(self, tensor: Tensor) -> None:
        self.numbers[tensor] = len(self.tensors)
        self.tensors.append(tensor)
        allocate = functools.partial(  # Of torch's factories, this one reads its arguments fastest.
            torch.empty_strided, tuple(tensor.shape), tensor.stride(), dtype=tensor.dtype, device=tensor.device
        )
        self.allocations.append(allocate)

    def _note_views(self, base: Tensor, views: Sequence[Tensor]) -> None:
        for view in views:
            # Some operations, such as reshape, give a view only if they can.
            if view.untyped_storage().data_ptr() != base.untyped_storage().data_ptr():
                self.can_replay = False
            self.numbers.setdefault(view, self.numbers[base])

    def _call_kernel(self, planned: Planned, tensors: dict[str, Tensor], addresses: tuple[int, ...]) -> None:
        pointers = {name: self._pointer_to(tensor) for name, tensor in tensors.items()}
        self.calls.append(KernelCall(planned.kernel, planned.run, list(pointers.values())))
        for name, pointer in pointers.items():
            if name in planned.written and pointer.tensor < self.argument_count:
                self.written.add(pointer.tensor)
        # A launch finds its own workspace every time, perhaps with torch's help. That is no part of the function.
        torch._C._pop_torch_dispatch_stack(None)
        try:
            planned.run(addresses)
        finally:
            torch._C._push_on_torch_dispatch_stack(self)  # type: ignore[arg-type]

    def _pointer_to(self, tensor: Tensor) -> Pointer:
        if tensor not in self.numbers:  # It is neither an argument nor made here, so a replay could not find it.
            self.can_replay = False
            return Pointer(0)
        number = self.numbers[tensor]
        return Pointer(number, tensor.data_ptr() - self.tensors[number].data_ptr())

    def _maker_of(self, result: Tensor | tuple[Tensor, ...]) -> Maker:
        if isinstance(result, tuple):
            numbers = [self._pointer_to(each).tensor for each in result]
            if all(each is self.tensors[number] for each, number in zip(result, numbers)):  # No result is a view.
                return picker(numbers)
            makers = [self._maker_of(each) for each in result]
            return lambda tensors: tuple([make(tensors) for make in makers])
        number, offset = self._pointer_to(result)
        base = self.tensors[number]
        if result is base:
            return itemgetter(number)
        # `as_strided` counts from the start of the storage, where only an allocation is sure to lie.
        if number < self.argument_count or result.dtype is not base.dtype:
            self.can_replay = False
        shape, strides, start = result.shape, result.stride(), offset // result.itemsize
        return lambda tensors: tensors[number].as_strided(shape, strides, start)
