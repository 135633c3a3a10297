"""Run-time control flow. Python's own `if`, `for` and functions are the compile-time language."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from turnout.dsl.dtypes import I32_RANGE, boolean, i32
from turnout.dsl.errors import KernelError, RuledOut
from turnout.dsl.ir.expressions import TRUE, ZERO, Expr, Value, as_expr, mistake
from turnout.dsl.ir.printer import show_block
from turnout.dsl.ir.statements import Assign, Block, Declare, Loop, Region, Require, Tiles, When, each, walk, writes
from turnout.dsl.schedule import Schedule
from turnout.dsl.tracing.builder import builder, error, here
from turnout.dsl.tracing.exits import Exit, Retest, without_exits
from turnout.dsl.tracing.operands import scalar, static_condition
from turnout.dsl.tracing.python_state import PythonState
from turnout.dsl.tracing.tiles import Index, Tile

_ANYWAY = "Python would change it whatever the condition"
_MAY_NOT_RUN = "Python would change it even if the loop made no trip"
_RECORDED_ONCE = "a run-time loop is recorded once, for all its trips"


def tiles(
    *extents: Index, interleave: Index = 1, spare: Index = 0, schedule: Schedule | None = None
) -> Iterator[tuple[Tile, ...]]:
    """One launch of a grid of blocks. Its body is what a block does for one work item, whose coordinates it yields.

        for i, j in tn.tiles(tn.cdiv(m, 128), tn.cdiv(n, 128)):
            ...

    The coordinates are what `blockIdx` is to CUDA and `program_id` to Triton, and the first runs fastest. Work items
    run in no fixed order. Under a persistent schedule, one block takes many. A kernel may have several launches, which
    run one after another.

    With `interleave=n`, n values of the later coordinates walk the first one together, so that they share the L2 cache.
    A persistent launch leaves `spare` multiprocessors free. `schedule` replaces the kernel's, for this launch.
    """
    if builder().in_launch:
        raise error("tn.tiles starts a launch, so it cannot be nested; use tn.loop inside one")
    if not extents:
        raise error("tn.tiles needs at least one extent")
    if not isinstance(schedule, Schedule | None):
        raise error(f"the schedule of tn.tiles must be a tn.Schedule, not {schedule!r}")
    counts = tuple(scalar(extent, i32, "an extent of tn.tiles") for extent in extents)
    coordinates = tuple(Value("", i32) for _ in extents)
    region = Tiles(coordinates, counts, scalar(interleave, i32, "interleave"), scalar(spare, i32, "spare"), schedule)
    return _traced_twice(region, tuple(map(Tile, coordinates)))


def loop(start: Index, stop: Index | None = None, /, *, reverse: bool = False) -> Iterator[Tile]:
    """A `range` whose bounds may be known only at run time. With `reverse`, the same indices come last first.

        total = tn.var(tn.zeros(64))
        for i in tn.loop(count):
            total += tn.load(x[i])

    The body is recorded once, for all trips, so only a `tn.var` carries a value from one trip to the next. To leave
    early there are `tn.break_if` and `tn.continue_if`. Python's own `range` unrolls instead.
    """
    bounds = (0, start) if stop is None else (start, stop)
    first, end = (scalar(bound, i32, "a bound of tn.loop") for bound in bounds)
    index = Value("", i32)
    return _traced_twice(Loop(index, first, end, bool(reverse)), Tile(index))


def while_loop(condition: Callable[[], Tile | bool]) -> Iterator[Tile]:
    """A loop that runs while a function gives true. It yields the number of each trip, and makes 2^31 - 1 at most.

        n = tn.var(start)
        for _ in tn.while_loop(lambda: n > 1):
            n //= 2

    The condition is a function because it is worked out again before each trip, from the variables that it reads.
    """
    if not callable(condition):
        raise error(f"tn.while_loop takes a function, as in tn.while_loop(lambda: n > 0), not {condition!r}")
    trace, running, trip = builder(), Value("running", boolean, mutable=True), Value("", i32)

    def test() -> None:
        trace.emit(Assign(running, _condition(condition(), "tn.while_loop")))

    trace.emit(Declare(running))
    test()
    for _ in _traced_twice(Loop(trip, ZERO, as_expr(I32_RANGE[-1]), condition=running), None):
        yield Tile(trip)
        scope = trace.open(Retest(source=here()))
        test()
        trace.close(scope)
        trace.emit(Retest(body=scope.block))


def break_if(condition: Tile | bool) -> None:
    """Leaves the innermost `tn.loop` or `tn.while_loop`, if a scalar of boolean is true."""
    if not any(isinstance(scope.region, Loop) for scope in builder().scopes):
        raise error("tn.break_if must stand in a tn.loop or a tn.while_loop; to leave a work item, use tn.return_if")
    builder().emit(Exit(_condition(condition, "tn.break_if"), "loop"))


def continue_if(condition: Tile | bool) -> None:
    """Skips the rest of this trip of the innermost run-time loop, or of `tn.tiles`, if a scalar of boolean is true."""
    builder().emit(Exit(_condition(condition, "tn.continue_if"), "trip"))


def return_if(condition: Tile | bool) -> None:
    """Skips the rest of this work item, from within any loops, if a scalar of boolean is true."""
    builder().emit(Exit(_condition(condition, "tn.return_if"), "item"))


def _condition(condition: Tile | bool, of: str) -> Expr:
    if type(condition) is int:
        static_condition(condition, of)
    return scalar(condition, boolean, f"the condition of {of}")


def _traced_twice(region: Region, item: object) -> Iterator[Any]:
    """Runs the body once to record it, and once more to catch Python state that leaks from trip to trip."""
    trace = builder()
    located = trace.located(region)
    assert isinstance(located, Region)
    number = trace.doubts.number_block()
    before = PythonState() if trace.watches_python else None
    first = last = trace.open(located)
    yield item
    trace.close(first)
    if not trace.retracing:
        between = PythonState()
        trace.doubts.next_number = number  # The same blocks come again.
        last = trace.open(located, retraces=writes(first.block))
        yield item
        trace.close(last)
        if _canonical(first.block) != _canonical(last.block):
            # If a block inside the loop changed Python's state, its error is the more exact.
            inner = [refusal for block, refusal in trace.doubts.refusals.items() if block > number]
            raise inner[0] if inner else _differs(located)
        between.refuse_counting(last, _RECORDED_ONCE)
    whole = located.but(body=first.block)
    if before and not _always_runs(whole):
        before.doubt_changes(last, number, _MAY_NOT_RUN)
    trace.emit(without_exits(whole) if isinstance(whole, Tiles) else whole)


def _always_runs(region: Region) -> bool:
    """Whether some trip or work item is sure to reach the end of the body."""
    if each(Exit, region.body):
        return False
    if isinstance(region, Loop):
        return region.condition is None and (region.start < region.stop) == TRUE
    return isinstance(region, Tiles) and all((extent > 0) == TRUE for extent in region.extents)


def _differs(region: Region) -> KernelError:
    return mistake(
        region.source,
        "this loop's body changes a Python value that its next trip reads, but a run-time loop is recorded once. "
        "Make that value a tn.var before the loop, or unroll with Python's `range`",
    )


def _canonical(block: Block) -> tuple[str, list[Value]]:
    """The body's text with no names, and the outer values that it reads, in order."""
    own = {value for stmt in walk(block) for value in stmt.defines}
    return show_block(block, named=False), [value for stmt in walk(block) for value in stmt.reads if value not in own]


@contextmanager
def when(condition: Tile | bool, *, split: bool = False) -> Iterator[None]:
    """A run-time `if`: `with tn.when(condition):` runs its block if a scalar of boolean is true.

    All threads of a block go the same way. To choose for each element, use `tn.where`. Only a `tn.var` or a store
    carries a result out of the block.

    With `split`, the condition compares a loop's index with fixed bounds, and the loop is compiled once for each
    interval between them, with no branch in it. That is how attention masks only the blocks on the diagonal.
    """
    trace = builder()
    region = trace.located(When(_condition(condition, "tn.when"), bool(split)))
    assert isinstance(region, When)
    number = trace.doubts.number_block()
    # A branch that is statically taken is plain Python.
    before = PythonState(with_globals=True) if trace.watches_python and region.condition != TRUE else None
    scope = trace.open(region)
    yield
    trace.close(scope)
    if before:
        before.refuse_jump()
        before.doubt_changes(scope, number, _ANYWAY)
    trace.emit(region.but(body=scope.block))


@contextmanager
def stage(name: str) -> Iterator[None]:
    """Names a part of a loop's body, so that a schedule can run it earlier or later than the others.

        with tn.stage("scores"):
            scores = q @ tn.load(k_tiles[j, 0]).T

    A stage changes no result. Stages do not nest.
    """
    trace = builder()
    if trace.stage is not None:
        raise error(f"stage {name!r} is inside stage {trace.stage!r}; stages do not nest")
    trace.stage = name
    yield
    trace.stage = None


def require(condition: Tile | bool, message: str) -> None:
    """States what a kernel needs of its arguments, or of its axes.

    A condition on sizes and scalars is checked on the host at each call, which raises a `tn.ArgumentError` with
    `message` if it is false. The compiler assumes it, so `n % 8 == 0` or `n <= 1024` can make the code shorter.

    A static condition that is false raises `tn.RuledOut`: there is no variant for these values of the axes.
    """
    if not isinstance(condition, Tile):
        if not static_condition(condition, "tn.require"):
            raise RuledOut(f"{message} ({here()})")
    elif builder().in_launch:
        raise error("tn.require is checked on the host, so it must stand outside the tn.tiles loop")
    else:
        builder().emit(Require(scalar(condition, boolean, "the condition of tn.require"), str(message)))
