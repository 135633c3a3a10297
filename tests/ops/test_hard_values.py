"""NaN, infinities and values of extreme size, through merges, attention's backward pass, Mamba and the norms."""

import math

import pytest
import torch
from oracles import relative_error
from problems.gradients import gradients, plain_attention, randn
from problems.mamba import Maker, assert_near, check_chunk_scan, exact_chunk_scan, exact_update

import turnout as tn
from turnout import ops
from turnout.kernels.attention.backward import attention_backward
from turnout.kernels.mamba.chunk_scan import mamba_chunk_scan
from turnout.kernels.rows import norms

BF16, F16 = torch.bfloat16, torch.float16
make = Maker()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def scan(inputs, **options):
    return ops.mamba_chunk_scan_combined(**inputs, chunk_size=64, **options)


def test_a_merge_keeps_nan(backend):
    parts, levels = torch.randn(2, 1, 5, 1, 8), torch.randn(2, 1, 5, 1)
    levels[0, 0, 0], levels[:, 0, 1], levels[1, 0, 2], parts[1, 0, 3] = math.nan, math.nan, math.inf, math.nan
    out, lse = ops.flash_attn_combine(parts, levels)
    assert out[0, :4].isnan().all() and out[0, 4].isfinite().all()
    assert lse.isnan().flatten().tolist() == [True, True, True, False, False]


def test_a_nan_score_reaches_the_log_sum_exp_and_the_gradients(reference):
    q, k, v, pull = randn(*[(1, 9, 1, 16)] * 4, dtype=BF16)
    q[0, 3, 0, 0] = math.nan
    lse = ops.flash_attn_func(q, k, v, return_attn_probs=True)[1]
    assert lse.isnan().flatten().tolist() == [query == 3 for query in range(9)]
    got, want = (gradients(f, [q, k, v], [pull]) for f in (ops.flash_attn_func, plain_attention))
    assert all(torch.equal(ours.isnan(), theirs.isnan()) for ours, theirs in zip(got[:2], want[:2]))
    assert got[2].isnan().all()


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("size", [1e3, 1e4, 1e5])
def test_attention_s_gradients_with_large_scores(backend, size, deterministic):
    """One key rules every row, so dv is a sum of pulls. Only the second head is large."""
    q, k, v, pull = randn((1, 70, 2, 128), (1, 200, 2, 128), (1, 200, 2, 128), (1, 70, 2, 128), dtype=BF16)
    q[:, :, 1] *= size
    k[:, :, 1] *= size
    got = gradients(lambda *x: ops.flash_attn_func(*x, causal=True, deterministic=deterministic), [q, k, v], [pull])
    want = gradients(lambda *x: plain_attention(*x, causal=True), [q, k, v], [pull], torch.float64)
    assert relative_error(got[2], want[2]) < 4e-3
    for ours, exact in zip(got[:2], want[:2]):
        assert relative_error(ours[:, :, 0], exact[:, :, 0]) < 6e-3
        # What is left of the large head's is the rounding of a difference, times the size of k or q.
        assert (ours - exact)[:, :, 1].abs().max() < 2e-5 * size


def test_the_backward_kernel_is_right_with_no_memory_to_mark_large_heads(reference):
    q, k, v, pull = randn(*[(1, 128, 1, 40)] * 4, dtype=BF16)
    q, k, found = q * 1e4, k * 1e4, [torch.empty_like(q) for _ in "qkv"]
    out, lse = ops.flash_attn_func(q, k, v, return_attn_probs=True)
    attention_backward(q, k, v, out, lse, pull, *found, torch.empty(2, 1, 1, 128), 40**-0.5)
    assert relative_error(found[2], gradients(plain_attention, [q, k, v], [pull], torch.float64)[2]) < 4e-3


@pytest.mark.parametrize("name", ["dt", "dt_bias", "A"])
def test_nan_reaches_the_chunk_scan_s_results_through_the_limits(backend, name):
    inputs = make.chunk_scan(1, 140, 1, 64, 1, 128) | {"dt_limit": (0.01, 0.2)}
    inputs[name][(0, 70) if name == "dt" else 0] = math.nan
    out, final = scan(inputs, return_final_states=True)
    first = 70 if name == "dt" else 0
    assert out[:, first:].isnan().all() and final.isnan().all() and out[:, : min(first, 64)].isfinite().all()


@pytest.mark.parametrize("softplus", [False, True])
def test_a_nan_step_in_the_other_two_functions(reference, softplus):
    inputs = make.selective_scan(1, 2, 9, 3) | {"delta_softplus": softplus}
    inputs["delta"][0, 1, 4] = math.nan
    assert ops.selective_scan_fn(**inputs).isnan()[0].tolist() == [[False] * 9, [False] * 4 + [True] * 5]
    inputs = make.update(2, 1, 8, 1, 16) | {"dt_softplus": softplus}
    inputs["dt"] = torch.tensor([0.1, math.nan])[:, None, None].expand(2, 1, 8)
    out = ops.selective_state_update(**inputs)
    assert out[0].isfinite().all() and out[1].isnan().all() and inputs["state"][1].isnan().all()


@pytest.mark.parametrize(("rate", "dtype"), [(-1e5, F16), (-1e5, BF16), (-1e8, BF16)], ids=str)
@pytest.mark.long(but="reference")
def test_steep_decays_among_tiny_steps(backend, rate, dtype):
    inputs = Maker(dtype).chunk_scan(1, 130, 1, 64, 1, 64 if dtype is F16 else 128)
    inputs |= {"A": torch.tensor([rate]), "dt_softplus": False}
    is_long = torch.rand(1, 130, 1) < 0.2
    inputs["dt"] = torch.where(is_long, 0.5, torch.rand(1, 130, 1) * 0.2 / -rate).to(dtype)
    inputs["x"] = torch.where(is_long[..., None], 0, inputs["x"] * 1e3)  # Or the long steps would be all that counts.
    inputs["C"] = inputs["C"] * 1e3
    inputs["dt_bias"].zero_(), inputs["D"].zero_()
    check_chunk_scan(inputs)


@pytest.mark.parametrize(
    "sizes",
    [{"x": 1e3, "B": 1e3, "C": 1e-4}, {"x": 1e4, "dt": 100, "C": 1e-4}, {"x": 1e-4, "B": 1e3, "C": 1e3}]
    + [{"x": 1e-3, "B": 1e-3, "dt": 1e-2, "C": 1e4}],
    ids=["a large state", "large writes", "large pairs", "a tiny state"],
)
def test_an_f16_scan_whose_middle_values_are_outside_its_range(backend, sizes):
    inputs = Maker(F16).chunk_scan(1, 140, 1, 64, 1, 64) | {"dt": torch.rand(1, 140, 1).half(), "dt_softplus": False}
    inputs |= {name: inputs[name] * size for name, size in sizes.items()}
    inputs["A"] = torch.tensor([-0.02 / sizes.get("dt", 1)])
    inputs["dt_bias"].zero_(), inputs["D"].zero_()
    check_chunk_scan(inputs)


@pytest.mark.parametrize("tables", [["seq_idx"], ["cu_seqlens"]], ids=str)
@pytest.mark.long(but="reference")
def test_a_sequence_s_infinity_reaches_neither_neighbour(backend, tables):
    packing = make.packed([5, 7, 6])
    others, junks = [*range(5), *range(12, 18)], {"x": math.inf, "B": -math.inf, "C": math.inf, "dt": math.nan}
    for name, junk in [*junks.items(), ("x", 3e38), ("dt", 1e30)]:
        inputs = make.chunk_scan(1, 18, 1, 64, 1, 128, gated=True) | {table: packing[table] for table in tables}
        inputs["initial_states"] = torch.randn(1, 1, 64, 128)
        want, final, _ = exact_chunk_scan(**inputs)
        inputs[name][0, 8, 0, ...] = junk
        out, state = scan(inputs, return_final_states=True)
        assert_near(out[:, others], want[:, others], BF16, 6e-3)
        assert_near(state, final, torch.float32, 6e-3)
        assert math.isfinite(junk) or not out[0, 8].isfinite().any()


@pytest.mark.parametrize(("name", "junk"), [("dt", 1e30), ("dt", math.inf), ("B", 6e4), ("x", 6e4)])
def test_a_sequence_s_size_does_not_set_its_neighbour_s_scaling_in_f16(reference, name, junk):
    inputs = Maker(F16).chunk_scan(1, 18, 1, 8, 1, 16) | {"seq_idx": make.packed([9, 9])["seq_idx"]}
    inputs["dt"] = inputs["dt"].float()
    want, final, _ = exact_chunk_scan(**inputs)
    inputs[name][0, 8, 0, ...] = junk
    out, state = scan(inputs, return_final_states=True)
    assert_near(out[:, 9:], want[:, 9:], F16, 8e-4)
    assert_near(state, final, torch.float32, 8e-4)


def test_a_vast_state_is_not_read_by_the_next_sequence(reference):
    inputs = make.chunk_scan(1, 9, 1, 8, 1, 16) | {"seq_idx": make.packed([4, 5])["seq_idx"]}
    inputs |= {"initial_states": torch.full((1, 1, 8, 16), 1e38), "C": inputs["C"].abs()}
    assert_near(scan(inputs)[:, 4:], exact_chunk_scan(**inputs)[0][:, 4:], BF16, 6e-3)


def test_cu_seqlens_that_fall_or_leave_the_row_spoil_the_whole_scan(backend):
    inputs = make.chunk_scan(1, 20, 1, 64, 1, 128)
    for edges in ([0, 15, 5, 20], [0, 10, 21], [-1, 10, 20], [0, 10, 2**32 + 20]):
        results = scan(inputs, cu_seqlens=torch.tensor(edges), return_final_states=True, return_varlen_states=True)
        assert all(result.isnan().all() for result in results)


def test_labels_that_differ_only_past_32_bits(reference):
    check_chunk_scan(make.chunk_scan(1, 8, 1, 8, 1, 16) | {"seq_idx": torch.tensor([[0] * 3 + [2**32] * 5])})


def test_a_state_that_does_not_exist_or_is_named_twice(backend):
    inputs, pool = make.update(7, 2, 8, 1, 16), make.randn(5, 2, 8, 16)
    before, slots = pool.clone(), torch.tensor([4, 5, 1, 2**32, 1, -1, -1])
    want, _ = exact_update(**inputs | {"state": pool[[4] * 7]})
    out = ops.selective_state_update(**inputs | {"state": pool}, state_batch_indices=slots)
    assert_near(out[0], want[0], BF16, 3e-3)
    assert out[1:5].isnan().all() and not out[5:].any() and torch.equal(pool[:4], before[:4])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"ends": torch.empty(2, 1, 8, 16)}, "ends needs cu_seqlens"), ({"least": math.nan}, "neither may be NaN")],
)
def test_the_chunk_scan_s_kernel_refuses_what_it_would_ignore(reference, arguments, message):
    x, dt, A, B, C, *_ = make.chunk_scan(1, 8, 1, 8, 1, 16).values()
    with pytest.raises(tn.Error, match=message):
        mamba_chunk_scan(x, dt, A, B, C, torch.empty_like(x), **arguments)


def test_a_norm_s_kernel_refuses_a_residual_that_it_would_ignore(reference):
    x = torch.ones(2, 8)
    for kernel in (norms.rms_norm, norms.layer_norm):
        with pytest.raises(tn.Error, match="residual"):
            kernel(x, torch.empty_like(x), 1e-5, residual=x, residual_dtype="none")


def test_a_layer_norm_of_constant_rows_is_zero(backend):
    x = torch.cat([1500 + torch.rand(30), torch.tensor([1e-30, 1e10, 1e30, -3e38])])[:, None].repeat(1, 1000)
    assert not ops.layer_norm(x).any()


@pytest.mark.parametrize("n", [17, 40_000])
def test_constant_rows_add_nothing_to_a_norm_s_weight_gradient(reference, n):
    x = (1500 + torch.rand(9, 1)).repeat(1, n)
    assert not ops.layer_norm(x, residual=x).any()
    assert not gradients(ops.layer_norm, [x, torch.ones(n)], [torch.randn(9, n)])[1].any()


def test_the_norms_agree_with_torch_on_nan_and_infinities(backend):
    x = torch.randn(5, 1000)
    x[0, 0], x[1, 999], x[2, 0], x[3, 7] = math.nan, math.nan, math.inf, -math.inf
    functional = torch.nn.functional
    torch.testing.assert_close(ops.layer_norm(x), functional.layer_norm(x, [1000]), equal_nan=True)
    torch.testing.assert_close(ops.rms_norm(x), functional.rms_norm(x, [1000], eps=1e-6), equal_nan=True)
