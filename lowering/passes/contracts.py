"""Each pass says what it needs of a launch and what it leaves true of it, and the verifier checks both.

    @contract(needs=[LAYOUTS_INFERRED], leaves=[NO_SCANS])
    def expand_scans(launch: Launch) -> None: ...

A pass that only refuses some kernels changes nothing, and so leaves nothing. Properties that more than one pass speaks
of are in `properties.py`.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from turnout.dsl.errors import CompilerError
from turnout.dsl.ir.printer import show_block
from turnout.dsl.ir.statements import Stmt, walk
from turnout.lowering.ir.launch import Launch


@dataclass(frozen=True)
class Property:
    """Something that may be true of a launch."""

    text: str
    breaches: Callable[[Launch], Iterable[Stmt]]
    """Finds the statements of which it is not true."""

    def verify(self, launch: Launch, claim: str) -> None:
        for stmt in self.breaches(launch):
            line = show_block([stmt]).splitlines()[0]
            raise CompilerError(f"{claim} that {self.text}, but this is left (a bug in Turnout): {line}")


def holds_if_none(text: str) -> Callable[[Callable[[Launch], Iterable[Stmt]]], Property]:
    """Makes a property of a function that finds its breaches."""
    return lambda breaches: Property(text, breaches)


def none_left(text: str, *kinds: type[Stmt]) -> Property:
    """The property that a launch has no statement of these kinds."""
    return Property(text, lambda launch: (stmt for stmt in walk(launch.body) if isinstance(stmt, kinds)))


@dataclass(frozen=True)
class Pass:
    run: Callable[[Launch], None]
    needs: Sequence[Property]
    leaves: Sequence[Property]

    @property
    def name(self) -> str:
        return self.run.__name__

    def run_verified(self, launch: Launch) -> None:
        for needed in self.needs:
            needed.verify(launch, f"{self.name} needs")
        self.run(launch)
        for left in self.leaves:
            left.verify(launch, f"{self.name} promises")


def contract(*, needs: Sequence[Property], leaves: Sequence[Property]) -> Callable[[Callable[[Launch], None]], Pass]:
    return lambda run: Pass(run, needs, leaves)
