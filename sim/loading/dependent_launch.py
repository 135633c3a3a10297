"""The rule for code that may start while the launch before it still runs.

The simulator runs one launch at a time, so no result would show a breach. The code is read instead: every path from
the entry must meet `griddepcontrol.wait` before it touches global memory. It must also meet one before it ends, since
the launch after it waits for this one alone, and so relies on it to have waited for those before.
"""

import re

from turnout.sim.ptx import Entry, Statement

_ACCESS = re.compile(r"(ldu?|st|atom|red|cp|call)\b")
_OWN_SPACE = re.compile(r"(ld|st|atom|red)\.(\w+\.)*(param|shared|local|const)\b")  # With none, an address is generic.
_END = re.compile(r"(ret|exit)\b")


def problem_before_wait(entry: Entry) -> str | None:
    """What some path does too early, if any does."""
    pending, seen = [0], set()
    while pending:
        number = pending.pop()
        if number in seen:
            continue
        seen.add(number)
        if number == len(entry.statements):
            return "it can end before any `griddepcontrol.wait`"
        statement = entry.statements[number]
        if _ACCESS.match(statement.opcode) and not _OWN_SPACE.match(statement.opcode):
            return f"{statement} can touch global memory before any `griddepcontrol.wait`"
        if _END.match(statement.opcode):
            return f"it can end at {statement}, before any `griddepcontrol.wait`"
        targets = _jump_targets(statement)
        pending += targets
        if statement.guard or not (targets or statement.opcode == "griddepcontrol.wait"):
            pending.append(number + 1)
    return None


def _jump_targets(statement: Statement) -> list[int]:
    scope = statement.scope
    if statement.opcode.startswith("bra"):
        labels = statement.operands
    elif statement.opcode.startswith("brx"):
        labels = scope.table(statement.operands[-1]) or []
    else:
        return []
    return [next(outer.labels[label] for outer in scope.outwards() if label in outer.labels) for label in labels]
