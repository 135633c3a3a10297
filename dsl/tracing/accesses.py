"""Loads and stores, which go through views."""

from typing import Any, cast

from turnout.dsl.dtypes import bf16, f16, f32, i32, i64, u32
from turnout.dsl.ir.expressions import Const, Expr, Shape, Value
from turnout.dsl.ir.statements import Load, Store
from turnout.dsl.tracing.boxes import box_of
from turnout.dsl.tracing.builder import builder, error
from turnout.dsl.tracing.extents import index_of
from turnout.dsl.tracing.operands import NO_CAPTURE, assigned, convert, fitted, is_array
from turnout.dsl.tracing.tiles import Tile
from turnout.dsl.tracing.views import Tiling, View

ADDED_ATOMICALLY = (f16, bf16, f32, i32, u32, i64)


def accessible(view: object, verb: str, refused: str) -> View:
    """The first argument of `tn.load` or its like: a view of a tensor whose role is not `refused`."""
    if not isinstance(view, View):
        message = f"tn.{verb} takes a view of a tensor argument, not {type(view).__name__}"
        if isinstance(view, Tiling):
            message += "; index it to take one tile"
        elif is_array(view):
            message += f"; {NO_CAPTURE}"
        raise error(message)
    if view._role == refused:
        raise error(f"tn.{verb} cannot use {view._tensor.name}, which is declared tn.{refused}; declare it tn.InOut")
    return view._with_static_spans()


def given(view: View) -> Tile:
    """Whether the tensor behind a view has any element. One that the caller left out has none.

    The answer is a scalar of boolean. For a tensor whose sizes are all static, and which so cannot be left out, it is
    Python's True.
    """
    if not isinstance(view, View):
        raise error(f"tn.given takes a tensor argument, or a view of one, not {view!r}")
    has_elements: Any = True
    for extent in view._tensor.extents:
        has_elements = has_elements & (index_of(extent) > 0)
    return cast(Tile, has_elements)


def load(view: View, name: str | None = None, *, fill: Tile | float | None = None) -> Tile:
    """Reads a view of static shape into a tile of the same shape and dtype. A view with no axes gives a scalar.

    Elements past any edge are zero, or the scalar `fill`, so no mask is needed. The compiler chooses how the data
    travels: straight to registers, or through shared memory by `cp.async` or TMA. A schedule refers to the load by
    `name`, which by default is the tensor argument's.
    """
    access = box_of(accessible(view, "load", refused="Out"), "load")
    if not isinstance(name, str | None):
        raise error(f"tn.load's second argument is a name for schedules, not {name!r}; a fill goes in as fill=...")
    outside = None if fill is None else as_stored(fill, view, (), f"the fill for {access.tensor.name}")
    result = Value("", access.tensor.dtype, access.shape)
    builder().emit(Load(result, access, name or access.tensor.name, outside))
    return Tile(result).to(view.dtype)


def as_stored(item: object, view: View, shape: Shape, what: str) -> Expr:
    """An operand of the view's dtype, as memory holds it."""
    value = convert(fitted(item, view.dtype, shape, what), view.dtype.stored_as)
    return value if isinstance(value, Const) else assigned(value)


def store(view: View, tile: Tile | float, *, add: bool = False) -> None:
    """Writes a tile of the view's dtype, or a number, broadcast to the view's shape. What lies past an edge is dropped.

    With `add`, each element is added to what is there, atomically and in no fixed order. That needs a `tn.InOut`.
    """
    access = box_of(accessible(view, "store", refused="In"), "store")
    if add:
        accessible(view, "store with add=True", refused="Out")  # Adding reads what is there.
        if view.dtype not in ADDED_ATOMICALLY:
            name = access.tensor.name
            raise error(f"tn.store cannot add to {name}, which holds {view.dtype}; add into a wider tensor")
    value = as_stored(tile, view, access.shape, f"the view of {access.tensor.name}")
    builder().emit(Store(access, assigned(value, access.shape), bool(add)))
