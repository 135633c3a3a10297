"""Random kernels as source text, on all five branches: integers and bits, shapes, choosing, random numbers, products,
early exits, atomics and flags. `random_source/` writes them.

The interpreter shares the tracer and its helpers, so each kernel is first held to plain NumPy. The compiled code is
then held to the interpreter, exactly and with the race detector on. Or else it is refused, at one of its own lines.

    python tests/support/random_sources.py FIRST LAST [FAMILY...]    # a range of seeds
    python tests/support/random_sources.py --reduce SEED [FAMILY...]    # the least of a kernel that fails as it does
"""

import re
import sys
import time
from typing import Annotated, NamedTuple

import numpy as np
from random_source import control, memory, plain
from random_source.writer import ITEMS, SEED, Tensor, Writer

import turnout as tn
from turnout._kernel import definition_of
from turnout.dsl.arch import Branch
from turnout.lowering.driver.build import lower_variant
from turnout.providers.interface import describe_interface
from turnout.tools.check.arrays import Leeway
from turnout.tools.check.variant import Checker

CAPABILITIES = (90, 80, 120, 89, 90, 86)
FILE = "random_source.py"
STEPS = 5


class Sample(NamedTuple):
    lines: list[str]  # of the body of `tn.tiles`
    tensors: dict[str, Tensor]
    schedule: dict
    capability: int

    @property
    def used(self):
        words = set(re.findall(r"\w+", " ".join(self.lines)))
        return {name: tensor for name, tensor in self.tensors.items() if name in words}

    @property
    def source(self):
        parameters = [f"    {name}: Annotated[{tensor.annotation}]," for name, tensor in self.used.items()]
        head = ["def program(", *parameters, "    seed: tn.i64,", "):", f"    for (item,) in tn.tiles({ITEMS}):"]
        return "\n".join([*head, *(f"        {line}" for line in self.lines)])

    def __str__(self):
        shapes = ", ".join(f"{name} {tensor.values.shape}" for name, tensor in self.used.items())
        return f"# sm{self.capability}, tn.Schedule(**{self.schedule}); {shapes}\n{self.source}"


def sample(seed, families=()):
    """Each kernel draws on a few of the families of steps, so that those meet often."""
    w = Writer(seed, CAPABILITIES[seed % len(CAPABILITIES)])
    families = list(families or control.FAMILIES)
    w.families = w.rng.sample(families, min(w.pick(2, 3, 4), len(families)))
    control.grow(w, STEPS)
    memory.store(w)
    memory.store_unused(w)
    return Sample(w.lines, w.tensors, w.schedule, w.capability)


def _defined(source, language):
    names = {"Annotated": Annotated, "tn": language}
    exec(compile(source, FILE, "exec"), names)
    return names["program"]


def in_numpy(sample):
    arrays = {name: tensor.values.copy() for name, tensor in sample.used.items()}
    views = {name: plain.View(array) for name, array in arrays.items()}
    with np.errstate(all="ignore"):
        _defined(plain.runnable(sample.source), plain)(**views, seed=plain.tile(SEED, tn.i64))
    return arrays


def kernel_of(sample):
    inputs = {name: tensor.values for name, tensor in sample.used.items()} | {"seed": SEED}
    return tn.kernel(schedule=tn.Schedule(**sample.schedule), check_inputs=lambda: inputs)(_defined(sample.source, tn))


def check(sample, compiles=True):
    """Gives "right", or a refusal. Anything else raises."""
    wanted = in_numpy(sample)
    definition = definition_of(kernel_of(sample))
    try:
        program = definition.trace(Branch(sample.capability), {})
        checker = Checker(definition, describe_interface(definition), program, {}, seed=0)
        for name, array in wanted.items():
            got = checker.expected[0].after[name].array
            exact = float if array.dtype.kind not in "iub" else array.dtype
            np.testing.assert_array_equal(got.astype(exact), array.astype(exact), f"{name} in the interpreter")
        if not compiles:
            return "right"
        compiled = lower_variant(program, {}).compile()
    except tn.KernelError as error:
        if not re.search(rf"{FILE}:\d+", str(error)):
            raise
        return f"refused: {error}"

    # All cases have these inputs. The first has gaps between its rows, and the second shuffles the warps.
    checker.expected = checker.expected[:2]
    checker.leeways = {name: Leeway(share=0) for name in checker.leeways}
    _, fault, _, notes = checker.check(compiled, locates=False)
    assert not fault or "write nothing" in fault, fault
    assert not notes, notes
    return "right"


def outcome(sample):
    try:
        return check(sample)
    except Exception as fault:
        return f"FAULT {type(fault).__name__}: {' '.join(str(fault).split())}"


def reduced(sample):
    """Drops lines and blocks, for as long as the outcome starts with the same words."""

    def kind(candidate):
        return re.sub(r"\w*\d\w*", "", outcome(candidate)).split()[:5]

    wanted, number = kind(sample), len(sample.lines)
    while number := min(number, len(sample.lines)):
        number -= 1
        for lines in _without(sample.lines, number):
            candidate = sample._replace(lines=lines)
            if kind(candidate) == wanted:
                sample = candidate
                break
    return sample


def _without(lines, number):
    """With a line and its block gone; or with the line's value given a name that it is made from."""
    indent = len(lines[number]) - len(lines[number].lstrip())
    end = next((n for n in range(number + 1, len(lines)) if not lines[n].startswith(" " * (indent + 1))), len(lines))
    yield lines[:number] + lines[end:]
    if end > number + 1:
        yield lines[:number] + [line[4:] for line in lines[number + 1 : end]] + lines[end:]
    elif found := re.fullmatch(r"\s*(v\d+) = (.*)", lines[number]):
        for source in dict.fromkeys(re.findall(r"\bv\d+", found[2])):
            yield lines[:number] + [re.sub(rf"\b{found[1]}\b", source, line) for line in lines[end:]]


if __name__ == "__main__":
    first, last, *chosen = sys.argv[1:]
    if first == "--reduce":
        least = reduced(sample(int(last), chosen))
        print(least, outcome(least), sep="\n")
    else:
        for seed in range(int(first), int(last)):
            started, result = time.monotonic(), outcome(sample(seed, chosen))
            print(seed, f"{time.monotonic() - started:.0f} s", result.splitlines()[0][:300], flush=True)
