"""`custom_attention`: hooks that are written in Turnout train, and so do the tensors that they read."""

import copy
from typing import Annotated

import pytest
import torch
from problems.flex import check_both_passes, plain_by_tokens
from problems.gradients import randn
from torch.nn.attention.flex_attention import create_block_mask

import turnout as tn
from turnout import ops

pytestmark = pytest.mark.usefixtures("reference")
ANY = tn.Strides(unit=None)
TABLE_DTYPE = tn.Switch("table_dtype", tn.bf16, tn.f32)


def relative(
    score,
    batch,
    head,
    query,
    key,
    *,
    table: Annotated[tn.In, TABLE_DTYPE, "heads", "distances", ANY],
    gain: tn.f32 = 1.0,
    squashes: bool = False,
):
    bias = tn.load(table[head, tn.minimum(abs(query - key), table.shape[1] - 1)])
    return (tn.tanh(score) if squashes else score) * gain + bias


def recent(batch, query, *, reach: tn.i32):
    return query - reach, query + 1


def strided(batch, head, query, key):
    return (key < 128) | ((query - key) % 3 == 0)


def in_torch(table, gain=1.0, squashes=False, first_query=0):
    return lambda s, b, h, q, k: (
        (s.tanh() if squashes else s) * gain + table[h, (q + first_query - k).abs().clamp(max=7)]
    )


def problem(seq_q, seq_k):
    return randn((1, seq_q, 2, 16), (1, seq_k, 1, 16), (1, seq_k, 1, 16), (2, 8), dtype=torch.bfloat16)


def test_a_score_and_a_span_with_tensors_scalars_and_axes():
    attend = ops.custom_attention(score=relative, span=recent)
    options = {"gain": 2.5, "squashes": True}
    check_both_passes(
        lambda q, k, v, table: attend(q, k, v, table=table, reach=20, return_lse=True, **options),
        lambda q, k, v, table: plain_by_tokens(
            q, k, v, in_torch(table, **options, first_query=30), lambda b, h, q, k: (k <= q + 30) & (k >= q + 10)
        ),
        problem(40, 70),
    )


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_block_mask_beside_the_causal_one(deterministic):
    attend = ops.custom_attention(score=relative, visible=strided)
    mask = create_block_mask(strided, None, None, 260, 260, device="cpu")
    options = {"block_mask": mask, "causal": True, "deterministic": deterministic, "return_lse": True}
    check_both_passes(
        lambda q, k, v, table: attend(q, k, v, table=table, **options),
        lambda q, k, v, table: plain_by_tokens(
            q, k, v, in_torch(table), lambda b, h, q, k: strided(b, h, q, k) & (k <= q)
        ),
        problem(260, 260),
    )


def test_packed_sequences():
    attend, starts = ops.custom_attention(score=relative), torch.tensor([0, 9, 30], dtype=torch.int32)

    def ours(q, k, v, table):
        out, lse = attend(q[0], k[0], v[0], table=table, cu_seqlens_q=starts, cu_seqlens_k=starts, return_lse=True)
        return out[None], lse[None]

    check_both_passes(
        ours,
        lambda q, k, v, table: plain_by_tokens(q, k, v, in_torch(table), lambda b, h, q, k: (q < 9) == (k < 9)),
        problem(30, 30),
    )


def test_it_compiles_whole_and_is_copied_with_a_model():
    attend = ops.custom_attention(score=relative)
    assert copy.deepcopy(attend) is attend is ops.custom_attention(score=relative)
    leaves = [x.requires_grad_() for x in problem(20, 20)]
    mask = create_block_mask(lambda b, h, q, k: q >= 0, None, None, 20, 20, device="cpu")
    mask.mask_mod = torch.nn.attention.flex_attention.noop_mask

    def loss(q, k, v, table):
        return attend(q, k, v, table=table, gain=0.5, block_mask=mask).float().square().sum()

    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(*(torch.autograd.grad(function(*leaves), leaves) for function in (compiled, loss)))


def test_torchs_deterministic_mode_refuses_a_learned_tensor():
    q, k, v, table = problem(4, 4)
    out = ops.custom_attention(score=relative)(q, k, v, table=table.requires_grad_())
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.raises(RuntimeError, match="a tensor that a score function reads does not have a deterministic"):
            out.sum().backward()
    finally:
        torch.use_deterministic_algorithms(False)


def writes(score, batch, head, query, key, *, log: Annotated[tn.InOut, tn.f32, "n"]):
    return score


def clashes(batch, query, *, causal: tn.i32):
    return 0, causal


def blocks(size):
    return create_block_mask(strided, None, None, 4, 4, device="cpu", BLOCK_SIZE=size)


@pytest.mark.parametrize(
    ("hooks", "keywords", "message"),
    [
        ({"span": recent}, lambda: {"reech": 1}, "no argument reech; those of the hooks are: reach"),
        ({"span": recent}, lambda: {"reach": torch.ones(())}, "reach must be a Python number"),
        ({"span": recent}, dict, "reach"),
        ({"score": relative}, lambda: {"table": 1.0}, "table must be a torch tensor"),
        ({"score": relative}, lambda: {"table": torch.ones(3, 8)}, "heads"),
        ({"score": relative}, lambda: {"squashes": "yes"}, "squashes must be one of"),
        ({"score": writes}, dict, "may not write log"),
        ({"span": clashes}, dict, "declares causal"),
        ({"score": relative}, lambda: {"block_mask": blocks(128)}, "mask_mod would be ignored"),
        ({"visible": strided}, lambda: {"block_mask": blocks(64)}, "multiple of 128"),
    ],
)
def test_mistakes_are_named(hooks, keywords, message):
    with pytest.raises(tn.Error, match=message):
        ops.custom_attention(**hooks)(*problem(4, 4)[:3], **keywords())
