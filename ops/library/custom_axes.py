"""Gives a backward kernel the values that the forward kernel's axes had, however the forward call came by them."""

import functools
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from turnout.dsl.declarations import Choice, ScalarType, TensorType, axis_of
from turnout.dsl.dtypes import f32
from turnout.dsl.errors import UnsupportedError
from turnout.dsl.switches import AxisValue
from turnout.runtime import settings
from turnout.runtime.arguments import check_call
from turnout.runtime.call_cache import REMEMBERED_CALLS
from turnout.runtime.dispatch import destination
from turnout.runtime.manifest import Interface
from turnout.runtime.replay import CALL_ERRORS
from turnout.runtime.tensors import Geometry


class SharedAxes:
    """The forward kernel's axes that the backward kernel takes too, as axes or as scalars of the same names.

    One that the backward kernel would arrive at by itself is left to it. An axis that is set by keyword cannot fall
    back in a bundle, and working out a pick ties a compiled graph to one set of sizes.
    """

    def __init__(self, forward: Interface, backward: Interface) -> None:
        self.forward = forward
        self.defaulted: dict[str, AxisValue] = {}
        self.selected: list[str] = []  # by a pick or by a tensor's type, so that the value depends on the call
        scalars = [p.name for p in backward.parameters if isinstance(p, ScalarType)]
        for name, axis in forward.axes.items():
            if name not in backward.axes and name not in scalars:
                continue
            if name in forward.picks:
                if not _picks_for_itself(backward, forward, name):
                    self.selected.append(name)
            elif _is_in_a_type(forward, name):
                if not _follows_its_tensors(backward, name):
                    self.selected.append(name)
            else:
                default = forward.defaults.get(name, axis.off)
                if default is not None and not _defaults_to(backward, name, default):
                    self.defaulted[name] = default
        self.choice = functools.lru_cache(REMEMBERED_CALLS)(self._choice)

    def values(self, given: Mapping[str, Any]) -> dict[str, AxisValue]:
        """`given` has the forward call's arguments and results by name, and the axes that the caller set."""
        asked = {name: axis.parse(given[name]) for name, axis in self.forward.axes.items() if name in given}
        found = self.defaulted | asked
        unknown = [name for name in self.selected if name not in asked]
        if unknown:
            arguments = tuple(
                (p.name, _described(p, given[p.name])) for p in self.forward.parameters if p.name in given
            )
            choice = self.choice(arguments, tuple(asked.items()), settings.snapshot())
            found |= {name: choice[name] for name in unknown}
        return found

    def _choice(self, arguments: tuple[tuple[str, Any], ...], asked: tuple[tuple[str, Any], ...], _: object) -> Choice:
        """As the forward call selects it. The last argument only keeps the cache apart for other settings."""
        values = dict(arguments)
        own, *older = destination(values).branches
        choice = check_call(self.forward, own, values, dict(asked)).choice
        for branch in older if self.forward.picks_differ_on(own) else ():
            try:
                other = check_call(self.forward, branch, values, dict(asked)).choice
            except CALL_ERRORS:  # Then the forward call cannot have taken that branch.
                continue
            for name in self.selected:
                if choice[name] != other[name]:
                    raise UnsupportedError(
                        f"{self.forward.name} picks its axis {name} differently on {own} and on {branch}, and this "
                        f"card may run either, so its backward kernel cannot know the value; pass {name} by keyword"
                    )
        return choice


def _picks_for_itself(backward: Interface, forward: Interface, name: str) -> bool:
    """With the forward kernel's own pick, or else for another axis, such as a tile size, that only shares the name."""
    if name not in backward.picks:
        return False
    mine, theirs = backward.axes[name].values, forward.axes[name].values
    if not set(theirs) <= set(mine):
        return True
    return mine == theirs and backward.picks[name] == forward.picks[name]


def _is_in_a_type(kernel: Interface, name: str) -> bool:
    """Whether a tensor's declaration names the axis."""
    return any(axis.name == name for p in kernel.parameters if isinstance(p, TensorType) for axis in p.switches)


def _follows_its_tensors(backward: Interface, name: str) -> bool:
    """Whether the axis is in an input's type, or in any strides. The tensors that are there then decide."""
    for p in backward.parameters:
        if isinstance(p, TensorType):
            axes = [axis_of(p.strides.unit), axis_of(p.strides.align)] if p.role == "Out" else p.switches
            if any(axis and axis.name == name for axis in axes):
                return True
    return False


def _defaults_to(backward: Interface, name: str, value: AxisValue) -> bool:
    """Whether a call that says nothing of the axis is sure to get this value."""
    if name not in backward.axes or name in backward.picks or _is_in_a_type(backward, name):
        return False
    return backward.defaults.get(name, backward.axes[name].off) == value


def _described(declared: TensorType | ScalarType, value: Any) -> Any:
    """As `check_call` takes it. A tensor that is being traced has no address, and its sizes may be symbols."""
    if not isinstance(value, Tensor):
        return float(value) if declared.dtype is f32 else int(value)
    misalignment = int(value.storage_offset()) * value.itemsize % 16
    shape, strides = tuple(map(int, value.shape)), tuple(map(int, value.stride()))
    return Geometry(shape, strides, value.dtype, value.device, misalignment, True)
