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
DECODING = {"varlen": True, "paged_kv": "boxes", "pack_gqa": True, "split": True}
LATENT = DECODING | {"head_dim": 64, "v_head_dim": 512, "has_qv": True}  # MLA's decoding
FEATURES = [
    "softcap",
    "varlen",
    "paged_kv",
    "append_kv",
    "pack_gqa",
    "split",
    "short",
    "v_head_dim",
    "has_qv",
    "dropout",
]
"""The axes that are on somewhere in the default build."""
# FlashAttention-3's functions cannot pick these two, so they stay off here, and have tests of their own.
CROSSED = {name: axis for name, axis in AXES.items() if name not in ("dropout", "sparse")}
CANDIDATES = 1500


def plan(arch, **changes):
    return definition_of(attention).plan(Branch(arch), PLAIN | changes)


def name_of(choice):
    """The axes that are not off."""
    return "-".join(
        axis if value is True else spell(value) for axis, value in choice.items() if value != AXES[axis].off
    )


def pairs_of(choice):
    return set(itertools.combinations([(axis, spell(value)) for axis, value in choice.items()], 2))


def exists(arch, choice):
    try:
        with arch.as_arch() as seen:
            schedule(seen, **choice)
    except RuledOut:
        return False
    return True


@cache
def existing(arch):
    """No value needs a later axis to be on. So a choice that is ruled out with those off is not extended."""
    choices = [PLAIN]
    for name, axis in CROSSED.items():
        extended = (choice | {name: value} for choice in choices for value in axis.values)
        choices = [choice for choice in extended if exists(arch, choice)]
    return choices


@cache
def covering(arch):
    """Greedy, and the same each time. A test holds that the candidates miss no pair."""
    drawn = random.Random(arch.value).sample(existing(arch), CANDIDATES)
    candidates = [(choice, pairs_of(choice)) for choice in drawn]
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
