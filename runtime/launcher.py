"""Launches a variant: loads it once on a device, works its parameters out once for a call's sizes, then packs them."""

import itertools
import struct
from collections.abc import Sequence
from functools import lru_cache

from turnout.dsl.dtypes import I32_RANGE
from turnout.dsl.errors import ArgumentError
from turnout.runtime.arguments import Call
from turnout.runtime.bundle import Compiled
from turnout.runtime.device import TENSOR_MAP_BYTES, Code, Device, Span, TensorMap
from turnout.runtime.formulas import Calculator
from turnout.runtime.manifest import Json, Launch, carrier_of, parameter_sizes
from turnout.runtime.places import Place

_ADDRESS = struct.Struct("<Q")
_MAP_ALIGNMENT = 64

# A tensor map cannot be empty. One for an empty tensor points into the workspace instead: at a row of zeros if the
# tensor is read, or at a row that nothing reads.
_VOID_ROW = 16


def _offsets(parameters: Sequence[Json]) -> tuple[tuple[int, ...], int]:
    offsets, end = [], 0
    for size in parameter_sizes(parameters):
        offsets.append(end + -end % min(size, _MAP_ALIGNMENT))
        end = offsets[-1] + size
    return tuple(offsets), end


class Loaded:
    """A variant on one device."""

    def __init__(self, compiled: Compiled, device: Device, cubin_fits: bool) -> None:
        self.variant = compiled.variant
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


class Prepared:
    """A call's launches, with everything but the addresses in place."""

    def __init__(self, loaded: Loaded, place: Place, call: Call, written: set[str]) -> None:
        self.loaded, self.place, self.call, self.written = loaded, place, call, written
        self.positions = {name: n for n, name in enumerate(call.tensors)}
        variant = loaded.variant
        calculator = Calculator(
            variant.steps, {**call.inputs, ("multiprocessors", "", 0): place.device.multiprocessors}
        )
        self.grids = [(calculator(launch.blocks), 1, 1) for launch in variant.launches]
        self.templates = [_template(launch, code, calculator) for launch, code in zip(variant.launches, loaded.codes)]
        mapped = [p["tensor"] for launch in variant.launches for p in launch.parameters if p["kind"] == "tensor_map"]
        self.workspace = variant.workspace + 2 * _VOID_ROW * any(call.tensors[name].empty for name in mapped)
        self.packed = lru_cache(maxsize=32)(self._pack)

    def __call__(self, addresses: tuple[int, ...]) -> None:
        stream = self.place.stream()
        workspace, _alive = self.place.workspace(self.workspace, stream) if self.workspace else (0, None)
        parameters, memory = self.packed(addresses, workspace)
        for function, grid, packed in zip(self.loaded.functions, self.grids, parameters):
            if grid[0]:
                function.launch(grid, packed, stream, memory)

    def _pack(self, addresses: tuple[int, ...], workspace: int) -> tuple[list[bytes], list[Span]]:
        packed = []
        for launch, code, template, grid in zip(
            self.loaded.variant.launches, self.loaded.codes, self.templates, self.grids
        ):
            buffer = bytearray(template)
            for parameter, offset in zip(launch.parameters, code.offsets) if grid[0] else ():
                if parameter["kind"] == "workspace":
                    _ADDRESS.pack_into(buffer, offset, workspace + parameter["offset"])
                elif parameter["kind"] == "address":
                    _ADDRESS.pack_into(buffer, offset, addresses[self.positions[parameter["tensor"]]])
                elif parameter["kind"] == "tensor_map":
                    tensor_map = self._tensor_map(parameter, addresses, workspace + self.loaded.variant.workspace)
                    buffer[offset : offset + TENSOR_MAP_BYTES] = self.loaded.encode(tensor_map)
            packed.append(bytes(buffer))
        tensors = zip(self.call.tensors.items(), addresses)
        memory = [Span(name, address, geometry.span, name in self.written) for (name, geometry), address in tensors]
        return packed, [*memory, Span("the workspace", workspace, self.workspace, True)]

    def _tensor_map(self, parameter: Json, addresses: tuple[int, ...], void: int) -> TensorMap:
        name, order = parameter["tensor"], parameter["dimensions"]
        geometry = self.call.tensors[name]
        size = geometry.dtype.bytes
        address, extents = addresses[self.positions[name]], tuple(geometry.shape[n] for n in order)
        if geometry.empty:
            address, extents = void + _VOID_ROW * (name in self.written), (_VOID_ROW // size, *[1] * (len(order) - 1))
        # A dimension of one element gets the stride that packed data would give it.
        packed = itertools.accumulate(extents, lambda stride, extent: stride * extent, initial=size)
        strides = [
            self.call.inputs["stride", name, n] * size if extent > 1 else min(natural, 2**39)
            for n, extent, natural in zip(order, extents, packed)
        ]
        return TensorMap(
            geometry.dtype_name, address, extents, tuple(strides[1:]), tuple(parameter["box"]), parameter["swizzle"]
        )


def _template(launch: Launch, code: Code, calculator: Calculator) -> bytes:
    buffer = bytearray(code.parameter_bytes)
    for parameter, offset in zip(launch.parameters, code.offsets):
        if parameter["kind"] == "scalar":
            value, carrier = calculator(parameter["value"]), carrier_of(parameter)
            if parameter["dtype"] == "i32" and value not in I32_RANGE:
                raise ArgumentError(
                    f"its host arithmetic gives {value:,} for {parameter['value']}, which does not fit i32"
                )
            buffer[offset : offset + carrier.itemsize] = carrier.type(value).tobytes()
    return bytes(buffer)
