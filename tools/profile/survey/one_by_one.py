"""Surveys a launch that steers itself, on the reference interpreter. It works on copies of what the launch writes."""

import functools
from collections.abc import Mapping

import numpy as np

from turnout.dsl.interpreter import Array, Machine
from turnout.dsl.ir import statements as ir
from turnout.dsl.ir.expressions import Expr
from turnout.tools.profile.survey.amounts import EFFORT, WEIGHT, Amounts, amounts_of
from turnout.tools.profile.survey.findings import Boxes, Flags, Survey, boxes_of, flags_of
from turnout.tools.profile.survey.work import MOST_TRIPS, Work

_MOST_EFFORT = 1e9
_LEAST_ITEMS = 4


def survey_one_by_one(work: Work, tensors: Mapping[str, Array], in_full: bool) -> Survey:
    """Unless it must run `in_full`, a long launch has only some items followed. Any other is like the nearest."""
    survey = Survey(np.zeros((len(Amounts._fields), work.items)), np.zeros(work.items, bool))
    copies = {name: tensors[name].copy() for name in work.written}
    machine = _Recorder(work, tensors, copies, survey)

    items = np.arange(work.items)
    if not in_full and not ir.each(ir.Atomic, work.body) and not ir.waits(work.body):
        machine.follow(work.items // 2)
        affordable = max(int(_MOST_EFFORT / survey.amounts[EFFORT, work.items // 2]), _LEAST_ITEMS)
        spread = np.linspace(0, work.items - 1, min(affordable, work.items)).round().astype(np.int64)
        items = np.setdiff1d(spread, [work.items // 2])
    for item in items.tolist():
        machine.follow(item)

    followed = np.flatnonzero(survey.is_traced)
    if len(followed) == work.items:
        survey.results = copies
    else:
        nearest = np.searchsorted((followed[:-1] + followed[1:]) / 2, np.arange(work.items))
        survey.amounts = survey.amounts[:, followed[nearest]]
    return survey


class _Recorder(Machine):
    def __init__(self, work: Work, before: Mapping[str, Array], copies: Mapping[str, Array], survey: Survey) -> None:
        super().__init__({**before, **copies}, backward=False, max_trips=MOST_TRIPS)
        self._work, self._before, self._survey = work, before, survey
        self._amounts = functools.cache(amounts_of)
        self._item = 0
        self.values |= work.from_host

    def follow(self, item: int) -> None:
        self._item = item
        self._survey.is_traced[item] = True
        self.values |= self._work.numbered(np.array(item))
        with np.errstate(all="ignore"):
            self.run(self._work.body)

    def execute(self, stmt: ir.Stmt) -> None:
        if isinstance(stmt, ir.Access):
            self._record(stmt)
        amounts = self._amounts(stmt)
        self._survey.amounts[:, self._item] += amounts
        if amounts.operations:
            self._survey.operations[stmt.source] += int(amounts.operations)
        super().execute(stmt)

    def _record(self, stmt: ir.Access) -> None:
        def as_one_run(expr: Expr) -> Array:
            return self.evaluate(expr)[..., None]

        item, clock = self._item, self._survey.amounts[WEIGHT, self._item]
        low, high, runs = boxes_of(stmt.access, self._before[stmt.access.tensor.name].shape, as_one_run, 1)
        self._survey.boxes.append(Boxes(stmt, low, high, runs + item, runs + clock))
        if isinstance(stmt, ir.Wait | ir.Signal):
            flags, counts, runs = flags_of(stmt, self._before, as_one_run, 1)
            self._survey.flags.append(Flags(stmt, flags, counts, runs + item, runs + clock))
