"""A pipeline's mbarriers. `count` is how many slots a role has been through, which gives the slot and its phase."""

from typing import Any

import cutlass.cute as cute
from cutlass import Int32, Int64

from turnout.lowering.emit.device.memory import SMEM
from turnout.lowering.emit.device.scalars import udiv, umod


def barriers(address: Int32) -> cute.Pointer:
    """A pipeline's mbarriers: a full one for each slot, then an empty one for each."""
    return cute.make_ptr(Int64, address, SMEM, assumed_align=8)


def init_pipeline(pipeline: cute.Pointer, depth: int, writers: int, readers: int) -> None:
    for slot in range(depth):
        cute.arch.mbarrier_init(pipeline + slot, writers)
        cute.arch.mbarrier_init(pipeline + depth + slot, readers)


def await_empty(pipeline: cute.Pointer, depth: int, count: Int32) -> None:
    """The phase starts inverted, so that the first round does not wait."""
    cute.arch.mbarrier_wait(pipeline + depth + umod(count, depth), (udiv(count, depth) & 1) ^ 1)


def expect_bytes(pipeline: cute.Pointer, depth: int, count: Int32, size: int) -> None:
    cute.arch.mbarrier_arrive_and_expect_tx(pipeline + umod(count, depth), size)


def publish(pipeline: cute.Pointer, depth: int, count: Int32) -> None:
    cute.arch.mbarrier_arrive(pipeline + umod(count, depth))


def publish_copies(pipeline: cute.Pointer, depth: int, count: Int32) -> None:
    """Arrives once this thread's copies have landed."""
    cute.arch.cp_async_mbarrier_arrive_noinc(pipeline + umod(count, depth))


def await_full(pipeline: cute.Pointer, depth: int, count: Int32) -> None:
    cute.arch.inline_ptx(
        "{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [{$r0}], {$r1}; @!done bra AGAIN; }",
        read_only_args=[(pipeline + umod(count, depth)).toint(), udiv(count, depth) & 1],
    )


def release(pipeline: cute.Pointer, depth: int, count: Int32, rank: Any = None) -> None:
    """Arrives on a slot's empty barrier: this block's, or that of the block of the cluster with this rank."""
    cute.arch.mbarrier_arrive(pipeline + depth + umod(count, depth), rank)


def item_slot(pipeline: cute.Pointer, depth: int, count: Int32) -> cute.Tensor:
    """The tile scheduler's slots follow its barriers."""
    return cute.make_tensor(cute.recast_ptr(pipeline + 2 * depth + umod(count, depth), dtype=Int32), 1)


def post_item(pipeline: cute.Pointer, depth: int, count: Int32, item: Int32) -> None:
    item_slot(pipeline, depth, count)[0] = item


def read_item(pipeline: cute.Pointer, depth: int, count: Int32) -> Int32:
    return cute.arch.make_warp_uniform(item_slot(pipeline, depth, count)[0])


def draw_item(counter: Int64, total: Int32) -> Int32:
    """A launch draws once for each item, so the counter wraps back to zero. The first items need no drawing."""
    code = "atom.global.inc.u32 {$w0}, [{$r0}], {$r1};"
    drawn = cute.arch.inline_ptx(code, write_only_types=[Int32], read_only_args=[counter, total - 1])
    return drawn + cute.arch.grid_dim()[0]
