"""The shape of a gallery kernel's problem. The benchmark times it, the GPU tests check it, and its code is counted."""

import contextlib
import importlib
import importlib.util
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, ClassVar, Literal

import torch

import turnout as tn
from turnout._kernel import definition_of
from turnout.dsl.arch import Branch
from turnout.tools.bench.contenders import NO_CPU_PATH, Contender, compiled, on_branch
from turnout.tools.bench.scale import Scale
from turnout.tools.bench.timing import Method, in_turns

Launch = Callable[..., None]
"""`launch(kernel, grid, *arguments, **constants)` stands for Triton's `kernel[grid](*arguments, **constants)`."""

Configuration = dict[str, int]


def configurations(warps: Sequence[int] = (4, 8, 16), stages: Sequence[int] = (1,)) -> list[Configuration]:
    """Triton's options, in every combination."""
    return [{"num_warps": count, "num_stages": depth} for count, depth in itertools.product(warps, stages)]


@dataclass(frozen=True)
class Counted:
    """A launch of ours and its counterpart in Triton, whose instructions `benchmarks/gallery.py` compares."""

    kernel: tn.Kernel
    peer: str
    """The name of the Triton kernel."""

    part: Literal["products", "loops", "whole"]
    """The shortest innermost loop that multiplies matrices; all innermost loops together; or the whole kernel."""

    elements: int = 0
    """How many a block handles in one trip, or in all, if not its tile's. Products are read from the instructions."""

    moved: tuple[int, int] | None = None
    """For code that has slower branches for edges: the bytes that are loaded, and stored, for each element.

    Then only the shortest way through that moves so many is counted. Otherwise every instruction is.
    """

    launch: int = 0
    """Which of our kernel's launches it is."""


class Exhibit(ABC):
    """A problem for one file of `examples/gallery/`, whose name its module has. A module may define several."""

    title: ClassVar[str]
    variants: ClassVar[dict[tn.Kernel, dict[str, Any]]]
    """The kernels that `run` calls, each with a value for every axis."""

    counted: ClassVar[Sequence[Counted]]
    tried: ClassVar[Sequence[Configuration]] = configurations()
    """Triton gets the best of these."""

    needs: ClassVar[str] = ""
    """A feature of the card, such as "fp8"."""

    unit: ClassVar[str] = "GB/s"
    work: float
    """Thousandths of a byte for GB/s, and operations for TFLOP/s."""

    outputs: list[torch.Tensor]
    tolerance = 4e-3  # on |got - exact| / |exact|, for each output

    def __init__(self, scale: Scale) -> None:
        """A subclass makes its tensors, on `scale.device`. That may be "meta", so it must not read them."""
        self.scale = scale

    @abstractmethod
    def exact(self) -> list[torch.Tensor]:
        """What the outputs should hold, in float64."""

    @abstractmethod
    def run(self, kernels: Mapping[str, tn.Kernel]) -> None:
        """Fills the outputs with our kernels, whatever they held."""

    @abstractmethod
    def in_triton(self, peer: Any, launch: Launch, branch: Branch) -> None:
        """Fills the outputs with the module `peer`, at the tiles that our kernels have on `branch`."""

    @abstractmethod
    def in_torch(self) -> Contender:
        """The best that torch alone does: `self.eager(...)` or `self.compiled(...)`."""

    def eager(self, function: Callable[[], torch.Tensor], absent: str = "") -> Contender:
        """`function` returns the first output."""
        return Contender("torch", function, absent=absent)

    def compiled(self, function: Callable[..., torch.Tensor], *arguments: Any) -> Contender:
        """`function` returns the first output, and goes through `torch.compile`."""
        return compiled("torch", function, lambda made: made(*arguments), self.scale)

    @classmethod
    def name(cls) -> str:
        return cls.__module__.rpartition(".")[2]

    @classmethod
    def branches(cls) -> list[Branch]:
        return [branch for branch in Branch if not cls.needs or branch.has(cls.needs)]

    @classmethod
    @cache  # Triton's calls ask for it while they are timed.
    def tile(cls, kernel: tn.Kernel, branch: Branch) -> tuple[int, ...]:
        """That of the kernel's schedule."""
        definition = definition_of(kernel)
        assert definition is not None
        return definition.plan(branch, cls.variants[kernel]).tile

    @classmethod
    def peer_module(cls) -> Any:
        return importlib.import_module(f"{__package__}.triton.{cls.name()}")

    def ours(self, kernels: Mapping[str, tn.Kernel], branch: str) -> Contender:
        return on_branch(branch, partial(self.run, kernels))

    def peers(self, kernels: Mapping[str, tn.Kernel], branch: str) -> list[Contender]:
        absent = NO_CPU_PATH if self.scale.device == "cpu" else ""
        if not importlib.util.find_spec("triton"):
            absent = "it is not installed"
        fastest = Fastest(self.tried)

        def in_triton() -> None:
            self.in_triton(self.peer_module(), fastest, Branch[branch])

        def tuned() -> None:
            if not fastest.chosen:
                fastest.tune(in_triton, self.scale.method)
            in_triton()

        return [Contender("Triton", tuned, absent=absent), self.in_torch()]


class Fastest:
    """Launches each Triton kernel in the configuration that `tune` has chosen for it."""

    def __init__(self, tried: Sequence[Configuration]) -> None:
        self.tried = tried
        self.chosen: dict[str, Configuration] = {}  # by the kernel's name

    def __call__(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        kernel[grid](*arguments, **constants, **self.chosen.setdefault(kernel.__name__, self.tried[0]))

    def tune(self, run: Callable[[], None], method: Method) -> None:
        """`run` solves the whole problem. Triton's own tuner repeats a launch whose counters are used up."""
        from triton.runtime.errors import OutOfResources

        def milliseconds(name: str, configuration: Configuration) -> float:
            self.chosen[name] = configuration
            try:
                run()  # It compiles.
            except OutOfResources:
                return math.inf
            return in_turns([(run, contextlib.nullcontext)], replace(method, rounds=1))[0][0]

        run()
        for name in list(self.chosen):
            self.chosen[name] = min(self.tried, key=partial(milliseconds, name))
