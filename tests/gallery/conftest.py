import pytest
import torch

LONG = [pytest.param(branch, marks=pytest.mark.long) for branch in ("80", "86", "89", "120")]


@pytest.fixture(params=["reference", "90", *LONG])
def everywhere(request, monkeypatch):
    """Runs a test in the reference interpreter and on sm90, and in the long run on the other branches too."""
    monkeypatch.setenv("TURNOUT_BACKEND" if request.param == "reference" else "TURNOUT_ARCH", request.param)
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
