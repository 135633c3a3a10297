"""The imports and helper functions that head an emitted file. Only those that it uses are copied in."""

import re
from functools import cache
from importlib.resources import files

IMPORTS = {
    "import functools": ["functools"],
    "import itertools": ["itertools"],
    "import operator": ["operator"],
    "import cutlass": ["cutlass"],
    "import cutlass.cute as cute": ["cute"],
    "from cutlass import {}": [
        "BFloat16",
        "Boolean",
        "Float8E4M3FN",
        "Float16",
        "Float32",
        "Int16",
        "Int32",
        "Int64",
        "Uint8",
        "Uint16",
        "Uint32",
        "Uint64",
    ],
    "from cutlass._mlir.dialects import {}": ["gpu"],
    "from cutlass.cute.nvgpu import {}": ["OperandMajorMode", "warp", "warpgroup"],
    "from cutlass.experimental import {}": ["primitives"],
    "from cutlass.experimental.cuda import {}": ["TensorMap", "TensorMapSwizzle", "create_tensor_map_tiled"],
}
CONSTANTS = {"GMEM": "cutlass.AddressSpace.gmem", "SMEM": "cutlass.AddressSpace.smem"}


@cache
def _helpers() -> dict[str, str]:
    """Two blank lines part them. `ast.parse` would do, but in Python 3.11 it can fail when two threads call it."""
    functions = files(__package__).joinpath("helpers.txt").read_text(encoding="utf-8").strip().split("\n\n\n")
    return {re.findall(r"def (\w+)", function)[0]: function for function in functions}


def reserved_names() -> set[str]:
    return {*_helpers(), *CONSTANTS, *(name for names in IMPORTS.values() for name in names)}


def _words(code: str) -> set[str]:
    return set(re.findall(r"(?<![\w.])\w+", re.sub(r'(?m)^\s*(#|""").*$', "", code)))


def prelude(code: str) -> str:
    helpers, used = _helpers(), _words(code) | {"cutlass"}
    for name in reversed(helpers):  # A helper calls only those above it.
        if name in used:
            used |= _words(helpers[name])
    imports = [
        line.format(", ".join(name for name in names if name in used))
        for line, names in IMPORTS.items()
        if not used.isdisjoint(names)
    ]
    constants = [f"{name} = {value}" for name, value in CONSTANTS.items() if name in used]
    head = "\n".join(imports + [""] * bool(constants) + constants)
    return "\n\n\n".join([head, *(text for name, text in helpers.items() if name in used)])
