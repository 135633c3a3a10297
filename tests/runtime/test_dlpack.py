"""Tensors of other libraries, and the short way that a bare kernel takes for torch's own."""

import subprocess
import sys
from typing import Annotated

import numpy as np
import pytest
import torch

import turnout as tn

DTYPE = tn.Switch("dtype", tn.f32, tn.bf16, tn.e4m3)
ANY = tn.Strides(unit=None)


@tn.kernel
def scaled(x: Annotated[tn.In, DTYPE, "m", "n", ANY], y: Annotated[tn.Out, tn.f32, "m", "n", ANY], by: tn.f32 = 2.0):
    for _ in tn.tiles(1):
        tn.store(y.tiled(8, 8)[0, 0], tn.load(x.tiled(8, 8)[0, 0]).to(tn.f32) * by)


class Foreign:
    """It has the protocol and nothing else."""

    def __init__(self, inner):
        self.__dlpack__, self.__dlpack_device__ = inner.__dlpack__, inner.__dlpack_device__


class Unversioned(Foreign):
    def __init__(self, inner):
        super().__init__(inner)
        self.__dlpack__ = lambda stream=None: inner.__dlpack__()


@pytest.mark.parametrize("library", [Foreign, Unversioned])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn])
def test_any_dlpack_tensor_is_read_and_written_in_place(library, dtype):
    x, y = torch.arange(48.0).view(6, 8).to(dtype)[1:, 2::2].T, np.zeros((3, 5), np.float32)
    scaled(library(x), library(y))
    np.testing.assert_array_equal(y, 2 * x.float())


def test_what_cannot_be_used_is_named(reference):
    x, fixed = np.ones((2, 2), np.float32), np.ones((2, 2), np.float32)
    fixed.flags.writeable = False
    elsewhere = Foreign(x)
    elsewhere.__dlpack_device__ = lambda: (10, 0)
    for arguments, message in [
        ((x, Foreign(fixed)), "y is written to, but the array is read-only"),
        ((Foreign(x.astype(np.float64)), x), "x has dtype float64"),
        ((Foreign(x.astype(">f4")), x), "x cannot be exported through DLPack"),
        ((elsewhere, x), "x is on DLPack's device type 10"),
    ]:
        with pytest.raises(tn.Error, match=message):
            scaled(*arguments)


def immutable(array):
    """Like JAX's arrays, it exports no flag, and only its library says that it never changes."""
    return type("Array", (Unversioned,), {"__module__": "jaxlib._jax"})(array)


def with_interface(array, read_only=True):
    exported = Unversioned(array)
    exported.__array_interface__ = array.__array_interface__ | {"data": (array.ctypes.data, read_only)}
    return exported


def with_buffer(array):
    """Its buffer is that of `bytes`, which is read-only."""
    exported = type("Buffer", (bytes,), {})()
    vars(exported).update(vars(Unversioned(array)))
    return exported


@pytest.mark.parametrize("library", [immutable, with_interface, with_buffer])
def test_an_array_that_is_read_only_without_the_flag_is_read_and_never_written(library, reference):
    x, y = np.ones((2, 2), np.float32), np.zeros((2, 2), np.float32)
    scaled(library(x), with_interface(y, read_only=False))
    with pytest.raises(tn.Error, match="y is written to, but the array is read-only"):
        scaled(y, library(x))
    assert (x == 1).all() and (y == 2).all()


def test_memory_that_only_the_export_holds_lasts_through_the_call(reference):
    made, y = Foreign(np.zeros(1)), np.zeros((4, 4), np.float32)
    made.__dlpack__ = lambda **options: np.ones((1000, 1000), np.float32)[:4, :4].__dlpack__(**options)
    scaled(made, y)
    assert (y == 2).all()


def test_a_kernel_runs_where_torch_cannot_be_imported():
    script = """if True:
        import sys; sys.modules["torch"] = None
        import numpy as np, types
        from turnout.kernels.gemm import gemm
        a, c = np.ones((8, 8), np.float16), np.zeros((8, 8), np.float16)
        gemm(types.SimpleNamespace(__dlpack__=a.__dlpack__, __dlpack_device__=a.__dlpack_device__), a, c)
        assert (c == 8).all()"""
    subprocess.run([sys.executable, "-P", "-W", "ignore", "-c", script], check=True)


def test_a_repeated_call_still_reads_its_own_tensors_and_scalars(reference):
    for by in (3.0, 3.0, 3, 0.0, 0.0, -0.0, *[torch.tensor(value) for value in (4.0, 5.0)]):
        x, y, z = torch.rand(4, 4), torch.zeros(4, 4), torch.zeros(4, 4)
        scaled(x, y, by), scaled(by=by, y=z, x=x)
        assert all(torch.equal(each.view(torch.int32), (x * by).view(torch.int32)) for each in (y, z))
