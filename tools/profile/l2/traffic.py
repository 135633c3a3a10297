"""Adds up a launch's traffic with L2 and with DRAM, from its survey."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from turnout.dsl.interpreter import Array
from turnout.dsl.ir import statements as ir
from turnout.tools.profile.l2.cache import misses
from turnout.tools.profile.l2.cells import Memory, cut
from turnout.tools.profile.survey.amounts import LOADED, STORED
from turnout.tools.profile.survey.findings import Boxes, Survey


class Moved(NamedTuple):
    """The bytes of one access statement, in the whole launch."""

    access: ir.Access
    asked: float  # of L2, in whole sectors
    read: float  # from DRAM
    written: float


class Traffic(NamedTuple):
    moved: list[Moved]
    # The bytes of each item:
    loaded: Array
    stored: Array
    missed: Array  # those of its loads that no cache had


class _Tensor:
    """All the boxes of one stretch of memory, and their pieces."""

    def __init__(self, memories: list[Memory], boxes: list[Boxes]) -> None:
        self.memory = memories[0]
        self.accesses = list({some.access: None for some in boxes})
        corners = [memory.in_order(some.low, some.high) for memory, some in zip(memories, boxes)]
        low, high = (np.concatenate(each, axis=1) for each in zip(*corners))
        self.asked = np.prod(high - low, axis=0) * self.memory.element_bytes
        self.items = np.concatenate([some.items for some in boxes])
        self.clock = np.concatenate([some.clock for some in boxes])
        numbers = [self.accesses.index(some.access) for some in boxes]
        self.statements = np.repeat(numbers, [len(some.items) for some in boxes])
        self.reads = np.array([_reads(access) for access in self.accesses])[self.statements]
        self.writes = np.array([not isinstance(each, ir.Load | ir.Wait) for each in self.accesses])[self.statements]
        self.pieces = cut(low, high)
        self.sizes = self.pieces.elements * self.memory.element_bytes

    def by_statement(self, boxes: Array | slice, amounts: Array) -> Array:
        return np.bincount(self.statements[boxes], amounts, len(self.accesses))


def _reads(access: ir.Access) -> bool:
    return not isinstance(access, ir.Store) or access.add


def traffic(survey: Survey, arrays: Mapping[str, Array], starts: Array, capacity: int) -> Traffic:
    """`starts` has when each item starts, in the unit of its clock."""
    count = len(starts)
    found = Traffic([], np.zeros(count), np.zeros(count), np.zeros(count))
    tensors = _tensors(survey, arrays)
    if not tensors:
        return found

    first_cells = np.cumsum([0, *(len(tensor.sizes) for tensor in tensors)])
    missed = misses(
        cells=np.concatenate([tensor.pieces.cells + first for tensor, first in zip(tensors, first_cells)]),
        sizes=np.concatenate([tensor.sizes for tensor in tensors]),
        times=np.concatenate([(starts[t.items] + t.clock)[t.pieces.boxes] for t in tensors]),
        reads=np.concatenate([tensor.reads[tensor.pieces.boxes] for tensor in tensors]),
        writes=np.concatenate([tensor.writes[tensor.pieces.boxes] for tensor in tensors]),
        capacity=capacity,
    )

    ends = np.cumsum([len(tensor.pieces.boxes) for tensor in tensors])
    for tensor, is_read, is_written in zip(tensors, np.split(missed.reads, ends), np.split(missed.writes, ends)):
        boxes, sizes = tensor.pieces.boxes, tensor.sizes[tensor.pieces.cells]
        found.loaded[:] += np.bincount(tensor.items, tensor.asked * ~tensor.writes, count)
        found.stored[:] += np.bincount(tensor.items, tensor.asked * tensor.writes, count)
        found.missed[:] += np.bincount(tensor.items[boxes], sizes * is_read * ~tensor.writes[boxes], count)
        asked = tensor.by_statement(np.s_[:], tensor.asked) * _growth(survey, STORED if tensor.writes.all() else LOADED)
        read = _in_whole_launch(tensor.by_statement(boxes, sizes * is_read), tensor, survey, LOADED, capacity)
        written = _in_whole_launch(tensor.by_statement(boxes, sizes * is_written), tensor, survey, STORED, capacity)
        found.moved.extend(map(Moved, tensor.accesses, asked.tolist(), read.tolist(), written.tolist()))

    for by_item, amount in ((found.loaded, LOADED), (found.stored, STORED), (found.missed, LOADED)):
        whole_boxes = survey.amounts[amount]
        share = by_item.sum() / max(whole_boxes[survey.is_traced].sum(), 1)
        by_item[~survey.is_traced] = share * whole_boxes[~survey.is_traced]
    return found


def _tensors(survey: Survey, arrays: Mapping[str, Array]) -> list[_Tensor]:
    memories = {name: Memory(array) for name, array in arrays.items() if array.size}
    groups: dict[object, list[tuple[Memory, Boxes]]] = defaultdict(list)
    for some in survey.boxes:
        if len(some.items):
            memory = memories[some.access.access.tensor.name]
            groups[memory.key].append((memory, some))
    return [_Tensor(*map(list, zip(*group))) for group in groups.values()]


def _growth(survey: Survey, amount: int) -> float:
    """The whole launch over the items that were traced."""
    traced = survey.amounts[amount, survey.is_traced].sum()
    return float(survey.amounts[amount].sum() / traced if traced else 1 / survey.is_traced.mean())


def _in_whole_launch(moved: Array, tensor: _Tensor, survey: Survey, amount: int, capacity: int) -> Array:
    """The items that were not traced move as much as the others, unless the tensor has been staying in the cache."""
    total, growth = moved.sum(), _growth(survey, amount)
    stays = tensor.memory.bytes <= capacity and total <= tensor.sizes.sum()
    if stays and total:
        growth = min(growth, tensor.memory.bytes / total)
    return moved * growth
