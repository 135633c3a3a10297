"""The CUDA driver's rules for contexts, modules, streams and launches, with the simulator for cards."""

import ctypes
import functools
import itertools
import re
import struct
import threading
import weakref
from dataclasses import dataclass, field

import numpy as np
from cuda.bindings.driver import CUresult
from driver import blackwell_maps

from turnout.runtime.device import Code, Span, TensorMap
from turnout.sim import Simulator, ptx
from turnout.sim.loading.variables import Variables

# The numbers are cuda.h's, so that a wrong name in the runtime does not agree with itself here.
MULTIPROCESSORS, MAJOR, MINOR, SHARED_OPT_IN = 16, 75, 76, 97
MAX_DYNAMIC_SHARED, LARGE_CLUSTERS = 8, 14
CLUSTER_DIMENSION, PROGRAMMATIC_SERIALIZATION = 4, 6
RELAXED_CAPTURE = 2
ALIGNMENT = 256
DATA_TYPES = {0: "e4m3", 1: "i16", 2: "u32", 3: "i32", 5: "i64", 6: "f16", 7: "f32", 9: "bf16"}
SWIZZLES = (0, 32, 64, 128)

SHARED_LIMITS = {75: 65_536, 80: 166_912, 86: 101_376, 87: 166_912, 89: 101_376}
SHARED_LIMITS |= {90: 232_448, 100: 232_448, 120: 101_376, 121: 101_376}
BEFORE_INIT = ("cuInit", "cuDriverGetVersion", "cuGetErrorName", "cuGetErrorString")
DESCRIPTION = b"the stand-in refused"
ERROR_NAMES = {int(status): status.name.encode() for status in CUresult}


class Refusal(Exception):
    """Its argument is the status to return, less the prefix CUDA_ERROR_."""


def require(condition, status):
    if not condition:
        raise Refusal(status)


class Allocation:
    """Memory from cuMemAlloc, which is aligned and not zero. It answers as a torch storage does."""

    def __init__(self, size):
        padded = np.full(size + ALIGNMENT, 0xFF, np.uint8)
        self.bytes = padded[-padded.ctypes.data % ALIGNMENT :][:size]

    def data_ptr(self):
        return self.bytes.ctypes.data

    def nbytes(self):
        return self.bytes.size


@dataclass(eq=False)
class Card:
    """A device. Its handle stands for its primary context."""

    index: int
    simulator: Simulator
    memory: weakref.WeakSet = field(default_factory=weakref.WeakSet)  # torch storages: a freed one is out of bounds

    @property
    def is_blackwell(self):
        return self.simulator.capability >= 100

    def spans(self, parameters=()):
        """The memory that a launch with these parameters may touch."""
        return [Span("device memory", storage.data_ptr(), storage.nbytes(), True) for storage in self.memory]


@dataclass(eq=False)
class Stream:
    card: Card
    capture: list | None = None  # while it is capturing, the calls that a replay makes
    number: int = field(default_factory=itertools.count(1).__next__)

    def enqueue(self, work):
        if self.capture is None:
            work()
        else:
            self.capture.append(work)


@dataclass(eq=False)
class Module:
    card: Card
    kind: str  # "cubin" or "ptx"
    ptx: str

    @property
    def target(self):
        return re.search(r"^\.target (\w+)", self.ptx, re.MULTILINE)[1]


@dataclass(eq=False)
class Function:
    module: Module
    symbol: str
    shared_limit: int = 48 * 1024
    cluster_limit: int = 8

    @property
    def parameter_sizes(self):
        return _parameters(self.module.ptx, self.symbol)[1]


@dataclass
class Launch:
    module: Module
    stream: int
    blocks: int
    cluster: int
    parameters: list[bytes]
    dependent: bool
    threads: int
    shared_bytes: int


class Contexts(threading.local):
    def __init__(self):
        self.stack = []
        self.capture_mode = 0


class Driver:
    """It cannot run a cubin, so it runs the PTX that lies beside the same bytes in one of `bundles`."""

    def __init__(self, capabilities, bundles, kind_of_card=Card):
        self.cards = [kind_of_card(index, Simulator(capability)) for index, capability in enumerate(capabilities)]
        self.bundles = bundles
        self.contexts = Contexts()
        self.objects = {}
        self.initialised = False
        self.launches, self.allocations = [], []
        self.failures = {}  # function -> the status that it is to fail with
        self.refuses_cubins = False
        self.faults = []  # exceptions, which cannot cross the C call

    def __call__(self, name, *arguments):
        try:
            require(name not in self.failures, self.failures.get(name))
            require(self.initialised or name in BEFORE_INIT, "NOT_INITIALIZED")
            getattr(self, name)(*arguments)
        except Refusal as refusal:
            return int(getattr(CUresult, f"CUDA_ERROR_{refusal}"))
        except BaseException as fault:
            self.faults.append(fault)
            return int(CUresult.CUDA_ERROR_UNKNOWN)
        return 0

    def handle(self, thing):
        self.objects[id(thing)] = thing
        return id(thing)

    def current(self):
        require(self.contexts.stack, "INVALID_CONTEXT")
        return self.contexts.stack[-1]

    def stream(self, handle):
        stream = self.objects[handle] if handle else Stream(self.current())
        require(stream.card is self.current(), "INVALID_HANDLE")
        return stream

    def cuInit(self, flags):
        self.initialised = True

    def cuDriverGetVersion(self, version):
        version[0] = 13000

    def cuGetErrorName(self, status, text):
        text[0] = ERROR_NAMES[status]

    def cuGetErrorString(self, status, text):
        text[0] = DESCRIPTION

    def cuDeviceGet(self, device, index):
        require(0 <= index < len(self.cards), "INVALID_DEVICE")
        device[0] = index

    def cuDeviceGetAttribute(self, value, attribute, device):
        simulator = self.cards[device].simulator
        value[0] = {
            MULTIPROCESSORS: simulator.multiprocessors,
            MAJOR: simulator.capability // 10,
            MINOR: simulator.capability % 10,
            SHARED_OPT_IN: SHARED_LIMITS[simulator.capability],
        }[attribute]

    def cuDevicePrimaryCtxRetain(self, context, device):
        context[0] = self.handle(self.cards[device])

    def cuCtxGetCurrent(self, context):
        context[0] = self.handle(self.current()) if self.contexts.stack else None

    def cuCtxSetCurrent(self, context):
        self.contexts.stack[-1:] = [self.objects[context]] if context else []

    def cuCtxPushCurrent(self, context):
        self.contexts.stack.append(self.objects[context])

    def cuCtxPopCurrent(self, context):
        context[0] = self.handle(self.current())
        self.contexts.stack.pop()

    def cuStreamCreate(self, handle, flags):
        handle[0] = self.handle(Stream(self.current()))

    def cuStreamSynchronize(self, handle):
        require(self.stream(handle).capture is None, "STREAM_CAPTURE_UNSUPPORTED")

    def cuStreamGetId(self, handle, number):
        number[0] = self.stream(handle).number

    def cuStreamIsCapturing(self, handle, status):
        status[0] = self.stream(handle).capture is not None

    def cuThreadExchangeStreamCaptureMode(self, mode):
        mode[0], self.contexts.capture_mode = self.contexts.capture_mode, mode[0]

    def cuMemAlloc(self, address, size):
        capturing = any(isinstance(each, Stream) and each.capture is not None for each in self.objects.values())
        require(not capturing or self.contexts.capture_mode == RELAXED_CAPTURE, "STREAM_CAPTURE_UNSUPPORTED")
        memory = Allocation(size)
        self.allocations.append(memory)
        self.current().memory.add(memory)
        address[0] = memory.data_ptr()

    def cuMemFree(self, address):
        kept = [memory for memory in self.allocations if memory.data_ptr() != address]
        require(len(kept) < len(self.allocations), "INVALID_VALUE")
        self.allocations[:] = kept

    def on_card(self, address, size):
        spans = self.current().spans([address.to_bytes(8, "little")])
        require(any(span.address <= address <= span.address + span.size - size for span in spans), "INVALID_VALUE")
        return address

    def cuMemcpyHtoD(self, address, source, size):
        ctypes.memmove(self.on_card(address, size), source, size)

    def cuMemcpyDtoH(self, target, address, size):
        ctypes.memmove(target, self.on_card(address, size), size)

    def cuMemsetD8Async(self, address, value, size, stream):
        self.stream(stream).enqueue(functools.partial(ctypes.memset, self.on_card(address, size), value, size))

    def cuModuleLoadData(self, handle, image):
        card = self.current()
        if ctypes.string_at(image, 4) == b"\x7fELF":
            require(not self.refuses_cubins, "NO_BINARY_FOR_GPU")
            module = Module(card, "cubin", self.ptx_of(_read_elf(image)))
        else:
            module = Module(card, "ptx", ctypes.string_at(image).decode())
        target, capability = int(module.target[3:].rstrip("a")), card.simulator.capability
        require(target == capability if module.target.endswith("a") else target <= capability, "NO_BINARY_FOR_GPU")
        require(module.kind == "ptx" or target // 10 == capability // 10, "NO_BINARY_FOR_GPU")
        handle[0] = self.handle(module)

    def ptx_of(self, cubin):
        paths = (path for folder in self.bundles for path in folder.glob("*.cubin"))
        alike = (path for path in paths if path.stat().st_size == len(cubin))
        return next(path for path in alike if path.read_bytes() == cubin).with_suffix(".ptx").read_text()

    def cuModuleGetFunction(self, handle, module, symbol):
        function = Function(self.objects[module], symbol.decode())
        require(function.module.card is self.current(), "INVALID_HANDLE")
        require(f".entry {function.symbol}(" in function.module.ptx, "NOT_FOUND")
        handle[0] = self.handle(function)

    def cuFuncSetAttribute(self, function, attribute, value):
        if attribute == LARGE_CLUSTERS:
            self.objects[function].cluster_limit = 16 if value else 8
            return
        limit = SHARED_LIMITS[self.current().simulator.capability]
        require(attribute == MAX_DYNAMIC_SHARED and value <= limit, "INVALID_VALUE")
        self.objects[function].shared_limit = value

    def cuTensorMapEncodeTiled(
        self, result, dtype, rank, address, extents, strides, box, steps, interleave, swizzle, promotion, fill
    ):
        assert (steps[:rank], interleave, fill) == ([1] * rank, 0, 0), "the simulator has no such tensor map"
        arrays = map(tuple, (extents[:rank], strides[: rank - 1], box[:rank]))
        encoded = self.current().simulator.encode(TensorMap(DATA_TYPES[dtype], address, *arrays, SWIZZLES[swizzle]))
        encoded = blackwell_maps.from_driver(encoded) if self.current().is_blackwell else encoded
        ctypes.memmove(result, encoded, len(encoded))

    def cuLaunchKernelEx(self, config, handle, table, extra):
        config, function, card = config[0], self.objects[handle], self.current()
        module, stream, grid = function.module, self.stream(config.stream), tuple(config.grid)
        require(module.card is card, "INVALID_HANDLE")
        require(config.shared_bytes <= function.shared_limit and not extra, "INVALID_VALUE")
        attributes = {attribute.id: attribute.value[:3] for attribute in config.attributes[: config.count]}
        cluster, *flat = attributes.pop(CLUSTER_DIMENSION, (1, 1, 1))
        require(cluster <= function.cluster_limit, "INVALID_CLUSTER_SIZE")
        dependent = bool(attributes.pop(PROGRAMMATIC_SERIALIZATION, [0])[0])
        assert not attributes and flat == config.block[1:] == [1, 1], "the simulator has no such launch"

        values = [ctypes.string_at(table[n], size) for n, size in enumerate(function.parameter_sizes)]
        launch = Launch(
            module, config.stream or 0, grid[0], cluster, values, dependent, config.block[0], config.shared_bytes
        )
        self.start(launch, function.symbol, grid, stream)

    def start(self, launch, symbol, grid, stream):
        card, values = launch.module.card, launch.parameters
        offsets, _ = _parameters(launch.module.ptx, symbol)
        if card.is_blackwell:
            values = [blackwell_maps.for_simulator(value, card) for value in values]
        packed = b""
        for offset, value in zip(offsets, values):
            packed = packed.ljust(offset, b"\0") + value
        shape = (launch.threads, launch.shared_bytes, launch.cluster)
        code = Code(symbol, launch.module.ptx, None, *shape, offsets, len(packed), launch.dependent)
        kernel = _load(card.simulator, code)
        self.launches.append(launch)
        stream.enqueue(lambda: kernel.launch(grid, packed, 0, card.spans(values)))


def _read_elf(image):
    """An image comes with no length. It ends with its table of segments or of sections."""
    segments, sections, segment_size, segment_count, section_size, section_count = struct.unpack(
        "<32xQQ6xHHHH", ctypes.string_at(image, 62)
    )
    ends = (segments + segment_size * segment_count, sections + section_size * section_count)
    return ctypes.string_at(image, max(ends))


@functools.cache
def _parameters(text, symbol):
    variables = ptx.parse(text, symbol).variables
    return tuple(Variables(variables).offsets), [variable.size for variable in variables if variable.space == "param"]


_load = functools.cache(Simulator.load)
