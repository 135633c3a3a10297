"""Which of attention's variants exist, and a few that hold every pair of axis values between them."""

import itertools
import random
from functools import cache

import turnout as tn
from turnout._kernel import definition_of
from turnout.dsl.arch import Branch
from turnout.dsl.errors import RuledOut
from turnout.dsl.switches import spell
from turnout.kernels.attention import attention
from turnout.kernels.attention.schedules import schedule

AXES = definition_of(attention).signature.axes
PLAIN = {name: axis.off for name, axis in AXES.items()} | {"dtype": tn.bf16, "head_dim": 128}
FEATURES = ["softcap", "varlen", "paged_kv", "append_kv", "pack_gqa", "split", "short"]  # on somewhere by default


def plan(arch, **changes):
    return definition_of(attention).plan(Branch(arch), PLAIN | changes)


def name_of(choice):
    """The axes that are not off."""
    return "-".join(
        axis if value is True else spell(value) for axis, value in choice.items() if value != AXES[axis].off
    )


def pairs_of(choice):
    return set(itertools.combinations([(axis, spell(value)) for axis, value in choice.items()], 2))


@cache
def existing(arch):
    found = []
    for values in itertools.product(*(axis.values for axis in AXES.values())):
        choice = dict(zip(AXES, values))
        try:
            with arch.as_arch() as seen:
                schedule(seen, **choice)
        except RuledOut:
            continue
        found.append(choice)
    return found


@cache
def covering(arch):
    """Greedy, and the same each time."""
    candidates = [(choice, pairs_of(choice)) for choice in existing(arch)]
    random.Random(arch.value).shuffle(candidates)
    missing, chosen = set().union(*(pairs for _, pairs in candidates)), []
    while missing:
        choice, pairs = max(candidates, key=lambda candidate: len(candidate[1] & missing))
        chosen.append(choice)
        missing -= pairs
    return chosen


def sample(arch):
    """One of the covering variants that is quick to simulate, and that a torch function can pick."""
    picked = (choice for choice in covering(arch) if not choice["cluster"] and choice["split"] != "tall")
    return next(choice for choice in picked if choice["head_dim"] == 96)
