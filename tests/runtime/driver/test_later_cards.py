"""Cards 8.9 and 12.0 with a bundle that has their own branches, and what a 12.0 card needs done to tensor maps."""

import pytest
import torch
from bundles.building import build
from driver import blackwell_maps
from driver.library import library
from driver.stand_in import stand_in

import turnout as tn
from turnout.runtime import cuda
from turnout.runtime.device import TENSOR_MAP_BYTES

SOURCE = '''
from typing import Annotated

import turnout as tn


@tn.kernel(schedule=tn.Schedule(depth=2))
def first_rows(a: Annotated[tn.In, tn.f16, "m", "k"], c: Annotated[tn.Out, tn.f32, 64, 64], rows: tn.i32):
    """The products of the first rows of a with each other. The map for `a[:rows]` claims 2^30 rows."""
    for _ in tn.tiles(1):
        total = tn.var(tn.zeros((64, 64), tn.f32))
        for step in tn.loop(tn.cdiv(a.shape[1], 64)):
            total += tn.load(a[:rows].tiled(64, 64)[0, step]) @ tn.load(a.tiled(64, 64)[0, step]).T
        tn.store(c.tiled(64, 64)[0, 0], total)
'''


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    library()  # Skips before anything is compiled.
    folder = tmp_path_factory.mktemp("later")
    (folder / "mine.py").write_text(SOURCE)
    build("first_rows", folder, "--arch 86,89,120", folder / "mine.py")
    return folder


def check(folder, a):
    c = torch.zeros((64, 64), device="cuda")
    tn.open_bundle(folder)["first_rows"](a, c, 3)
    expected = torch.zeros((64, 64))
    expected[:3] = a.shape[1]
    assert torch.equal(c, expected)


def ones(rows, columns=64):
    return torch.ones((rows, columns), dtype=torch.float16, device="cuda")


def maps_of(launch):
    return [parameter for parameter in launch.parameters if len(parameter) == TENSOR_MAP_BYTES]


@pytest.mark.filterwarnings("ignore:Turnout has no branch")
@pytest.mark.parametrize(
    ("capability", "forced", "kind", "target"),
    [
        (89, "", "cubin", "sm_89"),
        (89, "86", "cubin", "sm_86"),
        (90, "89", "ptx", "sm_89"),
        (120, "", "cubin", "sm_120a"),
        (120, "86", "ptx", "sm_86"),
        (121, "", "ptx", "sm_86"),
    ],
)
def test_a_card_gets_its_own_image_if_it_can_load_it(folder, monkeypatch, capability, forced, kind, target):
    monkeypatch.setenv("TURNOUT_ARCH", forced)
    with stand_in([capability], [folder]) as driver:
        check(folder, ones(64))
    assert [(launch.module.kind, launch.module.target) for launch in driver.launches] == [(kind, target)]


@pytest.mark.parametrize(
    ("tensor", "is_set"),
    [
        (lambda: ones(1023), False),
        (lambda: ones(1024), True),  # just 128 KB
        (lambda: ones(4096)[:64], False),  # Only the view is known to the runtime.
        (lambda: ones(64, 2048)[:, :64], True),  # 8 KB of elements, over 252 KB of memory
    ],
)
def test_bit_85_is_cleared_by_the_tensors_real_size(folder, tensor, is_set):
    with stand_in([120], [folder]) as driver:
        check(folder, tensor())
    loads = maps_of(driver.launches[0])[:2]
    assert [blackwell_maps.has_bit(encoded) for encoded in loads] == [is_set, is_set]


def test_the_stand_in_faults_if_it_is_not_cleared(folder, monkeypatch):
    monkeypatch.setattr(cuda, "SMALL_TENSOR_BYTES", 0)
    faults = pytest.raises(AssertionError, match="bit 85 set")
    with faults, stand_in([120], [folder]), pytest.raises(tn.Error, match="cuLaunchKernelEx failed"):
        check(folder, ones(64))
