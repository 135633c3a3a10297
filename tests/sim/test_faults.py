"""What the simulator says when a kernel goes wrong."""

import re

import numpy as np
import pytest
from simulator.harness import BODY_LINE, Boxes, aligned, run

from turnout.dsl.errors import DeviceError

INIT = "setp.eq.u32 p0, tid, 0; @p0 mbarrier.init.shared.b64 [smem+512], {}; bar.sync 0;"
SPIN = "W: mbarrier.try_wait.parity.shared.b64 p1, [smem+512], 0; @!p1 bra W;"
ARRIVE = "@p0 mbarrier.arrive.shared.b64 _, [smem+512];"
BULK = INIT.format(1) + "@p0 cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
LOAD = INIT.format(1) + "@p0 cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
STORE = "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group"
MAXNREG = "setmaxnreg.{}.sync.aligned.u32 {};".format


def fault(body, **options):
    """arg0 has 256 bytes, arg1 is read-only, and arg2 and arg3 are maps of 2 x 20 f16s that end with their buffer."""
    data, fixed, tensor = (
        aligned(np.zeros(64), np.int32),
        aligned(np.zeros(64), np.int32),
        aligned(np.zeros((2, 24)), "f2"),
    )
    fixed.flags.writeable = False
    with pytest.raises(DeviceError) as caught:
        run(body, data, fixed, Boxes(tensor[:, :20], (32, 2), 64), Boxes(tensor[:, :20], (8, 2), 32), **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_a_fault_names_its_line_block_and_warp():
    body = """mov.u32 r1, %ctaid.y; and.b32 r2, tid, 32; mul.lo.u32 r1, r1, r2; mad.wide.u32 d0, r1, 4, arg0;
        ld.global.b32 r3, [d0];
        ld.global.b32 r4, [d0+128];
        ld.global.b32 r5, [d0+4];"""
    assert re.sub("0x[0-9a-f]+", "X", fault(body, threads=64, grid=(1, 2, 1))) == (
        f"Kernel `test` faulted at PTX line {BODY_LINE + 2} (`ld.global.b32 r4, [d0+128]`) in block (0, 1, 0), warp 1: "
        "a read of 4 bytes at global address X is out of bounds: it is at byte 256 of `arg0`, which has 256 bytes."
    )


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("st.global.b8 [arg0+-1], h0;", "a write of 1 bytes .* at byte -1 of `arg0`"),
        ("mov.b64 d0, 0; ld.b32 r0, [d0];", "at global address 0x0 is out of bounds"),
        ("st.global.b32 [arg1+8], r0;", "is to byte 8 of `arg1`, which is read-only"),
        ("atom.global.add.u32 r0, [arg1], 1;", "`arg1`, which is read-only"),
        ("st.b32 [arg2], r0;", "parameter memory is read-only"),
        (
            "ld.global.v4.b32 {r0, r1, r2, r3}, [arg0+8];",
            "global address .* is misaligned: it must be a multiple of 16",
        ),
        ("st.shared.b32 [smem+2], r0;", "shared address 0x402 is misaligned"),
        ("st.shared.b32 [smem+1024], r0;", "at byte 1024 of shared memory is out of bounds: there are 1024 bytes"),
        ("ld.shared.b32 r0, [base+-4];", "at byte -4 of shared memory is out of bounds"),
        (".local .b32 x; ld.local.b32 r0, [x+4];", "at byte 4 of local memory is out of bounds"),
        ("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {r0}, [base+8];", "misaligned"),
        ("mapa.shared::cluster.u32 r1, base, 1; ld.shared::cluster.b32 r0, [r1];", "rank 1 is outside the cluster"),
        ("cp.async.cg.shared.global [smem], [arg0+256], 16;", "a read of 16 bytes .* at byte 256 of `arg0`"),
        ("cp.async.cg.shared.global [smem], [arg0+256], 16, 1;", "a read of 1 bytes .* at byte 256 of `arg0`"),
        ("cp.async.cg.shared.global [smem], [arg0+4], 16, 8;", "misaligned"),
        (
            "mov.b32 r1, 8; cp.async.ca.shared.global [smem], [arg0], 4, r1;",
            "source size of 8 bytes is more than the 4",
        ),
        (
            "cp.async.cg.shared.global [smem], [arg0], 16;",
            r"the block exits while warp 0 has PTX line \d+ .* in flight",
        ),
        (f"{BULK} [smem], [arg0], 16, [smem+512];", "the block exits with .* in flight: no wait on the mbarrier"),
        (f"mov.b32 r1, 24; {BULK} [smem], [arg0], r1, [smem+512];", "size must be a positive multiple of 16, not 24"),
        (f"{BULK} [smem], [arg0+8], 16, [smem+512];", "misaligned"),
        (f"{BULK} [smem+1008], [arg0], 32, [smem+512];", "a write of 32 bytes at byte 1008 of shared memory"),
        (f"{BULK} [smem], [arg0], 16, [smem+512]; @p0 mbarrier.inval.shared.b64 [smem+512];", "is discarded while"),
        (f"{LOAD} [smem+256], [arg2, {{0, 0}}], [smem+512];", "shared address 0x500 is misaligned: .* multiple of 512"),
        (f"{LOAD} [smem], [arg2, {{4, 0}}], [smem+512];", r"the box at \(4, 0\) is misaligned"),
        (f"{LOAD} [smem], [arg3, {{0, 0}}], [smem+512];", "narrower than its swizzle span"),
        (f"{LOAD} [smem], [arg0, {{0, 0}}], [smem+512];", "did not come from `Simulator.encode`"),
        (f"add.s64 d0, arg2, 16; {LOAD} [smem], [d0, {{0, 0}}], [smem+512];", "a tensor map must lie on 64 bytes"),
        (
            f"{LOAD.replace('2d', '1d')} [smem], [arg2, {{0}}], [smem+512];",
            "has rank 2, and the copy has 1 coordinates",
        ),
        (f"{LOAD}.multicast::cluster [smem], [arg2, {{0, 0}}], [smem+512], 3;", "rank 1 is outside the cluster"),
        (f"{LOAD}.multicast::cluster [smem], [arg2, {{0, 0}}], [smem+512], 0;", "mask names no block"),
        (f"{STORE} [arg2, {{0, -1}}], [smem];", "negative coordinate"),
        (f"{STORE} [arg2, {{0, 0}}], [smem];", "a write of 48 bytes .* at byte 48 of `arg2`, which has 88 bytes"),
        ("mov.b32 r1, 16; bar.sync r1;", "there is no barrier 16"),
        ("mov.b32 r1, 48; bar.sync 1, r1;", "barrier 1 is given 48 threads, which is not a positive multiple of 32"),
        ("bar.sync tid;", "lanes of the warp disagree on the barrier's number"),
        ("bar.arrive 1, 64; bar.sync 1, 64;", "the warp arrives twice in one round of barrier 1"),
        ("barrier.cluster.wait;", "without having arrived"),
        ("barrier.cluster.arrive; barrier.cluster.arrive;", "arrives twice at the cluster barrier"),
        (SPIN, "no mbarrier has been initialised at shared byte 512"),
        ("mbarrier.init.b64 [arg0], 1;", "is not in shared memory"),
        ("mbarrier.init.shared.b64 [smem+4], 1;", "misaligned"),
        ("mov.b32 r1, 0; mbarrier.init.shared.b64 [smem], r1;", "count must be 1 to 2\\^20 - 1, not 0"),
        (INIT.format(1) + "st.shared.b32 [smem+516], 0;" + ARRIVE, "at shared byte 512 .* has been overwritten"),
        (INIT.format(1) + "@p0 mbarrier.inval.shared.b64 [smem+512];" + ARRIVE, "no mbarrier has been initialised"),
        (INIT.format(1) + ARRIVE * 2, "an arrival in phase 1 before any wait saw phase 0 end"),
        (INIT.format(2) + ARRIVE.removeprefix("@p0"), "gets 32 arrivals, and its phase lacks 2 of 2"),
        (INIT.format(1) + "mbarrier.expect_tx.shared.b64 [smem+512], 32768;", "would expect 1048576 bytes"),
        (INIT.format(2) + "cp.async.mbarrier.arrive.noinc.shared.b64 [smem+512];" + SPIN, "landed .* 32 arrivals"),
        ("T: .branchtargets A; brx.idx tid, T; A:", "index 31 is outside the table of 1 labels"),
        ("setp.gt.u32 p0, tid, 4; @p0 trap;", "lane 5 trapped"),
    ],
    ids=lambda value: "" if value.endswith((";", ":")) else value[:40],
)
def test_fault(body, message):
    assert re.search(message, fault(body))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "selp.b32 r1, 64, 96, p0; bar.arrive 1, r1;",
            r"is given \d+ threads, and earlier arrivals in this round gave",
        ),
        (MAXNREG("dec", 40) + MAXNREG("dec", 32), "has not synchronised since its last `setmaxnreg`"),
        (MAXNREG("dec", 200), "the warp has 168 registers, so this would raise them"),
        (
            MAXNREG("inc", 40) + "bar.sync 0;" + MAXNREG("inc", 200),
            "the warp has 168 registers, so this would lower them",
        ),
        (f"@p0 {MAXNREG('dec', 40)} @!p0 {MAXNREG('dec', 48)}", "another warp of the warpgroup ran PTX line"),
        (f"@p0 {MAXNREG('dec', 40)}", "warp 1 never joined its warpgroup in PTX line"),
        (
            f"setp.lt.u32 p1, tid, 128; @p1 {MAXNREG('dec', 40)} @!p1 {MAXNREG('inc', 240)}",
            "deadlock.* for 72 more registers a thread, of which its block has given up 8",
        ),
    ],
    ids=lambda value: "" if value.endswith(";") else value[:40],
)
def test_fault_between_warps(body, message):
    assert re.search(message, fault("setp.lt.u32 p0, tid, 32;" + body, threads=384))


def test_a_copy_must_signal_the_block_that_it_goes_to():
    body = f"""mapa.shared::cluster.u32 r1, base, 0; mapa.shared::cluster.u32 r2, base, 1;
        {BULK} [r1], [arg0], 16, [r2+512];"""
    assert "the mbarrier must be in the block that the copy goes to" in fault(body, grid=(2, 1, 1), cluster=2)


def test_a_deadlock_says_what_each_warp_waits_for():
    body = f"""{INIT.format(2)} @p0 mbarrier.arrive.expect_tx.shared.b64 _, [smem+512], 64; @!p0 bra MEET;
        {SPIN}
        MEET: bar.sync 3;"""
    assert fault(body, threads=96) == (
        "Kernel `test` is in deadlock. These wait: "
        f"block (0, 0, 0), warp 0 (lanes 0) at PTX line {BODY_LINE + 1} "
        "(`mbarrier.try_wait.parity.shared.b64 p1, [smem+512], 0`), for phase 0 of the mbarrier at shared byte 512, "
        "which lacks 1 of 2 arrivals and 64 bytes, with 0 bytes in flight; "
        f"block (0, 0, 0), warp 0 (lanes 1-31) at PTX line {BODY_LINE + 2} (`bar.sync 3`), for lanes 0 to rejoin; "
        f"block (0, 0, 0), warps 1-2 at PTX line {BODY_LINE + 2} (`bar.sync 3`), "
        "for barrier 3, which has 64 of 96 threads."
    )


def test_polling_for_nothing_is_a_deadlock():
    message = fault("L: ld.global.b32 r0, [arg0]; setp.eq.u32 p0, r0, 0; @p0 bra L;")
    assert re.search("deadlock.* for a value in memory to change", message)
