"""One launch's figures on a card."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from turnout.dsl.interpreter import Array
from turnout.dsl.ir.expressions import Source
from turnout.dsl.ir.statements import walk
from turnout.lowering.reports.main_loops import disassembled, innermost_loops
from turnout.lowering.targets.limits import WARP
from turnout.tools.profile.cards import PORT_BYTES, Card
from turnout.tools.profile.l2.traffic import Traffic, traffic
from turnout.tools.profile.sample.sampling import Packed, Sample, sampled
from turnout.tools.profile.sample.tally import Count
from turnout.tools.profile.survey.amounts import OPERATIONS, WEIGHT
from turnout.tools.profile.survey.findings import Survey
from turnout.tools.profile.survey.work import Work
from turnout.tools.profile.timeline import deal, end_with_waits

_UNITS = {"tensor": Count.TENSOR, "issue": Count.ISSUE, "special": Count.SPECIAL, "shared": Count.SHARED}
_WASTE_WORTH_A_LINE = 0.01  # of the sectors' bytes


@dataclass
class Line:
    """What one line of the kernel's source does in a launch."""

    file: str
    line: int
    text: str
    bytes: int = 0
    l2_bytes: int = 0
    operations: int = 0
    sector_use: float | None = None  # None unless the launch wastes something
    bank_conflicts: int = 0


@dataclass
class LaunchProfile:
    """docs/profile.md says what each field is."""

    kernel: str
    variant: str
    source: str
    blocks: int
    threads: int
    items: int
    busy: float
    bound_us: float
    bound_by: str
    bounds_us: dict[str, float]
    bytes: int
    bytes_read: int
    bytes_written: int
    bytes_by_tensor: dict[str, int]
    l2_bytes: int
    operations: int
    sector_use: float
    bank_conflicts: int
    loop_bank_conflicts: int
    resident: int
    occupancy: float
    registers: int
    shared_bytes: int
    spilled_bytes: int
    loop_spills: int
    ran_in_full: bool = False
    lines: list[Line] = field(default_factory=list)


class Profiling:
    """Works a launch's figures out, from its survey and its samples."""

    def __init__(self, packed: Packed, work: Work, survey: Survey, tensors: Mapping[str, Array], card: Card) -> None:
        self._packed, self._work, self._survey, self._card = packed, work, survey, card
        code = packed.code
        self._resident = card.resident(code.threads, packed.described.registers, code.shared_bytes)
        self._places = max(card.multiprocessors // code.cluster, 1)  # for clusters, side by side
        self._slots = min(max(card.multiprocessors * self._resident // code.cluster, 1), packed.blocks // code.cluster)
        is_static = work.schedule.persistent and packed.counter is None
        self._stride = packed.blocks // code.cluster if is_static else None

        self._samples = sampled(packed, work, self._by_draw(survey.amounts), tensors, card)
        self._cycles = {unit: self._spread(count) / code.cluster for unit, count in _UNITS.items()}
        self._traffic = self._traffic_in_time(tensors)
        self._cycles["l2"] = self._port_cycles()

    def _by_draw(self, by_item: Array) -> Array:
        summed: Array = by_item.reshape(*by_item.shape[:-1], -1, self._work.together).sum(axis=-1)
        return summed

    def _spread(self, count: Count) -> Array:
        """One of the samples' counts, for every draw."""
        by_draw = np.zeros(self._work.draws)
        for sample in self._samples:
            by_draw[sample.draws] = sample.tally.total(count) * _scales(sample, count)
        return by_draw

    def _total(self, count: Count) -> float:
        return float(self._spread(count).sum())

    def _traffic_in_time(self, tensors: Mapping[str, Array]) -> Traffic:
        """Weights serve as times here, since they count an item's bytes too."""
        together, weights = self._work.together, self._survey.amounts[WEIGHT]
        starts = deal(self._by_draw(weights) / together, self._slots, self._stride).starts
        return traffic(self._survey, tensors, np.repeat(starts, together), self._card.l2_mib << 20)

    def _port_cycles(self) -> Array:
        """L1 may serve a plain load, unless nothing has asked for its data before. Loads and stores go side by side."""
        past_l1 = self._total(Count.PAST_L1) / max(self._total(Count.LOADED), 1)
        loaded = np.maximum(self._traffic.loaded * past_l1, self._traffic.missed)
        busier: Array = np.maximum(self._by_draw(loaded), self._by_draw(self._traffic.stored))
        return busier / self._packed.code.cluster / PORT_BYTES

    def _timing(self) -> tuple[float, dict[str, float]]:
        """How busy the card is, and each unit's bound in cycles: that of the multiprocessor with the most to do."""
        costs = np.maximum(np.max(list(self._cycles.values()), axis=0), 1)
        where = deal(costs, self._places, self._stride).places
        bounds = {unit: float(np.bincount(where, cycles).max()) for unit, cycles in self._cycles.items()}
        end = float(np.bincount(where, costs).max())
        if self._survey.flags and self._work.together == 1:
            weights, busiest = self._survey.amounts[WEIGHT], max(bounds, key=lambda unit: bounds[unit])
            stride = self._slots if self._stride else None
            end = max(end, end_with_waits(costs, weights, self._survey.flags, self._slots, stride))
            stalled = end_with_waits(self._cycles[busiest], weights, self._survey.flags, self._slots, stride)
            bounds[busiest] = max(bounds[busiest], stalled)
        return float(costs.sum()) * self._packed.code.cluster / (self._card.multiprocessors * end), bounds

    def figures(self, kernel: str, variant: str, source: Source | None) -> LaunchProfile:
        card, code, described = self._card, self._packed.code, self._packed.described
        busy, cycles = self._timing()
        read = round(sum(moved.read for moved in self._traffic.moved))
        written = round(sum(moved.written for moved in self._traffic.moved))
        bounds = {"dram": (read + written) / card.dram_gb_per_s / 1e3}
        bounds |= {unit: count / card.megahertz for unit, count in cycles.items()}
        by_tensor: Counter[str] = Counter()
        for moved in self._traffic.moved:
            by_tensor[moved.access.access.tensor.name] += round(moved.read + moved.written)
        return LaunchProfile(
            kernel=kernel,
            variant=variant,
            source=str(source),
            blocks=self._packed.blocks,
            threads=code.threads,
            items=self._work.items,
            busy=min(busy, 1.0),
            bound_us=max(bounds.values()),
            bound_by=max(bounds, key=lambda unit: bounds[unit]),
            bounds_us=bounds,
            bytes=read + written,
            bytes_read=read,
            bytes_written=written,
            bytes_by_tensor=dict(by_tensor.most_common()),
            l2_bytes=round(sum(moved.asked for moved in self._traffic.moved)),
            operations=round(self._survey.amounts[OPERATIONS].sum() or self._total(Count.ARITHMETIC)),
            sector_use=self._sector_use,
            bank_conflicts=round(self._total(Count.CONFLICTS)),
            loop_bank_conflicts=round(self._total(Count.LOOP_CONFLICTS)),
            resident=self._resident,
            occupancy=self._resident * -(-code.threads // WARP) * WARP / card.branch.cards.resident_threads,
            registers=described.registers,
            shared_bytes=code.shared_bytes,
            spilled_bytes=described.spilled_bytes,
            loop_spills=_loop_spills(code.cubin) if code.cubin and described.spilled_bytes else 0,
        )

    @property
    def _sector_use(self) -> float:
        moved = self._total(Count.MOVED)
        return self._total(Count.WANTED) / moved if moved else 1.0

    def lines(self, lines_of_ptx: Callable[[], Mapping[int, str]]) -> list[Line]:
        """Those that move or multiply anything. Finding the lines of the PTX takes a compile, so only waste asks."""
        sources = {str(stmt.source): stmt.source for stmt in walk(self._work.body) if stmt.source}
        lines = {name: Line(source.file, source.line, source.text) for name, source in sources.items()}
        for moved in self._traffic.moved:
            if line := lines.get(str(moved.access.source)):
                line.bytes += round(moved.read + moved.written)
                line.l2_bytes += round(moved.asked)
        operations = self._survey.operations
        for source, count in operations.items():
            if line := lines.get(str(source)):
                line.operations += round(count * self._survey.amounts[OPERATIONS].sum() / operations.total())

        if self._total(Count.CONFLICTS) or self._sector_use < 1 - _WASTE_WORTH_A_LINE:
            for name, counts in _by_source_line(self._samples, lines_of_ptx()).items():
                if line := lines.get(name):
                    line.bank_conflicts = round(counts[Count.CONFLICTS])
                    line.sector_use = float(counts[Count.WANTED] / counts[Count.MOVED]) if counts[Count.MOVED] else None
        active = [line for line in lines.values() if line.l2_bytes or line.operations or line.bank_conflicts]
        return sorted(active, key=lambda line: (line.file, line.line))


def _scales(sample: Sample, count: Count) -> Array:
    return sample.product_scales if count in (Count.TENSOR, Count.PRODUCTS) else sample.scales


def _by_source_line(samples: Sequence[Sample], lines_of_ptx: Mapping[int, str]) -> dict[str, Array]:
    counts: dict[str, Array] = defaultdict(lambda: np.zeros(len(Count)))
    for sample in samples:
        for line, column in zip(sample.tally.lines.tolist(), sample.tally.counts.T * sample.scales.sum()):
            counts[lines_of_ptx.get(line, "")] += column
    return counts


def _loop_spills(cubin: bytes) -> int:
    """The loads and stores of local memory in the innermost loops that multiply, or else in those that load."""
    code = disassembled(cubin)
    loops = innermost_loops(code, holding=r"\w+MMA") or innermost_loops(code, holding="LDG")
    return sum(code[at].startswith(("LDL", "STL")) for loop in loops for at in loop)
