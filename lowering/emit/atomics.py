"""Atomics, an element at a time, and flags."""

from collections.abc import Sequence

from turnout.dsl.dtypes import bf16, f32
from turnout.dsl.ir.statements import Stmt
from turnout.lowering.emit.expressions import Expressions
from turnout.lowering.emit.tiles import TileEmitter
from turnout.lowering.ir.accesses import Addresses
from turnout.lowering.ir.atomics import AtomicAt, SignalAt, WaitAt
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.work import DrawTogether


class AtomicEmitter:
    def __init__(self, launch: Launch, tiles: TileEmitter) -> None:
        self.launch, self.tiles, self.out, self.code = launch, tiles, tiles.out, tiles.code

    def emit(self, stmt: Stmt) -> bool:
        """Returns whether the statement is of one of these kinds."""
        match stmt:
            case AtomicAt():
                self.tiles.elementwise(stmt.target, lambda index: self.atomic(stmt, index))
            case SignalAt():
                self.out.line(f"signal_flag({self.place(stmt.addresses)}, {self.code.typed(stmt.amount)})")
            case WaitAt():
                self.out.line(f"await_flag({self.place(stmt.addresses)}, {self.code.typed(stmt.count)})")
            case DrawTogether():
                self.out.line(spell_draw(stmt, self.code))
            case _:
                return False
        return True

    def place(self, addresses: Addresses, index: Sequence[str] = (), size: int = 0) -> str:
        """Whether an element is wanted, and its address. `addresses` has one for each vector."""
        width, within = addresses.width, ""
        if width > 1:
            within = f" + {index[addresses.axis]} % {width} * {size}"
            index = [f"{at} // {width}" if n == addresses.axis else at for n, at in enumerate(index)]
        return f"{self.code.typed(addresses.mask, index)}, ({self.code(addresses.address, index)}){within}"

    def atomic(self, stmt: AtomicAt, index: list[str]) -> str:
        dtype, op = stmt.target.dtype, stmt.op
        order = "acq_rel" if stmt.orders_memory else "relaxed"
        arguments = [self.place(stmt.addresses, index, dtype.bytes)]
        arguments += [self.code.typed(operand, index) for operand in stmt.operands]
        helper, form = "atomic", f"{op}.{dtype.ptx}"
        if op in ("exchange", "cas"):
            form = f"{op[:4]}.b{dtype.bits}"
        elif op != "add" and dtype is f32:
            helper, form = "atomic_extreme", op
        elif dtype is bf16 and not self.launch.target.has("wide_atomics"):
            helper, form = "atomic_add_by_swaps", dtype.ptx
        elif dtype.is_narrow:
            form = f"add.noftz.{dtype.ptx}"
        elif op == "add" and dtype.kind == "int":  # A signed sum has the same bits, and of 64 PTX has only this form.
            form = f"add.u{dtype.bits}"
        return f'{helper}("{order}", "{form}", {", ".join(arguments)})'


def spell_draw(stmt: DrawTogether, code: Expressions) -> str:
    arguments = f"{code(stmt.counter)}, {code.typed(stmt.draws)}, {code(stmt.address)}"
    return f"{code.name(stmt.target)} = draw_together({arguments})"
