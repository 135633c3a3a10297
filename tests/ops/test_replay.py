"""A call like an earlier one skips the function's body, and must give what the body would."""

from unittest import mock

import pytest
import torch
from problems.gradients import randn
from torch.utils._python_dispatch import TorchDispatchMode

import turnout as tn
from turnout import ops
from turnout.runtime.dispatch import Dispatcher

pytestmark = pytest.mark.usefixtures("reference")
HALF = torch.float16
LENGTHS = torch.tensor([3, 9], dtype=torch.int32)
STARTS = torch.tensor([0, 2, 7], dtype=torch.int32)

# The function, its tensors' shapes, its other arguments, and whether it only allocates and launches.
CALLS = {
    "attention": (ops.flash_attn_func, [(2, 5, 2, 16)] * 3, {"causal": True, "return_attn_probs": True}, True),
    "a window": (ops.flash_attn_func, [(2, 5, 2, 16)] * 3, {"window_size": (2, 0), "num_splits": 2}, True),
    "packed": (ops.flash_attn_qkvpacked_func, [(2, 5, 3, 2, 16)], {}, True),
    "varlen": (
        ops.flash_attn_varlen_func,
        [(7, 2, 16)] * 3,
        {"cu_seqlens_q": STARTS, "cu_seqlens_k": STARTS.clone(), "max_seqlen_q": 5, "max_seqlen_k": 5},
        True,
    ),
    "a cache": (
        ops.flash_attn_with_kvcache,
        [(2, 1, 2, 16), *[(2, 12, 2, 16)] * 2, *[(2, 1, 2, 16)] * 2],
        {"cache_seqlens": LENGTHS},
        True,
    ),
    "sdpa": (ops.scaled_dot_product_attention, [(2, 2, 5, 16)] * 3, {}, True),
    "matmul": (ops.matmul, [(2, 3, 8), (8, 16)], {}, True),
    "prenorm": (ops.rms_norm, [(3, 8), (8,)], {"prenorm": True}, True),
    "padded": (ops.matmul, [(3, 5), (5, 7)], {}, False),
    "negated": (ops.flash_attn_func, [(1, 5, 2, 16)] * 3, {"softmax_scale": -1.0}, False),
    "another dim": (ops.softmax, [(3, 8)], {"dim": 0}, False),
}


@pytest.mark.parametrize("case", CALLS)
def test_results_and_side_effects_are_the_bodys(case):
    function, shapes, options, replays = CALLS[case]
    for seed in range(4):
        mine, theirs = (randn(*shapes, dtype=HALF, seed=seed) for _ in range(2))
        with mock.patch.object(Dispatcher, "call", autospec=True, side_effect=Dispatcher.call) as dispatched:
            got = function(*mine, **options)
        want = function.__wrapped__(*theirs, **options)
        torch.testing.assert_close((got, mine), (want, theirs), rtol=0, atol=0, check_stride=True)
        assert [x._version > 0 for x in mine] == [x._version > 0 for x in theirs]
    assert dispatched.called != replays


def warmed(function, *args, **keywords):
    return [function(*args, **keywords) for _ in range(3)][-1]


def test_what_differs_from_the_remembered_call_is_noticed():
    a, b, wide = randn((8, 8), (8, 8), 72, dtype=HALF)
    warmed(ops.matmul, a, b)
    for x in (a.T, wide[1:65].view(8, 8), torch._neg_view(a), b, a.view(2, 4, 8)):
        torch.testing.assert_close(ops.matmul(x, b), (x.float() @ b.float()).half())
    assert ops.matmul(a.requires_grad_(), b).grad_fn
    with pytest.raises(tn.Error, match="one dtype"):
        ops.matmul(a.detach().bfloat16(), b)


def test_grad_mode_autocast_and_dispatch_modes_are_noticed():
    a, b = randn((8, 8), (8, 8), dtype=HALF)
    with torch.no_grad():
        assert warmed(ops.matmul, a.requires_grad_(), b).grad_fn is None
    assert ops.matmul(a, b).grad_fn
    warmed(ops.matmul, a := a.detach(), b)
    with torch.autocast("cpu", torch.bfloat16):
        assert ops.matmul(a, b).dtype is torch.bfloat16

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), keywords=None):
            seen.append(operation)
            return operation(*args, **keywords or {})

    seen = []
    with Watching():
        ops.matmul(a, b)
    assert seen == [torch.ops.turnout.matmul.default]


def test_a_tensor_that_stands_for_a_number_is_read_every_time():
    q, k, v = randn(*[(1, 5, 1, 16)] * 3, dtype=HALF)
    warmed(ops.flash_attn_func, q, k, v, scale := torch.tensor(0.5))
    assert torch.equal(ops.flash_attn_func(q, k, v, scale.fill_(2)), ops.flash_attn_func(q, k, v, 2.0))
