"""Statements that go through CuTe's MMA and copy atoms: ldmatrix, stmatrix, mma.sync and wgmma."""

from turnout.dsl.core import Layout, concatenate
from turnout.dsl.dtypes import DType
from turnout.dsl.ir.expressions import Expr
from turnout.dsl.ir.statements import Stmt
from turnout.lowering.emit.expressions import layout_code
from turnout.lowering.emit.tiles import TileEmitter
from turnout.lowering.ir.accesses import LoadMatrices, StagePanel, StoreMatrices, TransposeMatrices
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.products import Mma, PermuteK, Product, ProductSlice, TransposeBytes, TransposeWords
from turnout.lowering.ir.values import GROUP, SHARED_BASE, THREAD, Buffer, Fragment, Shared, Side, layouts_of
from turnout.lowering.layouts import matmuls
from turnout.lowering.layouts.matmuls import SharedOperand
from turnout.lowering.layouts.matrices import is_turned
from turnout.lowering.targets.copy_atoms import LOAD_WORDS, CopyAtom
from turnout.lowering.targets.limits import WARP, WARPGROUP, WORD_BYTES
from turnout.lowering.targets.mma_atoms import MMA_SYNC, MmaAtom


class MatrixEmitter:
    def __init__(self, launch: Launch, tiles: TileEmitter) -> None:
        self.launch, self.tiles, self.out, self.code = launch, tiles, tiles.out, tiles.code
        self.slots: dict[Shared, Expr] = {}

    def emit(self, stmt: Stmt) -> bool:
        """Returns whether the statement is of one of these kinds."""
        name = self.code.name
        match stmt:
            case LoadMatrices():
                self.load(stmt)
            case StoreMatrices():
                blocks = self.blocks(stmt.value, stmt.address)
                is_words = stmt.value.dtype.bytes == WORD_BYTES
                registers = f"in_pairs_of_words({name(stmt.value)})" if is_words else self.tiles.as_matrices(stmt.value)
                self.out.line(f"stmatrix({self.copy_op(stmt.atom)}, {registers}, {blocks})")
            case TransposeBytes():
                self.out.line(f"transpose_bytes({self.transposed_blocks(stmt)}, permuted_k={stmt.permuted_k})")
            case TransposeWords():
                self.out.line(f"transpose_words({self.transposed_blocks(stmt)})")
            case StagePanel():
                self.stage_panel(stmt)
            case PermuteK():
                self.tiles.start(stmt.target)
                helper = "permute_k" if stmt.value.dtype.bytes == 1 else "permute_k_of_words"
                self.out.line(f"{helper}({name(stmt.target)}, {name(stmt.value)})")
            case Mma():
                self.mma_step(stmt)
            case Product():
                self.wgmma(stmt)
            case _:
                return False
        return True

    def copy_op(self, atom: CopyAtom) -> str:
        wish = "ldmatrix_x4" if atom.destination == "registers" else "stmatrix_x4"
        return self.out.once(f"{wish}_trans" if atom.transposes else wish, f"{atom.spelling}({atom.transposes}, 4)")

    def blocks(self, tile: Expr, address: Expr) -> str:
        """The name of a function from the number of a block of a tile to the address that this lane gives for it."""
        wish = f"{self.code.name(tile).removesuffix('_fragment')}_block"
        index = "cr" if is_turned(tile) else "rc"
        return self.out.once_in_block(wish, f"lambda r, c: {self.code(address, index)}")

    def transposed_blocks(self, stmt: TransposeMatrices) -> str:
        origin, destination = (f"lambda r, c: {self.code(at, 'rc')}" for at in (stmt.origin, stmt.destination))
        return f"{list(stmt.counts)}, {origin}, {destination}"

    def load(self, stmt: LoadMatrices) -> None:
        tile = stmt.target
        self.tiles.start(tile)
        if stmt.atom is LOAD_WORDS:
            self.out.line(f"load_words({self.code.name(tile)}, {self.blocks(tile, stmt.address)}, step={stmt.step})")
            return
        arguments = [self.copy_op(stmt.atom), self.tiles.as_matrices(tile), self.blocks(tile, stmt.address)]
        if stmt.step is not None:
            arguments.append(f"step={stmt.step}")
        if stmt.atom.transposes and tile.dtype.bytes == 1:
            assert isinstance(tile, Fragment)
            self.out.line(f'ldmatrix_bytes({", ".join(arguments)}, side="{tile.side}", permuted_k={stmt.permuted_k})')
        else:
            self.out.line(f"ldmatrix({', '.join(arguments)})")

    def tiled_mma(self, atom: MmaAtom, dtype: DType, warps: tuple[int, int]) -> str:
        assert atom.cute
        op = atom.cute.format(a=dtype.cute, accumulator=atom.accumulator.cute, shape=atom.shape)
        return self.out.once("mma", f"tiled_mma({op}, {warps}, {atom.k})")

    def left_operand(self, tile: Expr, atom: MmaAtom) -> str:
        """One that is in registers."""
        registers = self.code.name(tile)
        if tile.dtype.bytes == WORD_BYTES and layouts_of(tile)[1].run > 1:
            registers = f"in_single_words({registers})"
        return f"as_a_operand({registers}, {_type_of(tile.dtype, atom)})"

    def mma_step(self, stmt: Mma) -> None:
        atom, name = stmt.atom, self.code.name
        if atom.cute:
            helper, mma = "mma_step", self.tiled_mma(atom, stmt.a.dtype, self.launch.schedule.warps)
        else:
            helper = "promoted_mma_step" if stmt.promoted else "ptx_mma_step"
            mma = self.out.once("mma", f'"{_in_ptx(stmt)}"')
        registers = name(stmt.b) if isinstance(stmt.b, Fragment) else f"in_right_order({name(stmt.b)})"
        right = f"as_b_operand({registers}, {_type_of(stmt.b.dtype, atom)})"
        arguments = [mma, name(stmt.target), self.left_operand(stmt.a, atom), right, f"step={stmt.step}"]
        self.out.line(f"{helper}({', '.join(arguments)})")

    def tensor(self, buffer: Buffer, start: Expr, slots: int, kind: str) -> str:
        """Some of a buffer's slots, as a (row, column, slot) tensor of CuTe's, with elements of that type."""
        rows, columns = buffer.layout.layout
        whole = concatenate(rows, columns, Layout(slots, buffer.slot_bytes // buffer.dtype.bytes))
        layout = self.out.once(f"{buffer.name}_layout", layout_code(whole))
        swizzle = buffer.byte_swizzle
        pattern = f"cute.make_swizzle({swizzle.bits}, {swizzle.base}, {swizzle.shift})"
        code = f"shared_tensor({self.code(start)}, {kind}, {pattern}, {layout}, {buffer.alignment})"
        return self.out.once(f"{buffer.name}_shared", code)

    def tiled_wgmma(self, product: Product) -> str:
        atom = product.atom
        rows, columns = product.target.shape
        down, across = self.launch.for_product(rows).warps
        a, b = matmuls.shared_operand(product, "A"), matmuls.shared_operand(product, "B")
        assert atom.cute
        op = atom.cute.format(
            a=product.a.dtype.cute,
            b=product.b.dtype.cute,
            accumulator=atom.accumulator.cute,
            shape=(atom.shape[0], columns // across, atom.k),
            a_source=f"warpgroup.OperandSource.{'SMEM' if a else 'RMEM'}",
            a_major=_major_mode(a),
            b_major=_major_mode(b),
        )
        return self.out.once("wgmma", f"tiled_wgmma({op}, {(down // atom.warps, across)})")

    def wgmma_operand(self, product: Product, side: Side, mma: str) -> str:
        operand = matmuls.shared_operand(product, side)
        if operand is None:
            return self.left_operand(product.a, product.atom)
        buffer = operand.tile.buffer
        tiles = self.tensor(buffer, SHARED_BASE + buffer.offset, buffer.depth, _type_of(buffer.dtype, product.atom))
        if operand.is_reversed:
            tiles = f"transposed({tiles})"
        if side == "B" and isinstance(product, ProductSlice) and product.target.shape[1] < product.b.shape[1]:
            tiles = f"some_columns({tiles}, {product.columns.start}, {len(product.columns)}, {product.groups_across})"
        part = f"{mma}.get_slice({self.code(GROUP * WARPGROUP)}).partition_{side}({tiles})"
        descriptors = self.out.once(f"{operand.tile.name}_descriptors", f"held({mma}.make_fragment_{side}({part}))")
        slot = self.slots[operand.tile]
        if product.slot_zeros:
            slot += product.slot_zeros["AB".index(side)]
        return f"{descriptors}[None, None, None, {self.code(slot)}]"

    def wgmma(self, product: Product) -> None:
        mma = self.tiled_wgmma(product)
        operands = [self.wgmma_operand(product, side, mma) for side in matmuls.operands(product)]
        arguments = [mma, self.code.name(product.target), *operands, f"accumulate={product.accumulate}"]
        if isinstance(product, ProductSlice) and len(product.terms) < product.a.shape[1]:
            k = product.atom.k
            arguments.append(f"steps=range({product.terms.start // k}, {product.terms.stop // k})")
        if product.slot_zeros and product.atom.operand_kind != "int":
            arguments.append("a_varies=True")
        self.tiles.start(product.target)
        helper = "start_integer_wgmma" if product.atom.operand_kind == "int" else "start_wgmma"
        self.out.line(f"{helper}({', '.join(arguments)})")

    def stage_panel(self, stmt: StagePanel) -> None:
        dtype = stmt.value.dtype
        # A warpgroup's accumulator lies as that of four mma.sync, one below the other.
        mma = self.tiled_mma(MMA_SYNC, dtype, (WARPGROUP // WARP, 1))
        atom = f"cute.make_copy_atom({self.copy_op(stmt.atom)}, {dtype.cute})"
        copy = self.out.once("panel_copy", f"cute.make_tiled_copy_C({atom}, {mma})")
        slots = self.tensor(stmt.buffer, stmt.start, stmt.slots, dtype.cute)
        own = f"{copy}.get_slice({self.code(THREAD % WARPGROUP)}).partition_D({slots})"
        destination = self.out.once(f"{stmt.buffer.name}_destination", own)
        slot = f"{destination}[None, None, None, {stmt.panel % stmt.slots}]"
        self.out.line(f"stage_panel({copy}, {self.code.name(stmt.value)}, {stmt.panel}, {slot})")


def _in_ptx(stmt: Mma) -> str:
    (m, n, k), sums = stmt.atom.shape, stmt.atom.accumulator.ptx
    return f"mma.sync.aligned.m{m}n{n}k{k}.row.col.{sums}.{stmt.a.dtype.ptx}.{stmt.b.dtype.ptx}.{sums}"


def _type_of(dtype: DType, atom: MmaAtom) -> str:
    """CuTe's type for an operand."""
    return f"cutlass.{atom.read_as}" if atom.read_as else dtype.cute


def _major_mode(operand: SharedOperand | None) -> str:
    return "OperandMajorMode.K" if operand is None or operand.is_k_major else "OperandMajorMode.MN"
