"""Attention's backward kernel with a second head size, dropout and the user's functions."""

import math
from typing import Annotated

import pytest
import torch
from problems.attention_backward import Backward
from problems.gradients import randn

import turnout as tn
from turnout.kernels.attention.backward import attention_backward
from turnout.ops.attention.working_memory import working_memory

ANY = tn.Strides(unit=None)
Bias = Annotated[tn.In, tn.bf16, "bias_rows", "bias_heads", "seq_q", "seq_k", ANY]
BiasGradient = Annotated[tn.InOut, tn.f32, "a", "b", "c", "e", ANY]
Table = Annotated[tn.In, tn.f32, "heads", "distances", ANY]
TableGradient = Annotated[tn.InOut, tn.f32, "heads", "distances", ANY]
Edges = Annotated[tn.In, tn.i32, "positions", ANY]

BOTH_WALKS = pytest.mark.parametrize("dq", [{}, {"dq_sum": None}], ids=["one walk", "two walks"])


def add_bias(score, batch, head, query, key, *, bias: Bias):
    rows, heads, seq_q, seq_k = bias.shape
    entry = bias[tn.minimum(batch, rows - 1), tn.minimum(head, heads - 1), query - (seq_k - seq_q), key]
    return score + tn.load(entry, fill=math.nan)


def learn_bias(*, bias: Bias, dbias: BiasGradient):
    return [(bias, dbias)]


def by_distance(score, batch, head, query, key, *, table: Table):
    """Its slope is not constant, and it is NaN for the keys that a causal mask hides."""
    entry = tn.load(table[head, tn.minimum(abs(query - key), table.shape[1] - 1)])
    return score * entry / tn.sqrt(tn.sqrt((query - key + 1).to(tn.f32)))


def learn_table(*, table: Table, dtable: TableGradient):
    return [(table, dtable)]


def between(batch, query, *, firsts: Edges, ends: Edges):
    return tn.load(firsts[query]), tn.load(ends[query])


def dilated(batch, head, query, key):
    return (query + key + head + batch) % 3 != 0


with_bias = attention_backward.bind(score=add_bias, learned=learn_bias)
with_table = attention_backward.bind(score=by_distance, learned=learn_table)
with_span = attention_backward.bind(span=between)
with_visible = attention_backward.bind(visible=dilated)


def check_bias(bias, keywords=None, **options):
    problem = Backward(change=lambda scores, *place: scores + place[-1], learned=[bias], **options)
    dbias = torch.zeros(bias.shape)
    problem.check([*problem.run(with_bias, bias=bias, dbias=dbias, **keywords or {}), dbias])


def check_table(keywords=None, **options):
    def change(scores, batch, head, query, key, table):
        distance = (query - key).clamp_min(0)
        return scores * table[head, distance.clamp_max(19)] / (distance + 1) ** 0.25

    (table,) = randn((2, 20), dtype=torch.float32, mean=1)
    problem, dtable = Backward(change=change, learned=[table], causal=True, **options), torch.zeros(2, 20)
    problem.check([*problem.run(with_table, table=table, dtable=dtable, **keywords or {}), dtable])


def spanned(firsts, ends, **options):
    def change(scores, batch, head, query, key):
        query = query.clamp_min(0)
        return scores.masked_fill((key < firsts[query]) | (key >= ends[query]), -math.inf)

    return Backward(change=change, **options), {"firsts": firsts.int(), "ends": ends.int()}


def documents(*lengths):
    """For each token, where its document starts and ends."""
    lengths = torch.tensor(lengths)
    ends = lengths.cumsum(0)
    return (ends - lengths).repeat_interleave(lengths), ends.repeat_interleave(lengths)


@pytest.mark.parametrize("sizes", [(192, 128), (64, 256), (512, 512), (64, 512), (72, 200)], ids=str)
def test_values_with_a_head_size_of_their_own(reference, sizes):
    problem = Backward((70, 140), sizes, causal=True)
    problem.check(problem.run(memory={"deterministic": sizes[0] == 64}))


def test_a_head_of_512_cannot_add_to_dq(reference):
    with pytest.raises(tn.Error, match="a head size above 256 needs deterministic=True"):
        Backward((8, 8), (512, 512)).run(deterministic=False)


@BOTH_WALKS
@pytest.mark.parametrize("options", [{"dropout_p": 0.3}, {"dropout_p": 0.02, "cap": 2.0, "causal": True}], ids=str)
def test_dropout(reference, options, dq):
    problem = Backward(batch=2, **options)
    problem.check(problem.run(**dq))


@pytest.mark.parametrize(("shape", "dq"), [((2, 2), {}), ((1, 2), {"dq_sum": None}), ((2, 1), {})], ids=str)
def test_a_bias_gets_a_gradient_of_its_own_shape(reference, shape, dq):
    (bias,) = randn((*shape, 70, 140), dtype=torch.bfloat16, seed=1)
    bias[..., 3, :] = bias[..., 130:] = -math.inf
    check_bias(bias, dq, batch=2, lengths=(70, 140))


@pytest.mark.parametrize(("least", "dq"), [(-1e20, {}), (torch.finfo(torch.bfloat16).min, {"dq_sum": None})], ids=str)
def test_a_row_that_a_finite_bias_hides_altogether_has_even_weights(reference, least, dq):
    bias = torch.zeros(1, 2, 70, 140, dtype=torch.bfloat16)
    bias[:, 1, 66] = bias[..., :9] = least
    check_bias(bias, dq, lengths=(70, 140), causal=True)


def test_a_bias_with_a_cap_and_dropout_at_heads_of_512(reference):
    (bias,) = randn((1, 2, 40, 70), dtype=torch.bfloat16, seed=1)
    check_bias(bias, lengths=(40, 70), sizes=(512, 512), cap=2.0, dropout_p=0.2)


@BOTH_WALKS
def test_a_table_by_distance_that_scales_the_scores(reference, dq):
    check_table(dq, cap=3.0)


def test_a_gradient_of_another_shape_is_refused(reference):
    with pytest.raises(tn.ArgumentError, match="must have the shape of its tensor"):
        Backward((8, 8)).run(with_bias, bias=torch.zeros(1, 1, 8, 8).bfloat16(), dbias=torch.zeros(1, 2, 8, 8))


@pytest.mark.parametrize(
    ("seq_q", "causal", "memory"),
    [(560, False, {"has_span": True}), (500, True, {"has_span": True, "deterministic": True}), (500, False, {})],
    ids=["with its table", "in two walks", "with no table"],
)
def test_a_span(reference, seq_q, causal, memory):
    problem, tables = spanned(*documents(100, 3, 420, 37), lengths=(seq_q, 560), heads=(1, 1), causal=causal)
    problem.check(problem.run(with_span, memory, **tables))


def assert_the_first_queries_meet_no_later_key(problem, kernel, memory, tables):
    """A NaN in their dout would spoil any tile of keys that met them, even under a mask."""
    clean = problem.run(kernel, memory, **tables)
    problem.dout[:, :128] = math.nan
    for got, want in zip(problem.run(kernel, memory, **tables), clean):
        assert torch.equal(got[:, 128:], want[:, 128:])


def test_a_span_skips_the_blocks_that_it_hides(reference):
    problem, tables = spanned(*documents(128, 128), lengths=(256, 256), heads=(1, 1))
    assert_the_first_queries_meet_no_later_key(problem, with_span, {"has_span": True}, tables)


def test_packed_sequences_each_count_from_their_own_start(reference):
    def change(scores, batch, head, query, key):
        return (scores + (key - query) / 64).masked_fill(key < query - 150, -math.inf)

    def recent(batch, query):
        return query - 150, 2**30

    kernel = attention_backward.bind(score=lambda score, b, h, query, key: score + (key - query) / 64, span=recent)
    problems = [Backward(lengths, heads=(1, 1), change=change) for lengths in ((5, 40), (290, 300))]
    by_problem = [(*each.inputs, *each.saved(), each.dout) for each in problems]
    q, k, v, out, lse, dout = (torch.cat(parts, 2 if parts[0].dim() == 3 else 1) for parts in zip(*by_problem))
    starts = {"cu_q": torch.tensor([0, 5, 295]).int(), "cu_k": torch.tensor([0, 40, 340]).int()}
    dq, dk, dv = map(torch.empty_like, (q, k, v))
    kernel(q, k, v, out, lse, dout, dq, dk, dv, scale=0.25, **starts, **working_memory(q, k, **starts, has_span=True))
    for problem, *found in zip(problems, dq.split([5, 290], 1), dk.split([40, 300], 1), dv.split([40, 300], 1)):
        problem.check(found)


def test_a_span_with_a_query_that_sees_nothing_among_those_that_see_all(reference):
    firsts, ends = documents(256)
    ends[100] = 0
    problem, tables = spanned(firsts, ends, lengths=(256, 256), heads=(1, 1))
    problem.check(problem.run(with_span, {"has_span": True}, **tables))


@BOTH_WALKS
def test_a_mask_that_is_no_interval(reference, dq):
    def change(scores, *place):
        return scores.masked_fill(~dilated(*place), -math.inf)

    problem = Backward(batch=2, causal=True, change=change)
    problem.check(problem.run(with_visible, **dq))


HIDDEN, PARTIAL, WHOLE = range(3)


def block_masked(kinds, size=128, **options):
    """`kinds` is (1, heads, blocks of queries, blocks of keys). `dilated` masks the partial blocks, and only those."""
    tables = {"mask_block_q": size, "mask_block_k": size}
    for name, by_row in (("kv", kinds), ("q", kinds.mT)):
        for prefix, kind in (("", PARTIAL), ("full_", WHOLE)):
            tables[f"{prefix}{name}_num_blocks"] = (by_row == kind).sum(-1).int()
            tables[f"{prefix}{name}_indices"] = (by_row != kind).int().argsort(stable=True).int()

    def change(scores, batch, head, query, key):
        seq_q, seq_k = scores.shape[-2:]
        kind = kinds[0, head, (query - seq_k + seq_q) // size, key // size]
        is_visible = (kind == WHOLE) | (kind == PARTIAL) & dilated(batch, head, query, key)
        return scores.masked_fill(~is_visible, -math.inf)

    return Backward(change=change, **options), tables


KINDS = torch.tensor([[[[WHOLE, HIDDEN, PARTIAL], [PARTIAL, WHOLE, WHOLE]], [[HIDDEN] * 3, [WHOLE, HIDDEN, PARTIAL]]]])


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(("lengths", "size", "causal"), [((140, 300), 128, True), ((384, 520), 256, False)], ids=str)
def test_a_block_mask(reference, lengths, size, causal, deterministic):
    problem, tables = block_masked(KINDS, size, lengths=lengths, causal=causal)
    problem.check(problem.run(with_visible, {"is_sparse": True, "deterministic": deterministic}, **tables))


def test_a_block_mask_s_hidden_blocks_are_never_read(reference):
    problem, tables = block_masked(
        torch.tensor([[[[WHOLE, HIDDEN], [HIDDEN, PARTIAL]]]]), lengths=(256, 256), heads=(1, 1)
    )
    assert_the_first_queries_meet_no_later_key(problem, with_visible, {"is_sparse": True}, tables)


@pytest.mark.parametrize(
    ("left_out", "message"),
    [("q_indices", "sparse needs q_num_blocks and q_indices"), ("full_q_indices", "must be given together")],
)
def test_a_block_mask_that_lacks_a_table_is_refused(reference, left_out, message):
    problem, tables = block_masked(KINDS, lengths=(140, 300))
    with pytest.raises(tn.ArgumentError, match=message):
        problem.run(with_visible, {"is_sparse": True}, **tables | {left_out: None})


def check_plain(memory=None, **options):
    problem = Backward(**options)
    problem.check(problem.run(memory=memory))


def check_span():
    problem, tables = spanned(*documents(70, 230), lengths=(300, 300), sizes=(64, 64), heads=(1, 1))
    problem.check(problem.run(with_span, {"has_span": True}, **tables))


def check_block_mask(deterministic=False):
    problem, tables = block_masked(KINDS, lengths=(140, 300), sizes=(128, 128))
    problem.check(problem.run(with_visible, {"is_sparse": True, "deterministic": deterministic}, **tables))


def check_bias_with_a_hidden_row():
    (bias,) = randn((1, 1, 70, 140), dtype=torch.bfloat16, seed=1)
    bias[..., 66, :] = -1e20
    check_bias(bias, lengths=(70, 140), sizes=(64, 64))


COMPILED = {
    "192 with 128": lambda: check_plain(sizes=(192, 128), causal=True),
    "64 with 256": lambda: check_plain({"deterministic": True}, sizes=(64, 256), dtype=torch.float16),
    "512": lambda: check_plain(sizes=(512, 512), lengths=(70, 100), causal=True),
    "dropout": lambda: check_plain(sizes=(128, 128), dropout_p=0.1, causal=True),
    "dropout at 256, in two walks": lambda: check_plain(
        {"deterministic": True, "has_span": True}, sizes=(256, 256), lengths=(70, 100), dropout_p=0.01
    ),
    "bias": check_bias_with_a_hidden_row,
    "table": lambda: check_table(sizes=(96, 96), lengths=(70, 140)),
    "span": check_span,
    "block mask": check_block_mask,
    "block mask, in two walks": lambda: check_block_mask(deterministic=True),
}
BY_DEFAULT = [("90", "192 with 128")]
LONG = [
    *(("90", name) for name in COMPILED if ("90", name) not in BY_DEFAULT),
    *(("80", name) for name in ("dropout", "bias", "block mask")),
    *(("86", name) for name in ("512", "64 with 256", "table")),
    *(("120", name) for name in ("192 with 128", "512")),
]


@pytest.mark.parametrize(
    ("capability", "name"), BY_DEFAULT + [pytest.param(*row, marks=pytest.mark.long) for row in LONG]
)
def test_compiled(monkeypatch, capability, name):
    monkeypatch.setenv("TURNOUT_ARCH", capability)
    COMPILED[name]()
