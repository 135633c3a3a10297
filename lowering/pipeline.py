"""The passes, in order. Each has a file under `passes/`, which starts with what it does."""

from collections import Counter
from collections.abc import Sequence

from turnout.dsl.errors import KernelError
from turnout.dsl.ir.statements import Block, Program, Tiles, waits, writes
from turnout.dsl.ir.verifier import verify
from turnout.lowering.ir.extras import Extra
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.values import BUILT_IN
from turnout.lowering.passes.cleanup.common_subexpressions import common_subexpressions
from turnout.lowering.passes.cleanup.hoist_broadcasts import hoist_broadcasts
from turnout.lowering.passes.cleanup.simplify import simplify
from turnout.lowering.passes.contracts import Pass
from turnout.lowering.passes.layout.bound_indices import bound_indices
from turnout.lowering.passes.layout.check_schedule import check_schedule
from turnout.lowering.passes.layout.distribute_indices import distribute_indices
from turnout.lowering.passes.layout.expand_atomics import expand_atomics
from turnout.lowering.passes.layout.expand_regroups import expand_regroups
from turnout.lowering.passes.layout.expand_scans import expand_scans
from turnout.lowering.passes.layout.find_dense_axes import find_dense_axes
from turnout.lowering.passes.layout.finish_reductions import finish_reductions
from turnout.lowering.passes.layout.fuse_accumulations import fuse_accumulations
from turnout.lowering.passes.layout.fuse_multiply_adds import fuse_multiply_adds
from turnout.lowering.passes.layout.group_counters import group_counters
from turnout.lowering.passes.layout.infer_layouts import infer_layouts
from turnout.lowering.passes.layout.join_pipelines import join_pipelines
from turnout.lowering.passes.layout.pad_clusters import pad_clusters
from turnout.lowering.passes.layout.pad_tiles import pad_tiles
from turnout.lowering.passes.layout.permute_k import permute_k
from turnout.lowering.passes.layout.promote_to_shared import promote_to_shared
from turnout.lowering.passes.layout.read_shared import read_shared
from turnout.lowering.passes.layout.rebuild_indices import rebuild_indices
from turnout.lowering.passes.layout.round_products import round_products
from turnout.lowering.passes.layout.route_stores import route_stores
from turnout.lowering.passes.layout.select_atoms import select_atoms
from turnout.lowering.passes.overlap.check_registers import check_registers
from turnout.lowering.passes.overlap.expand_matmuls import expand_matmuls
from turnout.lowering.passes.overlap.pipeline_cp_async import pipeline_cp_async
from turnout.lowering.passes.overlap.prefetch_fragments import prefetch_fragments
from turnout.lowering.passes.overlap.prefetch_registers import prefetch_registers
from turnout.lowering.passes.overlap.promote_sums import promote_sums
from turnout.lowering.passes.overlap.skip_if_one import skip_if_one
from turnout.lowering.passes.overlap.software_pipeline import software_pipeline
from turnout.lowering.passes.overlap.specialise_warps import specialise_warps
from turnout.lowering.passes.overlap.split_loops import check_splits, split_loops
from turnout.lowering.passes.overlap.start_in_order import start_in_order
from turnout.lowering.passes.sync.allocate_shared import allocate_shared
from turnout.lowering.passes.sync.assign_barriers import assign_barriers
from turnout.lowering.passes.sync.expand_staging import expand_staging
from turnout.lowering.passes.sync.multi_buffer import multi_buffer
from turnout.lowering.passes.sync.ping_pong import ping_pong
from turnout.lowering.passes.sync.place_barriers import place_barriers
from turnout.lowering.passes.sync.place_fences import place_fences
from turnout.lowering.passes.sync.place_waits import place_waits
from turnout.lowering.passes.sync.stage_additions import stage_additions
from turnout.lowering.passes.thread.address_accesses import address_accesses
from turnout.lowering.passes.thread.address_atomics import address_atomics
from turnout.lowering.passes.thread.address_lookups import address_lookups
from turnout.lowering.passes.thread.choose_divisions import choose_divisions
from turnout.lowering.passes.thread.distribute_work import distribute_work
from turnout.lowering.passes.thread.guard_integers import guard_integers
from turnout.lowering.passes.thread.hoist_gathered_rows import hoist_gathered_rows
from turnout.lowering.passes.thread.masks_to_bits import masks_to_bits
from turnout.lowering.passes.thread.pair_halves import pair_halves
from turnout.lowering.passes.thread.rematerialise_addresses import rematerialise_addresses
from turnout.lowering.passes.thread.unmask_copies import unmask_copies
from turnout.lowering.passes.thread.vary_descriptors import vary_descriptors
from turnout.lowering.targets.archs import TARGETS, Target

VERIFIES_EACH_PASS = False
"""Tests set this. It checks every contract, and names the pass at fault, but takes a third of the time."""

PASSES: tuple[Pass, ...] = (
    # Layout: where each tile lies, and in what order.
    fuse_multiply_adds,
    pad_clusters,
    find_dense_axes,
    pad_tiles,
    bound_indices,
    rebuild_indices,
    simplify,
    check_splits,
    group_counters,
    fuse_accumulations,
    round_products,
    select_atoms,
    promote_to_shared,
    join_pipelines,
    read_shared,
    infer_layouts,
    expand_regroups,
    permute_k,
    finish_reductions,
    expand_scans,
    expand_atomics,
    route_stores,
    distribute_indices,
    # Overlap: what runs at the same time as what.
    skip_if_one,
    software_pipeline,
    simplify,
    pipeline_cp_async,
    expand_matmuls,
    prefetch_fragments,
    split_loops,
    simplify,
    start_in_order,
    specialise_warps,
    check_registers,
    prefetch_registers,
    promote_sums,
    # Sync: the memory, barriers, waits and fences that make the overlap safe.
    multi_buffer,
    stage_additions,
    allocate_shared,
    place_barriers,
    place_waits,
    ping_pong,
    expand_staging,
    place_fences,
    assign_barriers,
    # Thread: addresses, masks and work items.
    hoist_gathered_rows,
    unmask_copies,
    address_lookups,
    address_atomics,
    address_accesses,
    hoist_gathered_rows,
    guard_integers,
    choose_divisions,
    rematerialise_addresses,
    vary_descriptors,
    simplify,
    distribute_work,
    pair_halves,
    masks_to_bits,
    hoist_broadcasts,
    common_subexpressions,
)


def pass_names() -> list[str]:
    """A name for each place in `PASSES`. The second run of `simplify` is `simplify:2`."""
    runs: Counter[str] = Counter()
    names = []
    for step in PASSES:
        runs[step.name] += 1
        names.append(step.name if runs[step.name] == 1 else f"{step.name}:{runs[step.name]}")
    return names


def lower(program: Program, passes: Sequence[Pass] = PASSES) -> list[Launch]:
    """Lowers each of a program's launches. They share one list of host statements."""
    check_schedule(program, TARGETS[program.arch])
    host = [stmt for stmt in program.body if not isinstance(stmt, Tiles)]
    return [_lower_launch(program, work, host, passes) for work in program.body if isinstance(work, Tiles)]


def _lower_launch(program: Program, work: Tiles, host: Block, passes: Sequence[Pass]) -> Launch:
    """A launch that is refused is tried again without its extras, and then without its target's optional atoms.

    The refusal that is reported is the one with all the atoms and no extras.
    """
    best, host_length, schedule = TARGETS[program.arch], len(host), work.schedule or program.schedule
    refusals: dict[Target, KernelError] = {}
    for target in (best, *best.fallbacks()):
        attempts: list[frozenset[Extra]] = [frozenset()]
        for forgone in attempts:
            launch = Launch(program.name, target, schedule, program.tensors, host, [work], work.source, forgone=forgone)
            launch.waits = waits(work.body)
            try:
                _run(launch, passes)
                return launch
            except KernelError as refusal:
                refusals[target] = refusal
                del host[host_length:]
            leaner = [forgone | {extra} for extra in Extra if extra in launch.taken]
            attempts += [attempt for attempt in leaner if attempt not in attempts]
    raise refusals[best]


def _run(launch: Launch, passes: Sequence[Pass]) -> None:
    in_scope, verified = {*BUILT_IN, *writes(launch.host)}, len(launch.host)
    for step in passes:
        if VERIFIES_EACH_PASS:
            step.run_verified(launch)
        else:
            step.run(launch)
        if VERIFIES_EACH_PASS or step is PASSES[-1]:
            added, verified = launch.host[verified:], len(launch.host)
            verify([*added, *launch.body], step.name, in_scope)
            in_scope |= writes(added)
