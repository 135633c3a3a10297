"""`flex_attention` against torch's own operations in float64, forward and backward."""

import math

import pytest
import torch
from problems.flex import check_both_passes, check_flex, plain_flex
from problems.gradients import randn
from torch.nn.attention import flex_attention as torchs
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, and_masks, create_block_mask, or_masks

import turnout as tn
from turnout import ops
from turnout.ops.flex.operators import _kernels_of_formula

DOCUMENTS = torch.arange(400) // 170


def causal(b, h, q, k):
    return q >= k


def same_document(b, h, q, k):
    return DOCUMENTS[q] == DOCUMENTS[k]


def by_head(b, h, q, k):
    """It differs between sequences and heads, and the last queries see nothing."""
    return ((q // 128 + k // 128 + h + b) % 2 == 0) & (q < 250) & (k != q)


def learned_mix(slopes, table, gain):
    """A tensor for each head, a gather with negative indices, and a scalar."""
    return lambda s, b, h, q, k: 5 * torch.tanh(s * gain / 5) - slopes[h] * (q - k).abs() / 64 + table[h][(q - k) // 8]


MIX = learned_mix, [(2,), (2, 100), ()]


def long(*cases):
    return [pytest.param(*case if isinstance(case, tuple) else [case], marks=pytest.mark.long) for case in cases]


def inputs(seq_q=40, seq_k=40, batch=1):
    return randn((batch, 2, seq_q, 16), *[(batch, 2, seq_k, 16)] * 2, dtype=torch.float16)


def test_compiled_with_a_learned_bias_and_a_block_mask(monkeypatch):
    monkeypatch.setenv("TURNOUT_ARCH", "90")
    check_flex(lambda bias: lambda s, b, h, q, k: s + bias[k], [(260,)], causal, lengths=(260, 260), heads=(1, 1))


@pytest.mark.long
@pytest.mark.parametrize("arch", ["80", "90"], indirect=True)
def test_compiled_with_gathers_in_both_functions(arch):
    check_flex(*MIX, and_masks(causal, same_document), lengths=(390, 390), d=64)


@pytest.mark.long
@pytest.mark.parametrize(("arch", "d"), [("80", 192), ("86", 256), ("90", 192), ("120", 128)], indirect=["arch"])
def test_compiled_where_a_block_has_several_tiles(arch, d):
    check_flex(mask_mod=by_head, lengths=(260, 300), d=d, heads=(1, 1))


@pytest.mark.usefixtures("reference")
class TestOnTheInterpreter:
    def test_with_no_function_it_is_plain_attention(self):
        check_flex(dtype=torch.float16)

    def test_captured_tensors_get_gradients(self):
        check_flex(*MIX, batch=2)

    def test_a_full_bias_and_views_of_one_tensor(self):
        def biased(bias, pair):
            return lambda s, b, h, q, k: s * pair[0, h].exp() + bias[b, :, q][h, k] + pair.T[h, 1] * (k % 3)

        check_flex(biased, [(1, 2, 70, 90), (2, 2)], causal)

    def test_a_score_that_ignores_the_products(self):
        (q, k, v), bias = inputs(), torch.linspace(-2, 2, 40, requires_grad=True)
        out = ops.flex_attention(q.requires_grad_(), k, v, lambda s, b, h, q, k: bias[k])
        wanted = (bias.softmax(0) @ v.float())[:, :, None].expand(q.shape)
        dq, dbias = torch.autograd.grad(out.sum(), (q, bias))
        assert not dq.any()
        torch.testing.assert_close(dbias, torch.autograd.grad(wanted.sum(), bias)[0], rtol=1e-2, atol=1e-2)

    @pytest.mark.parametrize("size", [128, (128, 256), (48, 200), *long(256, 64)])
    def test_any_block_size(self, size):
        check_flex(mask_mod=by_head, lengths=(260, 300), batch=2, BLOCK_SIZE=size)

    def test_masks_that_torch_combines(self):
        check_flex(mask_mod=or_masks(lambda b, h, q, k: k < 3, and_masks(causal, same_document)), lengths=(300, 300))

    @pytest.mark.parametrize(("size", "compute_q_blocks"), [(128, False), *long((128, True), (32, True))])
    def test_lists_alone_mask_in_any_order_and_may_hang_over_the_end(self, size, compute_q_blocks):
        indices = torch.tensor([[2, 0, 1], [1, 2, 0], [0, 0, 0]], dtype=torch.int32)
        counts, lengths = torch.tensor([2, 1, 0], dtype=torch.int32), (3 * size - 9, 3 * size - 20)
        mask = BlockMask.from_kv_blocks(
            counts * 0, indices, counts, indices, size, seq_lengths=lengths, compute_q_blocks=compute_q_blocks
        )
        seen = torch.tensor([[1, 0, 1], [0, 1, 0], [0, 0, 0]]).bool()
        check_flex(mask_mod=lambda b, h, q, k: seen[q // size, k // size], block_mask=mask, lengths=lengths)

    def test_hidden_blocks_are_never_read_and_whole_ones_are_not_masked(self):
        q, k, v = inputs(256, 256)
        k[:, :, 128:] = v[:, :, 128:] = math.nan
        mask = create_block_mask(lambda b, h, q, k: k < 128, None, None, 256, 256, device="cpu")
        mask.mask_mod = lambda b, h, q, k: q < 0
        out = ops.flex_attention(q.requires_grad_(), k, v, block_mask=mask)
        assert torch.equal(out, ops.flex_attention(q, k[:, :, :128], v[:, :, :128]))
        assert torch.autograd.grad(out.sum(), q)[0].isfinite().all()

    def test_decoding_splits_the_listed_blocks(self):
        check_flex(mask_mod=lambda b, h, q, k: (k < 100) | (k > 1500), lengths=(1, 2100), heads=(4, 2))

    def test_one_batch_of_keys_serves_all_and_values_have_their_own_size(self):
        tensors = randn((2, 2, 30, 16), (1, 2, 50, 16), (1, 2, 50, 24), dtype=torch.float16)
        mask = create_block_mask(causal, 2, None, 30, 50, device="cpu")
        check_both_passes(
            lambda q, k, v: ops.flex_attention(q, k, v, block_mask=mask, scale=-0.3, return_lse=True),
            lambda q, k, v: plain_flex(q, k, v, mask_mod=causal, scale=-0.3),
            tensors,
        )

    @pytest.mark.long
    @pytest.mark.filterwarnings("ignore")
    def test_it_agrees_with_torchs_own(self):
        q, k, v = inputs(150, 200)
        score_mod = learned_mix(*randn(*MIX[1], dtype=torch.float32))
        arguments = q, k, v, score_mod, create_block_mask(by_head, 1, 2, 150, 200, device="cpu")
        got, wanted = (
            f(*arguments, return_aux=AuxRequest(lse=True)) for f in (ops.flex_attention, torchs.flex_attention)
        )
        torch.testing.assert_close(got, wanted, rtol=1e-2, atol=1e-2)

    def test_new_values_make_no_kernel_and_a_new_function_is_noticed(self):
        q, k, v = inputs()
        settings = {"bias": torch.zeros(40), "gain": 1.0, "operation": torch.add}

        def check():
            def score_mod(s, b, h, q, k):
                return settings["operation"](s * settings["gain"], settings["bias"][k])

            got, (wanted, _) = ops.flex_attention(q, k, v, score_mod), plain_flex(q, k, v, score_mod)
            torch.testing.assert_close(got, wanted, rtol=1e-2, atol=1e-2)

        check()
        made = _kernels_of_formula.cache_info().misses
        for name, value in (("gain", 0.25), ("bias", torch.linspace(-3, 3, 40)), ("bias", torch.linspace(4, 0, 55))):
            settings[name] = value
            check()
        settings["bias"].neg_()
        check()
        assert _kernels_of_formula.cache_info().misses == made
        settings["operation"] = torch.mul
        check()

    @pytest.mark.filterwarnings("ignore:The .grad attribute")  # Torch's own, at any break in a graph.
    def test_under_torch_compile_it_runs_between_graphs(self):
        q, k, v = inputs()

        def model(q, gain):
            return ops.flex_attention(q * 2, k, v, lambda s, b, h, q, k: s * gain[h]) + 1

        leaves = q.requires_grad_(), torch.tensor([0.5, 2.0], requires_grad=True)
        got, wanted = (
            torch.autograd.grad(f(*leaves).sum(), leaves) for f in (torch.compile(model, backend="eager"), model)
        )
        torch.testing.assert_close(got, wanted)

    def test_no_keys_and_no_queries(self):
        for lengths in ((5, 0), (0, 5)):
            (q, k, v), gain = inputs(*lengths), torch.ones((), requires_grad=True)
            out = ops.flex_attention(q, k, v, lambda s, *_, gain=gain: s * gain)
            assert out.shape == q.shape and not out.any()
            assert torch.autograd.grad(out.sum(), gain)[0] == 0


TABLE = torch.ones(40)


@pytest.mark.parametrize(
    ("score_mod", "message"),
    [
        (lambda s, b, h, q, k: torch.atan(s), "score_mod cannot use `atan`"),
        (lambda s, b, h, q, k: s.lgamma(), r"cannot use `\.lgamma`"),
        (lambda s, b, h, q, k: s + torch.ones(40, 4)[q].sum(), r"cannot use `\.sum`"),
        (lambda s, b, h, q, k: s + TABLE, r"a whole tensor of shape \(40,\)"),
        (lambda s, b, h, q, k: s if q > k else -s, "`if`, `and`"),
        (lambda s, b, h, q, k: s + [1, 2][h], "as a Python number"),
        (lambda s, b, h, q, k: s + math.log(q), "as a Python number"),
        (lambda s, b, h, q, k: s + TABLE[q > k], "a float or a mask as an index"),
        (lambda s, b, h, q, k: s + TABLE.double()[q], "a tensor of torch.float64"),
        (lambda s, b, h, q, k: s.to(torch.float64), "float64"),
        (lambda s, b, h, q, k: torch.round(s, decimals=1), "`round` with these arguments"),
        (lambda s, b, h, q, k: s + 3**h, "`pow` of these two integers"),
        (lambda s, b, h, q, k: s + sum(torch.ones(40)[q] for _ in range(25)), "read 25 tensors"),
    ],
)
def test_what_a_function_cannot_use_is_refused_by_name(score_mod, message):
    with pytest.raises(tn.UnsupportedError, match=message):
        ops.flex_attention(*inputs(), score_mod)


def mask_for(mask_mod=causal, batch=None, lengths=(40, 40)):
    mask = create_block_mask(causal, batch, None, *lengths, device="cpu")
    mask.mask_mod = mask_mod
    return mask


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            lambda: {"block_mask": mask_for(lengths=(40, 64))},
            "made for 40 queries and 64 keys, but there are 40 and 40",
        ),
        (lambda: {"block_mask": mask_for(batch=3)}, r"batch and heads \(3, 1\)"),
        (lambda: {"block_mask": mask_for(lambda b, h, q, k: q - k)}, "mask_mod must give a boolean"),
        (lambda: {"block_mask": torch.ones(40, 40)}, "must be torch's BlockMask"),
        (lambda: {"score_mod": lambda *_: None}, "computes with None"),
        (lambda: {"score_mod": lambda s, b, h, q, k: TABLE[q, k]}, "gives 2 indices"),
        (lambda: {"score_mod": lambda s, b, h, q, k: TABLE.to("meta")[q]}, "a tensor on meta"),
        (lambda: {"query": torch.ones(1, 2, 40, 16)}, "query is float32"),
        (lambda: {"query": torch.ones(1, 4, 40, 16).half()}, "unless enable_gqa=True"),
        (lambda: {"query": torch.ones(2, 40, 16).half()}, "each must have the shape"),
        (lambda: {"return_aux": AuxRequest(max_scores=True)}, "max_scores is not supported"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(tn.Error, match=message):
        ops.flex_attention(**dict(zip(("query", "key", "value"), inputs())) | changes())
