"""Statements on register tiles: declarations, elementwise work and reductions."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from turnout.dsl.dtypes import bf16, f32, i32, i64
from turnout.dsl.ir.expressions import Apply, Const, Expr, Value
from turnout.dsl.ir.statements import Assign, Declare, Print, Reduce, Stmt
from turnout.lowering.emit.expressions import Expressions, combiner, held_as
from turnout.lowering.emit.fragments import fragment_code
from turnout.lowering.emit.storage import Storage
from turnout.lowering.emit.writer import Writer, comment, text_code
from turnout.lowering.ir.products import Promote
from turnout.lowering.ir.tiles import Pick, Pool, Shuffle, Vote
from turnout.lowering.ir.values import Remarked, counts_of
from turnout.lowering.ir.work import Role
from turnout.lowering.layouts.matrices import is_turned

LANES_ACROSS = 4  # that share each row of an accumulator

Element = Callable[[list[str]], str]
"""Gives the code for one element of a tile, from the names of its coordinates."""


class TileEmitter:
    def __init__(self, role: Role, out: Writer) -> None:
        self.out, self.code = out, Expressions(out.names)
        self.storage = Storage(role)
        self.code.packed = self.storage.packed
        self.code.rounded_in_words = self.storage.rounded_in_words

    def emit(self, stmt: Stmt) -> bool:
        """Returns whether the statement is of one of these kinds."""
        match stmt:
            case Declare():
                self.declare(stmt.target)
            case Assign():
                self.assign(stmt)
            case Reduce():
                self.reduce(stmt)
            case Shuffle():
                self.shuffle(stmt)
            case Pick():
                self.pick(stmt)
            case Pool():
                self.pool(stmt)
            case Vote():
                self.out.line(f"{self.code.name(stmt.target)} = any_in_warp({self.code.name(stmt.value)})")
            case Promote():
                self.promote(stmt)
            case Print():
                self.print(stmt)
            case _:
                return False
        return True

    def declare(self, tile: Value) -> None:
        name, kind, counts = self.code.name(tile), held_as(tile.dtype), counts_of(tile)
        if not tile.shape:
            self.out.line(f"{name} = {kind}(0)")
        elif tile in self.storage.fragments:
            self.out.line(f"{name} = {fragment_code(tile, paired=tile in self.storage.paired)}")
        elif tile in self.storage.packed:
            self.out.line(f"{name} = tile_along({counts}, {self.storage.packed[tile]}, {kind})")
            if tile.dtype is bf16:
                self.out.line(f"{self.code.words(tile)} = words_of({name})")
        else:
            self.out.line(f"{name} = cute.make_rmem_tensor({counts}, {kind})")

    def start(self, tile: Value) -> None:
        """Declares a result at the statement that defines it. A variable has been declared already."""
        if not tile.mutable:
            self.declare(tile)

    def index(self, rank: int) -> list[str]:
        """Names for a tile's coordinates."""
        outer = [self.out.names(("index", n), f"axis{n}") for n in range(rank - 2)]
        return [*outer, "r", "c"][:rank]

    @contextmanager
    def each(self, counts: Sequence[int]) -> Iterator[list[str]]:
        """Unrolled loops with these counts. It gives the code for each coordinate."""
        index = [name if count > 1 else "0" for name, count in zip(self.index(len(counts)), counts)]
        with ExitStack() as loops:
            for name, count in zip(index, counts):
                if count > 1:
                    loops.enter_context(self.out.block(f"for {name} in cutlass.range_constexpr({count})"))
            yield index

    def function(self, rank: int, element: Element) -> str:
        index = self.index(rank)
        return f"lambda {', '.join(index)}: {element(index)}"

    def elementwise(self, target: Value, element: Element) -> None:
        """A temporary is a plain table of values. Only a variable or a fragment needs a register tensor."""
        name, rank = self.code.name(target), len(target.shape)
        if not rank:
            self.out.line(f"{name} = {element([])}")
        elif target.mutable or target in self.storage.fragments or target in self.storage.packed:
            self.start(target)
            self.out.line(f"assign({name}, {self.function(rank, element)})")
        else:
            self.out.line(f"{name} = tabulate({list(counts_of(target))}, {self.function(rank, element)})")

    def assign(self, stmt: Assign) -> None:
        target = stmt.target
        if isinstance(target, Remarked):
            self.out.line(comment(target.remark))
        match stmt.value:
            case Apply(op="cast", args=(wide,)) if wide.dtype is f32 and target in self.storage.rounded_in_words:
                self.start(target)
                order = -1 if is_turned(target) else 1
                elements = self.function(len(target.shape), lambda index: self.code.typed(wide, index[::order]))
                self.out.line(f'narrow({self.as_matrices(target)}, "{target.dtype.ptx}", {elements})')
            case Apply(op="cast", args=(wide,)) if target.dtype.is_fp8 and target in self.storage.packed:
                self.start(target)
                elements = self.function(len(target.shape), lambda index: self.code.typed(wide, index))
                self.out.line(f'to_fp8_in_fours({self.code.name(target)}, "{target.dtype.ptx}", {elements})')
            case Const() | Value(shape=()) if target.mutable and target.shape:
                self.out.line(f"{self.code.name(target)}.fill({self.code(stmt.value)})")
            case value:
                self.elementwise(target, lambda index: self.code.typed(value, index))

    def as_matrices(self, tile: Expr) -> str:
        """The tile or its transpose, whichever lies as the matrix instructions hold it."""
        return f"turned({self.code.name(tile)})" if is_turned(tile) else self.code.name(tile)

    def promote(self, stmt: Promote) -> None:
        first = stmt.first_column // LANES_ACROSS
        with self.each(counts_of(stmt.part)) as (row, column):
            at = [row, f"{first} + {column}" if first else column]
            total = self.code(stmt.target, at)
            arguments = [total, self.code(stmt.part, [row, column])]
            if stmt.factor:
                arguments.append(self.code.typed(stmt.factor, at))
            self.out.line(f"{total} = promoted({', '.join(arguments)})")

    def reduce(self, stmt: Reduce) -> None:
        def folded(index: list[str]) -> str:
            element = self.code(stmt.value, [*index[: stmt.axis], "n", *index[stmt.axis + 1 :]])
            count = counts_of(stmt.value)[stmt.axis]
            return f"fold({combiner(stmt.op, stmt.target.dtype)}, [{element} for n in range({count})])"

        self.elementwise(stmt.target, folded)

    def shuffle(self, stmt: Shuffle) -> None:
        def folded(index: list[str]) -> str:
            own = self.code.typed(stmt.value, index)
            masks = [1 << bit for bit in stmt.bits]
            return f"across_lanes({combiner(stmt.op, stmt.target.dtype)}, {own}, {masks})" if masks else own

        self.elementwise(stmt.target, folded)

    def pick(self, stmt: Pick) -> None:
        held = " + ".join(f"values_of({list(counts_of(tile))}, {self.code.name(tile)})" for tile in stmt.values)
        picked = f"pick({held}, {_listed(stmt.numbers)})"
        if stmt.partners:
            picked = f"from_lanes({picked}, {stmt.kept}, {_listed(stmt.partners)})"
        table = f"as_tile({list(counts_of(stmt.target))}, {picked})"
        if stmt.target in self.storage.fragments:
            name = self.out.names(stmt, "picked")
            self.out.line(f"{name} = {table}")
            self.elementwise(stmt.target, lambda index: f"{name}[{', '.join(index)}]")
        else:
            self.out.line(f"{self.code.name(stmt.target)} = {table}")

    def pool(self, stmt: Pool) -> None:
        def element(index: list[str]) -> str:
            (row,) = (at for at, size in zip(index, stmt.target.shape) if size > 1)
            value = self.code(stmt.value, [f"{row} // {stmt.lanes}"] * len(index))
            return f"from_lane({value}, {row} % {stmt.lanes}, {stmt.lanes})" if stmt.lanes > 1 else value

        self.elementwise(stmt.target, element)

    def print(self, stmt: Print) -> None:
        text = "".join(map(_format_of, stmt.parts))
        with self.each(counts_of(stmt.tiles[0]) if stmt.tiles else []) as index:
            numbers = [self.code.typed(part, index) for part in stmt.parts if isinstance(part, Expr)]
            self.out.line(f"print_line({', '.join([text_code(text), *numbers])})")


def _listed(numbers: Sequence[int]) -> str:
    """Python for a list of numbers, as a range or a repetition where it is one."""
    first, step = numbers[0], numbers[1] - numbers[0] if len(numbers) > 1 else 0
    if any(number != first + n * step for n, number in enumerate(numbers)):
        return str(list(numbers))
    return str(range(first, numbers[-1] + step, step)) if step else f"[{first}] * {len(numbers)}"


def _format_of(part: str | Expr) -> str:
    """For printf."""
    if isinstance(part, str):
        return part.replace("%", "%%").replace("\0", "")
    return {f32: "%g", i32: "%d", i64: "%lld"}[part.dtype]
