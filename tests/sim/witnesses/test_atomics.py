"""Atomics. Triton writes `atom` even where it drops the result; the simulator runs `red` by the same code."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from witnesses.claims import case, witness
from witnesses.tiles import assert_equal, exact, integers

from turnout.dsl.errors import DeviceError

THREADS = 128


@triton.jit
def add(terms, total, size: tl.constexpr):
    index = tl.arange(0, size)
    tl.atomic_add(total + index, tl.load(terms + tl.program_id(0) * size + index), sem="relaxed")


def check_sum(card, dtype, width, blocks):
    """`width` is how many neighbours each thread has."""
    terms, total = integers(0, (blocks, THREADS * width), dtype), integers(1, THREADS * width, dtype)
    expected = exact(total) + exact(terms).sum(axis=0)
    card.run(add, terms, total, blocks=blocks, size=THREADS * width)
    assert_equal(total, expected)


@witness(
    case("atom.global.add.u32", dtype="i32", width=1),
    case("atom.global.add.f32", dtype="f32", width=1),
    case("atom.global.add.v2.f32", dtype="f32", width=2),
    case("atom.global.add.v4.f32", dtype="f32", width=4),
    case("atom.global.add.noftz.f16", dtype="f16", width=1),
    case("atom.global.add.noftz.f16x2", capability=80, dtype="f16", width=2),
    case("atom.global.add.noftz.bf16", dtype="bf16", width=1),
    case("atom.global.add.noftz.v2.bf16", dtype="bf16", width=2),
    case("atom.global.add.v4.f32", capability=120, dtype="f32", width=4),
    case("atom.global.add.noftz.v2.bf16", capability=120, dtype="bf16", width=2),
)
def test_blocks_add_to_one_total(card, dtype, width):
    check_sum(card, dtype, width, blocks=3)


def test_a_swapping_loop_that_starts_with_a_plain_load_races(plug_in):
    """That is how Triton adds bf16 on Ampere. A stale value only costs a trip, but Turnout's load is `volatile`."""
    unchecked = plug_in(80, checks_races=False)
    check_sum(unchecked, "bf16", width=1, blocks=3)
    assert "atom.global.cas.b32" in unchecked.forms

    with pytest.raises(DeviceError, match=r"ld\.global.* races with the atomic access at .*cas"):
        check_sum(plug_in(80), "bf16", width=1, blocks=3)


@triton.jit
def swap(cells, guesses, replacements, seen):
    index = tl.arange(0, 128)
    old = tl.atomic_cas(cells + index, tl.load(guesses + index), tl.load(replacements + index), sem="relaxed")
    tl.store(seen + index, old)


@witness(case("atom.global.cas.b16", dtype=torch.int16), case("atom.global.cas.b32", dtype=torch.int32))
def test_compare_and_swap(card, dtype):
    cells, guesses, replacements, seen = (integers(seed, THREADS, "i32").to(dtype) for seed in range(4))
    before = exact(cells)
    card.run(swap, cells, guesses, replacements, seen)
    assert_equal(seen, before)
    assert_equal(cells, np.where(before == exact(guesses), exact(replacements), before))
