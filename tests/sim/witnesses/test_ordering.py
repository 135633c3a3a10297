"""Blocks that hand data to each other, with the releases and acquires that Triton writes for its atomics."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from witnesses.claims import case, witness
from witnesses.tiles import assert_equal, exact, integers, zeros

from turnout.dsl.errors import DeviceError

BLOCKS, WIDTH = 5, 128
UNORDERED = "races with .* by another block"


@triton.jit
def add_under_a_lock(terms, total, lock, taking: tl.constexpr, leaving: tl.constexpr):
    index = tl.arange(0, 128)
    term = tl.load(terms + tl.program_id(0) * 128 + index)
    while tl.atomic_cas(lock, 0, 1, sem=taking) != 0:
        tl.debug_barrier()  # Every warp must have read the last answer before the next one replaces it.
    tl.store(total + index, tl.load(total + index) + term)
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0, sem=leaving)


def check_lock(card, taking, leaving):
    terms, total = integers(0, (BLOCKS, WIDTH), "f32"), zeros(WIDTH, "f32")
    card.run(add_under_a_lock, terms, total, zeros(1, "i32"), blocks=BLOCKS, taking=taking, leaving=leaving)
    assert_equal(total, exact(terms).sum(axis=0))


@witness(
    case("atom.global.acq_rel.cas.b32", "atom.global.acq_rel.exch.b32", taking="acq_rel", leaving="acq_rel"),
    case("atom.global.acquire.cas.b32", "atom.global.release.exch.b32", taking="acquire", leaving="release"),
)
def test_a_lock(card, taking, leaving):
    check_lock(card, taking, leaving)


@pytest.mark.parametrize(("taking", "leaving"), [("relaxed", "release"), ("acquire", "relaxed")])
def test_a_relaxed_lock_races(plug_in, taking, leaving):
    with pytest.raises(DeviceError, match=UNORDERED):
        check_lock(plug_in(), taking, leaving)


@triton.jit
def running_sums(terms, sums, flags, tickets, back: tl.constexpr):
    """Each block draws a row, and adds to it the sum of the row before. It waits for the row that is `back` before."""
    index = tl.arange(0, 128)
    row = tl.atomic_add(tickets, 1, sem="relaxed")
    total = tl.load(terms + row * 128 + index)
    if row > 0:
        tl.debug_barrier()
        while tl.atomic_add(flags + tl.maximum(row - back, 0), 0, sem="acquire") == 0:
            tl.debug_barrier()
        total += tl.load(sums + (row - 1) * 128 + index)
    tl.store(sums + row * 128 + index, total)
    tl.debug_barrier()
    tl.atomic_add(flags + row, 1, sem="release")


def check_chain(card, back):
    terms, sums = integers(0, (BLOCKS, WIDTH), "f32"), zeros((BLOCKS, WIDTH), "f32")
    card.run(running_sums, terms, sums, zeros(BLOCKS, "i32"), zeros(1, "i32"), blocks=BLOCKS, back=back)
    assert_equal(sums, exact(terms).cumsum(axis=0))


@witness(case("atom.global.release.add.u32", "ld.global.acquire.b32", capability=80))
def test_a_chain_of_flags(card):
    check_chain(card, back=1)


@pytest.mark.parametrize(
    ("back", "fault"), [(2, UNORDERED), (0, r"deadlock.*acquire.* of `flags` to change from 0")], ids=["early", "own"]
)
def test_a_wait_for_the_wrong_flag(plug_in, back, fault):
    with pytest.raises(DeviceError, match=fault):
        check_chain(plug_in(), back)


@triton.jit
def update(cells, operands, seen):
    index = tl.arange(0, 128)
    operand = tl.load(operands + index)
    tl.store(seen + index, tl.atomic_add(cells + index, operand, sem="relaxed"))
    tl.store(seen + 128 + index, tl.atomic_max(cells + 128 + index, operand, sem="relaxed"))
    tl.store(seen + 256 + index, tl.atomic_min(cells + 256 + index, operand, sem="relaxed"))
    tl.store(seen + 384 + index, tl.atomic_xchg(cells + 384 + index, operand, sem="relaxed"))


@witness(
    case("atom.global.max.s32", "atom.global.min.s32", "atom.global.exch.b32", dtype="int32"),
    case("atom.global.max.u32", "atom.global.min.u32", dtype="uint32"),
    case("atom.global.add.u64", "atom.global.max.s64", "atom.global.min.s64", "atom.global.exch.b64", dtype="int64"),
)
def test_integers_of_each_width_and_sign(card, dtype):
    limits = np.iinfo(dtype)
    values = np.random.default_rng(0).integers(limits.min, limits.max, (5, WIDTH), dtype)
    before, operands = values[:4], values[4]
    cells, seen = before.copy(), np.zeros_like(before)
    card.run(update, *map(torch.from_numpy, (cells, operands, seen)))
    np.testing.assert_array_equal(seen, before)
    after = [before[0] + operands, np.maximum(before[1], operands), np.minimum(before[2], operands), operands]
    np.testing.assert_array_equal(cells, after)
