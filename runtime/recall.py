"""The quickest sure way to tell that a call is like an earlier one, but for its tensors' addresses.

Reading one tensor's geometry from Python costs more than a launch, so this uses the guard that `torch.compile` checks
its own inputs with. It knows only calls of plain values and torch's own tensors, each passed once, and aligned.
The guard sees neither tangents nor `make_fx`, so it knows no call in forward mode or under that tracer.
"""

import math
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from operator import itemgetter
from types import ModuleType
from typing import Any, Generic, TypeVar

from turnout.dsl.declarations import absent
from turnout.dsl.dtypes import DType
from turnout.runtime.autograd import is_traced
from turnout.runtime.settings import snapshot

REMEMBERED_CALLS = 1024
ALIKE = 8  # calls that one key holds
_PLAIN = (int, float, bool, str, type(None), type(absent), DType, tuple)

T = TypeVar("T")
Picker = Callable[[Sequence[Any]], tuple[Any, ...]]
Form = tuple[Picker, Picker, Picker]
"""Picks out a call's tensors, its floats and the rest."""


class Recall(Generic[T]):
    # Parts of torch, looked up when the first of its tensors is seen.
    address_of: Callable[[Any], int]
    count_modes: Callable[[], int]
    forward_ad: ModuleType

    def __init__(self) -> None:
        self.forms: dict[Hashable, Form] = {}
        self.calls: dict[Hashable, list[tuple[Callable[..., bool], T]]] = {}

    def find(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[T | None, Any, Any, Hashable]:
        """What was kept for such a call; its tensors and their addresses, in order; and a key, if it can be kept."""
        if keywords:
            args = (*args, *keywords.values())
        kinds = (*map(type, args), *keywords)
        form = self.forms.get(kinds) or self.form(kinds, args)
        if not form or self.forward_ad._current_level >= 0 or (self.count_modes() and is_traced()):
            return None, (), (), None
        tensors, floats = form[0](args), form[1](args)
        try:
            addresses = tuple(map(self.address_of, tensors))
            # As numbers, 0.0 and -0.0 are one key.
            key = (id(form), snapshot(), tensors[0].numel(), floats, 0.0 in floats and repr(floats), form[2](args))
            known = self.calls.get(key, ())
        except (RuntimeError, TypeError):  # A tensor has no memory, or a tuple holds a list.
            return None, (), (), None
        if math.gcd(16, *addresses) < 16:
            return None, (), (), None
        for fits, kept in known:
            if fits(*tensors):
                return kept, tensors, addresses, key
        return None, tensors, addresses, key

    def keep(self, key: Any, tensors: Sequence[Any], kept: T) -> None:
        items = (item for value in key[-1] if type(value) is tuple for item in value)
        if len(set(tensors)) < len(tensors) or any(type(item) is not int for item in items):
            return
        if len(self.calls) >= REMEMBERED_CALLS:
            self.calls.clear()
        guards = sys.modules["torch"]._C._dynamo.guards
        guard = guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        others = [call for call in self.calls.get(key, ()) if not call[0](*tensors)]
        self.calls[key] = [(guard.check, kept), *others[: ALIKE - 1]]

    def form(self, kinds: Hashable, args: Sequence[Any]) -> Form | None:
        """For arguments of these types, if such a call can be kept."""
        if not (torch := sys.modules.get("torch")):
            return None
        tensors = [n for n, value in enumerate(args) if type(value) in (torch.Tensor, torch.nn.Parameter)]
        floats = [n for n, value in enumerate(args) if type(value) is float]
        rest = [n for n, value in enumerate(args) if type(value) in _PLAIN and n not in floats]
        if not tensors or len(tensors) + len(floats) + len(rest) < len(args):
            return None
        self.address_of, self.forward_ad = torch.Tensor.data_ptr, torch.autograd.forward_ad
        self.count_modes = torch._C._len_torch_dispatch_stack
        return self.forms.setdefault(kinds, (picker(tensors), picker(floats), picker(rest)))


def picker(places: list[int]) -> Picker:
    """It gives a tuple, however few they are."""
    return itemgetter(*places) if len(places) > 1 else itemgetter(slice(sum(places), sum(places) + len(places)))
