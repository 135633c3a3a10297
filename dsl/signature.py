"""Reads a kernel's arguments and axes from its annotations."""

import inspect
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, TypeAlias, get_args, get_origin

from turnout.dsl.declarations import Parameter, ScalarType, Strides, TensorType, absent, options
from turnout.dsl.dtypes import I32_RANGE, TENSOR_DTYPES, DType, boolean, f32, i32
from turnout.dsl.errors import KernelError, VariantError
from turnout.dsl.ir.expressions import Source, mistake
from turnout.dsl.schedule import Schedule
from turnout.dsl.switches import AxisValue, Flag, Switch, spell_all
from turnout.dsl.tracing.views import In, InOut, Out

_SCALARS = {float: f32, int: i32, bool: boolean, f32: f32, i32: i32, boolean: boolean}

Hook: TypeAlias = Annotated[Callable[..., Any] | None, "a function that `Kernel.bind` supplies"]
Hooks = Mapping[str, Callable[..., Any]]


@dataclass
class Signature:
    parameters: list[Parameter] = field(default_factory=list)
    axes: dict[str, Switch] = field(default_factory=dict)
    defaults: dict[str, AxisValue] = field(default_factory=dict)
    plan: str | None = None  # the parameter that takes the schedule
    hooks: dict[str, Hook] = field(default_factory=dict)
    hook_takes: dict[str, list[str]] = field(default_factory=dict)  # the arguments and axes that each hook brought


def source_of(function: Callable[..., Any]) -> Source:
    return Source(function.__code__.co_filename, function.__code__.co_firstlineno)


def read_signature(function: Callable[..., None], bound: Hooks) -> Signature:
    signature = Signature()
    try:
        for parameter in inspect.signature(function, eval_str=True).parameters.values():
            _read_parameter(parameter, signature)
        _read_hooks(bound, signature)
        for taken in signature.parameters:
            if taken.name in signature.axes:
                raise KernelError(f"{taken.name} names both an argument and an axis")
        tensors = [taken for taken in signature.parameters if isinstance(taken, TensorType)]
        if all(tensor.optional for tensor in tensors):
            raise KernelError("a kernel needs at least one tensor argument" + " that cannot be absent" * bool(tensors))
        for name in signature.defaults:
            if signature.axes[name].pick or any(name == axis.name for tensor in tensors for axis in tensor.switches):
                raise KernelError(f"the arguments select axis {name}, so its default would never be used; remove it")
    except (KernelError, VariantError, NameError) as fault:
        raise mistake(source_of(function), f"in the signature of {function.__name__}: {fault}") from None
    return signature


def _read_hooks(bound: Hooks, signature: Signature) -> None:
    """A hook's annotated keyword-only parameters join the kernel's. One that it has already must be the same."""
    if unknown := sorted(bound.keys() - signature.hooks.keys()):
        known = spell_all(signature.hooks) or "none"
        raise KernelError(f"there is no hook {unknown[0]!r} to bind; its hooks are: {known}")
    for name, hook in (signature.hooks | dict(bound)).items():
        if hook is not None and not callable(hook):
            raise KernelError(f"hook {name} must be a function, not {hook!r}")
        signature.hooks[name], signature.hook_takes[name] = hook, []
        for parameter in inspect.signature(hook, eval_str=True).parameters.values() if hook else ():
            if parameter.kind is not parameter.KEYWORD_ONLY or parameter.annotation is parameter.empty:
                continue
            own = Signature(axes=signature.axes, defaults=signature.defaults)
            _read_parameter(parameter, own)
            if own.plan or own.hooks:
                raise KernelError(f"hook {name} can take tensors, scalars and axes, and {parameter.name} is none")
            signature.hook_takes[name].append(parameter.name)
            for added in own.parameters:
                same = next((other for other in signature.parameters if other.name == added.name), None)
                if same is None:
                    signature.parameters.append(added)
                elif same != added:
                    raise KernelError(f"hook {name} declares {added.name}, which is taken; give it another name")


def _read_parameter(parameter: inspect.Parameter, signature: Signature) -> None:
    name, annotation = parameter.name, parameter.annotation
    head, *details = get_args(annotation) if get_origin(annotation) is Annotated else (annotation,)
    default = None if parameter.default is parameter.empty else parameter.default
    if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
        raise KernelError(f"{parameter} must be an ordinary or a keyword-only parameter")
    if annotation == Hook:
        signature.hooks[name] = default
    elif isinstance(head, type) and issubclass(head, Schedule):
        if signature.plan:
            raise KernelError(f"{signature.plan} and {name} both take the schedule; keep one")
        signature.plan = name
    elif head in (In, Out, InOut):
        tensor = _tensor_type(name, head.__name__, details, parameter.default)
        signature.parameters.append(tensor)
        for switch in tensor.switches:
            _add_axis(switch, signature)
    elif (details and isinstance(details[0], Switch)) or (head is bool and parameter.kind is parameter.KEYWORD_ONLY):
        switch = details[0] if details else Flag(name)
        if switch.name != name:
            raise KernelError(f"the parameter for axis {switch.name} must have that name, not {name}")
        _add_axis(switch, signature)
        if default is not None:
            signature.defaults[name] = switch.parse(default)
    elif isinstance(head, type | DType) and head in _SCALARS:
        signature.parameters.append(_scalar_type(name, _SCALARS[head], default))
    else:
        raise KernelError(
            f"{name} needs an annotation: Annotated[tn.In, dtype, *dimensions] for a tensor (or tn.Out, tn.InOut); "
            "tn.f32, tn.i32 or tn.boolean for a scalar; Annotated[type, switch] for an axis; tn.Schedule; or tn.Hook"
        )


def _scalar_type(name: str, dtype: DType, default: Any) -> ScalarType:
    if dtype is f32:
        fits = isinstance(default, numbers.Real)
    else:
        fits = isinstance(default, numbers.Integral) and int(default) in I32_RANGE
    if default is not None and not fits:
        raise KernelError(f"the default of {name} must be a number that fits {dtype}, not {default!r}")
    return ScalarType(name, dtype, default)


def _tensor_type(name: str, role: str, details: list[Any], default: Any) -> TensorType:
    if not details or not all(dtype in TENSOR_DTYPES for dtype in options(details[0])):
        known = ", ".join(f"tn.{dtype}" for dtype in TENSOR_DTYPES)
        raise KernelError(f"{name} needs a dtype after tn.{role}: {known}, or a switch of them")
    dtype, *dimensions = details
    strides = dimensions.pop() if dimensions and isinstance(dimensions[-1], Strides) else Strides()
    for dimension in dimensions:
        sizes = dimension.values if isinstance(dimension, Switch) else (dimension,)
        if not isinstance(dimension, str) and not all(type(size) is int and size > 0 for size in sizes):
            raise KernelError(
                f"a dimension of {name} must be a name, a positive integer or a switch of them, not {dimension!r}"
            )
    if default is not absent and default is not inspect.Parameter.empty:
        raise KernelError(f"the only default for a tensor is tn.absent, and {name} has {default!r}")
    if default is absent and not any(isinstance(dimension, str) for dimension in dimensions):
        raise KernelError(f"{name} may be absent, so it needs a dimension with a name, whose size is then 0")
    tensor = TensorType(name, role, dtype, tuple(dimensions), strides, default is absent)
    for axis in tensor.switches:
        if axis.fallback:
            raise KernelError(f"the type of {name} follows axis {axis.name}, so no value can fall back to another")
    for unit in options(strides.unit):
        tensor.dimension(unit)
    return tensor


def _add_axis(switch: Switch, signature: Signature) -> None:
    known = signature.axes.setdefault(switch.name, switch)
    if vars(known) != vars(switch) or repr(known) != repr(switch):  # The second tells 0 from False.
        raise KernelError(f"two different axes are named {switch.name}")
