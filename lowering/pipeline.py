"""The passes, in order. The verifier runs after the last or, in tests, after each."""

from collections.abc import Callable

from turnout.dsl.ir.statements import Program, Tiles, writes
from turnout.dsl.ir.verifier import verify
from turnout.lowering.ir.launch import BUILT_IN, Launch
from turnout.lowering.passes.cleanup.common_subexpressions import common_subexpressions
from turnout.lowering.passes.cleanup.hoist_broadcasts import hoist_broadcasts
from turnout.lowering.passes.cleanup.simplify import simplify
from turnout.lowering.passes.layout.bound_indices import bound_indices
from turnout.lowering.passes.layout.check_schedule import check_schedule
from turnout.lowering.passes.layout.distribute_indices import distribute_indices
from turnout.lowering.passes.layout.expand_scans import expand_scans
from turnout.lowering.passes.layout.finish_reductions import finish_reductions
from turnout.lowering.passes.layout.fuse_accumulations import fuse_accumulations
from turnout.lowering.passes.layout.fuse_multiply_adds import fuse_multiply_adds
from turnout.lowering.passes.layout.infer_layouts import infer_layouts
from turnout.lowering.passes.layout.pad_clusters import pad_clusters
from turnout.lowering.passes.layout.permute_k import permute_k
from turnout.lowering.passes.layout.promote_to_shared import promote_to_shared
from turnout.lowering.passes.layout.read_shared import read_shared
from turnout.lowering.passes.layout.rebuild_indices import rebuild_indices
from turnout.lowering.passes.layout.round_products import round_products
from turnout.lowering.passes.layout.route_stores import route_stores
from turnout.lowering.passes.overlap.check_registers import check_registers
from turnout.lowering.passes.overlap.expand_matmuls import expand_matmuls
from turnout.lowering.passes.overlap.pipeline_cp_async import pipeline_cp_async
from turnout.lowering.passes.overlap.prefetch_fragments import prefetch_fragments
from turnout.lowering.passes.overlap.promote_sums import promote_sums
from turnout.lowering.passes.overlap.skip_if_one import skip_if_one
from turnout.lowering.passes.overlap.software_pipeline import software_pipeline
from turnout.lowering.passes.overlap.specialise_warps import specialise_warps
from turnout.lowering.passes.overlap.split_loops import check_splits, split_loops
from turnout.lowering.passes.sync.allocate_shared import allocate_shared
from turnout.lowering.passes.sync.multi_buffer import multi_buffer
from turnout.lowering.passes.sync.ping_pong import ping_pong
from turnout.lowering.passes.sync.place_barriers import place_barriers
from turnout.lowering.passes.sync.place_waits import place_waits
from turnout.lowering.passes.sync.stage_additions import stage_additions
from turnout.lowering.passes.thread.address_accesses import address_accesses
from turnout.lowering.passes.thread.choose_divisions import choose_divisions
from turnout.lowering.passes.thread.distribute_work import distribute_work
from turnout.lowering.passes.thread.guard_integers import guard_integers
from turnout.lowering.passes.thread.rematerialise_addresses import rematerialise_addresses
from turnout.lowering.targets.archs import TARGETS

VERIFIES_EACH_PASS = False  # It names the pass at fault, and takes a quarter of the time.

PASSES: tuple[Callable[[Launch], None], ...] = (
    # Tiles: where each lies, and in what layout.
    fuse_multiply_adds,
    pad_clusters,
    bound_indices,
    rebuild_indices,
    simplify,
    check_splits,
    fuse_accumulations,
    round_products,
    promote_to_shared,
    read_shared,
    infer_layouts,
    permute_k,
    finish_reductions,
    expand_scans,
    route_stores,
    distribute_indices,
    skip_if_one,
    # Time: what overlaps with what.
    software_pipeline,
    simplify,
    pipeline_cp_async,
    expand_matmuls,
    prefetch_fragments,
    split_loops,
    simplify,
    specialise_warps,
    check_registers,
    promote_sums,
    # Order: the memory, barriers and waits that make the overlap safe.
    multi_buffer,
    stage_additions,
    allocate_shared,
    place_barriers,
    place_waits,
    ping_pong,
    # Threads: addresses, masks and work items.
    address_accesses,
    guard_integers,
    choose_divisions,
    rematerialise_addresses,
    simplify,
    distribute_work,
    hoist_broadcasts,
    common_subexpressions,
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
