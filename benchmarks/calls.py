"""Measures the host's time for a warm call, beside a Triton launch with the same arguments and torch's cuDNN attention.

With no card, the driver is one that does no work and the tensors are the CPU's. That leaves out what both sides spend
in the real driver, and there is no cuDNN to compare with. Exits with 1 if a target is missed.
"""

import argparse
import ctypes
import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import torch
from torch.nn import attention, functional

import turnout as tn
from turnout import ops

ROUNDS, CALLS = 21, 500  # Fewer calls than a card's queue holds, so that none waits.
OURS, TRITON, CUDNN = "a kernel of three tensors and three scalars", "the same in Triton", "torch's cuDNN attention"
TARGETS = {OURS: (TRITON, 0.75), "flash_attn_func": (CUDNN, 1.0)}
Vector = Annotated[tn.In, tn.f32, "n"]


@tn.kernel
def blend(x: Vector, y: Vector, out: Annotated[tn.Out, tn.f32, "n"], count: tn.i32, a: tn.f32, b: tn.f32) -> None:
    for (i,) in tn.tiles(tn.cdiv(count, 1024)):
        tn.store(out.tiled(1024)[i], a * tn.load(x.tiled(1024)[i]) + b * tn.load(y.tiled(1024)[i]))


def _with_no_driver(folder: str) -> ctypes.c_long:
    """Has Turnout and Triton take CPU tensors for a card's. Returns the driver's count of launches."""
    from turnout.runtime import cuda, dispatch

    library, source = Path(folder, "libcuda.so.1"), Path(__file__).with_name("null_driver.c")
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, source], check=True)
    os.environ |= {"TRITON_LIBCUDA_PATH": folder, "TRITON_CACHE_DIR": folder}
    replacements: list[tuple[Any, str, Any]] = [
        (dispatch, "_card_of", lambda tensors: cuda.card(0)),
        (torch._C, "_cuda_getCurrentRawStream", int),
        (torch.cuda, "current_device", int),
        (torch.cuda, "get_device_capability", lambda device: (9, 0)),
        *((torch.cuda, name, lambda: True) for name in ("is_available", "is_initialized")),
    ]
    for owner, name, replacement in replacements:
        setattr(owner, name, replacement)
    return ctypes.c_long.in_dll(ctypes.CDLL(str(library)), "launches")


def _calls(device: str) -> dict[str, Callable[[], Any]]:
    def halves(*shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=torch.bfloat16, device=device)

    x, y, out = (torch.zeros(1024, device=device) for _ in range(3))
    q, k, v = (halves(1, 128, 2, 128) for _ in range(3))
    a, b = halves(128, 64), halves(128, 64).T
    calls: dict[str, Callable[[], Any]] = {
        OURS: lambda: blend(x, y, out, 1024, 0.5, 2.0),
        "flash_attn_func": lambda: ops.flash_attn_func(q, k, v, causal=True),
        "matmul": lambda: ops.matmul(a, b),
    }
    if importlib.util.find_spec("triton"):
        from triton_blend import blend as peer

        calls[TRITON] = lambda: peer[(1,)](x, y, out, 1024, 0.5, 2.0)
    if device == "cuda":
        query, key, value = (each.transpose(1, 2) for each in (q, k, v))
        calls[CUDNN] = lambda: functional.scaled_dot_product_attention(query, key, value, is_causal=True)
    return calls


def _microseconds(call: Callable[[], Any], settle: Callable[[], Any]) -> float:
    settle()
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - start) / CALLS * 1e6


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    on_card = torch.cuda.is_available()
    print(torch.cuda.get_device_name() if on_card else "No card: a driver that does no work, and CPU tensors")
    with tempfile.TemporaryDirectory() as folder, attention.sdpa_kernel(attention.SDPBackend.CUDNN_ATTENTION):
        launches = None if on_card else _with_no_driver(folder)
        calls = _calls("cuda" if on_card else "cpu")
        settle = torch.cuda.synchronize if on_card else lambda: None
        rounds = [[_microseconds(call, settle) for call in calls.values()] for _ in range(ROUNDS)]
    assert launches is None or launches.value == ROUNDS * CALLS * len(calls), "a call launched nothing"
    times = dict(zip(calls, map(statistics.median, zip(*rounds))))
    missed = False
    for name, took in times.items():
        peer, target = TARGETS.get(name, ("", 0.0))
        verdict = ""
        if peer in times:
            ratio = took / times[peer]
            verdict = f": {ratio:.2f} of {peer}, for a target of {target}"
            missed |= ratio > target
        print(f"{took:5.1f} µs  {name}{verdict}")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
