"""Reads a kernel's arguments and axes from its annotations."""

import inspect
import numbers
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, TypeAlias, get_args, get_origin

from turnout.dsl.declarations import Parameter, ScalarType, Strides, TensorType, absent, options
from turnout.dsl.dtypes import SCALAR_DTYPES, TENSOR_DTYPES, DType, boolean, f32, i32
from turnout.dsl.errors import KernelError, VariantError
from turnout.dsl.groups import ArgumentGroup, Grouping, fields_of, is_group
from turnout.dsl.ir.expressions import Source, mistake
from turnout.dsl.operations import integer_range
from turnout.dsl.schedule import Schedule
from turnout.dsl.switches import AxisValue, Flag, Switch, one_of, spell_all
from turnout.dsl.tracing.views import In, InOut, Out

_SCALARS = {float: f32, int: i32, bool: boolean} | {dtype: dtype for dtype in SCALAR_DTYPES}

Hook: TypeAlias = Annotated[Callable[..., Any] | None, "a function that `Kernel.bind` supplies"]
Hooks = Mapping[str, Callable[..., Any]]


@dataclass
class Signature:
    """All that a caller sees is flat: an argument group is replaced by its fields, where it stands."""

    parameters: list[Parameter] = field(default_factory=list)
    axes: dict[str, Switch] = field(default_factory=dict)
    defaults: dict[str, AxisValue] = field(default_factory=dict)
    plan: str | None = None  # the parameter that takes the schedule
    hooks: dict[str, Hook] = field(default_factory=dict)
    takes: Grouping = field(default_factory=lambda: Grouping({}))  # what the kernel's function is called with
    hook_takes: dict[str, Grouping] = field(default_factory=dict)  # the arguments and axes that each hook brought

    def group_classes(self) -> list[type[ArgumentGroup]]:
        return [kind for grouping in (self.takes, *self.hook_takes.values()) for kind in grouping.classes()]


def source_of(function: Callable[..., Any]) -> Source:
    return Source(function.__code__.co_filename, function.__code__.co_firstlineno)


def read_signature(function: Callable[..., None], bound: Hooks) -> Signature:
    signature = Signature()
    try:
        declared = inspect.signature(function, eval_str=True).parameters.values()
        signature.takes = _read_parameters(declared, signature, owners={})
        _read_hooks(bound, signature)
        _check_as_a_whole(signature)
    except (KernelError, VariantError, NameError) as fault:
        raise mistake(source_of(function), f"in the signature of {function.__name__}: {fault}") from None
    return signature


def _check_as_a_whole(signature: Signature) -> None:
    for taken in signature.parameters:
        if taken.name in signature.axes:
            raise KernelError(f"{taken.name} names both an argument and an axis")
    tensors = [taken for taken in signature.parameters if isinstance(taken, TensorType)]
    if not tensors:
        raise KernelError("a kernel needs at least one tensor argument")
    if all(tensor.optional for tensor in tensors):
        raise KernelError("a kernel needs at least one tensor argument that cannot be absent")
    for name in signature.defaults:
        if signature.axes[name].pick or any(name == axis.name for tensor in tensors for axis in tensor.switches):
            raise KernelError(f"the arguments select axis {name}, so its default would never be used; remove it")


def _read_hooks(bound: Hooks, signature: Signature) -> None:
    """A hook's annotated keyword-only parameters join the kernel's. One that it has already must be the same."""
    if unknown := sorted(bound.keys() - signature.hooks.keys()):
        known = spell_all(signature.hooks) or "none"
        raise KernelError(f"there is no hook {unknown[0]!r} to bind; its hooks are: {known}")
    for name, hook in (signature.hooks | dict(bound)).items():
        if hook is not None and not callable(hook):
            raise KernelError(f"hook {name} must be a function, not {hook!r}")
        signature.hooks[name] = hook
        if hook is None:
            continue
        declared = inspect.signature(hook, eval_str=True).parameters.values()
        joining = [each for each in declared if each.kind is each.KEYWORD_ONLY and each.annotation is not each.empty]
        own = Signature(axes=signature.axes, defaults=signature.defaults)
        signature.hook_takes[name] = _read_parameters(joining, own, owners={})
        if other_kind := own.plan or next(iter(own.hooks), None):
            raise KernelError(f"hook {name} can take tensors, scalars and axes, and {other_kind} is none")
        for added in own.parameters:
            same = next((other for other in signature.parameters if other.name == added.name), None)
            if same is None:
                signature.parameters.append(added)
            elif same != added:
                raise KernelError(f"hook {name} declares {added.name}, which is taken; give it another name")


def _read_parameters(
    parameters: Iterable[inspect.Parameter],
    signature: Signature,
    owners: dict[str, str],
    prefix: str = "",
    within: tuple[type[ArgumentGroup], ...] = (),
) -> Grouping:
    """Adds a function's parameters, or a group's fields, to the signature.

    `owners` says how the body spells each flat name so far, as in "left": "window.left". `prefix` is that spelling's
    start for these parameters, and `within` lists the groups around them.
    """
    members: dict[str, tuple[type[ArgumentGroup], Grouping] | None] = {}
    for parameter in parameters:
        name, kind = parameter.name, parameter.annotation
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise KernelError(f"{parameter} must be an ordinary or a keyword-only parameter")
        if not is_group(kind):
            if name in owners:
                raise KernelError(
                    f"{owners[name]} and {prefix}{name} would both be the argument {name}, since callers see a "
                    "group's fields by their own names; rename one"
                )
            owners[name] = prefix + name
            _read_parameter(parameter, signature)
            members[name] = None
            continue
        if parameter.default is not parameter.empty:
            raise KernelError(
                f"{name} is a group, so it can have no default: give its fields theirs. To stand after a parameter "
                "with a default, it may follow a `*`"
            )
        if kind in within:
            raise KernelError(f"{name} would put {kind.__name__} inside itself")
        try:
            fields = _read_parameters(fields_of(kind), signature, owners, f"{prefix}{name}.", (*within, kind))
        except (KernelError, VariantError, NameError) as fault:
            raise KernelError(f"in group {kind.__name__}: {fault}") from None
        members[name] = kind, fields
    return Grouping(members)


def _read_parameter(parameter: inspect.Parameter, signature: Signature) -> None:
    """Adds one that is no group: a hook, the schedule, a tensor, an axis or a scalar."""
    name, annotation = parameter.name, parameter.annotation
    head, *details = get_args(annotation) if get_origin(annotation) is Annotated else (annotation,)
    default = None if parameter.default is parameter.empty else parameter.default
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
    elif isinstance(head, DType):
        known = one_of(f"tn.{dtype}" for dtype in SCALAR_DTYPES)
        raise KernelError(f"a scalar is {known}; declare {name} one, and use .to(tn.{head})")
    else:
        raise KernelError(
            f"{name} needs an annotation: Annotated[tn.In, dtype, *dimensions] for a tensor (or tn.Out, tn.InOut); "
            "tn.f32, tn.i32 or tn.boolean for a scalar; Annotated[type, switch] for an axis; a subclass of "
            "tn.ArgumentGroup; tn.Schedule; or tn.Hook"
        )


def _scalar_type(name: str, dtype: DType, default: Any) -> ScalarType:
    if dtype is f32:
        fits = isinstance(default, numbers.Real)
    else:
        fits = isinstance(default, numbers.Integral) and int(default) in integer_range(dtype.carrier)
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
