"""Chooses the draws to simulate, runs each alone, and lets it stand for those of about its weight."""

import contextlib
import itertools
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from turnout.dsl.errors import DeviceError
from turnout.dsl.interpreter import Array
from turnout.dsl.ir import statements as ir
from turnout.runtime.device import Code, Span
from turnout.runtime.manifest import Launch
from turnout.sim.device import Kernel
from turnout.sim.machine.meter import Meter
from turnout.tools.profile.cards import Card
from turnout.tools.profile.sample.tally import Count, Tally, tally
from turnout.tools.profile.survey.amounts import LOADED, OPERATIONS, STORED, WEIGHT
from turnout.tools.profile.survey.work import Work

# In batches of instructions, of which the simulator runs about 50,000 in a second.
MOST_FOR_ONE = 200_000
MOST_FOR_SEVERAL = 30_000
_MOST_SAMPLES = 8
_SHORT_ENOUGH = 100_000  # a weight
_FAR_PAST_ANY_COUNT = 2**30


@dataclass(frozen=True)
class Packed:
    """A launch as the launcher hands it to a device."""

    kernel: Kernel
    code: Code
    described: Launch
    blocks: int
    parameters: bytes
    memory: Sequence[Span]
    skews: Mapping[range, int]

    @property
    def counter(self) -> int | None:
        """The address of the tile scheduler's."""
        for parameter, offset in zip(self.described.parameters, self.code.offsets):
            if parameter["kind"] == "workspace":
                return int(struct.unpack_from("<Q", self.parameters, offset)[0])
        return None


class Sample(NamedTuple):
    tally: Tally
    draws: Array  # those that it stands for
    scales: Array  # by each of those: its weight over what was simulated
    product_scales: Array  # the same for its products


def sampled(packed: Packed, work: Work, amounts: Array, tensors: Mapping[str, Array], card: Card) -> list[Sample]:
    """`amounts` is by draw."""
    by_weight = np.argsort(amounts[WEIGHT], kind="stable")
    with _flags_raised(work, tensors):
        first, spent = _sample(packed, work, amounts, by_weight, card)
        count = min(MOST_FOR_SEVERAL // spent, _MOST_SAMPLES, work.draws)
        if count < 2:
            return [first]
        if count == work.draws:
            groups = np.split(by_weight, count)
        else:  # Each has an equal share of the launch's weight.
            weights = np.cumsum(amounts[WEIGHT, by_weight])
            groups = np.split(by_weight, np.searchsorted(weights, weights[-1] * np.arange(1, count) / count))
        return [_sample(packed, work, amounts, group, card)[0] for group in groups if len(group)]


def _typical(amounts: Array, draws: Array) -> int:
    """The draw in the middle of their weight, or a shorter one that is quicker to simulate and has products too."""
    weights = amounts[WEIGHT, draws]
    middle = int(np.searchsorted(np.cumsum(weights), weights.sum() / 2))
    is_alike = (amounts[OPERATIONS, draws] > 0) == (amounts[OPERATIONS, draws[middle]] > 0)
    short = np.flatnonzero(is_alike & (weights <= _SHORT_ENOUGH) & (weights >= _SHORT_ENOUGH / 4))
    return int(draws[min(middle, short[-1]) if len(short) else middle])


def _sample(packed: Packed, work: Work, amounts: Array, draws: Array, card: Card) -> tuple[Sample, int]:
    """Also returns how much the simulator ran."""
    draw = _typical(amounts, draws)
    found, meter = _run_alone(packed, work, draw, card)
    own, done = amounts[:, draw], 1.0
    if meter.is_cut_short and own[OPERATIONS] and found.total(Count.PRODUCTS):
        done = min(found.total(Count.PRODUCTS) / own[OPERATIONS], 1)
    elif meter.is_cut_short and found.total(Count.WANTED):
        done = min(found.total(Count.WANTED) / (own[LOADED] + own[STORED]), 1)
    scales = amounts[WEIGHT, draws] / (done * own[WEIGHT])
    product_scales = amounts[OPERATIONS, draws] / (done * own[OPERATIONS]) if own[OPERATIONS] else scales
    return Sample(found, draws, scales, product_scales), meter.spent


def _run_alone(packed: Packed, work: Work, draw: int, card: Card) -> tuple[Tally, Meter]:
    """A persistent block would go on to further items. In a grid with a block for every item, it finds none."""
    cluster, counter = packed.code.cluster, packed.counter
    blocks, first, draws = work.draws * cluster, draw * cluster, {}
    if counter and ir.waits(work.body):  # Its blocks draw even their first items.
        blocks, first, draws = packed.blocks, 0, {counter: itertools.chain([draw], itertools.repeat(work.draws))}
    meter = Meter(MOST_FOR_ONE, draws, packed.skews)
    try:
        packed.kernel.sample(blocks, first, packed.parameters, packed.memory, meter)
    except DeviceError as error:
        if "is in deadlock" not in str(error) or not ir.waits(work.body):
            raise
        meter.is_cut_short = True  # It spins on an atomic, for an item that does not run.
    return tally(meter.ran(packed.kernel.instructions), meter, card), meter


@contextlib.contextmanager
def _flags_raised(work: Work, tensors: Mapping[str, Array]) -> Iterator[None]:
    """The items that a sample would wait for do not run."""
    names = {wait.access.tensor.name for wait in ir.each(ir.Wait, work.body)} & work.written
    before = {name: tensors[name].copy() for name in names}
    for name in names:
        tensors[name][...] = _FAR_PAST_ANY_COUNT
    try:
        yield
    finally:
        for name in names:
            tensors[name][...] = before[name]
