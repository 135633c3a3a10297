"""Order through global memory, and spins, on a few lines of PTX. Each block has two warps, and `r2` is its number."""

from typing import NamedTuple

import numpy as np
import pytest
from simulator.harness import BODY_LINE, aligned, run

from turnout.dsl.errors import DeviceError
from turnout.sim import Simulator

# Thread 0 works the flags, in `arg0`. The data, in `arg1`, is thread 32's, so each order also passes through a barrier.
START = "mov.u32 r2, %ctaid.x; setp.eq.u32 p0, tid, 0; setp.eq.u32 p1, tid, 32; "
WRITE, READ = "@p1 st.global.b32 [arg1], r2;", "@p1 ld.global.b32 r0, [arg1];"
RESET = "@p1 st.global.b32 [arg0], 0;"
UNORDERED = "races with .* by another block: work items run in no fixed order"


def signal(how="red.release.gpu.global.add.u32", flag=0):
    return f"bar.sync 0; @p0 {how} [arg0+{4 * flag}], 1;"


def spin(poll, until, after=""):
    return f"{{ @!p0 bra DONE; POLL: {poll}; setp.{until}; @!p2 bra POLL; {after} DONE: }} bar.sync 0;"


def wait(count=1, how="acquire.gpu", flag=0, after=""):
    return spin(f"ld.{how}.global.b32 r3, [arg0+{4 * flag}]", f"ge.s32 p2, r3, {count}", after)


def blocks(*bodies):
    """Each block runs its own."""
    return "".join(f"{{ setp.ne.u32 p3, r2, {n}; @p3 bra SKIP; {body} SKIP: }}" for n, body in enumerate(bodies))


def lock(order):
    return spin(f"atom.{order}.gpu.global.cas.b32 r3, [arg0], 0, 1", "eq.s32 p2, r3, 0")


def unlock(order):
    return f"bar.sync 0; @p0 atom.{order}.gpu.global.exch.b32 r3, [arg0], 0;"


class Rule(NamedTuple):
    bodies: tuple[str, ...]  # of the blocks, with the word GAP in some
    right: str
    wrong: str
    fault: str = UNORDERED


RELAXED = "red.relaxed.gpu.global.add.u32"
FENCE = "@p0 fence.acq_rel.gpu;"
COUNT = """bar.sync 0; @p0 atom.GAP.gpu.global.add.u32 r3, [arg0], 1; @p0 st.shared.b32 [base], r3; bar.sync 0;
    ld.shared.b32 r3, [base]; setp.eq.and.u32 p1, r3, 2, p1;"""
OWN_SLOT = "mad.wide.u32 d0, r2, 4, arg1; @p1 st.global.b32 [d0], r2;"
BULK_LOAD = """@p0 mbarrier.init.shared.b64 [base+512], 1; @p0 mbarrier.arrive.expect_tx.shared.b64 _, [base+512], 16;
    @p0 cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [base], [arg1], 16, [base+512];
    { W: @p0 mbarrier.try_wait.parity.shared.b64 p2, [base+512], 0; @!p2 bra W; }"""
BULK_STORE = """@p0 st.shared.v4.b32 [base], {r2, r2, r2, r2}; fence.proxy.async;
    @p0 cp.async.bulk.global.shared::cta.bulk_group [arg1], [base], 16; cp.async.bulk.commit_group;"""
PROXY, UNFENCED = "fence.proxy.async.global;", "by another block: no `fence.proxy.async` lies between"

RULES = {
    "a read needs its wait": Rule((WRITE + signal(), "GAP" + READ), wait(), ""),
    "a write comes before its signal": Rule(("GAP", wait() + READ), WRITE + signal(), signal() + WRITE),
    "so does the signalling thread's": Rule(
        ("GAP", wait() + READ), WRITE.replace("p1", "p0") + signal(), signal() + WRITE.replace("p1", "p0")
    ),
    "and so does a read": Rule(("GAP", wait() + WRITE), READ + signal(), signal() + READ),
    "the signal releases": Rule((WRITE + signal("red.GAP.gpu.global.add.u32"), wait() + READ), "release", "relaxed"),
    "a store may release": Rule((WRITE + signal("st.GAP.gpu.b32"), wait() + READ), "release", "relaxed"),
    "the wait acquires": Rule((WRITE + signal(), wait(how="GAP") + READ), "acquire.sys", "volatile"),
    "at the card's scope": Rule((WRITE + signal(), wait(how="acquire.GAP") + READ), "gpu", "cta"),
    "a barrier before the signal": Rule(
        (WRITE + signal().replace("bar.sync 0;", "GAP"), wait() + READ), "bar.sync 0;", ""
    ),
    "a barrier after the wait": Rule(
        (WRITE + signal(), wait().replace("bar.sync 0;", "GAP") + READ), "bar.sync 0;", ""
    ),
    "the flag that was signalled": Rule((signal(flag=1) + WRITE + signal(), "GAP" + READ), wait(flag=0), wait(flag=1)),
    "a fence releases": Rule(
        (WRITE + "bar.sync 0; GAP" + signal(RELAXED).removeprefix("bar.sync 0;"), wait() + READ + RESET),
        FENCE,
        "@p0 fence.acq_rel.cta;",
    ),
    "only what came before it": Rule(
        ("GAP" + signal(RELAXED), wait() + READ), WRITE + "bar.sync 0;" + FENCE, FENCE + WRITE
    ),
    "a fence acquires": Rule((WRITE + signal(), wait(how="relaxed.gpu", after="GAP") + READ), "membar.gl;", ""),
    "order is transitive": Rule(
        (WRITE + signal(), "GAP", wait(flag=1) + READ), wait() + signal(flag=1), signal(flag=1) + wait()
    ),
    "a count for each writer": Rule(
        (OWN_SLOT + signal(), OWN_SLOT + signal(), "GAP @p1 ld.global.v2.b32 {r4, r5}, [arg1];"), wait(2), wait(1)
    ),
    "a write follows every reader": Rule(
        (READ + signal(), "GAP", READ + signal(), wait(3) + WRITE), READ + signal(), signal() + READ
    ),
    "an atomic continues a release, and a store ends it": Rule(
        (WRITE + signal(), wait(how="relaxed.gpu") + "@p0 GAP;", wait(2) + READ),
        f"{RELAXED} [arg0], 1",
        "st.relaxed.gpu.global.b32 [arg0], 2",
    ),
    "a flag may be reset after its wait": Rule((signal(), signal(), "GAP" + RESET), wait(2), wait(1)),
    "but not under another waiter": Rule(
        (signal(), wait() + signal(flag=1), wait() + "GAP @p1 st.global.b32 [arg0], 1;"), wait(flag=1), ""
    ),
    "a flag may be read while others poll": Rule((signal(), wait(), "GAP @p1 ld.global.b32 r0, [arg0];"), wait(), ""),
    "a lock acquires": Rule((lock("GAP") + READ + WRITE + unlock("release"),) * 3, "acquire", "relaxed"),
    "and releases": Rule((lock("acq_rel") + READ + WRITE + unlock("GAP"),) * 3, "acq_rel", "relaxed"),
    "the last to count reads all": Rule(
        (OWN_SLOT + COUNT + "@p1 ld.global.v4.b32 {r4, r5, r6, r7}, [arg1];" + RESET,) * 3, "acq_rel", "relaxed"
    ),
    "the reader's proxy fence": Rule((WRITE + signal(), "GAP" + BULK_LOAD), wait() + PROXY, PROXY + wait(), UNFENCED),
    "or the writer's": Rule((WRITE + "GAP" + signal(), wait() + BULK_LOAD), PROXY, "", UNFENCED),
    "a bulk store must have written": Rule(
        (BULK_STORE + "cp.async.bulk.wait_groupGAP 0;" + signal(), wait() + READ), "", ".read"
    ),
}


def launch(body, count, device):
    flags, data = aligned(np.zeros(4, np.int32)), aligned(np.zeros(4, np.int32))
    run(START + body, flags, data, threads=64, grid=(count, 1, 1), device=device)
    return flags, data


def launch_in_many_orders(bodies):
    for descending in (False, True):
        for _ in range(2):  # The second shuffles the warps.
            launch(blocks(*bodies), len(bodies), Simulator(multiprocessors=4, seed=0, descending=descending))


@pytest.mark.parametrize("name", RULES)
def test_rule(name):
    bodies, right, wrong, fault = RULES[name]
    launch_in_many_orders([body.replace("GAP", right) for body in bodies])
    with pytest.raises(DeviceError, match=fault):
        launch_in_many_orders([body.replace("GAP", wrong) for body in bodies])


DRAW = """@p0 atom.relaxed.gpu.global.add.u32 r2, [arg0+12], 1; @p0 st.shared.b32 [base], r2; bar.sync 0;
    ld.shared.b32 r2, [base];"""
ADD_IN_TURN = wait("r2") + READ + "mad.lo.u32 r0, r0, 10, r2; @p1 st.global.b32 [arg1], r0;" + signal()


@pytest.mark.parametrize("multiprocessors", [1, 2, 8])
@pytest.mark.parametrize("seed", [None, 0])
def test_items_that_are_drawn_may_wait_for_earlier_ones(multiprocessors, seed):
    for _ in range(2):
        _, data = launch(DRAW + ADD_IN_TURN, 7, Simulator(90, multiprocessors, seed, descending=True))
        assert data[0] == 123456


def test_a_block_may_not_wait_for_one_of_a_lower_number():
    assert launch(ADD_IN_TURN, 4, Simulator(multiprocessors=1))[1][0] == 123
    with pytest.raises(DeviceError, match=r"deadlock.* block \(3, 0, 0\).* Other blocks cannot start until"):
        launch(ADD_IN_TURN, 4, Simulator(multiprocessors=1, descending=True))


def test_the_item_that_was_drawn_last_runs_first():
    """So a missing wait shows in the values, and so does one for too low a count."""
    _, data = launch(DRAW + ADD_IN_TURN.replace(wait("r2"), ""), 3, Simulator(multiprocessors=3))
    assert data[0] == 210
    total = "@p1 ld.global.v2.b32 {r4, r5}, [arg1]; add.u32 r4, r4, r5; @p1 st.global.b32 [arg1+8], r4;"
    part = "mad.wide.u32 d0, r2, 4, arg1; @p1 st.global.b32 [d0], 5;" + signal()
    for count in (1, 2):
        assert (
            launch(DRAW + blocks(part, part, wait(count) + total), 3, Simulator(multiprocessors=3))[1][2] == 5 * count
        )


WHOLE_BLOCK_SPINS = """mov.u32 r4, 0; AGAIN: bar.sync 0;
    @p0 atom.acq_rel.gpu.global.cas.b32 r3, [arg0], 1, 2; @p0 st.shared.b32 [base], r3; bar.sync 0;
    ld.shared.b32 r3, [base]; add.u32 r4, r4, 1; setp.lt.u32 p2, r4, TRIES; setp.eq.and.u32 p2, r3, 0, p2;
    @p2 bra AGAIN; @p1 st.global.b32 [arg1], r4;"""


@pytest.mark.parametrize(
    ("body", "line", "poll", "value"),
    [
        (signal() + wait(3), 0, "ld.acquire", 2),
        (WHOLE_BLOCK_SPINS.replace("TRIES", "0x7fffffff"), 1, "atom.acq_rel", 0),
    ],
    ids=["a count that nobody reaches", "a spin that counts its trips"],
)
def test_an_endless_spin_is_a_deadlock(body, line, poll, value):
    where = rf"deadlock. These wait: block \(0, 0, 0\), warp 0 [^;]*at PTX line {BODY_LINE + line} \(`[^;]*{poll}"
    with pytest.raises(DeviceError, match=f"{where}[^;]* for byte 0 of `arg0` to change from {value}"):
        launch(body, 2, Simulator())


def test_a_spin_may_give_up():
    assert launch(WHOLE_BLOCK_SPINS.replace("TRIES", "50"), 1, Simulator())[1][0] == 50


def test_a_loop_that_works_between_its_polls_is_no_spin():
    values = aligned(np.arange(1500), np.int32)
    body = """mov.u32 r0, 0; mov.u32 r1, 0;
        L: ld.acquire.gpu.global.b32 r3, [arg0]; mad.wide.u32 d0, r1, 4, arg0; ld.global.b32 r2, [d0];
        add.u32 r0, r0, r2; add.u32 r1, r1, 1; setp.lt.u32 p0, r1, 1500; @p0 bra L; st.global.b32 [arg0], r0;"""
    run(body, values, threads=1)
    assert values[0] == sum(range(1500))
