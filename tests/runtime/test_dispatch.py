"""Which code a card runs, the settings that change it, and what a launch is given."""

import dataclasses
import re
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from unittest import mock

import numpy as np
import pytest
import torch
from bundles.building import affine_of, check_product, edited
from bundles.samples import affine, product

import turnout as tn
from turnout.dsl.arch import Branch
from turnout.dsl.errors import DeviceError
from turnout.runtime import branches, call_cache, dispatch, launch_context, launcher
from turnout.sim import Simulator


@pytest.mark.parametrize(
    ("capability", "target", "from_cubin"),
    [
        ("80", "sm_80", True),
        ("8.7", "sm_80", True),
        ("sm_86", "sm_86", True),
        (" 89 ", "sm_89", True),
        ("sm_90a", "sm_90a", True),
        ("", "sm_90a", True),
        ("100", "sm_86", False),
        ("12.0", "sm_120a", True),
        ("12.1", "sm_86", False),
    ],
)
def test_each_capability_runs_its_branch(capability, target, from_cubin, tmp_path, monkeypatch):
    monkeypatch.setenv("TURNOUT_ARCH", capability)
    branches.warn_of_older_branch.cache_clear()
    kernel = edited(tmp_path)["affine"]
    with (
        mock.patch.object(Simulator, "load", autospec=True, side_effect=Simulator.load) as load,
        warnings.catch_warnings(record=True) as said,
    ):
        warnings.filterwarnings("always", "Turnout has no branch")
        assert (affine_of(kernel), affine_of(kernel, 3)) == (7, 10)
    ((_, code),) = [call.args for call in load.call_args_list]
    assert (re.search(r"\.target (\w+)", code.ptx)[1], code.cubin is not None) == (target, from_cubin)
    assert ["runs the sm86 PTX" in str(warning.message) for warning in said] == [True] * (not from_cubin)


@pytest.mark.parametrize(("forced", "card", "from_cubin"), [(80, 90, False), (86, 90, False), (80, 89, True)])
def test_an_earlier_branch_can_be_forced(forced, card, from_cubin):
    assert branches.branches_for(forced, card) == (Branch(forced),)
    assert branches.cubin_fits(Branch(forced), card) == from_cubin


@pytest.mark.parametrize(
    ("forced", "card", "message"),
    [
        (75, 75, r"needs compute capability 8\.0 or later, and this is 7\.5"),
        (80, 75, r"this is 7\.5"),
        (86, 80, r"selects the sm86 branch, which a card of capability 8\.0 cannot run"),
        (90, 89, "selects the sm90 branch"),
        (90, 100, "selects the sm90 branch"),
    ],
)
def test_a_card_that_cannot_run_the_branch(forced, card, message):
    with pytest.raises(DeviceError, match=message):
        branches.branches_for(forced, card)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("TURNOUT_ARCH", "hopper", "TURNOUT_ARCH: 'hopper' is not an architecture"),
        ("TURNOUT_ARCH", "00", "TURNOUT_ARCH: '00' is not an architecture"),
        ("TURNOUT_ARCH", "75", "TURNOUT_ARCH is '75', but Turnout needs compute capability 8.0"),
        ("TURNOUT_BACKEND", "numpy", "TURNOUT_BACKEND is 'numpy', but must be simulator or reference"),
        ("TURNOUT_BUNDLE", "no/such", "TURNOUT_BUNDLE: .*no/such is not a bundle"),
    ],
)
def test_a_bad_setting_is_named_though_the_call_ran_before(name, value, message, monkeypatch):
    affine_of(affine)
    monkeypatch.setenv(name, value)
    with pytest.raises(tn.Error, match=message):
        affine_of(affine)


@pytest.mark.parametrize("make", [np.ones, torch.ones])
@pytest.mark.parametrize(("m", "n", "k", "width"), [(0, 8, 8, 8), (70, 0, 8, 8), (70, 8, 0, 8), (70, 8, 8, 0)])
def test_empty_tensors_load_as_zeros_and_take_no_stores(make, m, n, k, width, backend):
    a, b, c = (
        make(shape, dtype=np.float16 if make is np.ones else torch.half) for shape in [(m, k), (n, k), (m, width)]
    )
    product(a, b, c)
    np.testing.assert_array_equal(c, np.zeros((m, width)))


def test_variants_can_share_one_workspace(monkeypatch):
    """As they do on a card. A store to an empty tensor must spoil neither a counter nor the row of zeros."""
    memory = np.zeros(64, np.uint8)
    monkeypatch.setattr(
        launch_context.Host, "workspace", lambda self, size, stream: (memory.ctypes.data, memory[:size])
    )
    a, c = np.ones((70, 8), np.float16), np.ones((70, 8), np.float16)
    product(a, a, c[:, :0])
    assert memory.any()
    product(a, a[:0], c)
    assert not c.any()
    check_product(product)


def test_a_counter_left_nonzero_is_reported(tmp_path):
    def load(device, code):
        wrapping = re.compile(r"(atom\S*\.inc\.u32\s+[^,]+,[^,]+,)[^;]+")
        assert wrapping.search(code.ptx)
        return original(device, dataclasses.replace(code, ptx=wrapping.sub(r"\1 1000", code.ptx)))

    original = Simulator.load
    with mock.patch.object(Simulator, "load", load), pytest.raises(DeviceError, match=r"left a counter .* at [1-9]"):
        check_product(edited(tmp_path)["product"])


def test_a_repeated_call_checks_and_encodes_nothing(tmp_path):
    kernel = edited(tmp_path)["product"]
    a, c, other = (np.ones((8, 8), np.float16) for _ in range(3))
    with (
        mock.patch.object(dispatch, "check_call", side_effect=dispatch.check_call) as check,
        mock.patch.object(Simulator, "encode", autospec=True, side_effect=Simulator.encode) as encode,
    ):
        kernel(a, a, c)
        first = encode.call_count
        kernel(a, a, c)
        kernel(a, a, other)
    assert (check.call_count, encode.call_count) == (1, first + 1)
    assert (other == 8).all()


def test_threads_call_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(call_cache, "REMEMBERED_CALLS", 3)
    monkeypatch.setattr(launcher, "REMEMBERED_ADDRESSES", 2)
    kernels, start = edited(tmp_path), Barrier(4)

    def work(thread):
        start.wait()
        results = [affine_of(kernels["affine"], (thread + n) % 5) for n in range(12)]
        check_product(kernels["product"], rows=70 + thread % 2)
        return results

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(work, range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert results == [[3 * ((thread + n) % 5) + 1 for n in range(12)] for thread in range(4)]
