"""With `num_splits=0`, the host bounds the splits by shapes, and the card chooses each sequence's from its length."""

import itertools
import math

import pytest
import torch
from oracles import assert_attention, exact_attention, relative_error
from problems.attention import ints

import turnout as tn
from turnout import ops
from turnout.kernels.attention import attention
from turnout.ops.attention.splits import best_splits, most_splits
from turnout.tools.profile import profiling

D = 128


def randn(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape))).bfloat16()


@pytest.mark.parametrize("batch", [1, 2, 5, 16, 17, 20, 33, 64])
@pytest.mark.parametrize("keys", [32768, 131072])
def test_automatic_splits_keep_an_h100_busy(batch, keys):
    items = 8 * batch * best_splits(8 * batch, keys // 128, 132)
    assert items / (math.ceil(items / 132) * 132) > 0.9


def test_automatic_splits_leave_short_keys_and_full_cards_alone():
    assert [
        best_splits(8, 1, 132),
        best_splits(8, 0, 132),
        best_splits(132, 999, 132),
        best_splits(9999, 999, 132),
    ] == [1] * 4


def test_any_one_sequence_may_fill_the_card_unless_its_room_is_small():
    assert most_splits(items=2048, items_of_one=8, blocks=1024, at_once=132) * 8 >= 132
    assert most_splits(items=2048, items_of_one=8, blocks=16, at_once=132) == 1


def by_hand(lengths, at_once, most=6, table_shape=None):
    """Decodes on the kernel itself, over working memory of NaN. Gives the table, and which parts were written."""
    batch = len(lengths)
    q, (k, v) = randn(batch, 1, 4, D), randn(2, batch, max(lengths), 1, D)
    out, lse = torch.empty_like(q), torch.empty(batch, 4, 1)
    parts, part_lse = torch.full((most, *q.shape), math.nan), torch.full((most, *q.shape[:-1]), math.nan)
    table = torch.zeros(table_shape or (3, batch + 1), dtype=torch.int32)
    memory = {"parts": parts, "part_lse": part_lse, "split_table": table}
    attention(q, k, v, out, lse, D**-0.5, used_k=ints(lengths), at_once=at_once, **memory)
    for b, n in enumerate(lengths):
        assert_attention(out[b, None], lse[b, None], q[b, None], k[b, None, :n], v[b, None, :n])
    return table[:, :-1].tolist(), parts.isfinite().flatten(2).any(2).sum(0).tolist()


@pytest.mark.parametrize("backend", ["reference", "90", pytest.param("80", marks=pytest.mark.long)], indirect=True)
def test_a_long_sequence_takes_more_parts_and_unused_ones_are_not_touched(backend):
    (first_pieces, sequences, parts), written = by_hand([100, 1536, 0, 768], at_once=8)
    long, half = (5, 3) if backend == "80" else (4, 2)  # Its blocks have 64 keys, and not 128.
    assert (sequences, parts, written) == ([1, 3, 0, 2], [1, long, 1, half], [0, long, 0, half])
    assert first_pieces == [0, long, long + half, long + half + 1]


@pytest.mark.long
def test_the_table_lists_every_sequence_of_a_large_batch(reference):
    lengths = [1 + 7 * b % 200 for b in range(139)] + [1024]
    (first_pieces, sequences, parts), _ = by_hand(lengths, at_once=132)
    assert sorted(sequences) == list(range(140)) and parts[-1] > 1
    assert first_pieces == [0, *itertools.accumulate(parts[b] for b in sequences[:-1])]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"at_once": 0}, "needs at_once above 0"), ({"at_once": 8, "table_shape": (3, 2)}, r"\(3, batch \+ 1\)")],
)
def test_a_table_that_cannot_serve_is_refused(reference, options, message):
    with pytest.raises(tn.ArgumentError, match=message):
        by_hand([5, 9], **options)


OTHER_OPTIONS = [
    pytest.param(each, marks=pytest.mark.long) for each in ({"window_size": (600, 0)}, {"pack_gqa": False})
]


@pytest.mark.parametrize("options", [{}, *OTHER_OPTIONS], ids=str)
def test_a_chunk_of_prefill_among_decodings(reference, options):
    queries, keys = [1, 0, 25, 1], [1000, 40, 600, 3]
    starts = [0, *itertools.accumulate(queries)]
    q, (k, v) = randn(starts[-1], 3, D), randn(2, 4, 1024, 1, D)
    tables = {"cu_seqlens_q": ints(starts), "cache_seqlens": ints(keys), "causal": True}
    out, lse, parts, levels = ops.flash_attn_with_kvcache(q, k, v, return_softmax_lse=True, **tables, **options)
    masks = {"causal": True, "window_size": options.get("window_size", (-1, -1))}
    for b, n in enumerate(keys):
        own = slice(*starts[b : b + 2])
        assert_attention(out[None, own], lse[None, :, own], q[None, own], k[b, None, :n], v[b, None, :n], **masks)

    taken = levels.isfinite().sum(0)[0]
    assert taken[0] > 1 and taken[-1] == 1
    merged, _ = ops.flash_attn_combine(parts[:, None].transpose(2, 3), levels[:, None].mT, out_dtype=q.dtype)
    assert torch.equal(merged[0], out)
    assert torch.equal(ops.flash_attn_with_kvcache(q, k, v, **tables, **options), out)


@pytest.mark.long
def test_one_long_sequence_among_short_ones_keeps_an_h100_busy():
    lengths = [32768] + [256] * 7
    q, (k, v) = randn(8, 1, 32, D), torch.empty(2, 8, 32768, 8, D, dtype=torch.bfloat16)
    with profiling("h100") as launches:
        ops.flash_attn_with_kvcache(q, k, v, cache_seqlens=ints(lengths))
    assert max(launches, key=lambda launch: launch.bound_us).busy > 0.85
    assert sum(launch.bytes for launch in launches) < 1.1 * sum(lengths) * 2 * k[0, 0].nbytes


def test_a_repeated_call_follows_lengths_that_change_in_place():
    """As in a CUDA graph, the launches stay the same. A length that cannot be true spoils only its own sequence."""
    q, (k, v), lengths = randn(3, 1, 4, D), randn(2, 3, 1024, 1, D), ints([0, 0, 0])
    for now in ([1000, 3, 200], [5, 700, 130], [-1, 600, 2000]):
        out = ops.flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths.copy_(ints(now)))
        for b, n in enumerate(now):
            if 0 <= n <= 1024:
                want, _ = exact_attention(q[b, None], k[b, None, :n], v[b, None, :n])
                assert relative_error(out[b, None], want) < 0.01
            else:
                assert out[b].isnan().all()
