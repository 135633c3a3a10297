"""Measures the targets that need no GPU: what Turnout adds to a compile, and how long the simulator takes.

Exits with 1 if one is missed.
"""

import argparse
import contextlib
import math
import os
import platform
import sys
import time
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import growth
import torch

import turnout as tn
from turnout import ops
from turnout._kernel import definition_of, interface_of
from turnout.dsl.arch import DEFAULT_BRANCHES, Branch
from turnout.dsl.errors import RuledOut
from turnout.dsl.ir.statements import walk
from turnout.dsl.labels import label
from turnout.dsl.selection import Selection
from turnout.kernels.attention import attention
from turnout.kernels.gemm import gemm
from turnout.lowering.driver.build import lower_variant

LOWERING_TARGET_S, SIMULATION_TARGET_S = 1.0, 10.0
TRIES = 3  # for a variant that would be the slowest, since one may include a full garbage collection
SHAPE = (1, 256, 2, 128)


class Figure(NamedTuple):
    what: str
    seconds: float
    target: float


def lowering(kernel: tn.Kernel) -> Figure:
    """The slowest default variant, from Python to CuTe source, in CPU time. Those in f16 are as those in bf16."""
    definition = definition_of(kernel)
    assert definition is not None
    times: dict[str, float] = {}
    for arch, choice in Selection(disable=["f16"]).variants(definition.signature.axes, definition.default_sets):
        with contextlib.suppress(RuledOut):
            record, tries = max(times.values(), default=0.0), list[float]()
            while len(tries) < TRIES and min(tries, default=math.inf) > record:
                start = time.process_time()
                lower_variant(definition.trace(arch, choice), choice)
                tries.append(time.process_time() - start)
            times[label(arch, choice, definition.signature.axes)] = min(tries)
    slowest = max(times, key=times.__getitem__)
    what = f"trace and lower {definition.name}, slowest of {len(times)}: {slowest}"
    return Figure(what, times[slowest], LOWERING_TARGET_S)


def simulation(arch: Branch) -> Figure:
    """A first call, which lowers the variant, finds it in the cache, reads its PTX and runs it."""
    definition = definition_of(attention)
    assert definition is not None
    choice = _plain_attention()
    lower_variant(definition.trace(arch, choice), choice).compile()
    os.environ.update(TURNOUT_ARCH=str(arch), TURNOUT_BACKEND="simulator", TURNOUT_BUNDLE="")
    q, k, v = (torch.randn(SHAPE, dtype=torch.bfloat16) for _ in range(3))
    start = time.perf_counter()
    ops.flash_attn_func(q, k, v)
    return Figure(f"simulate attention on {SHAPE}, {arch}", time.perf_counter() - start, SIMULATION_TARGET_S)


def _lowered(kernel: tn.Kernel, arch: Branch, choice: Any) -> tuple[int, float]:
    """Its operations, and the CPU time to trace and lower it."""
    definition, start = definition_of(kernel), time.process_time()
    assert definition is not None
    program = definition.trace(arch, choice)
    lower_variant(program, choice)
    return len(list(walk(program.body))), time.process_time() - start


def scaling(name: str) -> Figure:
    """A kernel of ten times attention's operations may take twice as long, for each, as one of attention's size."""
    size, _ = _lowered(attention, Branch.sm80, _plain_attention())

    def lowered(steps: int) -> tuple[int, float]:
        return _lowered(growth.repeated(growth.STEPS[name], steps), Branch.sm80, {})

    operations_in_a_step = lowered(2)[0] - lowered(1)[0]
    few, short = lowered(size // operations_in_a_step)
    many, long = lowered(10 * size // operations_in_a_step)
    return Figure(f"trace and lower {many:,} operations of {name}; {few} took {short:.2f} s", long, 20 * short)


def _plain_attention() -> Any:
    plain = {name: axis.off for name, axis in interface_of(attention).axes.items()}
    return plain | {"dtype": tn.bf16, "head_dim": SHAPE[-1]}


def figures() -> Iterator[Figure]:
    yield from map(lowering, (gemm, attention))
    yield from map(scaling, growth.STEPS)
    yield from map(simulation, DEFAULT_BRANCHES)


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    warnings.filterwarnings("ignore", "Turnout runs CPU tensors")
    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    missed = False
    for what, seconds, target in figures():
        missed |= seconds > target
        print(f"{seconds:5.2f} s {'OVER' if seconds > target else 'within'} {target:4.1f} s: {what}", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
