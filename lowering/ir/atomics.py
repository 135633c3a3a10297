"""Atomics and flags once they have byte addresses. A thread whose mask is false does nothing."""

from dataclasses import dataclass

from turnout.dsl.ir.expressions import Expr, Value
from turnout.dsl.ir.statements import Stmt
from turnout.lowering.ir.accesses import Addresses


@dataclass(frozen=True, eq=False)
class AtomicAt(Stmt):
    """`op` and `operands` are an `Atomic`'s."""

    target: Value
    addresses: Addresses
    op: str
    operands: tuple[Expr, ...]
    orders_memory: bool
    has_effect = True


@dataclass(frozen=True, eq=False)
class SignalAt(Stmt):
    addresses: Addresses
    amount: Expr


@dataclass(frozen=True, eq=False)
class WaitAt(Stmt):
    addresses: Addresses
    count: Expr
