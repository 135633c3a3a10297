"""Tensors that may be absent, types that follow an axis, and launches with schedules of their own."""

from typing import Annotated

import numpy as np
import pytest

import turnout as tn
from turnout._kernel import definition_of
from turnout.tools.cli.compile import compile_bundle

DTYPE = tn.Switch("dtype", tn.f16, tn.i32)
WIDE = DTYPE.map(lambda dtype: tn.f32 if dtype is tn.f16 else dtype)


@tn.kernel
def affine(
    x: Annotated[tn.InOut, DTYPE, "n", tn.Strides(unit=None)],
    y: Annotated[tn.Out, WIDE, "n"],
    gain: Annotated[tn.In, DTYPE, "n"] = tn.absent,
    count: Annotated[tn.Out, tn.i32, "one"] = tn.absent,
    *,
    clear: bool,
):
    for (i,) in tn.tiles(tn.cdiv(x.shape[0], 64)):
        tn.store(y.tiled(64)[i], (tn.load(x.tiled(64)[i]) * tn.load(gain.tiled(64)[i], fill=2)).to(y.dtype))
        if clear:
            tn.store(x.tiled(64)[i], 0)
    for _ in tn.tiles(1, schedule=tn.Schedule(warps=(1, 1))):
        tn.store(count[0], x.shape[0] + tn.given(gain.tiled(8)[0]))


def check(kernel):
    x, y, count = np.arange(70, dtype=np.float16) % 8, np.zeros(70, np.float32), np.zeros(1, np.int32)
    kernel(x, y)
    np.testing.assert_array_equal(y, 2 * x)
    for gain, want in ((x, 71), (None, 70), (tn.absent, 70)):
        kernel(x, y, gain, count=count)
        np.testing.assert_array_equal(y, x * (gain if gain is x else 2))
        assert count == want
    with pytest.raises(ValueError, match="dimension 'n' is 70 in x"):
        kernel(x, y, x[:8])
    with pytest.raises(TypeError, match="y has dtype int32, but with dtype=f16 must be f32"):
        kernel(x, y.astype(np.int32))
    with pytest.raises(TypeError, match="y must be a torch tensor, a NumPy array or a DLPack tensor, not NoneType"):
        kernel(x, None, None, None)

    # A tensor need be writable only for a variant that writes it.
    same = np.broadcast_to(np.float16(3), 70)
    kernel(same, y)
    assert (y == 6).all()
    with pytest.raises(ValueError, match="x is written to, but the array is read-only"):
        kernel(same, y, clear=True)


def test_from_source(backend):
    check(affine)


def test_from_a_bundle(tmp_path):
    compile_bundle(f"{__name__}:affine", tmp_path, arch=["sm90"], only=["dtype=f16"])
    kernel = tn.open_bundle(tmp_path)["affine"]
    check(kernel)
    variant = kernel._provider.bundle.kernels["affine"].variants[0]
    assert [launch.threads for launch in variant.launches] == [128, 32]


def test_a_mapped_dtype_can_select_its_axis(backend):
    @tn.kernel
    def mark(y: Annotated[tn.Out, WIDE, 4], *, dtype: Annotated[object, DTYPE]):
        for _ in tn.tiles(1):
            tn.store(y, dtype.bytes)

    for kind, want in ((np.float32, 2), (np.int32, 4)):
        mark(y := np.zeros(4, kind))
        assert (y == want).all()


def test_declarations_that_cannot_work():
    def no_named_size(x: Annotated[tn.In, tn.f32, "n"], y: Annotated[tn.In, tn.f32, 4] = tn.absent): ...
    def other_default(x: Annotated[tn.In, tn.f32, "n"] = None): ...
    def only_absent(x: Annotated[tn.In, tn.f32, "n"] = tn.absent): ...
    def falls_back(x: Annotated[tn.In, tn.Switch("dtype", tn.f16, tn.f32, fallback={tn.f16: tn.f32}), "n"]): ...

    for function, message in [
        (no_named_size, "y may be absent, so it needs a dimension with a name"),
        (other_default, "the only default for a tensor is tn.absent"),
        (only_absent, "at least one tensor argument that cannot be absent"),
        (falls_back, "the type of x follows axis dtype, so no value can fall back"),
    ]:
        with pytest.raises(tn.Error, match=message):
            tn.kernel(function)
    with pytest.raises(tn.Error, match="axis width has no value 3"):
        tn.Switch("width", 1, 2, fallback={1: 3})
    with pytest.raises(tn.Error, match="axis width has no value 3"):
        tn.Switch("width", 1, 2, aliases={"wide": (2, 3)})
    with pytest.raises(tn.Error, match="the aliases of axis width must be a dict from word to tuple of values"):
        tn.Switch("width", 1, 2, aliases={"wide": 2})
    for sets, message in [([{"dtyp": tn.f16}], "there is no axis 'dtyp'"), ({"clear": True}, "give a list of dicts")]:
        with pytest.raises(tn.Error, match=f"test_signatures.py:.*default_variants of affine: {message}"):
            tn.kernel(default_variants=sets)(definition_of(affine).function)


def test_a_narrow_scalar_is_refused_with_the_way_out():
    def kernel(scale: tn.f16):
        pass

    with pytest.raises(tn.KernelError, match=r"declare scale one, and use \.to\(tn\.f16\)"):
        tn.kernel(kernel)
