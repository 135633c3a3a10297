"""A manifest's steps and formulas as C statements, on the functions of `c/arithmetic.c`.

Python reports the first result that overflows, and C leaves the order within an expression open. So a statement has at
most one chain of operations that can overflow, and any other gets a variable of its own before it.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from turnout.dsl.dtypes import DTYPES, DType, boolean, f32, i64
from turnout.dsl.errors import BundleError
from turnout.dsl.operations import COMPARISONS, OPERATIONS, as_scalar
from turnout.runtime.formulas import INPUTS, TRANSCENDENTAL, Formula, Step
from turnout.tools.export.text import Names, integer, literal

LONGEST_INLINED = 70  # characters of a value with no name, beyond which it keeps its variable

_TYPES = {"int": "int64_t", "float": "float", "bool": "bool"}
_MAY_OVERFLOW = ("add", "sub", "mul", "floordiv", "udiv", "shl", "gcd", "neg", "abs", "cast")
_INTEGERS = {
    "mod": "tn_mod({0}, {1})",
    "umod": "tn_mod({0}, {1})",
    "min": "tn_min({0}, {1})",
    "max": "tn_max({0}, {1})",
    "bit_length": "tn_bit_length({0})",
    "shr": "tn_shr({dtype}, {0}, {1})",
    "mulhi": "tn_mulhi({dtype}, {0}, {1})",
    "pick_bytes": "tn_bytes_of({dtype}, {0}, {1}, {2})",
}
# Each is then rounded to f32.
_FLOATS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "rounded_mul": "{0} * {1}",
    "div": "{0} / {1}",
    "neg": "-{0}",
    "reciprocal": "1.0f / {0}",
    "fma": "(double){0} * {1} + {2}",
    "rsqrt": "1.0f / tn_f32(sqrt((double){0}))",
    "abs": "fabsf({0})",
    "floor": "floorf({0})",
    "round": "rintf({0})",
    "min": "tn_fmin({0}, {1})",
    "max": "tn_fmax({0}, {1})",
    "min_nan": "tn_min_nan({0}, {1})",
    "max_nan": "tn_max_nan({0}, {1})",
    **{name: name + "((double){0})" for name in ("sqrt", *TRANSCENDENTAL)},
}
_LOGIC = {"and": "&&", "or": "||", "xor": "!="}

FROM_THE_LIBRARY = ("fabsf", "floorf", "rintf", "sqrt", *TRANSCENDENTAL)
"""The functions that a statement may call, and that no variable may therefore be named after."""


@dataclass(frozen=True)
class Expression:
    text: str
    dtype: DType
    reads: frozenset[str] = frozenset()  # variables
    may_overflow: bool = False
    operator: str = ""  # its outermost, if it needs brackets as an operand

    @property
    def operand(self) -> str:
        return f"({self.text})" if self.operator else self.text

    def within(self, operator: str) -> str:
        """With only the brackets that a reader, or a compiler's warning, would ask for."""
        is_plain = operator in ("&&", "||", "?") and (self.operator in _COMPARING or self.operator == "!")
        return self.text if is_plain or self.operator == operator in ("&&", "||") else self.operand


_COMPARING = [operation.symbol for operation in COMPARISONS.values()]


class _Statement(NamedTuple):
    lines: list[str]
    reads: frozenset[str]
    defines: str = ""
    value: Expression | None = None


def dtype_constant(dtype: DType) -> str:
    return f"TN_{dtype.name.upper()}"


def constant(value: Any, dtype: DType) -> str:
    """A number as C writes it, once it is rounded to a dtype."""
    value = as_scalar(value, dtype)
    if dtype.kind != "float":
        return str(value).lower() if dtype is boolean else integer(value)
    value = f32.numpy.type(value)
    if math.isfinite(value):
        return f"{value!s}f"
    return "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"


class Body:
    """The statements of one C function, whose parameter is `call`.

    `arguments` has, for each of the kernel's arguments, its constant and for a scalar its dtype. `formulas` are all
    that will be asked for after the steps. A requirement that fails returns what the function `refusal` gives.
    """

    def __init__(
        self,
        arguments: Mapping[str, tuple[str, DType | None]],
        steps: Sequence[Step],
        formulas: Iterable[Formula],
        refusal: str,
        reserved: Iterable[str] = (),
    ) -> None:
        self.arguments = arguments
        self.names = Names(["call", *FROM_THE_LIBRARY, *reserved])
        self.statements: list[_Statement] = []
        self.results: dict[str, Expression] = {}
        asked = [*(step["be"] if "let" in step else step["require"] for step in steps), *formulas]
        uses = Counter(name for formula in asked for name in _names_in(formula))
        for step in steps:
            if "let" in step:
                self._let(step["let"], self.value(step["be"]), uses[step["let"]])
            else:
                self._require(self.value(step["require"]), f"return {refusal}(call, {literal(step['message'])});")

    def _let(self, name: str, value: Expression, uses: int) -> None:
        is_brief = name.startswith("%") and uses == 1 and len(value.text) <= LONGEST_INLINED
        self.results[name] = value if is_brief and not value.may_overflow else self.variable(value, name)

    def _require(self, holds: Expression, refusal: str) -> None:
        fails = holds.text.removeprefix("!") if holds.operator == "!" else f"!{holds.operand}"
        if holds.text != "true":
            self.add([f"if ({fails}) {{", f"    {refusal}", "}"], holds)

    def add(self, lines: list[str], *read: Expression) -> None:
        self.statements.append(_Statement(lines, frozenset().union(*(each.reads for each in read))))

    def variable(self, value: Expression, name: str = "") -> Expression:
        name = self.names.for_users(name or f"%{len(self.statements)}")
        line = f"const {_TYPES[value.dtype.kind]} {name} = {value.text};"
        self.statements.append(_Statement([line], value.reads, name, value))
        return Expression(name, value.dtype, frozenset([name]))

    def settled(self, formula: Formula, name: str = "") -> Expression:
        """A formula whose overflows are behind it, so that it may be read any number of times, or never."""
        value = self.value(formula)
        return self.variable(value, name) if value.may_overflow else value

    def lines(self) -> list[str]:
        """Without the variables that nothing reads, of which a compiler would warn."""
        kept: list[str] = []
        needed: set[str] = set()
        for lines, reads, defines, value in reversed(self.statements):
            if value and defines not in needed:
                if not value.may_overflow:
                    continue
                lines = [f"(void){value.operand};"]
            needed |= reads
            kept += reversed(lines)
        return kept[::-1]

    def value(self, formula: Formula) -> Expression:
        if isinstance(formula, str):
            return self.results[formula]
        if isinstance(formula, int):
            return _constant(min(formula, 2**63 - 1), i64)
        op, second, *rest = formula
        if op in INPUTS:
            return self._input(op, second, rest[0])
        dtype = DTYPES[second]
        if op == "const":
            return _constant(float(rest[0]), dtype)

        # Only the last operand that can overflow stays in place, and not even that where C might skip it.
        may_be_skipped = op == "where" or (dtype is boolean and op in _LOGIC)
        operands = []
        for n, operand in enumerate(rest):
            is_last = not may_be_skipped and not any(map(_can_overflow, rest[n + 1 :]))
            operands.append(self.value(operand) if is_last else self.settled(operand))
        if op in COMPARISONS or op in _LOGIC:
            operands = self._not_foregone(op, operands)
        text, operator = _spelled(op, dtype, operands)
        may_overflow = _overflows(op, dtype) or any(operand.may_overflow for operand in operands)
        return Expression(text, dtype, frozenset().union(*(each.reads for each in operands)), may_overflow, operator)

    def _not_foregone(self, op: str, operands: list[Expression]) -> list[Expression]:
        """Compilers warn of a test whose result they can see, such as `n == n` or `(n & 1) == 2`."""
        first, second = operands
        if first.text == second.text:
            return [self.variable(first), second]
        return [self.variable(each) if op in COMPARISONS and each.operator in _HIDDEN else each for each in operands]

    def _input(self, kind: str, name: str, dimension: int) -> Expression:
        if kind == "multiprocessors":
            return Expression("tn_multiprocessors(call)", i64)
        index, dtype = self.arguments[name]
        if dtype is None:
            return Expression(f"tn_{kind}(call, {index}, {dimension})", i64)
        reader = {"int": "integer", "float": "float", "bool": "boolean"}[dtype.kind]
        return Expression(f"tn_{reader}_argument(call, {index})", dtype)


_HIDDEN = ("&", "|", "^", "?")


def _constant(value: float, dtype: DType) -> Expression:
    text = constant(value, dtype)
    return Expression(text, dtype, operator="-" if text.startswith("-") else "")


def _names_in(formula: Formula) -> Iterator[str]:
    if isinstance(formula, str):
        yield formula
    elif not isinstance(formula, int) and formula[0] not in (*INPUTS, "const"):
        for operand in formula[2:]:
            yield from _names_in(operand)


def _overflows(op: str, dtype: DType) -> bool:
    return dtype.kind == "int" and op in _MAY_OVERFLOW


def _can_overflow(formula: Formula) -> bool:
    """An earlier step's result cannot, since one that could has a variable."""
    if isinstance(formula, str | int) or formula[0] in (*INPUTS, "const"):
        return False
    return _overflows(formula[0], DTYPES[formula[1]]) or any(map(_can_overflow, formula[2:]))


def _spelled(op: str, dtype: DType, operands: list[Expression]) -> tuple[str, str]:
    """An operation in C, and its outermost operator."""
    first = operands[0]
    if op == "where":
        return f"{first.within('?')} ? {operands[1].operand} : {operands[2].operand}", "?"
    if op in COMPARISONS:
        symbol = COMPARISONS[op].symbol
        return f" {symbol} ".join(each.text if each.operator == "-" else each.operand for each in operands), symbol
    if op == "at_run_time":
        return first.text, first.operator
    if op == "bitcast":
        return _reinterpreted(first, dtype), ""
    if dtype is boolean and op in _LOGIC:
        return f" {_LOGIC[op]} ".join(each.within(_LOGIC[op]) for each in operands), _LOGIC[op]
    if dtype is boolean and op in ("not", "cast"):
        return (f"!{first.operand}", "!") if op == "not" else (f"{first.operand} != 0", "!=")
    if dtype.kind == "int":
        return _on_integers(op, dtype, operands)
    if dtype.kind == "float":
        return _on_floats(op.removesuffix("_halves"), dtype, operands), ""
    raise _unknown(op, dtype)


def _on_integers(op: str, dtype: DType, operands: list[Expression]) -> tuple[str, str]:
    name, texts = dtype_constant(dtype), [each.text for each in operands]
    if op == "cast" and operands[0].dtype.kind == "float":
        return f"tn_truncated({name}, {texts[0]})", ""
    if op in _MAY_OVERFLOW:
        return f"tn_{op}(call, {name}, {', '.join(texts)})", ""
    if op in _INTEGERS:
        return _INTEGERS[op].format(*texts, dtype=name), ""
    if op in _LOGIC:
        symbol = OPERATIONS[op].symbol
        return f" {symbol} ".join(each.operand for each in operands), symbol
    if op == "not":
        inverted = f"~{operands[0].operand}"
        return (inverted, "^") if dtype.signed else (f"tn_wrapped({name}, {inverted})", "")
    raise _unknown(op, dtype)


def _on_floats(op: str, dtype: DType, operands: list[Expression]) -> str:
    if op == "cast":
        exact = f"(double){operands[0].operand}"
    elif op in _FLOATS:
        exact = _FLOATS[op].format(*(each.operand for each in operands))
    else:
        raise _unknown(op, dtype)
    return f"tn_f32({exact})" if dtype is f32 else f"tn_narrowed({dtype_constant(dtype)}, tn_f32({exact}))"


def _reinterpreted(value: Expression, dtype: DType) -> str:
    name = dtype_constant(dtype)
    if dtype.kind == "float":
        return f"tn_float_from_bits({value.text})" if dtype is f32 else f"tn_narrow_from_bits({name}, {value.text})"
    if value.dtype is f32:
        return f"tn_wrapped({name}, tn_bits_of_float({value.text}))"
    return f"tn_wrapped({name}, tn_bits_of_narrow({dtype_constant(value.dtype)}, {value.text}))"


def _unknown(op: str, dtype: DType) -> BundleError:
    return BundleError(f"its arithmetic outside tn.tiles has the operation {op} on {dtype}, which has no form in C")
