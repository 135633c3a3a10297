"""`wgmma` and its matrix descriptors.

Ordinary stores fill shared memory, at addresses that Triton works out. Had TMA filled it, a mistake in the simulator's
swizzle would be made twice, and cancel.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from witnesses.claims import case, witness
from witnesses.tiles import DTYPES, assert_equal, exact, integers, matrix, zeros

M = 64
SWIZZLES = (0, 32, 64, 128)
OPCODES = {"i8": "wgmma.s32.s8.s8", "f32": "wgmma.f32.tf32.tf32"}


@gluon.jit
def staged(base, rows: gl.constexpr, columns: gl.constexpr, layout: gl.constexpr):
    vectors: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    values = gl.load(matrix(base, rows, columns, vectors))
    return gl.allocate_shared_memory(values.dtype, [rows, columns], layout, values)


@gluon.jit
def multiply_add(a, b, c, accumulate, n: gl.constexpr, k: gl.constexpr, a_layout: gl.constexpr, b_layout: gl.constexpr):
    """A has no layout in shared memory if it is to come from registers."""
    bits: gl.constexpr = a.dtype.element_ty.primitive_bitwidth
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], warps_per_cta=[4, 1], instr_shape=[16, n, 256 // bits])
    if a_layout is None:
        left = gl.load(matrix(a, 64, k, gl.DotOperandLayout(operand_index=0, parent=layout, k_width=32 // bits)))
    else:
        left = staged(a, 64, k, a_layout)
    right = staged(b, k, n, b_layout)
    hopper.fence_async_shared()
    gl.thread_barrier()

    total = matrix(c, 64, n, layout)
    gl.store(total, hopper.warpgroup_mma(left, right, gl.load(total), use_acc=accumulate != 0))


def shared_layout(shape, k_axis, dtype, major, swizzle):
    contiguous = k_axis if major == "K" else 1 - k_axis
    size = DTYPES[dtype].itemsize
    if swizzle:
        return gl.NVMMASharedLayout(swizzle, element_bitwidth=8 * size, transposed=contiguous == 0)

    # Triton's own unswizzled layout has plain rows, which `wgmma` cannot read. This one has core matrices of 8 rows by
    # 16 bytes, which follow each other along M or N and then along K. Triton derives the descriptor's strides from it.
    core = [16 // size if axis == contiguous else 8 for axis in range(2)]
    runs = [(axis, 1, core[axis]) for axis in (contiguous, 1 - contiguous)]
    runs += [(axis, core[axis], shape[axis]) for axis in (1 - k_axis, k_axis)]
    bases = []  # for each bit of an offset, the row and column that it steps by
    for axis, step, stop in runs:
        while step < stop:
            bases.append([step, 0] if axis == 0 else [0, step])
            step *= 2
    return gl.SharedLinearLayout(bases, alignment=128)


def check_product(card, dtype="f16", n=128, k=128, a_major="K", b_major="K", swizzle=128, accumulate=1):
    """At these sizes every operand has several panels, so both strides of its descriptor matter."""
    sums = "i32" if dtype == "i8" else "f32"
    a, b, c = integers(0, (M, k), dtype), integers(1, (k, n), dtype), integers(2, (M, n), sums)
    expected = exact(a) @ exact(b) + (exact(c) if accumulate else 0)
    a_layout = a_major and shared_layout((M, k), 1, dtype, a_major, swizzle)
    b_layout = shared_layout((k, n), 0, dtype, b_major, swizzle)
    card.run(multiply_add, a, b, c, accumulate, n=n, k=k, a_layout=a_layout, b_layout=b_layout)
    assert_equal(c, expected)


def descriptors(dtype, a_major, b_major, swizzle):
    instruction = f"wgmma k{32 // DTYPES[dtype].itemsize}"
    return case(
        OPCODES.get(dtype, f"wgmma.f32.{dtype}.{dtype}"),
        f"{instruction}, A {a_major}-major, swizzle {swizzle}",
        f"{instruction}, B {b_major}-major, swizzle {swizzle}",
        dtype=dtype,
        a_major=a_major,
        b_major=b_major,
        swizzle=swizzle,
    )


@witness(
    *(descriptors("f16", "K", "MN", swizzle) for swizzle in SWIZZLES),
    *(descriptors("bf16", "MN", "K", swizzle) for swizzle in SWIZZLES),
    *(descriptors("e4m3", "K", "K", swizzle) for swizzle in SWIZZLES),  # Only 16-bit operands may be MN-major.
    descriptors("e5m2", "K", "K", 128),
    descriptors("i8", "K", "K", 128),
    descriptors("f32", "K", "K", 128),
)
def test_operands_in_shared_memory(card, dtype, a_major, b_major, swizzle):
    check_product(card, dtype, a_major=a_major, b_major=b_major, swizzle=swizzle)


@witness(
    case("wgmma k16, A in registers", "wgmma k16, B K-major, swizzle 128", dtype="f16", b_major="K"),
    case("wgmma k16, A in registers", "wgmma k16, B MN-major, swizzle 128", dtype="bf16", b_major="MN"),
    case("wgmma k32, A in registers", dtype="e4m3", b_major="K"),
    case("wgmma k32, A in registers", dtype="i8", b_major="K"),
    case("wgmma k8, A in registers", dtype="f32", b_major="K"),
)
def test_a_in_registers(card, dtype, b_major):
    check_product(card, dtype, a_major=None, b_major=b_major)


# Triton's tensors, and so its instructions, have sizes that are powers of two.
@witness(*(case(f"wgmma, n{n}", n=n) for n in (8, 16, 32, 64, 128, 256)))
def test_widths(card, n):
    check_product(card, n=n, k=64)


@witness(
    case("wgmma, scale-d on", "wgmma.fence", "wgmma.commit_group", "wgmma.wait_group", accumulate=1),
    case("wgmma, scale-d off", accumulate=gl.constexpr(0)),
    case("wgmma, scale-d at run time", accumulate=0),
    case("wgmma, scale-d at run time", accumulate=2),
)
def test_scale_d(card, accumulate):
    """Triton compiles an argument of 1 as a constant, and passes any other integer at run time."""
    check_product(card, n=32, k=64, accumulate=accumulate)


def test_an_integer_is_not_mistaken_for_an_accumulator_in_flight(plug_in):
    """The simulator marks such an accumulator with bits that no float has, but an integer may."""
    a, b, c = zeros((M, 64), "i8"), zeros((64, 32), "i8"), zeros((M, 32), "i32")
    layouts = [shared_layout(tile.shape, k_axis, "i8", "K", 64) for tile, k_axis in ((a, 1), (b, 0))]
    c += -0x7FFF00 + torch.arange(32) // 8 * 4 + torch.arange(32) % 2 + torch.arange(M)[:, None] // 8 % 2 * 2
    expected = exact(c)
    plug_in(90).run(multiply_add, a, b, c, 1, n=32, k=64, a_layout=layouts[0], b_layout=layouts[1])
    assert_equal(c, expected)
