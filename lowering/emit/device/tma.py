"""TMA's loads and stores of one box. Coordinates run innermost first."""

from collections.abc import Sequence
from typing import Any

import cutlass.cute as cute
from cutlass import Int16, Int32, Uint8
from cutlass.experimental import primitives

from turnout.lowering.emit.device.memory import SMEM
from turnout.lowering.emit.device.scalars import umod


def box_at(address: Int32) -> Any:
    return cute.make_ptr(Uint8, address, SMEM, assumed_align=128).llvm_ptr


def tma_load(
    pipeline: cute.Pointer,
    depth: int,
    count: Int32,
    destination: Int32,
    tensor_map: Any,
    coordinates: Sequence[Any],
    multicast: Any = None,
) -> None:
    """What lies outside the tensor arrives as zero. The bytes count toward the slot's full barrier."""
    box, described, corner = box_at(destination), tensor_map.get_ptr(), [Int32(x) for x in coordinates]
    barrier = (pipeline + umod(count, depth)).llvm_ptr
    if multicast is None:
        primitives.cp_async_bulk_tensor_shared_cta_global(box, described, corner, barrier)
    else:
        mask = Int16(multicast)
        primitives.cp_async_bulk_tensor_shared_cluster_global(box, described, corner, barrier, [], multicast_mask=mask)


def tma_store(source: Int32, tensor_map: Any, coordinates: Sequence[Any]) -> None:
    corner = [Int32(x) for x in coordinates]
    primitives.cp_async_bulk_tensor_global_shared_cta(tensor_map.get_ptr(), box_at(source), corner)


def tma_add(source: Int32, tensor_map: Any, coordinates: Sequence[Any]) -> None:
    corner = [Int32(x) for x in coordinates]
    primitives.cp_async_bulk_tensor_reduce(tensor_map.get_ptr(), box_at(source), primitives.TMARedux.ADD, corner)


def stage_panel(copy: cute.TiledCopy, tile: cute.Tensor, panel: int, destination: cute.Tensor) -> None:
    """stmatrix of one panel of a warpgroup's accumulator."""
    values = cute.make_tensor(tile.iterator + panel * cute.size(destination), cute.make_layout(destination.shape))
    cute.copy(copy, values, destination)
