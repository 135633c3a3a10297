"""Long FP8 sums, with terms whose mean is 1."""

import numpy as np
import pytest
import torch
from on_card.inputs import DEVICE, randn
from oracles import exact_attention, exact_matmul, relative_error
from problems.fp8_product import fp8_product

from turnout import ops
from turnout.dsl.arch import Branch
from turnout.sim.numerics.dtypes import DTYPES
from turnout.sim.numerics.fp8_sums import HOPPER, MMA_ADDERS

WITH_FP8 = [str(branch) for branch in Branch if branch.has("fp8")]
pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("branch", WITH_FP8, indirect=True)]
FP8 = torch.float8_e4m3fn


def product(k, **axes):
    a, b = ((2 * torch.rand(rows, k, device=DEVICE)).to(FP8) for rows in (128, 256))
    c = torch.empty(128, 256, device=DEVICE)
    fp8_product(a, b, c, **axes)
    return a, b, c


@pytest.mark.first
def test_the_tensor_cores_sum_as_the_simulator_does_bit_for_bit(branch, card):
    a, b, c = (x.float().cpu().numpy() for x in product(1024, columns=128, promoted=False))
    adder = HOPPER if Branch[branch].has("wgmma") else MMA_ADDERS[card.capability]
    np.testing.assert_array_equal(c, adder.multiply_add(a, DTYPES["e4m3"], b, DTYPES["e4m3"], np.zeros_like(c)))


@pytest.mark.quick
@pytest.mark.parametrize("columns", [128, 256])
def test_a_user_s_product(columns, size):
    a, b, c = product(size(131072, 2048), columns=columns, promoted=True)
    assert relative_error(c, exact_matmul(a, b.T)) < 0.003


@pytest.mark.parametrize("d", [64, 96, pytest.param(128, marks=pytest.mark.first), 192, 256])
def test_attention(d, size):
    keys = size(131072, 2048)
    q, k, v = (randn(1, length, 1, d) for length in (100, keys, keys))
    q, k, v = q.to(FP8), k.to(FP8), (v + 1).to(FP8)
    assert relative_error(ops.flash_attn_func(q, k, v), exact_attention(q, k, v)[0]) < 0.005
