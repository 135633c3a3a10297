"""Users' names and messages in C, where they must stay text: as literals, in comments and as identifiers."""

import codecs
import re
import textwrap
import unicodedata
from collections.abc import Iterable, Iterator
from importlib import resources

WIDTH = 120
INDENT = "    "

_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await co_return co_yield compl
    concept const const_cast consteval constexpr constinit continue decltype default delete do double dynamic_cast else
    enum explicit export extern false float for friend goto if inline int long mutable namespace new noexcept not not_eq
    nullptr operator or or_eq private protected public register reinterpret_cast requires restrict return short signed
    sizeof static static_assert static_cast struct switch template this thread_local throw true try typedef typeid
    typename typeof typeof_unqual union unsigned using virtual void volatile wchar_t while xor xor_eq
"""
_MACROS = """
    I L_ctermid L_cuserid L_tmpnam P_tmpdir complex errno i386 imaginary linux math_errhandling noreturn sched_priority
    stderr stdin stdout unix
"""
_TAKEN = frozenset((_KEYWORDS + _MACROS).split())
# What a header may define: a name in capitals, a type, and the prefixes of CUDA, DLPack, <inttypes.h> and our own code.
_MAY_BE_TAKEN = re.compile(r"[A-Z][A-Z0-9_]+|.*_t|(cu[A-Z]|CU|DL|kDL|PRI|SCN|M_|tn_|TN_|turnout_|TURNOUT_).*")

_ESCAPES = {ord("\\"): "\\\\", ord('"'): '\\"', ord("?"): "\\?", ord("\n"): "\\n", ord("\t"): "\\t"}
_BYTES = {byte: _ESCAPES.get(byte, chr(byte) if 32 <= byte < 127 else f"\\{byte:03o}") for byte in range(256)}


def _escaped(content: bytes) -> str:
    """An octal escape has three digits, so it never takes in what follows. Two question marks may start a trigraph."""
    return codecs.decode(content, "latin-1").translate(_BYTES)


def literal(text: str) -> str:
    """A string literal, in UTF-8. A null character would end it, so that is spelled out."""
    return '"' + _escaped(text.replace("\0", "\\0").encode(errors="backslashreplace")) + '"'


def literal_lines(pieces: Iterable[bytes]) -> Iterator[str]:
    """Lines that C joins into one literal. Compilers read these many times faster than a list of numbers."""
    return (f'"{_escaped(piece)}"' for piece in pieces)


def comment(text: str, indent: str = "") -> str:
    """A comment that nothing in the text can end. A line that starts with a space is kept as it is, and others wrap."""
    lines = []
    for line in text.split("\n"):
        safe = re.sub(r"[^ -~]", lambda found: ascii(found[0])[1:-1], line)
        safe = re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", safe)
        wrapped = [safe] if safe.startswith(" ") else textwrap.wrap(safe, WIDTH - len(indent) - 6) or [""]
        lines += [each + "." if each.endswith("\\") else each for each in wrapped]  # That would join two lines.
    return f"{indent}/* " + f"\n{indent} * ".join(lines).replace(" * \n", " *\n") + " */"


def word(text: str) -> str:
    """The letters, digits and single underscores of a name, with accents dropped."""
    plain = "".join(char for char in unicodedata.normalize("NFKD", text) if not unicodedata.combining(char))
    return re.sub(r"[^A-Za-z0-9]+", "_", plain).strip("_")


class Names:
    """Hands out the identifiers of one scope, each only once."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self.taken = set(reserved)

    def unique(self, wanted: str, *suffixes: str) -> str:
        """The name as it is, or with a number. It is also free with each suffix, and is then taken with those too."""
        name, number = wanted, 1
        while any(name + suffix in self.taken for suffix in ("", *suffixes)):
            number += 1
            name = f"{wanted.rstrip('_')}_{number}"
        self.taken.update(name + suffix for suffix in ("", *suffixes))
        return name

    def for_users(self, text: str) -> str:
        """As near to a user's name as C and C++ allow. One that they might have a use for gets an underscore."""
        name = word(text)
        if not name or name[0].isdigit():
            name = f"t{name}"
        if name in _TAKEN or name in self.taken or _MAY_BE_TAKEN.fullmatch(name):
            name += "_"
        return self.unique(name)


def integer(value: int) -> str:
    """C reads -9223372036854775808 as the negation of a number that is too large."""
    return "INT64_MIN" if value == -(2**63) else str(value)


def braced(items: Iterable[object]) -> str:
    """An initialiser. C99 has no empty one."""
    return "{" + (", ".join(map(str, items)) or "0") + "}"


def indented(lines: Iterable[str]) -> list[str]:
    return [INDENT + line if line else "" for line in lines]


def folded(
    start: str, items: Iterable[str], end: str, separator: str = ", ", indent: str = "", width: int = WIDTH
) -> list[str]:
    """A list on as few lines as fit, with later ones indented, by default as far as its first item."""
    indent = indent or " " * len(start)
    lines, is_first = [start], True
    for item in items:
        if is_first:
            lines[-1] += item
        elif len(lines[-1] + separator + item + end) <= width - len(INDENT):
            lines[-1] += separator + item
        else:
            lines[-1] += separator.rstrip()
            lines.append(indent + item)
        is_first = False
    lines[-1] += end
    return lines


def handwritten(name: str) -> str:
    """A file of the folder `c`."""
    return (resources.files(__package__) / "c" / name).read_text(encoding="ascii").rstrip()
