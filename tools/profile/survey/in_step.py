"""Surveys many work items at once, as arrays. The trips of a loop join them, unless one trip steers the next."""

import functools
import math
from collections.abc import Mapping

import numpy as np

from turnout.dsl.errors import ArgumentError
from turnout.dsl.interpreter import Array
from turnout.dsl.ir import statements as ir
from turnout.dsl.ir.expressions import Value
from turnout.tools.profile.survey.amounts import Amounts, amounts_of, largest_tile
from turnout.tools.profile.survey.findings import Boxes, Flags, Survey, boxes_of, flags_of
from turnout.tools.profile.survey.frames import COMPUTED, Frame
from turnout.tools.profile.survey.steering import steering, tensors_read
from turnout.tools.profile.survey.work import MOST_TRIPS, Work

_ELEMENTS_AT_ONCE = 1 << 20
_FIRST_ITEMS = 16

# Past either of these, the remaining items' boxes are not traced.
MOST_BOXES = 1 << 21
MOST_COORDINATES = 1 << 24


def can_go_in_step(work: Work) -> bool:
    """Not if the launch is steered by its products, its atomics or what it has itself written."""
    statements = steering(work.body, with_coordinates=True)
    return all(isinstance(stmt, COMPUTED) for stmt in statements) and not tensors_read(statements) & work.written


def survey_in_step(work: Work, tensors: Mapping[str, Array]) -> Survey:
    survey = Survey(np.zeros((len(Amounts._fields), work.items)), np.zeros(work.items, bool))
    tracing = _Surveyor(work, tensors, survey, traces=True)
    done, count = 0, _FIRST_ITEMS * work.together
    while done < work.items and tracing.used < 1:
        done = tracing.follow(done, min(count, tracing.most_runs))
        survey.is_traced[:done] = True
        count = math.ceil(min(done * (1 - tracing.used) / max(tracing.used, 1e-9), 64 * done)) + work.together

    counting = _Surveyor(work, tensors, survey, traces=False)
    while done < work.items:
        done = counting.follow(done, counting.most_runs)
    return survey


class _Surveyor:
    def __init__(self, work: Work, tensors: Mapping[str, Array], survey: Survey, traces: bool) -> None:
        self._work, self._tensors, self._survey, self._traces = work, tensors, survey, traces
        self._steering = steering(work.body, with_coordinates=traces)
        self.most_runs = max(_ELEMENTS_AT_ONCE // max(map(largest_tile, self._steering), default=1), 1)
        self._amounts = functools.cache(amounts_of)
        self._variables = functools.cache(self._changed_by)
        self._found: list[tuple[Boxes | Flags, Frame, Array]] = []  # each with its frame, and its runs there
        self._boxes = self._coordinates = 0

    @property
    def used(self) -> float:
        """The share of the budget for tracing."""
        return max(self._boxes / MOST_BOXES, self._coordinates / MOST_COORDINATES)

    def follow(self, first: int, count: int) -> int:
        """Follows so many items to their ends, and returns the number of the next."""
        items = np.arange(first, min(first + count, self._work.items))
        from_host = {value: number[None] for value, number in self._work.from_host.items()}
        with np.errstate(all="ignore"):
            self._run(self._work.body, Frame(items, from_host | self._work.numbered(items), None, items))
        for found, frame, runs in self._found:
            found.clock[:] += frame.start[runs]
            if isinstance(found, Boxes):
                self._survey.boxes.append(found)
            else:
                self._survey.flags.append(found)
        self._found.clear()
        return first + len(items)

    def _run(self, block: ir.Block, frame: Frame) -> None:
        weight = 0.0  # of the statements since the frame's clock was last moved on
        for stmt in block:
            if isinstance(stmt, ir.Region):
                frame.clock, weight = frame.clock + weight, 0.0
                self._region(stmt, frame)
                continue
            if isinstance(stmt, ir.Access):
                self._access(stmt, frame, weight)
            if stmt in self._steering:
                frame.compute(stmt, self._tensors)
            weight += self._amounts(stmt).weight
        frame.clock = frame.clock + weight
        self._count(block, frame, np.ones(len(frame)))

    def _count(self, block: ir.Block, frame: Frame, times: Array) -> None:
        """Adds a block's own statements, so many times for each run, to the items' amounts."""
        if not block:
            return
        first = frame.items[0]
        by_item = np.bincount(frame.items - first, times)
        amounts = np.sum([self._amounts(stmt) for stmt in block], axis=0)
        self._survey.amounts[:, first : first + len(by_item)] += amounts[:, None] * by_item
        for stmt in block:
            if isinstance(stmt, ir.Matmul):
                self._survey.operations[stmt.source] += int(self._amounts(stmt).operations * times.sum())

    def _access(self, stmt: ir.Access, frame: Frame, weight: float) -> None:
        if isinstance(stmt, ir.Wait | ir.Signal):
            flags, counts, runs = flags_of(stmt, self._tensors, frame.evaluate, len(frame))
            self._found.append((Flags(stmt, flags, counts, frame.items[runs], frame.clock[runs] + weight), frame, runs))
        tensor = self._tensors[stmt.access.tensor.name]
        if self._traces and tensor.size:
            low, high, runs = boxes_of(stmt.access, tensor.shape, frame.evaluate, len(frame))
            self._found.append((Boxes(stmt, low, high, frame.items[runs], frame.clock[runs] + weight), frame, runs))
            gathered = [size for size, walked in zip(stmt.access.shape, stmt.access.dimensions) if walked is None]
            self._coordinates += len(frame) * math.prod(gathered)
            self._boxes += len(runs)

    def _changed_by(self, region: ir.Region) -> list[Value]:
        """The variables from outside it that steer, and that it writes."""
        inner = [stmt for stmt in ir.walk(region.body) if stmt in self._steering]
        own = {value for stmt in inner for value in stmt.defines}
        return list({value for stmt in inner for value in stmt.writes} - own)

    def _inside(self, region: ir.Region, frame: Frame, picks: Array, trips: Array | None = None) -> None:
        inner = frame.enter(picks)
        if isinstance(region, ir.Loop):
            assert trips is not None
            inner.set(region.target, trips)
        self._run(region.body, inner)
        inner.leave(self._variables(region))

    def _region(self, region: ir.Region, frame: Frame) -> None:
        if isinstance(region, ir.Loop):
            self._loop(region, frame)
            return
        assert isinstance(region, ir.When)
        picks = np.flatnonzero(frame.each(region.condition))
        if len(picks):
            self._inside(region, frame, picks)

    def _loop(self, loop: ir.Loop, frame: Frame) -> None:
        start, stop = (frame.each(bound).astype(np.int64) for bound in (loop.start, loop.stop))
        counts = np.maximum(stop - start, 0)
        if not loop.condition and counts.max() > MOST_TRIPS:
            raise _too_long(loop)
        first, step = (stop - 1, -1) if loop.reverse else (start, 1)

        if loop.condition or self._variables(loop):
            for done in range(counts.max()):
                goes_on = frame.each(loop.condition) if loop.condition else True
                picks = np.flatnonzero((done < counts) & goes_on)
                if not len(picks):
                    break
                if done == MOST_TRIPS:
                    raise _too_long(loop)
                self._inside(loop, frame, picks, first[picks] + step * done)
        elif self._traces or any(isinstance(stmt, ir.Region | ir.Wait | ir.Signal) for stmt in loop.body):
            ends = np.cumsum(counts)
            for done in range(0, ends[-1], self.most_runs):
                runs = np.arange(done, min(done + self.most_runs, ends[-1]))
                picks = np.searchsorted(ends, runs, "right")
                self._inside(loop, frame, picks, first[picks] + step * (runs - (ends - counts)[picks]))
        else:  # All trips are alike.
            frame.clock = frame.clock + counts * sum(self._amounts(stmt).weight for stmt in loop.body)
            self._count(loop.body, frame, counts)


def _too_long(loop: ir.Loop) -> ArgumentError:
    return ArgumentError(f"the loop at {loop.source} has more than {MOST_TRIPS:,} trips, which is the profiler's limit")
