"""`causal_conv1d_fn` and `causal_conv1d_update` against float64. `test_every_kernel.py` has a compiled case of each."""

import pytest
import torch
from problems.gradients import gradients, randn
from problems.mamba_layer import BF16, check_conv, check_conv_update, plain_conv
from watching_races import races_are_faults  # noqa: F401

import turnout as tn
from turnout import ops

LABELS = torch.tensor([[0] * 9 + [1, 2, 2, 0, 0] + [-1] * 2 + [7] * 21, [3] * 31 + [4] * 6], dtype=torch.int32)
MAJORS = pytest.mark.parametrize("major", ["channels", "time"])


def inputs(*shapes, dtype=BF16):
    return randn(*shapes, dtype=dtype)


@MAJORS
@pytest.mark.parametrize(("width", "dtype", "activation"), [(2, torch.float32, None), (4, BF16, "swish")])
def test_both_passes(reference, major, width, dtype, activation):
    check_conv((2, 5, 37), width, major, dtype, activation=activation)


@pytest.mark.long
def test_rows_of_several_spans(reference):
    check_conv((1, 3, 270), major="channels")
    check_conv((1, 3, 270), major="time")


@pytest.mark.parametrize("time", [1, 2, 33])
def test_states_and_their_gradients(reference, time):
    check_conv((2, 3, time), stateful=True)


def test_a_row_with_no_tokens_passes_its_state_on(reference):
    x, weight, state, pull = inputs((2, 3, 0), (3, 4), (2, 3, 3), (2, 3, 3))

    def final_states(state):
        return ops.causal_conv1d_fn(x, weight, initial_states=state, return_final_states=True)[1]

    assert torch.equal(final_states(state), state)
    assert torch.equal(gradients(final_states, [state], [pull])[0], pull)


@pytest.mark.parametrize("shape", [(0, 3, 5), (2, 0, 5), (2, 3, 0)])
def test_empty_tensors(reference, shape):
    x, weight = inputs(shape, (shape[1], 4))
    dx, dweight = gradients(ops.causal_conv1d_fn, [x, weight], [x])
    assert dx.shape == shape and dweight.shape == weight.shape and not dweight.any()
    assert ops.causal_conv1d_update(x, torch.ones(*shape[:2], 3), weight).shape == shape


def test_packed_sequences_and_padding(reference):
    check_conv((2, 3, 37), seq_idx=LABELS)
    check_conv((2, 3, 37), seq_idx=LABELS.long() << 32)


def test_a_nan_stays_in_its_sequence(reference):
    x, weight, pull = inputs((2, 37, 3), (3, 4), (2, 3, 37))
    x[0, 9] = pull[0, :, 9] = torch.nan

    def convolved(x):
        return ops.causal_conv1d_fn(x, weight, seq_idx=LABELS, activation="silu")

    for result in (convolved(x.mT), *gradients(convolved, [x.mT], [pull])):
        assert result.isnan().any(1).nonzero().tolist() == [[0, 9]]


def test_the_result_lies_as_x_does_and_any_view_is_read(reference):
    wide, weight = inputs((2, 12, 20), (6, 4), dtype=torch.float32)
    for x, unit in ((wide[:, :6, 3:], 2), (wide[:, :, 1:7].mT, 1), (wide[:, ::2, ::2], 2), (wide[:, :6, :1], 2)):
        out = ops.causal_conv1d_fn(x, weight)
        assert out.stride(unit) == 1
        torch.testing.assert_close(out, plain_conv(x, weight))


def test_pieces_and_then_single_tokens_give_the_whole(reference):
    x, weight, bias = inputs((2, 12, 5), (5, 4), (5,))
    x, state = x.mT, torch.zeros(2, 5, 3, dtype=BF16)
    keeping = {"initial_states": state, "return_final_states": True, "final_states_out": state}
    pieces = [ops.causal_conv1d_fn(piece, weight, bias, **keeping)[0] for piece in x[..., :8].split([6, 2], 2)]
    tokens = [ops.causal_conv1d_update(token, state, weight, bias)[..., None] for token in x[..., 8:].unbind(2)]
    assert torch.equal(torch.cat(pieces + tokens, 2), ops.causal_conv1d_fn(x, weight, bias))


def test_repeated_calls_are_replayed_with_new_values(reference):
    for seed in range(4):
        x, weight = randn((2, 5, 3), (3, 4), dtype=torch.float32, seed=seed)
        got = ops.causal_conv1d_fn(x.mT, weight, return_final_states=True)
        torch.testing.assert_close(got, plain_conv(x.mT, weight, return_final_states=True))


@pytest.mark.parametrize("ring", [False, True])
@pytest.mark.parametrize(("time", "length"), [(1, 3), (2, 4), (3, 10), (11, 5)])
def test_the_update(reference, ring, time, length):
    check_conv_update((3, 5, time), length=length, ring=ring)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_the_update_in_a_pool(reference, dtype):
    x, pool, weight = inputs((6, 5), (4, 5, 3), (5, 4))
    before, alone = pool.clone(), pool[[2, 0]]
    slots = torch.tensor([2, 0, -1, 3, 3, 4 if dtype is torch.int32 else 2**32 + 1], dtype=dtype)
    out = ops.causal_conv1d_update(x, pool, weight, conv_state_indices=slots)
    assert torch.equal(out[:2], ops.causal_conv1d_update(x[:2], alone, weight))
    assert not out[2].any() and out[3:].isnan().all()
    assert torch.equal(pool[[2, 0]], alone) and torch.equal(pool[[1, 3]], before[[1, 3]])


@pytest.mark.long
@pytest.mark.usefixtures("races_are_faults")
@MAJORS
def test_compiled(arch, major):
    check_conv((2, 136, 40), major=major, stateful=True)
    check_conv((2, 7, 37), 3, major, torch.float16, seq_idx=LABELS)
    check_conv_update((2, 136, 3), length=10, ring=major == "time")


X, WEIGHT, STATE = torch.ones(2, 3, 5), torch.ones(3, 4), torch.ones(2, 3, 3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": X[0]}, r"x has shape \(3, 5\), but must be \(batch, channels, time\)"),
        ({"weight": torch.ones(3, 9)}, "the weight's width is 9, and must be 2 to 8"),
        ({"bias": torch.ones(4)}, "dimension 'channels' is 3 in x"),
        ({"activation": "gelu"}, "activation must be None, .* not 'gelu'"),
        ({"seq_idx": torch.ones(2, 5)}, "seq_idx has dtype torch.float32"),
        ({"initial_states": X}, "a state must hold width - 1 = 3 tokens, not 5"),
        ({"final_states_out": STATE}, "final_states_out needs return_final_states=True"),
        ({"seq_idx": LABELS[:, :5], "initial_states": STATE}, "seq_idx cannot go with initial_states"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises(tn.Error, match=f"causal_conv1d_fn: {message}"):
        ops.causal_conv1d_fn(**{"x": X, "weight": WEIGHT} | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"conv_state": STATE[..., :2]}, "conv_state must hold at least width - 1 = 3 tokens, not 2"),
        ({"conv_state": STATE[:1]}, "dimension 'batch' is 2 in x"),
        ({"cache_seqlens": 4}, "cache_seqlens must be a dense torch tensor, not int"),
    ],
)
def test_bad_arguments_of_the_update(changes, message):
    with pytest.raises(tn.Error, match=f"causal_conv1d_update: {message}"):
        ops.causal_conv1d_update(**{"x": X, "conv_state": STATE, "weight": WEIGHT} | changes)
