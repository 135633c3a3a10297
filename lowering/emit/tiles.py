"""Statements on register tiles: declarations, elementwise work, reductions and vector accesses."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from turnout.dsl.dtypes import e4m3, f32
from turnout.dsl.ir.expressions import TRUE, Apply, Const, Expr, Value, const
from turnout.dsl.ir.statements import Assign, Print, Reduce
from turnout.lowering.emit.expressions import TYPES, Expressions, combiner
from turnout.lowering.emit.writer import Writer, text_code
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.machine import (
    Addresses,
    CopyVectors,
    LoadVectors,
    Pool,
    Promote,
    Shuffle,
    StoreVectors,
    Vote,
    spreads_of,
)

LANES_ACROSS = 4  # that share each row of an accumulator


def counts_of(tile: Expr) -> list[int]:
    return [spread.count for spread in spreads_of(tile)]


class TileEmitter:
    def __init__(self, launch: Launch, out: Writer, fragments: set[Value], operands: set[Value]) -> None:
        """`fragments` are the tiles that matrix instructions touch, and `operands` those that they multiply."""
        self.launch, self.out, self.code = launch, out, Expressions(out.names)
        self.fragments, self.operands = fragments, operands

    def declare(self, tile: Value) -> None:
        name, kind, counts = self.code.name(tile), TYPES[tile.dtype], counts_of(tile)
        if not tile.shape:
            self.out.line(f"{name} = {kind}(0)")
        elif tile in self.fragments and tile.dtype is e4m3:
            self.out.line(f"{name} = byte_fragments({counts[0]}, {counts[1]})")
        elif tile in self.fragments:
            self.out.line(f"{name} = fragment_tile({counts[0]}, {counts[1]}, {kind})")
        else:
            self.out.line(f"{name} = cute.make_rmem_tensor({tuple(counts)}, {kind})")

    def start(self, tile: Value) -> None:
        """Declares a result at the statement that defines it."""
        if not tile.mutable:
            self.declare(tile)

    def index(self, rank: int) -> list[str]:
        return [*(self.out.names(("index", n), f"axis{n}") for n in range(rank - 2)), "r", "c"][:rank]

    @contextmanager
    def each(self, counts: Sequence[int]) -> Iterator[list[str]]:
        """Unrolled loops over a thread's vectors."""
        index = [name if count > 1 else "0" for name, count in zip(self.index(len(counts)), counts)]
        with ExitStack() as loops:
            for name, count in zip(index, counts):
                if count > 1:
                    loops.enter_context(self.out.block(f"for {name} in cutlass.range_constexpr({count})"))
            yield index

    def elementwise(self, target: Value, element: Callable[[list[str]], str], setter: str = "assign") -> None:
        """A temporary is a plain table of values. Only a variable or a fragment needs a register tensor."""
        name, index = self.code.name(target), self.index(len(target.shape))
        if not index:
            self.out.line(f"{name} = {element(index)}")
            return
        function = f"lambda {', '.join(index)}: {element(index)}"
        if target.mutable or target in self.fragments:
            self.start(target)
            self.out.line(f"{setter}({name}, {function})")
        else:
            self.out.line(f"{name} = tabulate({counts_of(target)}, {function})")

    def assign(self, stmt: Assign) -> None:
        match stmt.value:
            case Apply(op="cast", args=(wide,)) if wide.dtype is f32 and stmt.target in self.operands:
                setter = "narrow_to_bytes" if stmt.target.dtype is e4m3 else "narrow"
                self.elementwise(stmt.target, lambda index: self.code.typed(wide, index), setter)
            case Const() | Value(shape=()) if stmt.target.mutable and stmt.target.shape:
                self.out.line(f"{self.code.name(stmt.target)}.fill({self.code(stmt.value)})")
            case value:
                self.elementwise(stmt.target, lambda index: self.code.typed(value, index))

    def promote(self, stmt: Promote) -> None:
        first = stmt.first_column // LANES_ACROSS
        with self.each(counts_of(stmt.part)) as (row, column):
            at = [row, f"{first} + {column}" if first else column]
            total, part = self.code(stmt.target, at), self.code(stmt.part, [row, column])
            factor = f", {self.code.typed(stmt.factor, at)}" if stmt.factor else ""
            self.out.line(f"{total} = promoted({total}, {part}{factor})")

    def reduce(self, stmt: Reduce) -> None:
        def folded(index: list[str]) -> str:
            element = self.code(stmt.value, [*index[: stmt.axis], "n", *index[stmt.axis + 1 :]])
            count = counts_of(stmt.value)[stmt.axis]
            return f"fold({combiner(stmt.op, stmt.target.dtype)}, [{element} for n in range({count})])"

        self.elementwise(stmt.target, folded)

    def shuffle(self, stmt: Shuffle) -> None:
        template = "{}"
        if stmt.bits:
            template = f"across_lanes({combiner(stmt.op, stmt.target.dtype)}, {{}}, {[1 << bit for bit in stmt.bits]})"
        self.elementwise(stmt.target, lambda index: template.format(self.code.typed(stmt.value, index)))

    def pool(self, stmt: Pool) -> None:
        def element(index: list[str]) -> str:
            (row,) = (at for at, size in zip(index, stmt.target.shape) if size > 1)
            value = self.code(stmt.value, [f"{row} // {stmt.lanes}"] * len(index))
            return f"from_lane({value}, {row} % {stmt.lanes}, {stmt.lanes})" if stmt.lanes > 1 else value

        self.elementwise(stmt.target, element)

    def vote(self, stmt: Vote) -> None:
        self.out.line(f"{self.code.name(stmt.target)} = any_in_warp({self.code.name(stmt.value)})")

    @contextmanager
    def each_vector(self, tile: Expr, addresses: Addresses) -> Iterator[tuple[str, str]]:
        """Gives the arguments that name each vector that its mask lets through, and its address."""
        counts = [count // addresses.width if n == addresses.axis else count for n, count in enumerate(counts_of(tile))]
        with self.each(counts) as index, ExitStack() as guard:
            if addresses.mask != TRUE:
                guard.enter_context(self.out.block(f"if {self.code.typed(addresses.mask, index)}"))
            vector = self.code.name(tile) if tile.shape else self.code(tile)
            if tile.shape:
                vector += f", [{', '.join(index)}], {addresses.axis}, {addresses.width}"
            yield vector, self.code(addresses.address, index)

    def load(self, stmt: LoadVectors) -> None:
        tile, space = stmt.target, stmt.space.upper()
        self.start(tile)
        if stmt.addresses.mask != TRUE and (tile.shape or tile.mutable or stmt.fill):
            name, fill = self.code.name(tile), self.code.typed(stmt.fill or const(0, tile.dtype))
            self.out.line(f"{name}.fill({fill})" if tile.shape else f"{name} = {fill}")
        with self.each_vector(tile, stmt.addresses) as (vector, address):
            if tile.shape:
                self.out.line(f"load_vector({vector}, {address}, {space})")
            else:
                self.out.line(f"{vector} = vector({address}, {TYPES[tile.dtype]}, 1, {space})[0]")

    def store(self, stmt: StoreVectors) -> None:
        tile, blocks = stmt.value, self.launch.schedule.blocks
        with self.each_vector(tile, stmt.addresses) as (vector, address):
            if stmt.add:
                values = f"elements_of({vector})" if tile.shape else f"[{self.code.typed(tile)}]"
                self.out.line(f"add_atomically({values}, {address}, hopper={self.launch.target.warpgroups})")
            elif stmt.space == "smem" and blocks > 1:
                self.out.line(f"store_in_cluster(elements_of({vector}), {address}, {blocks})")
            elif tile.shape:
                self.out.line(f"store_vector({vector}, {address}, {stmt.space.upper()})")
            else:
                self.out.line(f"store_scalar({vector}, {TYPES[tile.dtype]}, {address})")

    def print(self, stmt: Print) -> None:
        text = "".join(
            part.replace("%", "%%").replace("\0", "") if isinstance(part, str) else "%g" if part.dtype is f32 else "%d"
            for part in stmt.parts
        )
        with self.each(counts_of(stmt.tiles[0]) if stmt.tiles else []) as index:
            numbers = [self.code.typed(part, index) for part in stmt.parts if isinstance(part, Expr)]
            self.out.line(f"print_line({', '.join([text_code(text), *numbers])})")

    def copy(self, stmt: CopyVectors) -> None:
        with self.each(stmt.counts) as index:
            arguments = [
                stmt.destination,
                stmt.addresses.address,
                *[stmt.addresses.mask] * (stmt.addresses.mask != TRUE),
            ]
            self.out.line(f"copy_async({', '.join(self.code(argument, index) for argument in arguments)})")
