"""What a running Python function will do next, read from its bytecode.

The tracer sees only the calls that a kernel makes. It asks here about what lies between them: which variables are
read again, and how a `with` block was left. Bytecode serves where source would not, as at a prompt.
"""

import bisect
import dis
import functools
import inspect
import itertools
from collections.abc import Iterator
from dis import Instruction
from types import CodeType, FrameType

_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_TIDYING = ("NOP", "NOT_TAKEN", "EXTENDED_ARG", "POP_TOP", "POP_EXCEPT")
_UNPACKING = ("STORE_", "UNPACK_", "SWAP", "COPY", "EXTENDED_ARG")

Span = tuple[tuple[int, int], tuple[int, int]]  # the line and column of its start, and of its end


class Position:
    """The instruction that a frame was running when this was made."""

    def __init__(self, frame: FrameType) -> None:
        self.code, self.offset = frame.f_code, frame.f_lasti

    @functools.cached_property
    def flow(self) -> "_Flow":
        return _flow_of(self.code)

    @property
    def index(self) -> int:
        return self.flow.index_of(self.offset)

    def reads_later(self, name: str, after_assignment: bool = False) -> bool:
        """Whether some path from here, or from the assignment that comes next, reads the variable's value."""
        here = self.index + 1 if after_assignment else self.index
        if after_assignment and ("LOAD", name) in self.flow.uses[here]:
            return True
        return _reads_after(self.flow, here, name)

    def assigned_names(self) -> set[str]:
        """The variables to which the running statement assigns its value."""
        index, instructions = self.index + 1, self.flow.instructions
        while not instructions[index].opname.startswith(("STORE_", "POP_TOP", *_ENDS)):
            is_forward_jump = instructions[index].opname == "JUMP_FORWARD"
            index = self.flow.index_of(instructions[index].argval) if is_forward_jump else index + 1
        names = set()
        while instructions[index].opname.startswith(_UNPACKING):
            names |= {name for verb, name in self.flow.uses[index] if verb == "STORE"}
            index += 1
        return names

    def name_updated(self) -> str | None:
        """The variable on the left of the running `+=`, if it is one."""
        return next((name for verb, name in self.flow.uses[self.index + 1] if verb == "STORE"), None)

    def is_parameter(self, name: str) -> bool:
        return name in inspect.getargs(self.code).args

    def is_unpacked(self, name: str) -> bool:
        """Whether the variable is given an item of something, by a `for` or as in `a, b = pair`."""
        opnames = [each.opname for each in self.flow.instructions]
        for index in (n for n, uses in enumerate(self.flow.uses) if ("STORE", name) in uses):
            source = next(n for n in reversed(range(index)) if not opnames[n].startswith(("STORE_", "EXTENDED_ARG")))
            if opnames[source].startswith(("FOR_ITER", "UNPACK_")) and opnames[source - 1] != "BUILD_TUPLE":
                return True
        return False

    def mentioned_names(self) -> list[str]:
        """The variables that the running call reads, in order."""
        spans, uses, last = self.flow.spans, self.flow.uses, self.index
        # One instruction may end a statement and start the next, and then has the first one's place.
        places = {n: spans[n + 1 if len(uses[n]) > 1 else n] for n in range(last) if uses[n]}
        within = [n for n, place in places.items() if _contains(spans[last], place)]
        return [name for index in within for verb, name in uses[index] if verb == "LOAD"]

    def line_that_assigns(self, name: str) -> int | None:
        """The first such line after this position."""
        later = range(self.index, len(self.flow.instructions))
        lines = (self.flow.spans[n][0][0] for n in later if ("STORE", name) in self.flow.uses[n])
        return next(lines, None)

    def line_that_jumped(self, entry: "Position") -> int | None:
        """If this leaves the `with` block of `entry` by `break`, `continue` or `return`, the line of that statement.

        Python compiles a copy of the block's exit for each way out. The ordinary one goes on just as the block's
        exception handler does when it swallows an exception.
        """
        flow = self.flow
        # A `with` block ends by calling `__exit__(None, None, None)`. Python 3.11 puts a PRECALL before each call.
        call = self.index - 1 if flow.instructions[self.index - 1].opname == "PRECALL" else self.index
        start = call - 3
        arguments = [(each.opname, each.argval) for each in flow.instructions[start:call]]
        if arguments.count(("LOAD_CONST", None)) != 3:
            return None  # It is no `with` statement: a generator holds the block open, say.
        ordinary = flow.after_with(entry.index)
        after_call = self.index + (2 if flow.instructions[self.index].opname == "PRECALL" else 1)
        if ordinary is None or flow.go_on_alike(after_call, ordinary):
            return None
        first_line = flow.spans[entry.index][0][0]
        lines = (span[0][0] for span in reversed(flow.spans[entry.index : start]))
        return next((line for line in lines if line > first_line), first_line)


@functools.lru_cache(maxsize=8192)  # Every variant of a kernel asks the same questions.
def _reads_after(flow: "_Flow", start: int, name: str) -> bool:
    pending, seen = flow.successors(start), set()
    while pending:
        index = pending.pop()
        if index in seen:
            continue
        seen.add(index)
        use = next((verb for verb, variable in flow.uses[index] if variable == name), None)
        if use == "LOAD":
            return True
        if use is None:
            pending += flow.successors(index) + flow.catchers(index)
    return False


@functools.lru_cache(maxsize=1024)
def _flow_of(code: CodeType) -> "_Flow":
    return _Flow(code)


class _Flow:
    """A function's instructions by index, with the jumps between them."""

    def __init__(self, code: CodeType) -> None:
        bytecode = dis.Bytecode(code)
        self.instructions = list(bytecode)
        self.offsets = [each.offset for each in self.instructions]
        self.spans = [_span(each) for each in self.instructions]
        self.handlers = bytecode.exception_entries  # type: ignore[attr-defined]
        # From Python 3.12, a comprehension borrows its variable's slot from the function, and restores it.
        borrowed = [(each.argval, _span(each)) for each in self.instructions if each.opname == "LOAD_FAST_AND_CLEAR"]
        self.uses = [
            [
                (verb, name)
                for verb, name in _variable_uses(each)
                if not any(name == other and _contains(span, _span(each)) for other, span in borrowed)
            ]
            for each in self.instructions
        ]

    def index_of(self, offset: int) -> int:
        return bisect.bisect_right(self.offsets, offset) - 1

    def successors(self, index: int) -> list[int]:
        """The instructions that can run next, exceptions aside. One that simply follows comes last."""
        instruction = self.instructions[index]
        jumps = [self.index_of(instruction.argval)] if instruction.opcode in dis.hasjrel else []
        if instruction.opname.startswith(("JUMP_FORWARD", "JUMP_BACKWARD", *_ENDS)):
            return jumps
        return [*jumps, index + 1]

    def handler(self, index: int) -> tuple[int, bool] | None:
        """Where an exception from this instruction leads, and whether that is the exit of a `with` block."""
        for entry in self.handlers:
            if entry.start <= self.offsets[index] < entry.end:
                start = self.index_of(entry.target)
                return start, self.instructions[start + 1].opname == "WITH_EXCEPT_START"
        return None

    def catchers(self, index: int) -> list[int]:
        """The `except` or `finally` clause around this instruction, if there is one."""
        handler = self.handler(index)
        return [handler[0]] if handler and not handler[1] else []

    def after_with(self, index: int) -> int | None:
        """Where the handler of the `with` block that starts at this instruction goes on, if that is one."""
        following = (n for n in itertools.count(index + 1) if self.instructions[n].opname != "CALL")
        handler = self.handler(next(following))
        if handler is None or not handler[1]:
            return None
        test = next(each for each in self.instructions[handler[0] :] if each.opcode in dis.hasjrel)
        return self.index_of(test.argval)

    def go_on_alike(self, first: int, second: int) -> bool:
        """Whether two places lead to the same instructions. Python may have copied those that end a function."""
        for (one, ours), (other, theirs) in zip(self._path(first), self._path(second)):
            if one == other:
                return True
            if ours.opname.replace("_BORROW", "") != theirs.opname.replace("_BORROW", ""):  # One copy may be tuned.
                return False
            if ours.opcode in dis.hasjrel:
                if not self.go_on_alike(self.index_of(ours.argval), self.index_of(theirs.argval)):
                    return False
            elif ours.argval != theirs.argval:
                return False
        return True

    def _path(self, index: int) -> Iterator[tuple[int, Instruction]]:
        """The instructions that do something, as far as the function's end, with no conditional jump taken."""
        while True:
            instruction = self.instructions[index]
            if not instruction.opname.startswith(("JUMP_FORWARD", "JUMP_BACKWARD", *_TIDYING)):
                yield index, instruction
            if instruction.opname in _ENDS:
                return
            index = self.successors(index)[-1]


def _variable_uses(instruction: Instruction) -> list[tuple[str, str]]:
    """Each "LOAD" or "STORE" of a function's own variable. Some instructions do two, as `STORE_FAST_LOAD_FAST`."""
    words = instruction.opname.split("_")
    if not {"FAST", "DEREF", "CLOSURE"} & set(words):
        return []
    verbs = ["LOAD" if word == "LOAD" else "STORE" for word in words if word in ("LOAD", "STORE", "DELETE")]
    names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
    return list(zip(verbs, names))


def _span(instruction: Instruction) -> Span:
    line, end_line, column, end_column = (number or 0 for number in instruction.positions or (0, 0, 0, 0))
    return (line, column), (end_line, end_column)


def _contains(outer: Span, inner: Span) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]
