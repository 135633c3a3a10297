"""Loads, stores and atomics in every state space."""

import mmap

import numpy as np
import pytest
from simulator.harness import Boxes, aligned, kernel, launch, results, run, span

from turnout.runtime.device import Span

LANES = range(32)
# space → code that leaves each thread's 16 bytes at d0, and the modifier that reaches them
SPACES = {
    "global": ("mad.wide.u32 d0, tid, 16, arg2;", ".global"),
    "shared": ("mov.u64 d0, smem; mad.wide.u32 d0, tid, 16, d0;", ".shared::cta"),
    "local": ("mov.u64 d0, stack; add.u64 d0, d0, 16;", ".local"),
    "generic": (
        """rem.u32 r1, tid, 3; setp.eq.u32 p1, r1, 1; setp.eq.u32 p2, r1, 2; cvta.global.u64 d0, arg2;
        @p1 cvta.shared.u64 d0, smem; mad.wide.u32 d0, tid, 16, d0; @p2 cvta.local.u64 d0, stack;""",
        "",
    ),
}


@pytest.mark.parametrize("space", SPACES)
@pytest.mark.parametrize(
    ("form", "registers", "size"),
    [
        ("u8", "h1", 1),
        ("v4.u8", "{h1, h2, h3, h4}", 4),
        ("v2.b16", "{h1, h2}", 4),
        ("f32", "r1", 4),
        ("v4.b32", "{r1, r2, r3, r4}", 16),
        ("v2.u64", "{d1, d2}", 16),
    ],
)
def test_values_pass_through_each_space(space, form, registers, size):
    source = aligned(np.random.default_rng(0).integers(0, 256, (32, size)), np.uint8)
    out, scratch = aligned(np.zeros_like(source)), aligned(np.zeros(512), np.uint8)
    address, modifier = SPACES[space]
    body = f""".local .align 16 .b8 stack[32]; {address}
        mad.wide.u32 d5, tid, {size}, arg0; ld.global.nc.L1::no_allocate.{form} {registers}, [d5];
        st{modifier}.{form} [d0], {registers}; ld.global.{form} {registers}, [arg0];
        ld.volatile{modifier}.{form} {registers}, [d0];
        mad.wide.u32 d5, tid, {size}, arg1; st.global.{form} [d5], {registers};"""
    run(body.replace(".volatile.local", ".local"), source, out, scratch)
    assert out.tolist() == source.tolist()


def test_narrow_loads_extend_by_their_type():
    value = aligned([0x80F0], np.uint16)
    for name, want in {"u8": 0xF0, "s8": -16, "u16": 0x80F0, "s16": 0x80F0 - 65536}.items():
        assert results(f"ld.global.{name} r0, [arg1];", value, threads=1) == [want]


def test_parameters_by_offset_and_by_generic_address():
    body = "ld.param.u16 r1, [param1+2]; mov.u64 d0, param1; cvta.param.u64 d0, d0; ld.u8 r2, [d0]; add.u32 r0, r1, r2;"
    assert results(body, 0x01000005, threads=1) == [0x105]


def test_static_shared_memory_comes_before_dynamic():
    body = """.shared .align 4 .b32 fixed[3]; st.shared.b32 [fixed+8], 1; st.shared.b32 [smem+1020], 2;
        mov.u32 r1, fixed; sub.s32 r0, base, r1;"""
    assert results(body, threads=1) == [1024]


def test_a_table_in_the_module():
    out = aligned([0], np.int32)
    text = kernel("ld.const.u32 r0, [table+4]; st.global.b32 [arg0], r0;", [out])
    launch(text.replace(".visible", ".const .align 4 .u32 table[2] = {5, 77};\n.visible"), [out])
    assert out[0] == 77


@pytest.mark.parametrize("load", ["ld.shared.b32 r0, [smem];", ".local .b32 x; ld.local.b32 r0, [x];"])
def test_unwritten_memory_is_nan_in_every_float_type(load):
    words = np.array(results(load), np.int32)
    assert np.isnan(words.view(np.float32)).all() and np.isnan(words.view(np.float16)).all()


@pytest.mark.parametrize(
    ("instruction", "start", "step"),
    [
        ("add.u32 r0, [arg1], tid", 5, lambda old, lane: old + lane),
        ("inc.u32 r0, [arg1], 6", 0, lambda old, lane: (old + 1) % 7),
        ("dec.u32 r0, [arg1], 6", 9, lambda old, lane: old - 1 if 0 < old <= 6 else 6),
        ("relaxed.gpu.max.s32 r0, [arg1], tid", -3, max),
        ("xor.b32 r0, [arg1], tid", 1, int.__xor__),
        ("exch.b32 r0, [arg1], tid", 9, lambda old, lane: lane),
        ("cas.b32 r0, [arg1], tid, 20", 4, lambda old, lane: 20 if old == lane else old),
    ],
)
def test_atomics_on_one_address_take_turns(instruction, start, step):
    cell, history = aligned([start], np.int32), [start]
    for lane in LANES:
        history.append(step(history[-1], lane))
    assert [*results(f"atom.global.{instruction};", cell), cell[0]] == history


def test_float_and_vector_reductions():
    singles, halves = aligned([1, 2], np.float32), aligned([1, 2], np.float16)
    body = """mov.b32 r1, 0f3F000000; mov.b32 r2, 0f40000000; red.global.add.v2.f32 [arg0], {r1, r2};
        mov.b32 r3, 0x40003C00; red.add.noftz.f16x2 [arg1], r3;"""
    run(body, singles, halves)
    assert (singles.tolist(), halves.tolist()) == ([17, 66], [33, 66])


def test_spans_may_overlap_or_be_empty():
    data = aligned(np.zeros(32), np.int32)
    spans = [
        Span("none", 0, 0, True),
        span("all", data)._replace(writable=False),
        span("a", data[:20]),
        span("b", data[8:]),
    ]
    run("mad.wide.u32 d0, tid, 4, arg0; st.global.b32 [d0], tid;", data, spans=spans)
    assert data.tolist() == list(LANES)


def test_offsets_past_32_bits_in_sparse_memory():
    """The small buffer is far from the mapping, and what lies between them is not all mapped."""
    rows = np.ndarray((3, 4), np.int32, mmap.mmap(-1, 2**33 + 16), strides=(2**32, 4))
    rows[2], out = [1, 2, 3, 4], aligned(np.zeros((3, 4)), np.int32)
    body = """ld.global.b32 r0, [arg0+8589934604]; st.global.b32 [arg0+4294967296], r0; fence.proxy.async.global;
        mbarrier.init.shared.b64 [smem+128], 1; mbarrier.arrive.expect_tx.shared.b64 _, [smem+128], 48;
        cp.async.bulk.tensor.2d.shared::cta.global.mbarrier::complete_tx::bytes [smem], [arg1, {0, 0}], [smem+128];
        WAIT: mbarrier.try_wait.parity.shared.b64 p0, [smem+128], 0; @!p0 bra WAIT;
        cp.async.bulk.global.shared::cta.bulk_group [arg2], [smem], 48;
        cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"""
    run(body, rows, Boxes(rows, (4, 3)), out, threads=1)
    assert out.tolist() == [[0, 0, 0, 0], [4, 0, 0, 0], [1, 2, 3, 4]]


def test_prefetches_touch_nothing():
    body = """prefetch.global.L2 [arg0+4096]; prefetch.tensormap [arg1]; cp.async.bulk.prefetch.L2.global [arg0], 4096;
        cp.async.bulk.prefetch.tensor.1d.L2.global [arg1, {0}]; ld.shared.b32 r0, [smem];"""
    assert results(body, Boxes(aligned(np.zeros(4), np.int32), (4,)), threads=1) == [0x7FFF7FFF]
