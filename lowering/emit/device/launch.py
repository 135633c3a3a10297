"""What a kernel needs as it starts and ends, and what its entry needs to be compiled."""

from typing import Any

import cutlass.cute as cute
from cutlass import Float16, Int32, Int64
from cutlass.experimental import primitives
from cutlass.experimental.cuda import TensorMap, TensorMapSwizzle, create_tensor_map_tiled


def keep(*parameters: Any) -> None:
    """Stops the compiler from dropping a parameter, which would move those after it."""
    for parameter in parameters:
        cute.arch.inline_ptx("// keep {$r0}", read_only_args=[parameter])


def prefetch_maps(*tensor_maps: Any) -> None:
    """They are parameters, so no earlier launch can have written them."""
    for tensor_map in tensor_maps:
        primitives.prefetch_tensormap(tensor_map.get_ptr(), space="param")


def await_earlier_launch(is_dependent: Int32) -> None:
    """In a dependent launch: waits until the launch before has ended, and then lets the next one start its set-up.

    That one starts only when every block of this one has come here, so it cannot take a place that they need.
    """
    cute.arch.griddepcontrol_wait()
    cute.arch.inline_ptx(
        "{ .reg .pred is_on; setp.ne.s32 is_on, {$r0}, 0; @is_on griddepcontrol.launch_dependents; }",
        read_only_args=[is_dependent],
    )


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
