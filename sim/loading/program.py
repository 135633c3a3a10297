"""An entry point → nodes: runs of straight-line closures, each with one way of leaving."""

from dataclasses import dataclass, field
from functools import partial

import numpy as np

from turnout.dsl.errors import DeviceError
from turnout.sim.faults import Fault
from turnout.sim.isa.forms import Kind, Role
from turnout.sim.loading import ownership
from turnout.sim.loading.batching import Blocking, Closure, batch, blocking
from turnout.sim.loading.steps import Binder, Step, Symbol
from turnout.sim.numerics.dtypes import DTYPES, Array
from turnout.sim.ptx import Entry, Scope, Statement

EXIT = -1
_JUMPS = ("bra", "bra.uni", "brx.idx", "brx.idx.uni", "ret", "ret.uni", "exit")


@dataclass(eq=False)
class Node:
    """Lanes run the closures, then either the blocking instruction or the jump, if there is one."""

    statement: Statement  # the one at which lanes wait in this node
    members: int | None = None  # the slot that names the lanes which must all be here before it starts
    meeting: Statement | None = None  # the instruction that demands so
    instructions: list[Statement] = field(default_factory=list)  # all that it runs, but its jump
    closures: list[Closure] = field(default_factory=list)
    blocking: Blocking | None = None
    targets: list[int] = field(default_factory=list)
    guard: int | None = None  # a predicate's slot: lanes where it equals `sense` jump, and the others go on
    sense: bool = True
    selector: int | None = None  # the slot that picks among the targets


class Program:
    """An entry point's nodes, in program order. A node that does not jump goes on to the next."""

    def __init__(self, entry: Entry, symbols: dict[str, Symbol], capability: int, checked: bool = False) -> None:
        self._binder = Binder(symbols, entry.target, capability)
        self.layout = self._binder.layout
        self.nodes: list[Node] = []
        self._steps: dict[Node, list[Step]] = {}
        self._open = False  # whether the last node can take another step
        starts: dict[int, int] = {}  # statement → node
        jumps: list[tuple[Node, list[int]]] = []
        for index, statement in enumerate(entry.statements):
            if index in entry.labelled:
                self._open, starts[index] = False, len(self.nodes)
            try:
                if statement.opcode in _JUMPS:
                    jumps.append(self._jump(statement))
                else:
                    self._instruction(statement)
            except Fault as fault:
                raise DeviceError(f"The simulator cannot run {statement}: {fault}.") from None
        for node, targets in jumps:
            node.targets = [starts.get(target, EXIT) for target in targets]
        self.carriers = _carriers([step for steps in self._steps.values() for step in steps])
        guard = partial(ownership.guard, carriers=self.carriers) if checked and self.carriers.size else None
        for node in self.nodes:
            node.closures = batch(self._steps.pop(node), guard)
        self.layout.freeze()

    def _node(self, statement: Statement) -> Node:
        if not self._open:
            self.nodes.append(Node(statement))
            self._open, self._steps[self.nodes[-1]] = True, []
        return self.nodes[-1]

    def _branch(self, statement: Statement) -> Node:
        node = self._node(statement)
        node.statement, self._open = statement, False
        if statement.guard:
            node.guard = self._binder.operand(statement.scope, statement.guard.lstrip("!"), DTYPES["pred"]).slots[0]
            node.sense = statement.guard[0] != "!"
        return node

    def _jump(self, statement: Statement) -> tuple[Node, list[int]]:
        """The node that ends in this jump, and the statements that it may go to."""
        node, scope, operands = self._branch(statement), statement.scope, statement.operands
        match statement.opcode.removesuffix(".uni"), operands:
            case "bra", [label]:
                return node, [_label(scope, label)]
            case "brx.idx", [index, name] if table := scope.table(name):
                node.selector = self._binder.operand(scope, index, DTYPES["u32"]).slots[0]
                return node, [_label(scope, label) for label in table]
            case "ret" | "exit", []:
                return node, [EXIT]
        raise Fault("its operands are not those of a jump")

    def _instruction(self, statement: Statement) -> None:
        skip = self._branch(statement) if statement.guard else None  # a guard is a branch around the instruction
        *preparation, step = self._binder.bind(statement)
        if step.members is not None:
            # A mask in a register may have just been computed, and a partial one says nothing of what came before.
            if step.members != self._binder.every_lane or (
                self.nodes and self.nodes[-1].members not in (None, step.members)
            ):
                self._open = False
            node = self._node(statement)
            node.members, node.meeting = step.members, node.meeting or statement
        node = self._node(statement)
        node.instructions.append(statement)
        self._steps[node] += preparation
        if step.kind is Kind.BLOCKING:
            node.statement, node.blocking, self._open = statement, blocking(step), False
        else:
            self._steps[node].append(step)
        if skip:
            skip.sense, skip.targets, self._open = not skip.sense, [len(self.nodes)], False


def _label(scope: Scope, name: str) -> int:
    for outer in scope.outwards():
        if name in outer.labels:
            return outer.labels[name]
    raise Fault(f"there is no label `{name}`")


def _carriers(steps: list[Step]) -> Array:
    """The slots that hold a `wgmma`'s accumulators, and those that `mov`s can take them to."""
    found = {slot for step in steps if step.role is Role.MULTIPLY for slot in step.writes[0].slots}
    moves: dict[int, list[int]] = {}
    for step in steps:
        if step.role is Role.MOVE and step.reads[0].file == step.writes[0].file == 4:
            moves.setdefault(step.reads[0].slots[0], []).append(step.writes[0].slots[0])
    frontier = list(found)
    while frontier:
        targets = moves.pop(frontier.pop(), [])
        found.update(targets)
        frontier += targets
    return np.array(sorted(found), np.intp)
