"""Random kernels that mix Python's own statements with run-time control, against plain Python on NumPy.

The reference interpreter shares the tracer, so it cannot see a statement that the tracer misreads. Here each program
is written twice: as a kernel, and with `if`, `range` and plain assignment. The kernel must give the same result, or be
refused at one of its own lines.

    python tests/support/random_python.py FIRST LAST    # TURNOUT_BACKEND and TURNOUT_ARCH apply
"""

import collections
import random
import re
import sys
from typing import Annotated

import numpy as np

import turnout as tn

INPUTS, OUTPUTS, ITEMS = 4, 12, 24
LARGE = [-(2**31), -(2**30), 2**16 + 1, 2**30, 1103515245, 2**31 - 1]
HEADER = f"""\
def program(
    x: Annotated[tn.In, tn.i32, "items", {INPUTS}],
    table: Annotated[tn.In, tn.i32, "n"],
    out: Annotated[tn.Out, tn.i32, "items", {OUTPUTS}],
):
    for (item,) in tn.tiles(x.shape[0]):
        a, b, c, d = (tn.load(x[item, n]) for n in range({INPUTS}))
        u = tn.var(a)
        v = tn.var(b)
        s, t, old, tile, box, thing = 1, 2, c, d, [3, 4], Thing()
"""


class Thing:
    sign = 1


class Writer:
    """`daring` is the share of statements that the tracer cannot record."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.daring = self.rng.choice([0, 0.05, 0.2])
        self.lines, self.count = HEADER.splitlines(), 0
        self.block(2, [], in_loop=True, budget=8)
        for n, name in enumerate(["u", "v", *self.rng.sample(["s", "t", "old", "tile", "box[0]", "thing.sign"], 2)]):
            self.lines.append(f"        tn.store(out[item, {n}], {name})")

    def static(self):
        return self.rng.choice(["s", "t", "box[0]", "len(box)", "thing.sign", str(self.rng.randint(-9, 9))])

    def value(self, names, depth=2):
        """A run-time integer."""
        rng = self.rng
        if depth == 0:
            return rng.choice(["a", "b", "c", "d", "u", "v", "old", "tile", "item", *names, *names])
        left, right = self.value(names, depth - 1), self.value(names, rng.randrange(depth))
        other = rng.choice([right, self.static(), str(rng.choice(LARGE))])
        return rng.choice(
            [
                f"({left} {rng.choice('++--**&|^')} {other})",
                f"({left} {rng.choice('+-*')} {other})",
                f"({left} {rng.choice(['//', '%'])} {rng.choice([right, '8', '100', '-3'])})",
                f"({left} {rng.choice(['<<', '>>'])} {rng.choice([right, '1', '30'])})",
                f"tn.{rng.choice(['minimum', 'maximum'])}({left}, {other})",
                f"tn.where({self.condition(names, depth - 1)}, {left}, {other})",
                f"tn.cdiv({left}, {rng.choice([right, '4', '7'])})",
                f"{rng.choice(['abs', '-', '~'])}({left})",
                f"element(table, {left}, {right}, {rng.choice([1, 4, 6])})",
            ]
        )

    def condition(self, names, depth=1):
        left = self.value(names, depth)
        if self.rng.random() < self.daring / 4:
            return f"({left} in {{0, 1, 2}})"
        return f"({left} {self.rng.choice(['<', '>=', '!=', '<='])} {self.rng.choice([self.value(names, 0), '1'])})"

    def fresh(self, prefix):
        self.count += 1
        return f"{prefix}{self.count}"

    def block(self, indent, names, in_loop, budget):
        names = list(names)
        for _ in range(self.rng.randint(1, budget)):
            self.statement(indent, names, in_loop, budget // 2)

    def statement(self, indent, names, in_loop, budget):
        rng = self.rng

        def line(text):
            self.lines.append("    " * indent + text)

        if rng.random() < self.daring * (indent - 1):
            leaving = ["continue", "break"] if in_loop else ["return a"]
            changing = [f"s = {self.static()}", "t += 1", "box[0] += 1", "box.append(0)", "thing.sign = -1"]
            rebinding = ["old = u", "old = v.copy()", "tile = c", f"tile = {self.value(names)}"]
            line(rng.choice([*leaving, *changing, *rebinding] if in_loop else leaving))
            return
        kinds = ["set", "add", "name", "copy", "store"] + ["when", "when", "loop", "range", "if", "helper"] * bool(
            budget
        )
        match rng.choice(kinds):
            case "set":
                line(f"{rng.choice('uv')}.set({self.value(names)})")
            case "add":
                line(
                    f"{rng.choice('uv')}.set(u * 31 + {self.value(names)})"
                    if not in_loop
                    else f"u += {self.value(names)}"
                )
            case "name":
                line(f"{(name := self.fresh('w'))} = {self.value(names)}")
                names.append(name)
            case "copy":
                line(f"{(name := self.fresh('w'))} = {rng.choice('uv')}" + ".copy()" * (rng.random() > self.daring * 3))
                names.append(name)
            case "store":
                line(f"tn.store(out[item, {rng.randrange(4, OUTPUTS)}], {self.value(names)})")
            case "when":
                line(f"with tn.when({self.condition(names)}):")
                self.block(indent + 1, names, in_loop, budget)
            case "if":
                line(f"if {self.static()} > 1:")
                self.block(indent + 1, names, in_loop, budget)
            case "loop":
                line(f"for {(index := self.fresh('j'))} in tn.loop({self.value(names, 1)} % 4):")
                self.block(indent + 1, [*names, index], in_loop, budget)
            case "range":
                line(f"for {(index := self.fresh('k'))} in range(2):")
                self.block(indent + 1, [*names, f"(a + {index})"], in_loop, budget)
            case "helper":
                line(f"def {(helper := self.fresh('helper'))}():")
                line("    nonlocal u, v")
                self.block(indent + 1, names, False, budget)
                line(f"    return {self.value(names)}")
                line(f"v.set({helper}() + 0)")


class Plain:
    """What stands for `tn` in the plain program."""

    In = Out = i32 = None
    minimum, maximum = np.minimum, np.maximum
    var = np.int32

    def load(element):
        return element

    def tiles(count):
        return [(np.int32(item),) for item in range(count)]

    def loop(count):
        return map(np.int32, range(count))

    def where(condition, if_true, if_false):
        return np.int32(if_true if condition else if_false)

    def cdiv(a, b):
        return np.int64(-(-int(a) // int(b)) if b else 0).astype(np.int32)


def traced_element(table, start, number, size):
    return tn.load(table[start:].tiled(size)[number][size - 1])


def plain_element(table, start, number, size):
    place = int(start) + int(number) * size + size - 1
    return table[place] if number >= 0 and 0 <= place < len(table) else np.int32(0)


def as_plain_python(source):
    source = re.sub(r"with tn\.when\((.*)\):", r"if \1:", source)
    source = re.sub(r"(\w)\.set\((.*)\)", r"\1 = \2", source)
    return re.sub(r"tn\.store\((out\[.*?\]), (.*)\)", r"\1 = \2", source)


def defined(source, **names):
    names |= {"Annotated": Annotated, "Thing": Thing}
    exec(compile(source, "random_program.py", "exec"), names)
    return names["program"]


def outcome(seed):
    """ "right" or "refused". A wrong result, or a refusal of a program that dared nothing, fails."""
    writer = Writer(seed)
    source = "\n".join(writer.lines)
    rng = np.random.default_rng(seed)
    x = np.where(
        rng.random((ITEMS, INPUTS)) < 0.25, rng.choice(LARGE, (ITEMS, INPUTS)), rng.integers(-3, 6, (ITEMS, INPUTS))
    )
    x, table = np.int32(x), np.arange(1, 30, dtype=np.int32)
    got, want = np.zeros((2, ITEMS, OUTPUTS), np.int32)
    try:
        tn.kernel(defined(source, tn=tn, element=traced_element))(x, table, got)
    except tn.Error as error:
        assert writer.daring and re.match(r".*random_(program|python)\.py:\d+: ", str(error)), f"{source}\n{error}"
        return "refused"
    with np.errstate(all="ignore"):
        defined(as_plain_python(source), tn=Plain, element=plain_element)(x, table, want)
    np.testing.assert_array_equal(got, want, err_msg=f"seed {seed}:\n{source}")
    return "right"


if __name__ == "__main__":
    print(dict(collections.Counter(map(outcome, range(int(sys.argv[1]), int(sys.argv[2]))))))
