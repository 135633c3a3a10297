"""Makes a mask a field of bits for each row, where it compares a column's index with limits.

`distribute_indices` has left `step < limit`, a compare for each element. A thread's steps rise, so the elements that
pass are its first few, and counting them gives all their bits at once:

    steps     0  1  8  9 16 17 24 25
    step < 17 1  1  1  1  1  0  0  0          5 pass, so the field is ~ones_from(5)

Fields are joined by `&`, `|` and `~` a word at a time. The assembler then moves seven bits into predicates with one
instruction, R2P, which leaves little but the select for each element.
"""

from collections.abc import Iterator
from typing import NamedTuple

from turnout.dsl.core import Layout, coalesce
from turnout.dsl.dtypes import boolean, i32
from turnout.dsl.ir.expressions import Apply, Expr, apply, is_op, with_args
from turnout.dsl.ir.statements import Assign, Stmt, each, transform
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.values import steps
from turnout.lowering.passes.contracts import contract, holds_if_none
from turnout.lowering.passes.properties import ADDRESSED, LAYOUTS_INFERRED

WORD_BITS = 32
LEAST_VALUES = 16  # that a thread has along the axis. Making a field costs about as much as 8 compares.
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}


class _Field(NamedTuple):
    """A boolean tile, as a bit for each of a thread's values along one axis."""

    axis: int
    values: int
    words: tuple[Expr, ...]  # None of them varies along that axis.

    def inverted(self) -> "_Field":
        return self._replace(words=tuple(apply("not", word) for word in self.words))


@holds_if_none("no long row of a mask compares each of its steps with a limit")
def MASKS_ARE_BITS(launch: Launch) -> Iterator[Stmt]:
    return (stmt for stmt in each(Assign, launch.body) if _with_bits(stmt) is not stmt)


@contract(needs=[LAYOUTS_INFERRED, ADDRESSED], leaves=[MASKS_ARE_BITS])
def masks_to_bits(launch: Launch) -> None:
    launch.body = transform(launch.body, lambda stmt: [_with_bits(stmt)] if isinstance(stmt, Assign) else None)


def _with_bits(stmt: Assign) -> Assign:
    value = _in_bits(stmt.value)
    return stmt if value is stmt.value else stmt.but(value=value)


def _in_bits(expr: Expr) -> Expr:
    """The largest parts of the expression that make a field are read from it."""
    if not isinstance(expr, Apply) or not expr.shape:
        return expr
    if field := _field(expr):
        number = steps(expr.shape, field.axis, Layout(field.values, 1))
        return apply("ne", apply("bit_of", number, *field.words), 0)
    return with_args(expr, tuple(map(_in_bits, expr.args)))


def _field(expr: Expr) -> _Field | None:
    if not isinstance(expr, Apply) or expr.dtype is not boolean:
        return None
    if expr.op in _MIRRORED:
        left, right = expr.args
        return _compared(left, expr.op, right) or _compared(right, _MIRRORED[expr.op], left)
    if expr.op == "not":
        inner = _field(expr.args[0])
        return inner.inverted() if inner else None
    if expr.op in ("and", "or", "xor"):
        first, second = map(_field, expr.args)
        if first and second and (first.axis, first.values) == (second.axis, second.values):
            return first._replace(words=tuple(apply(expr.op, a, b) for a, b in zip(first.words, second.words)))
    return None


def _compared(step: Expr, op: str, limit: Expr) -> _Field | None:
    """The field of `step op limit`, if `step` is a thread's rising steps, and the limit is the same for all of them."""
    if not is_op(step, "steps") or limit.dtype is not i32:
        return None
    assert isinstance(step, Apply) and isinstance(step.detail, tuple)
    axis, layout = step.detail
    held = [int(layout(n)) for n in range(layout.size)]
    rises = held == sorted(set(held))
    if len(held) < LEAST_VALUES or not rises or (limit.shape and limit.shape[axis] > 1):
        return None
    if op in ("le", "gt"):
        limit = apply("min", limit, held[-1]) + 1
    below = _count_below(coalesce(layout), apply("max", limit, 0))
    firsts = range(0, len(held), WORD_BITS)
    words = tuple(apply("ones_from", apply("max", below - first, 0) if first else below) for first in firsts)
    from_limit_on = _Field(axis, len(held), words)
    return from_limit_on if op in ("ge", "gt") else from_limit_on.inverted()


def _count_below(layout: Layout, limit: Expr) -> Expr:
    """How many of a rising layout's steps are under a limit that is not negative. Past the last, it may give more."""
    *inner, (_, stride) = layout.flat_modes
    if not inner:
        return limit if stride == 1 else limit // stride + apply("min", limit % stride, 1)
    run = Layout(tuple(size for size, _ in inner), tuple(step for _, step in inner))
    in_whole_runs: Expr = limit // stride * run.size
    return in_whole_runs + apply("min", _count_below(run, limit % stride), run.size)
