"""A kernel as its author wrote it: a function, its signature and its schedule. Tracing one variant gives a program."""

import functools
import inspect
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from turnout.dsl.arch import Branch
from turnout.dsl.core import Layout
from turnout.dsl.declarations import Choice, Parameter, ScalarType, TensorType, chosen
from turnout.dsl.dtypes import DType, boolean, i32, i64
from turnout.dsl.errors import VariantError
from turnout.dsl.ir.expressions import Expr, Input, Value, mistake
from turnout.dsl.ir.statements import Assign, Block, Program, Tensor, Tiles, each
from turnout.dsl.ir.verifier import verify
from turnout.dsl.labels import label
from turnout.dsl.schedule import Schedule, changed
from turnout.dsl.selection import read_sets
from turnout.dsl.signature import Hooks, read_signature, source_of
from turnout.dsl.switches import AxisValue, Switch, spell_all
from turnout.dsl.tracing.builder import Builder
from turnout.dsl.tracing.doubts import Doubts, refuse_what_matters
from turnout.dsl.tracing.operands import operand
from turnout.dsl.tracing.stated import with_stated_layouts
from turnout.dsl.tracing.surroundings import Surroundings
from turnout.dsl.tracing.tiles import Tile
from turnout.dsl.tracing.views import View


class Pick(NamedTuple):
    """A traced `pick` function: host arithmetic, then one answer or a condition for each value."""

    body: Block
    answer: Expr | dict[AxisValue, Expr]


class Definition:
    """What `tn.kernel` was given. `bound` has the functions that `Kernel.bind` has supplied for its hooks."""

    def __init__(
        self,
        function: Callable[..., None],
        schedule: Schedule | Callable[..., Schedule],
        default_variants: Sequence[Mapping[str, Any]] = (),
        bound: Hooks | None = None,
        check_inputs: Callable[..., Mapping[str, Any]] | None = None,
    ) -> None:
        self.function, self.schedule, self.default_variants = function, schedule, default_variants
        self.bound, self.check_inputs = dict(bound or {}), check_inputs
        self.name = "_".join([function.__name__, *itertools.starmap(_hook_name, self.bound.items())])
        self.signature = read_signature(function, self.bound)
        picks = {name: switch.pick for name, switch in self.signature.axes.items()}
        # A group's methods run in the trace too, though the function's code never names the class.
        groups = {f"{kind.__module__}.{kind.__qualname__}": kind for kind in self.signature.group_classes()}
        roots = {**picks, **self.signature.hooks, **groups, "schedule": schedule, self.name: function}
        self.surroundings = Surroundings(roots)
        try:
            self.default_sets = read_sets(default_variants, self.signature.axes)
        except VariantError as fault:
            raise mistake(source_of(function), f"in the default_variants of {self.name}: {fault}") from None

    def bind(self, hooks: Hooks) -> "Definition":
        return Definition(
            self.function, self.schedule, self.default_variants, {**self.bound, **hooks}, self.check_inputs
        )

    def plan(self, arch: Branch, choice: Choice) -> Schedule:
        """One variant's schedule."""
        plan = self.schedule
        if callable(plan):
            plan = _call_by_name(plan, {"arch": arch, **choice})
        if not isinstance(plan, Schedule):
            raise mistake(source_of(self.function), f"the schedule for {arch} must be a tn.Schedule, not {plan!r}")
        return plan

    def supplied(self, known: Mapping[str, Any]) -> Mapping[str, Any]:
        """What `check_inputs` gives, when it may take any of these by name."""
        supplied: Mapping[str, Any] = _call_by_name(self.check_inputs, known) if self.check_inputs else {}
        return supplied

    def trace(self, arch: Branch, choice: Choice, changes: Mapping[str, Any] | None = None) -> Program:
        """One variant's program. Raises `RuledOut` if the kernel or its schedule says that there is none."""
        with self.surroundings.traced() as outside:
            plan = changed(self.plan(arch, choice), changes or {})
            with Doubts() as doubts:
                trace = Builder(outside, doubts)
                body, arguments = self._recorded(trace, choice, plan)
            if doubts.refusals:
                refuse_what_matters(
                    doubts, body, lambda trial: self._recorded(Builder(outside, trial), choice, plan)[0]
                )
        if not each(Tiles, body):
            raise mistake(source_of(self.function), f"{self.name} launches nothing: it has no tn.tiles loop")
        body = with_stated_layouts(body, plan, trace.names)
        verify(body, "tracing")
        title = label(arch, choice, self.signature.axes)
        return Program(self.name, arch, plan, tuple(arguments.tensors), body, dict(changes or {}), title)

    def _recorded(self, trace: Builder, choice: Choice, plan: Schedule) -> tuple[Block, "_Arguments"]:
        """Runs the function once, and gives the statements that it made."""
        with trace.active() as body:
            arguments = _Arguments(trace, self.signature.parameters, choice)
            result: object = self.function(**self._keywords({**choice, **arguments.traced}, plan))
        if result is not None:
            raise mistake(source_of(self.function), f"{self.name} returns a value; a kernel writes with tn.store")
        return body, arguments

    def _keywords(self, known: dict[str, Any], plan: Schedule) -> dict[str, Any]:
        """What the function is called with, from the flat arguments and axes that are `known`."""
        signature = self.signature
        flat = dict(known)
        for name, hook in signature.hooks.items():
            flat[name] = hook and functools.partial(hook, **signature.hook_takes[name].gather(known))
        if signature.plan:
            flat[signature.plan] = plan
        return signature.takes.gather(flat)

    def pick(self, switch: Switch, axes: Mapping[str, Any]) -> Pick:
        """Traces an axis's `pick`, given the axes that it can see. Every size is a run-time value there."""
        assert switch.pick is not None
        parameters = self.signature.parameters
        tensors = [parameter for parameter in parameters if isinstance(parameter, TensorType)]
        # The axes of tensors' types that the pick cannot see make no difference to it, so any value will do.
        unknown = {axis.name: axis.values[0] for tensor in tensors for axis in tensor.switches}
        asked = inspect.signature(switch.pick).parameters
        with self.surroundings.traced() as outside:
            trace = Builder(outside, Doubts())
            with trace.active() as body:
                arguments = _Arguments(trace, parameters, {**unknown, **axes}, asked)
                answer = _call_by_name(switch.pick, {**arguments.traced, **axes})
                if isinstance(answer, str | DType):
                    answer = {answer: True}
                if isinstance(answer, Mapping):
                    return Pick(body, {switch.parse(value): operand(holds) for value, holds in answer.items()})
                return Pick(body, operand(answer))


def _hook_name(parameter: str, hook: Callable[..., Any]) -> str:
    name = getattr(hook, "__name__", "")
    return name if name.isidentifier() else parameter


def _call_by_name(function: Callable[..., Any], known: Mapping[str, Any]) -> Any:
    """Calls a schedule, a pick or `check_inputs` with what it asks for. It sees the branch as a `tn.Arch`."""
    arguments = {name: known[name] for name in _wanted(function, list(known))}
    branch = arguments.get("arch")
    if not isinstance(branch, Branch):
        return function(**arguments)
    with branch.as_arch() as arch:
        return function(**arguments | {"arch": arch})


def _wanted(function: Callable[..., Any], known: list[str]) -> list[str]:
    """The names that a schedule, a pick or `check_inputs` asks for."""
    parameters = inspect.signature(function).parameters
    for name, parameter in parameters.items():
        if name not in known and parameter.default is parameter.empty:
            source = source_of(function) if inspect.isfunction(function) else None
            raise mistake(source, f"this function asks for {name!r}, but can take only {spell_all(known)}")
    return [name for name in parameters if name in known]


class _Arguments:
    """The views and scalars that stand for a call's arguments."""

    def __init__(
        self, trace: Builder, parameters: list[Parameter], choice: Choice, asked: Collection[str] | None = None
    ) -> None:
        """A pick gets only the arguments that it has `asked` for, and knows no size that an axis sets."""
        self.trace, self.choice, self.sizes_known = trace, choice, asked is None
        self.sizes: dict[str, Value] = {}
        self.tensors: list[Tensor] = []
        self.traced: dict[str, View | Tile] = {}
        declarations = []
        for parameter in parameters:
            name, is_asked = parameter.name, asked is None or parameter.name in asked
            if isinstance(parameter, ScalarType):
                if is_asked:
                    self.traced[name] = Tile(self.given(name, "scalar", name, 0, parameter.dtype))
            elif is_asked:
                self.add_tensor(parameter)
                declarations.append(parameter)
            elif not parameter.optional:  # Other tensors may share its sizes.
                self.extents(parameter)
        for declared, tensor in zip(declarations, self.tensors):
            if declared.optional:
                self.tie_sizes(declared, tensor)

    def tie_sizes(self, declared: TensorType, tensor: Tensor) -> None:
        """Tells the compiler that each size of an optional tensor is either 0 or that of its name in other tensors."""
        for size, extent in zip(declared.dimensions, tensor.extents):
            if isinstance(size, str) and size in self.sizes and isinstance(extent, Value):
                tensor.or_zero[extent] = self.sizes[size]

    def given(self, name: str, kind: str, argument: str, dimension: int, dtype: DType) -> Value:
        """A value that the call supplies: a scalar, or a tensor's address or one of its extents or strides."""
        value = Value(name, dtype)
        self.trace.append(Assign(value, Input(kind, argument, dimension, dtype)))
        return value

    def add_tensor(self, declared: TensorType) -> None:
        name, choice = declared.name, self.choice
        unit, align = declared.geometry(choice)
        extents = self.extents(declared)
        strides = [
            1 if n == unit else self.given(f"{name}_stride{n}", "stride", name, n, i64) for n in range(len(extents))
        ]
        address = self.given(f"{name}_address", "address", name, 0, i64)
        dtype = chosen(declared.dtype, choice)
        layout = Layout(extents, strides)
        tensor = Tensor(name, dtype.stored_as, layout, address, unit, align, holds_booleans=dtype is boolean)
        self.tensors.append(tensor)
        self.traced[name] = View._of(tensor, declared.role)

    def extents(self, declared: TensorType) -> list[Value | int]:
        return [self.extent(declared, n, dimension) for n, dimension in enumerate(declared.dimensions)]

    def extent(self, tensor: TensorType, n: int, dimension: str | int | Switch) -> Value | int:
        """The size of dimension `n`. Tensors that name the same dimension share one value."""
        if isinstance(dimension, Switch) and not self.sizes_known:
            dimension = dimension.name
        if not isinstance(dimension, str):
            return int(chosen(dimension, self.choice))
        if tensor.optional:  # It may be 0 where other tensors' is not.
            return self.given(f"{tensor.name}_{dimension}", "extent", tensor.name, n, i32)
        if dimension not in self.sizes:
            self.sizes[dimension] = self.given(dimension, "extent", tensor.name, n, i32)
        return self.sizes[dimension]
