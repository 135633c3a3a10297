"""What a random number is: Philox 4x32-10, after Salmon, Moraes, Dror and Shaw (SC 2011), in NumPy."""

from typing import Any

import numpy as np

from turnout.dsl.dtypes import DType

Array = np.ndarray[Any, Any]

CALL_BYTES = 16  # what one call gives
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_LOW = 0xFFFF_FFFF


def stream(seed: int, counters: Array, dtype: DType) -> Array:
    """The elements at `counters` of a seed's stream of bits. Both are read as unsigned numbers of 64 bits."""
    calls, places = np.divmod(counters.astype(np.int64).reshape(-1).view(np.uint64), CALL_BYTES // dtype.bytes)
    a, b, c, d = calls & _LOW, calls >> 32, calls * 0, calls * 0
    for n in range(10):
        keys = [(part + n * step) & _LOW for part, step in zip((seed, seed >> 32), _KEY_STEPS)]
        first, second = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]
        a, b, c, d = second >> 32 ^ b ^ keys[0], second & _LOW, first >> 32 ^ d ^ keys[1], first & _LOW
    elements = np.stack([a, b, c, d], axis=1).astype(np.uint32).view(dtype.numpy)
    picked: Array = elements[np.arange(len(places)), places].reshape(counters.shape)
    return picked
