"""Whether what a manifest says makes sense. Its checksum shows only that it is what somebody wrote.

Each function raises a built-in error at the first thing that does not. A variant's formulas and parameters wait until
it is loaded, since a bundle may have hundreds.
"""

import re
from collections.abc import Collection, Iterable
from typing import Any

from turnout.dsl.declarations import ScalarType, options
from turnout.dsl.dtypes import DTYPES, DType
from turnout.dsl.operations import OPERATIONS
from turnout.dsl.switches import Switch
from turnout.runtime.formulas import INPUTS, Formula, Step
from turnout.runtime.manifest import Built, Interface, Json, Variant

SUFFIXES = {"cubin": ".cubin", "ptx": ".ptx", "source": ".py"}
FAULTS = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)
_MOST_WORKSPACE = 1 << 20


def _require(holds: object, what: str, found: object) -> None:
    """`what` names the field, and `found` is what the manifest has in it."""
    if not holds:
        raise ValueError(f"it has {repr(found)[:80]} for {what}")


def _all(kind: type, what: str, items: Any) -> None:
    """Requires a list of items of one type."""
    _require(type(items) in (list, tuple) and all(type(item) is kind for item in items), what, items)


def _counts(what: str, items: Any, limit: int = 2**31) -> None:
    """Requires a list of integers from 0 to below a limit."""
    _all(int, what, items)
    _require(all(0 <= item < limit for item in items), what, items)


def check_kernel(built: Built) -> None:
    interface = built.interface
    _all(str, "names", [built.toolchain, *(parameter.name for parameter in interface.parameters), *built.ruled_out])
    for texts in (*built.builds, *built.ruled_out.values()):
        _all(str, "a list of texts", texts)
    if built.origin:
        _all(str, "the origin", list(vars(built.origin).values()))
    tensors = interface.tensors
    _require(tensors, "the tensors", tensors)
    for tensor in tensors:
        _all(DType, f"the dtype of {tensor.name}", options(tensor.dtype))
        _require(tensor.role in ("In", "Out", "InOut") and type(tensor.optional) is bool, "a tensor", tensor)
        _require(all(type(size) in (str, int, Switch) for size in tensor.dimensions), "a shape", tensor.dimensions)
    order = ["arch", *interface.selection_order]
    for axis, pick in ((axis, pick) for axis, cases in interface.picks.items() for pick in cases):
        _require(pick.when.keys() <= set(order[: order.index(axis)]), "the axes that a pick reads", pick.when)
        answers = [pick.answer] if pick.conditions is None else dict(pick.conditions).values()
        _check_formulas(interface, pick.steps, answers)
    for launch in (launch for variant in built.variants for launch in variant.launches):
        _all(str, "a launch's texts", [launch.symbol, *launch.notices])
        _counts("a launch's sizes", [launch.threads, launch.shared_bytes, launch.cluster, launch.registers])
        _require(launch.files.keys() == SUFFIXES.keys(), "a launch's files", list(launch.files))
        for kind, file in launch.files.items():
            if not (re.fullmatch(rf"\w[\w-]*\{SUFFIXES[kind]}", file["name"], re.ASCII) and file["sha256"]):
                raise ValueError(f"it names {file['name']!r}, which is not a {SUFFIXES[kind]} file in its own folder")


def check_variant(interface: Interface, variant: Variant) -> None:
    _all(str, "the tensors that are only read", variant.only_read)
    _counts("the workspace", [variant.workspace], _MOST_WORKSPACE)
    formulas = [launch.blocks for launch in variant.launches]
    for parameter in (parameter for launch in variant.launches for parameter in launch.parameters):
        if parameter["kind"] == "scalar":
            _require(parameter["dtype"] in DTYPES, "a dtype", parameter["dtype"])
            formulas.append(parameter["value"])
        elif parameter["kind"] == "workspace":
            _counts("an offset into the workspace", [parameter["offset"]], variant.workspace)
        else:
            _check_tensor_parameter(interface, parameter)
    _check_formulas(interface, variant.steps, formulas)


def _ranks(interface: Interface) -> dict[str, int]:
    return {tensor.name: len(tensor.dimensions) for tensor in interface.tensors}


def _check_tensor_parameter(interface: Interface, parameter: Json) -> None:
    rank = _ranks(interface)[parameter["tensor"]]
    _require(parameter["kind"] in ("address", "tensor_map"), "a parameter's kind", parameter["kind"])
    if parameter["kind"] == "tensor_map":
        order, end = parameter["dimensions"], parameter.get("end")
        _counts("a tensor map's dimensions", order, rank)
        _counts("a tensor map's box", [*parameter["box"], parameter["swizzle"]])
        _require(order and len(parameter["box"]) == len(order), "a tensor map's box", parameter["box"])
        if end is not None:
            _require(end in order and parameter["folded"] in (None, *range(rank)), "a tensor map's end", end)


def _check_formulas(interface: Interface, steps: list[Step], formulas: Iterable[Formula]) -> None:
    inputs: set[tuple[Any, ...]] = {("scalar", p.name, 0) for p in interface.parameters if isinstance(p, ScalarType)}
    inputs |= {(kind, name, n) for kind in INPUTS[:2] for name, rank in _ranks(interface).items() for n in range(rank)}
    inputs.add(("multiprocessors", "", 0))
    known: set[str] = set()
    _all(dict, "steps", steps)
    for step in steps:
        if "let" in step:
            _check_formula(step["be"], known, inputs)
            _all(str, "a step's name or message", [step["let"]])
            known.add(step["let"])
        else:
            _check_formula(step["require"], known, inputs)
            _all(str, "a step's name or message", [step["message"]])
    for formula in formulas:
        _check_formula(formula, known, inputs)


def _check_formula(formula: Formula, known: Collection[str], inputs: Collection[tuple[Any, ...]]) -> None:
    match formula:
        case int():
            _require(abs(formula) <= 2**63, "a constant", formula)
        case str():
            _require(formula in known, "an earlier step", formula)
        case ["const", dtype, str(text)] if dtype in DTYPES:
            float(text)
        case [op, *_] if op in INPUTS:
            _require(tuple(formula) in inputs, "an input", formula)
        case [op, dtype, *operands] if dtype in DTYPES and len(operands) == OPERATIONS[op].arity:
            for operand in operands:
                _check_formula(operand, known, inputs)
        case _:
            _require(False, "a formula", formula)
