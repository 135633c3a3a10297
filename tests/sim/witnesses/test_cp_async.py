"""`cp.async`, and the two ways to learn that it has landed."""

import numpy as np
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mbarrier
from witnesses.claims import case, witness
from witnesses.tiles import assert_equal, distinct, exact

COPY = ["cp.async.cg.shared.global, 16 bytes", "cp.async, zero fill by source size"]


@gluon.jit
def copy_and_pad(source, target, length, signals: gl.constexpr):
    """Each thread copies 16 bytes, and then reads elements that other warps have copied."""
    vectors: gl.constexpr = gl.BlockedLayout([8], [32], [4], [0])
    elements: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    tile = gl.allocate_shared_memory(gl.float16, [1024], gl.SwizzledSharedLayout(1, 1, 1, order=[0]))
    if signals:
        landed = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
        mbarrier.init(landed, count=128)
        gl.thread_barrier()

    index = gl.arange(0, 1024, vectors)
    async_copy.async_copy_global_to_shared(tile, source + index, mask=index < length)
    if signals:
        async_copy.mbarrier_arrive(landed, increment_count=False)
        mbarrier.wait(landed, phase=0)
    else:
        async_copy.commit_group()
        async_copy.wait_group(0)
    gl.store(target + gl.arange(0, 1024, elements), tile.load(elements))


@witness(
    case(*COPY, "cp.async.commit_group", "cp.async.wait_group", capability=80, signals=False),
    case(*COPY, "cp.async.mbarrier.arrive.noinc.shared.b64", signals=True),
)
def test_a_copy_past_the_end_reads_nothing_and_writes_zeros(card, signals):
    source, target = distinct(0, 800, "f16"), distinct(1, 1024, "f16")
    card.run(copy_and_pad, source, target, 800, signals=signals)
    assert_equal(target, np.pad(exact(source), (0, 224)))
