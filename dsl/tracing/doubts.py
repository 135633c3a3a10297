"""Decides whether a change to Python's state, made inside a run-time block, matters to the kernel.

A scratch field or a cache does not, and a sign that a branch flips does. To tell them apart, the kernel is traced
again with the change undone at the block's end, as if the block had not run. The program must come out the same.
"""

from collections.abc import Callable, Collection, Sequence

from turnout.dsl.errors import KernelError
from turnout.dsl.ir.printer import show_block
from turnout.dsl.ir.statements import Block

Undo = Callable[[], None]
MOST_TRIED_ALONE = 16  # blocks. All of them are also tried together.


class Doubts:
    """The changes to Python's state that one trace saw inside run-time blocks, each with the error that it may earn.

    Blocks are numbered in the order in which they start. As a context manager, it undoes changes to globals at the end.
    """

    def __init__(self, skipped: Collection[int] = ()) -> None:
        self.skipped = skipped  # the blocks whose changes this trace undoes
        self.next_number = 0
        self.refusals: dict[int, KernelError] = {}
        self.lasting: list[Undo] = []  # of changes to globals, for the trace's end: the next must not start from them

    def number_block(self) -> int:
        self.next_number += 1
        return self.next_number

    def add(self, number: int, refusal: KernelError, undos: Sequence[Undo], lasting: Sequence[Undo]) -> None:
        """Notes that a block changed something. If this trace pretends that the block did not run, undoes that."""
        self.refusals.setdefault(number, refusal)
        self.lasting += lasting
        if number in self.skipped:
            for undo in undos:
                undo()

    def __enter__(self) -> "Doubts":
        return self

    def __exit__(self, *failure: object) -> None:
        for undo in reversed(self.lasting):
            undo()


def refuse_what_matters(doubts: Doubts, program: Block, trace: Callable[[Doubts], Block]) -> None:
    """Raises the refusal of a block without whose changes `trace` gives another program, or none."""
    wanted, refusals = show_block(program, named=False), list(doubts.refusals.items())
    trials: list[tuple[Collection[int], KernelError]] = [([n], error) for n, error in refusals[:MOST_TRIED_ALONE]]
    # A block that set what another had set already raised no doubt, so the last trial skips every one.
    trials.append((range(doubts.next_number + 1), refusals[0][1]))
    for skipped, refusal in trials:
        try:
            with Doubts(skipped) as trial:
                is_same = show_block(trace(trial), named=False) == wanted
        except Exception:  # The kernel's own code may fail in any way without the change.
            is_same = False
        if not is_same:
            raise refusal
