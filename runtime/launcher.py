"""Launches a variant: loads it once on a device, works its parameters out once for a call's sizes, then packs them."""

import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from turnout.dsl.errors import DeviceError
from turnout.runtime.arguments import Call
from turnout.runtime.bundle import Compiled
from turnout.runtime.device import TENSOR_MAP_BYTES, Code, Device, Function, Span, TensorMap
from turnout.runtime.formulas import evaluate
from turnout.runtime.manifest import Json, carrier_of, parameter_sizes
from turnout.runtime.overlap import OverlapCheck
from turnout.runtime.places import Host, Place
from turnout.runtime.strides import check_writable
from turnout.runtime.tensor_maps import EMPTY_ROW, tensor_map

REMEMBERED_ADDRESSES = 256  # A model's layers share sizes, and not addresses.
_ADDRESS = struct.Struct("<Q")
_MAP_ALIGNMENT = 64

# A tensor map cannot be empty, so one for an empty tensor points at a row of the workspace. Variants share workspaces,
# so every one is laid out alike, and all but the sink stays zero:
#
#     | the sink, for stores | a row of zeros, for loads | the variant's counters ...
_SINK, _ZEROS, _COUNTERS = 0, EMPTY_ROW, 2 * EMPTY_ROW


def _offsets(parameters: Sequence[Json]) -> tuple[tuple[int, ...], int]:
    offsets, end = [], 0
    for size in parameter_sizes(parameters):
        offsets.append(end + -end % min(size, _MAP_ALIGNMENT))
        end = offsets[-1] + size
    return tuple(offsets), end


class Loaded:
    """A variant on one device."""

    def __init__(self, compiled: Compiled, device: Device, cubin_fits: bool) -> None:
        self.variant, self.cubin_fits = compiled.variant, cubin_fits
        self.encode = lru_cache(maxsize=1024)(device.encode)
        self.codes = [
            Code(
                launch.symbol,
                files["ptx"].decode(),
                files["cubin"] if cubin_fits else None,
                launch.threads,
                launch.shared_bytes,
                launch.cluster,
                *_offsets(launch.parameters),
            )
            for launch, files in zip(self.variant.launches, compiled.files)
        ]
        self.functions = [device.load(code) for code in self.codes]


class _Packer:
    """One launch of a call, with everything but the addresses in place."""

    def __init__(self, function: Function, code: Code, blocks: int) -> None:
        self.function, self.symbol, self.grid = function, code.symbol, (blocks, 1, 1)
        self.template = bytearray(code.parameter_bytes)
        # Each has its offset in the parameters, the number of the address that it is based on, and what it adds.
        self.pointers: list[tuple[int, int, int]] = []
        self.maps: list[tuple[int, int, int, TensorMap]] = []

    def pack(self, addresses: tuple[int, ...], loaded: Loaded) -> bytes:
        buffer = self.template.copy()
        for offset, base, shift in self.pointers:
            _ADDRESS.pack_into(buffer, offset, addresses[base] + shift)
        for offset, base, shift, (dtype, _, extents, strides, box, swizzle) in self.maps:
            placed = TensorMap(dtype, addresses[base] + shift, extents, strides, box, swizzle)
            buffer[offset : offset + TENSOR_MAP_BYTES] = loaded.encode(placed)
        return bytes(buffer)


class Prepared:
    """A call's launches. The workspace's address comes after the tensors'."""

    def __init__(self, loaded: Loaded, place: Place, call: Call, written: set[str]) -> None:
        self.loaded, self.place, self.call, self.written = loaded, place, call, written
        for name in written:
            check_writable(name, call.tensors[name])
        self.check_overlap = OverlapCheck(call, written)
        self.on_host = isinstance(place, Host)
        self.packed: dict[tuple[int, ...], list[tuple[_Packer, bytes]]] = {}
        launches = loaded.variant.launches
        scalars = [p["value"] for launch in launches for p in launch.parameters if p["kind"] == "scalar"]
        inputs = {**call.inputs, ("multiprocessors", "", 0): place.device.multiprocessors}
        results = evaluate(loaded.variant.steps, [*(launch.blocks for launch in launches), *scalars], inputs)
        values = iter(results[len(launches) :])
        self.workspace = _COUNTERS + loaded.variant.workspace if loaded.variant.workspace else 0
        self.packers = []
        for launch, function, code, blocks in zip(launches, loaded.functions, loaded.codes, results):
            packer = _Packer(function, code, blocks)
            for parameter, offset in zip(launch.parameters, code.offsets):
                if parameter["kind"] == "scalar":
                    value = carrier_of(parameter).type(next(values)).tobytes()
                    packer.template[offset : offset + len(value)] = value
                elif blocks:
                    self._add_address(packer, parameter, offset)
            if blocks:
                self.packers.append(packer)

    def run(self, addresses: tuple[int, ...]) -> None:
        stream, scratch = self.place.stream(), None
        if self.workspace:
            address, scratch = self.place.workspace(self.workspace, stream)
            addresses += (address,)
        packed = self.packed.get(addresses)
        if packed is None:
            self.check_overlap(addresses)  # Only addresses that passed are remembered, so a repeat costs nothing.
            if len(self.packed) >= REMEMBERED_ADDRESSES:
                self.packed.clear()
            packed = self.packed[addresses] = [(each, each.pack(addresses, self.loaded)) for each in self.packers]
        for packer, parameters in packed:
            if self.on_host:
                self._launch_checked(packer, parameters, addresses, scratch)
            else:
                packer.function.launch(packer.grid, parameters, stream, ())

    def _launch_checked(self, packer: _Packer, parameters: bytes, addresses: tuple[int, ...], scratch: Any) -> None:
        """Names the memory that the launch may touch, and finds what on a card would spoil the next launch."""
        tensors = zip(self.call.given, addresses)
        memory = [Span(name, address, self.call.tensors[name].span, name in self.written) for name, address in tensors]
        if self.workspace:
            memory.append(Span("the workspace", addresses[-1], self.workspace, True, unordered=True))
        packer.function.launch(packer.grid, parameters, 0, memory)
        self._check_counters(packer, scratch)

    def _check_counters(self, packer: _Packer, scratch: Any) -> None:
        if self.workspace and (left := next(filter(None, scratch[_ZEROS:].view("<u4")), 0)):
            raise DeviceError(
                f"Kernel `{packer.symbol}` left a counter in its workspace at {left}. It must leave 0, or on a card "
                "the next launch skips work; this is a bug in Turnout."
            )

    def _add_address(self, packer: _Packer, parameter: Json, offset: int) -> None:
        workspace = len(self.call.given)
        if parameter["kind"] == "workspace":
            packer.pointers.append((offset, workspace, _COUNTERS + parameter["offset"]))
            return
        name = parameter["tensor"]
        if parameter["kind"] == "address":
            if name in self.call.given:
                packer.pointers.append((offset, self.call.given.index(name), 0))
            return
        if self.call.tensors[name].empty:
            base, shift = workspace, _SINK if name in self.written else _ZEROS
            self.workspace = max(self.workspace, _COUNTERS)
        else:
            base, shift = self.call.given.index(name), 0
        packer.maps.append((offset, base, shift, tensor_map(parameter, self.call)))
