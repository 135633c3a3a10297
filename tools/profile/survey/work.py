"""One launch of a traced program, with a call's arguments, and its work items in the tile scheduler's order."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from turnout.dsl.dtypes import i32
from turnout.dsl.errors import ArgumentError
from turnout.dsl.interpreter import Array, interpret, typed_as
from turnout.dsl.ir import statements as ir
from turnout.dsl.ir.expressions import Value
from turnout.dsl.ir.host import HostProgram
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.values import BLOCK
from turnout.lowering.passes.layout.pad_clusters import pad_clusters
from turnout.lowering.passes.thread.work_order import WorkOrder
from turnout.lowering.targets.archs import TARGETS
from turnout.runtime.arguments import Call
from turnout.runtime.formulas import evaluate

MOST_ITEMS = 1 << 24
MOST_TRIPS = 1 << 18  # of one loop. A while loop may never end on the numbers that stand in for earlier results.


class Work:
    """The blocks of a cluster may take neighbouring items. Such a group is dealt as one, and called a *draw*."""

    def __init__(self, program: ir.Program, tiles: ir.Tiles, call: Call) -> None:
        host = [stmt for stmt in program.body if not isinstance(stmt, ir.Tiles)]
        self._alone = dataclasses.replace(program, body=[*host, tiles])
        self._scalars = call.scalars
        self.schedule = tiles.schedule or program.schedule
        self.together = self.schedule.cluster[0] * self.schedule.cluster[1]  # the items of a draw
        self.written = {tensor.name for tensor in ir.stored_tensors(tiles.body)}

        # The compiler's own statements say which coordinates an item's number stands for.
        launch = Launch(program.name, TARGETS[program.arch], self.schedule, program.tensors, host, [tiles], None)
        pad_clusters.run(launch)
        (padded,) = ir.each(ir.Tiles, launch.body)
        order = WorkOrder(launch, padded)
        self._draw = Value("draw", i32)
        self.body = [*order.decoded(self._draw, padded.target), *padded.body]

        known = list(ir.reads(self.body) & ir.writes(launch.host))
        needed = [order.total, *known]
        arithmetic = HostProgram(launch.host, needed)
        draws, *values = evaluate(arithmetic.steps, list(map(arithmetic.formula, needed)), call.inputs)
        self.from_host = {value: typed_as(number, value.dtype) for value, number in zip(known, values)}
        self.draws: int = draws
        self.items: int = draws * self.together
        if self.items > MOST_ITEMS:
            raise ArgumentError(
                f"a launch has {self.items:,} work items, and the profiler takes {MOST_ITEMS:,} at most"
            )

    def numbered(self, items: Array) -> dict[Value, Array]:
        """What the body reads to learn which items these are."""
        return {self._draw: (items // self.together).astype(np.int32), BLOCK: (items % self.together).astype(np.int32)}

    def run_in_full(self, tensors: Mapping[str, Any]) -> None:
        interpret(self._alone, {**tensors, **self._scalars})
