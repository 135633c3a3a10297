"""Divergence, warp-wide instructions, barriers, and the parsing of what surrounds instructions."""

import numpy as np
import pytest
from simulator.harness import aligned, kernel, launch, results

from turnout.sim import Simulator

LANES = range(32)
POISON = 0x7FFF7FFF


def test_lanes_leave_a_loop_at_different_trips_and_rejoin():
    body = """mov.b32 r1, 0; mov.b32 r2, 0;
        LOOP: add.s32 r1, r1, r2; add.s32 r2, r2, 1; setp.le.s32 p0, r2, tid; @p0 bra LOOP;
        shfl.sync.bfly.b32 r0, r1, 31, 31, -1;"""
    assert results(body) == [sum(range(32 - lane)) for lane in LANES]


def test_a_branch_placed_after_its_join_rejoins_before_a_shuffle():
    body = """mov.b32 r1, 5; setp.eq.u32 p0, tid, 3; @p0 bra COLD;
        JOIN: shfl.sync.idx.b32 r0, r1, 3, 31, -1; bra END;
        COLD: mov.b32 r1, 9; bra JOIN;
        END:"""
    assert results(body) == [9] * 32


def test_lanes_rejoin_where_their_branches_do():
    body = "setp.lt.u32 p0, tid, 4; @p0 bra A; activemask.b32 r1; bra B; A: activemask.b32 r1; B: activemask.b32 r2;"
    assert results(body + "xor.b32 r0, r1, r2;") == [-16] * 4 + [15] * 28


def test_jump_table():
    body = """TABLE: .branchtargets A, B, C;
        rem.u32 r1, tid, 3; mov.b32 r0, 0; brx.idx r1, TABLE;
        A: add.s32 r0, r0, 1; B: add.s32 r0, r0, 10; C: add.s32 r0, r0, 100;"""
    assert results(body) == [(111, 110, 100)[lane % 3] for lane in LANES]


def test_an_unwritten_register_is_poison():
    assert results("setp.lt.u32 p0, tid, 2; @!p0 mov.b32 r0, 1;") == [POISON] * 2 + [1] * 30


def test_batches_keep_the_order_of_dependent_instructions():
    body = """add.s32 r1, tid, 1; add.s32 r2, tid, 2; mov.b32 r3, r1; mov.b32 r1, r2; mov.b32 r2, r3;
        mad.lo.u32 r4, tid, 4, base; st.shared.b32 [r4], r1; st.shared.b32 [r4], r2; ld.shared.b32 r5, [r4];
        st.shared.b32 [r4], 7; ld.shared.b32 r6, [r4]; mad.lo.s32 r0, r5, 100, r6; mad.lo.s32 r0, r0, 100, r1;"""
    assert results(body) == [(lane + 1) * 10000 + 700 + lane + 2 for lane in LANES]


def test_scopes_comments_and_directives():
    block = "{ .reg .pred p0; .reg .b32 r1; mov.b32 r1, 0; L: add.s32 r1, r1, 1; /* ; } */ setp.lt.s32 p0, r1, 3;"
    block += "// ret; {\n @p0 bra.uni L; add.s32 r0, r0, r1; }\n"
    body = f'mov.b32 r1, 100; mov.b32 r0, 0; .pragma "nounroll";\n.loc 1 2 3\n{block}{block} add.s32 r0, r0, r1;'
    assert results(body) == [106] * 32


@pytest.mark.parametrize(
    ("operands", "source"),
    [
        ("up.b32 r0|p0, tid, 3, 0", lambda lane: lane - 3 if lane >= 3 else None),
        ("up.b32 r0|p0, tid, 1, 0x1800", lambda lane: lane - 1 if lane % 8 else None),
        ("down.b32 r0|p0, tid, 3, 31", lambda lane: lane + 3 if lane < 29 else None),
        ("down.b32 r0|p0, tid, 2, 0x101f", lambda lane: lane + 2 if lane % 16 < 14 else None),
        ("bfly.b32 r0|p0, tid, 5, 31", lambda lane: lane ^ 5),
        ("idx.b32 r0|p0, tid, 34, 0x1c1f", lambda lane: lane // 4 * 4 + 2),
    ],
)
def test_shuffles(operands, source):
    got = results(f"shfl.sync.{operands}, -1; @!p0 not.b32 r0, r0;")
    assert got == [~lane if source(lane) is None else source(lane) for lane in LANES]


def test_votes_count_only_their_members():
    body = """setp.lt.u32 p0, tid, 16; selp.b32 r1, 0xffff, 0xffff0000, p0; setp.ge.u32 p1, tid, 14;
        vote.sync.{} r1;"""
    assert results(body.format("ballot.b32 r0, !p1,")) == [0x3FFF] * 16 + [0] * 16
    for mode, halves in {"any.pred p2, !p1,": (1, 0), "all.pred p2, p1,": (0, 1), "uni.pred p2, !p1,": (0, 1)}.items():
        assert results(body.format(mode) + "selp.b32 r0, 1, 0, p2;") == [halves[lane // 16] for lane in LANES]


def test_collectives_of_part_of_a_warp():
    body = """mov.b32 r0, 0; setp.lt.u32 p0, tid, 28; @p0 bra END;
        bar.warp.sync 0xf0000000; elect.sync r1|p1, 0xf0000000; redux.sync.add.s32 r0, tid, 0xf0000000;
        @p1 neg.s32 r0, r1; END:"""
    assert results(body) == [0] * 28 + [-28] + [28 + 29 + 30 + 31] * 3


def test_exited_threads_do_not_count_at_a_barrier():
    body = "setp.ge.u32 p0, tid, 40; @p0 exit; setp.lt.u32 p1, tid, 35; bar.red.popc.u32 r0, 0, p1;"
    assert results(body, threads=100) == [35] * 40 + [-1] * 60


@pytest.mark.parametrize("writer", [0, 32])
def test_a_named_barrier_hands_a_value_over(writer):
    body = f"""and.b32 r1, tid, 32; setp.eq.u32 p0, r1, {writer}; @p0 st.shared.b32 [smem], 7; @p0 bar.arrive 5, 64;
        @!p0 barrier.sync.aligned 5, 64; ld.shared.b32 r0, [smem];"""
    assert results(body, threads=64) == [7] * 64


def test_a_missing_barrier_shows():
    body = "mad.lo.u32 r1, tid, 4, base; st.shared.b32 [r1], 7; {} xor.b32 r1, r1, 128; ld.shared.b32 r0, [r1];"
    assert results(body.format("bar.sync 0;"), threads=64) == [7] * 64
    assert results(body.format(""), threads=64).count(POISON) == 32


def test_a_lane_can_wait_for_another_lane_of_its_warp():
    body = """setp.eq.u32 p0, tid, 0; @p0 mbarrier.init.shared.b64 [smem], 31; bar.warp.sync -1; @!p0 bra OTHERS;
        WAIT: mbarrier.test_wait.parity.shared.b64 p1, [smem], 0; @!p1 bra WAIT; bra END;
        OTHERS: st.shared.b32 [smem+8], 7; mbarrier.arrive.shared.b64 _, [smem];
        END: ld.shared.b32 r0, [smem+8];"""
    assert results(body) == [7] * 32


def test_a_wait_outside_a_loop_can_fail():
    body = """mbarrier.init.shared.b64 [smem], 2; mbarrier.try_wait.parity.shared.b64 p0, [smem], 1;
        mbarrier.arrive.shared.b64 d0, [smem]; mbarrier.try_wait.shared.b64 p1, [smem], d0;
        mbarrier.expect_tx.shared.b64 [smem], 16; mbarrier.arrive.shared.b64 _, [smem];
        mbarrier.try_wait.shared.b64 p2, [smem], d0;
        mbarrier.complete_tx.shared.b64 [smem], 16; mbarrier.try_wait.shared.b64 p3, [smem], d0;
        mov.b32 r0, 0; @p0 or.b32 r0, r0, 1; @p1 or.b32 r0, r0, 2; @p2 or.b32 r0, r0, 4; @p3 or.b32 r0, r0, 8;"""
    assert results(body, threads=1) == [0b1001]


@pytest.mark.parametrize("writer", [0, 1])
def test_a_block_can_poll_for_another(writer):
    body = f"""mov.u32 r1, %ctaid.x; setp.eq.u32 p0, r1, {writer}; @p0 st.release.gpu.global.b32 [arg1], 7;
        POLL: nanosleep.u32 20; ld.acquire.gpu.global.b32 r0, [arg1]; setp.eq.u32 p1, r0, 0; @p1 bra POLL;"""
    assert results(body, aligned([0], np.int32), threads=1, grid=(2, 1, 1)) == [7, 7]


def test_a_long_loop_is_no_deadlock():
    assert results("mov.b32 r0, 0; L: add.s32 r0, r0, 1; setp.lt.s32 p0, r0, 2000; @p0 bra L;") == [2000] * 32


def test_blocks_of_a_cluster_share_memory():
    body = """mov.u32 r1, %ctaid.x; st.shared.b32 [smem], r1; barrier.cluster.arrive; barrier.cluster.wait;
        mapa.shared::cluster.u32 r2, base, tid; ld.shared::cluster.b32 r3, [r2];
        cvta.shared.u64 d0, smem; mapa.u64 d1, d0, tid; ld.b32 r4, [d1]; mad.lo.u32 r0, r3, 10, r4;
        barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;"""
    assert results(body, threads=2, grid=(4, 1, 1), cluster=2) == [0, 11, 0, 11, 22, 33, 22, 33]


@pytest.mark.parametrize(
    ("name", "value"),
    {
        "%laneid": lambda block, thread: thread % 32,
        "%warpid": lambda block, thread: thread // 32,
        "%tid.y": lambda block, thread: 0,
        "%ntid.x": lambda block, thread: 34,
        "%nctaid.x": lambda block, thread: 6,
        "%cluster_ctarank": lambda block, thread: block % 2,
        "%cluster_nctarank": lambda block, thread: 2,
        "%clusterid.x": lambda block, thread: block // 2,
        "%nclusterid.x": lambda block, thread: 3,
        "%lanemask_lt": lambda block, thread: 2 ** (thread % 32) - 1,
        "%lanemask_ge": lambda block, thread: -(2 ** (thread % 32)),
    }.items(),
)
def test_special_registers(name, value):
    got = results(f"mov.u32 r0, {name};", threads=34, grid=(6, 1, 1), cluster=2)
    assert got == [value(block, thread) for block in range(6) for thread in range(34)]


@pytest.mark.parametrize("multiprocessors", [1, 5])
def test_every_block_of_a_grid_runs_once(multiprocessors):
    counts = aligned(np.zeros((4, 3, 2)), np.int32)
    body = """mov.u32 r1, %ctaid.x; mov.u32 r2, %ctaid.y; mov.u32 r3, %ctaid.z; mad.lo.u32 r2, r3, 3, r2;
        mad.lo.u32 r1, r2, 2, r1; mad.wide.u32 d0, r1, 4, arg0; red.global.add.u32 [d0], 1;"""
    launch(kernel(body, [counts]), [counts], grid=(2, 3, 4), threads=3, device=Simulator(90, multiprocessors))
    assert (counts == 3).all()
