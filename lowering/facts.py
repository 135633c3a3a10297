"""What is known about a program's integers: their signs, bounds and divisors.

An integer is a linear form over atoms, which are the values and operations that are not linear. To prove a form
non-negative, the newest atom is replaced by one of its bounds, until a constant is left. Signed overflow is
undefined in the language, so the proofs are over the true integers.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from fractions import Fraction

from turnout.dsl.ir.expressions import Apply, Const, Expr, Input, Value, as_expr, substitute, values_in
from turnout.dsl.ir.statements import Assign, Block, Loop, Require, Tensor, Tiles, walk

Form = dict[int, Fraction | int]  # atom number -> coefficient; atom 0 is the constant 1
EFFORT = 150  # eliminations that one proof may try


def _combine(a: Form, b: Form, factor: Fraction | int = 1) -> Form:
    total = dict(a)
    for atom, coefficient in b.items():
        total[atom] = total.get(atom, 0) + factor * coefficient
    return {atom: coefficient for atom, coefficient in total.items() if coefficient}


def _constant(form: Form) -> int | None:
    return int(form.get(0, 0)) if form.keys() <= {0} else None


@dataclass
class _Atom:
    # Each entry is a set of cases: the atom is bounded by at least one form of the set.
    lower: list[list[Form]] = field(default_factory=list)
    upper: list[list[Form]] = field(default_factory=list)
    divisor: int = 1


class Facts:
    def __init__(self, block: Block, tensors: tuple[Tensor, ...], ranges: dict[Value, int]) -> None:
        """`ranges` gives the number of values that some built-in indices take."""
        self.atoms = [_Atom()]
        self.numbers: dict[Hashable, int] = {}
        self.forms: dict[Value, Form] = {}
        self.definitions: dict[Value, Expr] = {}
        self.ranges: dict[Value, tuple[Expr, Expr]] = {v: (as_expr(0), as_expr(n)) for v, n in ranges.items()}
        self.effort = 0
        for stmt in walk(block):
            if isinstance(stmt, Assign) and not stmt.target.mutable:
                # What a variable holds at this statement is one more unknown.
                held: dict[Value, Expr] = {v: Value(v.name, v.dtype, v.shape) for v in stmt.reads if v.mutable}
                self.definitions[stmt.target] = substitute(stmt.value, held) if held else stmt.value
            elif isinstance(stmt, Loop):
                self._add_range(stmt.target, stmt.start, stmt.stop, stmt.reads)
            elif isinstance(stmt, Tiles):
                for coordinate, extent in zip(stmt.target, stmt.extents):
                    self._add_range(coordinate, as_expr(0), extent, stmt.reads)
        for tensor in tensors:
            if tensor.unit is not None and len(tensor.extents) > 1:
                self._learn_divisor(tensor.extents[tensor.unit], tensor.align // tensor.dtype.bytes)
        for stmt in block:
            if isinstance(stmt, Require):
                self._learn(stmt.condition)
        for extent, size in (pair for tensor in tensors for pair in tensor.or_zero.items()):
            self._learn_divisor(extent, self.divisor(size))

    def holds(self, condition: Expr) -> bool:
        """Whether a condition is provably true, in every element."""
        return self.decide(condition) is True

    def decide(self, condition: Expr) -> bool | None:
        condition = self.resolve(condition)
        if isinstance(condition, Const):
            return bool(condition.value)
        if not isinstance(condition, Apply) or condition.op not in ("lt", "le", "gt", "ge"):
            return None
        if condition.args[0].dtype.kind != "int":
            return None
        slack = self._slack(condition)
        if self._prove(slack):
            return True
        return False if self._prove(_combine({0: -1}, slack, -1)) else None

    def divisor(self, expr: Expr) -> int:
        """A number that provably divides `expr`; 0 if it is zero."""
        return self._divisor(self.form(expr))

    def resolve(self, expr: Expr) -> Expr:
        while isinstance(expr, Value) and expr in self.definitions:
            expr = self.definitions[expr]
        return expr

    def form(self, expr: Expr) -> Form:
        if isinstance(expr, Const):
            return {0: expr.value} if expr.value else {}
        if isinstance(expr, Value):
            return self.forms[expr] if expr in self.forms else self._work_out(expr)
        if isinstance(expr, Apply) and expr.op in ("iota", "steps", "rearrange"):
            # Other elements meet after a rearranging, so only the sign carries over.
            signed = expr.op == "rearrange" and not self._prove(self.form(expr.args[0]))
            return self._atom(expr, _Atom([] if signed else [[{}]]))
        if isinstance(expr, Apply) and expr.args and expr.args[-1].dtype.kind == "int":
            return self._operation_form(expr)
        return self._atom(expr, _Atom(lower=[[{}]] if isinstance(expr, Input) and expr.kind == "extent" else []))

    def _add_range(self, index: Value, start: Expr, stop: Expr, reads: tuple[Value, ...]) -> None:
        if not any(value.mutable for value in reads):
            self.ranges[index] = (start, stop)

    def _work_out(self, wanted: Value) -> Form:
        """Takes a value's integer ingredients first, with no recursion, since an unrolled chain can be long."""
        stack = [wanted]
        while stack:
            value = stack[-1]
            ingredients = values_in(self.definitions[value]) if value in self.definitions else []
            missing = [other for other in ingredients if other.dtype.kind == "int" and other not in self.forms]
            if missing:
                stack += missing
            elif stack.pop() not in self.forms:
                self.forms[value] = self._value_form(value)
        return self.forms[wanted]

    def _value_form(self, value: Value) -> Form:
        if value in self.definitions:
            return self.form(self.definitions[value])
        if value in self.ranges:
            start, stop = self.ranges[value]
            return self._atom(value, _Atom([[self.form(start)]], [[self.form(stop - 1)]]))
        return self._atom(value, _Atom())

    def _operation_form(self, expr: Apply) -> Form:
        op = expr.op
        if op == "where":
            cases = [self.form(arg) for arg in expr.args[1:]]
            return self._atom(expr, _Atom([cases], [cases], math.gcd(*map(self._divisor, cases))))
        a, b = self.form(expr.args[0]), self.form(expr.args[-1])
        left, right = _constant(a), _constant(b)
        if op in ("add", "sub"):
            return _combine(a, b, 1 if op == "add" else -1)
        if op in ("neg", "cast"):
            return _combine({}, a, -1 if op == "neg" else 1)
        if op == "mul" and right is not None:
            return _combine({}, a, right)
        if op == "mul" and left is not None:
            return _combine({}, b, left)
        key = (op, frozenset(a.items()), frozenset(b.items()))
        return {self.numbers[key]: 1} if key in self.numbers else self._atom(key, self._bounds(op, a, b))

    def _bounds(self, op: str, a: Form, b: Form) -> _Atom:
        by = _constant(b) or 0
        if op in ("min", "max"):
            either, both = [[a], [b]], [[a, b]]
            lower, upper = (both, either) if op == "min" else (either, both)
            return _Atom(lower, upper, math.gcd(self._divisor(a), self._divisor(b)))
        if op in ("floordiv", "udiv") and by > 0:
            share = Fraction(1, by)
            signed: list[list[Form]] = [[{}]] if self._prove(a) else []
            return _Atom([[_combine({0: share - 1}, a, share)], *signed], [[_combine({}, a, share)]])
        if op in ("floordiv", "udiv") and self._prove(a) and self._prove(_combine(b, {0: -1})):
            return _Atom([[{}]], [[a]])
        if op in ("mod", "umod") and self._prove(_combine(b, {0: -1})):
            return _Atom([[{}]], [[_combine(b, {0: -1})]], math.gcd(self._divisor(a), self._divisor(b)))
        if op == "mul":
            return _Atom([[{}]] * (self._prove(a) and self._prove(b)), [], self._divisor(a) * self._divisor(b))
        return _Atom([[{}]] if op == "abs" else [])

    def _atom(self, key: Hashable, atom: _Atom) -> Form:
        if key not in self.numbers:
            self.numbers[key] = len(self.atoms)
            self.atoms.append(atom)
        return {self.numbers[key]: 1}

    def _divisor(self, form: Form) -> int:
        return math.gcd(*(int(coefficient) * self.atoms[atom].divisor for atom, coefficient in form.items()))

    def _slack(self, comparison: Apply) -> Form:
        """A form that is non-negative exactly when the comparison holds."""
        low, high = comparison.args if comparison.op in ("lt", "le") else comparison.args[::-1]
        return _combine(_combine(self.form(high), self.form(low), -1), {0: -(comparison.op in ("lt", "gt"))})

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
                case left, right if left.dtype.kind == "int":
                    self._learn(left <= right)
                    self._learn(left >= right)
        elif condition.op in ("lt", "le", "gt", "ge") and condition.args[0].dtype.kind == "int":
            slack = self._slack(condition)
            if newest := max(slack, default=0):
                rest = {atom: coefficient for atom, coefficient in slack.items() if atom != newest}
                bounds = self.atoms[newest].lower if slack[newest] > 0 else self.atoms[newest].upper
                bounds.append([_combine({}, rest, Fraction(-1) / slack[newest])])

    def _learn_divisor(self, expr: Expr, divisor: int) -> None:
        form = self.form(expr)
        if list(form.values()) == [1] and (number := max(form)):
            self.atoms[number].divisor = math.lcm(self.atoms[number].divisor, divisor)

    def _prove(self, form: Form) -> bool:
        self.effort = EFFORT
        return self._above_minus_one(form)

    def _above_minus_one(self, form: Form) -> bool:
        newest = max(form, default=0)
        if not newest:
            return form.get(0, 0) > -1
        self.effort -= 1
        if self.effort < 0:
            return False
        rest = {atom: coefficient for atom, coefficient in form.items() if atom != newest}
        bounds = self.atoms[newest].lower if form[newest] > 0 else self.atoms[newest].upper
        return any(all(self._above_minus_one(_combine(rest, case, form[newest])) for case in cases) for cases in bounds)
