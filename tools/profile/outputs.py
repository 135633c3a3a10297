"""Which launches run in full under the profiler, and what the outputs of the others hold."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache

import numpy as np

from turnout.dsl.dtypes import DType
from turnout.dsl.interpreter import Array
from turnout.dsl.ir import statements as ir
from turnout.tools.profile.survey.steering import steering, tensors_read

QUICK = 2e8  # an effort: about a second of the reference interpreter
_MOST_NARROW_INTEGERS = 1 << 24  # A larger tensor of them is a mask of dropout, or quantised weights.
_PERIOD = 1_000_003  # a prime, so that no two rows of a tensor get the same numbers


def may_steer(launch: ir.Tiles, later: Sequence[ir.Tiles], tensors: Mapping[str, Array]) -> bool:
    """Whether its results steer a later launch of the call, or are integers that a later call may be steered by."""
    written = ir.stored_tensors(launch.body)
    steered_by = {name for other in later for name in tensors_read(steering(other.body, with_coordinates=True))}
    if any(tensor.name in steered_by and tensors[tensor.name].size for tensor in written):
        return True
    if ir.each(ir.Matmul, launch.body):  # Its integers are sums of products, or flags.
        return False
    flags = {signal.access.tensor for signal in ir.each(ir.Signal, launch.body)}
    integers = [(tensor.dtype, tensors[tensor.name].size) for tensor in written - flags if tensor.dtype.kind == "int"]
    return any(size and (dtype.bits >= 32 or size <= _MOST_NARROW_INTEGERS) for dtype, size in integers)


def fill(outputs: Iterable[tuple[Array, DType]]) -> None:
    """Floats from 0 to 1 can be probabilities, scales or scores, so a script goes on as it would with real ones."""
    for array, dtype in outputs:
        if dtype.kind != "float":
            array[...] = 0
            continue
        bits = array.view(f"u{dtype.bytes}")  # NumPy copies these far faster than its added types.
        in_memory_order = bits.transpose(np.argsort(bits.strides)[::-1])
        noise = _noise(dtype).view(bits.dtype)
        if not in_memory_order.flags.c_contiguous:
            bits[...] = np.resize(noise, bits.shape)
            continue
        flat = in_memory_order.reshape(-1)
        for start in range(0, flat.size, _PERIOD):
            flat[start : start + _PERIOD] = noise[: flat.size - start]


@cache
def _noise(dtype: DType) -> Array:
    return np.random.default_rng(0).random(_PERIOD, np.float32).astype(dtype.numpy)
