"""Finds out what card there is. The runner asks a worker, so that it never holds a CUDA context itself."""

import torch

from turnout.dsl.errors import Error
from turnout.tools.bench.scale import Scale
from turnout.tools.bench.speed import card_branches, describe_machine
from turnout.tools.card_kit.protocol import FAILED, PASSED, Job, Outcome
from turnout.tools.card_kit.worker import Line, on_card


def serve(job: Job, line: Line) -> None:
    with on_card(job) as scale:
        line.serve({"machine": lambda: _describe(scale)})


def _describe(scale: Scale) -> Outcome:
    try:
        branches = card_branches(scale)
    except Error as error:
        return Outcome(FAILED, f"{error}. With no card, `run --rehearse` takes the stages through the simulator")
    machine = describe_machine()
    if not branches:
        return Outcome(FAILED, f"Turnout needs compute capability 8.0 or later, and this is {machine['card']}")
    free_bytes, _ = torch.cuda.mem_get_info()
    return Outcome(PASSED, data={"machine": machine, "branches": branches, "free_bytes": free_bytes})
