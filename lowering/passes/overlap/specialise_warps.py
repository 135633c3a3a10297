"""Gives loads to a producer warpgroup, with its own copy of the scalars, indices and loops that they need.

One thread of the producer starts TMA, and all of them share the cp.async of what TMA cannot move. If 8-bit tiles must
be transposed, the producer's last two warps do that instead: they consume one pipeline, and fill another.

Each slot of a pipeline has a full and an empty mbarrier. Every role counts its way through the slots, and its counts
carry over from one work item to the next. The counts of bytes and of arrivals follow from the tiles and the warps.
"""

from collections.abc import Callable

from turnout.dsl.dtypes import i32
from turnout.dsl.ir.expressions import ZERO, Value, apply
from turnout.dsl.ir.statements import (
    Assign,
    Block,
    Declare,
    Load,
    Matmul,
    Region,
    Stmt,
    Tiles,
    When,
    clone,
    each,
    reads,
    transform,
    walk,
)
from turnout.lowering.analysis.last_reads import done_reading_at, last_reader
from turnout.lowering.ir.launch import TRANSPOSERS, Launch
from turnout.lowering.ir.pipelines import (
    Acquire,
    Await,
    Bind,
    Fill,
    Filler,
    Pipeline,
    Publish,
    Release,
    SharedLoad,
    Transpose,
)
from turnout.lowering.ir.sync import AwaitCopies, Commit
from turnout.lowering.ir.values import THREAD, WARP_INDEX
from turnout.lowering.ir.work import Role
from turnout.lowering.passes.cleanup.dead_code import without_dead_code
from turnout.lowering.passes.contracts import contract
from turnout.lowering.passes.overlap.tma_loads import Multicasts, find_multicasts, tma_loads
from turnout.lowering.passes.properties import COPIES_PIPELINED, LOOPS_ARE_FLAT, ONE_LOOP_OF_WORK, ROLES_ASSIGNED
from turnout.lowering.targets.limits import WARPGROUP

SCHEDULER_DEPTH = 2
Counts = dict[Pipeline, Value]


@contract(needs=[ONE_LOOP_OF_WORK, COPIES_PIPELINED, LOOPS_ARE_FLAT], leaves=[ROLES_ASSIGNED])
def specialise_warps(launch: Launch) -> None:
    (work,) = launch.body
    assert isinstance(work, Tiles)
    loads = each(SharedLoad, work.body)
    pipelines = (pipeline for load in loads for pipeline in (load.pipeline, load.pipeline.raw) if pipeline)
    launch.pipelines = list(dict.fromkeys(pipelines))
    per_thread = _released_by_every_thread(work)
    multicasts = find_multicasts(launch, work, per_thread)
    for load in loads:
        load.pipeline.multicast |= any(multicasts[tile.buffer] for tile in load.target)
    _count_arrivals(launch, per_thread)
    if launch.schedule.cluster != (1, 1) and not any(pipeline.multicast for pipeline in launch.pipelines):
        raise launch.refuse(
            f"cluster={launch.schedule.cluster} has nothing to multicast: no matmul operand that TMA loads is the "
            "same, in the same loops, for neighbouring work items"
        )
    roles = []
    if launch.pipelines:
        roles.append(_producer(launch, work, multicasts))
    if launch.transposes:
        roles.append(_transposer(launch, work))
    roles.append(_consumer(launch, work, per_thread))
    launch.body = [*roles]
    if launch.schedule.balance:
        launch.pipelines.append(_scheduler(launch, roles))


def _count_arrivals(launch: Launch, per_thread: set[Pipeline]) -> None:
    writers = {Filler.TMA: 1, Filler.PRODUCER: launch.producers.count, Filler.TRANSPOSER: TRANSPOSERS.count}
    for pipeline in launch.pipelines:
        pipeline.writers = writers[pipeline.filler] + bool(pipeline.by_tma)
        pipeline.readers = launch.schedule.threads if pipeline in per_thread else launch.groups
        if pipeline.multicast:
            pipeline.readers *= launch.cluster
    for pipeline in launch.pipelines:
        if pipeline.raw:
            pipeline.raw.readers = TRANSPOSERS.count


def _scheduler(launch: Launch, roles: list[Role]) -> Pipeline:
    """The pipeline by which the thread that draws work items tells all the others. `distribute_work` uses it."""
    if not launch.pipelines or launch.cluster > 1:
        raise launch.refuse("balance=True needs a producer warp, so a load that it serves, and no cluster")
    readers = sum(len(role.threads) for role in roles if len(role.threads) > 1)
    return Pipeline("items", SCHEDULER_DEPTH, Filler.SCHEDULER, readers=readers)


def _released_by_every_thread(work: Tiles) -> set[Pipeline]:
    """One thread can speak for its warpgroup only after a wgmma or a barrier shows that all four warps are done."""
    read_by_threads = _read_by_threads(work)
    pipelines = set()
    for region in each(Region, [work]):
        surely_multiplied = reads(stmt for stmt in region.body if isinstance(stmt, Matmul))
        for load in (stmt for stmt in region.body if isinstance(stmt, SharedLoad)):
            if read_by_threads.isdisjoint(load.target):
                is_shown = not surely_multiplied.isdisjoint(load.target)
            else:
                is_shown = done_reading_at(region.body, load.target) is not None
            if not is_shown:
                pipelines.add(load.pipeline)
    return pipelines


def _read_by_threads(work: Tiles) -> set[Value]:
    """What anything but a wgmma reads."""
    return {value for stmt in walk(work.body) if not isinstance(stmt, Matmul) for value in stmt.reads}


def _counts(launch: Launch) -> tuple[Counts, Block]:
    """A role's count for each pipeline, and the statements that start them at zero."""
    counts = {pipeline: Value(f"{pipeline.name}_count", i32, mutable=True) for pipeline in launch.pipelines}
    return counts, [stmt for count in counts.values() for stmt in (Declare(count), Assign(count, ZERO))]


def _slot(pipeline: Pipeline, count: Value) -> Assign:
    slot = apply("umod", count, pipeline.depth) if pipeline.depth > 1 else ZERO
    return Assign(Value(f"{pipeline.name}_slot", i32), slot)


def _consumer(launch: Launch, work: Tiles, per_thread: set[Pipeline]) -> Role:
    counts, declarations = _counts(launch)
    read_by_threads = _read_by_threads(work)

    def waiting(region: Stmt) -> Block | None:
        if not isinstance(region, Region):
            return None
        releases: dict[int, Block] = {}  # by the number of the statement that they follow
        body: Block = []
        for n, stmt in enumerate(region.body):
            if not isinstance(stmt, SharedLoad):
                body += [stmt, *releases.get(n, ())]
                continue
            pipeline, count = stmt.pipeline, counts[stmt.pipeline]
            slot = _slot(pipeline, count)
            body += [Await(pipeline, count, **stmt.at), slot, Bind(stmt.target, slot.target, **stmt.at)]
            body.append(Assign(count, count + 1))
            last = last_reader(region.body, stmt.target)
            if pipeline not in per_thread and not read_by_threads.isdisjoint(stmt.target):
                last = max(last, done_reading_at(region.body, stmt.target) or 0)
            releases.setdefault(last, []).append(Release(pipeline, count - 1, pipeline in per_thread))
        return [region.but(body=body)]

    threads = range(launch.block_threads - launch.schedule.threads, launch.block_threads)
    return Role("compute", threads, body=declarations + transform([work], waiting))


def _sliced(launch: Launch, work: Tiles, serve: Callable[[SharedLoad, Counts], Block]) -> Block:
    """What `serve` does for each load, within a copy of as much of the work as that needs."""
    counts, declarations = _counts(launch)

    def needed(stmt: Stmt) -> Block | None:
        if isinstance(stmt, Tiles | When):
            return [stmt.but(body=_deep_pipeline_first(stmt.body))]
        return None if isinstance(stmt, Assign | Load | Declare | SharedLoad | Region) else []

    def served(stmt: Stmt) -> Block | None:
        return serve(stmt, counts) if isinstance(stmt, SharedLoad) else None

    return clone(without_dead_code(declarations + transform(transform([work], needed), served)))


def _producer(launch: Launch, work: Tiles, multicasts: Multicasts) -> Role:
    all_threads_copy = any(pipeline.filler is Filler.PRODUCER for pipeline in launch.pipelines)

    def loading(load: SharedLoad, counts: Counts) -> Block:
        pipeline, at = load.pipeline.raw or load.pipeline, load.at
        count = counts[pipeline]
        block: Block = [Acquire(pipeline, count, **at)]
        if pipeline.filler is Filler.PRODUCER:
            if pipeline.by_tma:
                starting = tma_loads(launch, _tma_part(launch, load), count, multicasts)
                block.append(When(apply("eq", THREAD, 0), body=starting))
            slot = _slot(pipeline, count)
            block.append(slot)
            for tile, box in zip(load.target, load.boxes):
                if tile.buffer not in pipeline.by_tma:
                    buffer = tile.buffer.raw or tile.buffer
                    block.append(Fill(buffer, slot.target, box, load.atom, by_producer=True, **at))
            block.append(Publish(pipeline, count, on_landing=True, **at))
        elif all_threads_copy:
            # After a wait by one lane, ptxas takes the warp for diverged, and drops its uniform registers.
            block.append(When(apply("eq", THREAD, 0), body=tma_loads(launch, load, count, multicasts)))
            block = [When(apply("eq", WARP_INDEX, 0), body=block)]
        else:
            block += tma_loads(launch, load, count, multicasts)
        return [*block, Assign(count, count + 1)]

    body = _sliced(launch, work, loading)
    if not all_threads_copy:
        return Role("produce", range(1), body=body)
    # A thread must not leave while its copies are in flight.
    return Role("produce", range(launch.producers.count), body=[*body, Commit(), AwaitCopies(0)])


def _tma_part(launch: Launch, load: SharedLoad) -> SharedLoad:
    tiles, boxes = zip(*(pair for pair in zip(load.target, load.boxes) if pair[0].buffer in load.pipeline.by_tma))
    return load.but(target=tiles, boxes=boxes, atom=launch.target.tma_load)


def _transposer(launch: Launch, work: Tiles) -> Role:
    def transposing(load: SharedLoad, counts: Counts) -> Block:
        pipeline, count, at = load.pipeline, counts[load.pipeline], load.at
        if not pipeline.raw:
            return []
        slot = _slot(pipeline, count)
        return [
            Await(pipeline.raw, count, **at),
            Acquire(pipeline, count, **at),
            slot,
            Transpose(load.target[0].buffer, slot.target, **at),
            Publish(pipeline, count, **at),
            Release(pipeline.raw, count, every_thread=True, **at),
            Assign(count, count + 1),
        ]

    threads = range(WARPGROUP - TRANSPOSERS.count, WARPGROUP)
    return Role("transpose", threads, body=_sliced(launch, work, transposing))


def _deep_pipeline_first(body: Block) -> Block:
    """A pipeline of one slot frees late in the previous item. The next need not wait behind it, so that goes first."""
    match [stmt for stmt in body if each(SharedLoad, [stmt])]:
        case [SharedLoad() as first, SharedLoad() as second, *_] if first.pipeline.depth == 1 < second.pipeline.depth:
            body = [stmt for stmt in body if stmt is not first]
            body.insert(body.index(second) + 1, first)
    return body
