"""Refuses Python that would depend on a run-time condition.

The body of a branch or a loop runs while it is recorded, whatever its condition or its count of trips will be. So a
Python variable that it rebinds, a list that it changes and a `continue` would all take effect every time.
"""

from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

from turnout.dsl.errors import KernelError
from turnout.dsl.ir.expressions import Source, mistake
from turnout.dsl.snapshots import MISSING, PLAIN, Snapshot, same
from turnout.dsl.tracing.builder import Scope, Traced, builder, users_frames
from turnout.dsl.tracing.bytecode import Position

_WAY_OUT = "Make it a tn.var before the block and change it with .set(), or choose with tn.where"


class _Change(NamedTuple):
    path: str
    old: object
    new: object
    line: Source | None  # if it is known


class _FrameState:
    def __init__(self, frame: FrameType, outside: Snapshot) -> None:
        self.frame, self.position = frame, Position(frame)
        # A free variable belongs to an outer function, and is watched there.
        self.variables = {name: held for name, held in frame.f_locals.items() if name not in frame.f_code.co_freevars}
        self.contents = {
            name: Snapshot({name: held}, within=outside)
            for name, held in self.variables.items()
            if not isinstance(held, (*PLAIN, Traced))
        }

    def rebound(self) -> Iterator[_Change]:
        now = self.frame.f_locals
        for name, old in self.variables.items():
            if not _same_value(old, new := now.get(name, MISSING)):
                line = self.position.line_that_assigns(name)
                yield _Change(name, old, new, Source(self.frame.f_code.co_filename, line) if line else None)

    def mutated(self) -> Iterator[_Change]:
        """Within what the function reads later."""
        for name, contents in self.contents.items():
            changes = [_Change(place.path, place.value, new, None) for place, new in contents.changes()]
            if changes and self.reads_later(name):
                yield from changes

    def reads_later(self, name: str) -> bool:
        return Position(self.frame).reads_later(name)


class PythonState:
    """The kernel's Python variables, and what they hold, at one point of its trace."""

    def __init__(self) -> None:
        self.frames = [_FrameState(frame, builder().outside) for frame in users_frames()]

    def jump_out(self) -> KernelError | None:
        """A `break`, `continue` or `return` that is leaving the `with` block that started here."""
        for state in self._still_running():
            now = Position(state.frame)
            if now.offset != state.position.offset and (line := now.line_that_jumped(state.position)):
                return mistake(
                    Source(now.code.co_filename, line),
                    "`continue`, `break` and `return` cannot leave a tn.when: Python would take them whatever the "
                    "condition. Put the statements that this skips under `with tn.when(~condition)`, or choose a "
                    "value with tn.where",
                )
        return None

    def change_that_lasts(self, scope: Scope, reason: str) -> KernelError | None:
        """Something that has changed within this scope, and that the kernel reads after it."""
        for state in self._still_running():
            rebound = [change for change in state.rebound() if state.reads_later(change.path)]
            for change in (*rebound, *state.mutated()):
                if not _is_caught_by_scope(change, scope):
                    return _refusal(change, scope, reason)
        return None

    def change_between_trips(self, scope: Scope, reason: str) -> KernelError | None:
        """Like a counter, something that a loop's second recording has left otherwise than its first."""
        for state in self._still_running():
            # Each recording makes its own views, lists and functions. Only its numbers can be compared.
            numbers = [change for change in state.rebound() if isinstance(change.new, PLAIN) and change.path != "_"]
            for change in (*numbers, *state.mutated()):
                if isinstance(change.new, PLAIN):
                    return _refusal(change, scope, reason)
        return None

    def _still_running(self) -> list[_FrameState]:
        running = users_frames()
        return [state for state in self.frames if state.frame in running]


class OutsideState:
    """The globals and closures that the kernel can reach, at the start of a branch."""

    def __init__(self) -> None:
        # A container that only grows is taken for a log or a cache.
        self.places = [(place, place.read()) for place in builder().outside.places if not place.is_size]

    def change(self, scope: Scope, reason: str) -> KernelError | None:
        for place, old in self.places:
            if not same(old, new := place.read()):
                return _refusal(_Change(place.path, old, new, None), scope, reason)
        return None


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
