"""What work items share while they run: atomics, and flags to signal and to wait for.

Each atomic changes every element of a view of a `tn.InOut` in one step, and gives what the element held before. Past an
edge it changes nothing, and gives zero.

On a single element an atomic also orders memory, as a lock or a counter needs: an item that sees the change sees all
that its maker stored before. On a larger tile it orders nothing.
"""

from turnout.dsl.dtypes import DType, f32, i32, i64, u32
from turnout.dsl.ir.expressions import Value
from turnout.dsl.ir.statements import Atomic, Box, Signal, Wait
from turnout.dsl.switches import one_of
from turnout.dsl.tracing.accesses import ADDED_ATOMICALLY, accessible, as_stored
from turnout.dsl.tracing.boxes import box_of
from turnout.dsl.tracing.builder import builder, error
from turnout.dsl.tracing.operands import assigned, scalar
from turnout.dsl.tracing.tiles import Index, Number, Tile
from turnout.dsl.tracing.views import View

_WORDS = (f32, i32, u32, i64)


def atomic_add(view: View, tile: Number) -> Tile:
    """Adds to each element atomically, and gives what it held before."""
    return _atomic("add", ADDED_ATOMICALLY, view, tile)


def atomic_max(view: View, tile: Number) -> Tile:
    """Raises each element to the tile's atomically, and gives what it held before. A NaN in the tile wins."""
    return _atomic("max", _WORDS, view, tile)


def atomic_min(view: View, tile: Number) -> Tile:
    """Lowers each element to the tile's atomically, and gives what it held before. A NaN in the tile wins."""
    return _atomic("min", _WORDS, view, tile)


def atomic_exchange(view: View, tile: Number) -> Tile:
    """Replaces each element atomically, and gives what it held before."""
    return _atomic("exchange", _WORDS, view, tile)


def atomic_cas(view: View, expected: Number, tile: Number) -> Tile:
    """Compare and swap: replaces each element that has the bits of `expected`, and gives what each held before."""
    return _atomic("cas", _WORDS, view, expected, tile)


def signal(flag: View, amount: Index = 1) -> None:
    """Adds to a flag, which is one element of i32. An item that waits for it then sees all that this one has stored."""
    builder().emit(Signal(_flag(flag, "signal"), scalar(amount, i32, "the amount of tn.signal")))


def wait(flag: View, count: Index = 1) -> None:
    """Waits until a flag is at least `count`. One past the edge is not waited for.

    An item may wait only for earlier ones, with the first coordinate of `tn.tiles` counted fastest. In a launch that
    waits, items start in that order, so this cannot deadlock however few blocks fit on the card.
    """
    builder().emit(Wait(_flag(flag, "wait"), scalar(count, i32, "the count of tn.wait")))


def _box(view: View, verb: str, dtypes: tuple[DType, ...]) -> Box:
    accessible(view, verb, refused="In")
    box = box_of(accessible(view, verb, refused="Out"), verb)
    if view.dtype not in dtypes:
        raise error(f"tn.{verb} works on {one_of(map(str, dtypes))}, and {box.tensor.name} holds {view.dtype}")
    return box


def _atomic(op: str, dtypes: tuple[DType, ...], view: View, *items: Number) -> Tile:
    box = _box(view, f"atomic_{op}", dtypes)
    operands = [as_stored(item, view, box.shape, f"the view of {box.tensor.name}") for item in items]
    before = Value("", view.dtype, box.shape)
    builder().emit(Atomic(before, box, op, tuple(assigned(each, box.shape) for each in operands)))
    return Tile(before)


def _flag(view: View, verb: str) -> Box:
    box = _box(view, verb, (i32,))
    if box.shape:
        raise error(f"tn.{verb} takes one flag, as in flags[i], not {view!r}")
    return box
