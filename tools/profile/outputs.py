"""Which launches run in full under the profiler, and what the outputs of the others hold."""

from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from turnout.dsl.dtypes import DType
from turnout.dsl.interpreter import Array
from turnout.dsl.ir import statements as ir
from turnout.tools.profile.launch import LaunchProfile
from turnout.tools.profile.survey.steering import steering, tensors_read
from turnout.tools.profile.survey.work import Work

QUICK = 2e8  # an effort: about a second of the reference interpreter
SLOW = 20 * QUICK  # From here on, the user is told what they are waiting for.
_MOST_NARROW_INTEGERS = 1 << 24  # A larger tensor of them is a mask of dropout, or quantised weights.
_MOST_LATE_EFFORT = 30 * QUICK
_MOST_PUT_OFF = 4  # calls. Each keeps its tensors alive.
_PERIOD = 1_000_003  # a prime, so that no two rows of a tensor get the same numbers


def needed(
    launches: Sequence[ir.Tiles], tensors: Mapping[str, Array], outputs: Collection[str], integers_matter: bool
) -> list[bool]:
    """For each launch of a call: whether it steers a later one, gives integers that may, or feeds one that does."""
    found: list[bool] = []
    wanted: set[str] = set()
    for launch in reversed(launches):
        written = {tensor for tensor in ir.stored_tensors(launch.body) if tensors[tensor.name].size}
        may_steer = integers_matter and any(_may_steer(each, launch, tensors, outputs) for each in written)
        is_needed = may_steer or any(each.name in wanted for each in written)
        wanted |= tensors_read(ir.walk(launch.body) if is_needed else steering(launch.body, with_coordinates=True))
        found.insert(0, is_needed)
    return found


def _may_steer(tensor: ir.Tensor, launch: ir.Tiles, tensors: Mapping[str, Array], outputs: Collection[str]) -> bool:
    if tensor.dtype.kind != "int" or any(flag.access.tensor is tensor for flag in ir.each(ir.Signal, launch.body)):
        return False
    # Beside products, integers that a kernel also reads are its locks and counters. Those of int8 products are sums.
    products = ir.each(ir.Matmul, launch.body)
    if products and (tensor.name not in outputs or any(each.target.dtype.kind == "int" for each in products)):
        return False
    return tensor.dtype.bits >= 32 or tensors[tensor.name].size <= _MOST_NARROW_INTEGERS


@dataclass
class PutOff:
    """The launches of one call that did not compute their results."""

    tensors: Mapping[str, Array]
    owners: Mapping[str, Any] | None  # what keeps those alive, or None if that is not known
    launches: list[tuple[Work, LaunchProfile]] = field(default_factory=list)
    filled: dict[str, DType] = field(default_factory=dict)
    effort: float = 0

    def add(self, work: Work, profile: LaunchProfile, effort: float, outputs: Iterable[ir.Tensor]) -> None:
        self.launches.append((work, profile))
        self.effort += effort
        for tensor in outputs:
            self.filled[tensor.name] = tensor.dtype
            _fill(self.tensors[tensor.name], tensor.dtype)


class Backlog:
    """The latest calls that were put off. One runs after all if a later call turns out to be steered by it."""

    def __init__(self) -> None:
        self._calls: deque[PutOff] = deque(maxlen=_MOST_PUT_OFF)

    def keep(self, call: PutOff) -> None:
        if call.filled and call.owners is not None and call.effort <= _MOST_LATE_EFFORT:
            self._calls.append(call)

    def compute(self, wanted: Sequence[Array]) -> None:
        """Unless the script has since written an output itself."""
        for call in list(self._calls):
            outputs = [(call.tensors[name], dtype) for name, dtype in call.filled.items()]
            is_wanted = any(np.may_share_memory(array, other) for array, _ in outputs for other in wanted)
            if is_wanted and all(_is_filled(array, dtype) for array, dtype in outputs):
                self._calls = deque((other for other in self._calls if other is not call), _MOST_PUT_OFF)
                for work, profile in call.launches:
                    work.run_in_full(call.tensors)
                    profile.ran_in_full = True


def _fill(array: Array, dtype: DType) -> None:
    bits, noise = _in_memory_order(array), _noise(dtype)
    if not bits.flags.c_contiguous:
        bits[...] = np.resize(noise, bits.shape)
        return
    flat = bits.reshape(-1)
    for start in range(0, flat.size, _PERIOD):
        flat[start : start + _PERIOD] = noise[: flat.size - start]


def _is_filled(array: Array, dtype: DType) -> bool:
    bits = _in_memory_order(array)
    return np.array_equal(bits, np.resize(_noise(dtype), bits.shape))


def _in_memory_order(array: Array) -> Array:
    """As unsigned integers, which NumPy copies far faster than the narrow floats."""
    return array.view(f"u{array.itemsize}").transpose(np.argsort(array.strides)[::-1])


@cache
def _noise(dtype: DType) -> Array:
    """Floats from 0 to 1 can be probabilities, scales or scores, so a script goes on. As integers they are zeros."""
    return np.random.default_rng(0).random(_PERIOD, np.float32).astype(dtype.numpy).view(f"u{dtype.bytes}")
