"""The peer of `calls.blend`."""

import triton
import triton.language as tl


@triton.jit
def blend(x, y, out, count, a, b):  # type: ignore[no-untyped-def]  # Triton reads annotations as its own types.
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(out + at, a * tl.load(x + at, at < count) + b * tl.load(y + at, at < count), at < count)
