"""A machine with cards, where there is none: the real runtime and cuda.bindings, on a model of the driver."""

import contextlib
import functools

import pytest
from driver.library import library
from driver.model import Driver
from driver.torch_cuda import TorchCuda

from turnout.kernels.attention import attention
from turnout.kernels.gemm import gemm
from turnout.runtime import cuda


@contextlib.contextmanager
def stand_in(capabilities, bundles):
    """One card for each capability. The runtime starts afresh, and keeps nothing of these cards afterwards."""
    driver = Driver(capabilities, bundles)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(library(), "handler", driver)
        patch.setattr(cuda, "card", functools.cache(cuda.Card))
        for kernel in (gemm, attention):
            patch.setattr(kernel, "_dispatcher", type(kernel)._dispatcher.func(kernel))
        TorchCuda(driver).install(patch)
        yield driver
    if driver.faults:
        raise driver.faults[0]
