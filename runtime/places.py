"""Where a call runs: a device, with the stream and the workspace that go with it."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from turnout.runtime.device import Device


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
