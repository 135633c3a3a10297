"""A producer warpgroup fills a ring by TMA, and a consumer with more registers multiplies from it.

The code with which Triton starts and stops its workers breaks two rules of the PTX manual, though to no harm. The
simulator keeps the rules, so the witness mends those few lines. Two tests show that each mend is needed.
"""

import re

import pytest
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from witnesses.claims import case, witness
from witnesses.tiles import assert_equal, exact, integers, matrix, zeros

from turnout.dsl.errors import DeviceError

STEPS = 5  # through a ring of two slots, so each mbarrier's parity comes round again


@gluon.jit
def produce(a, b, a_ring, b_ring, full, empty, steps):
    for step in range(steps):
        slot, parity = step % 2, step // 2 % 2
        # On a new mbarrier a wait for parity 1 passes, so the first round finds every slot empty.
        mbarrier.wait(empty.index(slot), parity ^ 1)
        mbarrier.expect(full.index(slot), a.block_type.nbytes + b.block_type.nbytes)
        tma.async_copy_global_to_shared(a, [0, 64 * step], full.index(slot), a_ring.index(slot))
        tma.async_copy_global_to_shared(b, [64 * step, 0], full.index(slot), b_ring.index(slot))


@gluon.jit
def consume(c, a_ring, b_ring, full, empty, steps):
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], warps_per_cta=[4, 1], instr_shape=[16, 64, 16])
    total = gl.zeros([64, 64], gl.float32, layout)
    for step in range(steps):
        slot, parity = step % 2, step // 2 % 2
        mbarrier.wait(full.index(slot), parity)
        total = hopper.warpgroup_mma(a_ring.index(slot), b_ring.index(slot), total)
        mbarrier.arrive(empty.index(slot))
    gl.store(matrix(c, 64, 64, layout), total)


@gluon.jit
def matmul(a, b, c, steps):
    a_ring = gl.allocate_shared_memory(a.dtype, [2, 64, 64], a.layout)
    b_ring = gl.allocate_shared_memory(b.dtype, [2, 64, 64], b.layout)
    full = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(2):
        mbarrier.init(full.index(slot), count=1)
        mbarrier.init(empty.index(slot), count=1)

    gl.warp_specialize(
        [(consume, (c, a_ring, b_ring, full, empty, steps)), (produce, (a, b, a_ring, b_ring, full, empty, steps))],
        worker_num_warps=[4],
        worker_num_regs=[40],
    )


def store_orders_from_one_thread(text):
    """Every thread of the first warpgroup stores the workers' orders. Plain stores race, even those of one value."""
    order = r"st\.shared\.b32\s+\[global_smem\+\d+\], \d+;"
    first = ".reg .b32 thread; .reg .pred first; mov.u32 thread, %tid.x; setp.eq.u32 first, thread, 0;"
    return re.sub(order, lambda store: f"{{ {first} @first {store[0]} }}", text)


def give_registers_back_once(text):
    """A worker does so after its work, and again at the top of its loop. The manual wants a barrier between the two."""
    no_instruction = r"(?:\s*(?:\$\w+:|//.*|\.loc.*))*\s*"
    return re.sub(rf"(setmaxnreg\.dec.*;){no_instruction}(?=\1)", lambda both: both[0].removeprefix(both[1]), text)


def check_matmul(card, *mends):
    a, b, c = integers(0, (64, 64 * STEPS), "f16"), integers(1, (64 * STEPS, 64), "f16"), zeros((64, 64), "f32")
    layout = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16)
    maps = [TensorDescriptor.from_tensor(operand, [64, 64], layout) for operand in (a, b)]
    card.run(matmul, *maps, c, STEPS, mends=mends, maxnreg=128)
    assert_equal(c, exact(a) @ exact(b))


@witness(case("setmaxnreg.inc.u32", "setmaxnreg.dec.u32", "mbarrier.arrive.shared.b64"))
def test_a_producer_feeds_a_consumer(card):
    check_matmul(card, store_orders_from_one_thread, give_registers_back_once)


def test_stores_of_one_value_race(plug_in):
    with pytest.raises(DeviceError, match=r"st\.shared.* races with the write at .*st\.shared"):
        check_matmul(plug_in(), give_registers_back_once)


def test_a_repeated_setmaxnreg_is_refused(plug_in):
    with pytest.raises(DeviceError, match="has not synchronised since its last `setmaxnreg`"):
        check_matmul(plug_in(), store_orders_from_one_thread)
