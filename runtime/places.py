"""Where a call runs: a device, with the stream and the workspace that go with it. And which branch it runs there."""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any, Protocol

import numpy as np

from turnout.dsl.arch import Branch, runnable_arch
from turnout.dsl.errors import DeviceError
from turnout.runtime.device import Device

_PORTABLE = {Branch.sm80: 166_912, Branch.sm86: 101_376}  # with the bytes of shared memory that a block may use


class Place(Protocol):
    @property
    def device(self) -> Device: ...

    def stream(self) -> int: ...

    def workspace(self, size: int, stream: int) -> tuple[int, Any]:
        """The address of zeros that nothing else is using, and an object that keeps them alive."""


class Host:
    """CPU tensors, on a device that runs to completion."""

    def __init__(self, device: Device) -> None:
        self.device = device

    def stream(self) -> int:
        return 0

    def workspace(self, size: int, stream: int) -> tuple[int, Any]:
        memory = np.zeros(size, np.uint8)
        return memory.ctypes.data, memory


HostFactory = Callable[[int], Place]
"""Makes the place for CPU tensors, given its capability."""


def branch_for(seen: int, actual: int) -> tuple[Branch, bool]:
    """The branch for the capability that dispatch sees, and whether its cubin fits the actual card."""
    if min(seen, actual) < 80:
        raise DeviceError(f"Turnout needs compute capability 8.0 or later, and this is {min(seen, actual) / 10}")
    arch = runnable_arch(seen)
    if arch.value > actual or (arch is Branch.sm90 and actual != 90):
        raise DeviceError(
            f"TURNOUT_ARCH selects the {arch} branch, which a card of capability {actual / 10} cannot run"
        )
    if seen > 90:
        _warn_of_newer_card(seen)
    return arch, arch.value // 10 == actual // 10


def runnable_branches(capability: int, shared_limit: int) -> list[Branch]:
    """The branch that dispatch takes on a card, then the others that it can run."""
    if capability < 80:
        return []
    own = runnable_arch(capability)
    # PTX loads on any later card, if that has the shared memory which the branch's schedules count on.
    others = [arch for arch, needed in _PORTABLE.items() if arch.value <= capability and needed <= shared_limit]
    return list(dict.fromkeys([own, *others]))


@cache
def _warn_of_newer_card(capability: int) -> None:
    warnings.warn(
        f"Turnout has no branch for compute capability {capability / 10}, so it runs the sm86 PTX, well below "
        "this card's speed",
        stacklevel=2,
    )
