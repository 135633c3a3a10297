"""Records a matrix product."""

from turnout.dsl.dtypes import DType, f32
from turnout.dsl.ir.expressions import Expr, Value
from turnout.dsl.ir.statements import Matmul
from turnout.dsl.tracing.builder import builder, error
from turnout.dsl.tracing.operands import describe


def record_product(a: Expr, b: Expr, precision: str | None = None) -> Value:
    if len(a.shape) != 2 or len(b.shape) != 2 or a.shape[1] != b.shape[0]:
        raise error(f"@ needs tiles of shapes (m, k) and (k, n), not {describe(a)} and {describe(b)}")
    product = Value("", _result_dtype(a.dtype, b.dtype, precision), (a.shape[0], b.shape[1]))
    builder().emit(Matmul(product, a, b))
    return product


def _result_dtype(a: DType, b: DType, precision: str | None) -> DType:
    if precision not in (None, "tf32"):
        raise error(f'the precision of tn.matmul is "tf32" or None, not {precision!r}')
    if precision and (a, b) != (f32, f32):
        raise error(f'precision="tf32" is for two f32 tiles, not {a} and {b}')
    if (a, b) == (f32, f32) and not precision:
        raise error(
            "@ does not multiply f32 tiles, since tensor cores would cut them to tf32, with 10 bits of fraction. "
            'Ask for that with tn.matmul(a, b, precision="tf32"), or convert with .to()'
        )
    if a is b and a.kind == "float":
        return f32
    if a.bits == b.bits == 8 and a.kind == b.kind != "bool":
        return a.computed_in
    raise error(
        f"@ needs two tiles of f16, of bf16, of 8-bit floats or of 8-bit integers, not {a} and {b}; convert with .to()"
    )
