"""One role's function. This spells its loops and branches, and passes every other statement on."""

import itertools

from turnout.dsl.errors import CompilerError
from turnout.dsl.ir.expressions import Expr, is_op
from turnout.dsl.ir.statements import Assign, Block, Declare, Loop, Region, Stmt, When
from turnout.dsl.operations import IN_PAIRS
from turnout.lowering.emit.accesses import AccessEmitter
from turnout.lowering.emit.atomics import AtomicEmitter
from turnout.lowering.emit.expressions import Expressions
from turnout.lowering.emit.matrices import MatrixEmitter
from turnout.lowering.emit.pairs import emit_pairs
from turnout.lowering.emit.random import emit_draw
from turnout.lowering.emit.scans import emit_scan
from turnout.lowering.emit.sync import spell_sync
from turnout.lowering.emit.tiles import TileEmitter
from turnout.lowering.emit.writer import Names, Writer
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.pipelines import Bind
from turnout.lowering.ir.tiles import Draw, ScanStep
from turnout.lowering.ir.work import ItemLoop, Role, While


def emit_role(launch: Launch, role: Role, parameters: Names) -> list[str]:
    """The lines of the function's body."""
    out = Writer(Names(parameters))
    _RoleEmitter(launch, role, out).block(role.body)
    return out.setup + out.lines


class _RoleEmitter:
    def __init__(self, launch: Launch, role: Role, out: Writer) -> None:
        self.out, self.code = out, Expressions(out.names)
        self.tiles = TileEmitter(role, out)
        self.accesses = AccessEmitter(launch, self.tiles)
        self.atomics = AtomicEmitter(launch, self.tiles)
        self.matrices = MatrixEmitter(launch, self.tiles)

    def block(self, block: Block) -> None:
        for stmt, following in itertools.zip_longest(block, block[1:]):
            if isinstance(stmt, Bind):
                self.matrices.slots.update(dict.fromkeys(stmt.target, stmt.slot))
            elif not _is_needless(stmt, following):
                self.out.cite(stmt.source)
                self.statement(stmt)

    def statement(self, stmt: Stmt) -> None:
        if isinstance(stmt, Loop) and stmt.condition:
            self.loop_that_may_end(stmt, stmt.condition)
        elif isinstance(stmt, Region):
            with self.out.block(self.header(stmt)):
                self.block(stmt.body)
        elif isinstance(stmt, Assign) and is_op(stmt.value, *IN_PAIRS):
            emit_pairs(self.tiles, stmt)
        elif isinstance(stmt, Draw):
            emit_draw(self.tiles, stmt)
        elif isinstance(stmt, ScanStep):
            emit_scan(self.tiles, stmt)
        elif line := spell_sync(stmt, self.out, self.code):
            self.out.line(line)
        elif not (
            self.tiles.emit(stmt) or self.accesses.emit(stmt) or self.matrices.emit(stmt) or self.atomics.emit(stmt)
        ):
            raise CompilerError(f"no pass lowered {type(stmt).__name__}, and the emitter cannot spell it")

    def loop_that_may_end(self, loop: Loop, condition: Expr) -> None:
        """CuTe's `for` has no `break`, so this is a `while` that counts for itself."""
        index = loop.target
        first, has_trip = (loop.stop - 1, index >= loop.start) if loop.reverse else (loop.start, index < loop.stop)
        self.out.line(f"{self.code.name(index)} = {self.code.typed(first)}")
        with self.out.block(f"while {self.code(has_trip & condition)}"):
            self.block(loop.body)
            self.out.line(f"{self.code.name(index)} = {self.code(index + (-1 if loop.reverse else 1))}")

    def header(self, region: Region) -> str:
        code = self.code
        match region:
            case When():
                return f"if {code.typed(region.condition)}"
            case While():
                return f"while {code(region.condition)}"
            case Loop(reverse=True):
                bounds = [code(region.stop - 1), code(region.start - 1), "-1"]
            case Loop():
                bounds = [code(region.start), code(region.stop)]
            case ItemLoop():
                blocks = "cute.arch.grid_dim()[0]"
                clusters = blocks if region.cluster == 1 else f"{blocks} // {region.cluster}"
                bounds = [code(region.first), code.typed(region.total), clusters]
            case _:
                raise CompilerError(f"no pass lowered {type(region).__name__}, and the emitter cannot spell it")
        return f"for {code.name(region.target)} in cutlass.range({', '.join(bounds)}, unroll=1)"


def _is_needless(stmt: Stmt, following: Stmt | None) -> bool:
    """Whether it declares a scalar that the next statement sets. In Python that is declaration enough."""
    if not isinstance(stmt, Declare) or stmt.target.shape:
        return False
    return isinstance(following, Assign) and following.target is stmt.target
