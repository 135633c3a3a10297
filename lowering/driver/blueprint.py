"""What lowering makes of a variant, as plain data: its emitted source, and most of its manifest entry.

The cache keeps it, and processes hand it to each other. This module loads none of the passes.
"""

import re
from dataclasses import asdict, dataclass

from turnout.dsl.arch import Branch
from turnout.dsl.declarations import Choice
from turnout.dsl.errors import CompilerError
from turnout.lowering.driver import cache
from turnout.lowering.driver.ptx_versions import with_lowest_version
from turnout.lowering.driver.toolchain import Binary, options_for
from turnout.runtime import manifest
from turnout.runtime.bundle import Compiled, Files
from turnout.runtime.formulas import Formula, Step
from turnout.runtime.manifest import Json


@dataclass(frozen=True)
class LaunchBlueprint:
    source: str
    threads: int
    shared_bytes: int
    cluster: int
    blocks: Formula
    parameters: list[Json]
    least_registers: int
    """What each thread must start with, for the roles to share them out as the code says."""


@dataclass(frozen=True)
class Blueprint:
    """A variant that has only the CuTe compiler ahead of it."""

    kernel: str
    label: str
    arch: Branch
    choice: Choice
    changes: Json
    fingerprint: str
    steps: list[Step]
    workspace: int
    only_read: list[str]
    launches: list[LaunchBlueprint]

    def to_json(self) -> Json:
        """All but the branch, the axes and the tuning, which whoever asks for it knows."""
        data = {name: value for name, value in vars(self).items() if name not in ("arch", "choice", "changes")}
        return data | {"launches": [asdict(launch) for launch in self.launches]}

    @classmethod
    def from_json(cls, data: Json, arch: Branch, choice: Choice, changes: Json) -> "Blueprint":
        fields: Json = data | {"launches": [LaunchBlueprint(**launch) for launch in data["launches"]]}
        return cls(arch=arch, choice=choice, changes=changes, **fields)

    def from_cache(self) -> Compiled | None:
        """None unless the cache has the code of all its launches."""
        found = [cache.cached(launch.source, options_for(self.arch)) for launch in self.launches]
        return self._with_binaries([binary for binary in found if binary]) if all(found) else None

    def compile(self) -> Compiled:
        options = options_for(self.arch)
        return self._with_binaries([cache.compile_cached(launch.source, options) for launch in self.launches])

    def _with_binaries(self, binaries: list[Binary]) -> Compiled:
        launches = [self._described(launch, binary) for launch, binary in zip(self.launches, binaries)]
        variant = manifest.Variant(
            arch=self.arch,
            choice=self.choice,
            fingerprint=self.fingerprint,
            steps=self.steps,
            workspace=self.workspace,
            launches=[described for described, _ in launches],
            only_read=self.only_read,
            changes=self.changes,
        )
        return Compiled(variant, [files for _, files in launches])

    def _described(self, launch: LaunchBlueprint, binary: Binary) -> tuple[manifest.Launch, Files]:
        if binary.registers < launch.least_registers:  # The compute warps would wait for the rest for ever.
            raise CompilerError(
                f"{self.kernel} starts with {binary.registers} registers, and its roles share out "
                f"{launch.least_registers}"
            )
        sizes = manifest.parameter_sizes(launch.parameters)
        described = manifest.Launch(
            symbol=self._checked_symbol(binary, sizes),
            threads=launch.threads,
            shared_bytes=launch.shared_bytes,
            cluster=launch.cluster,
            blocks=launch.blocks,
            parameters=launch.parameters,
            registers=binary.registers,
            spilled_bytes=binary.spilled_bytes,
            notices=binary.notices,
        )
        ptx = with_lowest_version(binary.ptx, sum(sizes))
        return described, {"cubin": binary.cubin, "ptx": ptx.encode(), "source": launch.source.encode()}

    def _checked_symbol(self, binary: Binary, sizes: list[int]) -> str:
        """The entry's name, once it is sure that the code takes what the launcher will give it."""
        entry = re.search(r"\.entry\s+(\w+)\s*\((.*?)\)", binary.ptx, re.DOTALL)
        declared = re.findall(r"\.param .*?\.[a-z](\d+) .*?(?:\[(\d+)\])?,?$", entry[2] if entry else "", re.MULTILINE)
        found = [int(bits) // 8 * int(count or 1) for bits, count in declared]
        if entry is None or found != sizes:
            raise CompilerError(
                f"{self.kernel} was compiled with parameters of {found} bytes, not {sizes}: a bug in Turnout"
            )
        return entry[1]
