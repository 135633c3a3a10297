"""Where CPU tensors run: the simulator, or the reference interpreter."""

import math
import warnings
from collections.abc import Callable
from functools import cache

from turnout.dsl.errors import ArgumentError
from turnout.dsl.interpreter import interpret
from turnout.dsl.ir.host import HostProgram
from turnout.dsl.ir.statements import Program, Tiles, each, stored_tensors, walk
from turnout.runtime.arguments import Call
from turnout.runtime.formulas import evaluate
from turnout.runtime.launch_context import Host
from turnout.runtime.limits import MAX_EXTENT
from turnout.runtime.replay import Run
from turnout.runtime.strides import check_writable
from turnout.runtime.tensors import as_array


@cache
def simulated(capability: int) -> Host:
    """The launch context of a simulated card. A process has one for each capability."""
    from turnout.sim import Simulator  # A process that has a card never needs it.

    _say_once()
    return Host(Simulator(capability))


@cache
def _say_once() -> None:
    warnings.warn(
        "Turnout runs CPU tensors on its PTX simulator, which is slow and meant for tests. "
        "TURNOUT_BACKEND=reference runs them in NumPy instead",
        stacklevel=2,
    )


def requirements(program: Program) -> Callable[[Call], object]:
    """Refuses what a compiled variant would: a failed requirement, an overflow, or too many work items."""
    arithmetic = [stmt for stmt in program.body if not isinstance(stmt, Tiles)]
    launches = each(Tiles, program.body)
    formulas = HostProgram(arithmetic, [value for stmt in walk(launches) for value in stmt.reads])
    extents = [formulas.formula(extent) for launch in launches for extent in launch.extents]

    def check(call: Call) -> None:
        found = iter(evaluate(formulas.steps, extents, call.inputs))
        for launch in launches:
            if math.prod(max(next(found), 0) for _ in launch.extents) > MAX_EXTENT:
                raise ArgumentError(f"a launch has at most {MAX_EXTENT:,} work items")

    return check


def interpreted(
    program: Program, call: Call, backward: bool = False, max_trips: int | None = None
) -> tuple[Run, set[str]]:
    """What runs a call in the reference interpreter, and the tensors that it writes."""
    written = {tensor.name for tensor in stored_tensors(program.body)}
    for name in written:
        check_writable(name, call.tensors[name])
    requirements(program)(call)

    def run(addresses: tuple[int, ...]) -> None:
        given = dict(zip(call.given, addresses))
        arrays = {name: as_array(geometry, given.get(name, 0)) for name, geometry in call.tensors.items()}
        interpret(program, arrays | call.scalars, backward, max_trips)

    return run, written
