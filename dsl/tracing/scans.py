"""Cumulative sums, and scans and reductions by the user's own associative function."""

import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, overload

from turnout.dsl.dtypes import DType, boolean, i32
from turnout.dsl.ir.expressions import TRUE, Apply, Expr, Value, mistake, substitute
from turnout.dsl.ir.statements import Assign, Block, Fold, Scan, When
from turnout.dsl.tracing.builder import builder, error, here
from turnout.dsl.tracing.operands import assigned, broadcast_shape, convert, fitted, with_rank
from turnout.dsl.tracing.tiles import Tile, axis_of, tile_of

MAX_TERMS = 2000  # of a scan's function, with each shared part counted at every use

Record = TypeVar("Record", bound=tuple[Tile, ...])


def cumsum(tile: Tile, axis: int, *, reverse: bool = False) -> Tile:
    """The running sum along an axis, each element included, in 32 bits or more. `reverse` starts from the end."""
    counted = tile.to(i32) if isinstance(tile, Tile) and tile.dtype is boolean else tile
    return scan(operator.add, counted, axis, reverse=reverse)


@overload
def scan(combine: Callable[[Tile, Tile], object], tiles: Tile, axis: int, *, reverse: bool = ...) -> Tile: ...
@overload
def scan(combine: Callable[[Record, Record], object], tiles: Record, axis: int, *, reverse: bool = ...) -> Record: ...
@overload
def scan(combine: Callable[..., object], tiles: list[Tile], axis: int, *, reverse: bool = ...) -> tuple[Tile, ...]: ...
def scan(combine: Callable[..., object], tiles: Tile | Sequence[Tile], axis: int, *, reverse: bool = False) -> Any:
    """Inclusive prefixes along an axis, by an associative function `combine(earlier, later)` of scalars.

        tn.scan(tn.maximum, x, axis=0)       x: 3 1 4 1 5   ->   3 3 4 4 5

    Several tiles are scanned together if they come as a tuple. `combine` then takes and returns tuples, as the scan
    does. If it is a named tuple, so are they. Narrow types are scanned in f32 or i32.
    """
    return _combined("scan", combine, tiles, axis, bool(reverse))


@overload
def reduce(combine: Callable[[Tile, Tile], object], tiles: Tile, axis: int, *, commutative: bool = ...) -> Tile: ...
@overload
def reduce(
    combine: Callable[[Record, Record], object], tiles: Record, axis: int, *, commutative: bool = ...
) -> Record: ...
@overload
def reduce(
    combine: Callable[..., object], tiles: list[Tile], axis: int, *, commutative: bool = ...
) -> tuple[Tile, ...]: ...
def reduce(
    combine: Callable[..., object], tiles: Tile | Sequence[Tile], axis: int, *, commutative: bool = False
) -> Any:
    """The last element of `tn.scan`, so the axis stays, with size 1.

    Say `commutative` if the order of `combine`'s two operands makes no difference. Each thread then reduces all of its
    own elements before any meet those of others, which takes fewer shuffles.
    """
    return _combined("reduce", combine, tiles, axis, bool(commutative))


def _combined(
    function: str, combine: Callable[..., object], tiles: Tile | Sequence[Tile], axis: int, option: bool
) -> Any:
    """`option` is a scan's `reverse`, or a reduction's `commutative`."""
    if not callable(combine):
        raise error(f"tn.{function} takes a function first, then the tiles and the axis, but got {combine!r}")
    if not _takes_two(combine):
        raise error(
            f"the function of tn.{function} takes two arguments, `earlier` and `later`. For several tiles each is a "
            "tuple, as in `lambda a, b: (a[0] + b[0], a[1] * b[1])`"
        )
    members = list(tiles) if isinstance(tiles, tuple | list) else [tiles]
    if not members or not all(isinstance(tile, Tile) for tile in members):
        raise error(f"tn.{function} takes a tile, or a tuple of them, not {tiles!r}")
    if not isinstance(tiles, tuple | list):
        (result,) = _together(function, lambda earlier, later: (combine(*earlier, *later),), members, axis, option)
        return result
    record = getattr(tiles, "_make", tuple)
    return record(
        _together(function, lambda earlier, later: combine(record(earlier), record(later)), members, axis, option)
    )


def _takes_two(combine: Callable[..., object]) -> bool:
    try:
        inspect.signature(combine, follow_wrapped=False).bind("earlier", "later")
    except TypeError:
        return False
    except ValueError:  # Some built-in functions do not say what they take.
        pass
    return True


def _together(function: str, combine: Callable[..., object], tiles: list[Any], axis: int, option: bool) -> list[Tile]:
    """Records one statement for several tiles. Each travels between lanes as its dtype's carrier."""
    values = [tile.read() for tile in tiles]
    shape = broadcast_shape(*values)
    dtypes = [boolean if value.dtype is boolean else value.dtype.carrier for value in values]
    carried = [assigned(convert(value, value.dtype.carrier)) for value in values]
    inputs = tuple(assigned(with_rank(value, len(shape)), shape) for value in carried)
    axis = axis_of(Tile(inputs[0]), axis)
    if function == "reduce":
        results = tuple(Value("", value.dtype, (*shape[:axis], 1, *shape[axis + 1 :])) for value in inputs)
        builder().emit(Fold(results, inputs, axis, _trace_combine(combine, dtypes), commutative=option))
    else:
        results = tuple(Value("", value.dtype, shape) for value in inputs)
        builder().emit(Scan(results, inputs, axis, _trace_combine(combine, dtypes), reverse=option))
    return [Tile(result).to(dtype) for result, dtype in zip(results, dtypes)]


def _trace_combine(combine: Callable[..., object], dtypes: list[DType]) -> tuple[Expr, ...]:
    """The function as one expression for each result. Its operands are numbered: the earlier ones, then the later."""
    trace, count = builder(), len(dtypes)
    scope = trace.open(When(TRUE, source=here()))  # It collects the statements, and is never emitted.
    operands = [tile_of(Apply("operand", (), dtype.carrier, (), n)).to(dtype) for n, dtype in enumerate(dtypes * 2)]
    answer = combine(tuple(operands[:count]), tuple(operands[count:]))
    if not isinstance(answer, tuple | list) or len(answer) != count:
        raise error(f"a scan of {count} tiles needs a function that returns a tuple of {count}, not {answer!r}")
    checked = [fitted(item, dtype, (), "each element of the scan") for item, dtype in zip(answer, dtypes)]
    results = [assigned(convert(value, dtype.carrier)) for value, dtype in zip(checked, dtypes)]
    trace.close(scope)
    definitions = _inlined(scope.block)
    return tuple(substitute(result, definitions) for result in results)


def _inlined(block: Block) -> dict[Value, Expr]:
    """For each value that a scan's function computes, one expression that reads none of the others."""
    definitions: dict[Value, Expr] = {}
    terms: dict[Value, int] = {}
    for stmt in block:
        if not isinstance(stmt, Assign) or stmt.target.mutable or stmt.target.shape:
            raise mistake(stmt.source, "a scan's function can only do arithmetic on scalars; scan other tiles with it")
        terms[stmt.target] = 1 + sum(terms.get(value, 0) for value in stmt.reads)
        if terms[stmt.target] > MAX_TERMS:
            raise mistake(stmt.source, f"a scan's function may have {MAX_TERMS:,} operations, and this one has more")
        definitions[stmt.target] = substitute(stmt.value, definitions)
    return definitions
