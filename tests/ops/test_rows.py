"""Softmax and the norms against float64."""

import math

import pytest
import torch
from problems.rows import POWERS_OF_TWO, assert_rounded, check_all, check_norms, check_softmax
from watching_races import races_are_faults  # noqa: F401

import turnout as tn
from turnout import ops
from turnout.kernels.rows import axes, backward
from turnout.kernels.rows.softmax import softmax
from turnout.ops.rows.gradients import norm_backward
from turnout.tools.profile import profiling

DTYPES = (torch.bfloat16, torch.float32, torch.float16)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(("number", "width"), list(enumerate(POWERS_OF_TWO)))
@pytest.mark.long(but="^[0-6]-")
def test_every_width_up_to_its_edge(number, width, monkeypatch):
    """The branches take turns, since they differ only past 32,768. So do the dtypes, and aligned and odd lengths."""
    monkeypatch.setenv("TURNOUT_ARCH", "90" if width > axes.MOST_IN_A_BLOCK else ("80", "86", "90")[number % 3])
    check_all(max(1, min(130, 9000 // width)), width - number % 2, DTYPES[number // 2 % 3], residual=number % 3 == 1)


@pytest.mark.long
@pytest.mark.parametrize("width", axes.FOR_HIDDEN_SIZES + axes.FOR_VOCABULARIES)
def test_the_widths_between_powers_of_two(width):
    check_all(max(1, 9000 // width), width, torch.bfloat16, residual=width % 3 == 0)


@pytest.mark.parametrize("n", [768, 2304, 2560, 3072, 3584, 3840, 5120, 5376, 7168, 50_288, 151_936, 262_208])
def test_a_model_s_rows_fill_their_tile(n):
    plan = axes.schedule(tn.sm90, **axes.picked(tn.sm90, 4096, n), align=16)
    assert 0.87 * plan.tile[1] <= n <= plan.tile[1]


def test_gemma_s_vocabulary():
    check_softmax(torch.randn(1, 262_208).bfloat16() * 3)


@pytest.mark.parametrize("capability", ["80", "90"])
def test_no_row_is_too_long(capability, monkeypatch):
    monkeypatch.setenv("TURNOUT_BACKEND", "reference")
    monkeypatch.setenv("TURNOUT_ARCH", capability)
    check_all(2, 400_001, torch.float32)


def rms_norm_backward(x):
    return norm_backward(x, x[0], None, None, 1e-5, False, torch.empty_like(x), None)


@pytest.mark.parametrize(
    ("function", "shape", "passes"), [(rms_norm_backward, (4096, 5120), 3), (ops.softmax, (256, 50_257), 2)]
)
def test_a_large_call_wastes_nothing(function, shape, passes):
    x = torch.empty(shape, dtype=torch.bfloat16)
    with profiling("h100") as launches:
        function(x)
    assert passes * x.nbytes <= sum(launch.bytes for launch in launches) <= 1.1 * passes * x.nbytes
    for launch in launches:
        assert launch.bound_by == "dram" and launch.sector_use >= 0.95
        assert launch.bank_conflicts == launch.spilled_bytes == 0


@pytest.mark.long
def test_a_cluster_streams_rows_that_it_cannot_hold():
    check_all(2, 300_000, torch.bfloat16)


@pytest.mark.parametrize("count", [1, 2, 128])
def test_a_row_may_be_split_in_any_count_of_parts(backend, count):
    """Some parts are all -inf, and some have no column at all."""
    x, out = torch.randn(3, 33_001) * 30, torch.empty(3, 33_001)
    x[0, :30_000], x[1], x[2, -1] = -math.inf, -math.inf, 1e4
    softmax(x, out, torch.full((2, 3, count), math.nan))
    assert_rounded(out, x.double().softmax(-1), x.dtype, 1e-30)


def test_too_many_parts_are_refused():
    with pytest.raises(tn.Error, match="needs 1 to 128 parts"):
        softmax(torch.zeros(3, 33_001), torch.empty(3, 33_001), torch.empty(2, 3, 129))


@pytest.mark.parametrize("n", [4081, 4083, 4095])
def test_rows_that_start_anywhere_in_a_sector(backend, n):
    """The longer ones leave no room to start early, and the view has gaps that shift its rows another way."""
    x = torch.randn(17, n + 1).bfloat16()
    check_softmax(x[:, 1:])
    check_softmax(x[:, 1:].contiguous())


@pytest.mark.parametrize("warps", [4, 8, 16, 32])
@pytest.mark.parametrize("n", [50_257, 151_936, 262_208])
def test_a_long_row_takes_any_warps(n, warps, monkeypatch):
    monkeypatch.setenv("TURNOUT_BACKEND", "reference")
    x, out = torch.randn(2, n), torch.empty(2, n)
    softmax(x, out, warps=warps)
    assert_rounded(out, x.double().softmax(-1), x.dtype, 1e-30)


@pytest.mark.parametrize("n", [1, 3, 1000])
def test_short_rows(backend, n):
    check_all(5, n, torch.float32)


@pytest.mark.parametrize("capability", ["80", "90"])
def test_long_rows_with_hard_values(capability, monkeypatch):
    monkeypatch.setenv("TURNOUT_ARCH", capability)
    x = torch.randn(2, 40_000) * 30
    x[0, :35_000], x[1, 39_999] = -math.inf, 1e4
    out = torch.empty_like(x)
    softmax(x, out)  # The function would split so few rows.
    assert_rounded(out, x.double().softmax(-1), x.dtype, 1e-30)
    check_norms(torch.randn(1, 40_000) + torch.linspace(1000, 1010, 40_000), atol=2e-4)


def test_softmax_agrees_with_torch_on_infinities_nan_and_huge_scores(backend):
    x = torch.randn(6, 40)
    x[0], x[1, :39], x[2, 3], x[3, 5], x[4], x[5, ::2] = -math.inf, -math.inf, math.inf, math.nan, -3e38, 3e38
    check_softmax(x)


def test_a_layer_norm_of_equal_or_far_off_values(backend):
    check_norms(torch.stack([torch.full((1000,), 64.0), torch.randn(1000) + 300]), atol=2e-4)


def test_views_other_dimensions_and_mixed_dtypes(backend):
    x = torch.randn(3, 5, 70).bfloat16()
    for view in (x[:, :, 1:41], x[:, 1:, ::2], x.mT[:, :40, :].mT, x[0, 0, :40].expand(4, 40)):
        check_softmax(view)
    check_softmax(x.mT[:, :33], dim=1)
    check_norms(x[..., 2:42], torch.randn(80)[::2], torch.randn(40).half(), torch.randn(3, 5, 40))


def test_nothing_to_do():
    for shape in [(0, 8), (3, 0)]:
        assert ops.softmax(torch.empty(shape)).shape == ops.layer_norm(torch.empty(shape)).shape == shape


def test_the_warp_count_is_picked_from_the_length_and_can_be_set(monkeypatch):
    monkeypatch.setenv("TURNOUT_BACKEND", "reference")
    x, out = torch.randn(2, 4000), torch.empty(2, 4000)
    softmax(x, out, warps=16)
    torch.testing.assert_close(out, x.softmax(-1))
    with pytest.raises(tn.Error, match="a thread would hold over 64 elements"):
        softmax(x, out, warps=1)
    with pytest.raises(tn.Error, match="a row must have at most width=1024 elements"):
        softmax(x, out, width=1024)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.softmax(x, 2), r"x has shape \(2, 8\), and so no dimension 2"),
        (lambda x: ops.softmax(x.double()), "x has dtype torch.float64, but must be float16 or bfloat16 or float32"),
        (
            lambda x: ops.rms_norm(x, x[0, :7]),
            r"weight has shape \(7,\), but with x of shape \(2, 8\) must have \(8,\)",
        ),
        (lambda x: ops.layer_norm(x, residual=x[0]), r"residual has shape \(8,\)"),
        (lambda x: ops.layer_norm(x, x[0], 1e-5), "bias must be a dense torch tensor, not float"),
        (lambda x: ops.rms_norm(x, x[0], x[0]), "eps must be a number, not Tensor"),
        (lambda x: ops.rms_norm(x[0, 0]), "x needs a dimension"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(tn.Error, match=message):
        call(torch.zeros(2, 8))


@pytest.mark.long
@pytest.mark.usefixtures("races_are_faults")
def test_a_cluster_takes_row_after_row_with_no_race():
    x, dout = torch.randn(2, 20, 8200).bfloat16()
    out = torch.empty_like(x)
    softmax(x, out, width=axes.ANY_LENGTH)
    assert_rounded(out, x.double().softmax(-1), x.dtype, 1e-30)

    dvectors, working = torch.empty(2, 8200), {"moments": torch.empty(2, 20), "parts": torch.empty(2, 3, 8200)}
    backward.norm_backward(x, dout, out, eps=1e-5, dvectors=dvectors, centred=True, **working)
    normalised = torch.nn.functional.layer_norm(x.float(), [8200])
    torch.testing.assert_close(dvectors[0], (dout * normalised).sum(0), atol=1e-4, rtol=1e-4)
