"""Runs one warp until it blocks.

Lanes that a branch parts become separate paths. The path that is earliest in the program runs first, so paths meet
again where their branches join. A path that reaches a barrier or a warp-wide instruction waits for the others.
"""

import numpy as np

from turnout.sim.faults import Fault
from turnout.sim.loading.program import EXIT, Node, Program
from turnout.sim.machine.barriers import PAUSE, Wait
from turnout.sim.machine.lanes import lane_numbers, lane_set, runs
from turnout.sim.machine.state import Path, Warp

# Any loop may be polling memory with plain loads, so after this many trips it steps aside until nothing else can run.
_PATIENCE = 256
_POLLING = Wait(lambda: False, lambda: "a value in memory to change, in a loop that makes no progress", expires=True)


def runnable(warp: Warp) -> Path | None:
    for path in warp.paths:
        if path.wait is None or path.wait.ready():
            return path
    return None


def run(program: Program, warp: Warp, path: Path | None, briefly: bool) -> bool:
    """Starts with `path`, and `briefly` stops after one barrier. Returns whether it only lets others go first."""
    nodes = program.nodes
    while path:
        node, path.wait, warp.active = nodes[path.node], None, path.lanes
        if not path.task:
            if node.members is not None and path.lanes != warp.live and _absent(program, warp, path):
                path.wait = _rejoin(program, warp, path)
            else:
                if warp.meter:
                    warp.meter.visit(warp.cluster_index, path.node, len(node.closures))
                for closure in node.closures:
                    closure(warp)
                if node.blocking:
                    path.task = node.blocking(warp)
                else:
                    _leave(program, warp, path, node)
        if path.task:
            warp.statement = node.statement
            path.wait = next(path.task, None)
            if path.wait is PAUSE:
                return True
            if path.wait is None:
                path.task = None
                _leave(program, warp, path, node)
                if (briefly or warp.steps_aside) and warp.live:
                    return True
        path = runnable(warp)
    return False


def _absent(program: Program, warp: Warp, path: Path) -> int:
    """The lanes that must join the path before its node can start."""
    masks = warp.views[program.layout.words][program.nodes[path.node].members]
    return int(np.bitwise_or.reduce(masks[lane_numbers(path.lanes)])) & warp.live & ~path.lanes


def _rejoin(program: Program, warp: Warp, path: Path) -> Wait:
    absent = _absent(program, warp, path)
    return Wait(
        lambda: not absent & warp.live & ~path.lanes,
        lambda: f"lanes {runs(lane_numbers(absent & warp.live & ~path.lanes).tolist())} to rejoin",
    )


def _leave(program: Program, warp: Warp, path: Path, node: Node) -> None:
    """Moves a path's lanes on to the next node or to a jump's targets, which may part them."""
    here = path.node
    jumping = path.lanes if node.targets else 0
    if node.guard is not None:
        flags = lane_set(warp.views[program.layout.predicates][node.guard].tobytes())
        jumping &= flags if node.sense else ~flags
    if len(warp.paths) == 1 and node.selector is None and jumping in (0, path.lanes):
        target = node.targets[0] if jumping else here + 1
        if here < target < len(program.nodes):
            path.node = target
            return
    warp.statement = node.statement
    warp.paths.remove(path)
    if staying := path.lanes & ~jumping:
        _enter(program, warp, here + 1, staying)
    for target, lanes in _destinations(program, warp, node, jumping):
        _enter(program, warp, target, lanes, backward=target <= here)


def _destinations(program: Program, warp: Warp, node: Node, lanes: int) -> list[tuple[int, int]]:
    if node.selector is None:
        return [(node.targets[0], lanes)] if lanes else []
    picks = warp.views[program.layout.words][node.selector]
    chosen = set(picks[lane_numbers(lanes)].tolist())
    if max(chosen, default=0) >= len(node.targets):
        raise Fault(f"index {max(chosen)} is outside the table of {len(node.targets)} labels")
    return [(node.targets[pick], lanes & lane_set((picks == pick).tobytes())) for pick in chosen]


def _enter(program: Program, warp: Warp, target: int, lanes: int, backward: bool = False) -> None:
    if target in (EXIT, len(program.nodes)):
        warp.exit(lanes)
        return
    for path in warp.paths:
        if path.node == target and not path.task:
            path.lanes |= lanes
            return
    warp.paths.append(Path(target, lanes, _before_next_trip(warp) if backward else None))
    if len(warp.paths) > 1:
        warp.paths.sort(key=lambda path: path.node)


def _before_next_trip(warp: Warp) -> Wait | None:
    warp.trips += 1
    spin, warp.spin = warp.spin, None
    return spin or (_POLLING if warp.trips % _PATIENCE == 0 else None)
