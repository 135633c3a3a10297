"""Every row that the C++ headers computed, staticness included."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from turnout.dsl.core import dynamic_leaves, is_static, show, tuples
from turnout.dsl.core.integers import apply, is_constant, known
from turnout.dsl.core.notation import evaluate, render
from turnout.dsl.errors import LayoutError

UNARY = {"+": "pos", "-": "neg", "~": "invert", "!": "logical_not", "cexpr_abs": "abs"}
OTHERS = {
    "+": "add", "-": "sub", "*": "mul", "/": "trunc_div", "%": "trunc_rem", "&": "and", "|": "or", "^": "xor",
    "<<": "shl", ">>": "shr", "&&": "logical_and", "||": "logical_or", "conditional_return": "where",
    "==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge",
}  # fmt: skip
PREDICATES = {"is_static": is_static, "is_constant": lambda sought, value: is_constant(value, sought)}
TUPLE_OPERATIONS = {
    "print": lambda t: t,
    "get": lambda t, index: tuples.get(t, index.value),
    "find": tuples.find,
    "dynamic_leaves": lambda t: str(len(dynamic_leaves(t))),
    "tuple_cat": tuples.tuple_cat,
    "==": tuples.equal,
    "!=": lambda a, b: apply("logical_not", tuples.equal(a, b)),
}


def rows(name, count):
    lines = (Path(__file__).parent / "data" / f"{name}.tsv").read_text().splitlines()
    table = [line.split("\t") for line in lines if not line.startswith("#")]
    assert len(table) == count
    return table


def outcome(function, *args):
    try:
        return function(*args)
    except LayoutError:
        return "error"


def test_layouts():
    results = [(text, want, render(outcome(evaluate, text))) for text, want in rows("layout", 905)]
    assert [(text, want, got) for text, want, got in results if got != want] == []


def test_static_integers():
    answers = defaultdict(list)
    for _header, op, operands, result, kind in rows("static_int", 579):
        name = (UNARY if " " not in operands else OTHERS).get(op, op)
        answers[name, operands].append((result, kind))

    # Where the headers disagree, the static answer wins. Where the C++ does not compile, any right answer will do.
    uncompiled = {("shiftl", "_0 3"): "0", ("shiftl", "_1 -1"): "0", ("shiftr", "_0 3"): "0", ("shiftr", "_1 -1"): "2"}
    visible_remainders = {("safe_div", "_7 2"), ("safe_div", "-7 _2")}
    mismatches = []
    for (name, operands), given in answers.items():
        args = map(evaluate, operands.split())
        got = PREDICATES[name](*args) if name in PREDICATES else outcome(apply, name, *args)
        want = max((result for result, _ in given), key=lambda result: result.startswith("_"))
        want = "error" if (name, operands) in visible_remainders else uncompiled.get((name, operands), want)
        kind = "bool" if isinstance(known(got), bool) else "int"
        kinds = {kind for _, kind in given}
        if show(got) != want or (want != "error" and kinds != {"-"} and kind not in kinds):
            mismatches.append((name, operands, given, show(got), kind))
    assert mismatches == []


def test_tuples():
    mismatches = []
    for op, operands, want in rows("tuple", 72):
        args = [evaluate("0" if text == "int" else text) for text in operands.split()]
        got = show(outcome(TUPLE_OPERATIONS[op], *args))
        if got != want:
            mismatches.append((op, operands, want, got))
    assert mismatches == []


def test_atoms_print_back():
    assert [text for (text,) in rows("atoms", 45) if render(evaluate(text)) != text] == []


def test_a_printed_shared_atom_swizzles_its_byte_addresses():
    for printed, bits, swizzle, layout in rows("smem_atoms", 24):
        atom, width = evaluate(printed), int(bits) // 8
        indices = np.arange(atom.size)
        assert np.array_equal(atom(indices) * width, evaluate(swizzle)(evaluate(layout)(indices) * width)), printed
