"""The state of one trace: where statements go, what is in scope, and which of the user's lines is running."""

import itertools
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType

from turnout.dsl.errors import Error, KernelError, LayoutError
from turnout.dsl.ir.expressions import Expr, Source, Value, mistake
from turnout.dsl.ir.statements import Assign, Block, Loop, Region, Require, Stmt, Tiles, When
from turnout.dsl.tracing.arithmetic import Arithmetic
from turnout.dsl.tracing.doubts import Doubts
from turnout.dsl.tracing.habits import our_spelling
from turnout.dsl.tracing.snapshots import Snapshot

MAX_STATEMENTS = 50_000
# The emitted code is Python too, which nests 20 loops and 100 blocks. Lowering adds some of each.
MAX_NESTED_LOOPS, MAX_NESTED_BLOCKS = 16, 32

_active: ContextVar["Builder | None"] = ContextVar("builder", default=None)


@dataclass
class Scope:
    """The body of a launch, a loop or a branch while it is recorded. The kernel's top level has no region."""

    region: Region | None
    block: Block = field(default_factory=list)
    values: set[Value] = field(default_factory=set)
    retraces: set[Value] | None = None  # When a body is traced again: what the first pass defined.


def _is_users(frame: FrameType) -> bool:
    return not frame.f_globals.get("__name__", "").startswith(("turnout.dsl.", "contextlib", "triton."))


def _user_frame() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back and not _is_users(frame):
        frame = frame.f_back
    return frame


def users_frames() -> list[FrameType]:
    """The running functions that are the user's, from the kernel's own inward, so that its names come first."""
    outward = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    traced = itertools.takewhile(lambda frame: frame.f_globals.get("__name__") != "turnout.dsl.definition", outward)
    return [frame for frame in traced if _is_users(frame)][::-1]


def _raised_at(fault: Exception) -> Source:
    """The innermost of the user's lines that an exception has come through."""
    lines = [(frame, line) for frame, line in traceback.walk_tb(fault.__traceback__) if _is_users(frame)]
    frame, line = lines[-1]
    return Source(frame.f_code.co_filename, line)


def here() -> Source:
    """The user's line that is running."""
    frame = _user_frame()
    return Source(frame.f_code.co_filename, frame.f_lineno)


def error(message: str) -> KernelError:
    """An error to raise, which points at the user's line that is running."""
    return mistake(here(), message)


def builder() -> "Builder":
    """That of the trace in progress."""
    active = _active.get()
    if active is None:
        raise error("this works only inside a kernel, while it is traced")
    return active


def name_of(value: Expr) -> str:
    """For a message: the kernel's name for a value, in backquotes, or nothing."""
    active = _active.get()
    name = active.name_of(value) if active and isinstance(value, Value) else ""
    return name and f"`{name}`"


class Traced:
    """What a kernel holds in place of a run-time value."""

    value: Value

    def read(self) -> Value:
        """The value as it is at this point of the trace."""
        return self.value


class Builder:
    """Collects the statements of one trace. The language's functions find it with `builder()`."""

    def __init__(self, outside: Snapshot, doubts: Doubts) -> None:
        self.doubts = doubts
        self.outside = outside  # the globals and closures that the kernel can reach
        self.scopes = [Scope(None)]
        self.stage: str | None = None
        self.made_at: dict[Value, tuple[Source | None, Region | None]] = {}
        self.names: dict[str, set[Value]] = {}  # what each of the user's variables has held
        self.frame: FrameType | None = None  # where names were last read
        self.arithmetic = Arithmetic()

    @contextmanager
    def active(self) -> Iterator[Block]:
        """Makes this the builder of the trace in progress, and gives the block that the kernel's statements go to."""
        token = _active.set(self)
        try:
            yield self.scopes[0].block
        except LayoutError as fault:
            # The layout algebra knows nothing of traces, so its errors get the user's line here.
            raise mistake(_raised_at(fault), str(fault)) from None
        except (AttributeError, NameError, TypeError, ValueError) as fault:
            if isinstance(fault, Error) or not (advice := our_spelling(fault, _raised_at(fault).text)):
                raise
            raise mistake(_raised_at(fault), advice) from None
        finally:
            _active.reset(token)
        if len(self.scopes) > 1:
            raise self._left_early()

    @property
    def in_launch(self) -> bool:
        return len(self.scopes) > 1

    @property
    def retracing(self) -> bool:
        return any(scope.retraces is not None for scope in self.scopes)

    @property
    def watches_python(self) -> bool:
        """A loop's second recording repeats the first one's blocks, so it is watched only to undo their changes."""
        return not self.retracing or bool(self.doubts.skipped)

    def emit(self, stmt: Stmt) -> None:
        """Appends a statement at the user's current line."""
        self.append(self.located(stmt))

    def append(self, stmt: Stmt) -> None:
        """Appends a statement as it is, with no check."""
        scope = self.scopes[-1]
        scope.block.append(stmt)
        self.arithmetic.note(stmt)
        if not isinstance(stmt, Region):
            self._define(stmt, scope)

    def located(self, stmt: Stmt) -> Stmt:
        """Checks that a statement may stand here, and gives it the user's line and the current stage."""
        frame = self.learn_names()
        stmt = stmt.but(source=stmt.source or Source(frame.f_code.co_filename, frame.f_lineno), stage=self.stage)
        for value in (*stmt.reads, *(value for value in stmt.writes if value not in stmt.defines)):
            if not any(value in scope.values for scope in self.scopes):
                raise self._out_of_scope(value)
        on_host = isinstance(stmt, Require | Tiles) or (isinstance(stmt, Assign) and not stmt.target.shape)
        if not (self.in_launch or on_host):
            raise error("this must be inside a `for ... in tn.tiles(...)` loop; outside one, only scalars are computed")
        if len(self.made_at) > MAX_STATEMENTS:
            raise error(f"the kernel unrolls to more than {MAX_STATEMENTS} operations; use tn.loop for long loops")
        return stmt

    def open(self, region: Region, retraces: set[Value] | None = None) -> Scope:
        """Starts the body of a region. Statements go there until `close`, and the caller then emits the region."""
        scope = Scope(region, retraces=retraces)
        self.scopes.append(scope)
        self.arithmetic.note(region)
        if sum(isinstance(each.region, Loop) for each in self.scopes) > MAX_NESTED_LOOPS:
            raise error(f"tn.loop nests {MAX_NESTED_LOOPS} deep at most; join two loops into one, with // and %")
        if sum(isinstance(each.region, Loop | When) for each in self.scopes) > MAX_NESTED_BLOCKS:
            raise error(f"tn.loop and tn.when nest {MAX_NESTED_BLOCKS} deep at most; join two conditions with &")
        self._define(region, scope)
        return scope

    def close(self, scope: Scope) -> None:
        self.learn_names()
        if self.scopes[-1] is not scope:
            raise self._left_early()
        self.scopes.pop()

    def learn_names(self) -> FrameType:
        """Names values after the user's variables, for messages, emitted code and stated layouts. Gives their frame."""
        frame, last = _user_frame(), self.frame
        self.frame = frame
        frames = [frame] if frame is last else users_frames()  # A caller's variables rest while its helper runs.
        for each in frames:
            for name, held in each.f_locals.items():
                if isinstance(held, Traced):
                    held.value.name = held.value.name or name
                    self.names.setdefault(name, set()).add(held.value)
                elif name == "self":
                    self._name_variables_of(held)
        return frame

    def name_of(self, value: Value) -> str:
        """What the kernel calls a value, or the variable that it was read from. It is empty if nothing holds it."""
        self.learn_names()
        read_from = self.arithmetic.variables.get(value)
        return value.name or (read_from.name if read_from else "")

    def _name_variables_of(self, helper: object) -> None:
        """A helper class keeps its state in attributes, as in `self.total = tn.var(0)`. Those name it too."""
        for name, held in getattr(helper, "__dict__", {}).items():
            if isinstance(held, Traced) and held.value.mutable:
                held.value.name = held.value.name or name
                self.names.setdefault(name, set()).add(held.value)

    def _define(self, stmt: Stmt, scope: Scope) -> None:
        scope.values.update(stmt.defines)
        self.made_at.update(dict.fromkeys(stmt.defines, (stmt.source, scope.region)))

    def _left_early(self) -> KernelError:
        region = self.scopes[-1].region
        assert region is not None
        if isinstance(region, When):
            return mistake(region.source, "a tn.when cannot be left by an exception, or from within a generator")
        return mistake(region.source, "a run-time loop cannot be left by `break` or `return`; use tn.break_if")

    def _out_of_scope(self, value: Value) -> KernelError:
        what = f"`{value.name}`" if value.name else "a value"
        if value not in self.made_at:
            return error(f"{what} belongs to another trace; do not keep traced values between calls")
        source, region = self.made_at[value]
        assert region is not None
        if any(value in (scope.retraces or ()) for scope in self.scopes):
            return error(
                f"{what} is rebound at {source} and read on the next trip, but a Python variable does not carry "
                "between trips of a run-time loop. Make the name that the next trip reads a tn.var before the loop, "
                "and change it with .set() or +="
            )
        return error(
            f"{what} was made at {source}, inside the block that starts at {region.source}, and does not exist "
            "after it. Make it a tn.var before that block, and change it with .set() or +="
        )
