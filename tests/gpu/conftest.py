"""These tests run on every branch that the card can. The card kit runs them where nothing is installed.

With TURNOUT_TEST_REHEARSAL=90 they run from TURNOUT_BUNDLE at small sizes, on a simulated card of that capability.
"""

import zlib
from pathlib import Path

import pytest
import torch
from driver.rehearsal import rehearsal
from on_card.inputs import BRANCHES, REHEARSED

from turnout.runtime import cuda
from turnout.runtime.branches import runnable_branches
from turnout.runtime.settings import bundle_folders


@pytest.fixture(scope="session")
def card():
    if REHEARSED:
        with rehearsal(REHEARSED, list(map(Path, bundle_folders()))):
            yield cuda.card(0)
    elif torch.cuda.is_available():
        yield cuda.card(0)
    else:
        pytest.skip("there is no NVIDIA card")


@pytest.fixture(params=BRANCHES, autouse=True)
def branch(request, card, monkeypatch):
    if request.param not in map(str, runnable_branches(card.capability, card.shared_limit)):
        pytest.skip(f"this card cannot run the {request.param} branch")
    monkeypatch.setenv("TURNOUT_ARCH", request.param)
    # Outputs reuse freed memory. With inputs of its own, no test can pass on what another left there.
    torch.manual_seed(zlib.crc32(request.node.nodeid.encode()))
    yield request.param
    torch.cuda.synchronize()  # A kernel's fault then shows in the test that launched it.


@pytest.fixture(params=[torch.float16, torch.bfloat16], ids=["f16", "bf16"])
def dtype(request):
    return request.param


@pytest.fixture
def size():
    """Chooses between a card's size and the simulator's."""
    return lambda real, small: small if REHEARSED else real
