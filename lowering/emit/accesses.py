"""Each thread's loads, stores and copies, a vector at a time."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from turnout.dsl.dtypes import DType, f16, f32, i64
from turnout.dsl.ir.expressions import TRUE, Expr, const
from turnout.dsl.ir.statements import Stmt
from turnout.lowering.emit.expressions import held_as
from turnout.lowering.emit.tiles import TileEmitter
from turnout.lowering.ir.accesses import (
    Addresses,
    CopyVectors,
    Edges,
    LoadSpans,
    LoadVectors,
    Realign,
    Runs,
    StoreRuns,
    StoreVectors,
)
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.values import counts_of

SPACES = {"global": "GMEM", "shared": "SMEM"}
WIDEST_ATOMIC = 4  # f32 values
MANY_LOADS = 16  # of single elements, by one thread


class AccessEmitter:
    def __init__(self, launch: Launch, tiles: TileEmitter) -> None:
        self.launch, self.tiles, self.out, self.code = launch, tiles, tiles.out, tiles.code

    def emit(self, stmt: Stmt) -> bool:
        """Returns whether the statement is of one of these kinds."""
        match stmt:
            case LoadVectors():
                self.load(stmt)
            case StoreVectors():
                self.store(stmt)
            case LoadSpans():
                self.load_spans(stmt)
            case Realign():
                self.tiles.start(stmt.target)
                tile, spans = self.code.name(stmt.target), self.code.name(stmt.spans)
                self.out.line(
                    f"realign({tile}, {spans}, {stmt.axis}, {self.code.packed.get(stmt.target) == stmt.axis})"
                )
            case StoreRuns():
                self.store_runs(stmt)
            case CopyVectors():
                self.copy(stmt)
            case _:
                return False
        return True

    @contextmanager
    def each_vector(self, tile: Expr, addresses: Addresses) -> Iterator[tuple[str, str]]:
        """For each vector that its mask lets through, it gives the arguments that name the vector, and its address."""
        counts = [count // addresses.width if n == addresses.axis else count for n, count in enumerate(counts_of(tile))]
        with self.tiles.each(counts) as index, ExitStack() as guard:
            if addresses.mask != TRUE:
                guard.enter_context(self.out.block(f"if {self.code.typed(addresses.mask, index)}"))
            if tile.shape:
                vector = f"{self.code.name(tile)}, [{', '.join(index)}], {addresses.axis}, {addresses.width}"
            else:
                vector = self.code(tile)
            yield vector, self.code(addresses.address, index)

    def load(self, stmt: LoadVectors) -> None:
        tile, space = stmt.target, SPACES[stmt.space]
        if self.is_loaded_singly(stmt):
            self.load_singly(stmt)
            return
        self.tiles.start(tile)
        if stmt.addresses.mask != TRUE and (tile.shape or tile.mutable or stmt.fill):
            name, fill = self.code.name(tile), self.code.typed(stmt.fill or const(0, tile.dtype))
            self.out.line(f"{name}.fill({fill})" if tile.shape else f"{name} = {fill}")
        with self.each_vector(tile, stmt.addresses) as (vector, address):
            if tile.shape:
                self.out.line(f"load_{self.form(tile, stmt.addresses)}({vector}, {address}, {space})")
            else:
                self.out.line(f"{vector} = load_scalar({address}, {held_as(tile.dtype)}, {space})")

    def is_loaded_singly(self, stmt: LoadVectors) -> bool:
        """Whether it is many elements, each with a mask of its own, which are best loaded with no branch.

        Under a branch the backend works each address out from the start. It also packs 16-bit elements in pairs as they
        arrive, so that each load waits for the one before.
        """
        tile, addresses = stmt.target, stmt.addresses
        is_singly_masked = stmt.space == "global" and addresses.width == 1 and bool(addresses.mask.shape)
        return is_singly_masked and tile.dtype.bits in (16, 32) and math.prod(counts_of(tile)) >= MANY_LOADS

    def load_singly(self, stmt: LoadVectors) -> None:
        fill = self.code.typed(stmt.fill or const(0, stmt.target.dtype))

        def element(index: list[str]) -> str:
            mask, address = (self.code(expr, index) for expr in (stmt.addresses.mask, stmt.addresses.address))
            return f"load_or({fill}, {mask}, {address})"

        self.tiles.elementwise(stmt.target, element)

    def store(self, stmt: StoreVectors) -> None:
        tile, blocks = stmt.value, self.launch.schedule.blocks
        with self.each_vector(tile, stmt.addresses) as (vector, address):
            if stmt.add:
                values = f"elements_of({vector})" if tile.shape else f"[{self.code.typed(tile)}]"
                self.out.line(self.addition(tile.dtype, values, address))
            elif stmt.space == "shared" and blocks > 1:
                self.out.line(f"store_in_cluster(elements_of({vector}), {address}, {blocks})")
            elif tile.shape:
                self.out.line(f"store_{self.form(tile, stmt.addresses)}({vector}, {address}, {SPACES[stmt.space]})")
            else:
                self.out.line(f"store_scalar({vector}, {held_as(tile.dtype)}, {address})")

    def form(self, tile: Expr, addresses: Addresses) -> str:
        """Which of the helpers moves a vector."""
        is_packed = self.code.packed.get(tile) == addresses.axis and addresses.width * tile.dtype.bits >= 32
        return "packed" if is_packed else "vector"

    def edges(self, edges: Edges, index: list[str]) -> str:
        start, stop = ("None" if edge is None else self.code.typed(edge, index) for edge in (edges.start, edges.stop))
        return f"({start}, {stop})"

    def runs(self, runs: Runs, dtype: DType, index: list[str]) -> str:
        place = f"{self.code(runs.address, index)}, {self.code(runs.mask, index)}, {self.edges(runs.edges, index)}"
        form = f"firsts={list(runs.firsts)}, length={runs.length}, width={runs.width}, shifts={list(runs.shifts)}"
        return f"runs_at({place}, {held_as(dtype)}, {form})"

    def load_spans(self, stmt: LoadSpans) -> None:
        def row(index: list[str]) -> str:
            runs, readable = self.runs(stmt.runs, stmt.fill.dtype, index), self.edges(stmt.readable, index)
            return f"load_spans({runs}, {readable}, {stmt.overhang}, {self.code.typed(stmt.fill)})"

        rows = self.tiles.function(len(stmt.runs.counts), row)
        self.out.line(f"{self.code.name(stmt.target)} = tabulate({list(stmt.runs.counts)}, {rows})")

    def store_runs(self, stmt: StoreRuns) -> None:
        tile, axis = stmt.value, stmt.runs.axis
        with self.tiles.each(stmt.runs.counts) as index:
            runs = self.runs(stmt.runs, tile.dtype, index)
            elements = f"elements_of({self.code.name(tile)}, [{', '.join(index)}], {axis}, {counts_of(tile)[axis]})"
            if any(stmt.runs.shifts):
                self.out.line(f"store_shifted_runs({runs}, {elements}, {self.code(stmt.lane)}, {stmt.lanes})")
            else:
                self.out.line(f"store_aligned_runs({runs}, {elements})")

    def addition(self, dtype: DType, values: str, address: str) -> str:
        is_wide = self.launch.target.has("wide_atomics")
        if dtype.bits == 16:
            return f'add_halves("{dtype.ptx}", {is_wide or dtype is f16}, {values}, {address})'
        kind = "u64" if dtype is i64 else dtype.ptx  # The sum has the same bits, and PTX has only this form.
        return f'add_words("{kind}", {WIDEST_ATOMIC if is_wide and dtype is f32 else 1}, {values}, {address})'

    def copy(self, stmt: CopyVectors) -> None:
        arguments = [stmt.destination, stmt.addresses.address]
        if stmt.addresses.mask != TRUE:
            arguments.append(stmt.addresses.mask)
        with self.tiles.each(stmt.counts) as index:
            self.out.line(f"{stmt.atom.spelling}({', '.join(self.code(argument, index) for argument in arguments)})")
