"""No global access comes before a dependent launch's wait: the simulator's rule, and our code under it."""

from typing import Annotated

import numpy as np
import pytest
from bundles.building import affine_of, check_product, edited
from simulator.harness import kernel

import turnout as tn
from turnout.runtime.device import Code
from turnout.sim import Simulator

WAIT, LOAD = "griddepcontrol.wait;", "ld.global.b32 r0, [d0];"


def load(body):
    Simulator().load(Code("test", kernel(body, [], target="sm_90a"), None, 128, 0, 1, (), 0, dependent=True))


@pytest.mark.parametrize(
    "body",
    [
        f"{WAIT} griddepcontrol.launch_dependents; {LOAD}",
        f"st.shared.b32 [r0], r1; mbarrier.init.shared.b64 [r0], 1; prefetch.tensormap [d0]; {WAIT} {LOAD}",
        f"bra SET_UP; WORK: {LOAD} ret; SET_UP: @p0 bra SET_UP; {WAIT} bra WORK;",
    ],
)
def test_set_up_may_come_before_the_wait(body):
    load(body)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (f"{LOAD} {WAIT}", "ld.global.* can touch global memory"),
        (f"st.b32 [d0], r0; {WAIT}", "st.b32.* can touch global memory"),
        (f"atom.global.inc.u32 r0, [d0], r1; {WAIT}", "atom.global.* can touch global memory"),
        (f"cp.async.cg.shared.global [r0], [d0], 16; {WAIT}", "cp.async.* can touch global memory"),
        (f"@p0 {WAIT} {LOAD}", "ld.global.* can touch global memory"),
        (f"@p0 bra PAST; {WAIT} PAST: {LOAD}", "ld.global.* can touch global memory"),
        (f"@p0 ret; {WAIT}", "it can end"),
    ],
)
def test_nothing_else_may(body, cause):
    with pytest.raises(tn.DeviceError, match=f"cannot be a dependent launch: .*{cause}"):
        load(body)


@pytest.fixture(params=["90", pytest.param("120", marks=pytest.mark.long)])
def dependent(request, monkeypatch):
    monkeypatch.setenv("TURNOUT_ARCH", request.param)
    monkeypatch.setenv("TURNOUT_DEPENDENT_LAUNCH", "1")


def test_kernels_with_and_without_a_producer_keep_the_rule(dependent, tmp_path):
    samples = edited(tmp_path)
    assert affine_of(samples["affine"]) == 7
    check_product(samples["product"])


def test_a_launch_that_draws_its_first_item_waits_before_it_draws(dependent):
    @tn.kernel
    def count_up(counts: Annotated[tn.InOut, tn.i32, "n"], flags: Annotated[tn.InOut, tn.i32, "n"]):
        for (i,) in tn.tiles(counts.shape[0]):
            with tn.when(i > 0):
                tn.wait(flags[i - 1], 1)
                tn.store(counts[i], tn.load(counts[i - 1]) + 1)
            tn.signal(flags[i])

    counts = np.zeros(4, np.int32)
    count_up(counts, np.zeros(4, np.int32))
    assert counts.tolist() == [0, 1, 2, 3]
