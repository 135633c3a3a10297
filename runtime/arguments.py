"""Checks one call's arguments against a kernel's interface, and selects a value on each axis."""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from turnout.dsl.arch import Branch
from turnout.dsl.declarations import Choice, ScalarType, TensorType, axis_of, chosen, options
from turnout.dsl.dtypes import f32
from turnout.dsl.errors import ArgumentError, ArgumentTypeError, BundleError, VariantError
from turnout.dsl.operations import as_scalar, integer_range
from turnout.dsl.switches import AxisValue, Switch, spell, spell_all
from turnout.runtime.formulas import Inputs, evaluate
from turnout.runtime.limits import MAX_EXTENT
from turnout.runtime.manifest import Interface, Pick
from turnout.runtime.strides import check_strides, check_writable, select_for_strides
from turnout.runtime.tensors import Geometry, nothing

Tensors = Mapping[str, Geometry]


@dataclass(frozen=True)
class Call:
    """Arguments that passed their checks, but for their addresses."""

    tensors: Tensors  # An absent one is empty.
    given: list[str]
    scalars: dict[str, Any]
    choice: Choice
    inputs: Inputs


def listed(values: Mapping[str, Any]) -> str:
    """A call's arguments, for a message."""
    return ", ".join(
        f"{name} {tuple(value.shape)}" if isinstance(value, Geometry) else f"{name}={value!s}"
        for name, value in values.items()
    )


def python_number(name: str, value: Any) -> bool | int | float:
    """From whatever stands for one, such as a tensor with no dimensions."""
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if not isinstance(value, numbers.Real):
        raise ArgumentTypeError(f"{name} must be a number, not {type(value).__name__}")
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def check_call(
    interface: Interface, branch: Branch, values: Mapping[str, Any], overrides: Mapping[str, object]
) -> Call:
    """Refuses a call that the kernel's signature does not allow, and selects the variant of one that it does.

    `values` has a `Geometry` for each tensor given, and a Python number for each scalar. `overrides` has the axes that
    the caller sets by keyword.
    """
    declared = [tensor for tensor in interface.tensors if tensor.name in values]
    absent = [tensor for tensor in interface.tensors if tensor.name not in values]
    tensors = {t.name: values.get(t.name) or nothing(len(t.dimensions), options(t.dtype)[0]) for t in interface.tensors}
    scalars = {p.name: _scalar(p, values[p.name]) for p in interface.parameters if isinstance(p, ScalarType)}
    for tensor in declared:
        _check_kind(tensor, tensors[tensor.name])
    _check_sizes(declared, tensors)
    inputs = _inputs(tensors, scalars)

    found: dict[str, AxisValue] = {}
    for name in interface.selection_order:
        switch = interface.axes[name]
        if overrides.get(name) is not None:
            found[name] = switch.parse(overrides[name])
        elif name in interface.picks:
            try:
                found[name] = _pick(switch, interface.picks[name], branch, found, inputs)
            except (ArgumentError, VariantError) as error:
                raise type(error)(f"{error}; got {listed(values)}") from None
        elif users := [tensor for tensor in interface.tensors_by_axis[name] if tensor.name in values]:
            found[name] = _select_by_type(switch, users, tensors, found)
        else:
            default = default_value(interface, switch)
            if default is None:
                raise ArgumentTypeError(f"the keyword {name} is missing; it takes {spell_all(switch.values)}")
            found[name] = default
    choice = {name: found[name] for name in interface.axes}

    for tensor in declared:
        _check_against_axes(tensor, tensors, choice, declared)
    for tensor in declared:
        check_strides(tensor, tensors[tensor.name], choice)
    for tensor in absent:  # Only now is its dtype known.
        tensors[tensor.name] = nothing(len(tensor.dimensions), chosen(tensor.dtype, choice))
    return Call(tensors, [tensor.name for tensor in declared], scalars, choice, inputs)


def default_value(interface: Interface, switch: Switch) -> AxisValue | None:
    """The value of an axis that nothing in the call decides, or None if the caller must give one."""
    default = interface.defaults.get(switch.name, switch.off)
    if default is None and interface.tensors_by_axis[switch.name]:  # They are all absent, so any value will do.
        return switch.values[0]
    return default


def _scalar(declared: ScalarType, value: bool | int | float) -> Any:
    name, dtype = declared.name, declared.dtype
    if dtype is not f32 and isinstance(value, float):
        raise ArgumentTypeError(
            f"{name} must be {'an integer' if dtype.kind == 'int' else 'True or False'}, not {value}"
        )
    if dtype.kind == "int" and value not in integer_range(dtype):
        raise ArgumentError(f"{name} is {value}, which does not fit {dtype}")
    try:
        with np.errstate(over="ignore"):
            return as_scalar(value, dtype)
    except OverflowError:
        raise ArgumentError(f"{name} is an integer too large for a float") from None


def _check_kind(declared: TensorType, geometry: Geometry) -> None:
    name, dtypes = declared.name, dict.fromkeys(options(declared.dtype))
    if geometry.dtype_name not in map(spell, dtypes):
        raise ArgumentTypeError(f"{name} has dtype {geometry.kind}, but must be {' or '.join(map(spell, dtypes))}")
    if len(geometry.shape) != len(declared.dimensions):
        wanted = ", ".join(getattr(dimension, "name", str(dimension)) for dimension in declared.dimensions)
        raise ArgumentError(f"{name} has shape {tuple(geometry.shape)}, but must have the dimensions ({wanted})")
    if declared.role == "Out":
        check_writable(name, geometry)


def _check_sizes(declared: list[TensorType], tensors: Tensors) -> None:
    seen: dict[str, tuple[str, int]] = {}  # for each named dimension, the first tensor that has it and its size there
    for tensor in declared:
        shape = tuple(tensors[tensor.name].shape)
        for n, (dimension, size) in enumerate(zip(tensor.dimensions, shape)):
            if size > MAX_EXTENT:
                raise ArgumentError(f"{tensor.name} has shape {shape}, and the limit for a dimension is {MAX_EXTENT:,}")
            if isinstance(dimension, int) and size != dimension:
                raise ArgumentError(f"{tensor.name} has shape {shape}, but its dimension {n} must be {dimension}")
            if isinstance(dimension, Switch) and size not in dimension.values:
                raise VariantError(
                    f"{tensor.name} has shape {shape}, but its dimension {n} is axis {dimension.name}, which has no "
                    f"value {size}: its values are {spell_all(dimension.values)}"
                )
            if isinstance(dimension, str):
                first, first_size = seen.setdefault(dimension, (tensor.name, size))
                if size != first_size:
                    raise ArgumentError(
                        f"dimension {dimension!r} is {first_size} in {first}, of shape {tuple(tensors[first].shape)}, "
                        f"but {size} in {tensor.name}, of shape {shape}"
                    )


def _inputs(tensors: Tensors, scalars: Mapping[str, Any]) -> Inputs:
    """What a manifest's formulas may read of a call."""
    inputs: dict[tuple[str, str, int], Any] = {("scalar", name, 0): value for name, value in scalars.items()}
    for name, geometry in tensors.items():
        filled = not geometry.empty
        for n, (size, stride) in enumerate(zip(geometry.shape, geometry.strides)):
            # A stride that no element uses can be anything, and TMA would refuse most values.
            inputs["extent", name, n], inputs["stride", name, n] = size, int(stride) if size > 1 and filled else 0
    return inputs


def pick_for(switch: Switch, cases: list[Pick], branch: Branch, known: Mapping[str, object]) -> Pick:
    """A pick has cases of its own for a branch only where they differ from those for the default branch."""
    pick = _case_for(cases, {"arch": branch, **known}) or _case_for(cases, {"arch": branch.default, **known})
    if pick is None:
        raise BundleError(f"the manifest was edited: it has no pick of axis {switch.name} for this call")
    return pick


def _pick(switch: Switch, cases: list[Pick], branch: Branch, known: Choice, inputs: Inputs) -> AxisValue:
    pick = pick_for(switch, cases, branch, known)
    if pick.conditions is None:
        return switch.select(*evaluate(pick.steps, [pick.answer], inputs))
    conditions = dict(pick.conditions)
    return switch.select(dict(zip(conditions, evaluate(pick.steps, conditions.values(), inputs))))


def _case_for(cases: list[Pick], known: Mapping[str, object]) -> Pick | None:
    for case in cases:
        if all(spell(known[axis]) == value for axis, value in case.when.items()):
            return case
    return None


def _select_by_type(switch: Switch, users: list[TensorType], tensors: Tensors, choice: Choice) -> AxisValue:
    """For an axis that these tensors' declarations name."""
    for tensor in users:
        geometry = tensors[tensor.name]
        values: list[AxisValue] = [geometry.dtype, *geometry.shape]
        for part, value in zip((tensor.dtype, *tensor.dimensions), values):
            if isinstance(part, Switch) and part.name == switch.name:
                return value
    for tensor in users:
        for value in switch.values if axis_of(tensor.dtype) is switch else ():
            if chosen(tensor.dtype, {switch.name: value}) is tensors[tensor.name].dtype:
                return value
    return select_for_strides(switch, users, tensors, choice)


def _check_against_axes(tensor: TensorType, tensors: Tensors, choice: Choice, declared: list[TensorType]) -> None:
    name, geometry, axis = tensor.name, tensors[tensor.name], tensor.dtype
    if isinstance(axis, Switch) and geometry.dtype is not choice[axis.name]:
        sharing = (t.name for t in declared if isinstance(t.dtype, Switch) and t.dtype.name == axis.name)
        given = ", ".join(f"{other} is {tensors[other].kind}" for other in sharing)
        raise ArgumentTypeError(f"{name} must have this call's dtype, {axis.name}={choice[axis.name]}, but {given}")
    followed = axis_of(axis)
    if followed and geometry.dtype is not chosen(axis, choice):
        value, wanted = spell(choice[followed.name]), chosen(axis, choice)
        raise ArgumentTypeError(f"{name} has dtype {geometry.kind}, but with {followed.name}={value} must be {wanted}")
    for n, (dimension, size) in enumerate(zip(tensor.dimensions, geometry.shape)):
        if isinstance(dimension, Switch) and size != choice[dimension.name]:
            raise ArgumentError(
                f"{name} has shape {tuple(geometry.shape)}, but its dimension {n} must be this call's "
                f"{dimension.name}, {choice[dimension.name]}"
            )
