"""FlashAttention-2's functions: their signatures, ALiBi, dropout and packed forms."""

import inspect
import math
from functools import partial
from itertools import accumulate

import pytest
import torch
from oracles import relative_error
from problems.fa2 import check_both_passes, check_fa2, plain_attention, plain_weights, seeded
from problems.gradients import gradients, randn
from torch.utils.checkpoint import checkpoint

import turnout as tn
from turnout.ops import fa2

pytestmark = pytest.mark.usefixtures("reference")
BF16 = torch.bfloat16
SLOPES = torch.tensor([[0.25, 0.03], [0.01, 0.5]])
OPTIONS = (
    "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, "
    "deterministic=False, return_attn_probs=False"
)
LENGTHS = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
SIGNATURES = {
    "flash_attn_func": f"q, k, v, {OPTIONS}",
    "flash_attn_qkvpacked_func": f"qkv, {OPTIONS}",
    "flash_attn_kvpacked_func": f"q, kv, {OPTIONS}",
    "flash_attn_varlen_func": f"q, k, v, {LENGTHS}, {OPTIONS}, block_table=None",
    "flash_attn_varlen_qkvpacked_func": f"qkv, cu_seqlens, max_seqlen, {OPTIONS}",
    "flash_attn_varlen_kvpacked_func": f"q, kv, {LENGTHS}, {OPTIONS}",
    "flash_attn_with_kvcache": "q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, "
    "cache_seqlens=None, cache_batch_idx=None, cache_leftpad=None, block_table=None, softmax_scale=None, causal=False, "
    "window_size=(-1, -1), softcap=0.0, rotary_interleaved=True, alibi_slopes=None, num_splits=0, "
    "return_softmax_lse=False",
}
Q, K, V = randn(*[(2, 24, 2, 32)] * 3, dtype=BF16)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def starts_of(lengths):
    return ints(list(accumulate(lengths, initial=0)))


def test_the_signatures_are_flash_attention_2s():
    def spelled(name):
        parameters = inspect.signature(getattr(fa2, name)).parameters.values()
        return ", ".join(str(each.replace(annotation=each.empty)) for each in parameters)

    assert {name: spelled(name) for name in fa2.__all__} == SIGNATURES


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((20, 45), {"alibi_slopes": SLOPES[0], "softcap": 3.0, "softmax_scale": -0.2}),
        ((45, 20), {"alibi_slopes": SLOPES, "causal": True, "deterministic": True}),
        ((140, 150), {"dropout_p": 0.17, "window_size": (100, 9), "heads": (1, 1), "batch": 1}),
        ((20, 45), {"dropout_p": 0.02, "alibi_slopes": SLOPES, "softcap": 3.0, "dtype": torch.float16}),
        ((20, 45, 36, 20), {"dropout_p": 0.5, "causal": True}),
    ],
)
def test_both_passes(sizes, options):
    check_fa2(*sizes, **options)


@pytest.mark.long
@pytest.mark.parametrize("options", [{"dropout_p": 0.1}, {"dropout_p": 0.01, "alibi_slopes": SLOPES[0]}])
@pytest.mark.parametrize(("d", "heads"), [(64, (2, 2)), (128, (2, 1))])
def test_both_passes_compiled(monkeypatch, arch, d, heads, options):
    monkeypatch.delenv("TURNOUT_BACKEND")
    check_fa2(40 if heads[1] == 1 else 140, 150, d, heads=heads, batch=1, causal=True, **options)


def test_the_weights_are_the_softmax_with_the_signs_of_dropout():
    q, k = randn((2, 40, 2, 32), (2, 50, 1, 32), dtype=BF16)
    _, lse, weights = fa2.flash_attn_func(q, k, k, 0.25, None, True, alibi_slopes=SLOPES, return_attn_probs=True)
    want = plain_weights(q.double(), k.double(), causal=True, alibi_slopes=SLOPES)
    torch.testing.assert_close(weights.abs().double(), want, rtol=2**-6, atol=0)
    assert abs((weights < 0).sum() / (want > 0).sum() - 0.25) < 0.02
    _, undropped_lse, weights = fa2.flash_attn_func(q, k, k, causal=True, alibi_slopes=SLOPES, return_attn_probs=True)
    assert torch.equal(lse, undropped_lse)
    assert (weights.shape, weights.untyped_storage().nbytes()) == (want.shape, 2)


def test_dropping_everything_gives_zeros():
    dropped = partial(fa2.flash_attn_func, dropout_p=1.0)
    assert not any(x.any() for x in (dropped(Q, K, V), *gradients(dropped, [Q, K, V], [Q])))


def test_packed_sequences():
    queries, keys = (9, 30), (40, 12)
    inputs = randn((39, 2, 32), (52, 1, 32), (52, 1, 32), dtype=BF16)
    options = {"dropout_p": 0.3, "causal": True}

    @seeded
    def ours(q, k, v, **more):
        tables = starts_of(queries), starts_of(keys)
        return fa2.flash_attn_varlen_func(
            q, k, v, *tables, 30, torch.tensor(40), alibi_slopes=SLOPES, **options, **more
        )

    _, lse, weights = ours(*inputs, return_attn_probs=True)
    assert (lse.shape, weights.shape) == ((2, 39), (2, 2, 30, 40))
    assert not weights[0, :, 9:].any() and not weights[1, :, :, 12:].any()

    def plain(q, k, v):
        outputs = []
        for own, signs, slopes in zip(zip(q.split(queries), k.split(keys), v.split(keys)), weights, SLOPES):
            kept = signs[:, : len(own[0]), : len(own[1])] >= 0
            outputs += plain_attention(*(x[None] for x in own), kept, alibi_slopes=slopes, **options)
        return torch.cat(outputs)

    check_both_passes(ours, plain, inputs, inputs[0].shape)


@pytest.mark.parametrize(
    "call",
    [
        lambda qkv, *options: fa2.flash_attn_qkvpacked_func(qkv, *options),
        lambda qkv, *options: fa2.flash_attn_kvpacked_func(qkv[:, :, 0], qkv[:, :, 1:], *options),
        lambda qkv, *options: fa2.flash_attn_varlen_qkvpacked_func(qkv.flatten(0, 1), ints([0, 24, 48]), 24, *options),
        lambda qkv, *options: fa2.flash_attn_varlen_kvpacked_func(
            qkv.flatten(0, 1)[:, 0], qkv.flatten(0, 1)[:, 1:], *[ints([0, 24, 48])] * 2, 24, 24, *options
        ),
    ],
    ids=["qkv", "kv", "varlen qkv", "varlen kv"],
)
def test_tensors_in_one_give_the_same_bits(call):
    options = 0.2, 0.3, True, (7, 0), 4.0, SLOPES, True
    packed = seeded(lambda qkv: call(qkv, *options).view(Q.shape))
    apart = seeded(lambda qkv: fa2.flash_attn_func(*qkv.unbind(2), *options))
    qkv = torch.stack([Q, K, V], dim=2)
    assert torch.equal(packed(qkv), apart(qkv))
    assert torch.equal(*gradients(packed, [qkv], [Q]), *gradients(apart, [qkv], [Q]))


def test_a_block_table():
    q, k, v = randn((12, 2, 32), (4, 16, 1, 32), (4, 16, 1, 32), dtype=BF16)
    table, lengths = ints([[2, 0, 3], [0, 1, -1]]), (40, 20)
    tables = starts_of((5, 7)), starts_of(lengths), 7, 40
    call = seeded(partial(fa2.flash_attn_varlen_func, dropout_p=0.2, alibi_slopes=SLOPES, return_attn_probs=True))
    gathered = [torch.cat([x[pages].flatten(0, 1)[:n] for pages, n in zip(table, lengths)]) for x in (k, v)]
    torch.testing.assert_close(call(q, k, v, *tables, block_table=table), call(q, *gathered, *tables))


@pytest.mark.parametrize("splits", [1, 2])
def test_alibi_over_a_cache(splits):
    q, k, v, *caches = randn((2, 3, 2, 32), *[(2, 3, 1, 32)] * 2, *[(3, 200, 1, 32)] * 2, dtype=BF16)
    rows, firsts, ends = [2, 0], [4, 0], [170, 9]
    tables = {"cache_seqlens": ints(ends), "cache_batch_idx": ints(rows), "cache_leftpad": ints(firsts)}
    out, lse = fa2.flash_attn_with_kvcache(
        q, *caches, k, v, **tables, causal=True, alibi_slopes=SLOPES, num_splits=splits, return_softmax_lse=True
    )
    assert lse.shape == (2, 2, 3)
    for n, (row, first, end) in enumerate(zip(rows, firsts, ends)):
        assert torch.equal(caches[1][row, end : end + 3], v[n])
        keys, values = (cache[None, row, first : end + 3].double() for cache in caches)
        want = plain_attention(q[None, n].double(), keys, values, causal=True, alibi_slopes=SLOPES[n])
        assert relative_error(out[n], want[0]) < 2**-7


def dropped(q):
    return fa2.flash_attn_func(q, K, V, 0.3, deterministic=True)


def test_dropout_follows_torchs_seed():
    torch.manual_seed(3)
    outputs = [dropped(Q) for _ in range(4)]  # A call is recorded the second time, and may then be replayed.
    assert len({out.float().sum().item() for out in outputs}) == 4
    assert torch.equal(seeded(dropped)(Q), outputs[0])
    state = torch.get_rng_state()
    fa2.flash_attn_func(Q, K, V)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_mask_again(reentrant):
    q = Q.clone().requires_grad_()
    out = seeded(checkpoint)(dropped, q, use_reentrant=reentrant)
    torch.manual_seed(99)
    out.backward(V)
    assert torch.equal(q.grad, *gradients(seeded(dropped), [Q], [V]))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.long)])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("recomputes", [pytest.param(False, marks=pytest.mark.long), True])
def test_compiled_dropout_is_new_each_time_and_the_same_in_both_passes(backend, recomputes):
    def twice(v):
        attend = partial(fa2.flash_attn_func, Q, K, dropout_p=0.3, alibi_slopes=SLOPES)
        return [checkpoint(attend, v, use_reentrant=False) if recomputes else attend(v) for _ in range(2)]

    torch.compiler.reset()
    compiled = torch.compile(twice, fullgraph=True, backend=backend)
    identity = torch.eye(24, 32, dtype=BF16)[None, :, None].repeat(2, 1, 2, 1).requires_grad_()
    first, second = seeded(compiled)(identity)
    assert not torch.equal(first, second) and not torch.equal(first, compiled(identity)[0])
    assert torch.equal(first, seeded(compiled)(identity)[0])
    first.backward(identity.detach())  # The output is the weights, and the gradient is their transpose.
    assert torch.equal(identity.grad[..., :24] == 0, first[..., :24].transpose(1, 3) == 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fa2.flash_attn_func(Q, K, V, -0.1), "fa2.flash_attn_func: dropout_p must be from 0 to 1"),
        (lambda: fa2.flash_attn_func(Q, K, V, math.nan), "dropout_p must be from 0 to 1"),
        (lambda: fa2.flash_attn_func(Q, K, V, None), "dropout_p must be a number"),
        (lambda: fa2.flash_attn_func(Q.float(), K, V), "q has dtype torch.float32, but must be float16 or bfloat16"),
        (lambda: fa2.flash_attn_func(Q, K, V, alibi_slopes=SLOPES.half()), "alibi_slopes has dtype torch.float16"),
        (lambda: fa2.flash_attn_func(Q, K, V, alibi_slopes=SLOPES[:1]), r"must be \(batch = 2, heads = 2\)"),
        (lambda: fa2.flash_attn_func(Q, K, V, alibi_slopes=[0.5, 0.25]), "alibi_slopes must be a dense torch tensor"),
        (
            lambda: fa2.flash_attn_func(Q, K, V, alibi_slopes=SLOPES.clone().requires_grad_()).sum().backward(),
            "slopes of .* has no backward pass",
        ),
        (lambda: fa2.flash_attn_qkvpacked_func(Q), r"qkv has shape .* must be \(batch, seq, 3, heads, d\)"),
        (lambda: fa2.flash_attn_varlen_qkvpacked_func(Q[:, :3], ints([[0, 2]]), 2), "cu_seqlens has shape"),
        (lambda: fa2.flash_attn_varlen_func(Q[0], K[0], V[0], None, None, 1, 1), "cu_seqlens_q must be a dense"),
        (lambda: fa2.flash_attn_with_kvcache(Q, K, V, block_table=ints([0, 1])), r"block_table has shape \(2,\)"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(tn.Error, match=message):
        call()
