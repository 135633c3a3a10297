"""A program's IR as it stands after some pass, for `turnout emit --after`."""

from dataclasses import replace

from turnout.dsl.ir.printer import show, show_block
from turnout.dsl.ir.statements import Program
from turnout.lowering.ir.launch import Launch
from turnout.lowering.pipeline import PASSES, lower, pass_names
from turnout.lowering.reports.explanation import describe_buffer


def show_after(program: Program, name: str) -> str:
    """`name` is one of `pass_names()`."""
    launches = lower(program, PASSES[: pass_names().index(name) + 1])
    heading = show(replace(program, body=launches[0].host))
    return "\n".join([heading, *map(show_launch, launches)])


def show_launch(launch: Launch) -> str:
    """Its statements, after the places in shared memory that it has been given so far."""
    lines = [f"buffer {describe_buffer(buffer)}" for buffer in launch.buffers]
    for pipeline in launch.pipelines:
        arrivals = f"full after {pipeline.writers} arrivals, empty after {pipeline.readers}"
        place = f", barriers at {pipeline.offset:,}" if launch.shared_bytes else ""
        lines.append(f"pipeline {pipeline.name}, depth {pipeline.depth}, {arrivals}{place}")
    return "\n".join([*lines, show_block(launch.body)])
