"""The variants of a kernel that is written in this process. Bundles and the cache may stand in for the compiler."""

import functools
import warnings
from collections.abc import Callable, Collection, Sequence

from turnout.dsl.arch import Branch
from turnout.dsl.declarations import Choice
from turnout.dsl.definition import Definition
from turnout.dsl.errors import CompilerError, Error, KernelError, RuledOut, VariantError
from turnout.dsl.ir.statements import Program
from turnout.dsl.labels import label
from turnout.providers import host
from turnout.providers.bundle_search import BundleSearch
from turnout.providers.interface import describe_interface
from turnout.providers.tuned import trace_tuned
from turnout.runtime import kernel_names
from turnout.runtime.arguments import Call
from turnout.runtime.branches import Request
from turnout.runtime.bundle import Compiled
from turnout.runtime.manifest import Interface
from turnout.runtime.replay import Run
from turnout.runtime.settings import bundle_folders
from turnout.runtime.tuning import Tuning

PREFERS_BUNDLES = False
"""Whether a bundle's default branch comes before compiling a card's own. `turnout tune run` sets it."""


class FromSource:
    """A kernel's definition, and the ways to get code for it."""

    def __init__(self, definition: Definition, unbound: Callable[[], Interface] | None = None) -> None:
        """If this kernel comes from `bind`, `unbound` gives the interface of the one that had no hooks yet."""
        self.definition, self._unbound = definition, unbound
        kernel_names.register(definition.name)

    @functools.cached_property
    def interface(self) -> Interface:
        return describe_interface(self.definition, self._unbound() if self._unbound else None)

    def traced(self, branch: Branch, choice: Choice) -> Program:
        """One variant's program, with the tuning file's changes to its schedule."""
        try:
            return trace_tuned(self.definition, branch, choice, Tuning())
        except RuledOut as reason:
            variant = label(branch, choice, self.definition.signature.axes)
            raise VariantError(f"there is no variant {variant}: {reason}") from None

    def interpreted(self, branch: Branch, call: Call) -> tuple[Run, set[str]]:
        return host.interpreted(self.traced(branch, call.choice), call)

    def compiled(self, requests: Sequence[Request], pinned: Collection[str]) -> Compiled:
        """The code for the first request that can be met: from TURNOUT_BUNDLE, else the cache, else the compiler.

        With no compiler, a bundle's code for any of the requests comes before the cache, which may cost a lowering.
        """
        search = BundleSearch(self.definition, pinned)
        misses: list[str] = []
        if len(requests) > 1 and bundle_folders() and (PREFERS_BUNDLES or _lack_of_compiler()):
            if found := search.find(requests):
                return found
            misses = search.misses

        refusals: list[Error] = []
        for request in requests:
            found = search.find([request])
            misses = misses or search.misses
            outcome = found or self._built(request)
            if isinstance(outcome, Compiled):
                _warn_if_refused(self.definition.name, requests[0], refusals, request.branch)
                return outcome
            refusals.append(outcome)

        lack = next((refusal for refusal in refusals if isinstance(refusal, CompilerError)), None)
        if lack and bundle_folders():
            missed = ". And ".join(misses) or "no bundle in TURNOUT_BUNDLE has this kernel"
            raise VariantError(f"{missed}. It cannot be compiled here: {lack}")
        raise lack or refusals[0]

    def _built(self, request: Request) -> Compiled | Error:
        """From the cache or the compiler. It returns, and does not raise, an error that another branch may not meet."""
        try:
            program = self.traced(request.branch, request.choice)
        except VariantError as ruled_out:
            return ruled_out
        from turnout.providers.blueprints import blueprint_of  # A call that a bundle serves never loads the cache.

        try:
            blueprint = blueprint_of(program, request.choice)
        except KernelError as refusal:
            return refusal
        return blueprint.from_cache() or _lack_of_compiler() or blueprint.compile()


def _lack_of_compiler() -> CompilerError | None:
    """The error that compiling would raise here, or None if the compiler is installed."""
    from turnout.lowering.driver.toolchain import require_compiler

    try:
        require_compiler()
    except CompilerError as lack:
        return lack
    return None


def _warn_if_refused(kernel: str, best: Request, refusals: Sequence[Error], taken: Branch) -> None:
    """A schedule that fits the default branch may not fit a card's own, as when it leaves no room for barriers."""
    if refusals and isinstance(refusals[0], KernelError):
        warnings.warn(
            f"Turnout cannot compile {kernel} for {best.branch}, so it runs the {taken} branch: {refusals[0]}",
            stacklevel=2,
        )
