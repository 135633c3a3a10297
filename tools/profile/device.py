"""The card that is profiled, as a `Device`. The launcher sizes its grids for it, and it hands each launch on."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

from turnout.runtime.device import Code, Span, TensorMap
from turnout.sim.device import Kernel, Simulator
from turnout.tools.profile.cards import Card


class Launched(NamedTuple):
    function: "Function"
    blocks: int
    parameters: bytes
    memory: Sequence[Span]


class ProfiledCard:
    def __init__(self, card: Card, on_launch: Callable[[Launched], None]) -> None:
        self.capability, self.multiprocessors = card.branch.value, card.multiprocessors
        self.simulator, self.on_launch = Simulator(self.capability), on_launch

    def load(self, code: Code) -> "Function":
        return Function(self, code)

    def encode(self, tensor_map: TensorMap) -> bytes:
        return self.simulator.encode(tensor_map)


class Function:
    def __init__(self, card: ProfiledCard, code: Code) -> None:
        self._card, self.code = card, code

    @cached_property
    def kernel(self) -> Kernel:
        return self._card.simulator.load(self.code)

    def launch(self, grid: tuple[int, int, int], parameters: bytes, stream: int, memory: Sequence[Span]) -> None:
        self._card.on_launch(Launched(self, grid[0], parameters, memory))
