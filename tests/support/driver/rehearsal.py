"""A card for rehearsals. Its driver and its clock are stand-ins, and its memory is the host's.

So tensors are torch's plain CPU ones, and everything above the driver runs as it does on a card: the torch functions
and their replays, dispatch, the launcher, and the real cuda.bindings.
"""

import contextlib
import functools
from pathlib import Path

import pytest
import torch._dynamo
from driver import library, model
from driver.torch_cuda import TorchCuda

from turnout.runtime import cuda, dispatch
from turnout.runtime.device import TENSOR_MAP_BYTES, Span
from turnout.sim.machine import tensor_map


class SharesHostMemory(model.Card):
    def spans(self, parameters=()):
        """The process's mappings that the parameters point into. A card, too, faults only outside what is mapped."""
        addresses = [
            tensor_map.decode(value).address if len(value) == TENSOR_MAP_BYTES else int.from_bytes(value, "little")
            for value in parameters
        ]
        return [
            Span("mapped memory", start, end - start, writable=True)
            for start, end in _writable_mappings()
            if any(start <= address < end for address in addresses)
        ]


def _writable_mappings():
    """With neighbours joined, since one allocation may lie across several."""
    joined = []
    for line in Path("/proc/self/maps").read_text().splitlines():
        addresses, permissions, *_ = line.split()
        start, end = (int(address, 16) for address in addresses.split("-"))
        if not permissions.startswith("rw"):
            continue
        if joined and joined[-1][1] == start:
            start = joined.pop()[0]
        joined.append((start, end))
    return joined


@contextlib.contextmanager
def rehearsal(capability, bundles):
    """Gives the driver. It raises what made a launch fail at the next `torch.cuda.synchronize`, as a card would."""
    driver = model.Driver([capability], bundles, SharesHostMemory)

    def synchronize(device=None):
        if driver.faults:  # They stay, as a bad access spoils a context for good.
            raise driver.faults[0]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(library.loaded(), "handler", driver)
        torch_cuda = TorchCuda(driver)
        torch_cuda.install(patch)
        patch.setattr(torch.cuda, "synchronize", synchronize)

        card = cuda.Card(0)
        card.torch_device, card.stream = "cpu", functools.partial(torch_cuda.raw_stream, 0)
        patch.setattr(cuda, "card", lambda index: card)
        patch.setattr(dispatch, "_card_of", lambda tensors: card)
        yield driver
