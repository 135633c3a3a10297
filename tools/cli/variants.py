"""What `compile`, `emit` and `explain` share: the options that select variants, and tracing and lowering those."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Annotated, NamedTuple, TypeVar

import typer

from turnout.dsl.arch import DEFAULT_BRANCHES, Branch
from turnout.dsl.declarations import Choice
from turnout.dsl.definition import Definition
from turnout.dsl.errors import CompilerError, KernelError, RuledOut, VariantError
from turnout.dsl.ir.statements import Program
from turnout.dsl.labels import label
from turnout.dsl.selection import Selection
from turnout.dsl.signature import source_of
from turnout.dsl.switches import spell_all
from turnout.providers.interface import describe_interface
from turnout.providers.tuned import trace_tuned
from turnout.runtime.manifest import Interface
from turnout.runtime.tuning import Tuning
from turnout.tools.cli.processes import in_processes_if_many
from turnout.tools.cli.progress import tracked
from turnout.tools.cli.targets import find_target
from turnout.tools.cli.users_code import users_code

T = TypeVar("T")
_OTHER_BRANCHES = [branch for branch in Branch if branch not in DEFAULT_BRANCHES]
_ARCH_HELP = f"Architectures: by default {spell_all(DEFAULT_BRANCHES)}; on request {spell_all(_OTHER_BRANCHES)}."

Target = Annotated[
    str, typer.Argument(metavar="TARGET", help="A shipped kernel (gemm, attention, ...), file.py:name or module:name.")
]
Archs = Annotated[list[str] | None, typer.Option("--arch", metavar="A[,A]", help=_ARCH_HELP)]
Only = Annotated[list[str] | None, typer.Option("--only", metavar="AXIS=V[,V]", help="Keep these values of an axis.")]
Disable = Annotated[
    list[str] | None, typer.Option("--disable", metavar="AXIS", help="Pin an axis to its off value, or drop one value.")
]
Enable = Annotated[list[str] | None, typer.Option("--enable", metavar="AXIS", help="Build an opt-in axis.")]


def counted(count: int) -> str:
    return "1 variant" if count == 1 else f"{count} variants"


@contextmanager
def naming(variant_label: str) -> Iterator[None]:
    """Says which variant a fault is in."""
    try:
        yield
    except RuledOut:
        raise
    except (KernelError, CompilerError) as error:
        raise type(error)(f"{variant_label}: {error}") from None


def traced_interface(definition: Definition) -> Interface:
    """Its picks are the user's code, so a mistake in one is shown at its line."""
    with users_code(source_of(definition.function)):
        return describe_interface(definition)


class _Absent(NamedTuple):
    """A variant that the kernel rules out."""

    label: str
    reason: str


class Variants:
    """Traces the selected variants, and sets aside those that the kernel rules out."""

    def __init__(self, definition: Definition, selection: Selection, tuning: str | None = None) -> None:
        """`tuning` names a tuning file, in place of TURNOUT_TUNING's. An empty name means none."""
        self.definition, self.tuning = definition, Tuning(tuning)
        self.selected = selection.variants(definition.signature.axes, definition.default_sets)
        self.ruled_out: dict[str, list[str]] = {}  # labels, by reason

    def __iter__(self) -> Iterator[tuple[Program, Choice]]:
        return self._existing(self._outcome(*variant, lambda *traced: traced) for variant in self.selected)

    def map(
        self, work: Callable[[Program, Choice], T], jobs: int, known: Callable[[Branch, Choice], T | None] | None = None
    ) -> list[T]:
        """What `work` makes of each variant. If they are many, processes share them and standard error counts them.

        `known` may give that for a variant that is not tuned, which then is not traced.
        """

        def outcome_of(number: int) -> T | _Absent:
            branch, choice = self.selected[number]
            is_tuned = self.tuning.changes(self.definition.name, self.definition.signature.axes, branch, choice)
            found = known(branch, choice) if known and not is_tuned else None
            return found or self._outcome(branch, choice, work)

        with closing(in_processes_if_many(outcome_of, len(self.selected), jobs)) as outcomes:
            # The outcomes come first, since their processes must fork before the progress bar starts its thread.
            counted_off = zip(outcomes, tracked(self.selected, "Tracing"), strict=True)
            return list(self._existing(outcome for outcome, _ in counted_off))

    def _outcome(self, branch: Branch, choice: Choice, work: Callable[[Program, Choice], T]) -> T | _Absent:
        definition, axes = self.definition, self.definition.signature.axes
        # Outside `users_code`, which would blame a fault of the file's on a line of the kernel.
        self.tuning.changes(definition.name, axes, branch, choice)
        variant_label = label(branch, choice, axes)
        try:
            with naming(variant_label), users_code(source_of(definition.function)):
                program = trace_tuned(definition, branch, choice, self.tuning)
        except RuledOut as reason:
            return _Absent(variant_label, str(reason))
        return work(program, choice)

    def _existing(self, outcomes: Iterable[T | _Absent]) -> Iterator[T]:
        for outcome in outcomes:
            if isinstance(outcome, _Absent):
                self.ruled_out.setdefault(outcome.reason, []).append(outcome.label)
            else:
                yield outcome
        if sum(map(len, self.ruled_out.values())) == len(self.selected):
            raise VariantError(f"{self.definition.name} rules out every selected variant: {'; '.join(self.ruled_out)}")


def one_variant(target: str, selection: Selection) -> tuple[Program, Choice]:
    """The first selected variant of the latest architecture. If there was a choice, standard error says so."""
    variants = Variants(find_target(target), selection)
    variants.selected.sort(key=lambda variant: -variant[0].value)
    program, choice = next(iter(variants))
    if len(variants.selected) > 1:
        typer.echo(f"Showing {program.label}; choose another variant with --arch and --only", err=True)
    return program, choice
