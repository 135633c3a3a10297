"""Expressions as CuTe DSL code, for one element of a thread's part of a tile."""

import math
from collections.abc import Iterable, Sequence

from turnout.dsl.core import Layout
from turnout.dsl.dtypes import DType, bf16, boolean, f32, i32, i64, u32
from turnout.dsl.ir.expressions import TRUE, Apply, Const, Expr, Value, const, is_op, is_power_of_two, nodes, values_in
from turnout.dsl.operations import COMPARISONS, OPERATIONS, wrapped
from turnout.lowering.emit.writer import Names
from turnout.lowering.ir.values import counts_of

# The operations that are spelled as calls. The others are Python's operators. Plain names are in `device/scalars.py`.
_FLOAT_CALLS = {
    "div": "cute.math.div({}, full=True)",  # An exactly rounded one is a subroutine, which serialises every wgmma.
    "rounded_mul": "rounded_mul({})",
    "fma": "cute.math.fma({})",
    "min": "cute.arch.fmin({})",
    "max": "cute.arch.fmax({})",
    "min_nan": "minimum({})",
    "max_nan": "maximum({})",
    "abs": "cute.math.abs({})",
    "floor": "cute.math.floor({})",
    "round": 'special("cvt.rni.f32", {})',
    "exp2": 'special("ex2.approx.ftz", {})',
    "log2": 'special("lg2.approx", {})',
    "sqrt": 'special("sqrt.approx", {})',
    "rsqrt": 'special("rsqrt.approx", {})',
    "tanh": 'special("tanh.approx", {})',
    "reciprocal": 'special("rcp.approx.ftz", {})',
    "sin": 'special("sin.approx", {})',
    "cos": 'special("cos.approx", {})',
}
_INTEGER_CALLS = {
    "min": "cutlass.min({})",
    "max": "cutlass.max({})",
    "abs": "cute.math.abs({})",
    "mulhi": "high_half({})",
    "pick_bytes": "pick_bytes({})",
    "by_reciprocal": "by_reciprocal({})",
    "hidden_sign": "hidden_sign({})",
    "hidden_zero": "hidden_zero({})",
    "ones_from": "ones_from({})",
    "at_run_time": "at_run_time({})",
    "unsigned_min": "unsigned_min({})",
    "udiv": "udiv({})",
    "umod": "umod({})",
}
_ANY_SIGNS = {"floordiv": "floor_divide", "mod": "remainder"}
# How tightly Python binds each operator. A call or a name binds tightest.
_ATOM, _UNARY = 9, 8
_BINDING = {"*": 7, "//": 7, "%": 7, "+": 6, "-": 6, "<<": 5, ">>": 5, "&": 4, "^": 3, "|": 2}
_BINDING |= {operation.symbol: 1 for operation in COMPARISONS.values()}

Code = tuple[str, int]
"""Some Python, and how tightly its outermost operator binds."""


def held_as(dtype: DType) -> str:
    """The CuTe type of one element. CuTe has no arithmetic on single 8-bit floats, so those are held as their bits."""
    return "Uint8" if dtype.is_fp8 else dtype.cute


def converted(code: str, dtype: DType) -> str:
    return f'to_fp8("{dtype.ptx}", {code})' if dtype.is_fp8 else f"{dtype.cute}({code})"


def combiner(op: str, dtype: DType) -> str:
    """A function of two values, for reductions."""
    if op == "add":
        return "operator.add"
    return (_FLOAT_CALLS if dtype is f32 else _INTEGER_CALLS)[op].removesuffix("({})")


def layout_code(layout: Layout) -> str:
    return f"cute.make_layout({layout.shape}, stride={layout.stride})"


def _literal(value: Const) -> Code:
    if value.dtype.is_fp8:
        return hex(value.dtype.numpy.type(value.value).tobytes()[0]), _ATOM
    if value.dtype is u32:  # CuTe would take a Python integer for a signed one.
        return f"Uint32({value.value})", _ATOM
    if value.is_negative_zero:  # CuTe caches its constants by Python's ==, so it has one zero for both signs.
        return f"-at_run_time({held_as(value.dtype)}(0.0))", _UNARY
    text = repr(value.value) if math.isfinite(value.value) else f'float("{value.value}")'
    return text, _UNARY if text.startswith("-") else _ATOM


def _is_static(expr: Expr) -> bool:
    """Whether Python works it out while CuTe traces."""
    return not any(isinstance(node, Value) or is_op(node, "at_run_time") for node in nodes(expr))


def _bracketed(code: Code, binding: int) -> str:
    return f"({code[0]})" if code[1] < binding else code[0]


def _binary(left: Code, symbol: str, right: Code) -> Code:
    binding = _BINDING[symbol]
    # Bit operators bind in ways that few remember, and comparisons would chain: spell both out.
    least = _UNARY if 1 < binding < 6 else binding + (binding == 1)
    return f"{_bracketed(left, least)} {symbol} {_bracketed(right, max(least, binding + 1))}", binding


def _steps(layout: Layout, index: str) -> Code:
    """`layout(index)`, for Python to work out while CuTe traces."""
    if index.isdigit():
        return str(layout(int(index))), _ATOM
    total: Code | None = None
    modes, below = layout.flat_modes, 1
    for n, (size, stride) in enumerate(modes):
        term: Code = index, _ATOM if index.isidentifier() else 0
        if below > 1:
            term = _binary(term, "//", (str(below), _ATOM))
        if n < len(modes) - 1:
            term = _binary(term, "%", (str(size), _ATOM))
        if stride != 1:
            term = _binary(term, "*", (str(stride), _ATOM))
        total = _binary(total, "+", term) if total else term
        below *= size
    assert total is not None
    return total


class Expressions:
    def __init__(self, names: Names) -> None:
        self.names = names
        self.packed: dict[Expr, int] = {}
        """The narrow tiles that go to or from memory in whole words, and the axis of a word's neighbours."""
        self.rounded_in_words: set[Expr] = set()
        """The narrow tiles that matrix instructions take in whole words."""

    def name(self, value: Expr) -> str:
        assert isinstance(value, Value)
        return self.names(value, value.name)

    def words(self, tile: Expr) -> str:
        """The name of a packed tile's registers."""
        return self.names(("words", tile), f"{self.name(tile)}_words")

    def _offset(self, tile: Expr, index: Sequence[str]) -> str:
        """An element's place in a packed tile."""
        counts, terms, stride = counts_of(tile), [], 1
        for axis in sorted(range(len(counts)), key=lambda axis: axis != self.packed[tile]):
            if counts[axis] > 1:
                terms.append(index[axis] if stride == 1 else f"{stride} * ({index[axis]})")
            stride *= counts[axis]
        return " + ".join(terms)

    def __call__(self, expr: Expr, index: Sequence[str] = ()) -> str:
        return self.code(expr, index)[0]

    def listed(self, exprs: Iterable[Expr]) -> str:
        return f"[{', '.join(map(self, exprs))}]"

    def typed(self, expr: Expr, index: Sequence[str] = ()) -> str:
        """Never a bare Python number."""
        return self._typed(expr, index)[0]

    def _typed(self, expr: Expr, index: Sequence[str]) -> Code:
        code = self.code(expr, index)
        return (f"{held_as(expr.dtype)}({code[0]})", _ATOM) if _is_static(expr) else code

    def code(self, expr: Expr, index: Sequence[str]) -> Code:
        if isinstance(expr, Const):
            return _literal(expr)
        if isinstance(expr, Value):
            at = ", ".join(i if size > 1 else "0" for i, size in zip(index, expr.shape))
            return self.name(expr) + (f"[{at}]" if expr.shape else ""), _ATOM
        assert isinstance(expr, Apply)
        op, args, kind = expr.op, expr.args, held_as(expr.dtype)
        if op in ("steps", "rearrange"):
            assert isinstance(expr.detail, tuple)
            if op == "steps":
                return _steps(expr.detail[1], index[expr.detail[0]])
            inner = dict(zip(expr.detail, index))
            return self.code(args[0], [inner.get(axis, "0") for axis in range(len(args[0].shape))])
        match expr:
            case Apply(op="and", args=(Apply(op="cast", args=(narrow,)), Const(value=0xFFFF_FFFF))):
                if (narrow.dtype, expr.dtype) == (i32, i64):
                    return f"unsigned({self(narrow, index)})", _ATOM
            case Apply(op="or" | "xor", args=(Apply(op="and", args=(bits, Const() as mask)), Const() as added)):
                if expr.dtype.bits == 32 and any(value.shape for value in values_in(bits)):
                    numbers = f"{mask.value % 2**32:#x}, {added.value % 2**32:#x}"
                    return f'mask_then("{op}", {self(bits, index)}, {numbers})', _ATOM
            case Apply(op="bitcast", args=(value,)):
                return f"bitcast({self.typed(value, index)}, {kind})", _ATOM
        if op == "where":
            return f"where({', '.join(self(arg, index) for arg in args)}, {kind})", _ATOM
        if op == "bit_of":
            words = (self.typed(word, index) for word in args[1:])
            return f"bit_of({self(args[0], index)}, {', '.join(words)})", _ATOM
        if op == "cast":
            return self._cast(args[0], expr.dtype, index)
        if op == "abs" and not expr.dtype.signed:
            return self.code(args[0], index)
        if call := (_FLOAT_CALLS if expr.dtype is f32 else _INTEGER_CALLS).get(op):
            return call.format(", ".join(self.typed(arg, index) for arg in args)), _ATOM
        if op in _ANY_SIGNS and not (isinstance(args[1], Const) and args[1].value > 0):
            return f"{_ANY_SIGNS[op]}({', '.join(self.typed(arg, index) for arg in args)})", _ATOM
        if op == "not":
            ones = TRUE if expr.dtype is boolean else const(wrapped(-1, expr.dtype), expr.dtype)
            return _binary(self._typed(args[0], index), "^", _literal(ones))
        if op == "neg":
            return "-" + _bracketed(self.code(args[0], index), _ATOM), _UNARY
        # Python would work a static float out in 64 bits.
        left = self._typed(args[0], index) if args[0].dtype is f32 and _is_static(expr) else self.code(args[0], index)
        by = args[1]
        if op in ("floordiv", "mod") and isinstance(by, Const) and is_power_of_two(by):
            symbol, operand = (">>", by.value.bit_length() - 1) if op == "floordiv" else ("&", by.value - 1)
            return _binary(left, symbol, _literal(const(operand, expr.dtype)))
        return _binary(left, OPERATIONS[op].symbol, self.code(args[1], index))

    def _cast(self, value: Expr, dtype: DType, index: Sequence[str]) -> Code:
        if dtype.kind == "int" and value.dtype is f32:
            return f'truncate("{dtype.ptx}", {self.typed(value, index)}, {dtype.cute})', _ATOM
        if (value.dtype, dtype) == (bf16, f32) and value in self.packed:
            return f"widened({self.words(value)}, {self._offset(value, index)})", _ATOM
        if (value.dtype, dtype) == (bf16, f32) and len(index) == 2 and value in self.rounded_in_words:
            return f"widened_in({self.name(value)}, {', '.join(index)})", _ATOM
        match value:
            case Apply(op="unsigned_min", args=(wide, Const() as most)) if dtype is i32 and 0 <= most.value < 2**31:
                return f"narrowed_min({self.typed(wide, index)}, {most.value})", _ATOM
        if value.dtype.is_fp8:
            return f'from_fp8("{value.dtype.ptx}", {self.typed(value, index)})', _ATOM
        if dtype is i64 and value.dtype is i32 and _is_static(value):  # Python's own integers are wide enough.
            return self.code(value, index)
        return converted(self.typed(value, index) if dtype.is_fp8 else self(value, index), dtype), _ATOM
