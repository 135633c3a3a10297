"""Refuses a call that writes memory which another of its tensors, or another element of the same one, also holds.

Blocks run in no fixed order, so such a call has no one result. The test is exact: views that interleave, such as
`kv[:, 0]` and `kv[:, 1]`, share no byte and pass. Tensors that are only read may overlap freely.
"""

from collections.abc import Collection, Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from turnout.dsl.errors import OverlapError
from turnout.runtime.arguments import Call
from turnout.runtime.tensors import Geometry

MOST_WORK = 1_000_000  # steps of NumPy's search. Slices, transposes and reshapes of one buffer take a handful.
_ORIGIN = 1 << 60  # Only the distance between two tensors matters, so the first is put at an arbitrary address.


class _Footprint(NamedTuple):
    """The bytes that a tensor holds, counted from its address."""

    extents: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    element: int  # its size in bytes


class OverlapCheck:
    """For the calls that have one set of shapes and strides, and so differ only in their addresses."""

    def __init__(self, call: Call, written: Collection[str]) -> None:
        """Refuses a written tensor that overlaps itself, which does not depend on its address."""
        self.names = call.given
        geometries = [call.tensors[name] for name in call.given]
        self.footprints = [_footprint(geometry) for geometry in geometries]
        spans = {n: geometry.span for n, geometry in enumerate(geometries) if not geometry.empty}
        outputs = [n for n in spans if self.names[n] in written]
        for n in outputs:
            if _overlaps_itself(self.footprints[n]):
                shape, strides = tuple(geometries[n].shape), tuple(map(int, geometries[n].strides))
                raise OverlapError(
                    f"{self.names[n]} is written to, but with shape {shape} and strides {strides} its elements "
                    "overlap. Pass a contiguous tensor"
                )
        # Each pair has the distances from the output to the other tensor between which their spans meet.
        self.pairs = [
            (output, other, -spans[other], spans[output])
            for output in outputs
            for other in spans
            if other not in outputs or other < output
        ]

    def __call__(self, addresses: Sequence[int]) -> None:
        """Refuses these addresses of the call's tensors, if they put an output over another tensor."""
        for output, other, least, most in self.pairs:
            distance = addresses[other] - addresses[output]
            if least < distance < most and _overlap(self.footprints[output], self.footprints[other], distance):
                name = self.names[output]
                raise OverlapError(
                    f"{name} is written to, but it overlaps {self.names[other]} in memory. Give {name} memory of its "
                    f"own, or pass a copy of {self.names[other]}"
                )


def _footprint(geometry: Geometry) -> _Footprint:
    """A dimension of one element, or one that is broadcast, adds no byte. `check_writable` refuses the latter."""
    size = geometry.dtype.bytes
    steps = [(extent, int(stride * size)) for extent, stride in zip(geometry.shape, geometry.strides)]
    steps = [(extent, stride) for extent, stride in steps if extent > 1 and stride]
    return _Footprint(tuple(extent for extent, _ in steps), tuple(stride for _, stride in steps), size)


def _overlaps_itself(tensor: _Footprint) -> bool:
    """Two elements differ first along some dimension, and moving both keeps their distance.

    So it is enough to compare, for each dimension, its first slice with the rest.
    """
    for n, (extent, stride) in enumerate(zip(tensor.extents, tensor.strides)):
        first = _Footprint(tensor.extents[n + 1 :], tensor.strides[n + 1 :], tensor.element)
        rest = _Footprint((extent - 1, *first.extents), (stride, *first.strides), tensor.element)
        if _overlap(first, rest, stride):
            return True
    return False


@lru_cache(maxsize=4096)  # Views of a new buffer lie as far apart as those of the last one did.
def _overlap(first: _Footprint, second: _Footprint, distance: int) -> bool:
    """Whether they share a byte, when the second starts `distance` bytes after the first."""
    try:
        return np.shares_memory(_placed(first, _ORIGIN), _placed(second, _ORIGIN + distance), max_work=MOST_WORK)  # type: ignore[arg-type]
    except (np.exceptions.TooHardError, OverflowError, ValueError):
        raise OverlapError(
            "a tensor that is written to has strides so irregular that Turnout cannot tell whether it overlaps itself "
            "or another argument. Pass a contiguous tensor"
        ) from None


def _placed(tensor: _Footprint, address: int) -> np.ndarray[Any, Any]:
    """An array with this footprint, for NumPy to reason about. There is no memory behind it, so never read it."""
    layout = {"shape": tensor.extents, "strides": tensor.strides, "typestr": f"|V{tensor.element}"}
    return np.asarray(SimpleNamespace(__array_interface__={**layout, "data": (address, True), "version": 3}))
