"""Runs each new, small call twice on copies of its tensors, on the card and on the simulator, and compares the two."""

import contextlib
import functools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from turnout.dsl.errors import DeviceError
from turnout.dsl.switches import spell
from turnout.runtime import dispatch
from turnout.runtime.bundle import Compiled
from turnout.runtime.cuda import Card
from turnout.runtime.launch_context import Host
from turnout.runtime.launcher import Loaded, Prepared
from turnout.runtime.tensors import Geometry, as_array
from turnout.sim import Simulator
from turnout.tools.check.arrays import Array, tolerance

MOST_ELEMENTS = 1 << 20  # of a call's tensors together, with their gaps. More would keep the simulator for minutes.


class Compared(NamedTuple):
    variant: str
    equal: float | None = None  # the share of the written elements whose bits agree; None if it was too large to try
    difference: str = ""


@contextlib.contextmanager
def beside_the_simulator(folder: Path) -> Iterator[list[Compared]]:
    """Gives a list that gets each comparison. The inputs of a call that differs, faults or hangs stay in `folder`."""
    calls: list[Compared] = []

    def observe(planned: dispatch.Planned, tensors: dict[str, Any]) -> None:
        prepared = planned.prepared
        if not prepared:
            return
        card = prepared.context
        if isinstance(card, Card) and not card.is_capturing(card.stream()):
            folder.mkdir(exist_ok=True)
            calls.append(_compare(planned.kernel, prepared, card, tensors, folder / f"call{len(calls)}.pt"))

    dispatch.observers.append(observe)
    try:
        yield calls
    finally:
        dispatch.observers.remove(observe)


def _compare(kernel: str, prepared: Prepared, card: Card, tensors: dict[str, torch.Tensor], file: Path) -> Compared:
    variant, geometries = prepared.loaded.variant, {name: prepared.call.tensors[name] for name in tensors}
    axes = {axis: spell(value) for axis, value in variant.choice.items()}
    shown = [f"{axis}={value}" for axis, value in axes.items() if variant.choice[axis] is not False]
    title = " ".join([kernel, str(variant.arch), *shown])
    if sum(geometry.span // geometry.dtype.bytes for geometry in geometries.values()) > MOST_ELEMENTS:
        return Compared(title)

    def copies(device: str) -> dict[str, torch.Tensor]:
        return {name: _copy(tensor, geometries[name], device) for name, tensor in tensors.items()}

    before, on_card, simulated = copies("cpu"), copies(card.torch_device), copies("cpu")
    scalars = {name: np.asarray(value).item() for name, value in prepared.call.scalars.items()}
    kept = {"kernel": kernel, "arch": str(variant.arch), "axes": axes, "scalars": scalars, "tensors": before}
    torch.save(kept, file)  # First, since the card may never come back.

    prepared.run(tuple(tensor.data_ptr() for tensor in on_card.values()))
    from_card = {name: _copy(on_card[name], geometries[name], "cpu") for name in tensors if name in prepared.written}
    try:
        # With as many multiprocessors, a launch has the same grid.
        simulator = Simulator(variant.arch.value, card.multiprocessors)
        again = Prepared(_loaded_on(simulator, prepared.loaded), Host(simulator), prepared.call, prepared.written)
        again.run(tuple(tensor.data_ptr() for tensor in simulated.values()))
    except DeviceError as fault:
        return Compared(title, 0.0, f"the card ran it, and the simulator stops: {fault}")

    share = tolerance({geometry.dtype for geometry in geometries.values()})
    equal = written = 0
    differences = []
    for name in from_card:
        start, got, want = (
            as_array(geometries[name], each[name].data_ptr()) for each in (before, from_card, simulated)
        )
        touched = (_bits(got) != _bits(start)) | (_bits(want) != _bits(start))
        written += int(touched.sum())
        equal += int((_bits(got) == _bits(want))[touched].sum())
        differences += _differences(name, got, want, touched, share)
    if differences:
        torch.save(kept | {"card": from_card, "simulator": {name: simulated[name] for name in from_card}}, file)
    else:
        file.unlink()
    return Compared(title, equal / written if written else 1.0, "; ".join(differences))


@functools.cache
def _loaded_on(simulator: Simulator, loaded: Loaded) -> Loaded:
    """The PTX of what the card has loaded."""
    compiled = Compiled(loaded.variant, [{"ptx": code.ptx.encode()} for code in loaded.codes])
    return Loaded(compiled, simulator, cubin_fits=False)


def _copy(tensor: torch.Tensor, geometry: Geometry, device: str) -> torch.Tensor:
    """With the same strides and alignment, and whatever lies in its gaps."""
    lead, length = geometry.misalignment // tensor.itemsize, geometry.span // tensor.itemsize
    memory = torch.empty(lead + length, dtype=tensor.dtype, device=device)
    memory[lead:] = tensor.detach().as_strided([length], [1])
    return memory.as_strided(tensor.shape, tensor.stride(), lead)


def _bits(array: Array) -> Array:
    return array.view(f"u{array.itemsize}")


def _differences(name: str, card: Array, simulated: Array, touched: Array, share: float) -> list[str]:
    """An element may differ by a share of its own size plus its tensor's, as in `turnout check`."""
    with np.errstate(invalid="ignore"):  # What nothing wrote may hold any bits.
        got, want = card.astype(np.float64), simulated.astype(np.float64)
    finite = want[touched & np.isfinite(want)]
    size = math.sqrt(np.square(finite).mean()) if finite.size else 0.0
    wrong = touched & ~np.isclose(got, want, rtol=share, atol=share * size, equal_nan=True)
    if not wrong.any():
        return []
    at = tuple(np.argwhere(wrong)[0].tolist())
    count = f"{wrong.sum():,} of {wrong.size:,} elements differ"
    return [f"{name}{list(at)} is {got[at]:g} on the card, and {want[at]:g} on the simulator ({count})"]
