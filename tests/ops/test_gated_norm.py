"""`rmsnorm_fn` against float64. `test_every_kernel.py` has a compiled case of each of its kernels."""

from functools import partial

import pytest
import torch
from problems.gradients import gradients, randn
from problems.mamba_layer import BF16, check_both_passes, check_gated_norm, plain_norm
from watching_races import races_are_faults  # noqa: F401

import turnout as tn
from turnout import ops


@pytest.mark.parametrize("gate", ["none", "before", "after"])
@pytest.mark.parametrize(("biased", "group_size", "dtype"), [(False, None, BF16), (True, 13, torch.float32)])
def test_both_passes(reference, gate, biased, group_size, dtype):
    check_gated_norm((2, 19, 39), gate, biased, dtype, group_size=group_size)


@pytest.mark.long
def test_groups_too_long_for_registers(reference, monkeypatch):
    """On a card of two multiprocessors each group has one worker, which takes all three rows in turn."""
    monkeypatch.setattr("turnout.ops.library.tensors.H100_MULTIPROCESSORS", 2)
    check_gated_norm((3, 2 * 4100), "after", biased=True, group_size=4100)


def test_rows_past_the_last_spoil_nothing_with_no_eps(reference):
    check_gated_norm((3, 16), eps=0.0)


def test_slices_of_a_projection_in_mixed_dtypes(reference):
    projection, weight = randn((2, 3, 40), (32,), dtype=BF16)
    inputs = [projection[..., :16], weight.float()[::2], weight[16:], projection[..., 17:33].half()]
    check_both_passes(ops.rmsnorm_fn, plain_norm, inputs)


@pytest.mark.parametrize("shape", [(0, 8), (3, 0)])
def test_empty_tensors(reference, shape):
    x, weight = randn(shape, shape[1:], dtype=BF16)
    dx, dweight = gradients(partial(ops.rmsnorm_fn, bias=None, z=x), [x, weight], [x])
    assert dx.shape == shape and dweight.shape == weight.shape and not dweight.any()


@pytest.mark.long
@pytest.mark.usefixtures("races_are_faults")
@pytest.mark.parametrize(("n", "gate"), [(77, "after"), (1536, "before"), (8200, "before")])
def test_compiled(arch, n, gate):
    check_gated_norm((5, 2 * n), gate, biased=gate == "after", group_size=n)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight": None}, "weight must be a dense torch tensor, not NoneType"),
        ({"z": torch.ones(8)}, r"z has shape \(8,\), but with x of shape \(2, 8\) must have \(2, 8\)"),
        ({"group_size": 3}, "group_size must divide the 8 channels of x, and is 3"),
        ({"group_size": 0}, "group_size must divide the 8 channels of x, and is 0"),
        ({"eps": "small"}, "eps must be a number, not str"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises(tn.Error, match=f"rmsnorm_fn: {message}"):
        ops.rmsnorm_fn(**{"x": torch.ones(2, 8), "weight": torch.ones(8), "bias": None} | changes)
