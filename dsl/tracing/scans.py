"""Cumulative sums, and scans by the user's own associative function."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from turnout.dsl.dtypes import DType, boolean, i32
from turnout.dsl.ir.expressions import TRUE, Apply, Expr, Value, mistake, substitute
from turnout.dsl.ir.statements import Assign, Scan, When
from turnout.dsl.tracing.builder import builder, error, here
from turnout.dsl.tracing.tiles import Tile, axis_of, common_shape, convert, fitted, ranked, tile_of

MAX_TERMS = 2000  # of a scan's function, with each shared part counted at every use


def cumsum(tile: Tile, axis: int, *, reverse: bool = False) -> Tile:
    """The running sum along an axis, each element included, in f32 or i32."""
    counted = tile.to(i32) if isinstance(tile, Tile) and tile.dtype is boolean else tile
    result: Tile = scan(operator.add, counted, axis, reverse=reverse)
    return result


def scan(combine: Callable[[Any, Any], Any], tiles: Tile | Sequence[Tile], axis: int, *, reverse: bool = False) -> Any:
    """Inclusive prefixes along an axis, by an associative `combine(earlier, later)` of scalars.

    Given a tuple of tiles, it takes and returns tuples, as the scan does. Narrow floats are scanned in f32.
    """
    if not callable(combine):
        raise error(f"tn.scan takes a function first, then the tiles and the axis, but got {combine!r}")
    several = isinstance(tiles, tuple | list)
    given: list[Any] = list(tiles) if isinstance(tiles, tuple | list) else [tiles]
    if not given or not all(isinstance(tile, Tile) for tile in given):
        raise error(f"a scan takes a tile, or a tuple of them, not {tiles!r}")
    values = [tile.read() for tile in given]
    shape = common_shape(*values)
    if shape is None:
        raise error(f"shapes {' and '.join(str(value.shape) for value in values)} do not broadcast together")
    seen = [boolean if value.dtype is boolean else value.dtype.carrier for value in values]
    held = [tile_of(convert(value, value.dtype.carrier)).value for value in values]
    inputs = [tile_of(ranked(value, len(shape)), shape) for value in held]
    axis = axis_of(inputs[0], axis)
    results = tuple(Value("", tile.dtype, shape) for tile in inputs)
    function = _traced(combine if several else lambda earlier, later: (combine(*earlier, *later),), seen)
    builder().emit(Scan(results, tuple(tile.value for tile in inputs), axis, function, bool(reverse)))
    scanned = tuple(Tile(result).to(dtype) for result, dtype in zip(results, seen))
    return scanned if several else scanned[0]


def _traced(combine: Callable[[Any, Any], Any], dtypes: list[DType]) -> tuple[Expr, ...]:
    """The function as one expression for each result. A boolean travels as an i32."""
    trace, count = builder(), len(dtypes)
    held = [dtype.carrier for dtype in dtypes]
    scope = trace.open(When(TRUE, source=here()))
    operands = [tile_of(Apply("operand", (), dtype, (), n)).to(dtypes[n % count]) for n, dtype in enumerate(held * 2)]
    answer = combine(tuple(operands[:count]), tuple(operands[count:]))
    if not isinstance(answer, tuple | list) or len(answer) != count:
        raise error(f"a scan of {count} tiles needs a function that returns a tuple of {count}, not {answer!r}")
    fits = [fitted(item, dtype, (), "each element of the scan") for item, dtype in zip(answer, dtypes)]
    results = [tile_of(convert(value, dtype)).value for value, dtype in zip(fits, held)]
    trace.close(scope)
    spelled: dict[Value, Expr] = {}
    terms: dict[Value, int] = {}
    for stmt in scope.block:
        if not isinstance(stmt, Assign) or stmt.target.mutable or stmt.target.shape:
            raise mistake(stmt.source, "a scan's function can only do arithmetic on scalars; scan other tiles with it")
        terms[stmt.target] = 1 + sum(terms.get(value, 0) for value in stmt.reads)
        if terms[stmt.target] > MAX_TERMS:
            raise mistake(stmt.source, f"a scan's function may have {MAX_TERMS:,} operations, and this one has more")
        spelled[stmt.target] = substitute(stmt.value, spelled)
    return tuple(substitute(result, spelled) for result in results)
