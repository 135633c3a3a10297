"""A kernel follows the globals, closures and objects that it reads, as a Python function would."""

import collections
import dataclasses
import functools
import sys
import types
from typing import Annotated

import numpy as np
import pytest
import torch

import turnout as tn
from turnout.dsl.arch import Branch

Out = Annotated[tn.Out, tn.f32, 4]
SCALE = 2.0
TRACES = []


@tn.kernel
def scaled(out: Out):
    TRACES.append(SCALE)
    for _ in tn.tiles(1):
        tn.store(out, SCALE)


@tn.kernel
def hooked(out: Out, value: tn.Hook = None):
    for _ in tn.tiles(1):
        tn.store(out, float(value()))


def result(kernel):
    """Of three calls, since a kernel remembers its first two."""
    out = torch.zeros(4)
    for _ in range(3):
        kernel(out)
    return out[0].item()


def test_a_changed_global_is_traced_again(backend, monkeypatch):
    assert result(scaled) == 2
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert result(scaled) == 3


def test_nothing_else_is(reference, monkeypatch):
    result(scaled)
    count = len(TRACES)
    monkeypatch.setitem(globals(), "SCALE", float("2"))  # equal, but another object
    monkeypatch.setitem(
        globals(),
        "UNREAD",
        1,
    )
    assert result(scaled) == 2
    assert len(TRACES) == count


class Settings:
    scale = 2

    @property
    def doubled(self):
        return self.scale + self.scale


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float = 2


def in_a_module():
    module = types.ModuleType("settings")
    exec("scale = 2\ndef read():\n    return scale", vars(module))
    return module


def in_a_network():
    network = torch.nn.Module()
    network.inner = torch.nn.Module()
    network.inner.scale = 2
    return network


def set_scale(held):
    held.scale = 3


HOLDERS = {
    "list": (lambda: [[2]], lambda held: held[0][0], lambda held: held[0].__setitem__(0, 3)),
    "longer list": (lambda: [1, 1], len, lambda held: held.append(1)),
    "dict": (lambda: {"scale": 2}, lambda held: held["scale"], lambda held: held.update(scale=3)),
    "new key": (dict, lambda held: held.get("scale", 2), lambda held: held.update(scale=3)),
    "set": (set, lambda held: 3 if "on" in held else 2, lambda held: held.add("on")),
    "namespace": (lambda: types.SimpleNamespace(scale=2), lambda held: held.scale, set_scale),
    "class": (lambda: type("Local", (), {"scale": 2}), lambda held: held.scale, set_scale),
    "property": (Settings, lambda held: held.doubled / 2, set_scale),
    "slot": (Slotted, lambda held: held.scale, set_scale),
    "module": (in_a_module, lambda held: held.scale, set_scale),
    "helper's global": (in_a_module, lambda held: held.read(), set_scale),
    "submodule": (in_a_network, lambda held: held.inner.scale, lambda held: set_scale(held.inner)),
    "new attribute": (types.SimpleNamespace, lambda held: getattr(held, "scale", 2), set_scale),
    "field": (Slotted, lambda held: dataclasses.astuple(held)[0], lambda held: setattr(held, "SCALE".lower(), 3)),
    "UserDict": (lambda: collections.UserDict(a=2), lambda held: held["a"], lambda held: held.update(a=3)),
    "method": (lambda: {"a": 2}.get, lambda held: held("a"), lambda held: held.__self__.update(a=3)),
    "tensor's data": (lambda: torch.tensor(2.0), float, lambda held: held.data.add_(1)),
    "array": (lambda: np.array([2.0]), lambda held: held[0], lambda held: held.fill(3)),
    "tensor": (lambda: torch.tensor(2.0), lambda held: held.item(), lambda held: held.add_(1)),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_what_a_hook_reaches(reference, holder):
    make, read, change = HOLDERS[holder]
    held = make()
    kernel = hooked.bind(value=functools.partial(read, held))
    assert result(kernel) == 2
    change(held)
    assert result(kernel) == 3


def test_a_closure_a_schedule_and_an_import(reference, monkeypatch):
    offset, rows = 0, 1
    monkeypatch.setitem(sys.modules, "settings", in_a_module())

    @tn.kernel(schedule=lambda: tn.Schedule(tile=(rows,)))
    def closed(plan: tn.Schedule, out: Out):
        import settings

        for _ in tn.tiles(1):
            tn.store(out, float(offset + 10 * plan.tile[0] + 100 * settings.scale))

    assert result(closed) == 210
    offset = 5
    assert result(closed) == 215
    rows = 2
    assert result(closed) == 225
    set_scale(sys.modules["settings"])
    assert result(closed) == 325


def test_a_value_that_keeps_changing_is_named(reference):
    settings = {"step": 0}
    kernel = hooked.bind(value=lambda: settings["step"])
    with pytest.warns(UserWarning, match=r"can reach `settings\['step'\]`, which keeps changing"):
        for settings["step"] in range(10):
            assert result(kernel) == settings["step"]


def test_a_bound_kernel_shares_picks_only_while_they_are_current(reference):
    limit = 2
    switch = tn.Flag("long", pick=lambda out: out.shape[0] > limit)

    @tn.kernel
    def told(out: Out, value: tn.Hook = None, *, long: Annotated[bool, switch]):
        for _ in tn.tiles(1):
            tn.store(out, float(long))

    early, late, later = (told.bind(value=lambda: 0) for _ in range(3))
    assert result(early) == result(told) == 1
    limit = 8
    assert [result(kernel) for kernel in (late, told, later, early)] == [0] * 4


def test_a_pick(reference):
    limit = 2
    switch = tn.Flag("long", pick=lambda out: out.shape[0] > limit)

    @tn.kernel
    def picked(out: Annotated[tn.Out, tn.f32, "n"], long: Annotated[bool, switch]):
        for _ in tn.tiles(1):
            tn.store(out[0], float(long))

    assert result(picked) == 1
    limit = 8
    assert result(picked) == 0


def test_a_trace_for_another_purpose_does_not_hide_the_change(reference, monkeypatch):
    assert result(scaled) == 2
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    scaled._provider.definition.trace(Branch.sm80, {})
    assert result(scaled) == 3


def test_a_large_package_is_not_walked():
    """pytest rewrites an assertion into calls of its own functions, from which the whole process can be reached."""

    @tn.kernel
    def asserting(out: Out):
        assert out.shape == (4,)
        for _ in tn.tiles(1):
            tn.store(out, SCALE)

    definition = asserting._provider.definition
    definition.trace(Branch.sm80, {})
    assert [place.path for place in definition.surroundings.snapshot.places] == ["SCALE"]
