"""Asynchronous work: what it moves, and that it completes no sooner than it must."""

import numpy as np
import pytest
from simulator.harness import Boxes, aligned, results, run

from turnout.dsl.errors import DeviceError
from turnout.sim import Simulator

POISON = 0x7FFF7FFF
LANES = list(range(32))
MINE = "mad.lo.u32 r1, tid, 16, base; mad.wide.u32 d1, tid, 16, arg1;"
SIGNAL = "mbarrier::complete_tx::bytes"
WAIT = "{ WAIT: mbarrier.try_wait.parity.shared.b64 p7, [smem+4096], 0; @!p7 bra WAIT; }"
DRAIN = "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"


def expect(size):
    return f"mbarrier.init.shared.b64 [smem+4096], 1; mbarrier.arrive.expect_tx.shared.b64 _, [smem+4096], {size};"


def lane_numbers():
    return aligned(np.repeat(LANES, 4), np.int32)


@pytest.mark.parametrize(
    ("wait", "first", "second"),
    [("", 0, 0), ("wait_group 2", 0, 0), ("wait_group 1", 1, 0), ("wait_group 0", 1, 0), ("wait_all", 1, 1)],
)
def test_cp_async_lands_at_its_wait(wait, first, second):
    """The first copy is followed by an empty group, and the second is not committed."""
    for offset, landed in [(0, first), (4, second)]:
        body = f"""{MINE} st.shared.v2.b32 [r1], {{tid, tid}};
            cp.async.ca.shared.global [r1], [d1], 4; cp.async.commit_group; cp.async.commit_group;
            cp.async.ca.shared.global [r1+4], [d1], 4; {f"cp.async.{wait};" if wait else ""} bar.sync 0;
            ld.shared.b32 r0, [r1+{offset}]; cp.async.wait_all;"""
        assert results(body, lane_numbers()) == (LANES if landed else [POISON] * 32)


def test_each_thread_has_its_own_groups():
    body = f"""{MINE} setp.lt.u32 p0, tid, 8; setp.lt.u32 p1, tid, 4;
        cp.async.cg.shared.global [r1], [d1], 16; @p0 cp.async.commit_group; @!p1 cp.async.wait_group 0;
        ld.shared.b32 r0, [r1]; cp.async.wait_all;"""
    assert results(body, lane_numbers()) == [lane if 4 <= lane < 8 else POISON for lane in LANES]


@pytest.mark.parametrize("size", [4, 8, 16])
@pytest.mark.parametrize("ignoring", [False, True])
def test_cp_async_fills_with_zeros(size, ignoring):
    """The source ends within a copy, or just before one, and what is not read need not exist."""
    length = 5 * size if ignoring else 5 * size - 3
    source, out = aligned(np.arange(1, length + 1), np.uint8), aligned(np.ones(512), np.uint8)
    body = f"""mul.lo.s32 r2, tid, {size}; sub.s32 r3, {length}, r2; max.s32 r3, r3, 0; min.s32 r3, r3, {size};
        setp.eq.s32 p0, r3, 0; add.s32 r1, r2, base; mad.wide.u32 d1, tid, {size}, arg0;
        cp.async.ca.shared.global.L2::128B [r1], [d1], {size}, {"p0" if ignoring else "r3"};
        cp.async.wait_all; bar.sync 0; {MINE} ld.shared.v2.b64 {{d2, d3}}, [r1]; st.global.v2.b64 [d1], {{d2, d3}};"""
    run(body, source, out)
    assert out[: 32 * size].tolist() == source.tolist() + [0] * (32 * size - length)


@pytest.mark.parametrize(("count", "arrive"), [(32, ".noinc"), (1, "")])
def test_cp_async_can_signal_an_mbarrier(count, arrive):
    body = f"""{MINE} setp.eq.u32 p0, tid, 0; @p0 mbarrier.init.shared.b64 [smem+4096], {count}; bar.sync 0;
        cp.async.cg.shared.global [r1], [d1], 16; cp.async.mbarrier.arrive{arrive}.shared.b64 [smem+4096]; bar.sync 0;
        {"" if arrive else "@p0 mbarrier.arrive.shared.b64 _, [smem+4096];"}
        ld.shared.b32 r2, [r1]; {WAIT} ld.shared.b32 r0, [r1]; xor.b32 r0, r0, r2;"""
    assert results(body, lane_numbers(), shared=4104) == [lane ^ POISON for lane in LANES]


def coordinates(corner):
    return "{" + ", ".join(map(str, corner)) + "}"


@pytest.mark.parametrize("cluster", [1, 4])
@pytest.mark.parametrize("rank", [1, 2, 3, 4, 5])
def test_tma_loads_fill_with_zeros_and_multicast(rank, cluster):
    """The box overhangs both ends of the innermost dimension, and one end of each other."""
    extents, corner, box = (6, 3, 2, 3, 2)[:rank], (-4, 1, -1, 2, 0)[:rank], (12, 3, 2, 2, 3)[:rank]
    whole = aligned(np.arange(1, 1 + 8 * np.prod(extents[1:])).reshape(*extents[:0:-1], 8), np.float32)
    tensor, size = whole[..., :6], 4 * np.prod(box)
    out = aligned(np.ones((cluster, *box[::-1])), np.float32)
    suffix, mask = (".multicast::cluster", ", h0") if cluster > 1 else ("", "")
    body = f"""{expect(size)} barrier.cluster.arrive; barrier.cluster.wait;
        mov.u32 r1, %cluster_ctarank; setp.eq.u32 p0, r1, {cluster // 2}; mov.b16 h0, 0b1011;
        @p0 cp.async.bulk.tensor.{rank}d.shared::cluster.global.tile.{SIGNAL}{suffix}
            [smem], [arg0, {coordinates(corner)}], [smem+4096]{mask};
        setp.eq.u32 p0, r1, 2; @p0 bra END; {WAIT}
        mad.wide.u32 d0, r1, {size}, arg1; cp.async.bulk.global.shared::cta.bulk_group [d0], [smem], {size}; {DRAIN}
        END: barrier.cluster.arrive; barrier.cluster.wait;"""
    run(body, Boxes(tensor, box), out, threads=1, shared=4104, grid=(cluster, 1, 1), cluster=cluster)
    want = np.pad(tensor, 4)[tuple(slice(4 + at, 4 + at + n) for at, n in zip(corner[::-1], box[::-1]))]
    assert out.tolist() == [(np.ones_like(want) if block == 2 else want).tolist() for block in range(cluster)]


def test_a_bulk_load_lands_only_when_it_is_waited_for():
    body = f"""{expect(16)} st.shared.b32 [smem], 5; fence.proxy.async;
        cp.async.bulk.shared::cluster.global.{SIGNAL} [smem], [arg1], 16, [smem+4096];
        bar.sync 0; ld.shared.b32 r1, [smem]; {WAIT} ld.shared.b32 r2, [smem]; xor.b32 r0, r1, r2;"""
    assert results(body, aligned([9] * 4, np.int32), threads=1, shared=4104) == [9 ^ POISON]


FILL = "mad.lo.u32 r1, tid, 4, base; mov.b32 r2, 0x40004000; st.shared.b32 [r1], r2; fence.proxy.async; bar.sync 0;"
ONE_THREAD = "setp.ne.u32 p0, tid, 0; @p0 ret;"


@pytest.mark.parametrize(
    ("opcode", "value"),
    [("cp.async.bulk.tensor.2d.global.shared::cta", 2), ("cp.reduce.async.bulk.tensor.2d.global.shared::cta.add", 3)],
)
def test_a_tma_store_clips_rows_and_writes_to_the_end_of_16_bytes(opcode, value):
    buffer = aligned(np.ones((4, 32)), np.float16)
    stores = (f"{opcode}.bulk_group [arg0, {coordinates(corner)}], [smem];" for corner in [(8, 2), (64, 0), (0, 7)])
    run(f"{FILL} {ONE_THREAD} {''.join(stores)} {DRAIN}", Boxes(buffer[:3, :18], (32, 2)), buffer)
    want = np.ones((4, 32))
    want[2, 8:24] = value
    assert buffer.tolist() == want.tolist()


@pytest.mark.parametrize(("wait", "seen"), [(".read 0", 0), (" 1", 0), (" 0", 7)])
def test_a_bulk_store_is_visible_after_a_full_wait(wait, seen):
    target = aligned([0] * 4, np.int32)
    body = f"""st.shared.v4.b32 [smem], {{7, 7, 7, 7}}; fence.proxy.async;
        cp.reduce.async.bulk.global.shared::cta.bulk_group.max.s32 [arg1], [smem], 16; cp.async.bulk.commit_group;
        cp.async.bulk.wait_group{wait}; ld.global.b32 r0, [arg1]; cp.async.bulk.wait_group.read 0;"""
    assert results(body, target, threads=1) == [seen]
    assert target.tolist() == [7] * 4


# Shared memory holds f16 twos, so each product adds 16 * 2 * 2 to every accumulator.
SETUP = f"""{FILL} shr.u32 r3, base, 4; or.b32 r3, r3, {8 << 16}; mov.b64 d0, {{r3, 0}};
    mov.b32 r4, 0f3F800000; mov.b32 r5, r4; mov.b32 r6, r4; mov.b32 r7, r4; wgmma.fence.sync.aligned;"""
COMMIT = "wgmma.commit_group.sync.aligned;"


def wgmma(first, accumulate=1, a="d0"):
    registers = coordinates(f"r{first + i}" for i in range(4))
    flags = "0, 0" if a == "d0" else "0"
    return f"wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {registers}, {a}, d0, {accumulate}, 1, 1, {flags};"


def wait(newest):
    return f"wgmma.wait_group.sync.aligned {newest};"


def move(to, source):
    return "".join(f"mov.b32 r{to + i}, r{source + i};" for i in range(4))


def accumulated(body):
    return np.array(results(SETUP + body + wait(0), threads=128), np.int32).view(np.float32)


@pytest.mark.parametrize(
    ("body", "want"),
    [
        (wgmma(4) + COMMIT + wait(0) + "mov.b32 r0, r7;", 65),
        (wgmma(8, accumulate=0) + wgmma(8) + COMMIT + wait(0) + "mov.b32 r0, r8;", 128),
        (wgmma(4) + COMMIT + move(8, 4) + "mov.b32 r0, r9;", 65),
        (wgmma(4) + COMMIT + move(8, 4) + wgmma(8) + COMMIT + wait(1) + move(4, 8) + "mov.b32 r0, r5;", 129),
        (wgmma(4) + COMMIT + wgmma(8, accumulate=0) + COMMIT + wait(1) + "add.f32 r0, r4, r5;", 130),
        (wgmma(4, a="{r2, r2, r2, r2}") + COMMIT + COMMIT + wait(1) + "add.f32 r0, r4, r5;", 130),
    ],
    ids=["plain", "overwritten", "moved", "chained through moves", "older group", "empty group"],
)
def test_wgmma_results(body, want):
    assert (accumulated(body) == want).all()


@pytest.mark.parametrize("before", [COMMIT, COMMIT + wait(1), wait(0)], ids=["no wait", "lax wait", "no commit"])
@pytest.mark.parametrize("use", ["mul.f32 r0, r4, 0f3F800000;", "add.f32 r4, r4, 0f00000000; mov.b32 r0, r4;"])
def test_arithmetic_on_an_accumulator_in_flight_gives_nan(before, use):
    assert np.isnan(accumulated(wgmma(4) + before + use + COMMIT)).all()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (wgmma(4, a="{r2, r2, r2, r2}") + COMMIT + "mov.b32 r2, 0;", "the A registers of PTX line .* were written"),
        (wgmma(4) + COMMIT + "st.shared.b16 [smem+18], 0;", "shared byte 19 was written while PTX line"),
        (wgmma(4), "the block exits while warp 0 has PTX line .*wgmma.* in flight"),
        ("setp.lt.u32 p0, tid, 64; @p0 ret;" + wgmma(4) + COMMIT, "deadlock.*warps 2-3 .* for warps 0-1 to issue"),
        ("setp.lt.u32 p0, tid, 3; @p0 ret;" + wgmma(4) + COMMIT, "needs all 32 lanes"),
        ("setp.lt.u32 p0, tid, 3; @p0 add.s64 d0, d0, 8;" + wgmma(4), "lanes of the warp disagree on A's descriptor"),
        ("setp.lt.u32 p0, tid, 32; @p0 add.s64 d0, d0, 8;" + wgmma(4), "warps of the warpgroup disagree"),
        (f"setp.lt.u32 p0, tid, 32; @p0 {wgmma(4)} @!p0 {wgmma(8)}", "another warp of the warpgroup issued"),
        ("add.s64 d0, d0, 56;" + wgmma(4), "descriptor .* is out of bounds: it reads bytes 896 to 1151"),
        (f"or.b64 d0, d0, {1 << 49};" + wgmma(4), "does not model the base offset"),
    ],
    ids=lambda value: "" if "wgmma.mma" in value else value[:30],
)
def test_wgmma_faults(body, message):
    with pytest.raises(DeviceError, match=message):
        accumulated(body)


def test_a_fence_follows_arithmetic_that_waits_for_a_shuffle():
    operand = "".join(f"add.s32 r{12 + i}, r8, {i};" for i in range(4))
    written = f"mov.b32 r8, 0; {'shfl.sync.bfly.b32 r8, r8, 1, 31, -1;' * 8} {operand}"
    fence, product = "wgmma.fence.sync.aligned;", wgmma(4, a=coordinates(f"r{12 + i}" for i in range(4)))
    start = f"{SETUP} fence.proxy.async; bar.sync 0;"
    results(start + written + fence + product + COMMIT + wait(0), threads=128, device=Simulator(seed=0))
    with pytest.raises(DeviceError, match=r"no `wgmma\.fence`"):
        results(start + written + product + COMMIT + wait(0), threads=128, device=Simulator(seed=0))
