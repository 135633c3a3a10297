"""Whether a bundle's variant is what the installed compiler would make of a kernel's source as it is now.

Each function gives the reason why it is not, or else None. A reason reads as the rest of a sentence whose subject is
the kernel in the bundle.
"""

import shlex
from pathlib import Path

from turnout.dsl.definition import Definition
from turnout.dsl.ir.printer import fingerprint
from turnout.dsl.labels import read_choice
from turnout.dsl.switches import spell
from turnout.providers.origin import installed_compiler, installed_kernels
from turnout.runtime.manifest import Built, Variant

OTHER_SOURCE = "was built from other source or another schedule"


def other_compiler(built: Built) -> str | None:
    """A bundle that does not say which compiler built it is older than any that does."""
    if built.origin is None:
        return "was built by an earlier release of Turnout"
    if built.origin.compiler != installed_compiler():
        return f"was built by another state of Turnout's compiler (release {built.origin.release})"
    return None


def other_shipped_source(built: Built) -> str | None:
    """A test of all a shipped kernel's variants at once. It traces none, so even an edited comment fails it."""
    if built.shipped and built.origin and built.origin.source != installed_kernels():
        return "was built from other source than the installed kernel's"
    return None


def other_axes(built: Built, definition: Definition) -> str | None:
    """A variant is known by its axes, so none of a kernel that gained or lost one can serve."""
    return "has other axes than its source" if built.interface.axes.keys() != definition.signature.axes.keys() else None


def other_program(variant: Variant, definition: Definition) -> str | None:
    """It traces the variant again, so every helper, constant and closure that the kernel reads counts."""
    choice = read_choice({axis: spell(value) for axis, value in variant.choice.items()}, definition.signature.axes)
    if choice is None:
        return OTHER_SOURCE
    try:
        program = definition.trace(variant.arch, choice, variant.changes)
    except Exception:  # Whatever the source now raises here, it did not when the variant was built.
        return OTHER_SOURCE
    return OTHER_SOURCE if fingerprint(program) != variant.fingerprint else None


def rebuilding(built: Built, folder: Path) -> str:
    """The commands that build a bundle's kernel again, one for each build that added to it."""
    recorded = built.origin.target if built.origin else "TARGET"
    target = built.interface.name if built.shipped else recorded
    commands = []
    for options in built.builds:
        words = [word for option in options for word in option.split(" ", 1)]
        commands.append(shlex.join(["turnout", "compile", target, "-o", str(folder), *words]))
    return " and ".join(f"`{command}`" for command in commands)
