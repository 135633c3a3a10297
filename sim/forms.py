"""How an instruction is described: a decoder takes its `Spelling` and returns a `Form`.

A decoder consumes the modifiers that it understands. Any that remain are an error, so none is ignored in silence.
"""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

from turnout.sim.faults import Fault

Action = Callable[..., Any]


class Kind(enum.Enum):
    """How an action is called, and what it may be moved past. It takes its inputs in order and returns its outputs.

    Instructions of the first four kinds run in batches, so their arrays have one more axis in front. The last four
    take the `Warp` first, and their arrays hold the active lanes only.
    """

    LANEWISE = enum.auto()  # a function of each lane's own values, on arrays that need only broadcast
    WARPWISE = enum.auto()  # a function of all 32 lanes' registers
    LOAD = enum.auto()
    STORE = enum.auto()
    ORDERED = enum.auto()  # any other effect
    BLOCKING = enum.auto()  # a generator, which yields a `Wait` whenever it cannot go on


class Form(NamedTuple):
    """`signature` has a word for each operand:

    f32      an input                     []   an address, as a 64-bit integer
    =f32     an output                    #    a literal that the decoder has read
    +f32     both                         @    an input that names the lanes which must all be here
    f32*4    a vector, on the axis before the lanes
    &b32*4   the slots of a vector, in place of its values
    """

    action: Action
    signature: str
    kind: Kind = Kind.LANEWISE
    aligned: bool = False  # all lanes that have not exited must be here
    carries: int = 0  # how many words at the end of the signature stand for the carry flag, which is no operand


# What a decoder may know of an operand: an integer literal's value, a vector's length as "{4", and otherwise
# "p" for a predicate, "[" for an address, "|" for a second destination and "r" for anything else.
Shape = int | str


class Spelling:
    def __init__(self, name: str, modifiers: list[str], shapes: tuple[Shape, ...], capability: int) -> None:
        self.name, self.shapes, self._modifiers = name, shapes, modifiers
        self.capability = capability  # of the card, for the few instructions whose results depend on it
        self.literals: list[int] = []  # those that the form depends on

    def option(self, *names: str) -> str | None:
        """Consumes the first modifier that is one of `names`."""
        for modifier in self._modifiers:
            if modifier in names:
                self._modifiers.remove(modifier)
                return modifier
        return None

    def flag(self, name: str) -> bool:
        return self.option(name) is not None

    def one_of(self, *names: str) -> str:
        if (found := self.option(*names)) is None:
            wanted = ", ".join(f".{name}" for name in names[:12]) + (", ..." if len(names) > 12 else "")
            raise Fault(f"the simulator has `{self.name}` only with {'one of ' * (len(names) > 1)}{wanted}")
        return found

    def require(self, *names: str) -> None:
        for name in names:
            self.one_of(name)

    def literal(self, position: int) -> int:
        shape = self.shapes[position] if position < len(self.shapes) else None
        if not isinstance(shape, int):
            raise Fault(f"operand {position + 1} must be an integer literal")
        self.literals.append(shape)
        return shape

    def length(self, position: int) -> int:
        """Of a vector operand; 0 for any other."""
        shape = self.shapes[position] if position < len(self.shapes) else None
        return int(shape[1:]) if isinstance(shape, str) and shape[0] == "{" else 0

    def finish(self) -> None:
        if self._modifiers:
            raise Fault(f"the simulator lacks the modifier .{self._modifiers[0]} of `{self.name}`")


Decoder = Callable[[Spelling], Form]
DECODERS: dict[str, Decoder] = {}


def instruction(*names: str) -> Callable[[Decoder], Decoder]:
    """Registers the decoder of the opcodes that start with any of `names`. The longest name that fits is used."""

    def register(decoder: Decoder) -> Decoder:
        DECODERS.update(dict.fromkeys(names, decoder))
        return decoder

    return register


def nothing(*_: object) -> None:
    """The action of a hint, or of a fence: the simulator has no caches, and one order of memory."""
