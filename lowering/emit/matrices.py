"""Statements that go through CuTe's MMA and copy atoms: ldmatrix, stmatrix, mma.sync, wgmma and the TMA store."""

from turnout.dsl.core import Layout, concatenate
from turnout.dsl.dtypes import DType, e4m3
from turnout.dsl.ir.expressions import Expr, apply
from turnout.dsl.ir.statements import Matmul
from turnout.dsl.schedule import FP8_STEP
from turnout.lowering.emit.expressions import TYPES, layout_code
from turnout.lowering.emit.tiles import TileEmitter, counts_of
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.machine import (
    GROUP,
    SHARED_BASE,
    THREAD,
    Buffer,
    LoadMatrices,
    MatmulSlice,
    Mma,
    Shared,
    StoreMatrices,
    TmaAdd,
    TmaStore,
    TransposeMatrices,
    Unweave,
)
from turnout.lowering.layouts import matmuls, shared_layouts
from turnout.lowering.targets.archs import WARPGROUP

FIRST_STORE_BARRIER = 2  # 0 joins the block, and 1 the compute warps.


class MatrixEmitter:
    def __init__(self, launch: Launch, tiles: TileEmitter) -> None:
        self.launch, self.tiles, self.out, self.code = launch, tiles, tiles.out, tiles.code
        self.slots: dict[Shared, Expr] = {}

    def tensor(self, buffer: Buffer, transposed: bool = False, start: Expr | None = None, depth: int = 0) -> str:
        """A buffer as a (rows, columns, slot) CuTe tensor."""
        swizzle, (rows, columns) = buffer.byte_swizzle, buffer.layout.layout
        slots = Layout(depth or buffer.depth, buffer.slot_bytes // buffer.dtype.bytes)
        layout = self.out.once(f"{buffer.name}_layout", layout_code(concatenate(rows, columns, slots)))
        address = self.code(start or SHARED_BASE + buffer.offset)
        pattern = f"cute.make_swizzle({swizzle.bits}, {swizzle.base}, {swizzle.shift})"
        code = f"shared_tensor({address}, {_operand_type(buffer.dtype)}, {pattern}, {layout}, {buffer.alignment})"
        name = self.out.once(f"{buffer.name}_shared", code)
        return f"transposed({name})" if transposed else name

    def in_slot(self, partition: str, tile: Shared) -> str:
        return f"{partition}[None, None, None, {self.code(self.slots[tile])}]"

    def mma(self, dtype: DType, warps: tuple[int, int] | None = None) -> str:
        return self.out.once("mma", f"tiled_mma({TYPES[dtype]}, {warps or self.launch.schedule.warps})")

    def move(self, stmt: LoadMatrices | StoreMatrices) -> None:
        address = f"lambda r, c: {self.code(stmt.address, 'rc')}"
        if isinstance(stmt, StoreMatrices):
            self.out.line(f"stmatrix({self.code.name(stmt.value)}, {stmt.transposed}, {address})")
            return
        self.tiles.start(stmt.target)
        step = "" if stmt.step is None else f", step={stmt.step}"
        self.out.line(f"ldmatrix({self.code.name(stmt.target)}, {stmt.transposed}, {address}{step})")

    def transpose(self, stmt: TransposeMatrices) -> None:
        origin, destination = (f"lambda r, c: {self.code(at, 'rc')}" for at in (stmt.origin, stmt.destination))
        self.out.line(f"transpose_bytes({list(stmt.counts)}, {origin}, {destination})")

    def unweave(self, stmt: Unweave) -> None:
        self.tiles.start(stmt.target)
        self.out.line(f"unweave({self.code.name(stmt.target)}, {self.code.name(stmt.value)})")

    def mma_step(self, stmt: Mma) -> None:
        accumulator, a, b = map(self.code.name, (stmt.target, stmt.a, stmt.b))
        self.out.line(f"mma_step({self.mma(stmt.a.dtype)}, {accumulator}, {a}, {b}, {stmt.step})")

    def wgmma(self, stmt: Matmul) -> None:
        down, across = self.launch.for_product(stmt.target.shape[0]).warps
        operands = {side: matmuls.shared_operand(operand, side) for side, operand in (("A", stmt.a), ("B", stmt.b))}
        source = f"warpgroup.OperandSource.{'SMEM' if operands['A'] else 'RMEM'}"
        majors = ", ".join(
            f"OperandMajorMode.{'MN' if found and _is_across(*found) else 'K'}" for found in operands.values()
        )
        shape = f"{(down // 4, across)}, {stmt.target.shape[1] // across}"
        mma = self.out.once("wgmma", f"tiled_wgmma({_operand_type(stmt.a.dtype)}, {shape}, {source}, {majors})")
        arguments = []
        for side, found in operands.items():
            if found is None:
                view = "as_byte_operand" if stmt.a.dtype is e4m3 else "as_operand"
                arguments.append(f"{view}({self.code.name(stmt.a)})")
                continue
            tile, reversed_axes = found
            tiles = self.tensor(tile.buffer, reversed_axes)
            if side == "B" and isinstance(stmt, MatmulSlice) and stmt.target.shape[1] < stmt.b.shape[1]:
                own = f"{stmt.columns.start}, {len(stmt.columns)}, {stmt.groups_across}"
                tiles = f"some_columns({tiles}, {own})"
            part = f"{mma}.get_slice({self.code(GROUP * WARPGROUP)}).partition_{side}({tiles})"
            arguments.append(
                self.in_slot(self.out.once(f"{tile.name}_descriptors", f"{mma}.make_fragment_{side}({part})"), tile)
            )
        self.tiles.start(stmt.target)
        accumulator = f"as_wgmma_accumulator({self.code.name(stmt.target)})"
        arguments.append(f"accumulate={stmt.accumulate}")
        if isinstance(stmt, MatmulSlice) and len(stmt.terms) < stmt.a.shape[1]:
            arguments.append(f"steps=range({stmt.terms.start // FP8_STEP}, {stmt.terms.stop // FP8_STEP})")
        self.out.line(f"start_wgmma({mma}, {accumulator}, {', '.join(arguments)})")

    def leader(self) -> str:
        return self.out.once("is_leader", self.code(apply("eq", THREAD % WARPGROUP, 0)))

    def group_barrier(self) -> str:
        return self.code(GROUP + FIRST_STORE_BARRIER)

    def tma_add(self, stmt: TmaAdd) -> None:
        self.out.line(f"show_staging({self.group_barrier()})")
        with self.out.block(f"if {self.leader()}"):
            for offset, corner in stmt.boxes:
                source = self.code(SHARED_BASE + stmt.tile.buffer.offset + offset)
                at = ", ".join(map(self.code, corner))
                self.out.line(f"tma_add({source}, {self.out.names(stmt.tensor_map, '')}, [{at}])")
            self.out.line("cute.arch.cp_async_bulk_commit_group()")

    def tma_store(self, stmt: TmaStore) -> None:
        buffer, tile = stmt.buffer, stmt.value
        down, across = self.launch.for_product(tile.shape[0]).warps
        slots, width = buffer.depth // self.launch.groups, stmt.tensor_map.box[0]
        start = SHARED_BASE + buffer.offset + GROUP * (slots * buffer.slot_bytes)
        atom = f"cute.make_copy_atom(warp.StMatrix8x8x16bOp(False, 4), {TYPES[tile.dtype]})"
        copy = self.out.once("panel_copy", f"cute.make_tiled_copy_C({atom}, {self.mma(tile.dtype, (4, 1))})")
        part = (
            f"{copy}.get_slice({self.code(THREAD % WARPGROUP)}).partition_D({self.tensor(buffer, False, start, slots)})"
        )
        destination = self.out.once(f"{buffer.name}_destination", part)
        leader, barrier = self.leader(), self.group_barrier()
        columns, origin = tile.shape[1] // across, stmt.coordinates
        group_row, group_column = matmuls.group_corner(self.launch, tile.shape)
        column, row = self.code(origin[0] + group_column), self.code(origin[1] + group_row)
        panels, repeats = columns // width, counts_of(tile)[0] // 2
        if stmt.repeated:
            self.out.line("cute.arch.cp_async_bulk_wait_group(0)")
        with self.out.block(f"for panel in cutlass.range_constexpr({panels * repeats})"):
            staged = f"{destination}[None, None, None, panel % {slots}]"
            self.out.line(f"stage_panel({copy}, {self.code.name(tile)}, panel, {staged}, {slots}, {leader}, {barrier})")
            with self.out.block(f"if {leader}"):
                row = f"{_plus(row)}panel // {panels} * {16 * down}" if repeats > 1 else row
                coordinates = ", ".join(
                    [f"{_plus(column)}panel % {panels} * {width}", row, *map(self.code, origin[2:])]
                )
                source = f"{self.code(start)} + panel % {slots} * {buffer.slot_bytes}"
                self.out.line(f"tma_store({source}, {self.out.names(stmt.tensor_map, '')}, [{coordinates}])")


def _operand_type(dtype: DType) -> str:
    return "Float8E4M3FN" if dtype is e4m3 else TYPES[dtype]


def _is_across(tile: Shared, reversed_axes: bool) -> bool:
    """Whether the contiguous axis is the first of the two that CuTe sees."""
    return (shared_layouts.major_axis(tile.buffer.layout, tile.dtype) == 1) == reversed_axes


def _plus(code: str) -> str:
    return "" if code == "0" else f"({code}) + "
