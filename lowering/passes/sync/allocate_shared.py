"""Gives each buffer and each pipeline's barriers a place in shared memory, or refuses a launch that needs too much."""

from turnout.dsl.errors import KernelError
from turnout.lowering.ir.launch import Launch
from turnout.lowering.layouts.allocation import plan_memory
from turnout.lowering.passes.contracts import contract
from turnout.lowering.passes.properties import MEMORY_ALLOCATED, ROLES_ASSIGNED
from turnout.lowering.passes.sync.hand_overs import hand_over

LISTED = 12  # buffers in a refusal


@contract(needs=[ROLES_ASSIGNED], leaves=[MEMORY_ALLOCATED])
def allocate_shared(launch: Launch) -> None:
    plan = plan_memory(launch, launch.body)
    for buffer, depth in plan.depths.items():
        buffer.depth = depth
    for thing, offset in plan.offsets.items():
        thing.offset = offset
    launch.buffers, launch.shared_bytes = list(plan.depths), plan.size
    if launch.shared_bytes > launch.shared_limit:
        raise _refusal(launch)
    if plan.hand_overs:
        hand_over(launch, plan.hand_overs)


def _refusal(launch: Launch) -> KernelError:
    buffers, resident = launch.buffers, launch.schedule.resident
    listed = ", ".join(f"{buffer.name} {buffer.depth} x {buffer.slot_bytes:,}" for buffer in buffers[:LISTED])
    if len(buffers) > LISTED:
        listed += f" and {len(buffers) - LISTED} more"
    limit = f"{launch.shared_limit:,}"
    if resident > 1:
        limit += f" with resident={resident}"
    return launch.refuse(
        f"{launch.name} needs {launch.shared_bytes:,} bytes of shared memory ({listed}), and a block has {limit}. "
        "Give the schedule a smaller tile or a smaller depth",
        max(buffers, key=lambda buffer: buffer.bytes).source,
    )
