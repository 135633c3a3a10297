"""Every operation that a manifest may hold gives the same bits in C as in Python, or the same refusal."""

import itertools
import math
import random

import numpy as np
import pytest
from driver.library import library
from exported.building import exported_library
from exported.calling import CUDA, Tensor
from exported.comparing import CAPABILITIES, both
from exported.uncompiled import by_hand, write

import turnout as tn
from turnout.dsl.declarations import ScalarType, TensorType
from turnout.dsl.dtypes import DTYPES, SCALAR_DTYPES
from turnout.dsl.errors import BundleError
from turnout.dsl.operations import COMPARISONS, OPERATIONS, integer_range
from turnout.runtime.bundle import Bundle
from turnout.runtime.manifest import Interface
from turnout.tools.export.folder import export

# Lowering makes these for the code of a thread, and never for the host.
ON_THE_CARD = {"by_reciprocal", "hidden_sign", "hidden_zero", "unsigned_min", "ones_from"}
FLOATS = (0.0, -0.0, 0.1, -2.5, 0.5, 3.0, 1e-7, 1e-45, 464.0, 65520.0, 3000000000.0, -3e38, math.inf, math.nan)
INTEGERS = (0, 1, -1, 7, -7, 31, 32, 63, 0x7C00, 2**24 + 1, 2**31 - 1, -(2**31), 2**32 - 1, 2**63 - 1, -(2**63))
MOST_CALLS = 16  # for one formula
X = {"x": Tensor(1 << 40, (4,), None, (2, 32, 1), (CUDA, CAPABILITIES.index(90)))}


def scalar(dtype, n=0):
    """A dtype that no argument may have is made from one that it may."""
    if dtype in SCALAR_DTYPES:
        return ["scalar", f"{dtype}_{n}", 0]
    return ["cast", dtype.name, scalar(dtype.computed_in, n)]


def formulas():
    for op, dtype in itertools.product(OPERATIONS.keys() - ON_THE_CARD, SCALAR_DTYPES):
        operands = [scalar(dtype, n) for n in range(OPERATIONS[op].arity)]
        if op == "where":
            operands[0] = scalar(tn.boolean)
        if op == "pick_bytes":
            operands[2] = 0x7310
        is_for_32_bits = op in ("mulhi", "pick_bytes") and dtype is not tn.i32
        if dtype.kind in OPERATIONS[op].kinds and op not in ("cast", "bitcast") and not is_for_32_bits:
            yield [op, "boolean" if op in COMPARISONS else dtype.name, *operands]
    for source, target in itertools.product(SCALAR_DTYPES, DTYPES.values()):
        yield ["cast", target.name, scalar(source)]
    for first, second in [(tn.f32, tn.i32), (tn.f32, tn.u32), (tn.f16, tn.i16), (tn.bf16, tn.i16), (tn.e4m3, tn.u8)]:
        yield ["bitcast", second.name, ["max", first.name, scalar(first), ["const", first.name, "-3.0"]]]
        yield ["bitcast", first.name, scalar(second)]

    # Of several overflows the first is named, even where C would never have worked it out.
    a, b = scalar(tn.i32), scalar(tn.i32, 1)
    product, total = ["mul", "i32", a, b], ["add", "i32", a, b]
    yield ["sub", "i32", product, total]
    yield ["min", "i32", ["max", "i32", total, 0], product]
    yield ["where", "i32", ["lt", "boolean", a, b], product, total]
    yield ["and", "boolean", ["lt", "boolean", a, 0], ["lt", "boolean", product, 0]]
    yield ["eq", "boolean", ["and", "i32", a, 1], 2]
    yield ["le", "boolean", a, a]


FORMULAS = sorted(formulas(), key=str)


def bundle_of(folder, formulas):
    case = tn.Switch("case", *range(len(formulas)))
    scalars = [ScalarType(f"{dtype}_{n}", dtype, 0) for dtype in SCALAR_DTYPES for n in range(3)]
    interface = Interface("sums", [TensorType("x", "In", tn.f32, ("n",)), *scalars], {"case": case}, {}, {})
    parameters = ([{"kind": "scalar", "dtype": formula[1], "value": formula}] for formula in formulas)
    write(folder, interface, [by_hand({"case": n}, each) for n, each in enumerate(parameters)])
    return folder


def values_of(name):
    dtype = DTYPES[name.partition("_")[0]]
    if dtype.kind == "int":
        return [value for value in INTEGERS if value in integer_range(dtype)]
    return FLOATS if dtype is tn.f32 else (False, True)


def same_but_for_nans(outcome, dtype):
    """The sign and the payload of a NaN depend on the processor."""
    if DTYPES[dtype].kind == "float" and outcome.launches:
        (value,) = outcome.launches[0]["parameters"]
        if np.isnan(np.frombuffer(value, np.float32)[0]):
            return "nan"
    return outcome


@pytest.mark.parametrize(
    "flags", [["-O0"], pytest.param(["-O3", "-march=native", "-ffp-contract=fast"], marks=pytest.mark.long)]
)
def test_each_operation_on_hard_values(tmp_path, flags, capfd):
    library()
    bundle = bundle_of(tmp_path / "bundle", FORMULAS)
    built = exported_library(bundle, tmp_path / "c", *flags, "-fsanitize=undefined,float-cast-overflow")
    draw, differences, overflows = random.Random(0), [], 0
    with both(bundle, built) as sides:
        for case, formula in enumerate(FORMULAS):
            names = [
                each.name
                for each in sides.bundle.kernels["sums"].interface.parameters
                if f"'{each.name}'" in str(formula)
            ]
            calls = list(itertools.product(*map(values_of, names)))
            for values in draw.sample(calls, min(len(calls), MOST_CALLS if len(flags) == 1 else 400)):
                arguments = X | dict(zip(names, values), case=case)
                in_python, in_c = sides.python("sums", arguments), sides.c("sums", arguments)
                overflows += "overflows" in in_c.message
                if same_but_for_nans(in_c, formula[1]) != same_but_for_nans(in_python, formula[1]):
                    differences.append((formula, values, in_c, in_python))
    assert not differences, "\n".join(map(str, differences))
    assert overflows > 25
    assert "runtime error" not in capfd.readouterr().err


def test_an_operation_with_no_form_in_c_is_refused_by_name(tmp_path):
    bundle = Bundle(bundle_of(tmp_path / "bundle", [["hidden_zero", "i32", scalar(tn.i32)]]))
    with pytest.raises(BundleError, match=r"cannot export sums: .* has the operation hidden_zero on i32"):
        export(bundle, tmp_path / "c")
    assert not (tmp_path / "c").exists()
