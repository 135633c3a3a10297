"""CuTe's printed notation, read back and evaluated.

    expression  =  term {"o" term}
    term        =  value [":" value]
    value       =  integer | "(" list ")" | "<" list ">" | "Sw" "<" list ">" | name "(" list ")" | pointer
    pointer     =  "smem_ptr[16b](unset)"

`_4` is static and `4` is dynamic. Each part is evaluated as soon as it is read, and the limits below keep that quick.
"""

import difflib
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from turnout.dsl.core import algebra, recast, tiling, tuples
from turnout.dsl.core.compose import composition
from turnout.dsl.core.integers import Dynamic, is_constant
from turnout.dsl.core.layout import Layout, concatenate
from turnout.dsl.core.swizzle import AnyLayout, Swizzle
from turnout.dsl.errors import LayoutError

MAX_LENGTH = 4096
MAX_NESTING = 32
MAX_MODES = 128

_TOKEN = re.compile(
    r"""(?P<integer>_?-?[0-9]+)
      | (?P<pointer>smem_ptr\s*\[\s*(8|16|32|64)b\s*\]\s*\(\s*unset\s*\))
      | (?P<symbol>[(),:<>]|o(?![a-z]))
      | (?P<name>[A-Za-z][A-Za-z0-9_]*)
      | (?P<stray>\S)""",
    re.VERBOSE,
)
_EXCERPT = 50
"""How many characters an error shows on each side of a mistake."""


class _Token(NamedTuple):
    kind: str
    text: str
    start: int


@dataclass(frozen=True)
class _Pointer:
    """Between a swizzle and a layout, says that the swizzle acts on the byte addresses of elements this wide."""

    bits: int

    def __repr__(self) -> str:
        return f"smem_ptr[{self.bits}b](unset)"


def _parameter(value: Any) -> Any:
    """A template parameter is static, though it is written with no underscore."""
    return value.value if isinstance(value, Dynamic) else value


def _swizzle(bits: Any, base: Any, shift: Any) -> Swizzle:
    return Swizzle(*map(_parameter, (bits, base, shift)))


def _layout_of(value: Any) -> AnyLayout:
    return value if isinstance(value, AnyLayout) else Layout(value)


def _eval(layout: Any, coordinate: Any, *more: Any) -> Any:
    if not isinstance(layout, AnyLayout):
        raise LayoutError(f"eval needs a layout, shape:stride, but got {render(layout)}")
    return layout(coordinate, *more)


def _compose(layout: Any, tiler: Any) -> Any:
    if not isinstance(layout, Swizzle):
        return composition(layout, tiler)
    if isinstance(tiler, _Pointer):
        return recast.upcast(tiler.bits // 8, layout @ Layout(1)).swizzle
    return layout if is_constant(_parameter(tiler), 0) else layout @ tiler


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "size": lambda layout: _layout_of(layout).size,
    "cosize": lambda layout: _layout_of(layout).cosize,
    "rank": lambda layout: _layout_of(layout).rank,
    "depth": lambda layout: _layout_of(layout).depth,
    "eval": _eval,
    "composition": _compose,
    "swizzle": lambda bits, base, shift, offset: _swizzle(bits, base, shift)(offset),
    "upcast": lambda factor, layout: recast.upcast(_parameter(factor), layout),
    "downcast": lambda factor, layout: recast.downcast(_parameter(factor), layout),
    **{
        function.__name__: function
        for function in (
            concatenate,
            algebra.coalesce,
            algebra.flatten,
            algebra.filter,
            algebra.complement,
            algebra.right_inverse,
            algebra.left_inverse,
            tiling.logical_divide,
            tiling.zipped_divide,
            tiling.tiled_divide,
            tiling.flat_divide,
            tiling.logical_product,
            tiling.zipped_product,
            tiling.tiled_product,
            tiling.blocked_product,
            tiling.raked_product,
            tiling.tile_to_shape,
        )
    },
}


class _Reader:
    """A recursive-descent parser, with a method for each rule of the grammar above."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.tokens = [_Token(str(match.lastgroup), match[0], match.start()) for match in _TOKEN.finditer(text)]
        self.tokens.append(_Token("end", "", len(text.rstrip())))
        self.position = 0
        self.nesting = 0

    @property
    def next(self) -> _Token:
        return self.tokens[self.position]

    def error(self, token: _Token, message: str) -> LayoutError:
        first = max(token.start - _EXCERPT, 0)
        excerpt = "".join(c if c.isprintable() else " " for c in self.text[first : token.start + _EXCERPT]).rstrip()
        return LayoutError(f"column {token.start + 1}: {message}\n  {excerpt}\n  {' ' * (token.start - first)}^")

    def expected(self, what: str) -> LayoutError:
        found = "the end" if self.next.kind == "end" else repr(self.next.text[:_EXCERPT])
        return self.error(self.next, f"expected {what}, but found {found}")

    def accept(self, symbol: str) -> bool:
        """Moves past the next token if it is this symbol."""
        if self.next.text != symbol:
            return False
        self.position += 1
        return True

    def call(self, token: _Token, function: Callable[..., Any], *args: Any) -> Any:
        """Evaluate one step, and blame `token` if it is refused."""
        try:
            result = function(*args)
            if isinstance(result, int | Dynamic):
                tuples.as_integer(result, "the value")
            if len(tuples.leaves(result.shape if isinstance(result, AnyLayout) else result)) > MAX_MODES:
                raise LayoutError(f"the value has more than {MAX_MODES} modes")
        except LayoutError as error:
            raise self.error(token, str(error)) from None
        return result

    def expression(self) -> Any:
        value = self.term()
        while self.next.text == "o":
            operator = self.next
            self.position += 1
            value = self.call(operator, _compose, value, self.term())
        return value

    def term(self) -> Any:
        start, value = self.next, self.value()
        return self.call(start, Layout, value, self.value()) if self.accept(":") else value

    def value(self) -> Any:
        token = self.next
        if token.text in ("(", "<"):
            return self.call(token, tuple, self.group(token.text))
        if token.kind not in ("integer", "pointer", "name"):
            raise self.expected("an integer, a tuple or a function")
        self.position += 1
        if token.kind == "integer":
            number = int(token.text.removeprefix("_"))
            return self.call(token, int if token.text.startswith("_") else Dynamic, number)
        if token.kind == "pointer":
            return _Pointer(int(re.sub(r"\D", "", token.text)))
        return self.application(token)

    def application(self, name: _Token) -> Any:
        function, opening = (_swizzle, "<") if name.text == "Sw" else (FUNCTIONS.get(name.text), "(")
        if function is None:
            raise self.error(name, f"unknown function {name.text[:_EXCERPT]!r}; {_suggest(name.text)}")
        args = self.group(opening)
        signature = inspect.signature(function)
        try:
            signature.bind(*args)
        except TypeError:
            wanted = ", ".join(signature.parameters)
            raise self.error(name, f"{name.text} takes ({wanted}), but got {len(args)}") from None
        return self.call(name, function, *args)

    def group(self, opening: str) -> tuple[Any, ...]:
        if self.nesting == MAX_NESTING:
            raise self.error(self.next, f"brackets are nested more than {MAX_NESTING} deep")
        if not self.accept(opening):
            raise self.expected(repr(opening))
        closing = ")" if opening == "(" else ">"
        self.nesting += 1
        items = []
        while not self.accept(closing):
            items.append(self.expression())
            if not self.accept(",") and self.next.text != closing:
                raise self.expected(f"',' or {closing!r}")
        self.nesting -= 1
        return tuple(items)


def _suggest(name: str) -> str:
    close = difflib.get_close_matches(name, FUNCTIONS, n=1)
    return f"did you mean {close[0]!r}?" if close else f"there are {', '.join(sorted(FUNCTIONS))}"


def evaluate(text: str) -> Any:
    """The value of an expression: an integer, a tuple, a layout or a swizzle. A mistake raises `LayoutError`."""
    if len(text) > MAX_LENGTH:
        raise LayoutError(f"the expression is longer than {MAX_LENGTH} characters")
    reader = _Reader(text)
    value = reader.expression()
    if reader.next.kind != "end":
        raise reader.expected("the end")
    return value


def render(value: Any) -> str:
    """The text that `evaluate` reads back as `value`."""
    if isinstance(value, tuple) and any(isinstance(leaf, Layout) for leaf in tuples.leaves(value)):
        return f"<{','.join(map(render, value))}>"
    return tuples.show(value)
