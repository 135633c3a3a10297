"""The chunk scan with its rows cut in time, against the recurrence itself."""

import itertools
import math
import random

import pytest
import torch
from problems.mamba import ON_TENSOR_CORES, Maker, assert_near, check_chunk_scan, exact_chunk_scan

import turnout as tn
from turnout import ops
from turnout.kernels.mamba.chunk_scan import mamba_chunk_scan
from turnout.ops.mamba.cuts import count_cuts

make = Maker()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def slow_to_forget(batch, time, heads=1, p=64, n=128, maker=make):
    """So that every span's summary still counts at the row's end."""
    return maker.chunk_scan(batch, time, heads, p, 1, n) | {"A": -torch.linspace(0.02, 0.04, heads)}


def scanned(inputs, cuts):
    """The kernel's three results. They and its working memory start as junk."""
    x, starts = inputs["x"], inputs.get("cu_seqlens")
    batch, _, heads, p = x.shape

    def states(*count):
        return torch.full((*count, heads, p, inputs["B"].shape[3]), math.nan)

    results = {"out": torch.full_like(x, math.nan), "final": states(batch)}
    results |= {} if starts is None else {"ends": states(len(starts) - 1)}
    mamba_chunk_scan(
        **{name: inputs.get(name) for name in ("x", "dt", "A", "B", "C", "dt_bias", "seq_idx", "cu_seqlens")},
        **results,
        D=inputs["D"][:, None].expand(heads, p),
        initial=inputs.get("initial_states"),
        softplus=inputs["dt_softplus"],
        span_gains=states(batch, cuts),
        span_decays=torch.full((batch, cuts, heads), math.nan),
        cut_table=torch.full((batch, cuts, 4), 2**30, dtype=torch.int32),
    )
    return list(results.values())


def check(inputs, cuts):
    for got, want in zip(scanned(inputs, cuts), exact_chunk_scan(**inputs)):
        for got_row, want_row in zip(got, want, strict=True):  # each state by itself, since some are zeros
            if want_row.any():
                assert_near(got_row, want_row, got.dtype, ON_TENSOR_CORES[inputs["x"].dtype])
            else:
                assert not got_row.any()


@pytest.mark.parametrize(("time", "cuts"), [(330, 2), (70, 3), (0, 1)])
def test_rows_cut_into_spans_of_which_some_may_be_empty(backend, time, cuts):
    check(slow_to_forget(2, time) | {"initial_states": torch.randn(2, 1, 64, 128)}, cuts)


@pytest.mark.long
@pytest.mark.parametrize(("card", "n"), [("86", 128), ("86", 256), ("80", 256), ("120", 128)])
def test_the_schedules_of_cards_with_little_room(monkeypatch, card, n):
    monkeypatch.setenv("TURNOUT_ARCH", card)
    inputs = slow_to_forget(1, 1200, n=n)
    check(inputs, cuts=1)
    check_chunk_scan(make.chunk_scan(1, 70, 1, 64, 1, n, gated=True))


def test_long_spans_of_several_heads_and_tiles_of_channels(arch):
    check(slow_to_forget(1, 1100, heads=2, p=72), cuts=1)


def random_packing(seed):
    """Sequences that may be empty or leave tokens out, labels that may disagree with them, and any initial states."""
    rng = random.Random(seed)
    lengths = [rng.choice([0, 1, 30, 64, 128, 200]) for _ in range(rng.randrange(5))]
    starts = [*itertools.accumulate([rng.choice([0, 0, 70]), *lengths])]
    time = starts[-1] + rng.choice([0, 1, 70]) + (not starts[-1])
    changes = [rng.randrange(time) for _ in range(rng.randrange(3))] + [64 * rng.randrange(4)]
    changes += [start for start in starts if rng.random() < 0.5]
    labels = make.ints([[sum(change <= token for change in changes) for token in range(time)]])
    tables = {"seq_idx": labels, "cu_seqlens": make.ints(starts)}
    tables.pop(rng.choice(["seq_idx", "cu_seqlens", None, None]), None)
    states = rng.choice([1, max(len(lengths), 1)]) if "cu_seqlens" in tables else 1
    return time, tables, states, rng.randint(1, 6)


def check_random_packing(seed, p, n):
    time, tables, states, cuts = random_packing(seed)
    check(slow_to_forget(1, time, p=p, n=n) | tables | {"initial_states": torch.randn(states, 1, p, n)}, cuts)


@pytest.mark.parametrize("seed", [*range(10), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(10, 300))])
def test_any_packing_may_be_cut_anywhere(reference, seed):
    check_random_packing(seed, p=8, n=16)


def test_a_packed_row_is_cut_within_sequences_and_between_them(backend):
    inputs = slow_to_forget(1, 460) | make.packed([5, 0, 300, 64, 91])
    check(inputs | {"initial_states": torch.randn(5, 1, 64, 128)}, cuts=4)


def test_each_row_has_labels_of_its_own(reference):
    labels = make.ints([[0] * 200 + [1] * 130, [1] * 30 + [0] * 98 + [1] * 202])
    check(slow_to_forget(2, 330, p=8, n=16) | {"seq_idx": labels, "initial_states": torch.randn(2, 1, 8, 16)}, cuts=2)


@pytest.mark.parametrize("table", ["seq_idx", "cu_seqlens"])
@pytest.mark.parametrize("name", ["B", "dt"])
def test_a_nan_crosses_cuts_but_stays_in_its_sequence(reference, table, name):
    inputs = slow_to_forget(1, 384, p=8, n=16) | {table: make.packed([200, 184])[table]}
    want, final, _ = exact_chunk_scan(**inputs)
    inputs[name][0, [100, 199]] = math.nan
    out, state, *_ = scanned(inputs, cuts=2)
    assert out[0, 100:200].isnan().all()
    assert_near(out[:, 200:], want[:, 200:], torch.bfloat16, 6e-3)
    assert_near(state, final, torch.float32, 6e-3)


@pytest.mark.parametrize(
    "sizes", [{"x": 1e4, "dt": 100, "C": 1e-4}, {"x": 1e-3, "B": 1e-3, "dt": 1e-2, "C": 1e4}], ids=str
)
def test_summaries_outside_the_range_of_f16(backend, sizes):
    inputs = slow_to_forget(1, 140, n=64, maker=Maker(torch.float16))
    inputs |= {"dt": torch.rand(1, 140, 1).half(), "dt_softplus": False, "A": torch.tensor([-0.02 / sizes["dt"]])}
    inputs |= {name: inputs[name] * size for name, size in sizes.items()}
    inputs["dt_bias"].zero_(), inputs["D"].zero_()
    check(inputs, cuts=2)


def test_the_function_cuts_a_long_row_and_gives_the_same_bits_every_time(reference):
    inputs = slow_to_forget(1, 1100, p=8, n=16)
    assert count_cuts(1, 1100, 1, 8, 0, 132) > 0
    first, _ = check_chunk_scan(inputs)
    assert all(torch.equal(first, ops.mamba_chunk_scan_combined(**inputs, chunk_size=64)) for _ in range(3))
    check_chunk_scan(inputs | make.packed([900, 200]))


@pytest.mark.parametrize("heads", [24, 32, 48, 64, 80, 128])
@pytest.mark.parametrize("time", [4096, 8192, 32768])
def test_one_sequence_of_a_model_s_heads_fills_an_h100(heads, time):
    blocks = heads * (count_cuts(1, time, heads, 64, 0, 132) + 1)
    assert blocks / (132 * math.ceil(blocks / 132)) >= 0.85


@pytest.mark.parametrize(("batch", "time", "heads"), [(1, 32768, 128), (4, 8192, 64), (64, 8192, 24), (1, 2048, 80)])
def test_a_full_card_or_a_short_row_is_not_cut(batch, time, heads):
    assert count_cuts(batch, time, heads, 64, 0, 132) == 0


@pytest.mark.parametrize(
    ("given", "cuts", "message"),
    [
        (["span_gains"], 2, "span_gains and span_decays must be given together"),
        (["span_gains", "span_decays", "seq_idx"], 2, "span_gains needs cut_table"),
        (["span_gains", "span_decays"], 129, "at most 128 cuts"),
    ],
)
def test_working_memory_that_will_not_do_is_refused(reference, given, cuts, message):
    x, dt, A, B, C, *_ = make.chunk_scan(1, 8, 1, 8, 1, 16).values()
    tensors = {"span_gains": torch.empty(1, cuts, 1, 8, 16), "span_decays": torch.empty(1, cuts, 1)}
    tensors |= {"seq_idx": make.ints([[0] * 8])}
    with pytest.raises(tn.Error, match=message):
        mamba_chunk_scan(x, dt, A, B, C, torch.empty_like(x), **{name: tensors[name] for name in given})
