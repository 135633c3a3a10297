"""Kernels compiled by CuTe DSL, so that NVIDIA's encoder checks our decoder, and NVVM picks the instructions."""

import tempfile

import cutlass
import cutlass.cute as cute
import numpy as np
import pytest
from cutlass import BFloat16, Float16, Float32, Int32, Int64
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup
from cutlass.utils.hopper_helpers import make_trivial_tiled_mma
from ml_dtypes import bfloat16, float8_e4m3fn
from simulator.harness import aligned, launch, nans, normal

DTYPES = {"f16": (Float16, np.float16), "bf16": (BFloat16, bfloat16), "e4m3": (cutlass.Float8E4M3FN, float8_e4m3fn)}


@cute.jit
def entry(address: Int64, kernel: cutlass.Constexpr, config: cutlass.Constexpr):
    kernel(address, address + 1, address + 2, config).launch(grid=(1, 1, 1), block=(128, 1, 1), smem=65536)


def compile_and_run(kernel, config, *arrays, arch="sm_90a"):
    with tempfile.TemporaryDirectory() as folder:
        options = f"--gpu-arch {arch} --keep-ptx --dump-dir {folder} --generate-line-info"
        ptx = cute.compile(entry, Int64(0), kernel, config, options=options).__ptx__
    launch(ptx, arrays, threads=128, shared=65536)
    return ptx


def tensor(address, dtype, shape, stride):
    pointer = cute.make_ptr(dtype, address, cutlass.AddressSpace.gmem, assumed_align=16)
    return cute.make_tensor(pointer, cute.make_layout(shape, stride=stride))


@cute.jit
def stage(source: cute.Tensor, offset: cutlass.Constexpr, atom: cutlass.Constexpr):
    """Copies a matrix to shared memory, element by element, through CuTe's own layout."""
    dtype = source.element_type
    layout = cute.tile_to_shape(
        warpgroup.make_smem_layout_atom(getattr(warpgroup.SmemLayoutAtomKind, atom), dtype), source.shape, order=(0, 1)
    )
    address = cute.arch.get_dyn_smem(dtype, alignment=1024).toint() + offset
    pointer = cute.make_ptr(dtype, address, cutlass.AddressSpace.smem, assumed_align=1024)
    tile = cute.make_tensor(cute.recast_ptr(pointer, layout.inner, dtype=dtype), layout.outer)
    for i in cutlass.range(cute.arch.thread_idx()[0], cute.size(source), 128, unroll=1):
        tile[i % source.shape[0], i // source.shape[0]] = source[i]
    return tile


@cute.kernel
def multiply(a: Int64, b: Int64, c: Int64, config: cutlass.Constexpr):
    dtype, a_atom, b_atom, n, k = config
    a_major, b_major = (getattr(OperandMajorMode, (atom or "K").partition("_")[0]) for atom in (a_atom, b_atom))
    source = warpgroup.OperandSource.SMEM if cutlass.const_expr(a_atom) else warpgroup.OperandSource.RMEM
    mma = make_trivial_tiled_mma(dtype, dtype, a_major, b_major, Float32, (1, 1, 1), (64, n), source)
    mine = mma.get_slice(cute.arch.thread_idx()[0])
    if cutlass.const_expr(a_atom):
        left = mma.make_fragment_A(mine.partition_A(stage(tensor(a, dtype, (64, k), (k, 1)), 0, a_atom)))
    else:
        left = cute.make_rmem_tensor(mma.partition_shape_A((64, k)), dtype)
        left.store(mine.partition_A(tensor(a, dtype, (64, k), (k, 1))).load())
    right = mma.make_fragment_B(mine.partition_B(stage(tensor(b, dtype, (n, k), (k, 1)), 16384, b_atom)))
    cute.arch.fence_view_async_shared()
    cute.arch.sync_threads()
    acc = cute.make_rmem_tensor(mma.partition_shape_C((64, n)), Float32)
    atom = cute.make_mma_atom(mma.op)
    warpgroup.fence()
    for step in cutlass.range_constexpr(cute.size(right.shape[2])):
        atom.set(warpgroup.Field.ACCUMULATE, step > 0)
        cute.gemm(atom, acc, left[None, None, step], right[None, None, step], acc)
    warpgroup.commit_group()
    warpgroup.wait_group(0)
    mine.partition_C(tensor(c, Float32, (64, n), (n, 1))).store(acc.load())


@pytest.mark.parametrize(
    ("dtype", "a_atom", "b_atom", "n", "k"),
    [
        ("f16", "K_SW128", "MN_SW128", 192, 64),
        ("bf16", "MN_SW128", "K_SW128", 24, 128),
        ("bf16", "K_SW64", "MN_SW64", 96, 64),
        ("f16", "MN_SW64", "K_SW64", 40, 64),
        ("f16", "K_SW32", "MN_SW32", 48, 32),
        ("bf16", "MN_SW32", "K_SW32", 8, 32),
        ("bf16", "K_INTER", "MN_INTER", 56, 32),
        ("f16", "MN_INTER", "K_INTER", 104, 48),
        ("f16", None, "MN_SW64", 32, 32),
        ("e4m3", None, "K_SW64", 16, 64),
    ],
)
def test_wgmma_descriptors(dtype, a_atom, b_atom, n, k):
    theirs, ours = DTYPES[dtype]
    a, b, c = normal(0, 64, k, dtype=ours), normal(1, n, k, dtype=ours), nans(64, n, dtype=np.float32)
    if dtype == "e4m3":  # Sums of products of quarters fit the short accumulator.
        a, b = ((np.round(x.astype(np.float32) * 4) / 4).astype(ours) for x in (a, b))
    compile_and_run(multiply, (theirs, a_atom, b_atom, n, k), a, b, c)
    np.testing.assert_allclose(c, a.astype(np.float64) @ b.astype(np.float64).T, atol=1e-4)


@cute.kernel
def pipelined(a: Int64, b: Int64, c: Int64, _: cutlass.Constexpr):
    """Adds steps 0, 0, 2, 3 and 0 of K, with one in flight across the loop's branches."""
    mma = make_trivial_tiled_mma(Float16, Float16, OperandMajorMode.K, OperandMajorMode.K, Float32, (1, 1, 1), (64, 16))
    mine = mma.get_slice(cute.arch.thread_idx()[0])
    left = mma.make_fragment_A(mine.partition_A(stage(tensor(a, Float16, (64, 64), (64, 1)), 0, "K_SW128")))
    right = mma.make_fragment_B(mine.partition_B(stage(tensor(b, Float16, (16, 64), (64, 1)), 16384, "K_SW128")))
    cute.arch.fence_view_async_shared()
    cute.arch.sync_threads()
    acc = cute.make_rmem_tensor(mma.partition_shape_C((64, 16)), Float32)
    acc.fill(0.0)
    atom, one = cute.make_mma_atom(mma.op), cute.arch.grid_dim()[0]
    atom.set(warpgroup.Field.ACCUMULATE, True)
    warpgroup.fence()
    cute.gemm(atom, acc, left[None, None, 0], right[None, None, 0], acc)
    warpgroup.commit_group()
    for i in cutlass.range(5 * one, unroll=1):
        if i != one:
            warpgroup.fence()
            cute.gemm(atom, acc, left[None, None, i & 3], right[None, None, i & 3], acc)
            warpgroup.commit_group()
        warpgroup.wait_group(1)
    warpgroup.wait_group(0)
    mine.partition_C(tensor(c, Float32, (64, 16), (16, 1))).store(acc.load())


def test_an_accumulator_in_flight_across_branches():
    a, b, c = normal(0, 64, 64, dtype=np.float16), normal(1, 16, 64, dtype=np.float16), nans(64, 16, dtype=np.float32)
    compile_and_run(pipelined, None, a, b, c)
    np.testing.assert_allclose(c, a * np.repeat([3.0, 0, 1, 1], 16) @ b.astype(np.float64).T, atol=1e-4)


@cute.kernel
def pointwise(a: Int64, b: Int64, c: Int64, config: cutlass.Constexpr):
    dtype, functions = config
    thread = cute.arch.thread_idx()[0]
    x, y = tensor(a, dtype, 128, 1)[thread], tensor(b, dtype, 128, 1)[thread]
    out = tensor(c, dtype, (len(functions), 128), (128, 1))
    for i in cutlass.range_constexpr(len(functions)):
        out[i, thread] = dtype(functions[i](x, y))


def unary(function):
    return lambda x, y: function(x)


def test_math_library():
    """These expand to long sequences, with tables in global memory, a stack, and f64 for large angles."""
    names = {"exp": np.exp, "log": np.log, "sin": np.sin, "cos": np.cos, "tanh": np.tanh, "sqrt": np.sqrt}
    names |= {"atan": np.arctan, "log2": np.log2, "exp2": np.exp2, "rsqrt": lambda x: x**-0.5}
    x, y = aligned(np.geomspace(1e-3, 1e30, 128), np.float32), normal(0, 128, dtype=np.float32)
    x[1::2] = np.linspace(0.1, 20, 64)
    functions = (*(unary(getattr(cute.math, name)) for name in names), lambda x, y: y / x, lambda x, y: x**y)
    out = nans(len(functions), 128, dtype=np.float32)
    ptx = compile_and_run(pointwise, (Float32, functions), x, y, out)
    assert ".local" in ptx and ".loc\t" in ptx
    with np.errstate(over="ignore"):
        wide = x.astype(np.float64)
        want = np.float32([*(model(wide) for model in names.values()), y / wide, wide**y])
    np.testing.assert_allclose(out, want, rtol=1e-6, atol=1e-38)


@pytest.mark.parametrize(("theirs", "ours"), [(Int32, np.int32), (Int64, np.int64)])
def test_integer_expressions(theirs, ours):
    functions = (
        lambda x, y: x // y,
        lambda x, y: x // 7 + x // 64,
        lambda x, y: (x >> 3 & 31) * y - (x << (y & 15)),
        lambda x, y: ~x ^ y | x & 0xFF00,
        lambda x, y: (x < y) ^ (x > 0) & (y != 3),
        lambda x, y: (x & 0x7FFF) % 10 + (x & 0xFF) // 3,
    )
    generator, info = np.random.default_rng(0), np.iinfo(ours)
    x, y = (
        aligned(generator.integers(info.min, info.max, 128, ours)),
        aligned(generator.integers(-99, 99, 128) | 1, ours),
    )
    out = aligned(np.zeros((len(functions), 128)), ours)
    compile_and_run(pointwise, (theirs, functions), x, y, out)
    np.testing.assert_array_equal(out, [function(x, y) for function in functions])


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_half_expressions(dtype, arch):
    theirs, ours = DTYPES[dtype]
    shared = (lambda x, y: x + y, lambda x, y: x * y, lambda x, y: -x - y, lambda x, y: x / y)
    own = (lambda x, y: cutlass.select_(x < y, x, y), lambda x, y: Int32(x * 4), lambda x, y: Float32(x >= y))
    x, y, out = normal(0, 128, dtype=ours), normal(1, 128, dtype=ours), nans(7, 128, dtype=ours)
    compile_and_run(pointwise, (theirs, shared + own), x, y, out, arch=arch)
    want = [*(function(x, y) for function in shared), np.minimum(x, y), np.trunc(x * 4), x >= y]
    np.testing.assert_array_equal(out.astype(np.float32), np.array(want, np.float32))
