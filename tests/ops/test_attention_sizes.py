"""The torch functions where v has a head size of its own, with heads of 512, and with qv."""

import pytest
import torch
from oracles import exact_attention, relative_error
from problems.fa2 import check_both_passes, plain_attention
from problems.gradients import randn

import turnout as tn
from turnout import ops

pytestmark = pytest.mark.usefixtures("reference")
BF16 = torch.bfloat16


@pytest.mark.parametrize(("d", "dv"), [(192, 128), (13, 70), pytest.param(512, 512, marks=pytest.mark.long)])
def test_both_passes(d, dv):
    inputs = randn((1, 9, 2, d), (1, 20, 1, d), (1, 20, 1, dv), dtype=BF16)
    check_both_passes(ops.flash_attn_func, plain_attention, inputs, (1, 9, 2, dv))


def test_no_keys_give_zeros_as_wide_as_the_values():
    q, k, v = randn((1, 3, 2, 16), (1, 0, 1, 16), (1, 0, 1, 20), dtype=BF16)
    assert torch.equal(ops.flash_attn_func(q, k, v), q.new_zeros(1, 3, 2, 20))


@pytest.mark.parametrize(("scale", "splits"), [(None, 1), (-0.05, 2)])
def test_mla_decodes_from_one_paged_latent(scale, splits):
    whole_q, latent, new = randn((2, 1, 4, 576), (4, 64, 1, 576), (2, 1, 1, 576), dtype=BF16)
    table, lengths = torch.tensor([[3, 1], [0, 2]], dtype=torch.int32), torch.tensor([100, 7], dtype=torch.int32)
    out, _, parts, _ = ops.flash_attn_with_kvcache(
        whole_q[..., 512:],
        *(x[..., part] for x in (latent, new) for part in (slice(512, None), slice(512))),
        qv=whole_q[..., :512],
        cache_seqlens=lengths,
        page_table=table,
        softmax_scale=scale,
        num_splits=splits,
        return_softmax_lse=True,
    )
    assert parts.shape == ((2, 2, 4, 1, 512) if splits == 2 else (0,))
    for n in range(2):
        tokens = latent[table[n]].flatten(0, 1)[None, : lengths[n] + 1]
        assert torch.equal(tokens[:, -1], new[n])
        assert (
            relative_error(out[None, n], exact_attention(whole_q[None, n], tokens, tokens[..., :512], scale=scale)[0])
            < 2**-7
        )


def test_qv_in_packed_sequences_has_no_backward_pass():
    q, k, v, qv = randn((5, 2, 20), (9, 1, 20), (9, 1, 36), (5, 2, 36), dtype=BF16)
    starts = [torch.tensor([0, n], dtype=torch.int32) for n in (5, 9)]
    out = ops.flash_attn_varlen_func(q, k, v, *starts, 5, 9, qv=qv.requires_grad_())
    want, _ = exact_attention(torch.cat([q, qv], -1)[None], torch.cat([k, v], -1)[None], v[None])
    assert relative_error(out, want[0]) < 2**-7
    with pytest.raises(tn.Error, match="attention with qv has no backward pass"):
        out.sum().backward()
