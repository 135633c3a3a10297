"""Where a kernel's variants come from: a bundle alone, or its source, which bundles and the cache may stand in for."""

import functools
import warnings
from collections.abc import Collection

from turnout import _host
from turnout._interface import describe_interface
from turnout._outdated import other_axes, other_compiler, other_program, rebuilding
from turnout._tuned import check_fields, trace_tuned
from turnout.dsl.arch import Branch
from turnout.dsl.declarations import Choice
from turnout.dsl.definition import Definition
from turnout.dsl.errors import BundleError, CompilerError, DeviceError, RuledOut, VariantError
from turnout.dsl.ir.statements import Program
from turnout.runtime import kernel_names
from turnout.runtime.arguments import Call
from turnout.runtime.bundle import Bundle, Compiled
from turnout.runtime.dispatch import Run
from turnout.runtime.manifest import Built, Interface, label
from turnout.runtime.settings import bundle_folders
from turnout.runtime.tuning import Tuning


class FromBundle:
    def __init__(self, bundle: Bundle, name: str) -> None:
        self.bundle, self.name, self.interface = bundle, name, bundle.kernels[name].interface

    def compiled(self, arch: Branch, choice: Choice, pinned: Collection[str]) -> Compiled:
        return self.bundle.load(self.bundle.find(self.name, self.interface.axes, arch, choice, pinned))

    def interpreted(self, arch: Branch, call: Call) -> tuple[Run, set[str]]:
        raise DeviceError(f"TURNOUT_BACKEND=reference needs the source of {self.name}, and a bundle has only its code")


class FromSource:
    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        kernel_names.register(definition.name)

    @functools.cached_property
    def interface(self) -> Interface:
        return describe_interface(self.definition)

    def traced(self, arch: Branch, choice: Choice) -> Program:
        """With the tuning file's changes to its schedule."""
        try:
            return trace_tuned(self.definition, arch, choice, Tuning())
        except RuledOut as reason:
            raise VariantError(f"there is no variant {label(arch, choice)}: {reason}") from None

    def interpreted(self, arch: Branch, call: Call) -> tuple[Run, set[str]]:
        return _host.interpreted(self.traced(arch, call.choice), call)

    def compiled(self, arch: Branch, choice: Choice, pinned: Collection[str]) -> Compiled:
        """From the first bundle in TURNOUT_BUNDLE that can serve the call, or else from the cache or the compiler."""
        misses = []
        for folder in bundle_folders():
            try:
                if found := self.in_bundle(_opened(folder), arch, choice, pinned):
                    return found
            except VariantError as miss:
                misses.append(str(miss))
        program = self.traced(arch, choice)
        from turnout.lowering.driver.build import lower_variant  # With a bundle, none of the compiler is imported.
        from turnout.lowering.driver.toolchain import require_compiler

        lowered = lower_variant(program, choice)
        if bundle_folders() and not lowered.is_cached():
            try:
                require_compiler()
            except CompilerError as absent:
                missed = ". And ".join(misses) or "no bundle in TURNOUT_BUNDLE has this kernel"
                raise VariantError(f"{missed}. It cannot be compiled here: {absent}") from None
        return lowered.compile()

    def in_bundle(self, bundle: Bundle, arch: Branch, choice: Choice, pinned: Collection[str]) -> Compiled | None:
        """The bundle's code for a call, or None if it lacks the kernel. One that cannot serve raises `VariantError`.

        Only code is taken from the bundle. The signature, the picks and the fallbacks are those of the source.
        """
        definition = self.definition
        built = bundle.kernels.get(definition.name)
        if built is None:
            return None
        if reason := other_compiler(built) or other_axes(built, definition):
            raise _passed_over(bundle, built, reason)
        variant = bundle.find(definition.name, definition.signature.axes, arch, choice, pinned)
        if reason := other_program(variant, definition):
            raise _passed_over(bundle, built, reason)
        check_fields(definition, arch, choice, Tuning())
        return bundle.load(variant)


def _opened(folder: str) -> Bundle:
    try:
        return Bundle(folder)
    except BundleError as error:
        raise BundleError(f"TURNOUT_BUNDLE: {error}") from None


def _passed_over(bundle: Bundle, built: Built, reason: str) -> VariantError:
    """Warns of an outdated bundle, since the call must now wait for a compiler. Gives the error for lack of one."""
    message = (
        f"{built.interface.name} in the bundle {bundle.folder} {reason}. "
        f"To build it again, run {rebuilding(built, bundle.folder)} where this Turnout has its compiler"
    )
    warnings.warn(f"Turnout is not using a bundle: {message}", stacklevel=2)
    return VariantError(message)
