"""One variant, from its traced program to compiled code and its manifest entry."""

import re
from dataclasses import dataclass

from turnout.dsl.declarations import Choice
from turnout.dsl.errors import CompilerError
from turnout.dsl.ir.expressions import Value
from turnout.dsl.ir.host import HostProgram
from turnout.dsl.ir.printer import fingerprint
from turnout.dsl.ir.statements import Program, Tiles, each, stored_tensors, walk
from turnout.lowering.analysis.register_budget import register_split
from turnout.lowering.driver import cache
from turnout.lowering.driver.ptx_versions import with_lowest_version
from turnout.lowering.driver.toolchain import Binary, options_for
from turnout.lowering.emit.module import Emitted, emit
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.values import IS_DEPENDENT, TensorMap
from turnout.lowering.pipeline import lower
from turnout.runtime import manifest
from turnout.runtime.bundle import Compiled

COUNTER_BYTES = 16


@dataclass(frozen=True)
class Lowered:
    """A variant that has only the CuTe compiler ahead of it."""

    program: Program
    choice: Choice
    launches: list[tuple[Launch, Emitted]]

    def is_cached(self) -> bool:
        return all(cache.cached(code.source, options_for(launch.target.branch)) for launch, code in self.launches)

    def compile(self) -> Compiled:
        host, program = self._host_program(), self.program
        counters = [launch.counter for launch, _ in self.launches if launch.counter]
        described, files = [], []
        for launch, code in self.launches:
            assert launch.blocks is not None
            binary = cache.compile_cached(code.source, options_for(launch.target.branch))
            parameters = [_parameter(thing, host, counters) for thing in code.parameters]
            sizes = manifest.parameter_sizes(parameters)
            _check_registers(launch, binary)
            described.append(
                manifest.Launch(
                    symbol=_checked_symbol(launch, binary, sizes),
                    threads=launch.block_threads,
                    shared_bytes=launch.shared_bytes,
                    cluster=launch.cluster,
                    blocks=host.formula(launch.blocks),
                    parameters=parameters,
                    registers=binary.registers,
                    spilled_bytes=binary.spilled_bytes,
                    notices=binary.notices,
                )
            )
            ptx = with_lowest_version(binary.ptx, sum(sizes))
            files.append({"cubin": binary.cubin, "ptx": ptx.encode(), "source": code.source.encode()})
        stored = stored_tensors(program.body)
        variant = manifest.Variant(
            arch=program.arch,
            choice=self.choice,
            fingerprint=fingerprint(program),
            steps=host.steps,
            workspace=COUNTER_BYTES * len(counters),
            launches=described,
            only_read=[tensor.name for tensor in program.tensors if tensor not in stored],
            changes=program.changes,
        )
        return Compiled(variant, files)

    def _host_program(self) -> HostProgram:
        grids = [launch.blocks for launch, _ in self.launches if launch.blocks]
        scalars = [thing for _, code in self.launches for thing in code.parameters if isinstance(thing, Value)]
        # The passes took it that none of these overflows, even one that they then dropped. The host must check that.
        relied_on = [value for stmt in walk(each(Tiles, self.program.body)) for value in stmt.reads]
        return HostProgram(self.launches[0][0].host, [*grids, *scalars, *relied_on])


def lower_variant(program: Program, choice: Choice) -> Lowered:
    title = f"{program.name}: {program.label}"
    return Lowered(program, choice, [(launch, emit(launch, title)) for launch in lower(program)])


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


def _checked_symbol(launch: Launch, binary: Binary, sizes: list[int]) -> str:
    """The entry's name, once it is sure that the code takes what the launcher will give it."""
    entry = re.search(r"\.entry\s+(\w+)\s*\((.*?)\)", binary.ptx, re.DOTALL)
    declared = re.findall(r"\.param .*?\.[a-z](\d+) .*?(?:\[(\d+)\])?,?$", entry[2] if entry else "", re.MULTILINE)
    found = [int(bits) // 8 * int(count or 1) for bits, count in declared]
    if entry is None or found != sizes:
        raise CompilerError(
            f"{launch.name} was compiled with parameters of {found} bytes, not {sizes}: a bug in Turnout"
        )
    return entry[1]


def _check_registers(launch: Launch, binary: Binary) -> None:
    """The compute warps would wait for ever for registers that the block never had."""
    split = register_split(launch)
    if split and split.producer + split.compute * launch.groups > binary.registers * (launch.groups + 1):
        raise CompilerError(f"{launch.name} starts with {binary.registers} registers, too few to share out as {split}")
