"""These tests run on every branch that the card can. benchmarks/README.md has the commands.

With TURNOUT_TEST_STAND_IN=90,90 they run at small sizes on simulated cards of those capabilities instead.
"""

import os
import zlib
from pathlib import Path

import pytest
import torch
from driver.stand_in import stand_in
from runtime_tests.support import without_compiler

STAND_IN = [int(text) for text in os.environ.get("TURNOUT_TEST_STAND_IN", "").split(",") if text]

# The sm80 branch needs 163 KB of shared memory, and PTX loads on later cards only.
BRANCHES = {80: ["sm80"], 87: ["sm80", "sm86"], 90: ["sm90", "sm80", "sm86"], 100: ["sm80", "sm86"]}


@pytest.fixture
def card():
    if STAND_IN:
        bundles = [Path(folder) for folder in os.environ["TURNOUT_BUNDLE"].split(os.pathsep)]
        with stand_in(STAND_IN, bundles), without_compiler():
            yield torch.cuda.get_device_properties(0)
    elif torch.cuda.is_available():
        yield torch.cuda.get_device_properties(0)
        torch.cuda.synchronize()  # A kernel's fault then shows in the test that launched it.
    else:
        pytest.skip("there is no NVIDIA card")


@pytest.fixture(params=["sm90", "sm80", "sm86"], autouse=True)
def branch(request, card, monkeypatch):
    capability = 10 * card.major + card.minor
    if request.param not in BRANCHES.get(capability, ["sm86"] if capability >= 86 else []):
        pytest.skip(f"{card.name} cannot run the {request.param} branch")
    monkeypatch.setenv("TURNOUT_ARCH", request.param)
    # Outputs reuse freed memory. With inputs of its own, no test can pass on what another left there.
    torch.manual_seed(zlib.crc32(request.node.nodeid.encode()))
    return request.param


@pytest.fixture(params=[torch.float16, torch.bfloat16], ids=["f16", "bf16"])
def dtype(request):
    return request.param


@pytest.fixture
def size():
    """Chooses between a card's size and the simulator's."""
    return lambda real, small: small if STAND_IN else real
