"""Cards for tests, on the stand-in for the driver."""

import contextlib

import pytest
import torch
from attention_variants import FEATURES
from driver.library import library
from driver.rehearsal import rehearsal
from driver.stand_in import afresh, stand_in

from turnout.tools.cli.compile import compile_bundle


@pytest.fixture(scope="session")
def bundle(tmp_path_factory):
    library()  # Skips before anything is compiled.
    folder = tmp_path_factory.mktemp("bundle")
    compile_bundle("gemm", folder, only=["dtype=bf16", "a_major=k", "b_major=k", "size=large"])
    only = ["dtype=bf16", "head_dim=64", "mask=causal"]
    compile_bundle("attention", folder, arch=["sm90"], only=only, disable=FEATURES)
    return folder


@pytest.fixture
def cards(bundle, monkeypatch):
    """`cards(90, 86)` gives the driver of a machine with those two."""
    torch.manual_seed(0)
    monkeypatch.setenv("TURNOUT_BUNDLE", str(bundle))
    with contextlib.ExitStack() as stack:
        yield lambda *capabilities: stack.enter_context(stand_in(capabilities, [bundle]))


@pytest.fixture
def rehearse(bundle, monkeypatch):
    """`rehearse(90)` gives the driver of one card that takes plain CPU tensors."""
    torch.manual_seed(0)
    monkeypatch.setenv("TURNOUT_BUNDLE", str(bundle))
    afresh(monkeypatch)
    with contextlib.ExitStack() as stack:
        yield lambda capability: stack.enter_context(rehearsal(capability, [bundle]))
