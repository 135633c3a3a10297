"""The statements that order memory: waits for asynchronous work, barriers and fences."""

from dataclasses import dataclass

from turnout.dsl.ir.expressions import Expr
from turnout.dsl.ir.statements import Stmt
from turnout.lowering.ir.values import GROUP
from turnout.lowering.targets.limits import WARPGROUP


@dataclass(frozen=True, eq=False)
class Commit(Stmt):
    """Closes a group of the thread's cp.async copies."""

    keeps_a_branch: bool = False
    """Whether the group is empty, and is there only because ptxas does not predicate a branch that holds one."""


@dataclass(frozen=True, eq=False)
class AwaitCopies(Stmt):
    """Waits until all but the newest `pending` of those groups have landed."""

    pending: int


@dataclass(frozen=True, eq=False)
class AwaitMatmuls(Stmt):
    """Waits until all but the newest `pending` asynchronous products are done."""

    pending: int


@dataclass(frozen=True, eq=False)
class CommitStores(Stmt):
    """Closes a group of the thread's TMA stores."""


@dataclass(frozen=True, eq=False)
class AwaitStores(Stmt):
    """Waits until TMA has read all but the newest `pending` of those groups or, with `written`, has stored them too."""

    pending: int
    written: bool = False


@dataclass(frozen=True, eq=False)
class Fence(Stmt):
    """Orders a thread's own accesses to shared memory before those of TMA and wgmma, which use the async proxy."""


@dataclass(frozen=True, eq=False)
class Barrier(Stmt):
    """All compute threads wait for each other. `assign_barriers` chooses one of the three kinds below for it."""


@dataclass(frozen=True, eq=False)
class BlockBarrier(Stmt):
    """All threads of the block wait for each other."""


@dataclass(frozen=True, eq=False)
class ClusterBarrier(Stmt):
    """All threads of all blocks in the cluster wait for each other."""


@dataclass(frozen=True, eq=False)
class NamedBarrier(Stmt):
    """So many `threads` meet at one of the block's 16 barriers. Those that only arrive do not wait for the others."""

    number: Expr
    threads: int
    only_arrives: bool = False


@dataclass(frozen=True, eq=False)
class Turn(NamedBarrier):
    """A warpgroup waits for its turn on the tensor cores or, if it only arrives, passes the turn on."""


# How the named barriers are shared out. Number 0 is the whole block's.
COMPUTE_BARRIER = 1
_FIRST_OF_THE_GROUPS = 2


def group_barrier() -> NamedBarrier:
    """The threads of each compute warpgroup wait for each other."""
    return NamedBarrier(GROUP + _FIRST_OF_THE_GROUPS, WARPGROUP)


def turn_barrier(group: Expr, groups: int) -> Expr:
    """The number of the barrier at which a warpgroup waits for its turn."""
    return group + (_FIRST_OF_THE_GROUPS + groups)
