"""One variant, from its traced program to its blueprint."""

import math
from dataclasses import dataclass

from turnout.dsl.declarations import Choice
from turnout.dsl.ir.expressions import Value
from turnout.dsl.ir.host import HostProgram
from turnout.dsl.ir.printer import fingerprint
from turnout.dsl.ir.statements import Program, Tiles, each, stored_tensors, walk
from turnout.lowering.analysis.register_budget import register_split
from turnout.lowering.driver.blueprint import Blueprint, LaunchBlueprint
from turnout.lowering.emit.module import Emitted, emit
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.values import IS_DEPENDENT, TensorMap
from turnout.lowering.pipeline import lower
from turnout.runtime import manifest
from turnout.runtime.bundle import Compiled

COUNTER_BYTES = 16


@dataclass(frozen=True)
class Lowered:
    """A variant after the passes and the emitter, with its IR still at hand."""

    program: Program
    choice: Choice
    launches: list[tuple[Launch, Emitted]]

    @property
    def blueprint(self) -> Blueprint:
        host, program = self._host_program(), self.program
        counters = [launch.counter for launch, _ in self.launches if launch.counter]
        stored = stored_tensors(program.body)
        return Blueprint(
            kernel=program.name,
            label=program.label,
            arch=program.arch,
            choice=self.choice,
            changes=program.changes,
            fingerprint=fingerprint(program),
            steps=host.steps,
            workspace=COUNTER_BYTES * len(counters),
            only_read=[tensor.name for tensor in program.tensors if tensor not in stored],
            launches=[_launch_blueprint(launch, code, host, counters) for launch, code in self.launches],
        )

    def compile(self) -> Compiled:
        return self.blueprint.compile()

    def _host_program(self) -> HostProgram:
        grids = [launch.blocks for launch, _ in self.launches if launch.blocks]
        scalars = [thing for _, code in self.launches for thing in code.parameters if isinstance(thing, Value)]
        # The passes took it that none of these overflows, even one that they then dropped. The host must check that.
        relied_on = [value for stmt in walk(each(Tiles, self.program.body)) for value in stmt.reads]
        return HostProgram(self.launches[0][0].host, [*grids, *scalars, *relied_on])


def lower_variant(program: Program, choice: Choice) -> Lowered:
    title = f"{program.name}: {program.label}"
    return Lowered(program, choice, [(launch, emit(launch, title)) for launch in lower(program)])


def _launch_blueprint(launch: Launch, code: Emitted, host: HostProgram, counters: list[Value]) -> LaunchBlueprint:
    assert launch.blocks is not None
    return LaunchBlueprint(
        source=code.source,
        threads=launch.block_threads,
        shared_bytes=launch.shared_bytes,
        cluster=launch.cluster,
        blocks=host.formula(launch.blocks),
        parameters=[_parameter(thing, host, counters) for thing in code.parameters],
        least_registers=_least_registers(launch),
    )


def _parameter(thing: TensorMap | Value, host: HostProgram, counters: list[Value]) -> manifest.Json:
    if isinstance(thing, TensorMap):
        described: manifest.Json = {
            "kind": "tensor_map",
            "tensor": thing.tensor.name,
            "dimensions": list(thing.dimensions),
        }
        described |= {"box": list(thing.box), "swizzle": thing.swizzle}
        if thing.end is not None:
            described |= {"end": thing.end, "folded": thing.folded}
        return described
    if thing is IS_DEPENDENT:
        return {"kind": "scalar", "dtype": thing.dtype.name, "value": 0, "dependent_launch": True}
    if thing in counters:
        return {"kind": "workspace", "offset": COUNTER_BYTES * counters.index(thing)}
    if address := host.address(thing):
        return {"kind": "address", "tensor": address.argument}
    return {"kind": "scalar", "dtype": thing.dtype.name, "value": host.formula(thing)}


def _least_registers(launch: Launch) -> int:
    split = register_split(launch)
    return math.ceil((split.producer + split.compute * launch.groups) / (launch.groups + 1)) if split else 0
