"""What a kernel takes, and what it says of the rest."""

import copy
import pickle
from fractions import Fraction
from typing import Annotated

import numpy as np
import pytest
import torch
from bundles.building import affine_of
from bundles.samples import affine, product

import turnout as tn


def zeros(*shape):
    return np.zeros(shape, np.float32)


def read_only(array):
    array.flags.writeable = False
    return array


X = zeros(4, 8)


@pytest.fixture
def reference(monkeypatch):
    monkeypatch.setenv("TURNOUT_BACKEND", "reference")


@pytest.mark.parametrize(
    ("args", "keywords", "kind", "message"),
    [
        ((X.astype("f8"), X), {}, TypeError, "x has dtype float64, but must be f32 or f16"),
        ((X.astype(">f4"), X), {}, TypeError, "x has dtype >f4, but"),
        ((X, torch.zeros(4, 8, dtype=torch.int64)), {}, TypeError, "y has dtype torch.int64, but"),
        (
            (X, X.astype("f2")),
            {},
            TypeError,
            "y must have this call's dtype, dtype=f32, but x is float32, y is float16",
        ),
        ((X.tolist(), X), {}, TypeError, "x must be a torch tensor, a NumPy array or a DLPack tensor, not list"),
        ((None, X), {}, TypeError, "x must be a torch tensor, a NumPy array or a DLPack tensor, not NoneType"),
        ((torch.zeros(4, 8).to_sparse(), X), {}, TypeError, "x must be a plain dense tensor"),
        ((torch.zeros(4, 8, dtype=torch.cfloat).conj().imag, X), {}, TypeError, "lazily negated"),
        ((np.ma.masked_array(X, True), X), {}, TypeError, "x is a masked array, and a kernel would ignore its mask"),
        ((X[0], X), {}, ValueError, "x has shape (8,), but must have the dimensions (m, n)"),
        ((X, zeros(4, 12)), {}, ValueError, "dimension 'n' is 8 in x, of shape (4, 8), but 12 in y, of shape (4, 12)"),
        ((np.broadcast_to(X[0], (2**31, 8)), X), {}, ValueError, "the limit for a dimension is 2,146,435,072"),
        ((torch.zeros(4, 8, device="meta"), X), {}, ValueError, "one device, but got x on meta, y on cpu"),
        ((torch.zeros(4, 8, device="meta"),) * 2, {}, ValueError, "on device meta, and Turnout runs on cuda and cpu"),
        ((zeros(8, 4).T, X), {}, ValueError, "strides (1, 4), cannot be used as it is: dimension 1 must have a unit"),
        ((X[::-1], X), {}, ValueError, "strides (-8, 1), cannot be used as it is: a stride is negative"),
        ((zeros(4, 12)[:, 1:9], X), {}, ValueError, "its address is not aligned to 16 bytes"),
        ((X, torch.zeros(4, 9)[:, :8]), {}, ValueError, "y, of shape (4, 8) and strides (9, 1), cannot be used as it"),
        ((X[:, :6], X[:, :6]), {}, ValueError, "its rows, of 6 elements, do not end aligned to 16 bytes"),
        ((X, torch.zeros(8).expand(4, 8)), {}, ValueError, "a stride of 0 makes its elements overlap"),
        ((X, read_only(zeros(4, 8))), {}, ValueError, "y is written to, but the array is read-only"),
        ((X,), {}, TypeError, "y is missing; the arguments are x, y, scale"),
        ((X, X, 1.0, True), {}, TypeError, "x, y, scale, and the axes dtype, negate by keyword, but got 4"),
        ((X, X), {"x": X}, TypeError, "x is given twice"),
        ((X, X, 1.0), {"scale": 1.0}, TypeError, "scale is given twice"),
        ((X, X), {"negated": True}, TypeError, "negated is neither an argument nor an axis; it takes x, y, scale, d"),
        ((X, X, "2"), {}, TypeError, "scale must be a number, not str"),
        ((X, X, torch.ones(9, 9)), {}, TypeError, "scale must be a number, not Tensor"),
        ((X, X, 10**400), {}, ValueError, "scale is an integer too large for a float"),
        ((X, X), {"negate": "maybe"}, ValueError, "axis negate has no value 'maybe': its values are false, true"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_refusals(args, keywords, kind, message):
    with pytest.raises(kind) as caught:
        affine(*args, **keywords)
    text = str(caught.value)
    assert isinstance(caught.value, tn.Error) and text.startswith("affine: ") and "\n" not in text
    assert message in text


def test_a_tensor_with_no_memory_is_refused():
    with pytest.raises(tn.Error, match="x has no memory of its own"):
        torch.vmap(lambda x: affine(x, X))(torch.zeros(2, 4, 8))


def test_integer_and_boolean_scalars_take_no_floats(reference):
    @tn.kernel
    def kernel(out: Annotated[tn.Out, tn.i32, 1], count: int, on: tn.boolean = True):
        for _ in tn.tiles(1):
            tn.store(out[0], tn.where(on, count, 0))

    out = np.zeros(1, np.int32)
    kernel(out, torch.tensor(-(2**31)), np.True_)
    assert out[0] == -(2**31)
    for args, message in [((1.0,), "count must be an integer"), ((2**31,), "does not fit i32"), ((1, 0.5), "or False")]:
        with pytest.raises(tn.Error, match=message):
            kernel(out, *args)


@pytest.mark.parametrize("name", ["reference", "simulator"])
def test_a_failed_requirement_shows_the_arguments(name, monkeypatch):
    monkeypatch.setenv("TURNOUT_BACKEND", name)
    a, c = np.zeros((8, 8), np.float16), np.zeros((8, 40), np.float16)
    with pytest.raises(ValueError, match=r"^product: c must have at most 32 columns; got a \(8, 8\), .* scale=1\.0$"):
        product(a, a, c)


@pytest.mark.parametrize("scale", [4, 4.0, np.float16(4), np.array(4), torch.tensor(4.0), Fraction(4)], ids=repr)
def test_whatever_stands_for_a_number(scale, reference):
    assert affine_of(affine, scale) == affine_of(affine, scale=scale) == 13


@pytest.mark.parametrize("name", ["reference", "simulator"])
def test_arrays_and_tensors_mix_and_may_be_views(name, monkeypatch):
    monkeypatch.setenv("TURNOUT_BACKEND", name)
    row, whole = read_only(np.arange(8, dtype=np.float32)), torch.zeros(7, 16)
    affine(y=whole[1:6, 4:12], x=np.broadcast_to(row, (5, 8)))
    expected = np.zeros((7, 16))
    expected[1:6, 4:12] = 2 * row + 1
    np.testing.assert_array_equal(whole, expected)


def test_a_call_like_an_earlier_one_is_still_checked():
    whole = zeros(4, 16)
    affine(whole[:, :8], zeros(4, 8))
    with pytest.raises(tn.Error, match="address is not aligned"):
        affine(whole[:, 1:9], zeros(4, 8))
    with pytest.raises(tn.Error, match="read-only"):
        affine(whole[:, :8], read_only(zeros(4, 8)))


def test_the_sign_of_zero_reaches_the_kernel(reference):
    @tn.kernel
    def fill(out: Annotated[tn.Out, tn.f32, 1], value: float):
        for _ in tn.tiles(1):
            tn.store(out[0], value)

    out = zeros(1)
    assert [(fill(out, value), np.signbit(out[0]))[1] for value in (0.0, -0.0, 0)] == [False, True, False]


def test_a_module_that_holds_a_kernel_can_be_copied_and_pickled(reference):
    module = torch.nn.Module()
    module.kernel = affine
    affine_of(affine)
    assert copy.deepcopy(module).kernel is pickle.loads(pickle.dumps(module)).kernel is affine
