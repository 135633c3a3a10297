"""The gradients of Mamba's two scans, against autograd through the recurrence itself."""

import math

import pytest
import torch
from oracles import relative_error
from problems.mamba import Maker, check_chunk_scan_gradients, check_selective_scan_gradients, leaves_of

import turnout as tn
from turnout import ops
from turnout._kernel import definition_of
from turnout.dsl.arch import Branch
from turnout.kernels.mamba.chunk_backward.kernel import mamba_chunk_scan_backward
from turnout.lowering.driver.build import lower_variant
from turnout.lowering.reports.main_loops import main_loops, opcodes
from turnout.ops.mamba.cuts import count_shares
from turnout.ops.mamba.gradients import chunk_scan_gradients

make, halves, singles = Maker(), Maker(torch.float16), Maker(torch.float32)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["reference", *(pytest.param(arch, marks=pytest.mark.long) for arch in ("80", "86", "90"))])
def backend(request, monkeypatch):
    """These kernels take long to compile. Every run has one case of each, in `test_every_kernel.py`."""
    monkeypatch.setenv("TURNOUT_BACKEND" if request.param == "reference" else "TURNOUT_ARCH", request.param)


def small(maker=make, time=90, heads=1, **changes):
    """Few variants serve all these, and each variant is traced once."""
    return maker.chunk_scan(1, time, heads, 8, 1, 16) | changes


def gradients_of(inputs, dout, scan=ops.mamba_chunk_scan_combined, **options):
    leaves = leaves_of(inputs)
    out = scan(**inputs | leaves, **options)
    return dict(zip(leaves, torch.autograd.grad(out, list(leaves.values()), dout)))


def test_a_batch_with_groups_and_initial_states(backend):
    check_chunk_scan_gradients(make.chunk_scan(2, 70, 4, 8, 2, 16) | {"initial_states": make.randn(2, 4, 8, 16)})


def test_a_gate_a_skip_for_each_channel_and_sizes_that_are_padded(backend):
    inputs = make.chunk_scan(1, 70, 1, 76, 1, 12, gated=True)
    check_chunk_scan_gradients(inputs | {"D": make.randn(1, 76), "initial_states": torch.randn(1, 1, 76, 12)})


@pytest.mark.long
@pytest.mark.parametrize("n", [64, 128, 200])
def test_each_state_size(backend, n):
    inputs = (make if n == 128 else halves).chunk_scan(1, 70, 1, 64, 1, n) | make.packed([30, 40])
    check_chunk_scan_gradients(inputs | {"initial_states": torch.randn(2, 1, 64, n)})


@pytest.mark.long
def test_a_card_with_little_shared_memory_takes_a_large_state_in_two_parts(reference, monkeypatch):
    monkeypatch.setenv("TURNOUT_ARCH", "86")
    inputs = make.chunk_scan(1, 9, 1, 8, 1, 200)
    check_chunk_scan_gradients(inputs | {"initial_states": torch.randn(1, 1, 8, 200)})


def test_heads_that_one_work_item_takes_in_turn(reference, monkeypatch):
    monkeypatch.setattr("turnout.ops.library.tensors.H100_MULTIPROCESSORS", 2)
    assert count_shares(chunks=2, heads=8, multiprocessors=2) == 1
    check_chunk_scan_gradients(small(time=66, heads=8))


def test_a_clamped_step_has_no_gradient(reference):
    inputs = small(dt_limit=(0.1, 0.4), dt_softplus=False, dt_bias=make.randn(1) * 0)
    ddt = check_chunk_scan_gradients(inputs)["dt"]
    assert torch.equal(ddt != 0, (inputs["dt"].float() >= 0.1) & (inputs["dt"].float() <= 0.4))


@pytest.mark.parametrize("rate", [-12.0, -1e30, 0.02])
def test_steep_decays_and_growth(reference, rate):
    """The gradient of A is then tiny beside the terms that each token's own x gives."""
    inputs = small(A=torch.tensor([rate]), dt=torch.ones(1, 90, 1).bfloat16(), dt_softplus=False)
    check_chunk_scan_gradients(inputs | {"dt_bias": inputs["dt_bias"] * 0})


@pytest.mark.long
def test_nan_past_the_last_token_is_not_read(reference):
    inputs = small(time=80)
    for name in ("x", "dt", "B", "C"):
        inputs[name][:, 65:] = math.nan
        inputs[name] = inputs[name][:, :65]
    check_chunk_scan_gradients(inputs)


@pytest.mark.parametrize(
    "factors",
    [
        {"x": 1000, "B": 300, "C": 1e-2, "pull": 2e-3},  # the state
        {"x": 1e-3, "B": 1e-3, "C": 1000, "pull": 1000},  # its gradient
        {"x": 1e-2, "B": 300, "C": 300, "pull": 1e-2},  # the scores
        {"x": 1000, "B": 1e-3, "C": 1e-3, "pull": 1000},  # their gradient
    ],
    ids=["state", "dstate", "scores", "dscores"],
)
def test_float16_holds_operands_that_pass_its_range(reference, factors):
    inputs = small(halves, time=140, dt=torch.rand(1, 140, 1), dt_softplus=False, D=None, dt_bias=None)
    inputs |= {name: inputs[name] * factors[name] for name in "xBC"} | {"A": torch.tensor([-0.1])}
    check_chunk_scan_gradients(inputs, pull=factors["pull"], gives_states=False)


@pytest.mark.parametrize(
    "tables", [("seq_idx", "cu_seqlens"), pytest.param(("cu_seqlens",), marks=pytest.mark.long)], ids="+".join
)
def test_sequences_with_states_of_their_own(backend, tables):
    packing = {name: table for name, table in make.packed([5, 70, 0, 15]).items() if name in tables}
    check_chunk_scan_gradients(small(heads=2, initial_states=torch.randn(4, 2, 8, 16), **packing))


def test_the_sequences_states_have_gradients_without_the_final_one(reference):
    inputs, pull = small(time=9, **make.packed([4, 5])), make.randn(2, 1, 8, 16)
    dout, options = make.randn(1, 9, 1, 8), {"chunk_size": 64, "return_varlen_states": True}
    got = gradients_of(inputs, [dout, pull], **options)
    want = gradients_of(inputs, [dout, torch.zeros(1, 1, 8, 16), pull], **options, return_final_states=True)
    assert all(torch.equal(got[name], want[name]) for name in want)


@pytest.mark.long
def test_seq_idx_alone_in_a_batch(reference):
    labels = torch.tensor([[0] * 64 + [1] * 3 + [2] * 63, [1] * 30 + [0] * 100])
    inputs = make.chunk_scan(2, 130, 1, 8, 1, 16) | {"seq_idx": labels, "initial_states": torch.randn(2, 1, 8, 16)}
    assert not check_chunk_scan_gradients(inputs)["initial_states"][1].any()


@pytest.mark.parametrize("edges", [[7, 9, 9, 40, 75, 81, 81], [0]], ids=str)
def test_a_state_runs_on_where_seq_idx_does_not_change_and_a_token_in_no_sequence_has_no_gradient(reference, edges):
    packing = {"seq_idx": make.packed([40, 20, 30])["seq_idx"], "cu_seqlens": torch.tensor(edges)}
    got = check_chunk_scan_gradients(small(initial_states=torch.randn(1, 1, 8, 16), **packing))
    for name in ("x", "dt", "B", "C"):
        assert not got[name][:, : edges[0]].any() and not got[name][:, edges[-1] :].any()


def test_one_sequence_s_loss_gives_its_neighbours_exact_zeros(reference):
    inputs, dout = small(seq_idx=make.packed([20, 30, 40])["seq_idx"]), torch.zeros(1, 90, 1, 8).bfloat16()
    dout[:, 20:50] = 1e6 * make.randn(1, 30, 1, 8)
    got = gradients_of(inputs, dout, chunk_size=64)
    for name in ("x", "dt", "B", "C"):
        assert got[name][:, 20:50].any() and not got[name][:, :20].any() and not got[name][:, 50:].any()


def test_a_table_that_falls_makes_every_gradient_nan(reference):
    inputs = small(time=20, cu_seqlens=torch.tensor([0, 15, 10, 20]), initial_states=torch.randn(1, 1, 8, 16))
    assert all(each.isnan().all() for each in gradients_of(inputs, make.randn(1, 20, 1, 8), chunk_size=64).values())


def test_with_no_tokens_the_final_state_s_gradient_is_the_initial_one_s(reference):
    inputs = small(time=0, initial_states=torch.randn(1, 1, 8, 16))
    pull = torch.randn(1, 1, 8, 16)
    got = gradients_of(inputs, [make.randn(1, 0, 1, 8), pull], chunk_size=64, return_final_states=True)
    assert torch.equal(got.pop("initial_states"), pull) and not any(each.any() for each in got.values())
    got = gradients_of(make.selective_scan(1, 4, 0, 3), make.randn(1, 4, 0), ops.selective_scan_fn)
    assert not any(each.any() for each in got.values())


@pytest.mark.long
def test_an_empty_batch(reference):
    inputs = make.chunk_scan(0, 9, 1, 8, 1, 16, gated=True)
    assert not any(each.any() for each in gradients_of(inputs, make.randn(0, 9, 1, 8), chunk_size=64).values())


def test_gradients_go_into_tensors_that_are_given(reference):
    x, dt, A, B, C, D, bias, _ = small(time=9).values()
    settings = {"seq_idx": None, "cu_seqlens": None, "softplus": True, "least": 0.0, "most": math.inf}
    arguments = ((x, dt, A, B, C, D, None, bias, None), settings, make.randn(*x.shape), None, None)
    memory = make.randn(1, 9, 1, 32)
    into = {"dx": memory[..., :8], "dB": memory[..., 9:25]}  # The kernel cannot write the second, which is misaligned.
    chunk_scan_gradients(*arguments, into)
    want = chunk_scan_gradients(*arguments, {})
    assert all(torch.equal(tensor, want[name]) for name, tensor in into.items())


@pytest.mark.parametrize(
    ("maker", "time"), [pytest.param(make, 520, marks=pytest.mark.long), (singles, 259)], ids=["bfloat16", "float32"]
)
def test_the_selective_scan(backend, maker, time):
    check_selective_scan_gradients(maker.selective_scan(1, 5, time, 2))


@pytest.mark.long
@pytest.mark.parametrize(
    ("arch", "dtype"), [(Branch.sm90, tn.bf16), (Branch.sm90, tn.f16), (Branch.sm80, tn.bf16)], ids=str
)
def test_the_chunk_scan_s_main_loop_neither_grows_nor_spills(arch, dtype):
    choice = dict.fromkeys(("dtype", "dt_dtype", "skip_dtype", "bias_dtype"), dtype)
    choice |= {"state_dim": 128, "packed": False, "gated": False}
    compiled = lower_variant(definition_of(mamba_chunk_scan_backward).trace(arch, choice), choice).compile()
    loops = [opcodes(loop) for files in compiled.files for loop in main_loops(files["cubin"])]
    assert loops[-1].total() <= (1300 if arch is Branch.sm90 else 1550)
    assert not any(loop["LDL"] or loop["STL"] for loop in loops)


def test_each_form_of_b_and_c(backend):
    inputs = singles.selective_scan(2, 6, 9, 2)
    check_selective_scan_gradients(inputs | {"B": torch.randn(6, 2), "C": torch.randn(2, 3, 2, 9)})
    check_selective_scan_gradients(inputs | {"B": torch.randn(2, 2, 2, 9), "C": torch.randn(6, 2)})


@pytest.mark.long
def test_the_selective_scan_with_no_options_groups_of_whole_tiles_and_a_large_state(reference):
    inputs = singles.selective_scan(1, 8, 8, 33)
    mixers = {name: torch.randn(1, 2, 33, 8) for name in "BC"}
    check_selective_scan_gradients({"u": inputs["u"].half(), "delta": inputs["delta"] / 8, "A": inputs["A"]} | mixers)


@pytest.mark.parametrize("channels", [8, 6])
@pytest.mark.long
def test_deterministic_algorithms_give_each_block_sums_of_its_own(reference, channels):
    inputs = singles.selective_scan(1, channels, 9, 2)
    torch.use_deterministic_algorithms(True)
    try:
        check_selective_scan_gradients(inputs)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.long
def test_compiled_gradients_are_the_eager_ones(reference):
    for scan, inputs, options in (
        (ops.mamba_chunk_scan_combined, small(time=9, **make.packed([4, 5])), {"chunk_size": 64}),
        (ops.selective_scan_fn, singles.selective_scan(1, 4, 9, 2), {}),
    ):
        dout = torch.randn_like(next(iter(inputs.values())))
        got = gradients_of(inputs, dout, torch.compile(scan, fullgraph=True, backend="aot_eager"), **options)
        want = gradients_of(inputs, dout, scan, **options)
        assert all(relative_error(got[name], want[name]) == 0 for name in want)
