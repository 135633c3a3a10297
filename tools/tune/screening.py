"""Drops the candidates that are not worth a card's time."""

import re
from collections.abc import Iterator, Sequence

from turnout.dsl.declarations import Choice
from turnout.dsl.definition import Definition
from turnout.dsl.errors import KernelError
from turnout.dsl.ir.statements import Program
from turnout.lowering.driver.build import lower_variant
from turnout.providers.tuned import change_of_meaning
from turnout.runtime.manifest import Interface, Variant
from turnout.tools.check.variant import Checker
from turnout.tools.tune.candidates import Changes


def screened(
    definition: Definition, interface: Interface, own: Program, choice: Choice, candidates: Sequence[Changes]
) -> Iterator[tuple[Changes, Program | str]]:
    """Each one's program, or why it has none. A kernel may assume things of its tiles, so the meanings are compared."""
    checker = Checker(definition, interface, own, choice, 0)
    for changes in candidates:
        try:
            program = definition.trace(own.arch, choice, changes)
            lower_variant(program, choice)
        except KernelError as refusal:
            yield changes, re.sub(r"^.+?:\d+: (on sm\d+, )?", "", str(refusal).splitlines()[0])
            continue
        if fault := checker.disagreement(program):  # This also drops one that refuses a call which the own takes.
            yield changes, f"it changes what the kernel does: {fault}"
        else:
            yield changes, change_of_meaning(definition, choice, own, program) or program


def handicap(variant: Variant, own: Variant) -> str | None:
    """What the assembler did to a candidate, and not to the kernel's own schedule."""
    if _spilled_bytes(variant) > _spilled_bytes(own):
        return f"it spills {_spilled_bytes(variant)} bytes"
    if new_notices := _notices(variant) - _notices(own):
        return f"ptxas gives notice {min(new_notices)}"
    return None


def _spilled_bytes(variant: Variant) -> int:
    return sum(launch.spilled_bytes for launch in variant.launches)


def _notices(variant: Variant) -> set[str]:
    return {notice for launch in variant.launches for notice in launch.notices}
