"""Finds Python that would depend on a run-time condition.

The body of a branch or a loop runs while it is recorded, whatever its condition or its count of trips will be. So a
Python variable that it rebinds, a list that it changes and a `continue` would all take effect every time.
"""

import ctypes
import sys
from collections.abc import Iterator
from functools import partial
from types import FrameType
from typing import NamedTuple

from turnout.dsl.errors import KernelError
from turnout.dsl.ir.expressions import Source, mistake
from turnout.dsl.tracing.builder import Scope, Traced, builder, users_frames
from turnout.dsl.tracing.bytecode import Position
from turnout.dsl.tracing.doubts import Undo
from turnout.dsl.tracing.snapshots import MISSING, PLAIN, Snapshot, same

_WAY_OUT = "Make it a tn.var before the block and change it with .set(), or choose with tn.where"


class _Change(NamedTuple):
    """A variable, an item or an attribute that holds something else than it did."""

    path: str
    old: object
    new: object
    undo: Undo | None  # None if it cannot be taken back, as an iterator's step cannot
    line: Source | None = None


class _Contents:
    """A snapshot that can put back what has changed."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot, self.undos = snapshot, snapshot.restorers()

    def changes(self) -> list[_Change]:
        found = self.snapshot.changes()
        return [_Change(place.path, place.value, new, self.undos.get(id(place.holder))) for place, new in found]


class _FrameState:
    """One running function's variables, and what they can reach."""

    def __init__(self, frame: FrameType) -> None:
        self.frame, self.position = frame, Position(frame)
        # A free variable belongs to an outer function, and is watched there.
        self.variables = {name: held for name, held in frame.f_locals.items() if name not in frame.f_code.co_freevars}
        self.contents = {
            name: _Contents(Snapshot({name: held}, within=builder().outside))
            for name, held in self.variables.items()
            if not isinstance(held, (*PLAIN, Traced))
        }

    def rebound(self) -> Iterator[_Change]:
        """The variables that have been assigned since."""
        now = dict(self.frame.f_locals)
        for name, old in self.variables.items():
            new = now.get(name, MISSING)
            if not _same_value(old, new):
                line = self.position.line_that_assigns(name)
                source = Source(self.frame.f_code.co_filename, line) if line else None
                yield _Change(name, old, new, partial(_assign, self.frame, name, old), source)

    def mutated(self) -> Iterator[_Change]:
        """The changes made since within the lists, dicts and objects that the variables hold.

        An object may be read again under another name. So a change that can be undone always counts, and a second
        trace judges it. Any other counts only if its variable is read later.
        """
        for name, contents in self.contents.items():
            yield from (change for change in contents.changes() if change.undo or self.reads_later(name))

    def reads_later(self, name: str) -> bool:
        return Position(self.frame).reads_later(name)


class PythonState:
    """The kernel's Python variables, and what they hold, at one point of its trace."""

    def __init__(self, with_globals: bool = False) -> None:
        self.frames = [_FrameState(frame) for frame in users_frames()]
        self.outside = _Contents(Snapshot(builder().outside.roots if with_globals else {}))

    def refuse_jump(self) -> None:
        """Refuses a `break`, `continue` or `return` that is leaving the `with` block that started here."""
        for state in self._still_running():
            now = Position(state.frame)
            if now.offset == state.position.offset:
                continue
            line = now.line_that_jumped(state.position)
            if line:
                raise mistake(
                    Source(now.code.co_filename, line),
                    "`continue`, `break` and `return` cannot leave a tn.when: Python would take them whatever the "
                    "condition. Use tn.continue_if, tn.break_if or tn.return_if, or choose a value with tn.where",
                )

    def doubt_changes(self, scope: Scope, number: int, reason: str) -> None:
        """Reports what has changed within this block, and may be read after it."""
        own: list[_Change] = []
        for state in self._still_running():
            own += [change for change in state.rebound() if state.reads_later(change.path)]
            own += state.mutated()
        outside = self.outside.changes()
        changes = [change for change in own if not _is_caught_by_scope(change, scope)] + outside
        for change in changes:
            if change.undo is None:
                raise _refusal(change, scope, reason)
        if changes:
            undos = [change.undo for change in changes if change.undo]
            lasting = [change.undo for change in outside if change.undo]
            builder().doubts.add(number, _refusal(changes[0], scope, reason), undos, lasting)

    def refuse_counting(self, scope: Scope, reason: str) -> None:
        """Refuses a number that a loop's second recording has left otherwise than its first.

        Each recording makes its own views, lists and functions, so only numbers can be compared.
        """
        for state in self._still_running():
            read = [each for name, held in state.contents.items() if state.reads_later(name) for each in held.changes()]
            for change in (*state.rebound(), *read):
                if isinstance(change.new, PLAIN):
                    raise _refusal(change, scope, reason)

    def _still_running(self) -> list[_FrameState]:
        running = users_frames()
        return [state for state in self.frames if state.frame in running]


def _assign(frame: FrameType, name: str, value: object) -> None:
    frame.f_locals[name] = value
    if sys.version_info < (3, 13):  # There `f_locals` is a copy, which debuggers write back like this.
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


def _same_value(old: object, new: object) -> bool:
    return old.value is new.value if isinstance(old, Traced) and isinstance(new, Traced) else same(old, new)


def _is_caught_by_scope(change: _Change, scope: Scope) -> bool:
    """A tile from within the block is refused wherever it is used after it. Only `is None` could get past that."""
    return isinstance(change.new, Traced) and change.new.value in scope.values and change.old is not None


def _refusal(change: _Change, scope: Scope, reason: str) -> KernelError:
    assert scope.region is not None
    block = scope.region.source
    where = f"inside the block that starts at {block}" if change.line else "inside this block"
    return mistake(change.line or block, f"`{change.path}` is changed {where}, but {reason}. {_WAY_OUT}")
