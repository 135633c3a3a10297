"""`scaled_dot_product_attention`, against torch's in float64."""

from functools import partial

import pytest
import torch
from oracles import TOLERANCE, relative_error
from problems.fa2 import check_both_passes, plain_sdpa, seeded
from problems.gradients import check_against, randn
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import turnout as tn
from turnout import ops


def check(shapes, mask=None, **options):
    q, k, v = randn(*shapes, dtype=torch.bfloat16)
    got = ops.scaled_dot_product_attention(q, k, v, mask, **options)
    mask = mask if mask is None or mask.dtype is torch.bool else mask.double()
    want = functional.scaled_dot_product_attention(q.double(), k.double(), v.double(), mask, **options)
    assert got.shape == want.shape
    assert relative_error(got, want) < TOLERANCE[torch.bfloat16]


@pytest.mark.parametrize("lengths", [(9, 9), (5, 12), (12, 5)])
def test_the_causal_diagonal_starts_at_the_first_key(reference, lengths):
    q_shape, k_shape = (2, 4, lengths[0], 16), (2, 2, lengths[1], 16)
    *inputs, pull = randn(q_shape, k_shape, k_shape, q_shape, dtype=torch.float16)
    functions = (ops.scaled_dot_product_attention, functional.scaled_dot_product_attention)
    check_against(*(partial(f, is_causal=True, enable_gqa=True, scale=0.3) for f in functions), inputs, [pull], 2)


@pytest.mark.parametrize("queries", [5, 12])
@pytest.mark.parametrize(("bias", "is_lower_right"), [(causal_upper_left, False), (causal_lower_right, True)])
def test_torch_s_causal_biases_are_rules_and_not_values(reference, bias, is_lower_right, queries):
    q_shape, k_shape = (2, 2, queries, 16), (2, 2, 12, 16)
    *inputs, pull = randn(q_shape, k_shape, k_shape, q_shape, dtype=torch.float16)
    seen = torch.ones(queries, 12, dtype=torch.bool).tril(12 - queries if is_lower_right else 0)
    ours = partial(ops.scaled_dot_product_attention, attn_mask=bias(queries, 12))
    check_against(ours, partial(functional.scaled_dot_product_attention, attn_mask=seen), inputs, [pull], 2)


@pytest.mark.parametrize(
    "shapes",
    [
        [(5, 12)] * 3,
        [(3, 5, 8)] * 3,
        [(2, 3, 2, 5, 8), (3, 1, 7, 8), (1, 1, 2, 7, 8)],
        [(2, 1, 5, 8), *[(2, 3, 7, 8)] * 2],
    ],
)
def test_leading_dimensions_broadcast(reference, shapes):
    check(shapes)


def test_a_boolean_mask_with_a_row_that_sees_nothing(backend):
    mask = randn((2, 1, 70, 150), dtype=torch.float32)[0] > 0
    mask[0, 0, 3] = False
    check([(2, 4, 70, 64), *[(2, 2, 150, 64)] * 2], mask, enable_gqa=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_an_additive_mask_with_the_least_number(reference, dtype):
    (mask,) = randn((3, 1, 5), dtype=dtype)
    mask[..., 1], mask[0, :, 2] = torch.finfo(dtype).min, -torch.inf
    check([(2, 3, 9, 12), *[(2, 3, 5, 12)] * 2], mask, scale=-0.4)


Q = torch.zeros(1, 4, 3, 8, dtype=torch.float16)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((Q.float(),) * 3, "query is float32"),
        ((Q, Q, Q, None, 1.1), "dropout_p must be from 0 to 1, not 1.1"),
        ((Q, Q[:, :2], Q[:, :2]), "unless enable_gqa=True"),
        ((Q, Q, Q, Q[0, 0, :, :3], 0.0, True), "not both"),
        ((Q, Q, Q, Q[0, 0]), r"attn_mask has shape \(3, 8\), which does not broadcast to \(1, 4, 3, 3\)"),
        ((Q, Q, Q, causal_upper_left(3, 4)), "a causal bias for 3 queries and 4 keys, but there are 3 and 3"),
        ((Q, Q, Q, None, 0.0, "no"), "is_causal must be True or False"),
        ((Q[:, :, :1], Q[:, :, :2], Q, None, 0.0, True), "key and value must agree in sequence"),
        ((Q.expand(2, -1, -1, -1), Q.expand(3, -1, -1, -1), Q), "must broadcast"),
    ],
)
def test_refusals(reference, arguments, message):
    with pytest.raises(tn.Error, match=message):
        ops.scaled_dot_product_attention(*arguments).sum().backward()


def test_a_scale_that_wants_a_gradient_is_refused(reference):
    with pytest.raises(tn.Error, match="scale has no gradient; multiply query by it"):
        ops.scaled_dot_product_attention(Q, Q, Q, scale=torch.ones((), requires_grad=True))


@pytest.mark.parametrize("shape", [(2, 2, 9, 70), (2, 9, 70), (2, 1, 1, 70), (9, 70)], ids=str)
def test_an_added_mask_has_a_gradient(reference, shape):
    inputs = randn((2, 2, 9, 16), (2, 2, 70, 16), (2, 2, 70, 24), shape, dtype=torch.bfloat16)
    inputs[3][..., 3:9] = -torch.inf
    check_both_passes(ops.scaled_dot_product_attention, plain_sdpa, inputs, (2, 2, 9, 24))


def test_a_masks_gradient_can_be_deterministic(reference):
    inputs = randn((2, 2, 9, 16), (2, 2, 20, 16), (2, 2, 20, 16), (1, 20), dtype=torch.float16)
    torch.use_deterministic_algorithms(True)
    try:
        check_both_passes(ops.scaled_dot_product_attention, plain_sdpa, inputs, (2, 2, 9, 16))
    finally:
        torch.use_deterministic_algorithms(False)


def test_training_with_dropout_under_a_boolean_mask(reference):
    inputs = randn((2, 2, 9, 16), (2, 2, 16, 16), (2, 2, 16, 16), dtype=torch.bfloat16)
    mask = torch.arange(16) % 3 < torch.arange(9)[:, None]  # The first query sees no key.
    ours = seeded(partial(ops.scaled_dot_product_attention, attn_mask=mask, dropout_p=0.25))
    kept = ours(*inputs[:2], torch.eye(16, dtype=torch.bfloat16)) > 0
    assert abs(kept.sum() / (4 * mask.sum()) - 0.75) < 0.07

    def plain(query, key, value):
        weights = (query @ key.mT / 4).masked_fill(~mask, -torch.inf).softmax(-1).nan_to_num()
        return (weights * kept / 0.75) @ value

    check_both_passes(ours, plain, inputs, (2, 2, 9, 16))
