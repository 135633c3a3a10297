"""The callable kernel: one written in this process, or one from a bundle."""

import functools
import inspect
import os
import warnings
from collections.abc import Callable
from typing import Any, overload

from turnout import _host
from turnout._interface import describe_interface
from turnout.dsl.arch import Arch
from turnout.dsl.declarations import Choice
from turnout.dsl.definition import Definition
from turnout.dsl.errors import CompilerError, DeviceError, KernelError, RuledOut, VariantError
from turnout.dsl.ir.printer import fingerprint
from turnout.dsl.ir.statements import Program
from turnout.dsl.schedule import Schedule
from turnout.runtime.arguments import Call
from turnout.runtime.bundle import Bundle, Compiled
from turnout.runtime.dispatch import Dispatcher, Run
from turnout.runtime.manifest import Interface, label


class Kernel:
    """Call it with its tensors and scalars. A keyword that names an axis sets that axis."""

    def __init__(self, name: str, provider: "_FromSource | _FromBundle") -> None:
        self.__name__, self._provider = name, provider

    @functools.cached_property
    def _dispatcher(self) -> Dispatcher:
        return Dispatcher(self._provider.interface(), self._provider, _host.simulated)

    def __call__(self, /, *args: Any, **keywords: Any) -> None:
        self._dispatcher(args, keywords)

    def __repr__(self) -> str:
        return f"<turnout kernel {self.__name__}>"


@overload
def kernel(function: Callable[..., None], /) -> Kernel: ...
@overload
def kernel(*, schedule: Schedule | Callable[..., Schedule]) -> Callable[[Callable[..., None]], Kernel]: ...
def kernel(function: Any = None, /, *, schedule: Schedule | Callable[..., Schedule] | None = None) -> Any:
    """Makes a kernel of a function. `schedule` is one, or a function of `arch` and any axes that returns one."""
    if function is None:
        return functools.partial(kernel, schedule=schedule)
    if not inspect.isfunction(function):
        raise KernelError(f"tn.kernel decorates a function, not {function!r}; a schedule goes in as schedule=...")
    made = Kernel(function.__name__, _FromSource(Definition(function, schedule or Schedule())))
    made.__doc__, made.__module__ = function.__doc__, function.__module__
    return made


def open_bundle(folder: str | os.PathLike[str]) -> dict[str, Kernel]:
    """A bundle's kernels, by name. They run only what was built, and never compile."""
    bundle = Bundle(folder)
    return {name: Kernel(name, _FromBundle(bundle, name)) for name in bundle.kernels}


def definition_of(target: Kernel) -> Definition | None:
    return target._provider.definition if isinstance(target._provider, _FromSource) else None


def is_shipped(definition: Definition) -> bool:
    return definition.function.__module__.startswith("turnout.kernels.")


class _FromBundle:
    def __init__(self, bundle: Bundle, name: str) -> None:
        self.bundle, self.name = bundle, name

    def interface(self) -> Interface:
        return self.bundle.kernels[self.name].interface

    def compiled(self, arch: Arch, choice: Choice) -> Compiled:
        return self.bundle.load(self.bundle.find(self.name, arch, choice))

    def interpreted(self, arch: Arch, call: Call) -> Run:
        raise DeviceError(f"TURNOUT_BACKEND=reference needs the source of {self.name}, and a bundle has only its code")


class _FromSource:
    def __init__(self, definition: Definition) -> None:
        self.definition = definition

    def interface(self) -> Interface:
        return describe_interface(self.definition)

    def traced(self, arch: Arch, choice: Choice) -> Program:
        try:
            return self.definition.trace(arch, choice)
        except RuledOut as reason:
            raise VariantError(f"there is no variant {label(arch, choice)}: {reason}") from None

    def interpreted(self, arch: Arch, call: Call) -> Run:
        return _host.interpreted(self.traced(arch, call.choice), call)

    def compiled(self, arch: Arch, choice: Choice) -> Compiled:
        """From the first bundle in TURNOUT_BUNDLE that has the variant, or else from the cache or the compiler."""
        misses = []
        for folder in filter(None, map(str.strip, os.environ.get("TURNOUT_BUNDLE", "").split(os.pathsep))):
            try:
                if found := self.in_bundle(Bundle(folder), arch, choice):
                    return found
            except VariantError as miss:
                misses.append(str(miss))
        from turnout.lowering.build import lower_variant  # With a bundle, none of the compiler is imported.
        from turnout.lowering.toolchain import require_compiler

        lowered = lower_variant(self.traced(arch, choice), choice)
        if misses and not lowered.is_cached():
            try:
                require_compiler()
            except CompilerError as absent:
                raise VariantError(f"{misses[0]} It cannot be compiled here: {absent}") from None
        return lowered.compile()

    def in_bundle(self, bundle: Bundle, arch: Arch, choice: Choice) -> Compiled | None:
        name, shipped = self.definition.name, is_shipped(self.definition)
        built = bundle.kernels.get(name)
        if built is None or built.shipped != shipped or built.interface.axes.keys() != choice.keys():
            return None
        variant = bundle.find(name, arch, choice)
        # What a shipped kernel computes is fixed from release to release. A user's may have been edited since.
        if not shipped and variant.fingerprint != fingerprint(self.traced(arch, choice)):
            stale = f"the bundle {bundle.folder} was built from other source or another schedule for {name}."
            warnings.warn(f"Turnout is not using a bundle: {stale}", stacklevel=2)
            raise VariantError(stale)
        return bundle.load(variant)
