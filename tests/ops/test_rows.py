"""Softmax and the norms against float64."""

import math

import pytest
import torch
from problems.rows import check_all, check_norms, check_softmax

import turnout as tn
from turnout import ops
from turnout.kernels.rows import axes
from turnout.kernels.rows.softmax import softmax

DTYPES = (torch.bfloat16, torch.float32, torch.float16)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(("number", "width"), list(enumerate(axes.SHAPES)))
def test_every_width_up_to_its_edge(number, width, monkeypatch):
    """The branches take turns, since they differ only past 32,768. So do the dtypes, and aligned and odd lengths."""
    monkeypatch.setenv("TURNOUT_ARCH", "90" if width > axes.MOST_IN_A_BLOCK else ("80", "86", "90")[number % 3])
    check_all(max(1, min(130, 9000 // width)), width - number % 2, DTYPES[number // 2 % 3], residual=number % 3 == 1)


@pytest.mark.parametrize("n", [1, 3, 1000])
def test_short_rows(backend, n):
    check_all(5, n, torch.float32)


@pytest.mark.parametrize("capability", ["80", "90"])
def test_long_rows_with_hard_values(capability, monkeypatch):
    monkeypatch.setenv("TURNOUT_ARCH", capability)
    x = torch.randn(2, 40_000) * 30
    x[0, :35_000], x[1, 39_999] = -math.inf, 1e4
    check_softmax(x)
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
        (lambda x: ops.softmax(x.new_empty(1, 262_145)), "a row has 262,145 elements, and the limit is 262,144"),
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
