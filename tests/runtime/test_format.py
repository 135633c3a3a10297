"""A bundle of format 1 must open and run in every later release. Never build this one again.

It is `product` from samples.py, as that stood at the time, for sm80 and sm90. It has a pick, a requirement, a scalar,
tensor maps, a counter and a variant that is ruled out.
"""

import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from bundles.building import PLAIN, build, check_product, command, edited, without_compiler

import turnout as tn
from turnout.runtime.bundle import Bundle
from turnout.runtime.manifest import write_kernel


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
    assert "release and source: not recorded\n  outdated: it was built by an earlier release" in out


def test_it_does_not_stand_in_for_the_source(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("TURNOUT_BUNDLE", str(folder))
    monkeypatch.setenv("TURNOUT_CACHE", str(tmp_path))
    refused = pytest.raises(tn.Error, match=r"earlier release of Turnout\. To build it again, run `turnout compile")
    with without_compiler(), pytest.warns(UserWarning, match="not using a bundle"), refused:
        check_product(edited(tmp_path)["product"])


def test_it_is_not_timed_as_this_release_s(folder):
    status, _, err = command("bench --bundle {}", folder)
    assert status == 1 and "earlier release of Turnout; build a new bundle with `turnout bench --build" in err


def test_it_stays_whole_when_another_kernel_joins_it(folder, tmp_path):
    joined = shutil.copytree(folder, tmp_path / "joined")
    build("affine", joined, f"--arch 90 {PLAIN}")
    before, after = (Bundle(each).kernels["product"] for each in (folder, joined))
    assert write_kernel(after) == write_kernel(before)
    check_product(tn.open_bundle(joined)["product"])
