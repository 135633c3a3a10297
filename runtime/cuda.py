"""A CUDA card, through the driver API. Work goes to the tensor's device, on torch's current stream if it has one."""

import ctypes
import sys
import threading
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from cuda.bindings import driver

from turnout.dsl.arch import own_branch
from turnout.dsl.dtypes import DTYPES
from turnout.dsl.errors import DeviceError
from turnout.runtime.device import (
    LARGE_TENSOR_BIT,
    SMALL_TENSOR_BYTES,
    SWIZZLES,
    TENSOR_MAP_BYTES,
    Code,
    Encoder,
    Span,
    TensorMap,
)

PORTABLE_CLUSTER = 8
KEPT_WORKSPACES = 1024  # They are never freed, and a program may make streams without end.


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status:
        raise _failure(function, status)
    return results[0] if results else None


def _failure(function: Callable[..., Any], status: Any) -> DeviceError:
    meaning = driver.cuGetErrorString(status)[1] or b"it gave no description"
    return DeviceError(f"the CUDA driver's {function.__name__} failed with {status.name}: {meaning.decode()}")


def _torch() -> Any:
    """Torch, if it is using CUDA."""
    torch = sys.modules.get("torch")
    return torch if torch and torch.cuda.is_initialized() else None


class Card:
    """Both the `Device` and the `LaunchContext` for one GPU."""

    def __init__(self, index: int) -> None:
        _call(driver.cuInit, 0)
        self.index = index
        self.device = self
        self.torch_device = f"cuda:{index}"
        self._handle = _call(driver.cuDeviceGet, index)
        self._context = _call(driver.cuDevicePrimaryCtxRetain, self._handle)  # the one that torch uses
        self.context_number = int(self._context)
        self._workspaces: dict[tuple[int, int], tuple[int, Any]] = {}  # by stream and size
        self._functions: dict[tuple[bytes | None, str, int], Any] = {}
        self.capability = 10 * self._ask("COMPUTE_CAPABILITY_MAJOR") + self._ask("COMPUTE_CAPABILITY_MINOR")
        self.multiprocessors = self._ask("MULTIPROCESSOR_COUNT")
        self.shared_limit = self._ask("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")  # bytes, for one block
        branch = own_branch(self.capability)
        self._has_small_map_erratum = branch is not None and branch.cards.small_map_erratum

    def _ask(self, name: str) -> int:
        attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(_call(driver.cuDeviceGetAttribute, attribute, self._handle))

    def is_current(self) -> bool:
        status, context = driver.cuCtxGetCurrent()
        return not status and int(context) == self.context_number

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls the driver in this card's context, and leaves the thread's own as it was."""
        if self.is_current():
            return _call(function, *arguments)
        _call(driver.cuCtxPushCurrent, self._context)
        try:
            return _call(function, *arguments)
        finally:
            _call(driver.cuCtxPopCurrent)

    def stream(self) -> int:
        if torch := _torch():  # It stays so. torch.cuda.current_stream() costs more than a launch.
            self.stream = partial(torch._C._cuda_getCurrentRawStream, self.index)  # type: ignore[method-assign]
            return self.stream()  # type: ignore[no-any-return]
        return 0

    def is_capturing(self, stream: int) -> bool:
        """The default stream never is."""
        return bool(stream and self.call(driver.cuStreamIsCapturing, stream))

    def workspace(self, size: int, stream: int) -> tuple[int, Any]:
        """A stream runs one launch at a time, and each leaves its workspace zero, so a stream can keep its own."""
        owner = 0
        if stream:
            if self.is_capturing(stream):  # A graph may be replayed on any stream.
                return self._passing_zeros(size)
            # The handle of a destroyed stream may be given out again while its work still runs. Its id never is.
            owner = 1 + int(self.call(driver.cuStreamGetId, stream))
        if kept := self._workspaces.get((owner, size)):
            return kept
        if stream and len(self._workspaces) >= KEPT_WORKSPACES:
            return self._passing_zeros(size)
        return self._workspaces.setdefault((owner, size), (self._lasting_zeros(size, stream), None))

    def _passing_zeros(self, size: int) -> tuple[int, Any]:
        """For one call. Only torch gives us streams other than the default one, so it is there."""
        torch = sys.modules["torch"]
        tensor = torch.zeros(size, dtype=torch.uint8, device=self.torch_device)
        return tensor.data_ptr(), tensor

    def _lasting_zeros(self, size: int, stream: int) -> int:
        """From the driver, since torch may be drawing on a graph's pool, of which nothing may be kept."""
        # While any thread captures, only a thread in the relaxed mode may allocate.
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        earlier = self.call(driver.cuThreadExchangeStreamCaptureMode, mode)
        try:
            address = self.call(driver.cuMemAlloc, size)
        finally:
            self.call(driver.cuThreadExchangeStreamCaptureMode, earlier)
        self.call(driver.cuMemsetD8Async, address, 0, size, stream)
        return int(address)

    def load(self, code: Code) -> "_Function":
        if code.shared_bytes > self.shared_limit:
            raise DeviceError(
                f"{code.symbol} needs {code.shared_bytes:,} bytes of shared memory; this card has {self.shared_limit:,}"
            )
        # A CUDA graph may hold a module, so none is ever unloaded. A kernel that is traced again reuses its own.
        key = (code.cubin, code.ptx, code.shared_bytes)
        if key not in self._functions:
            self._functions[key] = self._entry_point(code)
        function = self._functions[key]
        dynamic = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self.call(driver.cuFuncSetAttribute, function, dynamic, code.shared_bytes)
        if code.cluster > PORTABLE_CLUSTER:
            larger = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
            self.call(driver.cuFuncSetAttribute, function, larger, 1)
        return _Function(self, function, code)

    def _entry_point(self, code: Code) -> Any:
        """From the cubin. A driver may refuse one for a card of the same family, and then it compiles the PTX."""
        refused = ""
        if code.cubin:
            try:
                return self._function_in(code.cubin, code.symbol)
            except DeviceError as error:
                refused = f" Before that, with its cubin, {error}"
        try:
            return self._function_in(code.ptx.encode() + b"\0", code.symbol)
        except DeviceError as error:
            raise DeviceError(f"cannot load {code.symbol}: with its PTX, {error}.{refused}") from None

    def _function_in(self, image: bytes, symbol: str) -> Any:
        module = self.call(driver.cuModuleLoadData, image)
        return self.call(driver.cuModuleGetFunction, module, symbol.encode())

    def encode(self, tensor_map: TensorMap) -> bytes:
        rank = len(tensor_map.extents)
        encoded = self.call(
            driver.cuTensorMapEncodeTiled,
            getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{DTYPES[tensor_map.dtype].tma}"),
            rank,
            tensor_map.address,
            [driver.cuuint64_t(extent) for extent in tensor_map.extents],
            [driver.cuuint64_t(stride) for stride in tensor_map.strides],
            [driver.cuuint32_t(size) for size in tensor_map.box],
            [driver.cuuint32_t(1)] * rank,
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{SWIZZLES[tensor_map.swizzle]}"),
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        return ctypes.string_at(encoded.getPtr(), TENSOR_MAP_BYTES)

    def encoder_for(self, tensor_bytes: int, encode: Encoder) -> Encoder:
        """On Blackwell, a map that has bit 85 set faults now and then if less than 128 KB lies behind it.

        Drivers up to CUDA 13.3 at least may set it for a small tensor that is not dense, and NVIDIA's remedy is to
        clear it (release notes of driver 595.71.05). The tensor's real size decides, since a map whose boxes stop at
        run time claims 2^30 rows. A corrected driver leaves the bit clear too, so its version is not asked.
        """
        if self._has_small_map_erratum and tensor_bytes < SMALL_TENSOR_BYTES:
            return lambda tensor_map: _without_bit(encode(tensor_map), LARGE_TENSOR_BIT)
        return encode


def _without_bit(encoded: bytes, bit: int) -> bytes:
    changed = bytearray(encoded)
    changed[bit // 8] &= ~(1 << bit % 8)
    return bytes(changed)


def _launch_attributes(code: Code) -> list[Any]:
    attributes = []
    if code.cluster > 1:  # The cubin does not record it.
        shape = driver.CUlaunchAttribute()
        shape.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        shape.value.clusterDim.x, shape.value.clusterDim.y, shape.value.clusterDim.z = code.cluster, 1, 1
        attributes.append(shape)
    if code.dependent:
        early_start = driver.CUlaunchAttribute()
        early_start.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early_start.value.programmaticStreamSerializationAllowed = 1
        attributes.append(early_start)
    return attributes


class _Function:
    """Passes parameters as a table of pointers into one reused buffer, since a cubin may pad them its own way."""

    def __init__(self, card: Card, handle: Any, code: Code) -> None:
        self.card, self.handle = card, handle
        self.lock = threading.Lock()
        self.buffer = ctypes.create_string_buffer(code.parameter_bytes)
        self.table = (ctypes.c_void_p * len(code.offsets))(*(ctypes.addressof(self.buffer) + at for at in code.offsets))
        self.table_address = ctypes.addressof(self.table)
        self.grid, self.stream = (0, 0, 0), -1  # as `config` has them. Setting them costs more than comparing them.
        self.config = config = driver.CUlaunchConfig()
        config.blockDimX, config.blockDimY, config.blockDimZ = code.threads, 1, 1
        config.sharedMemBytes = code.shared_bytes
        if attributes := _launch_attributes(code):
            config.attrs, config.numAttrs = attributes, len(attributes)

    def launch(self, grid: tuple[int, int, int], parameters: bytes, stream: int, memory: Sequence[Span]) -> None:
        with self.lock:
            self.buffer.raw = parameters
            config = self.config
            if grid != self.grid or stream != self.stream:
                config.gridDimX, config.gridDimY, config.gridDimZ = grid
                config.hStream = stream
                self.grid, self.stream = grid, stream
            # This is `card.call`, written out for the usual case, as every warm call comes through here.
            status, context = driver.cuCtxGetCurrent()
            if status or int(context) != self.card.context_number:
                self.card.call(driver.cuLaunchKernelEx, config, self.handle, self.table_address, 0)
            elif status := driver.cuLaunchKernelEx(config, self.handle, self.table_address, 0)[0]:
                raise _failure(driver.cuLaunchKernelEx, status)


card = cache(Card)
