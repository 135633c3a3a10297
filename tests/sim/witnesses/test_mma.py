"""A warp's matrix instructions: `mma.sync`, `ldmatrix` and `stmatrix`."""

import itertools

import pytest
import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import ampere
from witnesses.claims import case, witness
from witnesses.tiles import assert_equal, distinct, exact, integers, matrix, zeros

FP8 = ("e4m3", "e5m2")
FRAGMENTS = gl.NVMMADistributedLayout(version=[2, 0], warps_per_cta=[4, 1], instr_shape=[16, 8])
# With one element to a thread, Triton can use no matrix instruction.
ELEMENTS = gl.BlockedLayout(size_per_thread=[1, 1], threads_per_warp=[1, 32], warps_per_cta=[4, 1], order=[1, 0])


@gluon.jit
def multiply_add(a, b, c, layout: gl.constexpr, width: gl.constexpr):
    """Each thread loads its fragments from global memory, so nothing but `mma.sync` gives them a meaning.

    `width` is how many elements a register holds.
    """
    left = gl.load(matrix(a, 64, 32, gl.DotOperandLayout(operand_index=0, parent=layout, k_width=width)))
    right = gl.load(matrix(b, 32, 16, gl.DotOperandLayout(operand_index=1, parent=layout, k_width=width)))
    total = matrix(c, 64, 16, layout)
    gl.store(total, ampere.mma_v2(left, right, gl.load(total)))


@witness(
    case("mma.m16n8k16.row.col.f32.f16.f16.f32", capability=80, dtype="f16"),
    case("mma.m16n8k16.row.col.f32.bf16.bf16.f32", capability=80, dtype="bf16"),
)
def test_mma_sync(card, dtype):
    a, b, c = integers(0, (64, 32), dtype), integers(1, (32, 16), dtype), integers(2, (64, 16), "f32")
    expected = exact(a) @ exact(b) + exact(c)
    card.run(multiply_add, a, b, c, layout=FRAGMENTS, width=2)
    assert_equal(c, expected)


def fp8_cases():
    for capability, a_type, b_type in itertools.product((89, 120), FP8, FP8):
        claim = f"mma.m16n8k32.row.col.f32.{a_type}.{b_type}.f32"
        yield case(claim, capability=capability, a_type=a_type, b_type=b_type)


@witness(*fp8_cases())
def test_mma_sync_of_fp8(card, a_type, b_type):
    a, b, c = integers(0, (64, 32), a_type), integers(1, (32, 16), b_type), integers(2, (64, 16), "f32")
    expected = exact(a) @ exact(b) + exact(c)
    card.run(multiply_add, a, b, c, layout=FRAGMENTS, width=4)
    assert_equal(c, expected)


@pytest.mark.parametrize(("capability", "gained"), [(89, 0), (120, 32)])
def test_each_card_has_its_own_fp8_adder(plug_in, capability, gained):
    """Beside an accumulator of 2^14, a product of 1 is below the bits that Ada keeps."""
    a, b, c = zeros((64, 32), "e4m3").fill_(1), zeros((32, 16), "e4m3").fill_(1), zeros((64, 16), "f32") + 2**14
    plug_in(capability).run(multiply_add, a, b, c, layout=FRAGMENTS, width=4)
    assert (c == 2**14 + gained).all()


@witness(case("mma.m16n8k32.row.col.satfinite.s32.s8.s8.s32", capability=80))
def test_mma_sync_of_integers(card):
    """Triton's sums saturate, where ours wrap."""
    a, b = (torch.randint(-128, 128, shape, dtype=torch.int8) for shape in ((64, 32), (32, 16)))
    c = torch.randint(-(2**31), 2**31, (64, 16), dtype=torch.int32)
    c[::2] = 2**31 - 1
    expected = (exact(a) @ exact(b) + exact(c)).clip(-(2**31), 2**31 - 1)
    card.run(multiply_add, a, b, c, layout=FRAGMENTS, width=4)
    assert_equal(c, expected)


@witness(case("mma.m16n8k8.row.col.f32.tf32.tf32.f32", capability=80))
def test_mma_sync_of_tf32(card):
    a, b, c = integers(0, (64, 32), "f32"), integers(1, (32, 16), "f32"), integers(2, (64, 16), "f32")
    expected = exact(a) @ exact(b) + exact(c)
    for operand in (a, b):
        operand.view(torch.int32).bitwise_or_(0x1FFF)  # The instruction does not read these bits.
    card.run(multiply_add, a, b, c, layout=FRAGMENTS, width=1)
    assert_equal(c, expected)


@gluon.jit
def through_shared(source, target, stored: gl.constexpr, shared: gl.constexpr, loaded: gl.constexpr):
    tile = gl.allocate_shared_memory(gl.float16, [64, 64], shared, gl.load(matrix(source, 64, 64, stored)))
    gl.store(matrix(target, 64, 64, loaded), tile.load(loaded))


@witness(
    case("ldmatrix.m8n8.x4.shared.b16", capability=80, loads=True, transposed=False),
    case("ldmatrix.m8n8.x4.trans.shared.b16", capability=80, loads=True, transposed=True),
    case("stmatrix.m8n8.x4.shared.b16", loads=False, transposed=False),
    case("stmatrix.m8n8.x4.trans.shared.b16", loads=False, transposed=True),
    case("stmatrix.m8n8.x4.shared.b16", capability=120, loads=False, transposed=False),
)
def test_ldmatrix_and_stmatrix(card, loads, transposed):
    source, target = distinct(0, (64, 64), "f16"), zeros((64, 64), "f16")
    stored, loaded = (ELEMENTS, FRAGMENTS) if loads else (FRAGMENTS, ELEMENTS)
    shared = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, transposed=transposed)
    card.run(through_shared, source, target, stored=stored, shared=shared, loaded=loaded)
    assert_equal(target, exact(source))
    # If both halves were matrix instructions, the same mistake in each would cancel.
    assert len(card.forms) == 1
