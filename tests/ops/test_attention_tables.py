"""Attention with tables that leave rows out, or that cannot be true. The first gives zeros, and the second NaN."""

import math

import pytest
import torch
from oracles import assert_attention, exact_attention, relative_error
from problems.attention import FP8, ints
from problems.gradients import check_against, gradients, plain_attention, randn

import turnout as tn
from turnout import ops
from turnout.kernels.attention import attention
from turnout.kernels.attention.backward import attention_backward
from turnout.kernels.attention.biased import attention_biased

BF16, I32_MAX = torch.bfloat16, 2**31 - 1


@pytest.fixture(autouse=True)
def new_memory_holds_nan():
    torch.use_deterministic_algorithms(True)
    assert torch.empty(1).isnan()
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(params=["reference", "90"])
def interpreted_and_sm90(request, monkeypatch):
    monkeypatch.setenv("TURNOUT_BACKEND" if request.param == "reference" else "TURNOUT_ARCH", request.param)


def qkv(queries, keys, d=64, heads=1, dtype=BF16):
    """The leading dimensions of q, and of k and v, are tuples."""
    return randn((*queries, heads, d), (*keys, 1, d), (*keys, 1, d), dtype=dtype)


def spoiled_rows(out):
    """For each entry of the first dimension, whether it is NaN. It must be all NaN, or all finite."""
    is_nan = out.isnan().flatten(1).all(1)
    assert out[~is_nan].isfinite().all()
    return is_nan.tolist()


def test_rows_in_no_sequence_are_zero(backend):
    q, k, v = qkv((1, 300), (1, 200))
    out, lse = torch.full_like(q, 7), torch.full((1, 1, 300), 7.0)
    tables = {"cu_q": ints([2, 140, 141, 290]), "cu_k": ints([0, 50, 60, 200]), "used_q": ints([131, 0, 149])}
    attention(q, k, v, out, lse, 0.125, **tables)
    for rows, keys in ((slice(2, 133), slice(0, 50)), (slice(141, 290), slice(60, 200))):
        assert_attention(out[:, rows], lse[..., rows], q[:, rows], k[:, keys], v[:, keys])
        out[:, rows] = lse[..., rows] = 0
    assert not out.any() and not lse.any()


@pytest.mark.parametrize("options", [{}, {"num_splits": 3}, {"pack_gqa": True}], ids=str)
@pytest.mark.parametrize("edges", [[0, 4], [30, 40], [0, 0], [17]], ids=str)
def test_cu_seqlens_that_start_late_or_end_early(reference, edges, options):
    """The call is made four times, so that the last ones are replayed. Its max_seqlen is too small."""
    q, k, v = qkv((40,), (40,), 136, heads=2)
    rows, starts = slice(edges[0], edges[-1]), [ints(edges), ints(edges)]
    want = torch.zeros(q.shape, dtype=torch.float64)
    want[rows] = exact_attention(*(x[None, rows] for x in (q, k, v)))[0][0]
    for _ in range(4):
        out, lse = ops.flash_attn_varlen_func(q, k, v, *starts, 1, 1, return_attn_probs=True, **options)
        assert relative_error(out, want) < 4e-3 and torch.equal(lse == 0, (want == 0).all(-1).T)


def test_a_padded_batch_with_more_tiles_and_sequences_than_are_taken_at_once(reference):
    q, k, v = qkv((257, 20), (257, 2), 8)
    used = torch.full((257,), 20, dtype=torch.int32)
    used[-1] = 3
    out = ops.flash_attn_varlen_func(q, k, v, None, None, None, None, used)
    want = exact_attention(q, k, v)[0]
    want[-1, 3:] = 0
    assert relative_error(out, want) < 4e-3


@pytest.mark.long(but="reference")
def test_tokens_in_no_sequence_have_a_gradient_of_zero(backend):
    *inputs, pull = randn((50, 2, 96), (60, 1, 96), (60, 1, 96), (50, 2, 96), dtype=torch.float16)
    torch.use_deterministic_algorithms(backend == "reference")  # Compiled, this reuses a variant.
    tables = ints([3, 20, 44]), ints([5, 30, 51]), None, None, ints([17, 9]), ints([20, 21])

    def plain(q, k, v):
        out = torch.zeros_like(q)
        for rows, keys in ((slice(3, 20), slice(5, 25)), (slice(20, 29), slice(30, 51))):
            out[rows] = plain_attention(q[None, rows], k[None, keys], v[None, keys], causal=True)[0][0]
        return out

    got = check_against(lambda *x: ops.flash_attn_varlen_func(*x, *tables, causal=True), plain, inputs, [pull])
    assert not got[0][29:].any() and not got[1][:5].any() and not got[2][25:30].any() and not got[2][51:].any()


@pytest.mark.parametrize("side", ["cu_q", "cu_k"])
def test_starts_that_fall_or_leave_the_tensor_spoil_every_row(backend, side):
    """The simulator would also fault on a stray access."""
    q, k, v = qkv((1, 40), (1, 40))
    for starts in ([0, 20, 41], [0, 90, I32_MAX], [-1, 5, 20], [-(2**31), -5, 20], [0, 30, 10], [30, 10, 0]):
        out, lse = torch.zeros_like(q), torch.zeros(1, 1, 40)
        tables = {"cu_q": ints([0, 20, 40]), "cu_k": ints([0, 20, 40]), side: ints(starts)}
        attention(q, k, v, out, lse, 0.125, **tables)
        assert out.isnan().all() and lse.isnan().all()


@pytest.mark.parametrize("side", ["used_q", "used_k"])
def test_a_length_that_its_place_cannot_hold_spoils_only_its_sequence(backend, side):
    q, k, v = qkv((1, 40), (1, 40))
    for length in (-1, -(2**31), 21, I32_MAX):
        out, lse, starts = torch.zeros_like(q), torch.zeros(1, 1, 40), ints([0, 20, 40])
        attention(q, k, v, out, lse, 0.125, cu_q=starts, cu_k=starts, **{side: ints([length, 20])})
        assert out[:, :20].isnan().all() and lse[..., :20].isnan().all()
        assert_attention(out[:, 20:], lse[..., 20:], q[:, 20:], k[:, 20:], v[:, 20:])


@pytest.mark.parametrize("side", ["seqused_q", "seqused_k"])
def test_wrong_tables_spoil_gradients_too(reference, side):
    *inputs, pull = randn(*[(40, 1, 16)] * 4, dtype=BF16)

    def found(starts, **used):
        tables = ints([0, 20, 40]), ints(starts), None, None
        return gradients(lambda *x: ops.flash_attn_varlen_func(*x, *tables, **used), inputs, [pull])

    for gradient in found([0, 20, 40], **{side: ints([-1, 20])}):
        assert spoiled_rows(gradient) == [True] * 20 + [False] * 20
    assert all(gradient.isnan().all() for gradient in found([0, 30, 10]))


def test_counting_keys_in_an_empty_tensor(reference):
    q, k, v = qkv((4,), (0,))
    assert ops.flash_attn_varlen_func(q, k, v, ints([0, 4]), ints([0, 2]), 4, 2).isnan().all()


@pytest.mark.parametrize("junk", [math.inf, math.nan])
@pytest.mark.long(but="reference")
def test_a_packed_sequence_s_infinity_stays_in_it(backend, junk):
    torch.use_deterministic_algorithms(False)
    *inputs, pull = randn((50, 2, 96), (50, 1, 96), (50, 1, 96), (50, 2, 96), dtype=torch.float16)
    starts, others = ints([0, 9, 30, 50]), [*range(9), *range(30, 50)]

    def results():
        def attend(*tensors):
            return ops.flash_attn_varlen_func(*tensors, starts, starts, None, None, causal=True)

        return [x[others] for x in (attend(*inputs), *gradients(attend, inputs, [pull]))]

    want = results()
    for x in (*inputs, pull):
        x[9:30] = junk
    assert all(map(torch.equal, results(), want))


@pytest.mark.parametrize("splits", [1, 3])
def test_a_cache_s_lengths_rows_and_padding_that_do_not_exist(backend, splits):
    q, k, v = qkv((3, 1), (3, 40), 128, heads=4)
    good = {"cache_seqlens": ints([30, 40, 0]), "cache_batch_idx": ints([2, 0, -1]), "cache_leftpad": ints([5, 0, 0])}
    want = ops.flash_attn_with_kvcache(q, k, v, num_splits=splits, **good)
    assert spoiled_rows(want) == [False] * 3  # An empty sequence reads no row, so it needs none.
    wrong = {"cache_seqlens": (-1, 41), "cache_batch_idx": (-1, 3), "cache_leftpad": (-1, 31)}
    for name, values in wrong.items():
        for value in values:
            tables = good | {name: ints([value, *good[name][1:]])}
            out, lse, *_ = ops.flash_attn_with_kvcache(q, k, v, num_splits=splits, return_softmax_lse=True, **tables)
            assert spoiled_rows(out) == spoiled_rows(lse.exp()) == [True, False, False]
            assert torch.equal(out[1:], want[1:])


@pytest.mark.parametrize("page", [16, 128])
def test_a_page_that_does_not_exist(backend, page):
    count = 128 // page * 2
    q, k, v = qkv((4, 1), (count, page), heads=8)
    k, v = (x.expand(-1, -1, 8, -1) for x in (k, v))
    table, lengths = ints(range(count)).repeat(4, 1), ints([5, 129, 128, 256])
    table[0, 0], table[1, 128 // page], table[2, 128 // page] = -1, count, count
    out = ops.flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths, page_table=table, num_splits=1)
    assert spoiled_rows(out) == [True, True, False, False]


def test_only_the_pages_that_a_window_reaches_must_exist(reference):
    """Servers free the pages behind a sliding window. Pages of one token make a table longer than one trip checks."""
    q, k, v = qkv((3, 1), (700, 1), 8)
    table = ints(range(700)).repeat(3, 1)
    table[0, :99], table[1, 99], table[2, 699] = -1, -1, 700
    for splits in (1, 2):
        out = ops.flash_attn_with_kvcache(q, k, v, page_table=table, window_size=(600, 0), num_splits=splits)
        assert spoiled_rows(out) == [False, True, True]
        assert relative_error(out[:1], exact_attention(q[:1], k[None, 99:, 0], v[None, 99:, 0])[0]) < 4e-3


@pytest.mark.long(but="reference")
def test_appending_what_does_not_fit_or_over_another_sequence(interpreted_and_sm90):
    (q, k, v), (_, new_k, new_v) = qkv((3, 2), (3, 8), 128), qkv((0, 0), (3, 2), 128)

    def appended(lengths, rows=(0, 1, 2)):
        caches, tables = (k.clone(), v.clone()), {"cache_seqlens": ints(lengths), "cache_batch_idx": ints(rows)}
        return spoiled_rows(ops.flash_attn_with_kvcache(q, *caches, new_k, new_v, **tables)), caches[0]

    assert appended([6, 7, 8])[0] == [False, True, True]
    spoiled, cache = appended([-1, 0, I32_MAX])
    assert spoiled == [True, False, True] and torch.equal(cache[::2], k[::2])
    assert appended([3, 3, 4], rows=[1, 0, 1])[0] == [True, False, True]
    assert appended([3, 3, 5], rows=[1, 0, 1])[0] == [False] * 3


def test_two_sequences_that_append_to_a_page_that_they_share(reference):
    (q, k, v), (_, new_k, new_v) = qkv((3, 1), (4, 8)), qkv((0, 0), (3, 1))
    tables = {"cache_seqlens": ints([10, 10, 10]), "page_table": ints([[0, 1], [0, 2], [3, 1]])}
    assert spoiled_rows(ops.flash_attn_with_kvcache(q, k, v, new_k, new_v, **tables)) == [True, False, True]


def test_descales_whose_product_is_negative_or_not_finite(interpreted_and_sm90):
    q, k, v = qkv((5, 16), (5, 16), 128, dtype=FP8)
    units = torch.tensor([[-1, 1, 1], [-1, -1, -1], [math.nan, 1, 1], [1, math.inf, 1], [1, 1, math.nan]])
    out = ops.flash_attn_func(q, k, v, None, False, None, *units.T[..., None])
    assert spoiled_rows(out) == [True, False, True, True, True]
    assert relative_error(out[1], -exact_attention(q, k, v)[0][1]) < 0.03


def test_a_span_hook_that_falls_is_right_or_nan(reference):
    def there_and_back(batch, query):
        return 0, tn.where(query == 5, 300, tn.where(query == 9, 3, 130))

    q, k, v = qkv((1, 300), (1, 300))
    out = torch.empty_like(q)
    attention.bind(span=there_and_back)(q, k, v, out, torch.empty(1, 1, 300), 0.125)
    assert spoiled_rows(out[0]) == [query in (5, 9) for query in range(300)]
    assert relative_error(out[:, 10:], exact_attention(q[:, 10:], k[:, :130], v[:, :130])[0]) < 4e-3


def test_a_bias_that_lacks_a_query(reference):
    q, k, v = qkv((1, 4), (1, 4))
    out, bias = torch.empty_like(q), torch.zeros(1, 1, 4, 4)
    attention_biased(q, k, v, out, torch.empty(1, 1, 4), 0.125, bias=bias, first_query=1)
    assert spoiled_rows(out[0]) == [True, False, False, False]


NEW = dict(zip(("rotated_q", "new_k", "new_v"), qkv((2, 8), (2, 1)))) | {"used_k": ints([1, 2])}
ANGLES = dict.fromkeys(("cos", "sin"), torch.ones(9, 4, dtype=BF16))
IN_BOTH_PASSES = [
    ({"left": 2, "mask": "causal"}, 'mask="causal" would ignore left, right or chunk: leave mask out'),
    ({"right": 3, "mask": "causal"}, 'mask="causal" would ignore'),
    ({"chunk": 4, "mask": "causal"}, 'mask="causal" would ignore'),
    ({"right": 0, "mask": "none"}, 'mask="none" would ignore'),
    ({"chunk": -4}, "chunk must not be negative"),
    ({"cap": 3.0, "softcap": False}, "softcap=False would ignore cap"),
    ({"cap": math.nan}, "would ignore cap"),
    ({"softcap": True}, "softcap needs a cap"),
    ({"used_k": ints([1, 2]), "varlen": False}, "used_k would be ignored: it needs varlen=True"),
    ({"used_q": ints([1])}, "used_q must have an entry for each of q's sequences"),
    ({"cu_q": ints([0, 4, 8])}, "with cu_q, sequences lie end to end in a batch of one row"),
]
IN_THE_FORWARD_PASS = [
    ({"leftpad": ints([1, 2]), "varlen": False}, "leftpad would be ignored"),
    ({"pages": ints([[0], [1]]), "paged_kv": False}, "pages would be ignored"),
    ({"pages": ints([[0]])}, "q and pages must agree in batch"),
    ({"v_descale": torch.ones(2, 1)}, "v_descale would be ignored: it is for FP8"),
    (ANGLES, "cos would be ignored: it needs append_kv=True"),
    (NEW | {"append_kv": False}, "new_k would be ignored"),
    (NEW | {"new_v": None}, "new_k and new_v go together"),
    (NEW | {name: NEW[name][:1] for name in ("new_k", "new_v")}, "q and new_k must agree in batch"),
    (NEW | ANGLES | {"sin": None}, "cos and sin go together"),
    (NEW | dict.fromkeys(ANGLES, torch.ones(9, 40, dtype=BF16)), "at most half as many columns"),
    (NEW | {"rotary_at": ints([0, 0])}, "rotary_at would be ignored: it needs cos and sin"),
]


@pytest.mark.parametrize(("arguments", "message"), IN_BOTH_PASSES + IN_THE_FORWARD_PASS)
def test_the_kernel_refuses_what_it_would_ignore(reference, arguments, message):
    q, k, v = qkv((2, 8), (2, 8))
    with pytest.raises(tn.Error, match=message):
        attention(q, k, v, torch.empty_like(q), torch.empty(2, 1, 8), 0.125, **arguments)


@pytest.mark.parametrize(("arguments", "message"), IN_BOTH_PASSES)
def test_the_backward_kernel_refuses_what_it_would_ignore(reference, arguments, message):
    q, k, v = qkv((2, 8), (2, 8))
    results, sums = [torch.empty_like(q) for _ in "qkv"], torch.empty(2, 2, 1, 512)
    with pytest.raises(tn.Error, match=message):
        attention_backward(q, k, v, q, torch.zeros(2, 1, 8), q, *results, sums, 0.125, **arguments)
