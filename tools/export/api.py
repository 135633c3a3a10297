"""What a C caller sees of a kernel: the names of its functions and arguments, and the numbers of its axes' values."""

import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from turnout.dsl.declarations import Parameter, ScalarType, TensorType
from turnout.dsl.dtypes import DType, boolean, f32
from turnout.dsl.errors import ArgumentError, BundleError
from turnout.dsl.switches import AxisValue, Switch, spell
from turnout.runtime.manifest import Interface
from turnout.tools.export.arithmetic import constant
from turnout.tools.export.text import Names, handwritten, integer, word

DEFAULT_PREFIX = "turnout"
FIRST_SYMBOL = 1001  # A caller who writes a small number for a value that is a word gets an error, and no other value.
SUFFIXES = ("_options", "_defaults", "_workspace_size", "_load")

# A kernel's header must not hide one of these from a program that has its folder among those to include from.
SYSTEM_HEADERS = """
    aio alloca assert complex ctype cuda cuda_bf16 cuda_fp16 cuda_runtime dirent dlfcn dlpack elf endian err errno error
    fcntl features fenv float glob inttypes libgen limits link locale malloc math memory poll pthread regex sched search
    semaphore setjmp signal spawn stdalign stdarg stdatomic stdbool stddef stdint stdio stdlib string strings syscall
    threads time uchar unistd values wait wchar wctype
"""


@dataclass(frozen=True)
class Setting:
    """A field that the options of every kernel have. Its default is zero."""

    type: str
    name: str
    meaning: str


SETTINGS = (
    Setting("void *", "workspace", "working memory on the card, aligned to 16 bytes, for one stream at a time"),
    Setting("size_t ", "workspace_bytes", "its size"),
    Setting("bool ", "workspace_is_zero", "Set it if you have zeroed that once, and each call saves a memset."),
    Setting("bool ", "dependent_launch", "as TURNOUT_DEPENDENT_LAUNCH=1"),
    Setting("int ", "capability", "as TURNOUT_ARCH, such as 80; with 0 it is the card's own"),
)
STAMP = "from_defaults"


@dataclass(frozen=True)
class Argument:
    parameter: Parameter
    name: str  # in the header
    index: str  # the constant for its place among the tensors, or among the scalars

    @property
    def type(self) -> str:
        """As it stands in front of a name."""
        if isinstance(self.parameter, TensorType):
            return "const DLTensor *"
        return scalar_type(self.parameter.dtype) + " "

    @property
    def default(self) -> str | None:
        """In C, or None if the caller must give it."""
        parameter = self.parameter
        if isinstance(parameter, TensorType):
            return "NULL" if parameter.optional else None
        if parameter.default is None:
            return None
        with np.errstate(over="ignore"):
            return constant(parameter.default, parameter.dtype)


@dataclass(frozen=True)
class Axis:
    switch: Switch
    name: str  # in the header
    index: str
    numbers: Mapping[str, int]  # for each value, by its spelling
    symbols: Mapping[str, str]  # the constants for those that are neither numbers nor flags

    def written(self, value: AxisValue | None) -> str:
        """A value as C has it. None leaves the choice to the arguments."""
        if value is None:
            return "TURNOUT_AUTO"
        text = spell(value)
        return self.symbols.get(text) or (text if isinstance(value, bool) else integer(self.numbers[text]))


class Api:
    """One kernel's names. `symbols` and `files` are shared by the kernels of a bundle, so that none collide."""

    def __init__(self, interface: Interface, prefix: str, symbols: Names, files: Names) -> None:
        self.interface = interface
        stem = word(interface.name) or "kernel"
        self.function = symbols.unique(f"{prefix}_{stem}", *SUFFIXES)
        self.guard = symbols.unique(f"{self.function.upper()}_H")
        self.file = _file_stem(stem, files)

        members = Names([*(setting.name for setting in SETTINGS), STAMP, "options", "stream"])
        indices = Names()
        self.arguments = {
            p.name: Argument(p, members.for_users(p.name), indices.unique(f"TN_ARG_{word(p.name)}"))
            for p in interface.parameters
        }
        self.axes: dict[str, Axis] = {}
        free = itertools.count(FIRST_SYMBOL)  # The axes share it, so that one's constant is refused by another.
        for name, switch in interface.axes.items():
            start, numbers = f"{self.function}_{word(name)}", _numbers(switch, free)
            words = [spell(value) for value in switch.values if numbers[spell(value)] != value]
            constants = {text: symbols.unique(f"{start}_{word(text) or 'value'}".upper()) for text in words}
            index = indices.unique(f"TN_AXIS_{word(name)}")
            self.axes[name] = Axis(switch, members.for_users(name), index, numbers, constants)

    @property
    def tensors(self) -> list[Argument]:
        return [each for each in self.arguments.values() if isinstance(each.parameter, TensorType)]

    @property
    def scalars(self) -> list[Argument]:
        return [each for each in self.arguments.values() if isinstance(each.parameter, ScalarType)]

    @property
    def required(self) -> list[Argument]:
        """The function's parameters. The others are fields of its options."""
        return [each for each in self.arguments.values() if each.default is None]

    @property
    def optional(self) -> list[Argument]:
        return [each for each in self.arguments.values() if each.default is not None]

    @property
    def parameters(self) -> list[str]:
        """Those of the function, as it declares them."""
        required = [each.type + each.name for each in self.required]
        return [*required, f"const {self.function}_options *options", "struct CUstream_st *stream"]


def apis_of(interfaces: list[Interface], prefix: str = DEFAULT_PREFIX) -> list[Api]:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", prefix) or prefix.lower().split("_")[0] == "tn":
        raise ArgumentError(f"--prefix must be a C name that starts with a letter, and not with tn_, but is {prefix!r}")
    shared = re.findall(r"\bturnout_\w+", handwritten("public.h"), re.IGNORECASE)
    symbols, files = Names(shared), Names()
    return [Api(interface, prefix.rstrip("_"), symbols, files) for interface in interfaces]


def scalar_type(dtype: DType) -> str:
    if dtype is f32 or dtype is boolean:
        return "float" if dtype is f32 else "bool"
    return f"{'int' if dtype.signed else 'uint'}{dtype.bits}_t"


def _file_stem(stem: str, files: Names) -> str:
    """Some file systems ignore case, so names must differ in more than that."""
    stem = stem[:200]
    if stem.lower() in SYSTEM_HEADERS.split():
        stem += "_kernel"
    return stem + files.unique(stem.lower())[len(stem) :]


def _numbers(switch: Switch, free: Iterator[int]) -> dict[str, int]:
    """A number means in C what it means as a keyword in Python: 128 a size, 1 true, and 0 the off value."""
    numerals = [int(text) for text in map(spell, switch.values) if re.fullmatch(r"-?[0-9]+", text)]
    numbers = {}
    for number in (0, 1, *numerals):
        value = switch.find(number)
        if value is not None and abs(number) < 2**63:
            numbers[spell(value)] = number
    for value in switch.values:
        if spell(value) not in numbers:
            if type(value) is int:
                raise BundleError(f"axis {switch.name} has the value {value}, which does not fit C's int64_t")
            numbers[spell(value)] = next(number for number in free if number not in numerals)
    return numbers
