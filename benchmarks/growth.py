"""Kernels that can be made as long as wanted, in the ways that real ones grow."""

from collections.abc import Callable
from typing import Annotated, Any

import turnout as tn

Matrix = Annotated[tn.In, tn.bf16, "m", 64]
Step = Callable[[Any, Any, Any, Any], None]


def _arithmetic(x: Any, query: Any, acc: Any, n: int) -> None:
    for power in range(4):
        acc.set(tn.where(acc > n, tn.exp(acc * power - acc.max(axis=1)), acc + n))


def _product(x: Any, query: Any, acc: Any, n: Any) -> None:
    block = tn.load(x.tiled(16)[n], "block")
    s = query @ block.T
    acc += tn.exp2(s - s.max(axis=1)).to(tn.bf16) @ block


def _loop(x: Any, query: Any, acc: Any, n: int) -> None:
    for j in tn.loop(n, tn.cdiv(x.shape[0], 16)):
        _product(x, query, acc, j)


STEPS: dict[str, Step] = {"unrolled arithmetic": _arithmetic, "unrolled products": _product, "loops": _loop}


def repeated(step: Step, count: int) -> tn.Kernel:
    @tn.kernel
    def long(x: Matrix, out: Annotated[tn.Out, tn.f32, "m", 64]) -> None:
        for (i,) in tn.tiles(tn.cdiv(x.shape[0], 64)):
            query, acc = tn.load(x.tiled(64)[i]), tn.var(tn.zeros((64, 64)))
            for n in range(count):
                step(x, query, acc, n)
            tn.store(out.tiled(64)[i], acc)

    return long
