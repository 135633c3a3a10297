"""What a bundle's manifest says, as objects, and their JSON. docs/bundles.md describes the format."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from turnout.dsl.arch import Branch
from turnout.dsl.declarations import Choice, Parameter, ScalarType, Strides, TensorType
from turnout.dsl.dtypes import DTYPES, DType
from turnout.dsl.switches import AxisValue, Mapped, Switch, spell
from turnout.runtime.device import TENSOR_MAP_BYTES
from turnout.runtime.formulas import Formula, Step

KIND, FORMAT = "turnout bundle", 1
Json = dict[str, Any]


@dataclass(frozen=True)
class Pick:
    """An axis's `pick`, for some values of other axes: one answer, or a condition for each value in order."""

    when: dict[str, str]
    steps: list[Step]
    answer: Formula = None
    conditions: list[tuple[str, Formula]] | None = None


@dataclass(frozen=True)
class Interface:
    """All that a caller's arguments are checked against, and a variant is selected by."""

    name: str
    parameters: list[Parameter]
    axes: dict[str, Switch]
    defaults: dict[str, AxisValue]
    picks: dict[str, list[Pick]]

    @cached_property
    def tensors(self) -> list[TensorType]:
        return [parameter for parameter in self.parameters if isinstance(parameter, TensorType)]

    @cached_property
    def tensors_by_axis(self) -> dict[str, list[TensorType]]:
        """For each axis, the tensors whose declarations name it."""
        users: dict[str, list[TensorType]] = {name: [] for name in self.axes}
        for tensor in self.tensors:
            for name in {axis.name for axis in tensor.switches}:
                users[name].append(tensor)
        return users

    @cached_property
    def selection_order(self) -> list[str]:
        """Picked axes come last, so that a pick can read any axis that is not."""
        return sorted(self.axes, key=lambda name: name in self.picks)

    @property
    def results(self) -> list[str]:
        """The tensors that every schedule must leave alike. Beside a `tn.Out`, a `tn.InOut` may be working memory."""
        role = "Out" if any(tensor.role == "Out" for tensor in self.tensors) else "InOut"
        return [tensor.name for tensor in self.tensors if tensor.role == role]

    def picks_differ_on(self, branch: Branch) -> bool:
        """Whether some pick has a case for this very branch."""
        return any(case.when.get("arch") == branch.name for cases in self.picks.values() for case in cases)

    def same_as(self, other: "Interface") -> bool:
        return json.dumps(_write_interface(self)) == json.dumps(_write_interface(other))


@dataclass(frozen=True)
class Launch:
    """One `tn.tiles` loop of a variant, as compiled."""

    symbol: str
    threads: int
    shared_bytes: int
    cluster: int
    blocks: Formula
    parameters: list[Json]
    registers: int
    spilled_bytes: int
    notices: list[str]  # from the assembler, such as that it serialised wgmma
    files: dict[str, Json] = field(default_factory=dict)  # "cubin", "ptx" and "source", each with a name and a sha256

    @property
    def can_be_dependent(self) -> bool:
        """Whether its code waits for the launch before it. Older code, and that for older cards, does not."""
        return any(parameter.get("dependent_launch") is True for parameter in self.parameters)


@dataclass(frozen=True)
class Variant:
    """A kernel as compiled for one branch and one value of each axis."""

    arch: Branch
    choice: Choice
    fingerprint: str  # of the traced program and its schedule
    steps: list[Step]
    workspace: int  # bytes that are zero before the launches, and that they leave zero
    launches: list[Launch]
    only_read: list[str] = field(default_factory=list)  # tensors that this variant never writes
    changes: Json = field(default_factory=dict)  # what tuning made of the kernel's own schedule
    options: list[str] | None = None  # of the build that made it, if that was not the kernel's latest


@dataclass(frozen=True)
class Origin:
    """What built a kernel's variants."""

    release: str  # Turnout's version
    compiler: str  # a digest of the files of Turnout's compiler
    target: str  # where the kernel was found, as module:name
    source: str  # a digest of that module's file, or of all the shipped kernels


@dataclass(frozen=True)
class Built:
    """One kernel in a bundle."""

    interface: Interface
    shipped: bool
    options: list[str]  # the latest build's --arch, --only, --disable and --enable
    variants: list[Variant]
    ruled_out: dict[str, list[str]]  # for each reason, the labels of selected variants that do not exist
    toolchain: str
    origin: Origin | None = None  # The first release recorded none.

    @property
    def builds(self) -> list[list[str]]:
        """The options of each build that made some of the variants, with the latest last."""
        earlier: list[list[str]] = []
        for variant in self.variants:
            if variant.options is not None and variant.options not in (*earlier, self.options):
                earlier.append(variant.options)
        return [*earlier, self.options]

    @property
    def built_with(self) -> str:
        """Those options as a phrase, which is empty for one build with none."""
        if self.builds == [[]]:
            return ""
        return ", and ".join(f"with {' '.join(options) or 'no options'}" for options in self.builds)


def carrier_of(parameter: Json) -> np.dtype[Any]:
    """The type that a scalar parameter travels as."""
    dtype = DTYPES[parameter["dtype"]]
    return dtype.carrier.numpy


def parameter_sizes(parameters: Sequence[Json]) -> list[int]:
    sizes = {"tensor_map": TENSOR_MAP_BYTES, "address": 8, "workspace": 8}
    return [sizes.get(parameter["kind"]) or carrier_of(parameter).itemsize for parameter in parameters]


def _write_value(value: object) -> Any:
    if isinstance(value, Switch):
        return {"axis": value.name}
    if isinstance(value, Mapped):
        return {"axis": value.switch.name, "gives": list(map(_write_value, value.results))}
    return {"dtype": value.name} if isinstance(value, DType) else value


def _read_value(data: Any, axes: Mapping[str, Switch]) -> Any:
    if isinstance(data, dict) and "gives" in data:
        return Mapped(axes[data["axis"]], tuple(_read_value(result, {}) for result in data["gives"]))
    if isinstance(data, dict):
        return axes[data["axis"]] if "axis" in data else DTYPES[data["dtype"]]
    return data


def _write_parameter(parameter: Parameter) -> Json:
    data = {"name": parameter.name, "type": _write_value(parameter.dtype)}
    if isinstance(parameter, ScalarType):
        exact = int if parameter.dtype.bits == 64 else float  # A float would round an i64.
        return data | {"default": None if parameter.default is None else repr(exact(parameter.default))}
    return data | {
        "role": parameter.role,
        "dimensions": [_write_value(dimension) for dimension in parameter.dimensions],
        "unit": _write_value(parameter.strides.unit),
        "align": _write_value(parameter.strides.align),
        "optional": parameter.optional,
    }


def _number(text: str, dtype: DType) -> bool | int | float:
    if dtype.kind == "int":
        return int(text.removesuffix(".0"))
    return float(text) if dtype.kind == "float" else bool(float(text))


def _read_parameter(data: Json, axes: Mapping[str, Switch]) -> Parameter:
    dtype = _read_value(data["type"], axes)
    if "role" not in data:
        return ScalarType(data["name"], dtype, None if data["default"] is None else _number(data["default"], dtype))
    strides = Strides(_read_value(data["unit"], axes), _read_value(data["align"], axes))
    dimensions = tuple(_read_value(dimension, axes) for dimension in data["dimensions"])
    return TensorType(data["name"], data["role"], dtype, dimensions, strides, data.get("optional", False))


def _write_interface(interface: Interface) -> Json:
    axes = [
        {
            "name": name,
            "values": [_write_value(value) for value in switch.values],
            "exact": switch.exact,
            "opt_in": switch.opt_in,
            "fallback": {spell(lacking): spell(other) for lacking, other in switch.fallback.items()},
            "default": spell(interface.defaults[name]) if name in interface.defaults else None,
            "pick": [asdict(case) for case in interface.picks[name]] if name in interface.picks else None,
        }
        for name, switch in interface.axes.items()
    ]
    return {"arguments": [_write_parameter(parameter) for parameter in interface.parameters], "axes": axes}


def _write_variant(variant: Variant) -> Json:
    data = {
        "arch": variant.arch.name,
        "axes": {axis: spell(value) for axis, value in variant.choice.items()},
        "fingerprint": variant.fingerprint,
        "steps": variant.steps,
        "workspace": variant.workspace,
        "only_read": variant.only_read,
        "changes": variant.changes,
        "launches": [asdict(launch) for launch in variant.launches],
    }
    if variant.options is not None:
        data["options"] = variant.options
    return data


def write_kernel(built: Built) -> Json:
    data: Json = {"shipped": built.shipped, "toolchain": built.toolchain, "options": built.options}
    if built.origin:
        data["origin"] = asdict(built.origin)
    variants = [_write_variant(variant) for variant in built.variants]
    return data | _write_interface(built.interface) | {"variants": variants, "ruled_out": built.ruled_out}


def _read_origin(data: Json) -> Origin:
    """Fields that a later release adds are passed over."""
    return Origin(data["release"], data["compiler"], data["target"], data["source"])


def _read_interface(name: str, data: Json) -> Interface:
    axes, defaults, picks = {}, {}, {}
    for axis in data["axes"]:
        values = [_read_value(value, {}) for value in axis["values"]]
        switch = Switch(
            axis["name"], *values, exact=axis["exact"], opt_in=axis["opt_in"], fallback=axis.get("fallback")
        )
        axes[switch.name] = switch
        if axis["default"]:
            defaults[switch.name] = switch.parse(axis["default"])
        if axis["pick"]:
            picks[switch.name] = [Pick(**case) for case in axis["pick"]]
    parameters = [_read_parameter(parameter, axes) for parameter in data["arguments"]]
    return Interface(name, parameters, axes, defaults, picks)


def _read_variant(data: Json, axes: Mapping[str, Switch]) -> Variant:
    return Variant(
        arch=Branch[data["arch"]],
        choice={axis: switch.parse(data["axes"][axis]) for axis, switch in axes.items()},
        fingerprint=data["fingerprint"],
        steps=data["steps"],
        workspace=data["workspace"],
        launches=[Launch(**launch) for launch in data["launches"]],
        only_read=data.get("only_read", []),
        changes=dict(data.get("changes", {})),
        options=data.get("options"),
    )


def read_kernel(name: str, data: Json) -> Built:
    interface = _read_interface(name, data)
    return Built(
        interface=interface,
        shipped=data["shipped"],
        options=data["options"],
        variants=[_read_variant(variant, interface.axes) for variant in data["variants"]],
        ruled_out=data["ruled_out"],
        toolchain=data["toolchain"],
        origin=_read_origin(data["origin"]) if "origin" in data else None,
    )
