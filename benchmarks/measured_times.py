"""Holds the profiler's bounds against measured times. It needs no card, and exits with 1 if a bound passes one.

The rates are those of the hand-written schedules that ours follow, or of cuBLAS and cuDNN where those were faster.
They are in TFLOP/s, in bf16, from one H100 80GB HBM3; docs/performance.md has the method.
"""

import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch

from turnout import ops
from turnout.tools.profile import profiling

TOKENS, CHANNELS, LENGTHS = 16384, 2048, (1024, 4096, 16384)

GEMMS = {
    (2048, 2048, 2048): 595,
    (4096, 4096, 4096): 779,
    (8192, 8192, 8192): 803,
    (8192, 14336, 4096): 797,
    (8192, 4096, 14336): 815,
}
# By head size and whether it is causal, at each of the lengths.
FORWARD = {
    (64, False): (438, 547, 589),
    (64, True): (339, 474, 569),
    (128, False): (616, 719, 742),
    (128, True): (443, 673, 739),
    (256, False): (681, 794, 819),
    (256, True): (477, 690, 756),
}
BACKWARD = {(128, False): (448, 597, 575), (128, True): (308, 510, 614)}
FORWARD_SM80 = {
    (64, False): (338, 362, 368),
    (64, True): (256, 330, 356),
    (128, False): (369, 399, 405),
    (128, True): (280, 348, 380),
}
COPY_TB_PER_S = 3.0


class Measured(NamedTuple):
    family: str
    title: str
    microseconds: float
    call: Callable[[], object]
    kernel: str = ""  # whose launches count, if not all


def _zeros(*shape: int) -> torch.Tensor:
    return torch.zeros(shape, dtype=torch.bfloat16)


def _gemm(m: int, n: int, k: int) -> None:
    ops.matmul(_zeros(m, k), _zeros(n, k).T)


def _attention(d: int, causal: bool, length: int, arch: str, backward: bool) -> None:
    q, k, v = (_zeros(TOKENS // length, length, CHANNELS // d, d).requires_grad_(backward) for _ in range(3))
    with mock.patch.dict(os.environ, TURNOUT_ARCH=arch):
        out = ops.flash_attn_func(q, k, v, causal=causal)
        if backward:
            out.backward(torch.zeros_like(out))


def measured() -> Iterator[Measured]:
    for (m, n, k), rate in GEMMS.items():
        yield Measured("GEMM", f"{m}x{n}x{k}", 2 * m * n * k / rate / 1e6, partial(_gemm, m, n, k))
    for family, table in (("forward", FORWARD), ("backward", BACKWARD), ("forward, sm80 code", FORWARD_SM80)):
        backward = table is BACKWARD
        for (d, causal), rates in table.items():
            for length, rate in zip(LENGTHS, rates):
                operations = (10 if backward else 4) * TOKENS * CHANNELS * length / (2 if causal else 1)
                call = partial(_attention, d, causal, length, "80" if table is FORWARD_SM80 else "90", backward)
                title = f"d={d} {'causal' if causal else 'none'} {length}"
                yield Measured(family, title, operations / rate / 1e6, call, "attention_backward" * backward)
    rows = partial(_zeros, 1 << 18, 1024)
    yield Measured("rows", "softmax of 1024", 2 * 2**29 / COPY_TB_PER_S / 1e6, lambda: ops.softmax(rows()))


def bound_of(case: Measured) -> float:
    with profiling("h100", lines=False) as launches:
        case.call()
    return sum(launch.bound_us for launch in launches if launch.kernel.startswith(case.kernel))


def main() -> int:
    shares: dict[str, list[float]] = {}
    for case in measured():
        bound = bound_of(case)
        shares.setdefault(case.family, []).append(bound / case.microseconds)
        print(f"{case.family:<19} {case.title:<20} {bound:8.1f} us of {case.microseconds:8.1f}", flush=True)
    for family, found in shares.items():
        print(f"{family}: {len(found)} bounds, from {min(found):.2f} to {max(found):.2f} of the measured time")
    return int(any(share > 1 for found in shares.values() for share in found))


if __name__ == "__main__":
    sys.exit(main())
