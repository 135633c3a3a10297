"""Lines, indentation and names for one emitted function."""

import builtins
import itertools
import keyword
import re
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from turnout.dsl.ir.expressions import Source
from turnout.lowering.emit.prelude import reserved_names

WIDTH = 120
_FUNCTION_NAMES = ("compute", "produce", "transpose", "kernel", "entry")
_OTHER_NAMES = ("arguments", "r", "c", "n", "blocks", "address")

# CuTe rewrites loops and branches with variables of these names, and would overwrite ours in silence.
CUTE_NAMES = ("pred", "self", "yield_self", "write_args", "block_args", "then_block", "else_block")
CUTE_NUMBERED = re.compile(r"((?:start|stop|step)(?:_ori)?|offset|isNegative|loop_\w+|\w+_region|\w+_block)_(\d+)")


def comment(text: str) -> str:
    """A user's text as one comment line."""
    return "# " + "".join(character if character.isprintable() else " " for character in text)[: WIDTH - 20].rstrip()


def text_code(text: str) -> str:
    """A user's text as a literal with no bracket, comma or quote in it, so that `wrap` leaves it whole."""
    escaped = re.sub(rb"[^\w %:=.+*/<>-]", lambda found: b"\\x%02x" % found[0][0], text.encode(errors="replace"))
    return f'b"{escaped.decode()}"'


def wrap(text: str, depth: int) -> str:
    """Indents a line, and breaks a long one after a comma, inside as few brackets as it can."""
    lines, line, nesting = [], "    " * depth + text, 0
    while len(line) > WIDTH and not text.startswith("#"):
        levels = list(itertools.accumulate(((c in "([") - (c in ")]") for c in line), initial=nesting))
        commas = [found.end() for found in re.finditer(r",(?= )", line) if levels[found.end()] > 0]
        # A lambda's parameters stay together, and so do a shape and a coordinate.
        commas = [at for at in commas if not re.search(r"(lambda |\[)[\w, ]{0,16}$", line[:at])]
        if not commas:
            break
        fitting = [at for at in commas if WIDTH // 3 < at <= WIDTH] or commas[:1]
        at = min(fitting, key=lambda at: (levels[at], -at))
        lines.append(line[:at])
        line, nesting = "    " * (depth + 2) + line[at + 1 :], levels[at]
    return "\n".join([*lines, line])


def identifier(text: str) -> str:
    return re.sub(r"^[0-9_]+", "", re.sub(r"[^A-Za-z0-9]+", "_", text))[:40]


class Names:
    """Gives each thing a name of its own, as near to the kernel's as is free."""

    def __init__(self, inherited: "Names | None" = None) -> None:
        self.given: dict[Hashable, str] = dict(inherited.given) if inherited else {}
        self.taken = {*self.given.values(), *reserved_names(), *_FUNCTION_NAMES, *_OTHER_NAMES, *CUTE_NAMES}
        self.taken.update(keyword.kwlist, dir(builtins))
        self.counts: dict[str, int] = {}

    def __getitem__(self, thing: Hashable) -> str:
        """The name of something that has one already."""
        return self.given[thing]

    def __call__(self, thing: Hashable, wish: str) -> str:
        if thing not in self.given:
            stem = identifier(wish)
            name = CUTE_NUMBERED.sub(r"\1\2", stem)
            while not name or name in self.taken:
                self.counts[stem] = count = self.counts.get(stem, 0) + 1
                name = CUTE_NUMBERED.sub(r"\1\2", f"{stem}_{count}") if stem else f"t{count}"
            self.taken.add(name)
            self.given[thing] = name
        return self.given[thing]


class Writer:
    def __init__(self, names: Names) -> None:
        self.names = names
        self.setup: list[str] = []  # Made once, at the top of the function.
        self.lines: list[str] = []
        self.depth = 1
        self.source: Source | None = None
        self.in_block: dict[str, str] = {}  # code -> its name, since the current block's last nested one

    def line(self, text: str) -> None:
        self.lines.append(wrap(text, self.depth))

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(header + ":")
        self.depth += 1
        start = len(self.lines)
        self.in_block = {}
        yield
        self.in_block = {}
        if all(line.lstrip().startswith("#") for line in self.lines[start:]):
            self.line("pass")
        self.depth -= 1

    def cite(self, source: Source | None) -> None:
        """Quotes the kernel's line, unless that was the last one quoted."""
        if source and source != self.source:
            self.source = source
            self.line(comment(f"{source}  {source.text}"))

    def once(self, wish: str, code: str) -> str:
        """The name of an object that the function builds once, before its loops."""
        if code not in self.names.given:
            self.setup.append(wrap(f"{self.names(code, wish)} = {code}", 1))
        return self.names(code, wish)

    def once_in_block(self, wish: str, code: str) -> str:
        """The name of a function that neighbouring lines share. CuTe lets no closure cross into a loop or a branch."""
        if code not in self.in_block:
            self.in_block[code] = self.names(object(), wish)
            self.line(f"{self.in_block[code]} = {code}")
        return self.in_block[code]
