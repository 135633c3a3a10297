"""A kernel's variants in C: for each a row, a function that works out its launches, and the compiled code of those."""

from collections.abc import Iterator, Sequence

from turnout.dsl.dtypes import DTYPES
from turnout.dsl.errors import BundleError
from turnout.dsl.labels import label
from turnout.dsl.switches import spell
from turnout.runtime.bundle import Compiled, Files
from turnout.runtime.device import SWIZZLES
from turnout.runtime.manifest import Json, Launch, Variant
from turnout.tools.export.api import Api
from turnout.tools.export.arithmetic import Body
from turnout.tools.export.switches import arguments_of
from turnout.tools.export.tables import branch_constant, index_of, table
from turnout.tools.export.text import braced, comment, folded, indented, literal, literal_lines

MAP_RANK = 5  # the most dimensions that a tensor map has
BYTES_IN_A_LINE = 64


class Plans:
    """Variants that differ only in their code, such as those for f16 and bf16, share a function."""

    def __init__(self, api: Api, compiled: Sequence[Compiled]) -> None:
        self.api = api
        self.functions: dict[str, tuple[str, list[str]]] = {}  # by body: its name, and the variants that it serves
        self.maps: dict[str, str] = {}  # each kind of tensor map's name, by its initialiser
        self.images: dict[bytes, str] = {}  # each cubin's or PTX's name
        self.codes: dict[str, int] = {}  # each entry point's number, by its row
        self.rows = [self._row(each) for each in compiled]

    def _row(self, compiled: Compiled) -> list[str]:
        variant, api = compiled.variant, self.api
        title = label(variant.arch, variant.choice, api.interface.axes)
        function, served = self.functions.setdefault(self._body(variant), (f"tn_plan_{len(self.functions)}", []))
        served.append(title)
        outputs = [tensor.name for tensor in api.interface.tensors if tensor.role != "In"]
        written = [api.arguments[name].index for name in outputs if name not in variant.only_read]
        codes = [self._code(launch, files) for launch, files in zip(variant.launches, compiled.files)]
        values = [api.axes[name].written(value) for name, value in variant.choice.items()]
        rest = [braced([*written, "TN_NONE"]), str(variant.workspace), function, braced([*codes, "TN_NONE"])]
        return [
            f"{{{literal(title)},",
            *folded(f" {branch_constant(variant.arch)}, {{", values or ["0"], "},"),
            *folded(" ", rest, "}"),
        ]

    def _body(self, variant: Variant) -> str:
        grids = [launch.blocks for launch in variant.launches]
        scalars = [p["value"] for launch in variant.launches for p in launch.parameters if p["kind"] == "scalar"]
        body = Body(arguments_of(self.api), variant.steps, [*grids, *scalars], "tn_refuse")
        for launch, blocks in zip(variant.launches, [body.settled(grid, "blocks") for grid in grids]):
            body.add(["", f"tn_begin_launch(call, {blocks.text});"], blocks)
            for parameter in launch.parameters:
                self._pass(body, parameter)
        lines = body.lines()
        if not variant.launches:
            lines.append("(void)call;")
        return "\n".join(indented([*lines, "return true;"]))

    def _pass(self, body: Body, parameter: Json) -> None:
        kind = parameter["kind"]
        if parameter.get("dependent_launch"):
            body.add(["tn_pass_is_dependent(call);"])
        elif kind == "scalar":
            value, is_float = body.value(parameter["value"]), DTYPES[parameter["dtype"]].kind == "float"
            body.add([f"tn_pass_{'float' if is_float else 'integer'}(call, {value.text});"], value)
        elif kind == "workspace":
            body.add([f"tn_pass_counters(call, {parameter['offset']});"])
        elif kind == "address":
            body.add([f"tn_pass_address(call, {self.api.arguments[parameter['tensor']].index});"])
        else:
            body.add([f"tn_pass_tensor_map(call, &{self._map(parameter)});"])

    def _map(self, parameter: Json) -> str:
        dimensions, end = parameter["dimensions"], parameter.get("end")
        if len(dimensions) + (0 if end is None else 2) > MAP_RANK or parameter["swizzle"] not in SWIZZLES:
            raise BundleError(f"the manifest was edited: no card has the tensor map of {parameter['tensor']}")
        fields = [self.api.arguments[parameter["tensor"]].index, len(dimensions), braced(dimensions)]
        fields += [braced(parameter["box"]), f"CU_TENSOR_MAP_SWIZZLE_{SWIZZLES[parameter['swizzle']]}"]
        fields += [index_of(end), index_of(None if end is None else parameter["folded"])]
        return self.maps.setdefault(braced(fields), f"tn_map_{len(self.maps)}")

    def _code(self, launch: Launch, files: Files) -> int:
        images = [self.images.setdefault(files[kind], f"tn_{kind}_{len(self.images)}") for kind in ("cubin", "ptx")]
        sizes = [launch.threads, launch.shared_bytes, launch.cluster]
        row = braced([literal(launch.symbol), *images, *sizes, spell(launch.can_be_dependent)])
        return self.codes.setdefault(row, len(self.codes))

    def definitions(self) -> Iterator[str]:
        """The tensor maps, and then the functions."""
        yield "\n".join(f"static const tn_map_type {name} = {fields};" for fields, name in self.maps.items())
        for body, (name, served) in self.functions.items():
            title = comment("\n".join(f" {each}" for each in served))
            yield f"{title}\nstatic bool {name}(tn_call *call) {{\n{body}\n}}"

    def compiled_code(self) -> Iterator[str]:
        """The images, and `tn_code_at`. A cubin is an ELF file, whose fields a driver reads where they lie."""
        for content, name in self.images.items():
            if name.startswith("tn_ptx"):
                pieces = content.splitlines(keepends=True)
            else:
                pieces = [content[at : at + BYTES_IN_A_LINE] for at in range(0, len(content), BYTES_IN_A_LINE)]
            lines = "\n".join(literal_lines(pieces or [b""]))
            yield f"static const char {name}[] __attribute__((aligned(16))) =\n{lines};"
        codes, name = table("const tn_code", "tn_codes", [[row] for row in self.codes])
        yield codes
        found = f"return &{name}[number];" if self.codes else "return (void)number, (const tn_code *)NULL;"
        yield f"static const tn_code *tn_code_at(int number) {{ {found} }}"
