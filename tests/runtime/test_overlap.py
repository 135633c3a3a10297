"""A tensor that a kernel writes shares no byte with another argument, or with itself."""

import itertools
from types import SimpleNamespace
from typing import Annotated

import numpy as np
import pytest
import torch
from bundles.samples import affine, product
from numpy.lib.stride_tricks import as_strided

import turnout as tn
from turnout.kernels.gemm import gemm
from turnout.runtime import overlap

ANY = tn.Strides(unit=None)


@tn.kernel
def fill(
    x: Annotated[tn.InOut, tn.f16, "a", "b", "c", ANY],
    y: Annotated[tn.Out, tn.f32, "d", "e", "f", ANY],
    *,
    both: bool = False,
):
    for _ in tn.tiles(1):
        tn.store(y[0, 0, 0], 1.0)
        if both:
            tn.store(x[0, 0, 0], tn.load(x[0, 0, 0]))


def exported(tensor):
    return SimpleNamespace(__dlpack__=tensor.__dlpack__, __dlpack_device__=tensor.__dlpack_device__)


LIBRARIES = {"torch": lambda tensor: tensor, "numpy": torch.Tensor.numpy, "dlpack": exported}


@pytest.mark.parametrize("library", LIBRARIES.values(), ids=LIBRARIES)
def test_an_overlap_is_refused_before_anything_is_written_even_after_calls_like_it(library, backend):
    memory = torch.full((12, 8), 3.0)
    for warm_calls in (0, 3):
        for _ in range(warm_calls):
            affine(library(memory[:4]), library(memory[8:]))
        for first in (0, 3):
            with pytest.raises(tn.Error, match=r"^affine: y is written to, but it overlaps x in memory\. Give y"):
                affine(library(memory[:4]), library(memory[first : first + 4]))
    assert (memory[:8] == 3).all() and (memory[8:] == 7).all()


def test_keywords_in_another_order_and_a_mixture_of_libraries(reference):
    memory = torch.zeros(8, 8)
    for _ in range(3):
        affine(y=memory[4:], x=memory[:4])
    for x in (memory[:4], memory[:4].numpy()):
        with pytest.raises(tn.Error, match="y is written to, but it overlaps x"):
            affine(y=memory[1:5], x=x)


def test_a_product_cannot_replace_its_operand(reference):
    a, b = torch.ones(8, 16).half(), torch.ones(16, 16).half()
    with pytest.raises(tn.Error, match="gemm: c is written to, but it overlaps a"):
        gemm(a, b, a)


def test_views_that_interleave_pass_and_inputs_may_overlap(backend):
    kv = torch.full((5, 2, 8), 3.0)
    affine(kv[:, 0], kv[:, 1])
    assert (kv[:, 0] == 3).all() and (kv[:, 1] == 7).all()
    columns = torch.ones(8, 24).half()
    product(columns[:, :8], columns[:, :8], columns[:, 8:16])
    assert (columns[:, 8:16] == 8).all()


def test_a_tensor_that_may_be_written_counts_only_in_a_variant_that_writes_it(reference):
    x, y = torch.zeros(1, 1, 2).half().expand(2, 2, 2), torch.zeros(1, 1, 1)
    fill(x, y)
    assert y == 1
    with pytest.raises(tn.Error, match="elements overlap"):
        fill(x, y, both=True)


def bytes_of(array):
    offsets = np.tensordot(array.strides, np.indices(array.shape), 1).ravel()
    return [array.ctypes.data + offset + byte for offset in offsets for byte in range(array.itemsize)]


def test_random_views_are_refused_just_when_a_list_of_their_bytes_shows_an_overlap(reference):
    random, memory, outcomes = np.random.default_rng(0), np.zeros(256, np.float32), set()

    def view(dtype, least_stride):
        start = memory.view(dtype)[random.integers(8) :]
        return as_strided(start, random.integers(1, 4, 3), random.integers(least_stride, 12, 3) * start.itemsize)

    for _ in range(300):
        x, y = view(np.float16, 0), view(np.float32, 1)
        read, written = bytes_of(x), bytes_of(y)
        if len(set(written)) < len(written):
            outcome = "its elements overlap"
        elif set(read) & set(written):
            outcome = "it overlaps x"
        else:
            fill(x, y)
            outcomes.add("interleaved" if min(read) < max(written) and min(written) < max(read) else "apart")
            continue
        with pytest.raises(tn.Error, match=outcome):
            fill(x, y)
        outcomes.add(outcome)
    assert len(outcomes) == 4


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_views_of_a_huge_buffer_are_told_apart(order):
    """A packed (tokens, 3, heads, d) of 2^36 bytes. No memory is needed to reason about it."""
    extents, strides = np.array([2**21, 40, 128])[list(order)], np.array([3 * 40 * 256, 256, 2])[list(order)]
    part = overlap._Footprint(tuple(extents.tolist()), tuple(strides.tolist()), 2)
    assert not overlap._overlaps_itself(part)
    assert [overlap._overlap(part, part, heads * 256) for heads in (39, 40, 80, 81)] == [True, False, False, True]
