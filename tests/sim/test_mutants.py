"""The reference kernels with a wait or a barrier taken out. Each must give a wrong answer or a fault."""

import re

import pytest
from simulator import reference

from turnout.dsl.errors import DeviceError

WRONG = None
SPIN = r"mbarrier\.try_wait\S* (\w+),[^;]*;"  # its mutant passes at once


def gemm(name, text):
    return reference.gemm(name, 130, 264, 384, text)


def small_gemm(name, text):
    return reference.gemm(name, 128, 128, 256, text)


def attention(name, text):
    return reference.attention(name, 1, 1, 128, 384, text)


def backward(name, text):
    return reference.backward(name, 1, 1, 192, 128, text)


def remove(pattern, *which):
    """Removes the matches with these numbers, or all of them."""

    def mutate(text):
        matches = list(re.finditer(pattern, text))
        for match in reversed([matches[i] for i in which] or matches):
            text = text[: match.start()] + (f"mov.pred {match[1]}, 1;" if match.groups() else "") + text[match.end() :]
        return text

    return mutate


def replace(old, new):
    return lambda text: re.sub(old, new, text)


SM90, PAIRED, SM80 = (gemm, "gemm_cluster1"), (gemm, "gemm_cluster2"), (small_gemm, "sm80_gemm_128x128w4")
FLASH, AMPERE = (attention, "attention_d128_full_128x128tsp"), (attention, "sm80_attention_d128_full_128x64w4s")
BACKWARD = backward, "backward_full"
OVERWRITTEN = r"shared byte \d+ was written while PTX line \d+ \(`{}.*`\) was in flight"
MUTANTS = {
    "no barrier after mbarrier.init": (*SM90, remove(r"bar\.sync\s+0;", 0), "no mbarrier has been initialised"),
    "no wait for an empty stage": (*SM90, remove(SPIN, 0), "gets 1 arrivals, and its phase lacks 0"),
    "no wait for a full stage": (*SM90, remove(SPIN, 1), "gets 1 arrivals, and its phase lacks 0"),
    "a stage released early": (*SM90, replace(r"(wgmma.wait_group\S*\s+)1", r"\g<1>2"), OVERWRITTEN.format("wgmma")),
    "no last wgmma wait": (*SM90, remove(r"wgmma.wait_group\S*\s+0;"), "in flight"),
    "no wait for the staging buffer": (*SM90, remove(r"cp.async.bulk.wait_group.read\s+1;"), OVERWRITTEN.format("cp")),
    "no barrier before staging": (*SM90, remove(r"bar\.sync\s+%r\d+, 128;", 0, 2, 4, 6), OVERWRITTEN.format("cp")),
    "no barrier before the store": (*SM90, remove(r"bar\.sync\s+%r\d+, 128;", 1, 3, 5, 7), OVERWRITTEN.format("cp")),
    "no wait before exit": (*SM90, remove(r"cp.async.bulk.wait_group.read\s+0;"), "the block exits while warp"),
    "too few bytes expected": (*SM90, replace(r", 49152;(\s+mbarrier.arrive.expect)", r", 49136;\1"), "-16 bytes"),
    "no cluster barrier at the end": (*PAIRED, remove(r"barrier\.cluster\.\w+;", -2, -1), "which has exited"),
    "no cp.async wait in the loop": (*SM80, remove(r"cp.async.wait_group\s+1;", 1), WRONG),
    "a cp.async wait too lax": (*SM80, replace(r"(cp.async.wait_group\s+)1", r"\g<1>2"), WRONG),
    "no barrier in the loop": (*SM80, remove(r"bar\.sync\s+0;", 1), WRONG),
    "no barrier in the epilogue": (*SM80, remove(r"bar\.sync\s+0;", -1), WRONG),
    "no barrier before V is refilled": (*AMPERE, remove(r"bar\.sync\s+0;", 2), WRONG),
    "no barrier before K is refilled": (*AMPERE, remove(r"bar\.sync\s+0;", 3), WRONG),
    "softmax before the scores": (*FLASH, remove(r"wgmma.wait_group\S*\s+1;"), WRONG),
    "a rescale before PV": (*FLASH, remove(r"wgmma.wait_group\S*\s+0;", 1), "in flight"),
    "no turn passed": (*FLASH, remove(r"bar\.arrive[^;]*;", 0), "deadlock.*barrier 4, which has 128 of 256"),
    "no barrier before dQ": (*BACKWARD, remove(r"bar\.sync\s+3, 256;"), OVERWRITTEN.format("wgmma")),
}


@pytest.mark.parametrize(("check", "name", "mutate", "fault"), MUTANTS.values(), ids=MUTANTS)
def test_mutant_is_caught(check, name, mutate, fault):
    text = mutate(reference.ptx(name))
    if fault is WRONG:
        assert check(name, text) > 10 * reference.TOLERANCE
    else:
        with pytest.raises(DeviceError, match=fault):
            check(name, text)


@pytest.mark.parametrize(("check", "name"), [SM90, PAIRED, SM80, FLASH, AMPERE, BACKWARD])
def test_originals_pass_at_these_sizes(check, name):
    assert check(name, reference.ptx(name)) < reference.TOLERANCE
