"""What reaches the driver: the image for each card, the parameters, the tensor maps and the launch's attributes."""

import pytest
import torch
from bundles.building import without_compiler
from driver.calls import attend, check_matmul, randn
from driver.model import DESCRIPTION
from oracles import TOLERANCE, assert_attention, exact_matmul, relative_error

import turnout as tn
from turnout.runtime import branches
from turnout.tools.cli.compile import compile_bundle

CLUSTERED = """
import turnout as tn
from turnout._kernel import definition_of
from turnout.kernels.gemm import gemm as shipped

plan = tn.Schedule(tile=(64, 64, 64), warps=(4, 1), depth=2, persistent=True, cluster=(2, 1))
clustered = tn.kernel(schedule=plan)(definition_of(shipped).function)
"""


@pytest.mark.parametrize(
    ("capability", "forced", "kind", "target"),
    [
        (90, "", "cubin", "sm_90a"),
        (80, "", "cubin", "sm_80"),
        (86, "", "cubin", "sm_86"),
        (89, "", "cubin", "sm_86"),
        (90, "80", "ptx", "sm_80"),
        (90, "86", "ptx", "sm_86"),
    ],
)
def test_a_card_gets_the_image_that_it_can_load(cards, monkeypatch, capability, forced, kind, target):
    driver = cards(capability)
    monkeypatch.setenv("TURNOUT_ARCH", forced)
    with without_compiler():
        check_matmul(136, 264, 72)
    assert [(launch.module.kind, launch.module.target) for launch in driver.launches] == [(kind, target)]


def test_a_cubin_that_the_driver_refuses_gives_way_to_its_ptx(cards):
    driver = cards(87)
    driver.refuses_cubins = True
    check_matmul()
    assert [(launch.module.kind, launch.module.target) for launch in driver.launches] == [("ptx", "sm_80")]


def test_if_the_ptx_is_refused_too_both_reasons_are_given(cards):
    cards(90).failures["cuModuleLoadData"] = "INVALID_IMAGE"
    with pytest.raises(tn.Error, match=r"with its PTX, .*INVALID_IMAGE.* Before that, with its cubin, .*INVALID_IMAGE"):
        check_matmul()


@pytest.mark.parametrize("capability", [100, 120])
def test_a_newer_card_compiles_the_sm86_ptx(cards, capability):
    driver = cards(capability)
    branches.warn_of_older_branch.cache_clear()
    with pytest.warns(UserWarning, match=f"no branch for compute capability {capability / 10}"), without_compiler():
        check_matmul()
    assert [(launch.module.kind, launch.module.target) for launch in driver.launches] == [("ptx", "sm_86")]


def test_attention_reads_views_through_tensor_maps_on_a_block_for_each_multiprocessor(cards):
    driver = cards(90)
    q, packed = randn(2, 4, 50, 40).transpose(1, 2), randn(2, 140, 2, 2, 40)
    k, v = packed[:, :, 0], packed[:, :, 1]
    assert_attention(*attend(q, k, v), q, k, v, causal=True)
    assert [launch.blocks for launch in driver.launches] == [driver.cards[0].simulator.multiprocessors]


def test_one_loaded_function_serves_calls_of_other_sizes(cards):
    driver = cards(90)
    for m in (8, 136, 8):
        check_matmul(m)
    assert [launch.blocks for launch in driver.launches] == [1, 2, 1]
    assert len({launch.module for launch in driver.launches}) == 1


def test_the_cluster_shape_goes_with_the_launch(cards, tmp_path):
    (tmp_path / "clustered.py").write_text(CLUSTERED)
    only = ["dtype=f16", "a_major=k", "b_major=k", "size=large"]
    compile_bundle(f"{tmp_path}/clustered.py:clustered", tmp_path, arch=["sm90"], only=only)
    driver = cards(90)
    driver.bundles.append(tmp_path)
    a, b, c = (randn(*shape).half() for shape in [(200, 72), (80, 72), (200, 80)])
    tn.open_bundle(tmp_path)["gemm"](a, b, c)
    assert relative_error(c, exact_matmul(a, b.T)) < TOLERANCE[torch.float16]
    assert [launch.cluster for launch in driver.launches] == [2]


@pytest.mark.parametrize(
    ("capability", "forced", "message"),
    [
        (75, "", r"needs compute capability 8\.0"),
        (86, "90", r"sm90 branch, which a card of capability 8\.6 cannot run"),
        (86, "80", r"needs [\d,]+ bytes of shared memory; this card has 101,376"),
    ],
)
def test_a_branch_that_the_card_cannot_run_is_refused_by_name(cards, monkeypatch, capability, forced, message):
    cards(capability)
    monkeypatch.setenv("TURNOUT_ARCH", forced)
    with pytest.raises(tn.Error, match=message):
        check_matmul()


@pytest.mark.parametrize(
    ("function", "status"),
    [
        ("cuInit", "NO_DEVICE"),
        ("cuDevicePrimaryCtxRetain", "OUT_OF_MEMORY"),
        ("cuModuleLoadData", "UNSUPPORTED_PTX_VERSION"),
        ("cuModuleGetFunction", "NOT_FOUND"),
        ("cuFuncSetAttribute", "INVALID_VALUE"),
        ("cuTensorMapEncodeTiled", "INVALID_VALUE"),
        ("cuLaunchKernelEx", "LAUNCH_OUT_OF_RESOURCES"),
    ],
)
def test_a_failed_driver_call_raises_and_leaves_nothing_behind(cards, function, status):
    driver = cards(90, 90)
    driver.failures[function] = status
    with pytest.raises(tn.Error, match=f"{function} failed with CUDA_ERROR_{status}: {DESCRIPTION.decode()}"):
        check_matmul(device="cuda:1")
    assert driver.contexts.stack == [driver.cards[0]]
    driver.failures.clear()
    check_matmul(device="cuda:1")
