"""Named barriers, the cluster barrier, fences, and the trading of registers between warpgroups."""

from collections.abc import Callable, Generator
from typing import NoReturn

from turnout.sim.faults import Fault
from turnout.sim.isa.forms import Form, Kind, Spelling, instruction, nothing
from turnout.sim.isa.ordering import fence
from turnout.sim.machine.barriers import PAUSE, Wait
from turnout.sim.machine.state import NAMED_BARRIERS, Warp
from turnout.sim.machine.warpgroup import WARPS
from turnout.sim.numerics.dtypes import Array
from turnout.sim.races.clocks import FENCED

_REDUCTIONS: dict[str, Callable[[list[bool]], int]] = {"popc": sum, "and": all, "or": any}


def uniform(values: Array, what: str) -> int:
    """The value that every active lane holds."""
    packed = values.tobytes()
    if packed != packed[: values.itemsize] * len(values):
        raise Fault(f"the lanes of the warp disagree on {what}")
    return int(values.item(0))


@instruction("bar", "barrier")
def _barrier(spelling: Spelling) -> Form:
    spelling.flag("cta")
    spelling.flag("aligned")
    mode = spelling.one_of("sync", "arrive", "red")
    reduction = _REDUCTIONS[spelling.one_of(*_REDUCTIONS)] if mode == "red" else None
    counted = len(spelling.shapes) == (4 if reduction else 2)

    def action(warp: Warp, numbers: Array, *rest: Array) -> Generator[Wait, None, int | None]:
        number = uniform(numbers, "the barrier's number")
        if number >= NAMED_BARRIERS:
            raise Fault(f"there is no barrier {number}: they are 0 to {NAMED_BARRIERS - 1}")
        barrier = warp.block.barriers[number]
        current = barrier.arrive(warp.index, uniform(rest[0], "the count of threads") if counted else None)
        if warp.races:
            current.time = warp.clock.publish(current.time)
        if reduction:
            current.votes += rest[-1].tolist()
        if mode == "arrive":
            if current.done:
                yield PAUSE
        elif not current.done:
            yield Wait(lambda: current.done, barrier.describe)
        if warp.races and mode != "arrive":
            warp.clock.acquire(current.time)
        return reduction(current.votes) if reduction else None

    signature = "u32 u32" if counted else "u32"
    if reduction:
        signature = f"={spelling.one_of('u32', 'pred')} {signature} pred"
    return Form(action, signature, Kind.BLOCKING, aligned=True)


@instruction("barrier.cluster.arrive")
def _cluster_arrive(spelling: Spelling) -> Form:
    releases = spelling.option("release", "relaxed") != "relaxed"
    spelling.flag("aligned")

    def action(warp: Warp) -> None:
        if warp.cluster_round:
            raise Fault("the warp arrives twice at the cluster barrier with no wait between")
        warp.cluster_round = current = warp.block.cluster.barrier.arrive(warp.cluster_index)
        if warp.races:
            current.time = warp.clock.publish(current.time, releases)

    return Form(action, "", Kind.ORDERED, aligned=True)


@instruction("barrier.cluster.wait")
def _cluster_wait(spelling: Spelling) -> Form:
    spelling.flag("acquire")
    spelling.flag("aligned")

    def action(warp: Warp) -> Generator[Wait, None, None]:
        current, warp.cluster_round = warp.cluster_round, None
        if not current:
            raise Fault("the warp waits at the cluster barrier without having arrived")
        if not current.done:
            yield Wait(lambda: current.done, warp.block.cluster.barrier.describe)
        if warp.races:
            warp.clock.acquire(current.time)

    return Form(action, "", Kind.BLOCKING, aligned=True)


@instruction("fence", "membar")
def _fence(spelling: Spelling) -> Form:
    if not spelling.flag("proxy"):
        return fence(spelling)
    proxy, space = spelling.one_of("async", "alias"), spelling.option("global", "shared::cta", "shared::cluster")
    spaces = [name for name in FENCED if proxy == "async" and (space or name).startswith(name)]
    return Form(lambda warp: warp.races and warp.clock.fence(spaces), "", Kind.ORDERED)


@instruction("nanosleep")
def _nanosleep(spelling: Spelling) -> Form:
    spelling.require("u32")
    return Form(nothing, "u32", Kind.ORDERED)


@instruction("griddepcontrol")
def _griddepcontrol(spelling: Spelling) -> Form:
    """Launches run one at a time here. `loading/dependent_launch.py` checks where the wait stands."""
    spelling.one_of("wait", "launch_dependents")
    return Form(nothing, "", Kind.ORDERED)


@instruction("trap")
def _trap(spelling: Spelling) -> Form:
    def action(warp: Warp) -> NoReturn:
        raise Fault(f"lane {warp.lanes[0]} trapped")

    return Form(action, "", Kind.ORDERED)


@instruction("setmaxnreg")
def _setmaxnreg(spelling: Spelling) -> Form:
    spelling.require("sync", "aligned", "u32")
    increase, count = spelling.one_of("inc", "dec") == "inc", spelling.literal(0)
    if count % 8 or not 24 <= count <= 256:
        raise Fault("the count of registers must be a multiple of 8 from 24 to 256")

    def action(warp: Warp) -> Generator[Wait, None, None]:
        _join_request(warp)
        block, change = warp.block, count - warp.registers
        if change < 0 if increase else change > 0:
            raise Fault(
                f"the warp has {warp.registers} registers, so this would {'lower' if increase else 'raise'} them"
            )
        if change > block.spare_registers:
            yield Wait(
                lambda: change <= block.spare_registers,
                lambda: f"{change} more registers a thread, of which its block has given up {block.spare_registers}",
            )
        block.spare_registers -= change
        warp.registers = count

    return Form(action, "#", Kind.BLOCKING, aligned=True)


def _join_request(warp: Warp) -> None:
    requests, number = warp.group.register_requests, warp.register_requests
    first = warp.index // WARPS * WARPS
    if any(other.register_requests < number for other in warp.block.warps[first : first + WARPS]):
        raise Fault("the warpgroup has not synchronised since its last `setmaxnreg`")
    if number == len(requests):
        requests.append(warp.statement)
    if (requests[number].opcode, requests[number].operands) != (warp.statement.opcode, warp.statement.operands):
        raise Fault(f"another warp of the warpgroup ran {requests[number]} instead")
    warp.register_requests += 1
