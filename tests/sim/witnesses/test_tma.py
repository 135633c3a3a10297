"""TMA's loads, stores and reductions.

Each kernel has TMA on one side of shared memory and ordinary accesses on the other, so a mistake cannot cancel. Triton
picks the swizzle from the box: the widest that its rows allow.
"""

import math

import numpy as np
import triton
import triton.language as tl
from triton.tools import ragged_tma
from triton.tools.tensor_descriptor import TensorDescriptor
from witnesses.claims import case, witness
from witnesses.tiles import assert_equal, distinct, exact, integers

# The element type, the box and the swizzle that it gets.
BOXES = [
    ("f32", (128,), 0),
    ("f16", (4, 32), 0),  # too few rows to swizzle
    ("bf16", (16, 16), 32),
    ("f16", (16, 32), 64),
    ("bf16", (16, 64), 128),
    ("f16", (16, 128), 128),  # in two panels
    ("e4m3", (16, 32), 32),
    ("e4m3", (16, 128), 128),
    ("f32", (16, 32), 128),
    ("i32", (16, 16), 64),
    ("f16", (2, 8, 64), 128),
    ("bf16", (2, 4, 8, 32), 64),
    ("f16", (2, 2, 2, 8, 16), 32),
]
ADDABLE_BOXES = [(dtype, box, swizzle) for dtype, box, swizzle in BOXES if dtype != "e4m3"]
LOADING = [
    "mbarrier.init.shared.b64",
    "mbarrier.arrive.expect_tx.shared.b64",
    "mbarrier.try_wait.parity.shared.b64",
]
STORING = ["fence.proxy.async.shared", "cp.async.bulk.commit_group", "cp.async.bulk.wait_group.read"]


def box_cases(kind, boxes, *claims):
    for dtype, box, swizzle in boxes:
        modes = (f"{len(box)}d", dtype, f"swizzle {swizzle}")
        yield case(*(f"{kind}, {mode}" for mode in modes), *claims, dtype=dtype, box=box)
    yield case(f"{kind}, 2d", *claims, capability=120, dtype="bf16", box=(16, 64))


def around(box):
    """The shape of the memory that a tensor is cut from, so that what lies past its edges is there to be misused."""
    return tuple(2 * extent for extent in box)


def cut(memory, box, width):
    """A tensor with rows of this width. A box that starts at 1 in each outer dimension overhangs its last row."""
    rows = [extent - 1 for extent in box[-2:-1]]
    outer = [extent + 1 for extent in box[:-2]]
    return memory[tuple(slice(extent) for extent in (*outer, *rows, width))]


def corner_at(column, box):
    return (*[1] * (len(box) - 1), column)


def overlap(tensor, corner, box):
    """The elements that a tensor and a box share: as an index into the first, and as one into the second."""
    in_tensor = [slice(max(at, 0), min(at + size, extent)) for extent, at, size in zip(tensor.shape, corner, box)]
    in_box = [slice(part.start - at, part.stop - at) for part, at in zip(in_tensor, corner)]
    return tuple(in_tensor), tuple(in_box)


@triton.jit
def load_box(tensor, corner, target, size: tl.constexpr):
    tl.store(target + tl.arange(0, size), tensor.load(corner).reshape(size))


@witness(*box_cases("TMA load", BOXES, *LOADING))
def test_a_load_fills_with_zeros(card, dtype, box):
    """The box starts 16 bytes before a row, and ends three elements after it."""
    memory, target = distinct(0, around(box), dtype), distinct(1, box, dtype)
    margin = 16 // memory.element_size()
    tensor, corner = cut(memory, box, box[-1] - margin - 3), corner_at(-margin, box)

    expected = np.zeros(box)
    in_tensor, in_box = overlap(tensor, corner, box)
    expected[in_box] = exact(tensor)[in_tensor]

    card.run(load_box, TensorDescriptor.from_tensor(tensor, list(box)), corner, target, size=math.prod(box))
    assert_equal(target, expected)


@triton.jit
def store_box(source, tensor, corner, size: tl.constexpr, add: tl.constexpr):
    values = tl.load(source + tl.arange(0, size)).reshape(tensor.block_shape)
    if add:
        tensor.atomic_add(corner, values)
    else:
        tensor.store(corner, values)


def check_store(card, source, memory, blocks, add):
    """The box starts 16 bytes into a row, and ends 16 bytes after it."""
    box = tuple(source.shape)
    tensor, corner = cut(memory, box, box[-1]), corner_at(16 // memory.element_size(), box)

    expected = exact(memory)
    in_tensor, in_box = overlap(tensor, corner, box)
    if add:
        expected[in_tensor] += blocks * exact(source)[in_box]
    else:
        expected[in_tensor] = exact(source)[in_box]

    descriptor = TensorDescriptor.from_tensor(tensor, list(box))
    card.run(store_box, source, descriptor, corner, blocks=blocks, size=math.prod(box), add=add)
    assert_equal(memory, expected)


@witness(*box_cases("TMA store", BOXES, *STORING))
def test_a_store_clips(card, dtype, box):
    check_store(card, distinct(0, box, dtype), distinct(1, around(box), dtype), blocks=1, add=False)


@witness(*box_cases("TMA reduction", ADDABLE_BOXES, "TMA reduction, add"))
def test_blocks_add_to_one_box(card, dtype, box):
    check_store(card, integers(0, box, dtype), integers(1, around(box), dtype), blocks=3, add=True)


# A ragged map has 2^30 rows and two more dimensions, whose strides cancel those rows when the address wraps at 2^64.
# So a box can stop after any row. Ours are made in the same way.
FIRST_ROW, ROWS = 5, 11


@triton.jit
def load_rows(tensor, target, first_row, rows):
    values = ragged_tma.load_ragged(tensor, first_row, rows, [0, 0])
    tl.store(target + tl.arange(0, 16 * 64), values.reshape(16 * 64))


@witness(case("TMA load, ragged"))
def test_a_ragged_load_stops_at_its_last_row(card):
    tensor, target = distinct(0, (32, 64), "f16"), distinct(1, (16, 64), "f16")
    card.run(load_rows, ragged_tma.create_ragged_descriptor(tensor, [16, 64]), target, FIRST_ROW, ROWS)
    assert_equal(target, np.pad(exact(tensor)[FIRST_ROW : FIRST_ROW + ROWS], [(0, 16 - ROWS), (0, 0)]))


@triton.jit
def store_rows(source, tensor, first_row, rows, add: tl.constexpr):
    values = tl.load(source + tl.arange(0, 16 * 64)).reshape(1, 16, 64)
    if add:
        ragged_tma.atomic_add_ragged(tensor, first_row, rows, [1, 0, 0], values, ragged_dim=1)
    else:
        ragged_tma.store_ragged(tensor, first_row, rows, [1, 0, 0], values, ragged_dim=1)


@witness(case("TMA store, ragged", add=False), case("TMA reduction, ragged", add=True))
def test_a_ragged_store_stops_at_its_last_row(card, add):
    source, tensor = integers(0, (16, 64), "f32"), integers(1, (3, 32, 64), "f32")
    expected = exact(tensor)
    inside = expected[1, FIRST_ROW : FIRST_ROW + ROWS]
    inside[...] = exact(source)[:ROWS] + (inside if add else 0)

    descriptor = ragged_tma.create_ragged_descriptor(tensor, [1, 16, 64], ragged_dim=1)
    card.run(store_rows, source, descriptor, FIRST_ROW, ROWS, add=add)
    assert_equal(tensor, expected)
