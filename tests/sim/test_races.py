"""Each rule of a checked launch, on a few lines of PTX: with what the rule asks for, and without."""

from typing import NamedTuple

import numpy as np
import pytest
from simulator import reference
from simulator.harness import _load, aligned, run

from turnout.dsl.errors import DeviceError
from turnout.sim import Simulator

from . import test_reference

WARP = "shr.u32 r1, tid, 5; setp.eq.u32 p0, r1, 0; setp.eq.u32 p1, tid, 0; mov.u32 r2, %cluster_ctarank;"
WRITE, READ = "@p1 st.shared.b32 [base], tid;", "@!p0 ld.shared.b32 r0, [base];"
INIT = "@p1 mbarrier.init.shared.b64 [base+512], 1;"
ARRIVE = "@p1 mbarrier.arrive.shared.b64 _, [base+512];"
WAIT = "{ W: mbarrier.try_wait.parity.shared.b64 p2, [base+512], 0; @!p2 bra W; }"
FILL = "mad.lo.u32 r3, tid, 4, base; st.shared.b32 [r3], tid;"
STORE = "@p1 cp.async.bulk.global.shared::cta.bulk_group [arg0], [base], 256; cp.async.bulk.commit_group;"
READ_OUT = "cp.async.bulk.wait_group.read 0;"
LOAD = """@p1 mbarrier.arrive.expect_tx.shared.b64 _, [base+512], 16;
    @p1 cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [base], [arg0], 16, [base+512];"""
COPY = "@p1 cp.async.cg.shared.global [base], [arg0], 16; cp.async.commit_group;"
MEET, RELAXED = (f"barrier.cluster.arrive{kind}; barrier.cluster.wait;" for kind in ("", ".relaxed"))
FIRST = "setp.eq.and.u32 p3, r2, 0, p1; setp.eq.u32 p4, r2, 1; mapa.shared::cluster.u32 r4, base, 1;"
REMOTE = "@p3 st.shared::cluster.b32 [r4], tid;"
SIGNAL = "@p3 mbarrier.arrive.release.{}.shared::cluster.b64 _, [r4+512];"
RECEIVE = f"@!p4 bra END; {WAIT.replace('parity', 'parity.acquire.cluster')} ld.shared.b32 r0, [base]; END:"
UNORDERED, UNFENCED = "races with .* no barrier or wait orders them", "no `fence.proxy.async` lies between"


class Rule(NamedTuple):
    body: str  # with the word GAP in it
    right: str  # what fills the gap to keep the rule
    wrong: str  # and to break it
    fault: str


RULES = {
    "write, then read": Rule(f"{WRITE} GAP {READ}", "bar.sync 0;", "", f"{UNORDERED}|nothing wrote"),
    "read, then write": Rule(f"{WRITE} bar.sync 0; {READ} GAP {WRITE}", "bar.sync 0;", "", UNORDERED),
    "equal values": Rule("@p0 st.shared.b8 [base], 1; @!p0 st.shared.b8 GAP, 1;", "[base+1]", "[base]", UNORDERED),
    "an arrival acquires nothing": Rule(
        f"{FILL} bar.sync 0; {WRITE} @p0 bar.sync 1, 64; @!p0 GAP 1, 64; {READ}", "bar.sync", "bar.arrive", UNORDERED
    ),
    "unwritten": Rule(f"{WRITE} bar.sync 0; ld.shared.b32 r0, GAP;", "[base]", "[base+4]", "byte 4 .* nothing wrote"),
    "an mbarrier publishes what came before": Rule(
        f"{INIT} {FILL} bar.sync 0; GAP {WAIT} {READ}", WRITE + ARRIVE, ARRIVE + WRITE, UNORDERED
    ),
    "a relaxed wait": Rule(
        f"{INIT} {FILL} bar.sync 0; {WRITE} {ARRIVE} {WAIT.replace('parity', 'parity.GAP.cta')} {READ}",
        "acquire",
        "relaxed",
        UNORDERED,
    ),
    "initialisation": Rule(f"{INIT} GAP {ARRIVE} {WAIT}", "bar.sync 0;", "", "initialis"),
    "a fence before a bulk store": Rule(
        f"{FILL} GAP bar.sync 0; {STORE} {READ_OUT}", "fence.proxy.async;", "", UNFENCED
    ),
    "a fence of the right space": Rule(
        f"{FILL} fence.proxy.async.GAP; bar.sync 0; {STORE} {READ_OUT}", "shared::cta", "global", UNFENCED
    ),
    "a barrier completes no store": Rule(
        f"{FILL} fence.proxy.async; bar.sync 0; {STORE} GAP bar.sync 0; {FILL} {READ_OUT}", READ_OUT, "", UNORDERED
    ),
    "a read of the source is not the write": Rule(
        f"{FILL} fence.proxy.async; bar.sync 0; {STORE} cp.async.bulk.wait_groupGAP 0; @p1 ld.global.b32 r0, [arg0];",
        "",
        ".read",
        f"of `arg0` {UNORDERED}",
    ),
    "a fence after a read": Rule(
        f"{INIT} {FILL} fence.proxy.async; bar.sync 0; {READ} GAP bar.sync 0; {LOAD} {WAIT}",
        "fence.proxy.async;",
        "",
        UNFENCED,
    ),
    "a load needs its wait": Rule(f"{INIT} bar.sync 0; {LOAD} GAP {READ} {WAIT}", WAIT, "bar.sync 0;", UNORDERED),
    "cp.async needs its wait": Rule(
        f"{COPY} GAP bar.sync 0; {READ} cp.async.wait_all;", "cp.async.wait_group 0;", "", UNORDERED
    ),
    "atomics": Rule("GAP.b32 [arg0], 1;", "red.global.or", "st.global", f"of `arg0` {UNORDERED}"),
}
IN_A_CLUSTER = {
    "blocks": Rule("@p1 GAP.b32 [arg0], 1;", "red.global.or", "st.global", "races with"),
    "a peer must have started": Rule(f"{FIRST} GAP {REMOTE} {MEET}", RELAXED, "", "may not have started"),
    "and must not have left": Rule(f"{FIRST} {MEET} {REMOTE} GAP", MEET, "", "may exit before|has exited"),
    "a relaxed barrier": Rule(
        f"{FIRST} {MEET} {REMOTE} GAP @p4 ld.shared.b32 r0, [base];", MEET, RELAXED, "publishes no writes"
    ),
    "a remote arrival's scope": Rule(
        f"{FIRST} {INIT} {MEET} {REMOTE} {SIGNAL.format('GAP')} {RECEIVE}", "cluster", "cta", "publishes no writes"
    ),
    "and its wait's": Rule(
        f"{FIRST} {INIT} {MEET} {REMOTE} {SIGNAL.format('cluster')} {RECEIVE.replace('cluster', 'GAP')}",
        "cluster",
        "cta",
        "publishes no writes",
    ),
}


def launch_both_ways(body, blocks, cluster):
    for _ in range(2):  # The second shuffles the warps.
        options = {"threads": 64, "grid": (blocks, 1, 1), "cluster": cluster, "device": Simulator(seed=0)}
        run(WARP + body, aligned(np.zeros(64, np.int32)), **options)


@pytest.mark.parametrize("name", RULES | IN_A_CLUSTER)
def test_rule(name):
    body, right, wrong, fault = (RULES | IN_A_CLUSTER)[name]
    blocks = 2 if name in IN_A_CLUSTER else 1
    launch_both_ways(body.replace("GAP", right), blocks, blocks)
    with pytest.raises(DeviceError, match=fault):
        launch_both_ways(body.replace("GAP", wrong), blocks, blocks)


def test_a_whole_block_may_commit_and_wait_for_one_threads_store():
    """Threads that store nothing must not use up the checker's channels. Nor do their waits order anything."""
    body = f"{FILL} fence.proxy.async; bar.sync 0; {STORE} GAP {READ_OUT} bar.sync 0; {FILL} {READ_OUT}"
    target = aligned(np.zeros(64, np.int32))
    run(WARP + body.replace("GAP", ""), target, threads=256, device=Simulator(seed=0))
    assert target.tolist() == list(range(64))

    with pytest.raises(DeviceError, match=UNORDERED):
        run(WARP + body.replace("GAP", "@!p1"), target, threads=256, device=Simulator(seed=0))


def test_blocks_have_no_order():
    with pytest.raises(DeviceError, match="by another block: work items run in no fixed order"):
        launch_both_ways("@p1 st.global.b32 [arg0], 1;", 3, 1)


@pytest.mark.parametrize(
    ("problem", "name", "sizes"),
    [
        *((reference.gemm, name, (300, 264, 328)) for name in test_reference.GEMMS),
        *((reference.attention, name, (1, 2, 200, 333)) for name in test_reference.ATTENTIONS),
        *((reference.backward, f"backward_{mask}", (1, 1, 200, 150)) for mask in ("full", "causal")),
    ],
)
@pytest.mark.long(but="^gemm")
def test_the_hand_written_kernels_raise_no_alarm(monkeypatch, problem, name, sizes):
    monkeypatch.setattr(
        "simulator.harness._load", lambda device, code: _load(Simulator(device.capability, seed=0), code)
    )
    assert max(problem(name, *sizes) for _ in range(2)) < reference.TOLERANCE
