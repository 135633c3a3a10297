"""How a call selects a value on each kind of axis."""

from typing import Annotated

import ml_dtypes
import numpy as np
import pytest
import torch
from hollow import hollow, touch

import turnout as tn
from turnout.dsl.arch import Branch
from turnout.dsl.errors import ArgumentError, ArgumentTypeError, KernelError, VariantError

DTYPE = tn.Switch("dtype", tn.f16, tn.bf16, tn.f32)
WIDTH = tn.Switch("width", 128, 64, 96, pick=lambda x: x.shape[0])
MASK = tn.Switch("mask", "none", "causal", "local")
Vector = Annotated[tn.Out, DTYPE, "n"]


def halves(*shape):
    return np.zeros(shape, np.float16)


@tn.kernel
def bucketed(x: Vector, *, width: Annotated[int, WIDTH], mask: Annotated[str, MASK], fast: bool = True):
    touch(x)


@pytest.fixture(scope="module")
def selected(tmp_path_factory):
    return hollow(bucketed, tmp_path_factory.mktemp("bucketed"), arch=["90"])


@pytest.mark.parametrize(("size", "width"), [(0, 64), (64, 64), (65, 96), (96, 96), (97, 128), (128, 128)])
def test_a_number_takes_the_least_value_that_holds_it(selected, size, width):
    assert selected(halves(size))["width"] == width


def test_a_number_past_every_bucket_is_refused(selected):
    with pytest.raises(VariantError, match=r"axis width has no value that holds 129: .* 64, 96; got x \(129,\)"):
        selected(halves(129))


def test_a_bucket_that_was_not_built_is_not_rounded_up(tmp_path):
    with pytest.raises(VariantError, match=r"needs width=96 .* only width=128, 64 .* with --only width=64,128"):
        hollow(bucketed, tmp_path, only=["width=64,128"])(halves(80))


@pytest.mark.parametrize(
    ("array", "dtype"),
    [(halves(8), tn.f16), (np.zeros(8, ml_dtypes.bfloat16), tn.bf16), (torch.zeros(8).bfloat16(), tn.bf16)],
)
def test_a_tensor_selects_its_dtype(selected, array, dtype):
    assert selected(array)["dtype"] is dtype


def test_an_open_axis_takes_its_default_or_else_its_off_value(selected):
    choice = selected(halves(8), mask=None)
    assert (choice["fast"], choice["mask"]) == (True, "none")


@pytest.mark.parametrize(
    ("axis", "typed", "value"),
    [
        ("width", 128, 128),
        ("width", "128", 128),
        ("width", np.int64(128), 128),
        ("width", torch.tensor(128), 128),
        ("mask", " Causal ", "causal"),
        ("mask", "off", "none"),
        ("fast", 0, False),
        ("fast", np.False_, False),
        ("fast", "No", False),
        *[("dtype", typed, tn.f16) for typed in ("fp16", "half", torch.float16, np.float16, np.dtype("f2"), tn.f16)],
    ],
)
def test_a_keyword_sets_any_axis(selected, axis, typed, value):
    assert selected(halves(8), **{axis: typed})[axis] == value


def test_a_keyword_must_name_a_value_that_suits_the_call(selected):
    with pytest.raises(VariantError, match="axis mask has no value 'casual': its values are none, causal, local"):
        selected(halves(8), mask="casual")
    with pytest.raises(ArgumentTypeError, match="this call's dtype, dtype=f32, but x is float16"):
        selected(halves(8), dtype="f32")


def test_an_axis_with_no_source_is_required(tmp_path):
    @tn.kernel
    def kernel(x: Vector, *, mode: Annotated[str, tn.Switch("mode", "sum", "max")]):
        touch(x)

    with pytest.raises(ArgumentTypeError, match="the keyword mode is missing; it takes sum, max"):
        hollow(kernel, tmp_path)(halves(8))


def test_no_true_condition_is_refused(tmp_path):
    @tn.kernel
    def kernel(
        x: Vector, n: int, *, sign: Annotated[int, tn.Switch("sign", -1, 1, pick=lambda n: {1: n > 0, -1: n < 0})]
    ):
        touch(x)

    selected = hollow(kernel, tmp_path)
    assert selected(halves(8), -5)["sign"] == -1
    with pytest.raises(VariantError, match=r"axis sign .* none of 1, -1 holds; got x \(8,\), n=0"):
        selected(halves(8), 0)


def test_a_pick_sees_other_axes_as_python_values(tmp_path, monkeypatch):
    def pick(x, arch, width, mask):
        if arch != tn.sm90 or mask == "local":
            return "single"
        return {"pair": x.shape[0] < {64: 10, 96: 70, 128: 0}[width], "single": True}

    @tn.kernel
    def kernel(
        x: Annotated[tn.Out, tn.f16, "n"],
        *,
        width: Annotated[int, WIDTH],
        cluster: Annotated[str, tn.Switch("cluster", "single", "pair", pick=pick)],
        mask: Annotated[str, MASK],
    ):
        touch(x)

    selected = hollow(kernel, tmp_path)
    assert [selected(halves(n))["cluster"] for n in (9, 10, 69, 70)] == ["pair", "single", "pair", "single"]
    assert selected(halves(10), width=96)["cluster"] == "pair"
    assert selected(halves(9), mask="local")["cluster"] == "single"
    monkeypatch.setenv("TURNOUT_ARCH", "80")
    assert selected(halves(9))["cluster"] == "single"


def test_a_pick_sees_the_dtype_of_the_call(tmp_path):
    @tn.kernel
    def kernel(
        x: Vector, *, size: Annotated[int, tn.Switch("size", 64, 128, pick=lambda x: x.shape[0] * x.dtype.bytes)]
    ):
        touch(x)

    selected = hollow(kernel, tmp_path)
    assert [selected(np.zeros(32, dtype))["size"] for dtype in ("f2", "f4")] == [64, 128]


def test_a_pick_cannot_read_a_later_pick():
    @tn.kernel
    def kernel(
        x: Vector, *, big: Annotated[bool, tn.Flag("big", pick=lambda width: width > 64)], width: Annotated[int, WIDTH]
    ):
        touch(x)

    with pytest.raises(KernelError, match=r"test_picks.py:\d+: .* big asks for 'width', .* only x, arch, dtype"):
        kernel(halves(8))


def test_an_opt_in_axis_is_built_only_when_enabled(tmp_path):
    @tn.kernel
    def kernel(x: Vector, *, extra: Annotated[bool, tn.Flag("extra", opt_in=True)]):
        touch(x)

    with pytest.raises(VariantError, match=r"needs extra=true .* only extra=false .* --enable extra"):
        hollow(kernel, tmp_path)(halves(8), extra=True)
    assert hollow(kernel, tmp_path, enable=["extra"])(halves(8), extra=True)["extra"] is True


def test_a_static_dimension_selects_its_size(tmp_path):
    size = tn.Switch("size", 8, 16)

    @tn.kernel
    def kernel(x: Annotated[tn.Out, tn.f16, size], y: Annotated[tn.In, tn.f16, size]):
        touch(x)

    selected = hollow(kernel, tmp_path)
    assert selected(halves(16), halves(16))["size"] == 16
    with pytest.raises(VariantError, match=r"x has shape \(9,\), .* axis size, which has no value 9: .* 8, 16"):
        selected(halves(9), halves(9))
    with pytest.raises(ArgumentError, match=r"y has shape \(8,\), .* must be this call's size, 16"):
        selected(halves(16), halves(8))


class TestStrideAxes:
    @pytest.fixture(scope="class")
    @staticmethod
    def selected(tmp_path_factory):
        strides = tn.Strides(unit=tn.Switch("major", "n", "m"), align=tn.Switch("align", 16, 4))

        @tn.kernel
        def kernel(x: Annotated[tn.Out, tn.f16, "m", "n", strides], y: Annotated[tn.In, tn.f16, "m", "n", strides]):
            touch(x)

        return hollow(kernel, tmp_path_factory.mktemp("strided"))

    @pytest.mark.parametrize(
        ("x", "y", "major", "align"),
        [
            (halves(8, 16), halves(8, 16), "n", 16),
            (halves(16, 8).T, halves(16, 8).T, "m", 16),
            (halves(8, 16), halves(8, 18)[:, :16], "n", 4),
            (halves(16, 16)[:, 2:10].T, halves(16, 8).T, "m", 4),
            (halves(8, 1), halves(8, 1), "m", 16),
        ],
    )
    def test_the_first_value_that_fits_every_tensor_wins(self, selected, x, y, major, align):
        assert selected(x, y) == {"arch": Branch.sm90, "major": major, "align": align}

    @pytest.mark.parametrize(
        ("x", "keywords", "cause"),
        [
            (halves(8, 24)[:, 1:17], {}, "its address is not aligned to 4 bytes"),
            (halves(8, 32)[:, ::2], {}, "dimension 0 or 1 must have a unit stride"),
            (halves(8, 16), {"major": "m"}, "with major=m, dimension 0 must have a unit stride"),
        ],
    )
    def test_a_refusal_names_the_true_cause(self, selected, x, keywords, cause):
        with pytest.raises(ArgumentError, match=cause):
            selected(x, x, **keywords)


def schedule(arch, dtype):
    tn.require(arch == tn.sm90 or dtype != tn.f32, "f32 needs sm90")
    return tn.Schedule()


@tn.kernel(schedule=schedule)
def choosy(x: Vector, *, mask: Annotated[str, MASK]):
    tn.require(mask != "local" or x.dtype == tn.f16, "a local mask needs f16")
    touch(x)


@pytest.mark.parametrize("source", ["reference", "simulator", "bundle"])
def test_a_call_that_is_ruled_out_gives_the_reason(source, tmp_path, monkeypatch):
    call = hollow(choosy, tmp_path) if source == "bundle" else choosy
    monkeypatch.setenv("TURNOUT_BACKEND", source.replace("bundle", ""))
    with pytest.raises(VariantError, match=r"no variant sm90 dtype=f32 mask=local: a local mask needs f16 \(test_pi"):
        call(np.zeros(8, np.float32), mask="local")
    monkeypatch.setenv("TURNOUT_ARCH", "89")
    branch = "sm86" if source == "bundle" else "sm89"  # A default bundle knows nothing of the card's own.
    with pytest.raises(VariantError, match=f"no variant {branch} dtype=f32: f32 needs sm90"):
        call(np.zeros(8, np.float32))
