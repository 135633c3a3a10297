"""`ops.matmul` and the gemm kernel, against float64, on each branch."""

import math
import mmap
from functools import partial

import pytest
import torch
from oracles import TOLERANCE, exact_matmul, relative_error
from problems.gradients import check_against
from watching_races import races_are_faults  # noqa: F401

import turnout as tn
from turnout import ops
from turnout._kernel import interface_of
from turnout.dsl.arch import Branch
from turnout.kernels.gemm import gemm
from turnout.kernels.gemm.schedules import STEPPED, schedule
from turnout.kernels.gemm.sizes import SIZE, STEPS_OF_32, memory_shapes
from turnout.ops.gemm import working_memory
from turnout.runtime.arguments import check_call
from turnout.runtime.tensors import Geometry
from turnout.tools.bench.catalogue import listening
from turnout.tools.profile import profiling

QUICK_STEPS = [("128x144", False), ("64x96", True)]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def randn(rows, columns, transposed=False, dtype=torch.bfloat16):
    return torch.randn(columns, rows).to(dtype).T if transposed else torch.randn(rows, columns).to(dtype)


def assert_product(a, b):
    got, want = ops.matmul(a, b), exact_matmul(a, b)
    assert (got.shape, got.dtype, got.is_contiguous()) == (want.shape, a.dtype, True)
    assert relative_error(got, want) < TOLERANCE[a.dtype]


@pytest.mark.parametrize("size", ["large", "medium", "small"])
def test_every_count_of_trips_around_the_ring_s_depth(arch, size):
    plan = schedule(tn.Arch(arch), size)
    for trips in (0, 1, plan.depth - 1, plan.depth, plan.depth + 1):
        a, b = randn(72, plan.tile[2] * trips), randn(40, plan.tile[2] * trips)
        c = torch.full((72, 40), torch.nan, dtype=torch.bfloat16)
        gemm(a, b, c, size=size)
        assert relative_error(c, exact_matmul(a, b.T)) < TOLERANCE[c.dtype]


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr("turnout.ops.gemm.gemm", partial(gemm, size="large"))


def test_several_ragged_tiles_for_each_block(arch, large):
    assert_product(randn(300, 136), randn(136, 520, transposed=True))


def test_a_split_sum_with_more_parts_than_steps(arch):
    a, b, c = randn(130, 328), randn(24, 328), randn(130, 24)
    for splits in (2, 9):
        gemm(a, b, c.zero_(), torch.full((splits, 130, 24), torch.nan), size="split")
        assert relative_error(c, exact_matmul(a, b.T)) < TOLERANCE[c.dtype]
    assert_product(randn(3, 2100), randn(2100, 40, transposed=True))


def assert_streams(m, n, k, workers, orders=(False, False)):
    """Small integers make every order of the sum exact, and a slot that is read unwritten would give NaN."""
    a, b = (randn(rows, k, transposed).round() for rows, transposed in zip((m, n), orders))
    frame = torch.full((m + 1, n + 8), 7.0, dtype=torch.bfloat16)
    scratch = torch.full((2 * workers, 128, 256), torch.nan)
    gemm(a, b, frame[:m, :n], scratch=scratch)
    assert torch.equal(frame[:m, :n], exact_matmul(a, b.T).bfloat16())
    assert (frame[m:] == 7).all() and (frame[:, n:] == 7).all()
    return int((~scratch[:, 0, 0].isnan()).sum())


def test_stream_k_with_whole_tiles_long_parts_and_short_parts(arch):
    """Five tiles on three workers leave two. Each has a long part, and the third worker takes both short ones."""
    assert assert_streams(520, 24, 904, workers=3) == 4


@pytest.mark.long
@pytest.mark.parametrize("orders", [(False, False), (False, True), (True, True)])
@pytest.mark.parametrize(("k", "workers"), [(0, 3), (64, 3), (520, 1), (520, 4), (2440, 40)])
def test_stream_k_with_nothing_to_cut_and_with_many_parts(arch, orders, k, workers):
    assert_streams(136, 264, k, workers, orders)


def test_stream_k_needs_its_memory():
    with pytest.raises(tn.ArgumentError, match="size=stream needs scratch, with two slots for each multiprocessor"):
        gemm(randn(8, 8), randn(8, 8), randn(8, 8), size="stream")


@pytest.mark.parametrize(
    ("size", "transposed"),
    [
        pytest.param(size, transposed, marks=() if (size, transposed) in QUICK_STEPS else pytest.mark.long)
        for transposed, sizes in ((False, STEPPED), (True, STEPS_OF_32))
        for size in sizes
    ],
)
@pytest.mark.usefixtures("races_are_faults")
def test_the_sizes_in_steps(size, transposed):
    """Each block stores several tiles, and the staging's slots seldom divide a tile's panels."""
    rows, columns = STEPPED[size]
    a, b = randn(2 * rows + 8, 72, transposed), randn(columns + 8, 72, transposed)
    c = torch.full((len(a), len(b)), torch.nan, dtype=torch.bfloat16)
    gemm(a, b, c, size=size)
    assert relative_error(c, exact_matmul(a, b.T)) < TOLERANCE[c.dtype]


@pytest.mark.parametrize(
    ("a_batch", "b_batch"),
    [((3,), (3,)), ((), (2,)), ((2, 1), (3,)), ((2,), (1, 1)), ((2, 1, 2, 1), (2, 1, 1)), ((0,), (1,)), ((1,), (0,))],
)
@pytest.mark.parametrize(("m", "k", "n", "column_major"), [(8, 16, 24, False), (8, 13, 16, True), (5, 13, 3, False)])
def test_batches_broadcast_and_have_gradients(reference, a_batch, b_batch, m, k, n, column_major):
    a, b = torch.randn(*a_batch, m, k).bfloat16(), torch.randn(*b_batch, k, n).bfloat16()
    if column_major:
        a, b = (each.mT.contiguous().mT for each in (a, b))
    assert_product(a, b)
    check_against(ops.matmul, torch.matmul, [a, b], [torch.randn((a @ b).shape).bfloat16()])


def test_grouped_heads_take_one_launch_and_no_copy(reference):
    """Their three dimensions of batch cannot be merged, and the keys are broadcast along the last."""
    q, k = torch.randn(2, 8, 2, 3, 16).bfloat16().permute(0, 2, 3, 1, 4), torch.randn(2, 24, 2, 1, 16).bfloat16()
    heard = []
    with listening(lambda planned, tensors, addresses: heard.append((tensors["a"], tensors["b"]))):
        ops.matmul(q, k.permute(0, 2, 3, 4, 1))
    assert [(a.data_ptr(), b.data_ptr()) for a, b in heard] == [(q.data_ptr(), k.data_ptr())]
    assert_product(q, k.permute(0, 2, 3, 4, 1))


@pytest.mark.long
@pytest.mark.usefixtures("races_are_faults")
def test_a_compiled_batch_with_ragged_tiles(arch):
    a, b = torch.randn(2, 1, 136, 72).bfloat16(), torch.randn(3, 72, 40).bfloat16()
    check_against(ops.matmul, torch.matmul, [a, b], [torch.randn(2, 3, 136, 40).bfloat16()])


def picked(m, n, k, branch=Branch.sm90, multiprocessors=132, b_major="k"):
    """The size that `ops.matmul` would take on such a card."""
    memory = memory_shapes(branch.arch, multiprocessors, m, n, k, b_major)
    values = {"multiprocessors": multiprocessors}
    for name, shape in ({"a": (m, k), "b": (n, k), "c": (m, n)} | memory).items():
        strides = (shape[-2] * shape[-1], shape[-1], 1)[-len(shape) :]
        strides = (1, n) if (name, b_major) == ("b", "n") else strides
        values[name] = Geometry(shape, strides, "f32" if name in memory else "bf16", "cpu", 0, True)
    return check_call(interface_of(gemm), branch, values, {}).choice["size"]


@pytest.mark.parametrize(
    ("m", "n", "k", "size"),
    [
        (2048, 2048, 2048, "large"),
        (8192, 14336, 4096, "large"),
        (2**30, 2**30, 8, "large"),
        (512, 4096, 4096, "medium"),
        (1, 4096, 4096, "small"),
        (64, 4096, 4096, "small"),
        (16, 6144, 4096, "64x64"),
        (1152, 4096, 4096, "128x144"),
        (1152, 4096, 14336, "stream"),
        (384, 1280, 8192, "split"),
        (64, 1280, 8192, "small_split"),
    ],
)
def test_the_size_that_a_call_picks_on_an_h100(m, n, k, size):
    assert picked(m, n, k) == size


def test_the_pick_follows_the_card_and_the_order_of_b():
    assert picked(1152, 4096, 4096, multiprocessors=144) == "large"
    assert [picked(1152, 4096, 1024, b_major=order) for order in "kn"] == ["128x144", "128x160"]
    assert picked(1152, 4096, 4096, Branch.sm80, 108) == "stream"
    assert picked(1, 4096, 4096, Branch.sm86, 82) == "small"


@pytest.mark.parametrize("m", [512, 1152, 2048, 4096, 16384])
def test_llama_s_projections_and_their_gradients_fill_their_waves(m):
    weights = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336), (128256, 4096), (10240, 8192), (8192, 28672)]
    for n, k in weights:
        for down, across, terms, b_major in ((m, n, k, "k"), (m, k, n, "n"), (n, k, m, "n")):
            size = picked(down, across, terms, b_major=b_major)
            if size not in ("stream", "split", "small_split"):
                rows, columns, _ = schedule(tn.sm90, size).tile
                waves = tn.cdiv(down, rows) * tn.cdiv(across, columns) / 132
                assert waves / math.ceil(waves) >= 0.85, (down, across, terms, size)


def test_the_working_memory_follows_the_card_that_is_profiled():
    a, b = torch.empty(2, 1152, 14336, dtype=torch.bfloat16)
    for card, multiprocessors in (("h100", 132), ("a100", 108)):
        with profiling(card):
            arguments = working_memory(a, b)
        assert (arguments["multiprocessors"], len(arguments["scratch"])) == (multiprocessors, 2 * multiprocessors)


def test_every_size_falls_back_to_one_that_every_build_has():
    assert {SIZE.stand_ins(size)[-1] for size in SIZE.values} == {"large"}


@pytest.mark.parametrize(
    ("a_transposed", "b_transposed", "dtype"),
    [(False, False, torch.float16), (True, False, torch.bfloat16), (True, True, torch.float16)],
)
def test_each_order_of_the_operands(arch, large, a_transposed, b_transposed, dtype):
    assert_product(randn(136, 200, a_transposed, dtype), randn(200, 264, b_transposed, dtype))


def test_columns_beside_the_result_are_untouched(arch):
    a, b = randn(20, 64), randn(24, 64)
    frame = torch.full((40, 64), 7.0, dtype=torch.bfloat16)
    gemm(a, b, frame[8:28, 16:40])
    assert relative_error(frame[8:28, 16:40], exact_matmul(a, b.T)) < TOLERANCE[a.dtype]
    frame[8:28, 16:40] = 7
    assert (frame == 7).all()


def test_rows_that_lie_more_than_32_bits_apart(arch):
    pitch = 2**31 + 64
    pages = mmap.mmap(-1, 2 * 3 * pitch, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000)  # MAP_NORESERVE
    far = torch.frombuffer(pages, dtype=torch.bfloat16).view(3, pitch)
    a, b, c = far[:, :16], randn(8, 16), far[:, 32:40]
    a.copy_(randn(3, 16))
    gemm(a, b, c)
    assert relative_error(c, exact_matmul(a, b.T)) < TOLERANCE[a.dtype]


@pytest.mark.parametrize("a_transposed", [False, True])
@pytest.mark.parametrize("b_transposed", [False, True])
def test_any_sizes(monkeypatch, a_transposed, b_transposed):
    monkeypatch.setenv("TURNOUT_BACKEND", "reference")
    for m in (0, 1, 8, 13):
        for n in (0, 1, 8, 13):
            for k in (0, 1, 8, 13):
                assert_product(randn(m, k, a_transposed), randn(k, n, b_transposed))


def test_views_that_the_hardware_cannot_read_are_copied():
    storage, b = randn(40, 130), randn(16, 24, transposed=True)
    views = [storage[:, 16:32], storage[:, 1:17], storage[:, :32:2], storage[:1, :16].expand(9, 16)]
    for a in [*views, storage.flatten()[1:641].view(40, 16), torch.randn(2, 3, 16).bfloat16()]:
        assert_product(a, b)
    assert_product(randn(8, 16)[:1].expand(9, 16), b)  # A stride of 0 needs no copy.


@pytest.mark.parametrize(
    ("a", "b", "kind", "message"),
    [
        (torch.ones(8, 8), torch.ones(8, 8), TypeError, "a has dtype torch.float32, but must be float16 or bfloat16"),
        (torch.ones(8, 8).half(), torch.ones(8, 8).bfloat16(), TypeError, "a is torch.float16, b is torch.bfloat16"),
        (torch.ones(8, 4).half(), torch.ones(8, 8).half(), ValueError, r"not \(8, 4\) and \(8, 8\)"),
        (torch.ones(8).half(), torch.ones(8, 8).half(), ValueError, r"\(\.\.\., m, k\) and \(\.\.\., k, n\)"),
        (torch.ones(2, 8, 8).half(), torch.ones(3, 8, 8).half(), ValueError, r"\(3, 8, 8\) do not broadcast"),
        (torch.ones(8, 8).half(), torch.ones(8, 8, device="meta").half(), ValueError, "a is on cpu, b is on meta"),
        ([[1.0]], torch.ones(1, 1).half(), TypeError, "a must be a dense torch tensor, not list"),
    ],
)
def test_bad_arguments(a, b, kind, message):
    with pytest.raises(kind, match=message) as caught:
        ops.matmul(a, b)
    assert isinstance(caught.value, tn.Error)
