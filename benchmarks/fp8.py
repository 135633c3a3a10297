"""Measures the error of long FP8 sums against float64, with and without additions into f32.

With no card it runs on the simulator, which sums as the card of TURNOUT_ARCH does: 89, 90 or 120.
Exits with 1 if a default schedule misses the target.
"""

import argparse
import dataclasses
import inspect
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import torch

import turnout as tn
from turnout._kernel import definition_of
from turnout.kernels.attention import attention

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


def _of_product(kernel: tn.Kernel) -> float:
    a, b = ((2 * torch.rand(rows, LENGTH, device=DEVICE)).to(FP8) for rows in (64, 32))
    c = torch.empty(64, 32, device=DEVICE)
    kernel(a, b, c)
    return _error(c, a.double() @ b.double().T)


def _of_attention(d: int, kernel: tn.Kernel) -> float:
    q, k, v = (torch.randn(length, d, device=DEVICE) for length in (16, LENGTH, LENGTH))
    q, k, v = q.to(FP8), k.to(FP8), (v + 1).to(FP8)
    out, lse = torch.empty(1, 16, 1, d, dtype=torch.bfloat16, device=DEVICE), torch.empty(1, 1, 16, device=DEVICE)
    kernel(q[None, :, None], k[None, :, None], v[None, :, None], out, lse, d**-0.5)
    return _error(out[0, :, 0], (q.double() @ k.double().T * d**-0.5).softmax(-1) @ v.double())


def _without_promotion(kernel: tn.Kernel) -> tn.Kernel:
    """The same function under its own schedule, but with `promote_every=0`. A tuning file may not set that."""
    definition = definition_of(kernel)
    assert definition is not None

    def schedule(arch: tn.Arch, **choice: Any) -> tn.Schedule:
        own = definition.schedule
        plan = own(arch=arch, **choice) if callable(own) else own
        return dataclasses.replace(plan, promote_every=0)

    # A schedule is given the axes that its signature names.
    names = ("arch", *definition.signature.axes)
    parameters = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
    schedule.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return tn.kernel(schedule=schedule)(definition.function)


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    warnings.filterwarnings("ignore", "Turnout runs CPU tensors")
    print(torch.cuda.get_device_name() if DEVICE == "cuda" else "No card: the simulator")
    measures: dict[str, tuple[Callable[[tn.Kernel], float], tn.Kernel]] = {"acc += a @ b": (_of_product, product)}
    measures |= {f"attention {d}": (partial(_of_attention, d), attention) for d in (64, 96, 128, 192, 256)}
    missed = False
    for name, (measure, kernel) in measures.items():
        torch.manual_seed(0)
        error, unpromoted = measure(kernel), measure(_without_promotion(kernel))
        print(f"{name:<14} {error:.2%}, and {unpromoted:.1%} with promote_every=0", flush=True)
        missed |= not error < TARGET
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
