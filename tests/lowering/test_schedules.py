"""A schedule may change speed and rounding, never meaning: the shipped kernels under other schedules."""

import pytest
import torch
from oracles import TOLERANCE, assert_attention, exact_matmul, relative_error
from plain_attention import attention as plain_attention
from rescheduled import rescheduled

import turnout as tn
from turnout.kernels.attention import attention
from turnout.kernels.gemm import gemm

PADDED = {"a": tn.Layout((32, 32), (40, 1)), "b": tn.Swizzle(1, 3, 3) @ tn.Layout((32, 32), (32, 1))}

GEMM_SCHEDULES = [
    (90, "kk", {"tile": (128, 64, 64), "cluster": (2, 1)}),
    (90, "mn", {"tile": (64, 64, 32), "warps": (4, 1), "cluster": (1, 2), "depth": 3}),
    (90, "kn", {"tile": (64, 64, 32), "warps": (4, 1), "cluster": (2, 2), "depth": 2, "persistent": False}),
    (90, "kk", {"tile": (64, 32, 16), "warps": (4, 1), "depth": 1, "balance": True}),
    (90, "kn", {"tile": (128, 96, 32), "warps": (4, 2), "depth": {"a": 2, "b": 5}}),
    (90, "kk", {"tile": (192, 40, 48), "warps": (12, 1), "depth": 2, "group": 0}),
    (90, "mk", {"tile": (320, 24, 16), "warps": (20, 1), "depth": 2}),
    (90, "mk", {"tile": (64, 64, 32), "warps": (4, 1), "depth": 2, "in_registers": ("a",)}),
    (90, "kk", {"tile": (32, 64, 32), "warps": (2, 2), "depth": 3}),  # Too few rows of warps for wgmma.
    (80, "kk", {"tile": (32, 32, 32), "warps": (2, 1), "depth": 1, "persistent": True}),
    (80, "mn", {"tile": (32, 96, 16), "warps": (1, 3), "depth": 2}),
    (80, "kn", {"tile": (48, 32, 48), "warps": (3, 2), "depth": 2, "persistent": True}),
    (80, "kk", {"tile": (64, 32, 32), "warps": (4, 2), "depth": {"a": 4, "b": 2}}),
    (80, "mk", {"tile": (32, 32, 32), "warps": (2, 2), "depth": {"a": 1, "b": 3}}),
    (80, "kk", {"tile": (32, 32, 32), "warps": (1, 1), "depth": 5, "layouts": PADDED}),
]


@pytest.mark.parametrize(("capability", "orders", "changes"), GEMM_SCHEDULES, ids=str)
@pytest.mark.long(but="^(?!90-(mk|kn))")
def test_gemm(monkeypatch, capability, orders, changes):
    monkeypatch.setenv("TURNOUT_ARCH", str(capability))
    kernel, (bm, bn, bk) = rescheduled(gemm, **changes), changes["tile"]
    torch.manual_seed(0)
    for trips in range(7):
        m, n, k = (2 * bm + 8, 2 * bn + 8, trips * bk - 8) if trips in (1, 6) else (bm - 8, bn, trips * bk)
        a, b = (
            torch.randn(rows, k).half() if order == "k" else torch.randn(k, rows).half().T
            for rows, order in zip((m, n), orders)
        )
        c = torch.full((m, n), torch.nan).half()
        kernel(a, b, c, a_major=orders[0], b_major=orders[1], size="large")
        assert relative_error(c, exact_matmul(a, b.T)) < TOLERANCE[torch.float16], (m, n, k)


STAGES = ("scores", "peak", "weights", "narrow", "rescale", "output")
LATE = [tn.lag(stage) for stage in STAGES]
SMALL = {"tile": (64, 32), "warps": (4, 1), "turns": ()}

ATTENTION_SCHEDULES = [
    (90, SMALL | {"order": (), "depth": 1, "persistent": False, "balance": False}),
    (90, SMALL | {"order": ("scores", *LATE[1:]), "depth": {"q": 2, "k": 3, "v": 1}, "in_registers": ("q",)}),
    (90, SMALL | {"tile": (128, 32), "warps": (8, 1), "order": STAGES, "turns": ("scores",), "slack": 8.0}),
    (90, SMALL | {"order": (LATE[5], *STAGES[:5]), "balance": False, "skip_if_one": ("rescale",)}),
    (80, SMALL | {"order": ("scores", LATE[5], *STAGES[1:5]), "depth": 2, "persistent": True}),
    (80, SMALL | {"order": (), "depth": {"k": 3, "v": 1}, "warps": (2, 1), "slack": 0.0}),
    (80, SMALL | {"order": (LATE[4], LATE[5], *STAGES[:4]), "in_registers": ("q",)}),
]


@pytest.mark.parametrize(("capability", "changes"), ATTENTION_SCHEDULES, ids=str)
@pytest.mark.long(but="^90")
def test_attention(monkeypatch, capability, changes):
    monkeypatch.setenv("TURNOUT_ARCH", str(capability))
    kernel = rescheduled(attention, **changes)
    torch.manual_seed(0)
    for seq_q, seq_k in [(150, 170), (70, 20), (40, 64), (3, 97)]:
        q, k, v = (torch.randn(1, seq, 2, 64).half() for seq in (seq_q, seq_k, seq_k))
        out, lse = torch.full_like(q, torch.nan), torch.full((1, 2, seq_q), torch.nan)
        kernel(q, k, v, out, lse, 0.4, mask="causal")
        assert_attention(out, lse, q, k, v, causal=True, scale=0.4)


def test_attention_multicasts_keys_and_values_over_a_cluster():
    kernel = rescheduled(attention, **SMALL, cluster=(2, 1), balance=False)
    q, k, v = (torch.randn(1, seq, 2, 64).half() for seq in (150, 110, 110))
    out, lse = torch.full_like(q, torch.nan), torch.full((1, 2, 150), torch.nan)
    kernel(q, k, v, out, lse, 0.125)
    assert_attention(out, lse, q, k, v)


def test_a_rotated_loop_takes_turns_though_some_work_items_have_no_trips():
    q, k, v = (torch.randn(1, seq, 1, 128).bfloat16() for seq in (400, 150, 150))
    out, lse = torch.full_like(q, torch.nan), torch.full((1, 1, 400), torch.nan)
    plain_attention(q, k, v, out, lse, 0.1, mask="causal")
    assert_attention(out, lse, q, k, v, causal=True, scale=0.1)
