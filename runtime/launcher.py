"""Launches a variant. The work is split by how often it must be done, and the call cache holds on to the results:

`Loaded`          once for a variant on a device     loads the code
`Prepared`        once for a call's sizes            works out the grids, the scalars and the tensor maps' shapes
`Prepared.run`    once for a call's addresses        checks them for overlap, and packs the parameters
                  for every call                     launches
"""

import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from turnout.dsl.errors import DeviceError
from turnout.runtime import settings
from turnout.runtime.arguments import Call
from turnout.runtime.bundle import Compiled, Files
from turnout.runtime.call_cache import remember
from turnout.runtime.device import TENSOR_MAP_BYTES, Code, Device, Encoder, Function, Span, TensorMap
from turnout.runtime.formulas import evaluate
from turnout.runtime.launch_context import Host, LaunchContext
from turnout.runtime.manifest import Json, Launch, Variant, carrier_of, parameter_sizes
from turnout.runtime.overlap import OverlapCheck
from turnout.runtime.strides import check_writable
from turnout.runtime.tensor_maps import EMPTY_ROW, tensor_map

REMEMBERED_ADDRESSES = 256  # for one set of sizes. A model's layers share sizes, and not addresses.
REMEMBERED_MAPS = 1024  # for one variant. A weight keeps its map while the activations' addresses change.
_ADDRESS = struct.Struct("<Q")
_MAP_ALIGNMENT = 64

# A tensor map cannot be empty, so one for an empty tensor points at a row of the workspace. Variants share workspaces,
# so every one is laid out alike, and all but the sink stays zero:
#
#     | the sink, for stores | a row of zeros, for loads | the variant's counters ...
_SINK, _ZEROS, _COUNTERS = 0, EMPTY_ROW, 2 * EMPTY_ROW


def workspace_bytes(variant: Variant, maps_an_empty_tensor: bool = False) -> int:
    """How much of the workspace a call uses."""
    return _COUNTERS + variant.workspace if variant.workspace or maps_an_empty_tensor else 0


class Loaded:
    """A variant on one device."""

    def __init__(self, compiled: Compiled, device: Device, cubin_fits: bool) -> None:
        self.variant = compiled.variant
        self.cubin_fits = cubin_fits
        self.encode = lru_cache(REMEMBERED_MAPS)(device.encode)
        self.codes = [_code(launch, files, cubin_fits) for launch, files in zip(self.variant.launches, compiled.files)]
        self.functions = [device.load(code) for code in self.codes]


def _code(launch: Launch, files: Files, cubin_fits: bool) -> Code:
    """Lays the parameters out in order, each aligned to its size and a tensor map to 64 bytes."""
    offsets, end = [], 0
    for size in parameter_sizes(launch.parameters):
        padding = -end % min(size, _MAP_ALIGNMENT)
        offsets.append(end + padding)
        end += padding + size
    return Code(
        symbol=launch.symbol,
        ptx=files["ptx"].decode(),
        cubin=files["cubin"] if cubin_fits else None,
        threads=launch.threads,
        shared_bytes=launch.shared_bytes,
        cluster=launch.cluster,
        offsets=tuple(offsets),
        parameter_bytes=end,
        dependent=settings.wants_dependent_launch() and launch.can_be_dependent,
    )


class _Slot(NamedTuple):
    """A parameter that holds an address."""

    offset: int  # in the packed parameters
    base: int  # which of the call's addresses it takes
    shift: int  # the bytes that it adds to that address


class _Packer:
    """One launch of a call, with everything but the addresses in place."""

    def __init__(self, function: Function, code: Code, blocks: int) -> None:
        self.function = function
        self.symbol = code.symbol
        self.grid = (blocks, 1, 1)
        self.template = bytearray(code.parameter_bytes)
        self.pointers: list[_Slot] = []
        self.maps: list[tuple[_Slot, TensorMap, Encoder]] = []

    def pack(self, addresses: tuple[int, ...]) -> bytes:
        buffer = self.template.copy()
        for offset, base, shift in self.pointers:
            _ADDRESS.pack_into(buffer, offset, addresses[base] + shift)
        for (offset, base, shift), unplaced, encode in self.maps:
            dtype, _, extents, strides, box, swizzle = unplaced  # This is twice as quick as `_replace`.
            placed = TensorMap(dtype, addresses[base] + shift, extents, strides, box, swizzle)
            buffer[offset : offset + TENSOR_MAP_BYTES] = encode(placed)
        return bytes(buffer)


class Prepared:
    """The launches of the calls that have one set of sizes. The workspace's address comes after the tensors'."""

    def __init__(self, loaded: Loaded, context: LaunchContext, call: Call, written: set[str]) -> None:
        self.loaded, self.context, self.call, self.written = loaded, context, call, written
        for name in call.given:  # in order, so that of two faults it is always the same one that is named
            if name in written:
                check_writable(name, call.tensors[name])
        self.check_overlap = OverlapCheck(call, written)
        self.on_host = isinstance(context, Host)
        self.workspace_bytes = workspace_bytes(loaded.variant)
        self.packers = self._packers()
        self._packed: dict[tuple[int, ...], list[tuple[_Packer, bytes]]] = {}  # by addresses

    def run(self, addresses: tuple[int, ...]) -> None:
        stream = self.context.stream()
        workspace = None  # It must outlive the launches.
        if self.workspace_bytes:
            address, workspace = self.context.workspace(self.workspace_bytes, stream)
            addresses += (address,)
        packed = self._packed.get(addresses)
        if packed is None:
            self.check_overlap(addresses)  # Only addresses that passed are remembered, so a repeat costs nothing.
            packed = [(packer, packer.pack(addresses)) for packer in self.packers]
            remember(self._packed, addresses, packed, REMEMBERED_ADDRESSES)
        for packer, parameters in packed:
            if self.on_host:
                packer.function.launch(packer.grid, parameters, stream, self._memory(addresses))
                self._check_counters(packer, workspace)
            else:
                packer.function.launch(packer.grid, parameters, stream, ())

    def _packers(self) -> list[_Packer]:
        """One for each launch that has work to do."""
        variant = self.loaded.variant
        grids = [launch.blocks for launch in variant.launches]
        scalars = [p["value"] for launch in variant.launches for p in launch.parameters if p["kind"] == "scalar"]
        inputs = {**self.call.inputs, ("multiprocessors", "", 0): self.context.device.multiprocessors}
        results = evaluate(variant.steps, [*grids, *scalars], inputs)
        scalar_values = iter(results[len(grids) :])

        packers = []
        for launch, function, code, blocks in zip(variant.launches, self.loaded.functions, self.loaded.codes, results):
            packer = _Packer(function, code, blocks)
            for parameter, offset in zip(launch.parameters, code.offsets):
                if parameter["kind"] == "scalar":
                    number = next(scalar_values)
                    if parameter.get("dependent_launch"):
                        number = code.dependent
                    value = carrier_of(parameter).type(number).tobytes()
                    packer.template[offset : offset + len(value)] = value
                elif blocks:
                    self._add_address(packer, parameter, offset)
            if blocks:
                packers.append(packer)
        return packers

    def _add_address(self, packer: _Packer, parameter: Json, offset: int) -> None:
        given = self.call.given
        workspace = len(given)
        if parameter["kind"] == "workspace":
            packer.pointers.append(_Slot(offset, workspace, _COUNTERS + parameter["offset"]))
            return
        name = parameter["tensor"]
        if parameter["kind"] == "address":
            if name in given:  # An absent tensor's address stays 0.
                packer.pointers.append(_Slot(offset, given.index(name), 0))
            return
        geometry = self.call.tensors[name]
        if geometry.empty:
            slot = _Slot(offset, workspace, _SINK if name in self.written else _ZEROS)
            self.workspace_bytes = workspace_bytes(self.loaded.variant, maps_an_empty_tensor=True)
        else:
            slot = _Slot(offset, given.index(name), 0)
        encode = self.context.encoder_for(geometry.span, self.loaded.encode)
        packer.maps.append((slot, tensor_map(parameter, self.call), encode))

    def _memory(self, addresses: tuple[int, ...]) -> Sequence[Span]:
        """All that a launch may touch. The simulator reports any access outside it."""
        tensors = zip(self.call.given, addresses)
        memory = [Span(name, address, self.call.tensors[name].span, name in self.written) for name, address in tensors]
        if self.workspace_bytes:
            memory.append(Span("the workspace", addresses[-1], self.workspace_bytes, writable=True, unordered=True))
        return memory

    def _check_counters(self, packer: _Packer, workspace: Any) -> None:
        """Finds in the simulator what on a card would spoil the next launch."""
        if not self.workspace_bytes:
            return
        for counter in workspace[_ZEROS:].view("<u4"):
            if counter:
                raise DeviceError(
                    f"Kernel `{packer.symbol}` left a counter in its workspace at {counter}. It must leave 0, or on a "
                    "card the next launch skips work; this is a bug in Turnout."
                )
