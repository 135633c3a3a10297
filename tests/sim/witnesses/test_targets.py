"""The simulator refuses just the instructions that NVIDIA's assembler refuses for a target."""

import re
import subprocess

import pytest
import triton
from simulator.harness import BODY_LINE, kernel

from turnout.dsl.arch import Branch
from turnout.dsl.errors import DeviceError
from turnout.runtime.device import Code
from turnout.sim import Simulator

FRAGMENTS = "{r0, r1, r2, r3}, {r4, r5, r6, r7}, {r8, r9}, {r0, r1, r2, r3}"
# One or more for each row of the simulator's table, each followed by near relatives that more targets have.
INSTRUCTIONS = [
    "wgmma.fence.sync.aligned",
    "setmaxnreg.inc.sync.aligned.u32 64",
    f"mma.sync.aligned.kind::f8f6f4.m16n8k32.row.col.f32.e4m3.e5m2.f32 {FRAGMENTS}",
    f"mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e5m2.f32 {FRAGMENTS}",
    f"mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {FRAGMENTS}",
    "add.rn.f32.f16 r0, h0, r1",
    "fma.rn.sat.f32.bf16 r0, h0, h1, r1",
    "fma.rn.f32x2 d0, d1, d2, d3",
    "max.f32 r0, r1, r2, r3",
    "cvt.rn.satfinite.e4m3x2.f32 h0, r0, r1",
    "cvt.rn.f16x2.e5m2x2 r0, h0",
    "cp.async.bulk.commit_group",
    "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [d0], [r0], 16",
    "cp.async.commit_group",
    "prefetch.tensormap [d0]",
    "prefetch.global.L2 [d0]",
    "fence.proxy.async",
    "fence.proxy.alias",
    "mbarrier.arrive.expect_tx.shared.b64 _, [r0], 1",
    "mbarrier.complete_tx.shared.b64 [r0], 1",
    "mbarrier.try_wait.parity.shared.b64 p0, [r0], 1",
    "mbarrier.test_wait.parity.shared.b64 p0, [r0], 1",
    "mbarrier.arrive.shared.b64 d0, [r0], 2",
    "mbarrier.arrive.shared.b64 d0, [r0]",
    "stmatrix.sync.aligned.m8n8.x1.shared.b16 [r0], {r1}",
    "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {r1}, [r0]",
    "elect.sync r0|p0, -1",
    "griddepcontrol.wait",
    "griddepcontrol.launch_dependents",
    "red.global.add.noftz.bf16 [d0], h0",
    "atom.global.add.v2.f32 {r0, r1}, [d0], {r0, r1}",
    "red.global.add.noftz.f16x2 [d0], r0",
    "barrier.cluster.arrive",
    "fence.mbarrier_init.release.cluster",
    "mapa.shared::cluster.u32 r0, r1, r2",
    "mov.u32 r0, %cluster_ctarank",
    "add.rn.bf16 h0, h1, h2",
    "setp.lt.bf16 p0, h0, h1",
    "ex2.approx.ftz.bf16x2 r0, r1",
    "fma.rn.bf16 h0, h1, h2, h3",
    "max.bf16 h0, h1, h2",
    "cvt.rn.bf16.s32 h0, r0",
    "cvt.f32.bf16 r0, h0",
    "add.s16x2 r0, r1, r2",
    "max.relu.s32 r0, r1, r2",
]


def refused_by_ptxas(target, folder):
    source = folder / "all.ptx"
    source.write_text(kernel("\n".join(f"{line};" for line in INSTRUCTIONS), [], target=target))
    command = [triton.knobs.nvidia.ptxas_blackwell.path, "--gpu-name", target, source]
    errors = subprocess.run(command, cwd=folder, capture_output=True, text=True).stderr
    return {INSTRUCTIONS[int(line) - BODY_LINE] for line in re.findall(r"line (\d+); error", errors)}


def refused_by_the_simulator(target, capability):
    for line in INSTRUCTIONS:
        try:
            Simulator(capability).load(Code("test", kernel(f"{line};", [], target=target), None, 128, 0, 1, (), 0))
        except DeviceError as error:
            assert f"and the PTX is for {target}" in str(error)
            yield line


@pytest.mark.parametrize("branch", Branch)
def test_a_target_has_the_instructions_that_ptxas_gives_it(branch, tmp_path):
    target = branch.cards.gpu_arch
    assert set(refused_by_the_simulator(target, branch.value)) == refused_by_ptxas(target, tmp_path)
