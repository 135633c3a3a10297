"""Whether compiled code can use a tensor's strides and address, and which value of a stride axis suits it."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from turnout.dsl.declarations import Choice, TensorType, axis_of, chosen, options
from turnout.dsl.errors import ArgumentError
from turnout.dsl.switches import AxisValue, Switch, spell
from turnout.runtime.limits import MAX_STRIDE_BYTES
from turnout.runtime.tensors import Geometry


class _Verdict(NamedTuple):
    passed: int  # how many of the checks, which run in order
    fault: str = ""


_FITS = _Verdict(5)


def check_strides(tensor: TensorType, geometry: Geometry, choice: Choice) -> None:
    if fault := _judge(tensor, geometry, choice).fault:
        raise _unusable(tensor.name, geometry, fault)


def check_writable(name: str, geometry: Geometry) -> None:
    if not geometry.writable:
        raise ArgumentError(f"{name} is written to, but the array is read-only. Pass a writable one")
    if geometry.empty or all(geometry.strides):
        return
    if any(extent > 1 and not stride for extent, stride in zip(geometry.shape, geometry.strides)):
        raise _unusable(name, geometry, "it is written to, and a stride of 0 makes its elements overlap. Pass a copy")


def _unusable(name: str, geometry: Geometry, fault: str) -> ArgumentError:
    strides = tuple(int(stride) if stride == int(stride) else stride for stride in geometry.strides)
    return ArgumentError(
        f"{name}, of shape {tuple(geometry.shape)} and strides {strides}, cannot be used as it is: {fault}"
    )


def select_for_strides(
    switch: Switch, users: Sequence[TensorType], tensors: Mapping[str, Geometry], choice: Choice
) -> AxisValue:
    """The first value that fits every tensor. Failing that the nearest, so that the refusal names the true cause."""

    def passed(tensor: TensorType, known: Choice) -> int:
        unknown = {axis.name: axis.values for axis in tensor.switches if axis.name not in known}
        completions = (dict(zip(unknown, values), **known) for values in itertools.product(*unknown.values()))
        return max(_judge(tensor, tensors[tensor.name], complete).passed for complete in completions)

    scores: dict[AxisValue, int] = {}
    for value in switch.values:
        scores[value] = min(passed(tensor, {**choice, switch.name: value}) for tensor in users)
        if scores[value] == _FITS.passed:
            return value
    return max(reversed(scores), key=scores.__getitem__)


def _judge(tensor: TensorType, geometry: Geometry, choice: Choice) -> _Verdict:
    """Runs the checks of a tensor's strides and address for one variant, up to the first that fails."""
    unit, align = tensor.geometry(choice)
    size = geometry.dtype.bytes
    # An empty tensor has no strides or address to speak of. Its row length counts, as other tensors may share it.
    steps = () if geometry.empty else enumerate(zip(geometry.shape, geometry.strides))
    used = {n: stride for n, (extent, stride) in steps if extent > 1}
    if any(not 0 <= stride * size < MAX_STRIDE_BYTES for stride in used.values()):
        return _Verdict(0, "a stride is negative, or 2^40 bytes or more. Pass a copy")
    if unit is not None and used.pop(unit, 1) != 1:
        return _Verdict(1, _unit_fault(tensor, geometry, choice))
    looser = f", or declare it with tn.Strides(align={size})" if align > size else ""
    if geometry.misalignment % align and not geometry.empty:
        return _Verdict(2, f"its address is not aligned to {align} bytes. Pass a copy{looser}")
    if any(stride * size % align for stride in used.values()):
        return _Verdict(3, f"its rows are not aligned to {align} bytes. Pad them{looser}")
    if unit is not None and len(geometry.shape) > 1 and geometry.shape[unit] * size % align:
        length = geometry.shape[unit]
        return _Verdict(4, f"its rows, of {length} elements, do not end aligned to {align} bytes. Pad them{looser}")
    return _FITS


def unit_dimensions(tensor: TensorType) -> dict[object, int]:
    """For each value that a tensor's `unit` can take, the dimension that it means."""
    return {option: tensor.dimension(option) or 0 for option in options(tensor.strides.unit)}


def _unit_fault(tensor: TensorType, geometry: Geometry, choice: Choice) -> str:
    unit, allowed = tensor.strides.unit, unit_dimensions(tensor)
    axis = axis_of(unit)
    if axis and any(geometry.strides[n] == 1 for n in allowed.values()):
        value = spell(choice[axis.name])
        return f"with {axis.name}={value}, dimension {allowed[chosen(unit, choice)]} must have a unit stride"
    wanted = " or ".join(map(str, sorted(allowed.values())))
    return f"dimension {wanted} must have a unit stride. Pass a contiguous copy, or declare tn.Strides(unit=None)"
