"""How far each tensor that a program writes may be from the reference interpreter's, with no fault in the code."""

from turnout.dsl.dtypes import f16, f32
from turnout.dsl.ir.dependencies import definitions, depends_on
from turnout.dsl.ir.expressions import Apply, Expr, nodes, values_in
from turnout.dsl.ir.statements import Assign, Matmul, Program, Store, each, stored_tensors, walk
from turnout.tools.check.arrays import Leeway, tolerance


def leeways(program: Program) -> dict[str, Leeway]:
    dtypes = {value.dtype for stmt in walk(program.body) for value in stmt.writes}
    if any(product.a.dtype is f32 for product in each(Matmul, program.body)):
        dtypes.add(f16)  # A tf32 has as many digits.
    share, quantised = tolerance(dtypes), _quantised(program)
    return {tensor.name: Leeway(share, int(tensor.name in quantised)) for tensor in stored_tensors(program.body)}


def _quantised(program: Program) -> set[str]:
    """The tensors that get integers made from floats. A float's last bit may decide between two of those."""
    defined, found = definitions(program.body), set()
    for store in each(Store, program.body):
        sources = [defined.get(value) for value in depends_on(values_in(store.value), defined)]
        expressions = [store.value, *(stmt.value for stmt in sources if isinstance(stmt, Assign))]
        if any(_quantises(node) for expression in expressions for node in nodes(expression)):
            found.add(store.access.tensor.name)
    return found


def _quantises(expr: Expr) -> bool:
    if not (isinstance(expr, Apply) and expr.op == "cast"):
        return False
    return expr.dtype.kind == "int" and expr.args[0].dtype.kind == "float"
