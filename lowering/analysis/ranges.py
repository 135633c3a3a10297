"""Range analysis: what can be proved about the signs, bounds and divisors of a program's integers.

An integer is a linear form over atoms, which are the values and operations that are not linear. To prove a form
non-negative, the newest atom is replaced by one of its bounds, until a constant is left.

An i32 wraps, so sums and products only give its *residue*: a form that it equals modulo 2^32. That form is its value
where it provably fits 32 bits. Elsewhere the value is a new atom, of which only the low bits are known. The other
widths work alike. The host's sizes never wrap, since it refuses a call that overflows.
"""

import itertools
import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from fractions import Fraction

from turnout.dsl.dtypes import SIZE_DTYPES, DType, i32, i64
from turnout.dsl.ir.expressions import Apply, Const, Expr, Input, Value, substitute, values_in
from turnout.dsl.ir.statements import Assign, Block, Loop, Require, Tensor, Tiles, walk, writes
from turnout.dsl.operations import integer_range, wrapped
from turnout.runtime.limits import MAX_EXTENT

Number = Fraction | int
Form = dict[int, Number]  # atom number -> coefficient; atom 0 is the constant 1
EFFORT = 150  # eliminations that one proof may try
ROOMY = 2**30  # A form with a constant term this large may hold even at an atom's very least or most.


def _combine(a: Form, b: Form, factor: Number = 1) -> Form:
    total = dict(a)
    for atom, coefficient in b.items():
        total[atom] = total.get(atom, 0) + factor * coefficient
    return {atom: coefficient for atom, coefficient in total.items() if coefficient}


def _plus(form: Form, amount: Number) -> Form:
    return _combine(form, {0: amount})


def _times(form: Form, factor: Number) -> Form:
    return _combine({}, form, factor)


def _constant(form: Form) -> int | None:
    return int(form.get(0, 0)) if form.keys() <= {0} else None


def _reads_variable(*exprs: Expr) -> bool:
    return any(value.mutable for expr in exprs for value in values_in(expr))


@dataclass
class _Atom:
    # Each entry is a set of cases: the atom is bounded by at least one form of the set.
    lower: list[list[Form]] = field(default_factory=list)
    upper: list[list[Form]] = field(default_factory=list)
    divisor: int = 1
    # Bounds that are plain numbers. Most proofs that nothing wraps need no more.
    least: int = -(2**127)
    most: int = 2**127


class RangeAnalysis:
    """Answers questions about one program's integers. What it cannot prove may still be true."""

    def __init__(self, host: Block, body: Block, tensors: tuple[Tensor, ...], counts: dict[Value, int]) -> None:
        """`counts` gives the number of values that some built-in indices take."""
        self.atoms = [_Atom(least=1, most=1)]
        self.numbers: dict[Hashable, int] = {}
        self.residues: dict[Value, Form] = {}
        self.settled: dict[Hashable, Form] = {}  # a dtype and a residue -> the value that has them
        self.definitions: dict[Value, Expr] = {}
        self.counts = counts
        self.loops: dict[Value, Loop] = {}
        self.extents: dict[Value, Expr] = {}  # of work items' coordinates
        self.crossed: list[tuple[Value, Expr]] = []  # each coordinate, with each other one's extent
        self.on_host = writes(host)
        self.effort = 0
        for stmt in walk([*host, *body]):
            if isinstance(stmt, Assign) and not stmt.target.mutable:
                # What a variable holds at this statement is one more unknown.
                held: dict[Value, Expr] = {v: Value(v.name, v.dtype, v.shape) for v in stmt.reads if v.mutable}
                self.definitions[stmt.target] = substitute(stmt.value, held) if held else stmt.value
            elif isinstance(stmt, Loop) and not _reads_variable(stmt.start, stmt.stop):
                self.loops[stmt.target] = stmt
            elif isinstance(stmt, Tiles):
                self.extents.update(zip(stmt.target, stmt.extents))
                pairs = itertools.permutations(range(len(stmt.target)), 2)
                self.crossed += [(stmt.target[one], stmt.extents[other]) for one, other in pairs]
        for tensor in tensors:
            if tensor.unit is not None and len(tensor.extents) > 1:
                self._learn_divisor(tensor.extents[tensor.unit], tensor.align // tensor.dtype.bytes)
        for stmt in host:
            if isinstance(stmt, Require):
                self._learn(stmt.condition)
        for extent, size in (pair for tensor in tensors for pair in tensor.or_zero.items()):
            self._learn_divisor(extent, self.divisor(size))

    def holds(self, condition: Expr) -> bool:
        """Whether a condition is provably true, in every element."""
        condition = self.resolve(condition)
        if isinstance(condition, Const):
            return bool(condition.value)
        slack = self._slack(condition)
        return slack is not None and self._prove(slack)

    def decide(self, condition: Expr) -> bool | None:
        """True or false where either is provable."""
        if self.holds(condition):
            return True
        condition = self.resolve(condition)
        if isinstance(condition, Const):
            return False
        slack = self._slack(condition)
        return False if slack is not None and self._prove(_combine({0: -1}, slack, -1)) else None

    def fits(self, expr: Expr) -> bool:
        """Whether an i64 is provably within the range of an i32."""
        return self._fits(self.form(expr), i32)

    def divisor(self, expr: Expr) -> int:
        """A number that provably divides `expr`; 0 if it is zero."""
        return self._divisor(self.form(expr))

    def resolve(self, expr: Expr) -> Expr:
        while isinstance(expr, Value) and expr in self.definitions:
            expr = self.definitions[expr]
        return expr

    def form(self, expr: Expr) -> Form:
        """The integer's value, after any wrapping."""
        residue, dtype = self._residue(expr), expr.dtype
        if dtype.kind != "int":
            return residue
        key = dtype, frozenset(residue.items())
        if key not in self.settled:
            if self._fits(residue, dtype):
                self.settled[key] = residue
            else:
                low_bits = _Atom(divisor=math.gcd(self._divisor(residue), 2**dtype.bits))
                self.settled[key] = self._atom(("wrapped", key), low_bits, dtype)
        return self.settled[key]

    def _fits(self, form: Form, dtype: DType) -> bool:
        held = integer_range(dtype)
        return self._prove(_plus(form, -held[0])) and self._prove(_plus(_times(form, -1), held[-1]))

    def _residue(self, expr: Expr) -> Form:
        if isinstance(expr, Const):
            return _plus({}, expr.value)
        if isinstance(expr, Value):
            return self.residues[expr] if expr in self.residues else self._work_out(expr)
        if isinstance(expr, Apply) and expr.op in ("iota", "steps", "rearrange"):
            return self._atom(expr, self._element_bounds(expr), expr.dtype)
        if isinstance(expr, Apply) and expr.args and expr.args[-1].dtype.kind == "int" and expr.op != "bitcast":
            return self._operation_residue(expr)
        is_extent = isinstance(expr, Input) and expr.kind == "extent"
        return self._atom(expr, _Atom([[{}]], most=MAX_EXTENT) if is_extent else _Atom(), expr.dtype)

    def _element_bounds(self, expr: Apply) -> _Atom:
        if expr.op == "iota":
            return _Atom([[{}]], [[{0: max(expr.shape) - 1}]])
        if expr.op == "steps":
            assert isinstance(expr.detail, tuple)
            reaches = [(size - 1) * stride for size, stride in expr.detail[1].flat_modes]
            least, most = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)
            return _Atom([[{0: least}]], [[{0: most}]])
        # Other elements meet after a rearranging, so only what holds of every element carries over.
        inner = self.form(expr.args[0])
        least, most = self._interval(inner)
        sign: list[list[Form]] = [[{}]] if self._prove(inner) else []
        return _Atom(sign, divisor=self._divisor(inner), least=math.ceil(least), most=math.floor(most))

    def _work_out(self, wanted: Value) -> Form:
        """Takes a value's integer ingredients first, with no recursion, since an unrolled chain can be long."""
        stack = [wanted]
        while stack:
            value = stack[-1]
            ingredients = values_in(self.definitions[value]) if value in self.definitions else []
            missing = [other for other in ingredients if other.dtype.kind == "int" and other not in self.residues]
            if missing:
                stack += missing
            elif stack.pop() not in self.residues:
                self.residues[value] = self._value_residue(value)
        return self.residues[wanted]

    def _value_residue(self, value: Value) -> Form:
        if value in self.definitions:
            residue = self._residue(self.definitions[value])
            if value.dtype.kind != "int":
                return residue
            if value in self.on_host and value.dtype in SIZE_DTYPES:
                self.settled[value.dtype, frozenset(residue.items())] = residue
                return residue
            # A chain of products, as in a hash, would otherwise grow its coefficients without end.
            signed = i64 if value.dtype is i64 else i32
            return _combine({}, {atom: wrapped(int(factor), signed) for atom, factor in residue.items()})
        atom = _Atom()
        if value in self.loops:
            loop = self.loops[value]
            atom = _Atom([[self.form(loop.start)]], [[_plus(self.form(loop.stop), -1)]])
        elif value in self.extents:  # The host works an extent out, and refuses too many work items.
            atom = _Atom([[{}]], [[_plus(self._residue(self.extents[value]), -1)]], most=MAX_EXTENT)
        elif value in self.counts:
            atom = _Atom([[{}]], [[{0: self.counts[value] - 1}]])
        return self._atom(value, atom, value.dtype)

    def _operation_residue(self, expr: Apply) -> Form:
        op, first, last = expr.op, expr.args[0], expr.args[-1]
        if op in ("add", "sub"):
            return _combine(self._residue(first), self._residue(last), 1 if op == "add" else -1)
        if op == "neg":
            return _times(self._residue(first), -1)
        if op in ("cast", "at_run_time"):
            return self.form(first)
        if op == "shl" and isinstance(last, Const) and 0 <= last.value < 32:
            return _times(self._residue(first), 2**last.value)
        if op == "mul":
            for factor, other in ((last, first), (first, last)):
                if (number := _constant(self._residue(factor))) is not None:
                    return _times(self._residue(other), number)
        if op == "where":
            cases = [self.form(arg) for arg in expr.args[1:]]
            return self._atom(expr, _Atom([cases], [cases], math.gcd(*map(self._divisor, cases))), expr.dtype)
        forms = [self.form(arg) for arg in expr.args]
        key = (op, expr.dtype, *(frozenset(form.items()) for form in forms))
        if key in self.numbers:
            return {self.numbers[key]: 1}
        # A product's atom is the whole product, which may not fit. Every other result is a value of its dtype.
        return self._atom(key, self._bounds(op, forms[0], forms[-1]), None if op == "mul" else expr.dtype)

    def _bounds(self, op: str, a: Form, b: Form) -> _Atom:
        by = _constant(b) or 0
        common = math.gcd(self._divisor(a), self._divisor(b))
        if op == "shr" and 0 < by < 32:
            op, by = "floordiv", 2**by
        match op:
            case "min":
                return _Atom([[a, b]], [[a], [b]], common)
            case "max":
                return _Atom([[a], [b]], [[a, b]], common)
            case "unsigned_min" if self._prove(b):
                return _Atom([[{}]], [[b]], common)
            case "floordiv" | "udiv" if by > 0:
                share = Fraction(1, by)
                sign: list[list[Form]] = [[{}]] if self._prove(a) else []
                return _Atom([[_combine({0: share - 1}, a, share)], *sign], [[_times(a, share)]])
            case "floordiv" | "udiv" if self._prove(a) and self._prove(b):
                return _Atom([[{}]], [[a]])
            case "mod" | "umod" if self._prove(_plus(b, -1)):
                return _Atom([[{}]], [[_plus(b, -1)]], common)
            case "mod" | "umod" if self._prove(b):  # The remainder by 0 is 0.
                return _Atom([[{}]], [[b]], common)
            case "mul":
                return self._product_bounds(a, b)
            case "abs" if self._prove(_plus(a, 2**31 - 1)):  # The least i32 is its own absolute value.
                return _Atom([[{}]], [[a, _times(a, -1)]], common)
            case "and" if masks := [[form] for form in (a, b) if self._prove(form)]:
                return _Atom([[{}]], masks)
            case "or" | "xor" if self._prove(a) and self._prove(b):
                return _Atom([[{}]], [[_combine(a, b)]])
        return _Atom()

    def _product_bounds(self, a: Form, b: Form) -> _Atom:
        corners = [x * y for x in self._interval(a) for y in self._interval(b)]
        atom = _Atom(divisor=self._divisor(a) * self._divisor(b))
        atom.least, atom.most = max(atom.least, math.ceil(min(corners))), min(atom.most, math.floor(max(corners)))
        if self._prove(a) and self._prove(b):
            atom.lower.append([{}])
        # As in `batch * heads + head`: one coordinate times another's extent counts work items, which are limited.
        for coordinate, extent in self.crossed:
            for factor, count in ((a, b), (b, a)):
                if self.residues.get(coordinate) == factor and self._residue(extent) == count:
                    atom.upper.append([_combine({0: MAX_EXTENT}, count, -1)])
        return atom

    def _atom(self, key: Hashable, atom: _Atom, dtype: DType | None) -> Form:
        if key not in self.numbers:
            if dtype is not None and dtype.kind == "int":
                held = integer_range(dtype)
                atom.least, atom.most = max(atom.least, held[0]), min(atom.most, held[-1])
            self._tighten(atom)
            self.numbers[key] = len(self.atoms)
            self.atoms.append(atom)
        return {self.numbers[key]: 1}

    def _tighten(self, atom: _Atom) -> None:
        """Brings an atom's plain bounds in line with its symbolic ones."""
        for cases in atom.lower:
            atom.least = max(atom.least, math.ceil(min(self._interval(case)[0] for case in cases)))
        for cases in atom.upper:
            atom.most = min(atom.most, math.floor(max(self._interval(case)[1] for case in cases)))

    def _interval(self, form: Form) -> tuple[Number, Number]:
        least: Number = 0
        most: Number = 0
        for number, coefficient in form.items():
            atom = self.atoms[number]
            least += coefficient * (atom.least if coefficient > 0 else atom.most)
            most += coefficient * (atom.most if coefficient > 0 else atom.least)
        return least, most

    def _divisor(self, form: Form) -> int:
        return math.gcd(*(int(coefficient) * self.atoms[atom].divisor for atom, coefficient in form.items()))

    def _slack(self, condition: Expr) -> Form | None:
        """For a comparison of integers, a form that is non-negative exactly when it holds."""
        if not isinstance(condition, Apply) or condition.op not in ("lt", "le", "gt", "ge"):
            return None
        if condition.args[0].dtype.kind != "int":
            return None
        low, high = condition.args if condition.op in ("lt", "le") else condition.args[::-1]
        return _plus(_combine(self.form(high), self.form(low), -1), -(condition.op in ("lt", "gt")))

    def _learn(self, condition: Expr) -> None:
        condition = self.resolve(condition)
        if not isinstance(condition, Apply):
            return
        if condition.op == "and":
            for part in condition.args:
                self._learn(part)
        elif condition.op == "eq":
            match self.resolve(condition.args[0]), self.resolve(condition.args[1]):
                case Apply(op="mod", args=(value, Const(value=int(divisor)))), Const(value=0):
                    self._learn_divisor(value, abs(divisor))
                case _, _ if condition.args[0].dtype.kind == "int":
                    self._learn(condition.args[0] <= condition.args[1])
                    self._learn(condition.args[0] >= condition.args[1])
        elif (slack := self._slack(condition)) and (newest := max(slack)):
            rest = {atom: coefficient for atom, coefficient in slack.items() if atom != newest}
            atom = self.atoms[newest]
            bounds = atom.lower if slack[newest] > 0 else atom.upper
            bounds.append([_times(rest, Fraction(-1) / slack[newest])])
            self._tighten(atom)

    def _learn_divisor(self, expr: Expr, divisor: int) -> None:
        form = self.form(expr)
        if list(form.values()) == [1] and (number := max(form)):
            self.atoms[number].divisor = math.lcm(self.atoms[number].divisor, divisor)

    def _prove(self, form: Form) -> bool:
        """Whether an integer is non-negative."""
        self.effort = EFFORT
        return self._above_minus_one(form)

    def _above_minus_one(self, form: Form) -> bool:
        least, most = self._interval(form)
        if least > -1 or most <= -1:
            return least > -1
        self.effort -= 1
        if self.effort < 0:
            return False
        newest = max(form)
        atom, coefficient = self.atoms[newest], form[newest]
        rest = {number: factor for number, factor in form.items() if number != newest}
        bounds = atom.lower if coefficient > 0 else atom.upper
        if form.get(0, 0) >= ROOMY:
            bounds = [*bounds, [{0: atom.least if coefficient > 0 else atom.most}]]
        return any(all(self._above_minus_one(_combine(rest, case, coefficient)) for case in cases) for cases in bounds)
