"""The IR as text. Equal programs print alike, whatever their files, comments and history."""

import dataclasses
import hashlib
import re
from collections import Counter

from turnout.dsl.ir.expressions import TRUE, Apply, Const, Expr, Input, Value
from turnout.dsl.ir.statements import Assign, Block, Box, Matmul, Node, Program, Region, Stmt, Tensor, Tiles, each
from turnout.dsl.operations import OPERATIONS
from turnout.dsl.schedule import Schedule


def show(program: Program) -> str:
    printer = _Printer()
    lines = [f"kernel {program.name} for {program.arch}"]
    lines += [f"  tensor {printer.tensor(tensor)}" for tensor in program.tensors]
    return "\n".join(lines + printer.block(program.body, "  "))


def fingerprint(program: Program) -> str:
    """A hash of all that the compiler reads of a variant: its tensors, its statements and its schedules.

    Names of variables play no part. Two fingerprints compare only if one state of the compiler made both.
    """
    printer = _Printer(named=False, exact=True)
    # A subclass's own fields reach the compiler only through the statements that the kernel makes of them.
    lines = [Schedule.__repr__(program.schedule)]
    lines += [*map(printer.tensor, program.tensors), *printer.block(program.body, "")]
    for tensor in program.tensors:  # The compiler takes these sizes to be equal wherever the tensor is given.
        lines += [f"{printer.item(extent)} is 0 or {printer.item(size)}" for extent, size in tensor.or_zero.items()]
    for launch in each(Tiles, program.body):  # The period counts only where there is something to promote.
        if any(product.a.dtype.is_fp8 for product in each(Matmul, launch.body)):
            lines.append(f"promote_every={(launch.schedule or program.schedule).promote_every}")
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()


def show_block(block: Block, named: bool = True) -> str:
    return "\n".join(_Printer(named).block(block, ""))


class _Printer:
    def __init__(self, named: bool = True, exact: bool = False) -> None:
        """An `exact` printer gives the dtype and shape of every expression, which a reader would infer."""
        self.named, self.exact = named, exact
        self.names: dict[Value, str] = {}
        self.taken: Counter[str] = Counter()

    def tensor(self, tensor: Tensor) -> str:
        return f"{tensor.name}: {tensor.dtype}{self.item(tensor.extents)}:{self.item(tensor.strides)} @{tensor.align}"

    def block(self, block: Block, indent: str) -> list[str]:
        lines = []
        for stmt in block:
            lines.append(indent + self.statement(stmt))
            if isinstance(stmt, Region):
                lines += self.block(stmt.body, indent + "  ")
        return lines

    def statement(self, stmt: Stmt) -> str:
        targets = ", ".join(self.typed(v) if v in stmt.defines else self.item(v) for v in stmt.writes)
        text = self.item(stmt.value) if isinstance(stmt, Assign) else self.node(stmt)
        if targets:
            text = f"{targets} = {text}"
        if isinstance(stmt, Region):
            text += ":"
        if stmt.stage:
            text += f"  [{stmt.stage}]"
        places = [value.place for value in stmt.defines if value.place]
        return f"{text}  # as {' and '.join(places)}" if places else text

    def typed(self, value: Value) -> str:
        space = "shared " if value.shared else ""
        return f"{self.item(value)}: {space}{value.dtype}{list(value.shape) or ''}"

    def node(self, node: Node) -> str:
        parts = []
        for field in dataclasses.fields(node):  # type: ignore[arg-type]
            item = getattr(node, field.name)
            if field.name in ("target", "body", "source", "stage") or item == field.default:
                continue
            label = "" if field.default is dataclasses.MISSING else f"{field.name}="
            parts.append(label + self.item(item))
        name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(node).__name__).lower()
        return f"{name}({', '.join(parts)})"

    def box(self, box: Box) -> str:
        parts = [self.item(start) for start in box.origin]
        parts = [f"{start}:+{box.size(n)}" if n in box.dimensions else start for n, start in enumerate(parts)]
        walked = [n for n in box.dimensions if n is not None]
        order = "" if box.is_dense and walked == sorted(walked) else f".permute{box.dimensions}"
        windows = "".join(f" in {self.node(window)}" for window in box.windows)
        inside = "" if box.inside == TRUE else f" if {self.item(box.inside)}"
        return f"{box.tensor.name}[{', '.join(parts)}]{order}{windows}{inside}"

    def item(self, item: object, nested: bool = False) -> str:
        if isinstance(item, Expr):
            text = self.expr(item, nested)
            return f"{text}<{item.dtype}{item.shape}>" if self.exact else text
        if isinstance(item, Node):
            return self.box(item) if isinstance(item, Box) else self.node(item)
        if type(item) is tuple:
            return f"({', '.join(map(self.item, item))})"
        return item.name if isinstance(item, Tensor) else repr(item)

    def expr(self, expr: Expr, nested: bool) -> str:
        if isinstance(expr, Value):
            if expr not in self.names:
                name = expr.name if self.named else ""
                self.taken[name] += 1
                count = self.taken[name]
                self.names[expr] = name if name and count == 1 else f"{name}%{count}"
            return self.names[expr]
        if isinstance(expr, Const):
            return repr(expr.value)
        if isinstance(expr, Input):
            dimension = f", {expr.dimension}" if expr.kind in ("extent", "stride") else ""
            return f"{expr.kind}({expr.argument}{dimension})"
        assert isinstance(expr, Apply)
        symbol = OPERATIONS[expr.op].symbol if expr.op in OPERATIONS else ""
        args = [self.item(arg, nested=bool(symbol)) for arg in expr.args]
        if symbol:
            text = f" {symbol} ".join(args) if len(args) == 2 else symbol + args[0]
            return f"({text})" if nested else text
        name = expr.dtype.name if expr.op == "cast" else expr.op
        if expr.op == "bitcast":
            args.append(expr.dtype.name)
        if expr.detail is not None:
            args.append(self.item(expr.detail))
        return f"{name}({', '.join(args)})"
