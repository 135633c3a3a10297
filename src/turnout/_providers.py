"""Where a kernel's variants come from: a bundle alone, or its source, which bundles and the cache may stand in for."""

import functools
import sys
import warnings
from collections.abc import Collection, Mapping
from typing import Any

from turnout import _host
from turnout._interface import describe_interface
from turnout.dsl.arch import Arch
from turnout.dsl.declarations import Choice
from turnout.dsl.definition import Definition
from turnout.dsl.errors import BundleError, CompilerError, DeviceError, RuledOut, VariantError
from turnout.dsl.ir.printer import fingerprint
from turnout.dsl.ir.statements import Program
from turnout.runtime.arguments import Call
from turnout.runtime.bundle import Bundle, Compiled
from turnout.runtime.dispatch import Run
from turnout.runtime.manifest import Interface, label
from turnout.runtime.settings import bundle_folders
from turnout.runtime.tuning import Tuning


def is_shipped(definition: Definition) -> bool:
    """A shipped kernel's function under another schedule is a user's kernel."""
    module = definition.function.__module__ or ""
    original = getattr(sys.modules.get(module), definition.name, None)
    provider = getattr(original, "_provider", None)
    return module.startswith("turnout.kernels.") and getattr(provider, "definition", None) is definition


class FromBundle:
    def __init__(self, bundle: Bundle, name: str) -> None:
        self.bundle, self.name, self.interface = bundle, name, bundle.kernels[name].interface

    def compiled(self, arch: Arch, choice: Choice, pinned: Collection[str]) -> Compiled:
        return self.bundle.load(self.bundle.find(self.name, arch, choice, pinned))

    def interpreted(self, arch: Arch, call: Call) -> tuple[Run, set[str]]:
        raise DeviceError(f"TURNOUT_BACKEND=reference needs the source of {self.name}, and a bundle has only its code")


class FromSource:
    def __init__(self, definition: Definition) -> None:
        self.definition = definition

    @functools.cached_property
    def interface(self) -> Interface:
        return describe_interface(self.definition)

    def traced(self, arch: Arch, choice: Choice, changes: Mapping[str, Any] | None = None) -> Program:
        """With these changes to its schedule, or else those of the tuning file."""
        if changes is None:
            changes = Tuning().changes(self.definition.name, self.definition.signature.axes, arch, choice)
        try:
            return self.definition.trace(arch, choice, changes)
        except RuledOut as reason:
            raise VariantError(f"there is no variant {label(arch, choice)}: {reason}") from None

    def interpreted(self, arch: Arch, call: Call) -> tuple[Run, set[str]]:
        return _host.interpreted(self.traced(arch, call.choice), call)

    def compiled(self, arch: Arch, choice: Choice, pinned: Collection[str]) -> Compiled:
        """From the first bundle in TURNOUT_BUNDLE that can serve the call, or else from the cache or the compiler."""
        misses = []
        for folder in bundle_folders():
            try:
                if found := self.in_bundle(Bundle(folder), arch, choice, pinned):
                    return found
            except VariantError as miss:
                misses.append(str(miss))
            except BundleError as error:
                raise BundleError(f"TURNOUT_BUNDLE: {error}") from None
        program = self.traced(arch, choice)
        from turnout.lowering.build import lower_variant  # With a bundle, none of the compiler is imported.
        from turnout.lowering.toolchain import require_compiler

        lowered = lower_variant(program, choice)
        if bundle_folders() and not lowered.is_cached():
            try:
                require_compiler()
            except CompilerError as absent:
                missed = ". And ".join(misses) or "no bundle in TURNOUT_BUNDLE has this kernel"
                raise VariantError(f"{missed}. It cannot be compiled here: {absent}") from None
        return lowered.compile()

    def in_bundle(self, bundle: Bundle, arch: Arch, choice: Choice, pinned: Collection[str]) -> Compiled | None:
        name = self.definition.name
        built = bundle.kernels.get(name)
        if built is None:
            return None
        # What a shipped kernel computes is fixed for as long as its interface is. A user's may have been edited.
        fixed = built.shipped and is_shipped(self.definition)
        if built.interface.axes.keys() != choice.keys() or (fixed and not built.interface.same_as(self.interface)):
            raise _stale(f"{name} in the bundle {bundle.folder} has other arguments or axes than this one")
        variant = bundle.find(name, arch, choice, pinned)
        if not fixed and variant.fingerprint != fingerprint(self.traced(arch, variant.choice, variant.changes)):
            raise _stale(f"{name} in the bundle {bundle.folder} was built from other source or another schedule")
        return bundle.load(variant)


def _stale(reason: str) -> VariantError:
    warnings.warn(f"Turnout is not using a bundle: {reason}; build it again", stacklevel=2)
    return VariantError(reason)
