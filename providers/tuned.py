"""Applies a tuning file's changes to a variant, and refuses those that would change more than its rounding.

The compiler keeps a program's meaning under any schedule. But a kernel's body reads its schedule too, and may take
things for granted, such as that one tile spans a row. So where the changes give another body, the reference
interpreter runs both, on the inputs of `turnout check`.
"""

import json

from turnout.dsl.arch import Branch
from turnout.dsl.declarations import Choice
from turnout.dsl.definition import Definition
from turnout.dsl.errors import ArgumentError, KernelError, RuledOut
from turnout.dsl.ir.printer import fingerprint, show_block
from turnout.dsl.ir.statements import Program
from turnout.dsl.schedule import changed
from turnout.providers import host
from turnout.providers.interface import describe_interface
from turnout.runtime.arguments import Call
from turnout.runtime.manifest import Json
from turnout.runtime.tuning import Tuning

_alike: set[tuple[str, str]] = set()
"""The fingerprints of pairs of programs that were found to agree."""


def trace_tuned(definition: Definition, branch: Branch, choice: Choice, tuning: Tuning) -> Program:
    """One variant's program, under the tuned schedule if there is one. No tuning file can rule a variant out."""
    own = definition.trace(branch, choice)
    changes = tuning.changes(definition.name, definition.signature.axes, branch, choice)
    if not changes:
        return own
    try:
        tuned = definition.trace(branch, choice, changes)
    except Exception as error:  # The kernel's own schedule was traced, so whatever this is, the changes caused it.
        raise _refusal(definition, tuning, changes, str(error)) from error
    if fault := change_of_meaning(definition, choice, own, tuned):
        raise _refusal(definition, tuning, changes, fault)
    return tuned


def check_fields(definition: Definition, branch: Branch, choice: Choice, tuning: Tuning) -> None:
    """Refuses a misspelt field or a value out of range, even where a bundle serves and nothing is traced with it."""
    changes = tuning.changes(definition.name, definition.signature.axes, branch, choice)
    if not changes:
        return
    try:
        changed(definition.plan(branch, choice), changes)
    except RuledOut:
        return  # The variant has no schedule to change, and the bundle serves one that it falls back to.
    except KernelError as error:
        raise _refusal(definition, tuning, changes, str(error)) from None


def change_of_meaning(definition: Definition, choice: Choice, own: Program, other: Program) -> str | None:
    """How a variant under another schedule differs from the kernel's own by more than rounding, if it does."""
    if show_block(own.body, named=False) == show_block(other.body, named=False):
        return None
    pair = fingerprint(own), fingerprint(other)
    if pair in _alike:
        return None
    from turnout.tools.check.variant import Checker  # It loads the compiler's passes and the simulator.

    interface = describe_interface(definition)
    compared = False  # whether some case wrote anything, without which agreeing means nothing
    for first, second in ((own, other), (other, own)):  # Sizes are drawn around the edges of the first one's tiles.
        checker = Checker(definition, interface, first, choice, seed=0)
        checker.expected = [each for each in checker.expected if _accepts(second, each.case.call)]
        if fault := checker.disagreement(second):
            return f"it changes what the kernel does: {fault}"
        for case in checker.expected:
            compared |= any((case.after[name].raw != case.before[name].raw).any() for name in case.after)
    if not compared:
        return "it changes the kernel's body, and no arguments were found to compare the two on; give it check_inputs"
    _alike.add(pair)
    return None


def _accepts(program: Program, call: Call) -> bool:
    """A call that a program refuses gets an error, and so no wrong result."""
    try:
        host.requirements(program)(call)
    except ArgumentError:
        return False
    return True


def _refusal(definition: Definition, tuning: Tuning, changes: Json, fault: str) -> KernelError:
    return KernelError(
        f"the tuning file {tuning.path} gives {definition.name} the changes {json.dumps(changes)}, which cannot be "
        f"used. Correct or remove that entry. The cause: {fault}"
    )
