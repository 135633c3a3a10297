"""What a kernel declares about its arguments. The tracer reads these from annotations, the runtime from a manifest."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from turnout.dsl.dtypes import DType
from turnout.dsl.errors import KernelError
from turnout.dsl.switches import AxisValue, Mapped, Switch

Choice = Mapping[str, AxisValue]
"""One value for each of a kernel's axes."""


class _Absent:
    def __repr__(self) -> str:
        return "tn.absent"


absent: Any = _Absent()
"""As a tensor's default: the caller may leave it out, or pass None."""


def options(item: Any) -> tuple[Any, ...]:
    """The values that a part of a declaration can take."""
    if isinstance(item, Mapped):
        return item.results
    return item.values if isinstance(item, Switch) else (item,)


def chosen(item: Any, choice: Choice) -> Any:
    """The value that a part of a declaration takes in one variant."""
    if isinstance(item, Mapped):
        return item.results[item.switch.values.index(choice[item.switch.name])]
    return choice[item.name] if isinstance(item, Switch) else item


def axis_of(item: Any) -> Switch | None:
    """The axis that a part of a declaration follows."""
    return item.switch if isinstance(item, Mapped) else item if isinstance(item, Switch) else None


@dataclass(frozen=True)
class Strides:
    """Which dimension has stride 1, by number or name, and how many bytes each row along it is aligned to.

    `unit=None` takes any strides. Either field may be a switch, which takes the first value that fits the argument.
    """

    unit: int | str | Switch | Mapped | None = -1
    align: int | Switch | Mapped = 16

    def __post_init__(self) -> None:
        if not all(type(align) is int and align in (1, 2, 4, 8, 16) for align in options(self.align)):
            raise KernelError(f"tn.Strides aligns to 1, 2, 4, 8 or 16 bytes, not {self.align}")


@dataclass(frozen=True)
class TensorType:
    """A tensor parameter. Its dtype, its static sizes and its strides may each follow an axis."""

    name: str
    role: str  # "In", "Out" or "InOut"
    dtype: DType | Switch | Mapped
    dimensions: tuple[str | int | Switch, ...]  # a name for a run-time size, or a static size
    strides: Strides = Strides()
    optional: bool = False  # A caller may leave it out, and it is then empty.

    def dimension(self, unit: int | str | None) -> int | None:
        """The number of the dimension that `Strides.unit` means."""
        rank = len(self.dimensions)
        if unit is None or not rank:
            return None
        if isinstance(unit, str) and unit in self.dimensions:
            return self.dimensions.index(unit)
        if type(unit) is int and -rank <= unit < rank:
            return unit % rank
        raise KernelError(f"{self.name} has no dimension {unit!r} to give a unit stride: it has {self.dimensions}")

    def geometry(self, choice: Choice) -> tuple[int | None, int]:
        """The unit dimension and the alignment in bytes, for one variant."""
        unit = self.dimension(chosen(self.strides.unit, choice))
        size = chosen(self.dtype, choice).bytes
        return unit, size if unit is None else max(chosen(self.strides.align, choice), size)

    @property
    def switches(self) -> list[Switch]:
        """The axes that its type follows."""
        parts = (self.dtype, *self.dimensions, self.strides.unit, self.strides.align)
        return [axis for axis in map(axis_of, parts) if axis]


@dataclass(frozen=True)
class ScalarType:
    """A scalar parameter. Its value is known only at the call."""

    name: str
    dtype: DType
    default: bool | int | float | None = None


Parameter = TensorType | ScalarType
