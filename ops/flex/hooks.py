"""Turns a formula into attention's hooks, which replay its steps on tiles."""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

import turnout as tn
from turnout.dsl.dtypes import DTYPES
from turnout.ops.flex.formulas import Argument, Formula, Step
from turnout.ops.flex.kernels import with_keywords
from turnout.ops.flex.operations import OPERATIONS

COORDINATES = ("batch", "head", "query", "key")
FIRST_QUERY = "first_query"
"""A hook knows a query by its position, and torch by its row. This argument is the position of row 0."""

_DTYPES = {dtype.long_name: dtype for dtype in DTYPES.values()}


def hooks_of(formula: Formula) -> dict[str, Callable[..., Any]]:
    """The keywords for `bind`. Both hooks take all the formula's arguments."""
    annotations = {argument.name: _annotation(argument) for argument in formula.arguments} | {FIRST_QUERY: tn.i32}

    def score_mod(score: tn.Tile, *place: tn.Index, **arguments: Any) -> tn.Tile:
        result = _replay(formula.score, arguments | _coordinates(place, arguments) | {"score": score})
        return tn.full(score.shape, result)  # It may depend on only the query, or only the key.

    def mask_mod(*place: tn.Index, **arguments: Any) -> tn.Tile:
        return _replay(formula.visible, arguments | _coordinates(place, arguments))

    hooks = {"score": formula.score and score_mod, "visible": formula.visible and mask_mod}
    return {name: with_keywords(hook, annotations) for name, hook in hooks.items() if callable(hook)}


def _annotation(argument: Argument) -> object:
    dtype = _DTYPES[argument.dtype]
    if argument.rank is None:
        return dtype
    dimensions = [f"{argument.name}_size{n}" for n in range(argument.rank)]
    strides = tn.Strides(unit=-1 if argument.has_unit_stride else None, align=dtype.bytes)
    return Annotated[tn.In, dtype, *dimensions, strides]


def _coordinates(place: Sequence[tn.Index], arguments: Mapping[str, Any]) -> dict[str, tn.Index]:
    batch, head, position, key = place
    return dict(zip(COORDINATES, (batch, head, position - arguments[FIRST_QUERY], key)))


def _replay(steps: Sequence[Step], named: Mapping[str, Any]) -> tn.Tile:
    """`named` has the inputs and the arguments. A step that the result does not need is dropped by the compiler."""
    tiles: list[tn.Tile] = []
    for step in steps:
        operands = [tiles[n] for n in step.operands]
        if step.operation == "constant":
            result: Any = step.detail
        elif step.operation in ("input", "argument"):
            result = named[str(step.detail)]
        elif step.operation == "load":
            may_be_negative = [steps[n].operation != "input" for n in step.operands]
            result = _element(named[str(step.detail)], operands, may_be_negative)
        else:
            result = OPERATIONS[step.operation].on_tiles(*operands)
        dtype = _DTYPES[step.dtype]
        tile = result.to(dtype) if isinstance(result, tn.Tile) else tn.full((), result, dtype)
        tiles.append(tile.to(tn.f32) if dtype.kind == "float" else tile)
    return tiles[-1]


def _element(tensor: tn.View, indices: Sequence[tn.Tile], may_be_negative: Sequence[bool]) -> tn.Tile:
    """As in torch, a negative index counts from the end."""
    wrapped = [
        tn.where(index < 0, index + size, index) if wraps else index
        for index, size, wraps in zip(indices, tensor.shape, may_be_negative)
    ]
    return tn.load(tensor[*wrapped])
