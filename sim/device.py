"""The simulator as a `Device`, with the checks that a driver makes when it loads and launches."""

import contextlib
import itertools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from turnout.dsl.errors import DeviceError
from turnout.runtime.device import Code, Span, TensorMap
from turnout.sim import ptx
from turnout.sim.faults import abbreviate
from turnout.sim.loading.dependent_launch import problem_before_wait
from turnout.sim.loading.program import Program
from turnout.sim.loading.variables import Variables
from turnout.sim.machine.memory import GlobalMemory, Memory
from turnout.sim.machine.meter import Meter, Spent
from turnout.sim.machine.registers import integer
from turnout.sim.machine.state import Launch, Resources
from turnout.sim.machine.tensor_map import encode
from turnout.sim.races.detector import Races
from turnout.sim.running.scheduler import Scheduler, first_blocks
from turnout.sim.targets import Target, limits_of

_REGISTERS = 65_536
_GRID = (2**31 - 1, 65_535, 65_535)


@dataclass(frozen=True)
class Simulator:
    """Runs PTX on the CPU, as a card of this capability would. A multiprocessor holds one block at a time."""

    capability: int = 90
    multiprocessors: int = 2
    seed: int | None = None  # With one, launches are checked, and every second launch of a kernel shuffles its warps.
    ends: int | None = None  # Only so many clusters run, at each end of the grid.
    descending: bool = False  # Clusters start from the end of the grid, as nothing forbids a card to do.

    def load(self, code: Code) -> "Kernel":
        return Kernel(self, code)

    def encode(self, tensor_map: TensorMap) -> bytes:
        return encode(tensor_map)


class Kernel:
    """A loaded entry point."""

    def __init__(self, device: Simulator, code: Code) -> None:
        self._device, self._code, self._name = device, code, abbreviate(code.symbol, 60)
        entry = ptx.parse(code.ptx, code.symbol)
        self._variables = variables = Variables(entry.variables)
        shared_bytes = variables.sizes["shared"] + code.shared_bytes
        problem = (
            _target_problem(entry.target, device.capability)
            or _parameter_problem(code, variables)
            or _block_problem(code, entry.tuning, shared_bytes, device.capability)
            or _cluster_problem(code.cluster, entry.tuning, device.capability)
        )
        if problem:
            raise DeviceError(f"Kernel `{self._name}` cannot be loaded: {problem}.")
        self._program = program = Program(entry, variables.symbols, device.capability, checked=device.seed is not None)
        if code.dependent and (problem := problem_before_wait(entry)):
            raise DeviceError(f"Kernel `{self._name}` cannot be a dependent launch: {problem}.")
        self._statements, self._launches = entry.statements, itertools.count()
        self._resources = Resources(
            threads=code.threads,
            cluster=code.cluster,
            shared_bytes=shared_bytes,
            local_bytes=variables.sizes["local"],
            registers=_entry_registers(entry, code.threads),
            layout=program.layout,
            carriers=program.carriers,
        )

    def launch(self, grid: tuple[int, int, int], parameters: bytes, stream: int, memory: Sequence[Span]) -> None:
        """Runs to completion, so there is one stream."""
        if problem := _launch_problem(self._code, grid, len(parameters)):
            raise DeviceError(f"Kernel `{self._name}` cannot be launched: {problem}.")
        device, number = self._device, next(self._launches)
        races, chance = None, None
        if device.seed is not None:
            races = Races(self._statements, memory)
            if number % 2 == 1:
                chance = random.Random(f"{device.seed} {number}")
        launch = Launch(self._resources, grid, self._spaces(parameters, memory), races)
        with np.errstate(all="ignore"):
            firsts = first_blocks(grid, self._resources.cluster, device.ends, device.descending)
            Scheduler(self._name, self._program, launch, device.multiprocessors, chance, firsts).run()

    def sample(self, blocks: int, first: int, parameters: bytes, memory: Sequence[Span], meter: Meter) -> None:
        """Runs the one cluster that starts at block `first` of a grid, for the meter. Memory is left as it was."""
        launch = Launch(self._resources, (blocks, 1, 1), self._spaces(parameters, memory), meter=meter)
        try:
            with np.errstate(all="ignore"), contextlib.suppress(Spent):
                Scheduler(self._name, self._program, launch, 1, None, iter([(first, 0, 0)])).run()
        finally:
            meter.undo()

    @property
    def instructions(self) -> list[list[ptx.Statement]]:
        """Those of each node, as the meter numbers them."""
        return [node.instructions for node in self._program.nodes]

    def _spaces(self, parameters: bytes, memory: Sequence[Span]) -> dict[str, Memory]:
        buffers = GlobalMemory([*memory, *self._variables.spans])
        packed = Memory("parameter", np.frombuffer(bytes(parameters), np.uint8), writable=False)
        return {"global": buffers, "const": buffers, "param": packed}


def _target_problem(target: Target, capability: int) -> str | None:
    if not target.runs_on(capability):
        return f"its PTX is for {target.name}, which does not run on compute capability {capability / 10}"
    return None


def _parameter_problem(code: Code, variables: Variables) -> str | None:
    offsets, size = tuple(variables.offsets), variables.sizes["param"]
    if (tuple(code.offsets), code.parameter_bytes) != (offsets, size):
        return (
            f"its PTX has {len(offsets)} parameters at offsets {offsets} in {size} bytes, and the launcher packs "
            f"{len(code.offsets)} at {tuple(code.offsets)} in {code.parameter_bytes} bytes"
        )
    return f"its parameters take {size} bytes, and the limit is 32764" if size > 32_764 else None


def _block_problem(code: Code, tuning: dict[str, tuple[int, ...]], shared_bytes: int, capability: int) -> str | None:
    limit = limits_of(capability).shared_bytes
    if not 1 <= code.threads <= 1024:
        return f"a block has 1 to 1024 threads, not {code.threads}"
    if "reqntid" in tuning and (*tuning["reqntid"], 1, 1)[:3] != (code.threads, 1, 1):
        return f"its PTX requires blocks of {tuning['reqntid']} threads, not {code.threads}"
    if "maxntid" in tuning and code.threads > math.prod(tuning["maxntid"]):
        return f"its PTX allows {math.prod(tuning['maxntid'])} threads in a block, not {code.threads}"
    if code.shared_bytes < 0 or shared_bytes > limit:
        return f"it needs {shared_bytes} bytes of shared memory, and compute capability {capability / 10} has {limit}"
    return None


def _cluster_problem(cluster: int, tuning: dict[str, tuple[int, ...]], capability: int) -> str | None:
    largest = limits_of(capability).cluster_blocks
    if cluster > 1 and largest == 1:
        return "clusters need compute capability 9.0"
    limit = min((largest, *tuning.get("maxclusterrank", ())))
    if not 1 <= cluster <= limit:
        return f"a cluster has 1 to {limit} blocks, not {cluster}"
    if "reqnctapercluster" in tuning and (*tuning["reqnctapercluster"], 1, 1)[:3] != (cluster, 1, 1):
        return f"its PTX requires clusters of {tuning['reqnctapercluster']} blocks, not {cluster}"
    return None


def _launch_problem(code: Code, grid: tuple[int, int, int], parameter_bytes: int) -> str | None:
    if not all(1 <= extent <= limit for extent, limit in zip(grid, _GRID)):
        return f"the grid {tuple(grid)} is not within (1, 1, 1) to {_GRID}"
    if grid[0] % code.cluster:
        return f"clusters of {code.cluster} blocks do not divide the grid {tuple(grid)}"
    if parameter_bytes != code.parameter_bytes:
        return f"it takes {code.parameter_bytes} bytes of parameters, not {parameter_bytes}"
    return None


def _entry_registers(entry: ptx.Entry, threads: int) -> int:
    """What ptxas gives a kernel with `setmaxnreg`: the largest count that it names, if its blocks leave that many."""
    blocks = max((1, *entry.tuning.get("minnctapersm", ())))
    share = _REGISTERS // (-(-threads // 128) * 128 * blocks) // 8 * 8
    named = [integer(s.operands[0]) or 0 for s in entry.statements if s.opcode.startswith("setmaxnreg")]
    return min(share, max(named, default=share), *entry.tuning.get("maxnreg", ()))
