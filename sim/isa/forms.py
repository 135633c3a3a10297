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


class Role(enum.Enum):
    """What an instruction is to an asynchronous product, which owns its registers until a wait completes it."""

    NONE = enum.auto()
    MOVE = enum.auto()  # It only copies a register, so it may take an accumulator that is still in flight.
    MULTIPLY = enum.auto()  # It starts a product. Its inputs are the accumulator, A, B and whether to accumulate.
    FENCE = enum.auto()  # It names no register, but follows every earlier write to one.
    COMMIT = enum.auto()  # It closes a group of products.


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
    role: Role = Role.NONE


# What a decoder may know of an operand: an integer literal's value, a vector's length as "{4", and otherwise
# "p" for a predicate, "[" for an address, "|" for a second destination and "r" for anything else.
Shape = int | str


class Spelling:
    """An opcode as a decoder reads it: `ld.global.v2.f32` has the name `ld` and three modifiers."""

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
        """Consumes a modifier, and says whether it was there."""
        return self.option(name) is not None

    def one_of(self, *names: str) -> str:
        """Like `option`, but one of them must be there."""
        found = self.option(*names)
        if found is None:
            wanted = ", ".join(f".{name}" for name in names[:12])
            if len(names) > 12:
                wanted += ", ..."
            if len(names) > 1:
                wanted = f"one of {wanted}"
            raise Fault(f"the simulator has `{self.name}` only with {wanted}")
        return found

    def require(self, *names: str) -> None:
        for name in names:
            self.one_of(name)

    def literal(self, position: int) -> int:
        """The value of an operand that must be an integer literal."""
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


def only_if(present: object, word: str) -> str:
    """The word of a signature for an operand that some spellings lack."""
    return word if present else ""


def repeated(word: str, count: int) -> str:
    """The words of a signature for `count` operands of one type."""
    return " ".join([word] * count)


def nothing(*_: object) -> None:
    """The action of a hint: the simulator has no caches."""
