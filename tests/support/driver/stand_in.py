"""Several cards, for tests of where the runtime puts its work: the real cuda.bindings, on a model of the driver.

Host tensors are labelled with a card, so no call of them is replayed. GPU tests and benchmarks use `rehearsal.py`.
"""

import contextlib
import functools

import pytest
from driver.labelled_tensors import LabelledTensors
from driver.library import library
from driver.model import Driver

from turnout.kernels.attention import attention
from turnout.kernels.gemm import gemm
from turnout.runtime import cuda


def afresh(patch):
    """Has the kernels in the tests' bundle forget the devices that they were loaded on, for as long as a patch."""
    for kernel in (gemm, attention):
        patch.setattr(kernel, "_dispatcher", type(kernel)._dispatcher.func(kernel))


@contextlib.contextmanager
def stand_in(capabilities, bundles):
    """One card for each capability. The runtime starts afresh, and keeps nothing of these cards afterwards."""
    driver = Driver(capabilities, bundles)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(library(), "handler", driver)
        patch.setattr(cuda, "card", functools.cache(cuda.Card))
        afresh(patch)
        LabelledTensors(driver).install(patch)
        yield driver
    if driver.faults:
        raise driver.faults[0]
