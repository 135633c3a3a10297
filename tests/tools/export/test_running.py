"""Exported code, from a bundle of an earlier release, on cards whose launches run on the simulator."""

import contextlib
import ctypes
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from driver import model
from driver.library import library
from driver.stand_in import stand_in
from exported.building import exported_library
from exported.calling import CPU, CUDA, Tensor, kernels_in
from exported.comparing import CAPABILITIES, both

from turnout.runtime.bundle import Bundle

HOPPER = (CUDA, CAPABILITIES.index(90))


@pytest.fixture(scope="module")
def built(released, tmp_path_factory):
    library()  # Skips before anything is built.
    return exported_library(released, tmp_path_factory.mktemp("c"))


@pytest.fixture
def machine(released, built):
    """`machine(90, 80)` gives the driver of those two cards, and the kernel."""
    torch.manual_seed(0)
    interface = Bundle(released).kernels["product"].interface
    with contextlib.ExitStack() as stack:
        yield lambda *cards: (
            stack.enter_context(stand_in(cards, [released])),
            *kernels_in(built, [interface]).values(),
        )


@pytest.fixture
def sides(released, built):
    with both(released, built) as sides:
        yield sides


class Product:
    """Small integers, so that the result is exact. Four work items on two multiprocessors need the counter."""

    def __init__(self, kernel, card=0, rows=200):
        self.kernel, device = kernel, f"cuda:{card}"
        self.a, self.b = ((3 * torch.randn(n, 24, device=device)).round().half() for n in (rows, 16))
        self.c = torch.ones(rows, 16, dtype=torch.float16, device=device)
        self.workspace = torch.ones(kernel.workspace_size(), dtype=torch.uint8, device=device)

    def __call__(self, **settings):
        given = {"workspace": self.workspace.data_ptr(), "workspace_bytes": self.workspace.numel()}
        return self.kernel(self.a, self.b, self.c, 0.5, settings=given | settings)

    def is_right(self):
        return torch.equal(self.c.float(), 0.5 * self.a.float() @ self.b.float().T)


def described(rows=200, depth=24):
    shapes = {"a": (rows, depth), "b": (16, depth), "c": (rows, 16)}
    return {name: Tensor(n << 40, shapes[name], None, (2, 16, 1), HOPPER) for n, name in enumerate(shapes, 1)}


def test_each_card_runs_its_own_branch_in_its_own_context(machine):
    driver, kernel = machine(90, 80)
    for card, variant in [(1, "sm80 depth=32"), (0, "sm90 depth=32"), (1, "sm80 depth=32")]:
        job = Product(kernel, card)
        assert job() == ("OK", "", variant) and job.is_right()
        assert driver.launches[-1].module.card is driver.cards[card]
        assert driver.contexts.stack == [driver.cards[0]]
    assert sum(isinstance(each, model.Module) for each in driver.objects.values()) == 2


def test_threads_call_at_once(machine):
    driver, kernel = machine(90, 80)
    jobs = [Product(kernel, n % 2, rows=64 + n) for n in range(4)]
    with ThreadPoolExecutor(len(jobs)) as pool:
        assert [status.code for status in pool.map(lambda job: job(), jobs)] == ["OK"] * len(jobs)
    assert all(job.is_right() for job in jobs)
    assert sum(isinstance(each, model.Module) for each in driver.objects.values()) == 2


def test_a_graph_captures_a_first_call_and_replays_it_on_scratch_memory(machine):
    driver, kernel = machine(90)
    job, graph, stream = Product(kernel), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph, stream):
        assert job(stream=stream.cuda_stream).code == "OK"
    assert (job.c == 1).all() and not driver.allocations
    for _ in range(2):
        job.a.neg_()
        job.workspace.fill_(1)
        graph.replay()
        assert job.is_right()


def test_a_workspace_that_is_zero_is_not_cleared_and_stays_zero(machine):
    driver, kernel = machine(90)
    job = Product(kernel)
    job.workspace.zero_()
    driver.failures["cuMemsetD8Async"] = "UNKNOWN"
    assert job(workspace_is_zero=True).code == "OK" and job.is_right()
    assert not job.workspace.any()
    assert "cuMemsetD8Async failed" in job().message


def test_a_bad_workspace_is_refused(machine):
    driver, kernel = machine(90)
    job, size = Product(kernel), kernel.workspace_size()
    assert (
        f"needs a workspace of {size} bytes on the card, and has 0. Set options.workspace" in job(workspace=0).message
    )
    assert f"and has {size - 1}" in job(workspace_bytes=size - 1).message
    assert "not aligned to 16 bytes" in job(workspace=job.workspace.data_ptr() + 4).message
    assert job(workspace=job.b.data_ptr() + 16)[:2] == (
        "OverlapError",
        "product: the workspace lies within b. Give it memory of its own",
    )
    assert not driver.launches


def test_a_refused_cubin_gives_way_to_its_ptx(machine):
    driver, kernel = machine(80)
    driver.refuses_cubins = True
    job = Product(kernel)
    assert job().code == "OK" and job.is_right()
    assert driver.launches[-1].module.kind == "ptx"


def test_loading_ahead_leaves_nothing_to_load(machine):
    driver, kernel = machine(90, 86)
    assert kernel.load(0).code == "OK"
    driver.failures["cuModuleLoadData"] = "UNKNOWN"
    assert Product(kernel, rows=8)().code == "OK"
    assert kernel.load(1).message.endswith("has no variant for this card: build with --arch sm86")
    assert "cuDeviceGet failed with CUDA_ERROR_INVALID_DEVICE" in kernel.load(2).message


@pytest.mark.parametrize(
    "function",
    ["cuInit", "cuDeviceGetAttribute", "cuModuleLoadData", "cuModuleGetFunction", "cuFuncSetAttribute"]
    + ["cuTensorMapEncodeTiled", "cuLaunchKernelEx", "cuCtxPushCurrent"],
)
def test_a_failure_of_the_driver_is_told_as_in_python_and_leaves_no_harm(sides, function):
    sides.driver.failures[function] = "INVALID_VALUE"
    in_python, in_c = sides.python("product", described()), sides.c("product", described())
    assert in_c.code == "DeviceError" and f"{function} failed with CUDA_ERROR_INVALID_VALUE" in in_c.message
    assert in_c == in_python or function == "cuCtxPushCurrent"  # C enters the context once for all of a load.
    sides.driver.failures.clear()
    assert sides.compare("product", described()).launches


def test_plans_that_were_dropped_or_moved_are_made_again(sides):
    for rows in [*range(1, 80), *range(1, 80, 7), *range(79, 60, -3)]:
        tensors = described(rows)
        tensors["b"] = replace(tensors["b"], byte_offset=16 * (rows + len(sides.driver.objects)))
        assert sides.compare("product", tensors).launches
        assert sides.compare("product", tensors | {"a": replace(tensors["a"], byte_offset=4096)}).launches
        assert sides.compare("product", tensors | {"a": replace(tensors["a"], data=3 << 40)}).code == "OverlapError"


def test_empty_tensors_point_into_the_workspace(sides):
    assert sides.compare("product", described(depth=0)).launches
    assert sides.compare("product", described(rows=0)) == ("OK", "", [])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": 0}, "a has no memory of its own: its data is NULL"),
        ({"shape": (-1, 24)}, "a has a negative size: its shape is (-1, 24)"),
        ({"shape": (1,) * 5000}, "a has shape (1, 1, 1, "),
        ({"shape": (2**63 - 1, 2**63 - 1)}, "a has shape (9223372036854775807, 9223372036854775807), and the limit"),
        ({"strides": (-(2**63), 1)}, "a, of shape (200, 24) and strides (-9223372036854775808, 1), cannot be used"),
        ({"device": (10, 0)}, "a is on DLPack's device type 10, and this code runs on cuda"),
    ],
)
def test_a_malformed_tensor_is_refused_after_a_good_one(sides, change, message):
    tensors = described()
    assert sides.c("product", tensors).launches
    outcome = sides.c("product", tensors | {"a": replace(tensors["a"], **change)})
    assert outcome.message.startswith(f"product: {message}") and not outcome.launches


def test_tensors_on_the_cpu_and_a_missing_shape_are_refused(sides):
    on_cpu = {name: replace(tensor, device=(CPU, 0)) for name, tensor in described().items()}
    assert sides.c("product", on_cpu).message == "product: the tensors are on device cpu, and this code runs on cuda"
    shapeless = described()["a"].structure()
    shapeless.shape = None
    outcome = sides.c("product", described() | {"a": ctypes.pointer(shapeless)})
    assert outcome.message == "product: a is no DLTensor: its ndim is 2, and its shape is NULL"


def test_options_that_are_only_zeros_are_refused(sides):
    outcome = sides.c("product", described(), from_defaults=0)
    assert outcome.code == "ArgumentError" and "must start as turnout_product_defaults()" in outcome.message
