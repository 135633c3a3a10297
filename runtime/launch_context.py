"""Where a call is launched: a device, with the stream and the workspace that go with it."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from turnout.runtime.device import Device, Encoder


class LaunchContext(Protocol):
    """`cuda.Card` is the one for a GPU, and `Host` the one for CPU tensors."""

    @property
    def device(self) -> Device: ...

    def stream(self) -> int:
        """The handle of the stream that a launch from this thread goes to now."""

    def workspace(self, size: int, stream: int) -> tuple[int, Any]:
        """The address of zeros that nothing else is using, and an object that keeps them alive."""

    def encoder_for(self, tensor_bytes: int, encode: Encoder) -> Encoder:
        """The device's `encode`, with any correction that the maps of a tensor of this size need."""


class Host:
    """CPU tensors, on a device whose launches run to completion."""

    def __init__(self, device: Device) -> None:
        self.device = device

    def stream(self) -> int:
        return 0

    def workspace(self, size: int, stream: int) -> tuple[int, Any]:
        memory = np.zeros(size, np.uint8)
        return memory.ctypes.data, memory

    def encoder_for(self, tensor_bytes: int, encode: Encoder) -> Encoder:
        return encode


HostFactory = Callable[[int], LaunchContext]
"""Makes the context for CPU tensors, given the capability to simulate."""
