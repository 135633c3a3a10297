"""Checks one call's arguments against a kernel's interface, and selects a value on each axis."""

import numbers
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from turnout.dsl.declarations import Choice, ScalarType, TensorType, chosen, options
from turnout.dsl.dtypes import I32_RANGE
from turnout.dsl.errors import ArgumentError, ArgumentTypeError
from turnout.dsl.operations import as_scalar
from turnout.dsl.switches import AxisValue, Switch, spell, spell_all
from turnout.runtime.formulas import Calculator, Inputs
from turnout.runtime.limits import MAX_EXTENT, MAX_STRIDE_BYTES
from turnout.runtime.manifest import Interface
from turnout.runtime.tensors import Geometry


@dataclass(frozen=True)
class Call:
    """Arguments that passed their checks, but for their addresses."""

    tensors: dict[str, Geometry]
    scalars: dict[str, Any]
    choice: Choice
    inputs: Inputs

    def __str__(self) -> str:
        tensors = [f"{name} {tuple(geometry.shape)}" for name, geometry in self.tensors.items()]
        return ", ".join(tensors + [f"{name}={value}" for name, value in self.scalars.items()])


def scalar_value(declared: ScalarType, value: Any) -> bool | int | float:
    """A Python number, from whatever stands for one."""
    if type(value) not in (bool, int, float) and getattr(value, "ndim", None) == 0:
        value = value.item()
    kind = {"float": numbers.Real, "int": numbers.Integral, "bool": numbers.Integral}[declared.dtype.kind]
    if not isinstance(value, kind):
        raise ArgumentTypeError(f"{declared.name} must be a number that fits {declared.dtype}, not {value!r}")
    if declared.dtype.kind == "int" and operator.index(value) not in I32_RANGE:  # type: ignore[arg-type]
        raise ArgumentError(f"{declared.name} is {value}, which does not fit i32")
    return value  # type: ignore[return-value]


def check_call(interface: Interface, values: Mapping[str, Any], overrides: Mapping[str, object]) -> Call:
    """`values` has a `Geometry` for each tensor, and a number for each scalar."""
    declared = [parameter for parameter in interface.parameters if isinstance(parameter, TensorType)]
    tensors: dict[str, Geometry] = {tensor.name: values[tensor.name] for tensor in declared}
    with np.errstate(over="ignore"):
        scalars = {
            p.name: as_scalar(values[p.name], p.dtype) for p in interface.parameters if isinstance(p, ScalarType)
        }
    for tensor in declared:
        _check_kind(tensor, tensors[tensor.name])
    _check_sizes(declared, tensors)

    inputs: dict[tuple[str, str, int], Any] = {("scalar", name, 0): value for name, value in scalars.items()}
    for name, geometry in tensors.items():
        for n, (size, stride) in enumerate(zip(geometry.shape, geometry.strides)):
            # A stride that no element uses can be anything, and TMA would refuse most values.
            inputs["extent", name, n], inputs["stride", name, n] = size, int(stride) * (size > 1 and not geometry.empty)
    choice: dict[str, AxisValue] = {}
    for name, switch in interface.axes.items():
        if overrides.get(name) is not None:
            choice[name] = switch.parse(overrides[name])
        else:
            choice[name] = _select(interface, switch, declared, tensors, inputs, choice)
        inputs["axis", name, 0] = choice[name]
    for tensor in declared:
        _check_against_axes(tensor, tensors[tensor.name], choice, declared)
    return Call(tensors, scalars, choice, inputs)


def _check_kind(declared: TensorType, geometry: Geometry) -> None:
    name, dtypes = declared.name, options(declared.dtype)
    if geometry.dtype_name not in map(spell, dtypes):
        raise ArgumentTypeError(f"{name} has dtype {geometry.kind}, but must be {' or '.join(map(spell, dtypes))}")
    if len(geometry.shape) != len(declared.dimensions):
        wanted = ", ".join(getattr(dimension, "name", str(dimension)) for dimension in declared.dimensions)
        raise ArgumentError(f"{name} has shape {tuple(geometry.shape)}, but must have the dimensions ({wanted})")
    if declared.role != "In" and not geometry.writable:
        raise ArgumentError(f"{name} is written to, but the array is read-only")


def _check_sizes(declared: list[TensorType], tensors: Mapping[str, Geometry]) -> None:
    seen: dict[str, tuple[str, int]] = {}
    for tensor in declared:
        shape = tuple(tensors[tensor.name].shape)
        for n, (dimension, size) in enumerate(zip(tensor.dimensions, shape)):
            if size > MAX_EXTENT:
                raise ArgumentError(f"{tensor.name} has shape {shape}, and the limit for a dimension is {MAX_EXTENT:,}")
            if isinstance(dimension, int) and size != dimension:
                raise ArgumentError(f"{tensor.name} has shape {shape}, but its dimension {n} must be {dimension}")
            if isinstance(dimension, str) and (first := seen.setdefault(dimension, (tensor.name, size)))[1] != size:
                raise ArgumentError(
                    f"dimension {dimension!r} is {first[1]} in {first[0]}, of shape {tuple(tensors[first[0]].shape)}, "
                    f"but {size} in {tensor.name}, of shape {shape}"
                )


def _select(
    interface: Interface,
    switch: Switch,
    declared: list[TensorType],
    tensors: Mapping[str, Geometry],
    inputs: Inputs,
    choice: Choice,
) -> AxisValue:
    if pick := interface.picks.get(switch.name):
        calculator = Calculator(pick.steps, inputs)
        if pick.conditions is None:
            return switch.select(calculator(pick.answer))
        return switch.select({value: calculator(condition) for value, condition in pick.conditions})
    users = [tensor for tensor in declared if switch.name in (other.name for other in tensor.switches)]
    for tensor in users:
        geometry = tensors[tensor.name]
        if getattr(tensor.dtype, "name", None) == switch.name and isinstance(tensor.dtype, Switch):
            return geometry.dtype
        for dimension, size in zip(tensor.dimensions, geometry.shape):
            if isinstance(dimension, Switch) and dimension.name == switch.name:
                return switch.parse(size)
    if users:
        return next((v for v in switch.values if _suits(users, tensors, {**choice, switch.name: v})), switch.values[-1])
    if switch.name in interface.defaults:
        return interface.defaults[switch.name]
    if switch.off is None:
        raise ArgumentTypeError(f"the keyword {switch.name} is missing; it takes {spell_all(switch.values)}")
    return switch.off


def _suits(users: list[TensorType], tensors: Mapping[str, Geometry], choice: Choice) -> bool:
    """Whether each tensor fits these axis values, under some value of the axes that are still open."""

    def fits(tensor: TensorType, choice: Choice) -> bool:
        for switch in tensor.switches:
            if switch.name not in choice:
                return any(fits(tensor, {**choice, switch.name: value}) for value in switch.values)
        return _stride_fault(tensor, tensors[tensor.name], choice) is None

    return all(fits(tensor, choice) for tensor in users)


def _check_against_axes(tensor: TensorType, geometry: Geometry, choice: Choice, declared: list[TensorType]) -> None:
    name, shape = tensor.name, tuple(geometry.shape)
    if geometry.dtype is not (dtype := chosen(tensor.dtype, choice)):
        sharing = spell_all(other.name for other in declared if other.dtype is tensor.dtype)
        raise ArgumentTypeError(f"{name} has dtype {geometry.dtype}, but this call's is {dtype}: {sharing} must agree")
    for n, (dimension, size) in enumerate(zip(tensor.dimensions, shape)):
        if isinstance(dimension, Switch) and size != choice[dimension.name]:
            raise ArgumentError(
                f"{name} has shape {shape}, but dimension {n} must be {dimension.name}, {choice[dimension.name]}"
            )
    if fault := _stride_fault(tensor, geometry, choice):
        strides = tuple(int(stride) if stride == int(stride) else stride for stride in geometry.strides)
        raise ArgumentError(f"{name}, of shape {shape} and strides {strides}, cannot be used as it is: {fault}")


def _stride_fault(tensor: TensorType, geometry: Geometry, choice: Choice) -> str | None:
    if geometry.empty:
        return None
    (unit, align), size = tensor.geometry(choice), geometry.dtype.bytes
    used = {n: stride for n, (extent, stride) in enumerate(zip(geometry.shape, geometry.strides)) if extent > 1}
    looser = f"declare it with tn.Strides(align={size})"
    if any(not 0 <= stride * size < MAX_STRIDE_BYTES for stride in used.values()):
        return f"strides must lie from 0 to {MAX_STRIDE_BYTES:,} bytes. Pass a copy"
    if tensor.role != "In" and 0 in used.values():
        return "it is written to, and a stride of 0 makes its elements overlap"
    if unit is not None and used.pop(unit, 1) != 1:
        wanted = " or ".join(str(tensor.dimension(option)) for option in options(tensor.strides.unit))
        return f"dimension {wanted} must have a unit stride. Pass a contiguous copy, or declare tn.Strides(unit=None)"
    if geometry.misalignment % align:
        return f"its address is not aligned to {align} bytes. Pass a copy, or {looser}"
    if any(stride * size % align for stride in used.values()):
        return f"its rows are not aligned to {align} bytes. Pad them, or {looser}"
    if unit is not None and len(geometry.shape) > 1 and geometry.shape[unit] * size % align:
        return (
            f"its rows, of {geometry.shape[unit]} elements, do not end aligned to {align} bytes. Pad them, or {looser}"
        )
    return None
