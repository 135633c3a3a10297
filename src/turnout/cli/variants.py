"""Traces the variants that a command selects, and sets aside those that the kernel rules out."""

from collections.abc import Iterator

from turnout.cli.targets import users_code
from turnout.dsl.declarations import Choice
from turnout.dsl.definition import Definition
from turnout.dsl.errors import KernelError, RuledOut, VariantError
from turnout.dsl.ir.statements import Program
from turnout.dsl.selection import Selection
from turnout.runtime.manifest import label


class Variants:
    def __init__(self, definition: Definition, selection: Selection) -> None:
        self.definition = definition
        self.selected = selection.variants(definition.signature.axes)
        self.ruled_out: dict[str, int] = {}  # reason -> how many

    def __iter__(self) -> Iterator[tuple[Program, Choice]]:
        for arch, choice in self.selected:
            try:
                with users_code():
                    program = self.definition.trace(arch, choice)
            except RuledOut as reason:
                self.ruled_out[str(reason)] = self.ruled_out.get(str(reason), 0) + 1
            except KernelError as error:
                raise KernelError(f"{label(arch, choice)}: {error}") from None
            else:
                yield program, choice
        if sum(self.ruled_out.values()) == len(self.selected):
            raise VariantError(f"{self.definition.name} rules out every selected variant: {'; '.join(self.ruled_out)}")
