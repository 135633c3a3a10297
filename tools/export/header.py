"""NAME.h: a kernel's functions, with each argument and axis documented."""

import textwrap
import zlib
from collections.abc import Iterator, Mapping, Sequence

from turnout.dsl.declarations import ScalarType, TensorType, axis_of, options
from turnout.dsl.labels import label
from turnout.dsl.switches import Mapped, Switch, one_of, spell, spell_all
from turnout.runtime.arguments import default_value
from turnout.runtime.manifest import Interface, Variant
from turnout.tools.export.api import SETTINGS, STAMP, Api, Argument, Axis
from turnout.tools.export.text import INDENT, WIDTH, comment, folded, handwritten

MARK = "Written by `turnout export`."
OPTIONS = "the other arguments, or NULL for their defaults"
ROLES = {"In": "read", "Out": "written", "InOut": "read and written"}


def header(api: Api, variants: Sequence[Variant]) -> str:
    function = api.function
    built = "\n".join(f"  {label(each.arch, each.choice, api.interface.axes)}" for each in variants)
    usage = f"What a caller may leave out. Start from {function}_defaults(), since not every default is zero."
    launch = (
        f"Checks the arguments, chooses a variant of {api.interface.name}, and launches it on `stream`, which may also "
        "be a cudaStream_t. The tensors say which card. It neither waits for the card nor allocates on it, and threads "
        "may call it at once.\n\n"
        + _listed({each.name: _meaning(each) for each in api.required} | {"options": OPTIONS})
    )
    parts = [
        comment(f"{MARK} Export the bundle again rather than edit it.\n\nIt has these variants:\n{built}"),
        f"#ifndef {api.guard}\n#define {api.guard}",
        handwritten("public.h"),
        '#ifdef __cplusplus\nextern "C" {\n#endif',
        *_constants(api),
        "\n".join([comment(usage), "typedef struct {", *_fields(api), f"}} {function}_options;"]),
        f"{function}_options {function}_defaults(void);",
        "\n".join([comment(launch), *folded(f"turnout_status {function}(", api.parameters, ");")]),
        comment("The bytes of `options.workspace` that are enough for every call. With 0, none needs any.")
        + f"\nsize_t {function}_workspace_size(void);",
        comment("A variant's first call loads its code, which may wait for the card. This loads them all beforehand.")
        + f"\nturnout_status {function}_load(int device);",
        "#ifdef __cplusplus\n}\n#endif",
        "#endif",
    ]
    return "\n\n".join(parts) + "\n"


def stamp(api: Api) -> int:
    """Marks options that began as the defaults. It follows their fields, so another export's header has another."""
    fields = [each.type + each.name for each in api.optional]
    fields += [f"{axis.name} {axis.numbers}" for axis in api.axes.values()]
    return zlib.crc32(ascii(fields).encode()) | 1


def _listed(meanings: Mapping[str, str]) -> str:
    """Two columns, for a comment."""
    column = max(map(len, meanings)) + 4
    return "\n".join(
        textwrap.fill(meaning, WIDTH - 6, initial_indent=f"  {name}".ljust(column), subsequent_indent=" " * column)
        for name, meaning in meanings.items()
    )


def _constants(api: Api) -> Iterator[str]:
    for name, axis in api.axes.items():
        if axis.symbols:
            values = [f"{INDENT}{symbol} = {axis.numbers[text]}" for text, symbol in axis.symbols.items()]
            yield comment(f"Values of the axis {name}.") + "\nenum {\n" + ",\n".join(values) + "\n};"


def _fields(api: Api) -> Iterator[str]:
    for argument in api.optional:
        yield comment(_meaning(argument), INDENT)
        yield f"{INDENT}{argument.type}{argument.name};"
    if api.optional:
        yield ""
    for axis in api.axes.values():
        yield comment(_meaning_of_axis(axis, api.interface), INDENT)
        yield f"{INDENT}int64_t {axis.name};"
    if api.axes:
        yield ""
    for setting in SETTINGS:
        yield f"{INDENT}{setting.type + setting.name + ';':<25}{comment(setting.meaning)}"
    yield f"{INDENT}{f'uint32_t {STAMP};':<25}{comment('Leave it as it is.')}"


def _meaning(argument: Argument) -> str:
    parameter = argument.parameter
    renamed = "" if argument.name == parameter.name else f"{parameter.name} in Python; "
    if isinstance(parameter, ScalarType):
        default = "" if argument.default is None else f", by default {argument.default}"
        return f"{renamed}a scalar of type {parameter.dtype}{default}"
    dimensions = spell_all(getattr(dimension, "name", dimension) for dimension in parameter.dimensions)
    facts = [ROLES[parameter.role], f"shape ({dimensions})", _varying(parameter.dtype), _strides(parameter)]
    return renamed + "; ".join(facts) + ("; NULL if absent" if parameter.optional else "")


def _varying(part: object) -> str:
    """A part of a tensor's type, which may follow an axis."""
    values, axis = one_of(dict.fromkeys(map(spell, options(part)))), axis_of(part)
    if isinstance(part, Mapped):
        pairs = list(zip(map(spell, part.switch.values), map(spell, part.results)))
        cases = {result: [value for value, its in pairs if its == result] for _, result in pairs}
        return ", or ".join(f"{result} if {part.switch.name} is {one_of(values)}" for result, values in cases.items())
    return f"{values} (the axis {axis.name})" if axis else values


def _strides(tensor: TensorType) -> str:
    unit, align = tensor.strides.unit, tensor.strides.align
    if unit is None or not tensor.dimensions:
        return "any strides"
    where = "the last dimension" if unit == -1 else f"dimension {_varying(unit)}"
    aligned = "rows start and end" if len(tensor.dimensions) > 1 else "it starts"
    return f"stride 1 along {where}; {aligned} on a multiple of {_varying(align)} bytes"


def _meaning_of_axis(axis: Axis, interface: Interface) -> str:
    switch = axis.switch
    renamed = "" if axis.name == switch.name else f" ({switch.name} in Python)"
    return f"An axis{renamed}: {one_of(map(axis.written, switch.values))}. {_by_default(switch, axis, interface)}"


def _by_default(switch: Switch, axis: Axis, interface: Interface) -> str:
    if switch.name in interface.picks:
        return "By default the kernel picks it from the arguments."
    if users := interface.tensors_by_axis[switch.name]:
        return f"By default it follows from {one_of(tensor.name for tensor in users)}."
    default = default_value(interface, switch)
    return "It has no default, so you must set it." if default is None else f"By default {axis.written(default)}."
