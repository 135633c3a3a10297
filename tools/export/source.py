"""NAME.c: the handwritten C, then what is the kernel's own, then its compiled code."""

from collections.abc import Iterator, Sequence

from turnout.dsl.declarations import TensorType
from turnout.dsl.dtypes import f32
from turnout.dsl.labels import read_label
from turnout.dsl.switches import spell_all
from turnout.runtime.bundle import Compiled
from turnout.runtime.launcher import workspace_bytes
from turnout.runtime.manifest import Built, Variant
from turnout.tools.export import tables
from turnout.tools.export.api import SETTINGS, STAMP, Api, Argument
from turnout.tools.export.header import MARK, stamp
from turnout.tools.export.plans import Plans
from turnout.tools.export.switches import pick_function, switch_function
from turnout.tools.export.text import Names, comment, folded, handwritten, indented, literal

HANDWRITTEN = (
    "types.c",
    "messages.c",
    "arithmetic.c",
    "strides.c",
    "arguments.c",
    "variants.c",
    "overlap.c",
    "cards.c",
    "launches.c",
    "calls.c",
)
PARTS = (
    "What every kernel shares: the checks, the fallbacks and the launcher",
    "This kernel's dispatch: its picks, and the switch from axes to a variant",
    "Its signature and its functions",
    "Each variant's grids and parameters",
    "The compiled code",
)


def source(api: Api, built: Built, compiled: Sequence[Compiled], bundle: str) -> str:
    """`compiled` has the variants to export, and `bundle` is what messages call their folder."""
    variants = [each.variant for each in compiled]
    plans = Plans(api, compiled)
    names = Names()
    picks = {name: names.unique(f"tn_pick_{api.axes[name].name}") for name in api.interface.picks}
    contents = "\n".join(f"  Part {number}. {title}" for number, title in enumerate(PARTS, 1))
    indices = [[each.index for each in group] for group in (api.tensors, api.scalars, api.axes.values())]
    parts = [
        comment(f"{MARK} Export the bundle again rather than edit it.\n\n{contents}"),
        f'#include "{api.file}.h"',
        handwritten("includes.c"),
        "/* The sizes of this kernel's tables. */\n" + tables.defined(_sizes(api, built, variants, plans, bundle)),
        _title(1),
        tables.hardware(),
        *map(handwritten, HANDWRITTEN),
        _title(2),
        "\n".join(line for group in indices for line in tables.enum(group)),
        *(pick_function(api, name, function) for name, function in picks.items()),
        switch_function(api, variants),
        _title(3),
        "\n".join(f"static bool {name}(tn_call *call);" for name, _ in plans.functions.values()),
        *_kernel(api, built, plans, picks, bundle),
        *_functions(api, variants),
        _title(4),
        *plans.definitions(),
        _title(5),
        *plans.compiled_code(),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _title(number: int) -> str:
    return comment(f"======== Part {number}. {PARTS[number - 1]} ========")


def _sizes(api: Api, built: Built, variants: Sequence[Variant], plans: Plans, bundle: str) -> dict[str, int]:
    def most(*kinds: str) -> int:
        """Parameters of these kinds in one variant."""
        every = ([p["kind"] for launch in variant.launches for p in launch.parameters] for variant in variants)
        return max(sum(kind in kinds for kind in its) for its in every)

    interface = api.interface
    return {
        "TENSORS": len(api.tensors),
        "SCALARS": len(api.scalars),
        "AXES": len(api.axes),
        "NAMES": len(tables.named_dimensions(interface)),
        "CODES": len(plans.codes),
        "MOST_RANK": max(1, *(len(tensor.dimensions) for tensor in interface.tensors)),
        "MOST_VALUES": max((len(axis.values) for axis in interface.axes.values()), default=1),
        "MOST_LAUNCHES": max(len(variant.launches) for variant in variants),
        "MOST_PARAMETERS": most("scalar", "address", "workspace", "tensor_map"),
        "MOST_ADDRESSES": most("address", "workspace"),
        "MOST_MAPS": most("tensor_map"),
        "MESSAGE_BYTES": _message_bytes(built, bundle),
    }


def _message_bytes(built: Built, bundle: str) -> int:
    """Room for the longest of the user's messages and for every argument and axis, twice over for two branches."""
    interface = built.interface
    programs = [variant.steps for variant in built.variants]
    programs += [case.steps for cases in interface.picks.values() for case in cases]
    messages = [step.get("message", "") for steps in programs for step in steps]
    texts = [
        max(["", *messages, *built.ruled_out], key=len),
        bundle,
        built.built_with,
        *map(repr, interface.axes.values()),
    ]
    texts += [p.name + 24 * "0" * (1 + len(getattr(p, "dimensions", ()))) for p in interface.parameters]
    return 1024 + 2 * sum(len(text.encode(errors="backslashreplace")) for text in texts)


def _ruled_out(api: Api, built: Built) -> list[list[str]]:
    rows = []
    for number, labels in enumerate(built.ruled_out.values()):
        for branch, choice in filter(None, (read_label(label, api.interface.axes) for label in labels)):
            values = [api.axes[name].written(value) for name, value in choice.items()]
            rows.append(folded(f"{{{tables.branch_constant(branch)}, {{", values or ["0"], f"}}, {number}}}"))
    return rows


def _kernel(api: Api, built: Built, plans: Plans, picks: dict[str, str], bundle: str) -> Iterator[str]:
    ruled_out = _ruled_out(api, built)
    quoted = [[literal(repr(name))] for name in tables.named_dimensions(api.interface)]
    arrays = [
        tables.table("const tn_tensor", "tn_tensors", tables.tensor_rows(api)),
        tables.table("const tn_scalar", "tn_scalars", tables.scalar_rows(api)),
        tables.table("const tn_axis", "tn_axes", tables.axis_rows(api, picks)),
        tables.table("const char *const", "tn_quoted_names", quoted),
        tables.table("const tn_variant", "tn_variants", plans.rows),
        tables.table("const tn_ruled_out", "tn_ruled_out_variants", ruled_out),
        tables.table("const char *const", "tn_reasons", [[literal(reason)] for reason in built.ruled_out]),
    ]
    yield from (definition for definition, _ in arrays)
    texts = [api.interface.name, spell_all(api.arguments), bundle, built.built_with]
    counts = [len(api.scalars), len(api.axes), len(plans.rows), len(ruled_out)]
    fields = [*map(literal, texts), ", ".join(name for _, name in arrays), spell_all(counts)]
    yield "\n".join(["static const tn_kernel tn_this_kernel = {", *indented(f"{each}," for each in fields), "};"])


def _functions(api: Api, variants: Sequence[Variant]) -> Iterator[str]:
    function, options = api.function, f"{api.function}_options"
    defaults = [str(each.default) for each in api.optional] + ["TURNOUT_AUTO"] * len(api.axes)
    defaults += ["NULL" if "*" in setting.type else "0" for setting in SETTINGS]
    yield "\n".join(
        folded(f"static const {options} tn_defaults = {{", [*defaults, f"{stamp(api)}u"], "};", indent="    ")
    )
    yield f"{options} {function}_defaults(void) {{ return tn_defaults; }}"

    def passed(argument: Argument) -> str:
        value = argument.name if argument.default is None else f"options->{argument.name}"
        if isinstance(argument.parameter, TensorType):
            return f"tn_given.tensors[{argument.index}] = {value};"
        bits = f"tn_bits_of_float({value})" if argument.parameter.dtype is f32 else value
        return f"tn_given.scalars[{argument.index}] = {bits};"

    refusal = f"{api.interface.name}: the options must start as {function}_defaults(), from the header of this export"
    body = [
        "tn_request tn_given;",
        "if (!options) options = &tn_defaults;",
        f"if (options->{STAMP} != tn_defaults.{STAMP}) {{",
        *indented(folded("return tn_status(", ["TURNOUT_ARGUMENT_ERROR", literal(refusal), '""'], ");")),
        "}",
        *map(passed, api.arguments.values()),
        *(f"tn_given.axes[{axis.index}] = options->{axis.name};" for axis in api.axes.values()),
        *(f"tn_given.{setting.name} = options->{setting.name};" for setting in SETTINGS),
        "return tn_call_kernel(&tn_this_kernel, &tn_given, stream);",
    ]
    yield "\n".join([*folded(f"turnout_status {function}(", api.parameters, ") {"), *indented(body), "}"])

    size = max(workspace_bytes(variant, _has_maps(variant)) for variant in variants)
    yield f"size_t {function}_workspace_size(void) {{ return {size}; }}"
    yield f"turnout_status {function}_load(int device) {{ return tn_load_kernel(&tn_this_kernel, device); }}"


def _has_maps(variant: Variant) -> bool:
    return any(p["kind"] == "tensor_map" for launch in variant.launches for p in launch.parameters)
