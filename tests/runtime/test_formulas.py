"""Arithmetic outside tn.tiles runs on the host, from the manifest. It must mean what the interpreter says."""

import itertools
import json
from typing import Annotated

import numpy as np
import pytest

import turnout as tn
from turnout._kernel import definition_of
from turnout.dsl.arch import Branch
from turnout.dsl.errors import ArgumentError
from turnout.dsl.interpreter import interpret
from turnout.dsl.ir.host import HostProgram
from turnout.dsl.ir.statements import Store, Tiles, each
from turnout.runtime.formulas import evaluate

INTEGERS = [0, 1, -1, 7, -7, 31, 32, 2**24 + 1, 2**31 - 1, -(2**31)]
FLOATS = [np.float32(x) for x in (0.0, -0.0, 0.1, -2.5, 3e9, -3e38, 1e-45, np.inf, -np.inf, np.nan)]
CASES = {
    int: "a + b; a - b; a * b; a // b; a % b; a << b; a >> b; a & b; a | b; a ^ b; ~a; -a; abs(a); a / b; a < b; "
    "a == b; tn.minimum(a, b); tn.maximum(a, b); tn.cdiv(a, 7); tn.where(b != 0, a // b, -1); a.to(tn.f32); "
    "a.to(tn.f16); (a > 0) & ~(b > 0); (a > 0) ^ (b > 0); a * b >> 16",
    float: "a + b; a - b; a * b; a / b; a * b + 0.1; -a; abs(a); a <= b; a != b; tn.minimum(a, b); tn.maximum(a, b); "
    "tn.floor(a); tn.exp(a); tn.log(a); tn.sqrt(a); tn.rsqrt(a); tn.tanh(a); a.to(tn.i32); a.to(tn.boolean); "
    "a.to(tn.f16) * b.to(tn.f16); a.to(tn.bf16) + 1; tn.where(a > b, a, float('-inf'))",
}
TRANSCENDENTAL = ("tn.exp(a)", "tn.log(a)", "tn.tanh(a)")
# Where i32 arithmetic can wrap around: the true result of the step that may.
TRUE_VALUES = {
    "a + b": lambda a, b: a + b,
    "a - b": lambda a, b: a - b,
    "a * b": lambda a, b: a * b,
    "a * b >> 16": lambda a, b: a * b,
    "a // b": lambda a, b: b and a // b,
    "tn.where(b != 0, a // b, -1)": lambda a, b: b and a // b,
    "a << b": lambda a, b: a << b if 0 <= b < 32 else 0,
    "-a": lambda a, b: -a,
    "abs(a)": lambda a, b: abs(a),
    "tn.cdiv(a, 7)": lambda a, b: a + 6,
}


def traced(kind, text, dtype):
    @tn.kernel
    def kernel(out: Annotated[tn.Out, dtype, 1], a: kind, b: kind):
        result = eval(text, {"tn": tn, "a": a, "b": b})
        result = result.to(dtype) if dtype is tn.f32 or result.dtype.kind != "float" else result.to(tn.i32)
        for _ in tn.tiles(1):
            tn.store(out[0], result)

    return definition_of(kernel).trace(Branch.sm90, {})


@pytest.mark.parametrize(("kind", "text"), [(kind, text) for kind in CASES for text in CASES[kind].split("; ")])
def test_the_host_agrees_with_the_interpreter_or_refuses_an_overflow(kind, text):
    for dtype in (tn.f32, tn.i32):
        program = traced(kind, text, dtype)
        result = each(Store, program.body)[0].value
        host = HostProgram([stmt for stmt in program.body if not isinstance(stmt, Tiles)], [result])
        steps, formulas = json.loads(json.dumps([host.steps, [host.formula(result)]], allow_nan=False))
        for a, b in itertools.product(INTEGERS if kind is int else FLOATS, repeat=2):
            inputs = {("scalar", "a", 0): a, ("scalar", "b", 0): b}
            if kind is int and text in TRUE_VALUES and not -(2**31) <= TRUE_VALUES[text](a, b) < 2**31:
                with pytest.raises(ArgumentError, match="overflows"):
                    evaluate(steps, formulas, inputs)
                continue
            out = np.zeros(1, dtype.numpy)
            interpret(program, {"out": out, "a": a, "b": b})
            on_the_host = dtype.numpy.type(*evaluate(steps, formulas, inputs))
            if dtype is tn.f32 and text in TRANSCENDENTAL:  # NumPy's f32 may be a few bits from the rounded f64.
                np.testing.assert_allclose(on_the_host, out[0], rtol=5e-7)
            else:
                assert str(on_the_host) == str(out[0]), (a, b)


@tn.kernel
def scalars(out: Annotated[tn.Out, tn.f32, 4], count: int, size: int, rate: float, on: tn.boolean):
    share, area, half = tn.where(size > 0, count // size, -1), count * size, rate.to(tn.f16).to(tn.f32)
    for _ in tn.tiles(1):
        for n, value in enumerate([share, area, half, on]):
            tn.store(out[n], value.to(tn.f32))


@pytest.mark.parametrize("name", ["reference", "simulator"])
def test_results_reach_the_kernel_on_every_backend(name, monkeypatch):
    monkeypatch.setenv("TURNOUT_BACKEND", name)
    out = np.zeros(4, np.float32)
    scalars(out, -7, 2, 0.1, True)
    assert out.tolist() == [-4, -14, np.float16(0.1), 1]
    scalars(out, 5, 0, 1e6, False)
    assert out.tolist() == [-1, 0, np.inf, 0]
    with pytest.raises(ArgumentError, match=r"65,536 \* 32,768 gives 2,147,483,648, which does not fit i32; got out"):
        scalars(out, 2**16, 2**15, 0.0, False)


def test_a_requirement_sees_the_true_value_of_an_overflow():
    steps = [
        {"let": "total", "be": ["mul", "i32", 2**20, 2**20]},
        {"require": ["le", "boolean", "total", 1000], "message": "too much work"},
    ]
    with pytest.raises(ArgumentError, match=r"^too much work$"):
        evaluate(steps, [], {})


def test_repeated_squaring_stays_quick():
    steps = [{"let": "x", "be": 3}, *[{"let": "x", "be": ["mul", "i32", "x", "x"]}] * 100]
    with pytest.raises(ArgumentError, match=r"43,046,721 \* 43,046,721"):
        evaluate(steps, ["x"], {})
