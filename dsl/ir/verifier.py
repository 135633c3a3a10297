"""Checks scopes, types and shapes. The tracer reports users' mistakes, so a failure here is a fault in a pass."""

from collections.abc import Collection
from weakref import WeakSet

from turnout.dsl.dtypes import boolean, i32
from turnout.dsl.errors import CompilerError
from turnout.dsl.ir.expressions import Apply, Expr, Shape, Value, broadcast, nodes
from turnout.dsl.ir.printer import show_block
from turnout.dsl.ir.regroups import Regroup
from turnout.dsl.ir.statements import Assign, Atomic, Block, Load, Loop, Matmul, Reduce, Region, Scan, Stmt, Store, When
from turnout.dsl.operations import COMPARISONS, IN_PAIRS, OPERATIONS

_well_formed: WeakSet[Stmt] = WeakSet()  # Statements are immutable, and most outlive many passes.


def verify(block: Block, after: str, outer: Collection[Value] = ()) -> None:
    """`outer` has the values that are in scope around the block."""
    _Verifier(after, outer).block(block, set(outer))


class _Verifier:
    def __init__(self, after: str, outer: Collection[Value]) -> None:
        self.after = after
        self.defined = set(outer)
        self.seen: set[Stmt] = set()

    def block(self, block: Block, outer: set[Value]) -> None:
        visible = set(outer)
        for stmt in block:
            fault = self.scope_fault(stmt, visible) or (None if stmt in _well_formed else _type_fault(stmt))
            if fault:
                line = show_block([stmt]).splitlines()[0]
                raise CompilerError(f"invalid IR after {self.after} (a bug in Turnout): {fault}: {line}")
            self.defined.update(stmt.defines)
            self.seen.add(stmt)
            _well_formed.add(stmt)
            if isinstance(stmt, Region):
                self.block(stmt.body, visible.union(stmt.defines))
            else:
                visible.update(stmt.defines)

    def scope_fault(self, stmt: Stmt, visible: set[Value]) -> str | None:
        if stmt in self.seen:  # Passes know a statement by its identity.
            return "a statement stands in two places"
        if not visible.issuperset(stmt.reads):
            return "a value is read outside its scope"
        if not visible.issuperset(set(stmt.writes) - set(stmt.defines)):
            return "a variable is written outside its scope"
        return None if self.defined.isdisjoint(stmt.defines) else "a value is defined twice"


def _type_fault(stmt: Stmt) -> str | None:
    for expr in stmt.expressions():
        for node in nodes(expr):
            if isinstance(node, Apply) and node.op in OPERATIONS and not _well_typed(node):
                return f"{node.op} has operands that do not fit it"
    match stmt:
        case Assign(target=target, value=value):
            fits = value.dtype is target.dtype and _broadcasts(value.shape, target.shape)
        case Load(target=value, access=access) | Store(value=value, access=access):
            fits = (value.dtype, value.shape) == (access.tensor.dtype, access.shape)
        case Atomic(target=target, access=access, operands=operands):
            fits = all((v.dtype, v.shape) == (access.tensor.dtype, access.shape) for v in (target, *operands))
        case Matmul(target=target, a=a, b=b):
            alike = (a.dtype.kind, a.dtype.bits) == (b.dtype.kind, b.dtype.bits)
            types = alike and target.dtype is a.dtype.computed_in
            fits = types and a.shape[1] == b.shape[0] and target.shape == stmt.result_shape
        case Reduce(target=target, value=value, axis=axis):
            fits = target.shape == (*value.shape[:axis], 1, *value.shape[axis + 1 :]) and target.dtype is value.dtype
        case Scan(target=targets, values=values, combine=combine):
            dtypes = {tuple(value.dtype for value in group) for group in (targets, values, combine)}
            fits = len(dtypes) == 1 and all(len({value.shape for value in group}) == 1 for group in (targets, values))
        case Regroup(target=target, values=values):
            fits = all(value.dtype is target.dtype and value.shape for value in values)
        case Loop(start=start, stop=stop):
            fits = all(bound.dtype is i32 and not bound.shape for bound in (start, stop))
        case When(condition=condition):
            fits = condition.dtype is boolean and not condition.shape
        case _:
            fits = True
    return None if fits else "types or shapes disagree"


def _well_typed(node: Apply) -> bool:
    operation = OPERATIONS[node.op]
    operands: tuple[Expr, ...] = node.args[1:] if node.op == "where" else node.args
    dtype = operands[0].dtype
    return (
        len(node.args) == operation.arity
        and dtype.kind in operation.kinds
        and (dtype.computed_in is dtype or node.op in ("cast", "bitcast", "where", *IN_PAIRS))
        and all(operand.dtype is dtype for operand in operands)
        and (node.op != "where" or node.args[0].dtype is boolean)
        and (node.op in ("cast", "bitcast") or node.dtype is (boolean if node.op in COMPARISONS else dtype))
        and all(_broadcasts(arg.shape, node.shape) for arg in node.args)
        and node.shape == broadcast(*(arg.shape for arg in node.args))
    )


def _broadcasts(shape: Shape, to: Shape) -> bool:
    return not shape or (len(shape) == len(to) and all(size in (1, full) for size, full in zip(shape, to)))
