"""The call cache: recognises a call that is like an earlier one but for its tensors' addresses.

It is the whole of the warm path. Each kernel has one, and so has each torch function of `turnout.ops`:

    call --find--> the key --> a `Replay` --> allocate, launch at these addresses, tell autograd
                      |
                    a miss --> check the call in full, run it, and keep what it did

A call's key is the types of its arguments, the TURNOUT_ settings, the plain values, and the geometry of the tensors.
Reading one tensor's geometry from Python costs more than a launch, so torch's own tensors are compared by the C++ guard
that `torch.compile` checks its inputs with. Any other tensor must be given as its `Geometry`, which is a plain value.
"""

import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from math import gcd
from operator import itemgetter
from types import ModuleType
from typing import Any, Generic, TypeVar

from turnout.dsl.declarations import absent
from turnout.dsl.dtypes import DType
from turnout.runtime.autograd import is_traced
from turnout.runtime.settings import snapshot
from turnout.runtime.tensors import Geometry

REMEMBERED_CALLS = 2048
"""The keys that one cache holds. A kernel's call takes two: one with torch's tensors, and one with their geometries."""
GUARDS_FOR_A_KEY = 8
"""The calls that are kept among those which only the guard can tell apart."""

_PLAIN_TYPES = (int, bool, str, type(None), type(absent), DType, tuple, Geometry)
_ALIGNMENT = 16  # The guard cannot see an address, and a misaligned one may select another variant.
_common_alignment = partial(gcd, _ALIGNMENT)

Entry = TypeVar("Entry")
Picker = Callable[[Any], tuple[Any, ...]]
"""Takes some items out of a tuple."""


def picker(positions: Sequence[int]) -> Picker:
    """Unlike `itemgetter` itself, it gives a tuple however few the positions are."""
    if len(positions) > 1:
        return itemgetter(*positions)
    start = positions[0] if positions else 0
    return itemgetter(slice(start, start + len(positions)))


def remember(table: dict[Any, Any], key: Hashable, value: object, capacity: int) -> None:
    """A full table starts again. Tracking which entry was used last would cost every hit, and need a lock."""
    if len(table) >= capacity:
        table.clear()
    table[key] = value


class _Form:
    """Which arguments are torch's tensors, which are floats and which are other plain values, given their types."""

    def __init__(self, args: Sequence[Any]) -> None:
        torch = sys.modules.get("torch")
        tensor_types = (torch.Tensor, torch.nn.Parameter) if torch else ()
        tensors = [n for n, value in enumerate(args) if type(value) in tensor_types]
        floats = [n for n, value in enumerate(args) if type(value) is float]
        others = [n for n, value in enumerate(args) if type(value) in _PLAIN_TYPES]
        self.has_key = len(tensors) + len(floats) + len(others) == len(args)
        self.has_tensors = bool(tensors)
        self.pickers = picker(tensors), picker(floats), picker(others)


class Miss:
    """A call that the cache does not hold. Give it to `CallCache.keep` once the call has passed its checks."""

    def __init__(self, key: Hashable, tensors: tuple[Any, ...], others: tuple[Any, ...]) -> None:
        self.key, self.tensors, self.others = key, tensors, others

    @property
    def can_be_kept(self) -> bool:
        """A tensor that is passed twice may be two the next time, and a key has no types for a tuple's items."""
        items = (item for value in self.others if type(value) is tuple for item in value)
        return len(set(self.tensors)) == len(self.tensors) and all(type(item) is int for item in items)


class CallCache(Generic[Entry]):
    """Holds an entry for each recent kind of call to one kernel or function. Threads may share it."""

    # Parts of torch, which are looked up once it is imported.
    _address_of: Callable[[Any], int]
    _count_modes: Callable[[], int]
    _forward_ad: ModuleType

    def __init__(self) -> None:
        self._forms: dict[Hashable, _Form] = {}
        self._entries: dict[Hashable, list[tuple[Callable[..., bool], Entry]]] = {}  # each with its guard

    def find(
        self, args: tuple[Any, ...], keywords: Mapping[str, Any]
    ) -> tuple[Entry | Miss | None, tuple[Any, ...], tuple[int, ...]]:
        """What is kept for such a call, then its torch tensors and their addresses, in the order of the arguments.

        In place of an entry it gives a `Miss`, or None for a call that has no key. Every warm call runs this, so it is
        written as one function: each further Python call would add to the time of a launch.
        """
        if keywords:
            args = (*args, *keywords.values())
            types = (*map(type, args), *keywords)
        else:
            types = tuple(map(type, args))
        form = self._forms.get(types) or self._new_form(types, args)
        if not form.has_key:
            return None, (), ()

        pick_tensors, pick_floats, pick_others = form.pickers
        tensors, floats, others = pick_tensors(args), pick_floats(args), pick_others(args)
        addresses: tuple[int, ...] = ()
        size = 0  # It spreads a program's shapes over keys, so that few guards are tried.
        try:
            if tensors:
                # The guard sees neither a tangent nor `make_fx`, and both must be refused.
                if self._forward_ad._current_level >= 0 or (self._count_modes() and is_traced()):
                    return None, (), ()
                addresses = tuple(map(self._address_of, tensors))
                if _common_alignment(*addresses) < _ALIGNMENT:
                    return None, (), ()
                size = tensors[0].numel()
            signs_of_zeros = 0.0 in floats and repr(floats)  # As numbers, 0.0 and -0.0 are equal.
            key = (form, snapshot(), size, floats, signs_of_zeros, others)
            alike = self._entries.get(key, ())
        except (RuntimeError, TypeError):  # A tensor has no memory, or a tuple holds a list.
            return None, (), ()
        for guard, entry in alike:
            if guard(*tensors):
                return entry, tensors, addresses
        return Miss(key, tensors, others), tensors, addresses

    def keep(self, miss: Miss, entry: Entry) -> None:
        """Gives later calls like the one that missed this entry."""
        if miss.can_be_kept:
            # Another thread may have kept the same call in the meantime.
            earlier = [pair for pair in self._entries.get(miss.key, ()) if not pair[0](*miss.tensors)]
            alike = [(_guard(miss.tensors), entry), *earlier][:GUARDS_FOR_A_KEY]
            remember(self._entries, miss.key, alike, REMEMBERED_CALLS)

    def _new_form(self, types: Hashable, args: Sequence[Any]) -> _Form:
        form = _Form(args)
        if form.has_tensors:
            torch = sys.modules["torch"]
            self._address_of = torch.Tensor.data_ptr
            self._count_modes = torch._C._len_torch_dispatch_stack
            self._forward_ad = torch.autograd.forward_ad
        remember(self._forms, types, form, REMEMBERED_CALLS)
        return form


def _guard(tensors: Sequence[Any]) -> Callable[..., bool]:
    """Tells whether other tensors have the shapes, strides, dtypes, devices and `requires_grad` of these."""
    if not tensors:
        return lambda: True
    guards = sys.modules["torch"]._C._dynamo.guards
    check: Callable[..., bool] = guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    return check
