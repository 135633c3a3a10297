"""Host arithmetic as plain data, for a manifest. `turnout.runtime.formulas` describes it, and evaluates it."""

from collections.abc import Iterable, Mapping
from typing import Any

from turnout.dsl.ir.dependencies import definitions, depends_on
from turnout.dsl.ir.expressions import Apply, Const, Expr, Input, Value, values_in
from turnout.dsl.ir.statements import Assign, Block, Require


class HostProgram:
    """The steps that some expressions, and every requirement, need."""

    def __init__(self, host: Block, needed: Iterable[Expr]) -> None:
        self.defined = definitions(host)
        roots = [*needed, *(stmt.condition for stmt in host if isinstance(stmt, Require))]
        live = depends_on([value for expr in roots for value in values_in(expr)], self.defined)
        self.names: dict[Value, str] = {}
        self.steps: list[Mapping[str, Any]] = []
        taken = {""}
        for stmt in host:
            if isinstance(stmt, Require):
                self.steps.append({"require": self.formula(stmt.condition), "message": stmt.message})
            elif isinstance(stmt, Assign) and stmt.target in live and not self.address(stmt.target):
                name = stmt.target.name
                if name in taken:
                    name += f"%{len(taken)}"
                self.steps.append({"let": name, "be": self.formula(stmt.value)})
                self.names[stmt.target] = name
                taken.add(name)

    def address(self, value: Value) -> Input | None:
        """Addresses change from call to call, so they stay out of the arithmetic."""
        given = getattr(self.defined[value], "value", None)
        return given if isinstance(given, Input) and given.kind in ("address", "workspace") else None

    def formula(self, expr: Expr) -> Any:
        if isinstance(expr, Value):
            return self.names[expr]
        if isinstance(expr, Const):
            return expr.value if expr.dtype.kind == "int" else ["const", expr.dtype.name, repr(float(expr.value))]
        if isinstance(expr, Input):
            return [expr.kind, expr.argument, expr.dimension]
        assert isinstance(expr, Apply)
        return [expr.op, expr.dtype.name, *map(self.formula, expr.args)]
