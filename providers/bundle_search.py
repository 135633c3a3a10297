"""Looks in the bundles of TURNOUT_BUNDLE for code that can stand in for compiling a kernel's source."""

import warnings
from collections.abc import Collection, Sequence

from turnout.dsl.definition import Definition
from turnout.dsl.errors import BundleError, VariantError
from turnout.providers.outdated import other_axes, other_compiler, other_program, rebuilding
from turnout.providers.tuned import check_fields
from turnout.runtime.branches import Request
from turnout.runtime.bundle import Bundle, Compiled
from turnout.runtime.manifest import Built, Variant
from turnout.runtime.settings import bundle_folders
from turnout.runtime.tuning import Tuning


class BundleSearch:
    """The search for one call. A bundle gives only code: the signature, picks and fallbacks are the source's."""

    def __init__(self, definition: Definition, pinned: Collection[str]) -> None:
        self.definition = definition
        self.pinned = pinned
        self.misses: list[str] = []
        """Why each bundle that has the kernel could not serve, in the latest `find`."""
        self._opened: dict[str, Bundle] = {}

    def find(self, requests: Sequence[Request]) -> Compiled | None:
        """From the first bundle that serves the first request, or else from the first that serves any."""
        self.misses = []
        best: tuple[Bundle, Variant] | None = None
        for folder in bundle_folders():
            bundle = self._open(folder)
            if self.definition.name not in bundle.kernels:
                continue
            try:
                variant = self._variant_in(bundle, requests)
            except VariantError as miss:
                self.misses.append(str(miss))
                continue
            if variant.arch is requests[0].branch:
                return bundle.load(variant)
            best = best or (bundle, variant)
        if best is None:
            return None
        bundle, variant = best
        return bundle.load(variant)

    def _open(self, folder: str) -> Bundle:
        if folder not in self._opened:
            try:
                self._opened[folder] = Bundle(folder)
            except BundleError as error:
                raise BundleError(f"TURNOUT_BUNDLE: {error}") from None
        return self._opened[folder]

    def _variant_in(self, bundle: Bundle, requests: Sequence[Request]) -> Variant:
        """Raises `VariantError` if the bundle lacks every requested variant, or is outdated."""
        definition = self.definition
        built = bundle.kernels[definition.name]
        if reason := other_compiler(built) or other_axes(built, definition):
            raise _passed_over(bundle, built, reason)
        variant = bundle.find(definition.name, definition.signature.axes, requests, self.pinned)
        if reason := other_program(variant, definition):
            raise _passed_over(bundle, built, reason)
        check_fields(definition, variant.arch, dict(requests)[variant.arch], Tuning())
        return variant


def _passed_over(bundle: Bundle, built: Built, reason: str) -> VariantError:
    """Warns of an outdated bundle, since the call must now wait for a compiler. Gives the error for lack of one."""
    message = (
        f"{built.interface.name} in the bundle {bundle.folder} {reason}. "
        f"To build it again, run {rebuilding(built, bundle.folder)} where this Turnout has its compiler"
    )
    warnings.warn(f"Turnout is not using a bundle: {message}", stacklevel=2)
    return VariantError(message)
