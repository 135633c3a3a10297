"""From a call to a launch: binds arguments, finds the place and the branch, and remembers what it prepared."""

import os
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Protocol

from turnout.dsl.arch import Arch, parse_capability
from turnout.dsl.declarations import Choice, ScalarType, TensorType
from turnout.dsl.errors import ArgumentError, ArgumentTypeError, DeviceError, VariantError
from turnout.dsl.switches import spell_all
from turnout.runtime.arguments import Call, check_call, scalar_value
from turnout.runtime.bundle import Compiled
from turnout.runtime.launcher import Loaded, Prepared
from turnout.runtime.manifest import Interface, label
from turnout.runtime.places import HostFactory, Place, branch_for
from turnout.runtime.tensors import Geometry, describe

SIMULATED_CAPABILITY = 90
REMEMBERED_CALLS = 1024

Run = Callable[[tuple[int, ...]], None]
"""Runs a checked call, given its tensors' addresses."""


class Provider(Protocol):
    """Where a kernel's variants come from."""

    def compiled(self, arch: Arch, choice: Choice) -> Compiled: ...

    def interpreted(self, arch: Arch, call: Call) -> Run: ...


class Dispatcher:
    def __init__(self, interface: Interface, provider: Provider, host: HostFactory) -> None:
        self.interface, self.provider, self.host = interface, provider, host
        self.names = [parameter.name for parameter in interface.parameters]
        self.written = {p.name for p in interface.parameters if isinstance(p, TensorType) and p.role != "In"}
        self.loaded: dict[tuple[Place, str, str | None], Loaded] = {}
        self.runs: dict[Hashable, Run] = {}

    def __call__(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        try:
            values, addresses, overrides = self.bind(args, keywords)
            settings = (
                os.environ.get("TURNOUT_ARCH"),
                os.environ.get("TURNOUT_BACKEND"),
                os.environ.get("TURNOUT_BUNDLE"),
            )
            # As numbers, 0.0 and -0.0 would be one key.
            key = (
                repr(overrides) if overrides else "",
                *(v.hex() if type(v) is float else v for v in values),
                *settings,
            )
            run = self.runs.get(key)
            if run is None:
                if len(self.runs) >= REMEMBERED_CALLS:
                    self.runs.clear()
                run = self.runs[key] = self.prepare(dict(zip(self.names, values)), overrides, *settings)
            run(addresses)
        except (ArgumentError, ArgumentTypeError, VariantError) as error:
            raise type(error)(f"{self.interface.name}: {error}") from None

    def bind(
        self, args: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[list[Any], tuple[int, ...], dict[str, Any]]:
        """Each argument's geometry or value, the tensors' addresses, and the axes that the caller set."""
        if len(args) > len(self.names):
            raise ArgumentTypeError(f"it takes the arguments {spell_all(self.names)}, but got {len(args)}")
        overrides = dict(keywords)
        values: list[Any] = []
        addresses = []
        for n, parameter in enumerate(self.interface.parameters):
            value = args[n] if n < len(args) else overrides.pop(parameter.name, getattr(parameter, "default", None))
            if value is None:
                raise ArgumentTypeError(f"{parameter.name} is missing; the arguments are {spell_all(self.names)}")
            if isinstance(parameter, ScalarType):
                values.append(scalar_value(parameter, value))
            else:
                geometry, address = describe(parameter.name, value)
                values.append(geometry)
                addresses.append(address)
        for name in overrides:
            if name not in self.interface.axes:
                fault = "is given twice" if name in self.names else "is neither an argument nor an axis"
                raise ArgumentTypeError(f"{name} {fault}; it takes {spell_all([*self.names, *self.interface.axes])}")
        return values, tuple(addresses), overrides

    def prepare(
        self,
        values: dict[str, Any],
        overrides: Mapping[str, Any],
        forced: str | None,
        backend: str | None,
        bundles: str | None,
    ) -> Run:
        device = _common_device({name: value for name, value in values.items() if isinstance(value, Geometry)})
        call = check_call(self.interface, values, overrides)
        seen = _forced_capability(forced)
        if str(device) == "cpu":
            seen = seen or SIMULATED_CAPABILITY
            arch, cubin_fits = branch_for(seen, seen)
            if _wants_reference(backend):
                return _explained(self.provider.interpreted(arch, call), call)
            place = self.host(seen)
        else:
            place = _card(device)
            arch, cubin_fits = branch_for(seen or place.device.capability, place.device.capability)
        key = (place, label(arch, call.choice), bundles)
        if key not in self.loaded:
            self.loaded[key] = Loaded(self.provider.compiled(arch, call.choice), place.device, cubin_fits)
        try:
            return Prepared(self.loaded[key], place, call, self.written)
        except ArgumentError as error:
            raise ArgumentError(f"{error}; got {call}") from None


def _explained(run: Run, call: Call) -> Run:
    def explained(addresses: tuple[int, ...]) -> None:
        try:
            run(addresses)
        except ArgumentError as error:
            raise ArgumentError(f"{error}; got {call}") from None

    return explained


def _common_device(tensors: Mapping[str, Geometry]) -> Any:
    devices = {str(geometry.device): geometry.device for geometry in tensors.values()}
    if len(devices) > 1:
        listed = ", ".join(f"{name} on {geometry.device}" for name, geometry in tensors.items())
        raise ArgumentError(f"the tensors must be on one device, but got {listed}")
    ((name, device),) = devices.items()
    if name != "cpu" and not name.startswith("cuda"):
        raise ArgumentError(f"the tensors are on device {name}, and Turnout runs on cuda and cpu")
    return device


def _card(device: Any) -> Place:
    from turnout.runtime.cuda import card  # The driver's bindings take a while to load, and the CPU needs none.

    return card(device.index)


def _forced_capability(text: str | None) -> int | None:
    try:
        return parse_capability(text) if text and text.strip() else None
    except VariantError as error:
        raise VariantError(f"TURNOUT_ARCH: {error}") from None


def _wants_reference(text: str | None) -> bool:
    backend = (text or "").strip().lower()
    if backend not in ("", "simulator", "reference"):
        raise DeviceError(f"TURNOUT_BACKEND is {text!r}, but must be simulator or reference")
    return backend == "reference"
