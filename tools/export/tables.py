"""The data that the handwritten C goes by: Turnout's dtypes, branches and limits, and one kernel's signature."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import ml_dtypes

from turnout.dsl.arch import Branch, default_branch
from turnout.dsl.declarations import TensorType, axis_of, options
from turnout.dsl.dtypes import DTYPES, DType, f32
from turnout.dsl.switches import Switch, spell, spell_all
from turnout.runtime import limits
from turnout.runtime.arguments import default_value
from turnout.runtime.device import LARGE_TENSOR_BIT, SMALL_TENSOR_BYTES
from turnout.runtime.manifest import Interface
from turnout.runtime.strides import unit_dimensions
from turnout.runtime.tensor_maps import EMPTY_ROW
from turnout.tools.export.api import Api
from turnout.tools.export.arithmetic import constant, dtype_constant
from turnout.tools.export.text import INDENT, braced, folded, indented, literal

ROLES = {"In": "TN_IN", "Out": "TN_OUT", "InOut": "TN_IN_OUT"}
LIMITS = {
    "MAX_EXTENT": limits.MAX_EXTENT,
    "MAX_STRIDE_BYTES": limits.MAX_STRIDE_BYTES,
    "END_ROWS": limits.END_ROWS,
    "EMPTY_ROW": EMPTY_ROW,
    "SMALL_TENSOR_BYTES": SMALL_TENSOR_BYTES,
    "LARGE_TENSOR_BIT": LARGE_TENSOR_BIT,
}

_DTYPE_ROW = """\
typedef struct {
    const char *name, *long_name;
    int code, bits; /* as DLPack has them */
    bool is_signed;
    CUtensorMapDataType tma;
    int fraction_bits; /* The rest are for floats. */
    float largest;
    bool saturates;
} tn_dtype;
"""


def branch_constant(branch: Branch) -> str:
    return f"TN_{branch.name.upper()}"


def index_of(number: int | None) -> str:
    return "TN_NONE" if number is None else str(number)


def defined(numbers: Mapping[str, int]) -> str:
    return "\n".join(f"#define TN_{name} {number}" for name, number in numbers.items())


def enum(constants: Iterable[str]) -> list[str]:
    names = list(constants)
    return folded("enum { ", names, " };") if names else []


def table(kind: str, name: str, rows: list[list[str]]) -> tuple[str, str]:
    """An array whose rows may take several lines, and what points to it. C has no empty arrays."""
    if not rows:
        return "", "NULL"
    lines = [line for *first, last in rows for line in (*first, last + ",")]
    return "\n".join([f"static {kind} {name}[] = {{", *indented(lines), "};"]), name


def hardware() -> str:
    """What is the same for every kernel."""
    dtypes, _ = table("const tn_dtype", "tn_dtypes", [[_dtype_row(dtype)] for dtype in DTYPES.values()])
    parts = [
        defined(LIMITS | {"BRANCHES": len(Branch)}),
        "\n".join(enum([*map(dtype_constant, DTYPES.values()), "TN_DTYPES"])),
        _DTYPE_ROW + "\n" + dtypes,
        "/* A branch goes by the compute capability of its own cards. */\n"
        + "\n".join(enum(f"{branch_constant(branch)} = {branch.value}" for branch in Branch)),
        *_branch_functions(),
    ]
    return "\n\n".join(parts)


def _dtype_row(dtype: DType) -> str:
    largest = ml_dtypes.finfo(dtype.numpy).max if dtype.kind == "float" else 0  # type: ignore[no-untyped-call]
    names = [literal(dtype.name), literal(dtype.long_name)]
    floats = [dtype.fraction_bits, constant(largest, f32), spell(dtype.saturates_at is not None)]
    return braced(
        [*names, dtype.dlpack, dtype.bits, spell(dtype.signed), f"CU_TENSOR_MAP_DATA_TYPE_{dtype.tma}", *floats]
    )


def _any_of(variable: str, branches: Iterable[Branch]) -> str:
    return " || ".join(f"{variable} == {branch_constant(branch)}" for branch in branches) or "false"


def _branch_functions() -> Iterator[str]:
    cases = [f"{INDENT}case {branch_constant(branch)}:" for branch in Branch]
    yield "\n".join(
        [
            "/* The branch that is named after these cards, or 0. */",
            "static int tn_own_branch(int capability) {\n    switch (capability) {",
            *cases,
            "        return capability;\n    default:\n        return 0;\n    }\n}",
        ]
    )

    capabilities = range(min(branch.value for branch in Branch), max(branch.value for branch in Branch) + 2)
    *runs, (latest, _) = [(branch, max(run)) for branch, run in itertools.groupby(capabilities, default_branch)]
    yield "\n".join(
        [
            "/* As ARCH_SWITCH, but that no card gets code which it cannot load. */",
            "static int tn_default_branch(int capability) {",
            *(f"{INDENT}if (capability <= {last}) return {branch_constant(branch)};" for branch, last in runs),
            f"{INDENT}return {branch_constant(latest)};\n}}",
        ]
    )

    only_their_own = _any_of("branch", (branch for branch in Branch if not branch.runs_on(branch.value + 1)))
    yield (
        "static bool tn_runs_on(int branch, int capability) {\n"
        f"{INDENT}return {only_their_own} ? capability == branch : capability >= branch;\n}}"
    )
    with_erratum = _any_of("capability", (branch for branch in Branch if branch.cards.small_map_erratum))
    yield f"static bool tn_has_small_map_erratum(int capability) {{ return {with_erratum}; }}"


def named_dimensions(interface: Interface) -> list[str]:
    dimensions = (dimension for tensor in interface.tensors for dimension in tensor.dimensions)
    return list(dict.fromkeys(dimension for dimension in dimensions if isinstance(dimension, str)))


def tensor_rows(api: Api) -> list[list[str]]:
    names = named_dimensions(api.interface)
    return [_tensor_row(api, tensor, names) for tensor in api.interface.tensors]


def _tensor_row(api: Api, tensor: TensorType, names: list[str]) -> list[str]:
    def part(declared: object, written: Callable[[Any], str]) -> str:
        axis, results = axis_of(declared), braced(map(written, options(declared)))
        if axis is None:
            return braced(["TN_FIXED", "TN_NONE", results])
        return braced(["TN_IS_AXIS" if declared is axis else "TN_FOLLOWS_AXIS", api.axes[axis.name].index, results])

    def dimension(declared: str | int | Switch) -> str:
        if isinstance(declared, Switch):
            return braced([literal(declared.name), "TN_IS_AXIS", api.axes[declared.name].index])
        if isinstance(declared, str):
            return braced([literal(declared), "TN_NAMED", names.index(declared)])
        return braced([literal(str(declared)), "TN_FIXED", declared])

    dimensions = list(map(dimension, tensor.dimensions)) or ['{"", TN_FIXED, 0}']
    parts = [
        part(tensor.dtype, dtype_constant),
        part(tensor.strides.unit, lambda unit: index_of(tensor.dimension(unit))),
        part(tensor.strides.align, str),
        literal(" or ".join(map(spell, dict.fromkeys(options(tensor.dtype))))),
        literal(" or ".join(map(str, sorted(unit_dimensions(tensor).values())))),
    ]
    return [
        f"{{{literal(tensor.name)}, {ROLES[tensor.role]}, {spell(tensor.optional)}, {len(tensor.dimensions)},",
        *folded(" {", dimensions, "},"),
        *folded(" ", parts, "}"),
    ]


def scalar_rows(api: Api) -> list[list[str]]:
    positions = list(api.arguments)
    return [
        [braced([literal(scalar.name), f"TN_{scalar.dtype.name.upper()}", positions.index(scalar.name)])]
        for scalar in (argument.parameter for argument in api.scalars)
    ]


def axis_rows(api: Api, picks: Mapping[str, str]) -> list[list[str]]:
    """`picks` names the function of each axis that has one."""
    rows = []
    for name, axis in api.axes.items():
        switch = axis.switch
        fallbacks = {spell(lacking): other for lacking, other in switch.fallback.items()}
        values = [
            braced([axis.written(value), literal(spell(value)), axis.written(fallbacks.get(spell(value)))])
            for value in switch.values
        ]
        otherwise = axis.written(default_value(api.interface, switch))
        fields = [literal(name), picks.get(name, "NULL"), otherwise, axis.written(switch.off), switch.opt_in]
        rows.append([f"{{{spell_all(fields)}, {len(values)},", *folded(" {", values, "}}")])
    return rows
