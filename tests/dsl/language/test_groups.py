"""Argument groups: the body sees objects, and everyone else sees their fields as flat parameters."""

import re
from typing import Annotated, ClassVar

import numpy as np
import pytest
from checkout import ROOT

import turnout as tn
from turnout._kernel import definition_of, interface_of
from turnout.dsl.arch import Branch
from turnout.dsl.errors import KernelError
from turnout.dsl.ir.printer import fingerprint, show

Vector = Annotated[tn.In, tn.f32, "n"]
Result = Annotated[tn.Out, tn.f32, "n"]
CLIPS = tn.Flag("clips", pick=lambda most: most > 0)
BONUS = 0.0


class Gain(tn.ArgumentGroup):
    TILE: ClassVar[int] = 64

    gain: Vector = tn.absent


class Clip(tn.ArgumentGroup):
    most: tn.f32 = 0.0
    clips: Annotated[bool, CLIPS]

    def apply(self, x):
        return tn.minimum(x, self.most) if self.clips else x


class Affine(Gain):
    shift: tn.f32 = 0.5
    clip: Clip
    after: tn.Hook = None

    def apply(self, x):
        y = self.clip.apply(x * tn.load(self.gain.tiled(self.TILE)[0], fill=1) + (self.shift + BONUS))
        return self.after(y) if self.after else y


@tn.kernel
def grouped(x: Vector, y: Result, sign: tn.f32 = 1.0, *, affine: Affine, last: tn.f32 = 0.0):
    for _ in tn.tiles(1):
        tn.store(y.tiled(64)[0], affine.apply(tn.load(x.tiled(64)[0])) * sign + last)


@tn.kernel
def flat(
    x: Vector,
    y: Result,
    sign: tn.f32 = 1.0,
    gain: Vector = tn.absent,
    shift: tn.f32 = 0.5,
    most: tn.f32 = 0.0,
    last: tn.f32 = 0.0,
    *,
    clips: Annotated[bool, CLIPS],
):
    affine = Affine(gain=gain, shift=shift, clip=Clip(most=most, clips=clips))
    for _ in tn.tiles(1):
        tn.store(y.tiled(64)[0], affine.apply(tn.load(x.tiled(64)[0])) * sign + last)


@pytest.fixture
def vectors(monkeypatch):
    """A group is gone before lowering starts, so one backend is enough."""
    monkeypatch.setenv("TURNOUT_BACKEND", "reference")
    return np.arange(10, dtype=np.float32), np.zeros(10, np.float32)


def test_a_group_leaves_no_mark_on_the_interface_or_the_program():
    ours, theirs = interface_of(grouped), interface_of(flat)
    assert [each.name for each in ours.parameters] == ["x", "y", "sign", "gain", "shift", "most", "last"]
    assert (ours.parameters, ours.axes, ours.picks) == (theirs.parameters, theirs.axes, theirs.picks)
    programs = [definition_of(kernel).trace(Branch.sm80, {"clips": True}) for kernel in (grouped, flat)]
    assert fingerprint(programs[0]) == fingerprint(programs[1])


def test_fields_are_passed_by_position_or_by_name(vectors):
    x, y = vectors
    grouped(x, y)
    np.testing.assert_array_equal(y, x + 0.5)
    grouped(x, y, -1.0, x, 2.0, 30.0, 7.0)
    np.testing.assert_array_equal(y, 7 - np.minimum(x * x + 2, 30))
    grouped(x, y, most=3.0, shift=1.0)
    np.testing.assert_array_equal(y, np.minimum(x + 1, 3))
    with pytest.raises(TypeError, match="affine"):
        grouped(x, y, affine=None)


def test_a_hook_may_be_a_field_and_may_take_a_group(vectors):
    class Offset(tn.ArgumentGroup):
        offset: tn.f32

    def moved(y, *, by: Offset, clip: Clip):  # The kernel has the second group's fields already.
        return clip.apply(y + by.offset)

    x, y = vectors
    grouped.bind(after=moved)(x, y, offset=4.0, most=8.0)
    np.testing.assert_array_equal(y, np.minimum(x + 4.5, 8))


def test_a_global_that_only_a_method_reads_is_followed(vectors, monkeypatch):
    x, y = vectors
    grouped(x, y)
    monkeypatch.setitem(globals(), "BONUS", 100.0)
    grouped(x, y)
    np.testing.assert_array_equal(y, x + 100.5)


def test_a_group_that_a_kernel_makes_itself_needs_its_tensors():
    with pytest.raises(TypeError, match="group Gain needs a value for its field 'gain'"):
        Gain()
    with pytest.raises(TypeError, match="group Clip has no field 'least'"):
        Clip(least=0, clips=True)


def test_a_helper_s_variable_is_named_after_its_attribute(vectors):
    class Sum:
        def __init__(self):
            self.running = tn.var(0.0)

        def add(self, x):
            self.running += x

    def elements(x):
        for i in tn.loop(x.shape[0]):
            yield tn.load(x[i])

    @tn.kernel
    def summed(x: Vector, y: Result):
        for _ in tn.tiles(1):
            helper = Sum()
            for element in elements(x):
                helper.add(element)
            tn.store(y[0], helper.running)

    x, y = vectors
    summed(x, y)
    assert y[0] == 45
    assert "running: f32 = declare()" in show(definition_of(summed).trace(Branch.sm80, {}))


@pytest.mark.parametrize("first_line", ["", "from __future__ import annotations"])
def test_the_manual_s_example(first_line, vectors, tmp_path, monkeypatch):
    section = (ROOT / "docs/language.md").read_text().partition("### Argument groups")[2]
    example = re.search(r"```python\n(.*?)```", section, re.DOTALL)[1]
    module = f"group_example_{len(first_line)}"
    (tmp_path / f"{module}.py").write_text(
        f"{first_line}\nfrom typing import Annotated\nimport turnout as tn\n{example}"
    )
    monkeypatch.syspath_prepend(tmp_path)
    x, y = vectors
    __import__(module).rescale(x, y, x, shift=0.5)
    np.testing.assert_array_equal(y, x * x + 0.5)


@pytest.mark.parametrize(
    ("fields", "parameters", "message"),
    [
        ("x: Vector", "g: G", "in group G: x and g.x would both be the argument x"),
        ("n: int", "g: G, h: G", "in group G: g.n and h.n would both be the argument n"),
        ("clip: Clip", "g: G, most: float", "g.clip.most and most would both be the argument most"),
        ("cos = tn.absent", "g: G", "in group G: cos has no annotation"),
        ("n: str", "g: G", "in group G: n needs an annotation"),
        ("n: 'Missing'", "g: G", "in group G: name 'Missing' is not defined"),
        ("n: int = 2.5", "g: G", "in group G: the default of n must be a number that fits i32"),
        ("cos: Vector = None", "g: G", "in group G: the only default for a tensor is tn.absent"),
        ("n: int", "g: G = None", "g is a group, so it can have no default"),
        ("n: int", "*g: G", r"\*g: .* must be an ordinary or a keyword-only parameter"),
        ("inner: 'G'", "g: G", "in group G: inner would put G inside itself"),
    ],
)
def test_mistakes(fields, parameters, message, monkeypatch):
    monkeypatch.setitem(globals(), "G", None)  # A class's annotations are looked up in its module.
    monkeypatch.setitem(globals(), "f", None)
    source = f"class G(tn.ArgumentGroup):\n    {fields}\n@tn.kernel\ndef f(x: Result, {parameters}): pass"
    with pytest.raises(KernelError, match=f"^user.py:3: in the signature of f: {message}"):
        exec(compile(source, "user.py", "exec"), globals())
