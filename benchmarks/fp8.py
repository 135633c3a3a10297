"""Measures the error of long FP8 sums against float64, with and without additions into f32.

With no card it runs on the simulator, which sums as Hopper does. Exits with 1 if a default schedule misses the target.
"""

import argparse
import os
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated
from unittest import mock

import torch

import turnout as tn
from turnout import ops
from turnout.lowering import pipeline
from turnout.lowering.passes.promote_sums import promote_sums

LENGTH, TARGET = 131072, 0.01
FP8 = torch.float8_e4m3fn
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@tn.kernel(schedule=tn.Schedule(tile=(64, 32, 128), depth=4))
def product(
    plan: tn.Schedule,
    a: Annotated[tn.In, tn.e4m3, 64, "k"],
    b: Annotated[tn.In, tn.e4m3, 32, "k"],
    c: Annotated[tn.Out, tn.f32, 64, 32],
) -> None:
    m, n, k = plan.tile
    for _ in tn.tiles(1):
        acc = tn.var(tn.zeros((m, n)))
        for j in tn.loop(tn.cdiv(a.shape[1], k)):
            acc += tn.load(a.tiled(m, k)[0, j]) @ tn.load(b.tiled(n, k)[0, j]).T
        tn.store(c, acc)


def _error(got: torch.Tensor, want: torch.Tensor) -> float:
    return float((got.double() - want).norm() / want.norm())


def _of_product() -> float:
    a, b = ((2 * torch.rand(rows, LENGTH, device=DEVICE)).to(FP8) for rows in (64, 32))
    product(a, b, c := torch.empty(64, 32, device=DEVICE))
    return _error(c, a.double() @ b.double().T)


def _of_attention(d: int) -> float:
    q, k, v = (torch.randn(length, d, device=DEVICE) for length in (16, LENGTH, LENGTH))
    q, k, v = q.to(FP8), k.to(FP8), (v + 1).to(FP8)
    out = ops.flash_attn_func(q[None, :, None], k[None, :, None], v[None, :, None])
    return _error(out[0, :, 0], (q.double() @ k.double().T * d**-0.5).softmax(-1) @ v.double())


def _without_promotion(measure: Callable[[], float]) -> float:
    """A tuning file may not turn the additions off, so this takes their pass out of the compiler.

    Its effect is that of `promote_every=0`. An empty tuning file makes each kernel compile again.
    """
    passes = tuple(step for step in pipeline.PASSES if step is not promote_sums)
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "tuning.json")).write_text('{"kind": "turnout tuning", "format": 1, "entries": []}')
        settings = {"TURNOUT_TUNING": str(file), "TURNOUT_BUNDLE": ""}
        with mock.patch.dict(os.environ, settings), mock.patch.object(pipeline, "PASSES", passes):
            return measure()


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    warnings.filterwarnings("ignore", "Turnout runs CPU tensors")
    print(torch.cuda.get_device_name() if DEVICE == "cuda" else "No card: the simulator")
    measures: dict[str, Callable[[], float]] = {"acc += a @ b": _of_product}
    measures |= {f"attention {d}": partial(_of_attention, d) for d in (64, 96, 128, 192, 256)}
    missed = False
    for name, measure in measures.items():
        torch.manual_seed(0)
        error, unpromoted = measure(), _without_promotion(measure)
        print(f"{name:<14} {error:.2%}, and {unpromoted:.1%} with promote_every=0", flush=True)
        missed |= not error < TARGET
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
