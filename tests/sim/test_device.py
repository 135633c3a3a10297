"""What is refused before a kernel runs."""

import dataclasses

import numpy as np
import pytest
from simulator.harness import BODY_LINE, aligned, kernel, span

from turnout.dsl.errors import DeviceError
from turnout.runtime.device import TENSOR_MAP_BYTES, Code, TensorMap
from turnout.sim import Simulator
from turnout.sim.faults import Fault
from turnout.sim.machine.memory import GlobalMemory
from turnout.sim.machine.tensor_map import Box


def code(body="ret;", directives="", target="sm_80", **changes):
    plain = Code("test", kernel(body, [0, 0], directives, target), None, 128, 0, 1, (0, 4), 8)
    return dataclasses.replace(plain, **changes)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("tex.1d.v4.f32.s32 r0, r1", "the simulator lacks the instruction `tex`"),
        ("min.xorsign.abs.f32 r0, r1, r2", "the simulator lacks the modifier .xorsign of `min`"),
        ("ld.mmio.relaxed.sys.global.b32 r0, [d0]", "the simulator lacks the modifier .mmio of `ld`"),
        ("mul.s32 r0, r1, r2", "the simulator has `mul` only with one of .lo, .hi, .wide"),
        ("mul.wide.s64 d0, d1, d2", "there is no .wide product of .s64"),
        ("fma.rn.f64 d0, d1, d2, d3", "the simulator has f64 arithmetic only with .rn, and no f64 `fma`"),
        ("add.s32 r0, r1", "it has 2 operands, and the simulator expects 3"),
        ("add.s32 r40, r1, r2", "`r40` is not a declared register"),
        ("mov.u32 r0, %clock", "`%clock` is neither a declared name nor a literal of the instruction's type"),
        ("add.s64 d0, r1, r2", "`r1` does not have the width of the instruction's type"),
        ("ld.global.v2.b32 r0, [d0]", "`r0` should be a vector of 2 values"),
        ("ld.global.b32 r0, d0", "`d0` should be an address"),
        ("cp.async.wait_group r0", "operand 1 must be an integer literal"),
        ("cp.async.cg.shared.global [r0], [d0], 8", "it can copy 16 bytes, not 8"),
        ("setmaxnreg.inc.sync.aligned.u32 100", "the count of registers must be a multiple of 8 from 24 to 256"),
        ("bra NOWHERE", "there is no label `NOWHERE`"),
    ],
)
def test_an_instruction_is_refused_at_load_even_if_it_would_never_run(body, cause):
    with pytest.raises(DeviceError) as caught:
        Simulator().load(code(f"ret;\n{body};"))
    assert str(caught.value) == f"The simulator cannot run PTX line {BODY_LINE + 1} (`{body}`): {cause}."


@pytest.mark.parametrize(
    ("capability", "given", "message"),
    [
        (80, code(target="sm_86"), "its PTX is for sm_86, which does not run on compute capability 8.0"),
        (89, code(target="sm_90a"), "its PTX is for sm_90a"),
        (100, code(target="sm_90a"), "its PTX is for sm_90a"),
        (120, code(target="sm_90a"), "its PTX is for sm_90a"),
        (90, code(target="sm_120a"), "its PTX is for sm_120a"),
        (120, code("wgmma.fence.sync.aligned;", target="sm_120a"), "`wgmma` needs sm_90a, and the PTX is for sm_120a"),
        (90, code("cvt.rn.f16x2.e4m3x2 r0, h0;"), "an 8-bit float needs sm_89 or later, and the PTX is for sm_80"),
        (90, code(symbol="tes"), "no entry point `tes`; it has `test`"),
        (90, code(ptx="hello"), "does not declare a `.target`"),
        (90, code("{ ret;"), "cannot read PTX line"),
        (90, code(".param .b8 x[8];"), "lacks the directive `.param .b8 x"),
        (90, code(".local .v4 .b32 x;"), "cannot read the declaration"),
        (90, code(directives=".noreturn"), "lacks the directive `.noreturn`"),
        (90, code(offsets=(0,), parameter_bytes=4), r"2 parameters at offsets \(0, 4\) in 8 bytes, .* packs 1 at"),
        (90, code(offsets=(0, 8), parameter_bytes=12), r"packs 2 at \(0, 8\) in 12 bytes"),
        (90, code(ptx=code().ptx.replace("param1)", "param1[8191])"), parameter_bytes=32768), "the limit is 32764"),
        (90, code(threads=1025), "a block has 1 to 1024 threads"),
        (90, code(directives=".reqntid 256, 1, 1"), r"requires blocks of \(256, 1, 1\) threads, not 128"),
        (90, code(directives=".maxntid 32, 2"), "allows 64 threads in a block, not 128"),
        (90, code(".shared .b8 x[1];", shared_bytes=232_448), "needs 233472 bytes of shared memory"),
        (90, code(cluster=17), "a cluster has 1 to 16 blocks, not 17"),
        (86, code(cluster=2), "clusters need compute capability 9.0"),
        (90, code(directives=".reqnctapercluster 2"), "requires clusters of"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_load_is_refused(capability, given, message):
    with pytest.raises(DeviceError, match=message):
        Simulator(capability).load(given)


@pytest.mark.parametrize(
    ("capability", "limit"), [(80, 166_912), (86, 101_376), (89, 101_376), (90, 232_448), (120, 101_376)]
)
def test_shared_memory_limit(capability, limit):
    Simulator(capability).load(code(shared_bytes=limit))
    with pytest.raises(DeviceError, match=f"needs {limit + 1} bytes of shared memory, .* has {limit}"):
        Simulator(capability).load(code(shared_bytes=limit + 1))


@pytest.mark.parametrize(
    ("grid", "size", "message"),
    [
        ((0, 1, 1), 8, "the grid"),
        ((2**31, 1, 1), 8, "the grid"),
        ((2, 65_536, 1), 8, "the grid"),
        ((3, 1, 1), 8, "clusters of 2 blocks do not divide"),
        ((2, 1, 1), 4, "takes 8 bytes of parameters, not 4"),
    ],
)
def test_launch_is_refused(grid, size, message):
    with pytest.raises(DeviceError, match=message):
        Simulator().load(code(cluster=2)).launch(grid, bytes(size), 0, [])


MAP = TensorMap("bf16", 4096, (100, 7, 2**32), (208, 0), (64, 256, 1), 128)


def test_a_tensor_map_may_have_strides_in_any_order():
    assert len(Simulator().encode(MAP)) == TENSOR_MAP_BYTES


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dtype": "f64"}, "the dtype must be"),
        ({"extents": ()}, "the rank must be 1 to 5"),
        ({"extents": (8,) * 6}, "the rank must be 1 to 5"),
        ({"strides": (16,)}, "each but the innermost a stride"),
        ({"address": 4104}, "the address must be a multiple of 16"),
        ({"extents": (100, 0, 1)}, "extents must be 1 to"),
        ({"extents": (100, 2**32 + 1, 1)}, "extents must be 1 to"),
        ({"strides": (200, 16)}, "strides must be multiples of 16"),
        ({"strides": (-16, 16)}, "strides must be multiples of 16"),
        ({"strides": (16, 2**40)}, "under 2\\^40"),
        ({"box": (64, 257, 1)}, "box extents must be 1 to 256"),
        ({"box": (60, 1, 1)}, "innermost extent must be a multiple of 16 bytes"),
        ({"swizzle": 64}, "at most the swizzle span"),
        ({"swizzle": 256}, "the swizzle must be"),
    ],
)
def test_a_tensor_map_is_refused(changes, message):
    with pytest.raises(DeviceError, match=message):
        Simulator().encode(MAP._replace(**changes))


def test_tma_addresses_wrap_but_a_load_s_base_must_be_mapped():
    rows = aligned(np.arange(32).reshape(4, 8), np.float16)
    memory, base = GlobalMemory([span("rows", rows)]), rows.ctypes.data
    wrapping = TensorMap("f16", base, (8, 2**30, 9, 2**30 + 1), (16, 16, 2**34 - 16), (8, 3, 1, 1), 0)
    box = Box(wrapping, [0, 2**30 - 2, 3, 2**30], memory, write=False)
    np.testing.assert_array_equal(box.read().view(np.float16), [*range(8, 24), *[0] * 8])
    moved_back = TensorMap("f16", base - 64, (8, 4, 5), (16, 16), (8, 3, 1), 0)
    Box(moved_back, [0, 2, 3], memory, write=True)
    with pytest.raises(Fault, match="at byte -64 of `rows`"):
        Box(moved_back, [0, 2, 3], memory, write=False)
