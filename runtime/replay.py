"""What the call cache keeps of a call on torch's tensors: enough to do the same again, with none of the checks.

A kernel's call is one launch. That of a torch function may also allocate, launch several kernels and return tensors.
Tensors go by number: first the arguments, then the allocations in order.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import add
from typing import Any, NamedTuple

from turnout.dsl.errors import ArgumentError, ArgumentTypeError, VariantError
from turnout.runtime.autograd import Recorder
from turnout.runtime.call_cache import Picker, picker

CALL_ERRORS = (ArgumentError, ArgumentTypeError, VariantError)
"""The refusals of a call's arguments. Their messages get the kernel's name in front."""

Run = Callable[[tuple[int, ...]], None]
"""Runs a checked call of a kernel, given the addresses of the tensors that are not absent."""


class Pointer(NamedTuple):
    """Where one of a kernel's tensors starts."""

    tensor: int  # the number of the tensor that it is, or is a view of
    offset: int = 0  # in bytes


class KernelCall:
    """One kernel's part in a replay."""

    def __init__(self, kernel: str, run: Run, pointers: Sequence[Pointer]) -> None:
        self.kernel = kernel
        self.run = run
        self.addresses = _address_picker(pointers)


@dataclass(kw_only=True, slots=True)
class Replay:
    """The steps of a call, in the order in which they run."""

    allocations: Sequence[Callable[[], Any]] = ()
    calls: Sequence[KernelCall]
    written: Picker | None
    """Picks the arguments that the kernels write, if there are any."""
    record_writes: Recorder
    results: Callable[[tuple[Any, ...]], Any] | None = None
    """Makes what the call returns of its tensors."""

    def run(self, tensors: tuple[Any, ...], addresses: tuple[int, ...]) -> Any:
        for allocate in self.allocations:
            made = allocate()
            tensors += (made,)
            addresses += (made.data_ptr(),)
        for call in self.calls:
            run, its_addresses = call.run, call.addresses  # Python calls a local faster than an attribute.
            try:
                run(its_addresses(addresses))
            except CALL_ERRORS as error:  # Addresses are still checked, for overlap.
                raise type(error)(f"{call.kernel}: {error}") from None
        written, record_writes = self.written, self.record_writes
        if written:
            record_writes(written(tensors))
        return self.results(tensors) if self.results else None


def _address_picker(pointers: Sequence[Pointer]) -> Picker:
    """Gives a kernel's addresses from those of all the call's tensors."""
    bases = picker([pointer.tensor for pointer in pointers])
    offsets = [pointer.offset for pointer in pointers]
    if not any(offsets):
        return bases
    return lambda addresses: tuple(map(add, bases(addresses), offsets))
