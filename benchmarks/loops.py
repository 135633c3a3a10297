"""Counts the main loops of GEMM and attention beside Triton's, for sm90 and sm80. It needs no GPU.

A count is of the instructions that all of a block's threads issue, for each 1,024 multiply-adds. Triton's is the best
of several warps and stages at our tile, or at the powers of two below it. Exits with 1 if ours is the larger.
"""

import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import triton
import triton_peers
from counting import Count, NoCard, count_products

import turnout as tn
from turnout.dsl.arch import Branch
from turnout.kernels.attention import attention
from turnout.kernels.attention.backward import attention_backward
from turnout.kernels.gemm import gemm
from turnout.lowering.driver.build import lower_variant
from turnout.lowering.reports.main_loops import disassembled
from turnout.lowering.targets.limits import WARP
from turnout.tools.bench.gallery.triton.operands import operand
from turnout.tools.cli.measured import variants

LENGTH = 4096
Arguments = Callable[[tuple[int, ...], int, bool], tuple[Any, ...]]
"""Of a peer, from the tile, the head size and whether it may use TMA."""


def _empty(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")  # Triton specialises on sizes, and reads no element.


def _of_gemm(tile: tuple[int, ...], _: int, tma: bool) -> tuple[Any, ...]:
    (bm, bn, bk), matrix = tile, _empty(LENGTH, LENGTH)
    return operand(matrix, bm, bk, tma), operand(matrix, bn, bk, tma), matrix, LENGTH, *tile, tma


def _of_forward(tile: tuple[int, ...], d: int, tma: bool) -> tuple[Any, ...]:
    (bm, bn), matrix = tile, _empty(LENGTH, d)
    return *(operand(matrix, rows, d, tma) for rows in (bm, bn, bn)), matrix, LENGTH, 0.1, bm, bn, d, tma


def _of_backward(tile: tuple[int, ...], d: int, tma: bool) -> tuple[Any, ...]:
    (bn, bm), matrix, vector = tile, _empty(LENGTH, d), _empty(LENGTH, dtype=torch.float32)
    inputs = [operand(matrix, rows, d, tma) for rows in (bm, bn, bn, bm)]
    dq = operand(_empty(LENGTH, d, dtype=torch.float32), bm, d, tma)
    return *inputs, dq, vector, vector, matrix, matrix, LENGTH, 0.1, bm, bn, d, tma


class Pair(NamedTuple):
    kernel: tn.Kernel
    axes: dict[str, Any]
    peer: Any
    arguments: Arguments


PAIRS = [
    Pair(gemm, {"a_major": "k", "b_major": "k", "size": "large"}, triton_peers.gemm, _of_gemm),
    *(Pair(attention, {"head_dim": d}, triton_peers.forward, _of_forward) for d in (64, 128, 256)),
    *(Pair(attention_backward, {"head_dim": d}, triton_peers.backward, _of_backward) for d in (64, 128)),
]


def ours(pair: Pair, branch: Branch) -> tuple[Count, tuple[int, ...]]:
    """With its tile."""
    (program, choice), *_ = variants(pair.kernel, [pair.axes | {"dtype": "bf16"}], [branch])
    lowered = lower_variant(program, choice)
    number, launch = next((n, launch) for n, (launch, _) in enumerate(lowered.launches) if launch.mma_atoms)
    code = disassembled(lowered.compile().files[number]["cubin"])
    return count_products(code, launch.schedule.threads // WARP, bool(launch.pipelines)), launch.schedule.tile


def tritons(pair: Pair, branch: Branch, tile: tuple[int, ...]) -> Iterator[Count]:
    """One for each configuration that fits the card's shared memory."""
    triton.runtime.driver.set_active(NoCard(branch))
    tile = tuple(1 << size.bit_length() - 1 for size in tile)
    arguments = pair.arguments(tile, pair.axes.get("head_dim", 0), branch.has("tma"))
    for warps, stages in itertools.product((4, 8), (2, 3)):
        compiled = pair.peer.warmup(*arguments, grid=(1,), num_warps=warps, num_stages=stages)
        if compiled.metadata.shared <= branch.cards.shared_bytes:
            count = count_products(disassembled(compiled.asm["cubin"]), warps, has_producer=False)
            yield count._replace(note=f", {stages} stages")


def main() -> int:
    is_longer = False
    for branch, pair in itertools.product((Branch.sm90, Branch.sm80), PAIRS):
        our, tile = ours(pair, branch)
        best = min(tritons(pair, branch, tile), key=lambda count: count.each)
        is_longer |= our.each > best.each
        title = f"{pair.kernel.__name__} {pair.axes.get('head_dim', '')} {branch} {'x'.join(map(str, tile))}"
        print(f"{title:<36} {our}  Triton {best}  {'LONGER' if our.each > best.each else 'ok'}", flush=True)
    return int(is_longer)


if __name__ == "__main__":
    sys.exit(main())
