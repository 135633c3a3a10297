"""A Triton driver whose card is the simulator. Triton compiles as it would for a real one."""

import struct

import torch
from triton.backends.compiler import GPUTarget
from witnesses.forms import MapMode, forms_of

from turnout.runtime.device import Code, Span, TensorMap
from turnout.sim import Simulator, ptx
from turnout.sim.loading.variables import Variables

WARP = 32
ELEMENTS = {
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
    torch.float32: "f32",
    torch.int32: "i32",
    torch.int8: "i8",
    torch.uint8: "u8",
}
SCALARS = {"i32": "i", "i64": "q", "fp32": "f"}
SWIZZLES = (0, 32, 64, 128)  # by the value of CUDA's enumeration


class Card:
    """Runs kernels, and remembers the forms of instruction that they hold."""

    def __init__(self, capability, checks_races):
        self.device = Simulator(capability, seed=0 if checks_races else None)
        self.forms = set()
        self._loaded = {}  # by their PTX

    # Triton asks its driver these three things before it compiles.

    def get_current_target(self):
        return GPUTarget("cuda", self.device.capability, WARP)

    def get_current_device(self):
        """Triton keeps one target for each device, so each capability is a device of its own."""
        return self.device.capability

    def get_current_stream(self, device):
        return 0

    def run(self, kernel, *arguments, blocks=1, mends=(), **options):
        """`blocks` is a count or a grid. `options` are the kernel's constants and Triton's own, such as `num_warps`.

        Each of `mends` rewrites the PTX, where that breaks a rule of the manual which the simulator enforces.
        """
        grid = blocks if isinstance(blocks, tuple) else (blocks,)
        compiled = kernel.warmup(*arguments, grid=grid, **options)
        parameters = Parameters(self.device, compiled, arguments)
        text = compiled.asm["ptx"]
        for mend in mends:
            text = mend(text)
        self.forms |= forms_of(text, parameters.maps)

        variables = Variables(ptx.parse(text, compiled.name).variables)
        offsets, packed = tuple(variables.offsets), bytearray(variables.sizes["param"])
        for offset, value in zip(offsets, parameters.values, strict=True):
            packed[offset : offset + len(value)] = value

        # A kernel is loaded once, since it is a loaded kernel's second launch that shuffles the warps.
        metadata = compiled.metadata
        if text not in self._loaded:
            threads = WARP * metadata.num_warps
            code = Code(compiled.name, text, None, threads, metadata.shared, metadata.num_ctas, offsets, len(packed))
            self._loaded[text] = self.device.load(code)
        grid = (grid[0] * metadata.num_ctas, *grid[1:], 1, 1)[:3]
        self._loaded[text].launch(grid, bytes(packed), 0, list(parameters.spans.values()))


class Parameters:
    """What Triton's own launcher passes for these arguments."""

    def __init__(self, device, compiled, arguments):
        self.values = []
        self.maps = {}  # by the parameter's position
        self.spans = {}  # by address, since arguments may share a storage
        self._device = device
        self._layouts = iter(compiled.metadata.tensordesc_meta or ())

        for (name, kind), argument in zip(compiled.src.signature.items(), arguments):
            self._add(name, kind, argument)
        # Every kernel ends with two pointers to scratch memory, which no witness uses.
        self.values += [bytes(8), bytes(8)]

    def _add(self, name, kind, argument):
        if isinstance(kind, tuple):
            for part in zip(kind, argument):
                self._add(name, *part)
        elif kind.startswith("tensordesc"):
            self._add_descriptor(name, argument, next(self._layouts))
        elif kind.startswith("*"):
            self.values.append(struct.pack("Q", self._address(name, argument)))
        elif kind in SCALARS:
            self.values.append(struct.pack(SCALARS[kind], argument))
        else:  # Triton makes a constant of an integer that is 1, and passes nothing for it.
            assert kind == "constexpr", f"no witness has needed a parameter of type {kind}"

    def _address(self, name, tensor):
        storage = tensor.untyped_storage()
        self.spans[storage.data_ptr()] = Span(name, storage.data_ptr(), storage.nbytes(), writable=True)
        return tensor.data_ptr()

    def _add_descriptor(self, name, descriptor, layout):
        """The compiler has chosen the box and the swizzle. A tensor map lists dimensions innermost first."""
        tensor_map = TensorMap(
            dtype=ELEMENTS[descriptor.base.dtype],
            address=self._address(name, descriptor.base),
            extents=tuple(reversed(descriptor.shape)),
            strides=tuple(stride * layout["elem_size"] for stride in reversed(descriptor.strides[:-1])),
            box=tuple(reversed(layout["block_size"])),
            swizzle=SWIZZLES[layout["swizzle"]],
        )
        reach = sum((extent - 1) * stride for extent, stride in zip(tensor_map.extents[1:], tensor_map.strides))
        self.maps[len(self.values)] = MapMode(tensor_map.dtype, tensor_map.swizzle, ragged=reach >= 2**64)
        self.values.append(self._device.encode(tensor_map))
        self.values += [struct.pack("i", extent) for extent in descriptor.shape]
        self.values += [struct.pack("q", stride) for stride in descriptor.strides]
