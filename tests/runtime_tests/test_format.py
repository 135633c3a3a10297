"""A bundle of format 1 must open and run in every later release. Never build this one again.

It is `product` from samples.py, as that stood at the time, for sm80 and sm90. It has a pick, a requirement, a scalar,
tensor maps, a counter and a variant that is ruled out.
"""

import tarfile
from pathlib import Path

import numpy as np
import pytest
from runtime_tests.support import check_product, command

import turnout as tn


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("format1")
    with tarfile.open(Path(__file__).parent / "data" / "format1.tar.xz") as archive:
        for member in archive:
            (folder / member.name).write_bytes(archive.extractfile(member).read())
    return folder


@pytest.mark.parametrize("capability", ["80", "90"])
def test_it_runs(capability, folder, monkeypatch):
    monkeypatch.setenv("TURNOUT_ARCH", capability)
    check_product(tn.open_bundle(folder)["product"])


def test_its_pick_default_and_refusals_hold(folder, monkeypatch):
    product = tn.open_bundle(folder)["product"]
    a, c = np.ones((8, 40), np.float16), np.zeros((8, 8), np.float16)
    product(a, a, c)
    assert (c == 40).all()
    with pytest.raises(tn.Error, match="c must have at most 32 columns"):
        product(a, a, a.copy())
    monkeypatch.setenv("TURNOUT_ARCH", "80")
    with pytest.raises(tn.Error, match="a depth of 64 needs sm90"):
        product(a, a, c)


def test_it_can_be_inspected(folder):
    status, out, _ = command("inspect {}", folder)
    assert status == 0 and "format 1" in out and "product: 3 variants" in out
