"""Mamba's three functions against the recurrence itself."""

import itertools
import math

import pytest
import torch
from oracles import relative_error
from problems.mamba import Maker, assert_near, check_chunk_scan, check_selective_scan, check_update, exact_update

import turnout as tn
from turnout import ops

make = Maker()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_the_chunk_scan_with_groups_a_gate_and_initial_states(arch):
    inputs = make.chunk_scan(2, 150, 2, 64, 1, 128, gated=True)
    check_chunk_scan(inputs | {"initial_states": make.randn(2, 2, 64, 128)})


@pytest.mark.parametrize("n", [12, 64, 200])
@pytest.mark.long(but="reference")
def test_other_head_and_state_sizes(backend, n):
    inputs = Maker(torch.float16).chunk_scan(1, 70, 2, 76, 2, n)
    check_chunk_scan(inputs | {"D": inputs["x"][0, 0], "initial_states": torch.randn(1, 2, 76, n)})


@pytest.mark.parametrize("length", [1, 255, 257])
def test_a_ragged_last_chunk_with_nan_past_the_end(backend, length):
    inputs = make.chunk_scan(1, 300, 1, 64, 1, 128) | {"A": torch.full((1,), -16.0), "dt_softplus": False}
    inputs["dt"].fill_(1), inputs["dt_bias"].zero_()
    for name in ("x", "dt", "B", "C"):
        inputs[name][:, length:] = math.nan
        inputs[name] = inputs[name][:, :length]
    check_chunk_scan(inputs)


@pytest.mark.parametrize("labelled", [True, False], ids=["seq_idx", "cu_seqlens alone"])
def test_sequences_that_start_mid_chunk_with_states_of_their_own(backend, labelled):
    inputs, packing = make.chunk_scan(1, 128, 1, 64, 1, 128), make.packed([5, 70, 53])
    packing = packing if labelled else {"cu_seqlens": packing["cu_seqlens"]}
    initial = torch.randn(3, 1, 64, 128)
    out, _, ends = check_chunk_scan(inputs | packing | {"initial_states": initial}, chunk_size=64)
    for n, (start, stop) in enumerate(itertools.pairwise(packing["cu_seqlens"].tolist())):
        alone = inputs | {name: inputs[name][:, start:stop] for name in ("x", "dt", "B", "C")}
        want, state = check_chunk_scan(alone | {"initial_states": initial[n, None]})
        assert torch.equal(out[:, start:stop], want) and torch.equal(ends[n], state[0].bfloat16())


def test_seq_idx_resets_the_state_and_the_initial_one_reaches_only_sequence_0(backend):
    labels = torch.tensor([[0] * 64 + [1] * 3 + [2] * 73, [1] * 30 + [0] * 110])
    check_chunk_scan(
        make.chunk_scan(2, 140, 1, 64, 1, 128) | {"seq_idx": labels, "initial_states": torch.randn(2, 1, 64, 128)}
    )


@pytest.mark.parametrize("edges", [[0, 9, 9, 40, 75, 90], [0, 0, 20, 60], [0, 90, 90], [7, 40, 81], [0]], ids=str)
def test_cu_seqlens_separates_sequences_unless_seq_idx_says_where(backend, edges):
    """Either way, a token outside its sequences gives zero."""
    inputs = make.chunk_scan(1, 90, 1, 64, 1, 128) | {"initial_states": torch.randn(1, 1, 64, 128)}
    for labels in ({}, {"seq_idx": make.packed([40, 20, 30])["seq_idx"]}):
        out, *_ = check_chunk_scan(inputs | labels | {"cu_seqlens": torch.tensor(edges)})
        assert not out[:, : edges[0]].any() and not out[:, edges[-1] :].any()


def test_offsets_past_32_bits(backend):
    inputs = make.chunk_scan(1, 513, 1, 64, 1, 128)
    memory = torch.empty(513 << 22, dtype=torch.bfloat16)  # Only the pages that are touched are real.
    spread = memory.as_strided((1, 513, 1, 64), (0, 1 << 22, 64, 1)).copy_(inputs["x"])
    want = ops.mamba_chunk_scan_combined(**inputs, chunk_size=256)
    assert torch.equal(ops.mamba_chunk_scan_combined(**inputs | {"x": spread}, chunk_size=256), want)
    inputs = make.selective_scan(1, 5, 24, 2)
    spread = memory.as_strided((1, 5, 24), (0, 1 << 29, 1)).copy_(inputs["u"])
    assert torch.equal(ops.selective_scan_fn(**inputs | {"u": spread}), ops.selective_scan_fn(**inputs))


@pytest.mark.long
def test_the_chunk_scan_takes_what_real_models_pass(reference):
    inputs = make.chunk_scan(1, 70, 4, 16, 2, 16)
    time_last = {name: inputs[name].movedim(1, 3).contiguous().movedim(3, 1) for name in "xBC"}
    out = check_chunk_scan(inputs | time_last | {"dt": inputs["dt"].float(), "A": inputs["A"].bfloat16()})[0]
    assert out.is_contiguous()
    bare = {name: inputs[name] for name in ("x", "dt", "A", "B", "C")}
    check_chunk_scan(bare)  # Negative steps become 0.
    check_chunk_scan(bare | {"dt_limit": [0.1, 0.4]})
    assert torch.equal(*(ops.mamba_chunk_scan_combined(*bare.values(), size) for size in (1, 256)))
    options = {"cu_seqlens": make.ints([0, 70]), "return_varlen_states": True, "state_dtype": torch.float32}
    assert ops.mamba_chunk_scan_combined(*bare.values(), 64, **options)[1].dtype == torch.float32


def test_no_tokens_leave_the_initial_state(backend):
    initial = torch.randn(1, 1, 64, 128)
    out, final = ops.mamba_chunk_scan_combined(
        **make.chunk_scan(1, 0, 1, 64, 1, 128), chunk_size=64, initial_states=initial, return_final_states=True
    )
    assert out.shape == (1, 0, 1, 64) and torch.equal(final, initial)
    assert not ops.selective_scan_fn(**make.selective_scan(1, 4, 0, 3), return_last_state=True)[1].any()


@pytest.mark.parametrize(("dtype", "time"), [(torch.bfloat16, 520), (torch.float32, 1027), (torch.float16, 1)], ids=str)
def test_the_selective_scan(backend, dtype, time):
    check_selective_scan(Maker(dtype).selective_scan(2, 6, time, 5))


def test_each_form_of_b_and_c(backend):
    inputs = make.selective_scan(2, 6, 40, 33)
    check_selective_scan(inputs | {"B": torch.randn(6, 33), "C": make.randn(2, 3, 33, 40)})
    check_selective_scan(inputs | {"B": make.randn(2, 2, 33, 40), "C": torch.randn(6, 33)})


@pytest.mark.long
def test_the_selective_scan_takes_mixed_dtypes_and_does_not_clamp(reference):
    inputs = make.selective_scan(1, 5, 9, 256)
    check_selective_scan(inputs | {"delta": torch.randn(1, 9, 5).mT, "D": make.randn(5)})
    check_selective_scan({name: inputs[name] / 8 for name in ("u", "delta", "A", "B", "C")})


@pytest.mark.parametrize(("n", "state_dtype"), [(128, torch.float32), (16, None), (37, torch.float16)], ids=str)
def test_the_state_update(backend, n, state_dtype):
    inputs = make.update(2, 4, 20, 2, n, state_dtype)
    check_update(inputs)
    check_update(inputs | {"A": make.rates(4, 20, n), "dt": make.randn(2, 4, 20)})  # not one for each head


def test_the_state_update_without_heads_continues_a_scan(backend):
    inputs = Maker(torch.float32).selective_scan(2, 6, 9, 16)
    want = ops.selective_scan_fn(**inputs)
    head = inputs | {name: inputs[name][..., :8] for name in ("u", "delta", "B", "C", "z")}
    _, state = ops.selective_scan_fn(**head, return_last_state=True)
    u, delta, A, B, C, D, z, bias, _ = (x[..., 8] if getattr(x, "ndim", 0) == 3 else x for x in inputs.values())
    assert relative_error(ops.selective_state_update(state, u, delta, A, B, C, D, z, bias, True), want[..., 8]) < 1e-5


def test_indices_pick_states_from_a_pool_and_a_negative_one_touches_none(backend):
    inputs, pool = make.update(3, 2, 8, 1, 16), make.randn(5, 2, 8, 16)
    before = pool.clone()
    want, states = exact_update(**inputs | {"state": pool[[4, 0, 1]]})
    out = ops.selective_state_update(**inputs | {"state": pool}, state_batch_indices=torch.tensor([4, -1, 1]))
    assert_near(out[::2], want[::2], out.dtype, 3e-3)
    assert_near(pool[[4, 1]], states[::2], pool.dtype, 3e-3)
    assert not out[1].any() and torch.equal(pool[[0, 2, 3]], before[[0, 2, 3]])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": torch.zeros(1, 8, 4, 16)}, "x is float32, and tensor cores need float16 or bfloat16"),
        ({"dt": torch.zeros(1, 9, 4)}, r"'time' is 8 in x, of shape \(1, 8, 4, 16\), but 9 in dt"),
        ({"D": torch.zeros(4, 16, 1)}, r"D has shape \(4, 16, 1\), but must be \(heads\) or \(heads, p\)"),
        (dict.fromkeys("BC", torch.zeros(1, 8, 3, 16)), "heads must be a multiple of B's and C's groups"),
        (dict.fromkeys("BC", torch.zeros(1, 8, 1, 264)), "state size is 264, and the limit is 256"),
        ({"chunk_size": 0}, "chunk_size must be a positive integer, not 0"),
        ({"dt_limit": (1, 0)}, "dt_limit must be a pair of numbers, the least first"),
        ({"return_varlen_states": True}, "return_varlen_states needs cu_seqlens"),
        ({"seq_idx": torch.zeros(1, 8)}, "seq_idx has dtype torch.float32, but must be int32 or int64"),
        ({"initial_states": torch.zeros(3, 4, 16, 16), "cu_seqlens": torch.tensor([0, 3, 8])}, "has 3 states.* or 2"),
        ({"A": None}, "A must be a dense torch tensor, not NoneType"),
    ],
)
def test_the_chunk_scan_names_what_it_refuses(reference, changes, message):
    with pytest.raises(tn.Error, match=message):
        ops.mamba_chunk_scan_combined(**make.chunk_scan(1, 8, 4, 16, 2, 16) | {"chunk_size": 8} | changes)


def test_the_others_name_what_they_refuse(reference):
    scan, update = make.selective_scan(1, 4, 8, 2), make.update(2, 2, 8, 1, 16)
    with pytest.raises(NotImplementedError, match="A is complex"):
        ops.selective_scan_fn(**scan | {"A": scan["A"].cfloat()})
    with pytest.raises(ValueError, match="groups must divide the channels"):
        ops.selective_scan_fn(**scan | {"B": make.randn(1, 3, 2, 8)})
    with pytest.raises(ValueError, match=r"'batch' is 3 in state.* but 2 in x"):
        ops.selective_state_update(**update | {"state": make.randn(3, 2, 8, 16)})
    with pytest.raises(NotImplementedError, match="selective_state_update has no backward pass"):
        ops.selective_state_update(**update | {"x": update["x"].requires_grad_()}).sum().backward()
