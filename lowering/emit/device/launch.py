"""What a kernel needs as it starts and ends, and what its entry needs to be compiled."""

from typing import Any

import cutlass.cute as cute
from cutlass import Float16, Int64
from cutlass.experimental.cuda import TensorMap, TensorMapSwizzle, create_tensor_map_tiled


def keep(*parameters: Any) -> None:
    """Stops the compiler from dropping a parameter, which would move those after it."""
    for parameter in parameters:
        cute.arch.inline_ptx("// keep {$r0}", read_only_args=[parameter])


def sync_cluster() -> None:
    cute.arch.cluster_arrive()
    cute.arch.cluster_wait()


def await_cluster_start() -> None:
    """No block may write to a peer's shared memory before that peer has started."""
    cute.arch.cluster_arrive_relaxed()
    cute.arch.cluster_wait()


def placeholder_map(address: Int64) -> TensorMap:
    """Gives a kernel parameter its type. The launcher encodes the real map."""
    return create_tensor_map_tiled(address, Float16, [256, 256], [512], (64, 64), swizzle=TensorMapSwizzle.s128b)
