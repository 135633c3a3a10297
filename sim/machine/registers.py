"""Where a warp keeps its values: one array of (slot, lane) for each register width, seen through typed views.

Constants and special registers have slots too, so that every operand is read in the same way.
"""

import re
import struct
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from turnout.sim.faults import Fault
from turnout.sim.machine.lanes import ALL, LANE, WARP
from turnout.sim.numerics.dtypes import DTYPES, Array, DType, poison

PREDICATE = 0  # a file is named by its width in bytes, but for this one
FILES = (PREDICATE, 1, 2, 4, 8)
Dim3 = tuple[int, int, int]


class Register(NamedTuple):
    file: int
    slot: int


class Place(NamedTuple):
    """Where a warp is in its launch."""

    grid: Dim3
    block: Dim3
    cluster: int
    threads: int
    warp: int

    @property
    def rank(self) -> int:
        return self.block[0] % self.cluster


Special = Callable[[Place], int | Array]

_VECTORS: dict[str, Callable[[Place], tuple[int | Array, ...]]] = {
    "%tid": lambda at: (WARP * at.warp + LANE, 0, 0),
    "%ntid": lambda at: (at.threads, 1, 1),
    "%ctaid": lambda at: at.block,
    "%nctaid": lambda at: at.grid,
    "%clusterid": lambda at: (at.block[0] // at.cluster, *at.block[1:]),
    "%nclusterid": lambda at: (at.grid[0] // at.cluster, *at.grid[1:]),
    "%cluster_ctaid": lambda at: (at.rank, 0, 0),
    "%cluster_nctaid": lambda at: (at.cluster, 1, 1),
}


def _component(vector: str, axis: int) -> Special:
    return lambda at: _VECTORS[vector](at)[axis]


SPECIALS: dict[str, Special] = {
    **{f"{vector}.{name}": _component(vector, axis) for vector in _VECTORS for axis, name in enumerate("xyz")},
    "%laneid": lambda at: LANE,
    "%warpid": lambda at: at.warp,
    "WARP_SZ": lambda at: WARP,
    "%cluster_ctarank": lambda at: at.rank,
    "%cluster_nctarank": lambda at: at.cluster,
    "%lanemask_eq": lambda at: 1 << LANE,
    "%lanemask_lt": lambda at: (1 << LANE) - 1,
    "%lanemask_le": lambda at: (2 << LANE) - 1,
    "%lanemask_ge": lambda at: ALL << LANE & ALL,
    "%lanemask_gt": lambda at: ALL << LANE << 1 & ALL,
}


def file_of(dtype: DType) -> int:
    return PREDICATE if dtype.kind == "b" else dtype.itemsize


def integer(text: str) -> int | None:
    """The value of an integer literal, or None if the text is something else."""
    match = re.fullmatch(r"([+-]?)(0[xX][0-9a-fA-F]+|0[bB][01]+|[1-9]\d*|(0[0-7]*))U?", text)
    return int(match[1] + match[2], 8 if match[3] else 0) if match else None


def literal_bits(text: str, dtype: DType) -> int:
    """The bits of a literal where an instruction wants a `dtype`."""
    value: float | None = integer(text)
    if isinstance(value, int) and dtype.kind != "f":
        return int(value != 0) if dtype.kind == "b" else value % 256**dtype.itemsize
    if re.fullmatch(r"0[fF][0-9a-fA-F]{8}|0[dD][0-9a-fA-F]{16}", text):
        if len(text) - 2 == 2 * dtype.itemsize:
            return int(text[2:], 16)
        (value,) = struct.unpack(f">{text[1].lower()}", bytes.fromhex(text[2:]))
    elif re.fullmatch(r"[+-]?(\d+\.\d*|\.\d+)([eE][+-]?\d+)?", text):
        value = float(text)
    if value is None or dtype.kind != "f":
        raise Fault(f"`{text}` is neither a declared name nor a literal of the instruction's type")
    return int.from_bytes(np.array(value, dtype).tobytes(), "little")


class RegisterLayout:
    """Hands out slots while a program is read, then makes each warp's registers."""

    def __init__(self) -> None:
        self.sizes = dict.fromkeys(FILES, 0)
        self.views: dict[tuple[int, DType], int] = {}  # file and type → index among a warp's views
        self._constants: dict[tuple[int, int], Register] = {}
        self._specials: list[tuple[Register, Special]] = []
        self._template: dict[int, Array] = {}
        self.predicates = self.view(PREDICATE, DTYPES["pred"])
        self.words = self.view(4, DTYPES["u32"])

    def fresh(self, file: int) -> Register:
        self.sizes[file] += 1
        return Register(file, self.sizes[file] - 1)

    def constant(self, file: int, bits: int) -> Register:
        if (file, bits) not in self._constants:
            self._constants[file, bits] = self.fresh(file)
        return self._constants[file, bits]

    def special(self, file: int, value: Special) -> Register:
        self._specials.append((self.fresh(file), value))
        return self._specials[-1][0]

    def view(self, file: int, dtype: DType) -> int:
        """A type narrower than its file sees the low bits."""
        return self.views.setdefault((file, dtype), len(self.views))

    def freeze(self) -> None:
        for file, size in self.sizes.items():
            raw = poison(size * WARP * file).view(f"u{file}") if file else np.ones(size * WARP, bool)
            self._template[file] = raw.reshape(size, WARP)
        for (file, bits), register in self._constants.items():
            self._template[file][register.slot] = bits
        self.constant_words: Array = np.zeros(self.sizes[4], bool)
        self.constant_words[[register.slot for register in self._constants.values() if register.file == 4]] = True

    def instantiate(self, place: Place) -> list[Array]:
        files = {file: values.copy() for file, values in self._template.items()}
        for register, value in self._specials:
            files[register.file][register.slot] = value(place)
        return [files[file].view(dtype)[:, :: max(file // dtype.itemsize, 1)] for file, dtype in self.views]
