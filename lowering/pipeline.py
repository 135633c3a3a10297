"""The passes, in order. The verifier runs after the last or, in tests, after each."""

from collections.abc import Callable

from turnout.dsl.ir.statements import Program, Tiles, writes
from turnout.dsl.ir.verifier import verify
from turnout.lowering.launch import BUILT_IN, Launch
from turnout.lowering.passes.address_accesses import address_accesses
from turnout.lowering.passes.allocate_shared import allocate_shared
from turnout.lowering.passes.bound_indices import bound_indices
from turnout.lowering.passes.check_registers import check_registers
from turnout.lowering.passes.check_schedule import check_schedule
from turnout.lowering.passes.choose_divisions import choose_divisions
from turnout.lowering.passes.distribute_indices import distribute_indices
from turnout.lowering.passes.distribute_work import distribute_work
from turnout.lowering.passes.expand_matmuls import expand_matmuls
from turnout.lowering.passes.expand_scans import expand_scans
from turnout.lowering.passes.finish_reductions import finish_reductions
from turnout.lowering.passes.fuse import fuse
from turnout.lowering.passes.guard_integers import guard_integers
from turnout.lowering.passes.hoist_broadcasts import hoist_broadcasts
from turnout.lowering.passes.infer_layouts import infer_layouts
from turnout.lowering.passes.lift_loads import lift_loads
from turnout.lowering.passes.pad_clusters import pad_clusters
from turnout.lowering.passes.place_barriers import place_barriers
from turnout.lowering.passes.place_waits import place_waits
from turnout.lowering.passes.prefetch_fragments import prefetch_fragments
from turnout.lowering.passes.promote_sums import promote_sums
from turnout.lowering.passes.read_shared import read_shared
from turnout.lowering.passes.rebuild_indices import rebuild_indices
from turnout.lowering.passes.relieve_registers import relieve_registers
from turnout.lowering.passes.reuse_scalars import reuse_scalars
from turnout.lowering.passes.rotate_shares import rotate_shares
from turnout.lowering.passes.rotate_stages import rotate_stages
from turnout.lowering.passes.route_stores import route_stores
from turnout.lowering.passes.run_ahead import run_ahead
from turnout.lowering.passes.simplify import simplify
from turnout.lowering.passes.skip_if_one import skip_if_one
from turnout.lowering.passes.specialise_warps import specialise_warps
from turnout.lowering.passes.split_loops import check_splits, split_loops
from turnout.lowering.passes.stage_additions import stage_additions
from turnout.lowering.passes.take_turns import take_turns
from turnout.lowering.passes.weave_operands import weave_operands
from turnout.lowering.targets import TARGETS

VERIFIES_EACH_PASS = False  # It names the pass at fault, and takes a quarter of the time.

PASSES: tuple[Callable[[Launch], None], ...] = (
    # Tiles: where each lies, and in what layout.
    pad_clusters,
    bound_indices,
    rebuild_indices,
    simplify,
    check_splits,
    fuse,
    lift_loads,
    read_shared,
    infer_layouts,
    weave_operands,
    finish_reductions,
    expand_scans,
    route_stores,
    distribute_indices,
    skip_if_one,
    # Time: what overlaps with what.
    rotate_stages,
    simplify,
    run_ahead,
    expand_matmuls,
    prefetch_fragments,
    split_loops,
    simplify,
    specialise_warps,
    check_registers,
    promote_sums,
    # Order: the memory, barriers and waits that make the overlap safe.
    rotate_shares,
    stage_additions,
    allocate_shared,
    place_barriers,
    place_waits,
    take_turns,
    # Threads: addresses, masks and work items.
    address_accesses,
    guard_integers,
    choose_divisions,
    relieve_registers,
    simplify,
    distribute_work,
    hoist_broadcasts,
    reuse_scalars,
)


def lower(program: Program) -> list[Launch]:
    """Lowers each of a program's launches. They share one list of host statements."""
    target = TARGETS[program.arch]
    check_schedule(program, target)
    host = [stmt for stmt in program.body if not isinstance(stmt, Tiles)]
    launches = [
        Launch(program.name, target, stmt.schedule or program.schedule, program.tensors, host, [stmt], stmt.source)
        for stmt in program.body
        if isinstance(stmt, Tiles)
    ]
    outer, verified = set(BUILT_IN), 0
    for launch in launches:
        for step in PASSES:
            step(launch)
            if not (VERIFIES_EACH_PASS or step is PASSES[-1]):
                continue
            added, verified = host[verified:], len(host)  # Passes only append to it.
            verify([*added, *launch.body], step.__name__, outer)
            outer |= writes(added)
    return launches
