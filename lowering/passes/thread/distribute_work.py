"""Sizes a launch's grid, and spells out its tile scheduler, by which each block comes by its work items.

not persistent      a block takes the item of its own number
persistent          it then takes one more in each grid's worth
balance             it then draws each further item from a counter. One thread of the producer does that, and
                    sends the number to all the others through a pipeline.

If items wait for each other, a block draws every one, the first too, so that they start in order.
"""

from turnout.dsl.dtypes import i32, i64
from turnout.dsl.ir.expressions import ZERO, Expr, Input, Value, apply
from turnout.dsl.ir.statements import Assign, Block, Declare, Require, Stmt, Tiles, When, each, transform
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.pipelines import Acquire, ArriveEmpty, Await, Publish
from turnout.lowering.ir.values import BLOCK, SHARED_BASE, THREAD, WARP_INDEX, round_up
from turnout.lowering.ir.work import DrawItem, DrawTogether, ItemLoop, PostItem, ReadItem, Role, While
from turnout.lowering.passes.contracts import contract
from turnout.lowering.passes.properties import MEMORY_ALLOCATED, ROLES_ASSIGNED, WORK_DISTRIBUTED
from turnout.lowering.passes.thread.work_order import WorkOrder
from turnout.lowering.targets.limits import WORD_BYTES
from turnout.runtime.limits import MAX_EXTENT


@contract(needs=[ROLES_ASSIGNED, MEMORY_ALLOCATED], leaves=[WORK_DISTRIBUTED])
def distribute_work(launch: Launch) -> None:
    work = each(Tiles, launch.body)[0]
    order = WorkOrder(launch, work)
    is_few_enough = order.total <= MAX_EXTENT // launch.cluster
    launch.host.append(Require(is_few_enough, f"a launch has at most {MAX_EXTENT:,} work items"))
    launch.blocks = _clusters(launch, work, order.total) * launch.cluster
    if launch.scheduler or launch.waits:
        launch.counter = Value("counter", i64)
        launch.host.append(Assign(launch.counter, Input("workspace", "", 0, i64)))
    if launch.waits:
        launch.first_draw = _first_draw(launch, order.total)

    def with_scheduler(role: Role) -> Role:
        def scheduled(tiles: Stmt) -> Block | None:
            if not isinstance(tiles, Tiles):
                return None
            item = Value("item", i32)
            decoded = [stmt.but(source=tiles.source) for stmt in order.decoded(item, tiles.target)]
            block = _for_each_item(launch, role, item, order.total, decoded + tiles.body)
            return [stmt.but(source=stmt.source or tiles.source) for stmt in block]

        return role.but(body=transform(role.body, scheduled))

    launch.body = [with_scheduler(role) for role in each(Role, launch.body)]


def _first_draw(launch: Launch, total: Expr) -> DrawTogether:
    assert launch.counter is not None and launch.blocks is not None
    offset = round_up(launch.shared_bytes, WORD_BYTES)
    launch.shared_bytes = offset + WORD_BYTES
    if launch.shared_bytes > launch.shared_limit:
        raise launch.refuse(f"{launch.name} fills its shared memory, and a launch that waits needs 4 bytes more")
    # A persistent block stops at the first number that is no item's, so each makes one draw in vain.
    draws = launch.on_host("draws", total + launch.blocks) if launch.schedule.persistent else total
    return DrawTogether(BLOCK, launch.counter, draws, SHARED_BASE + offset)


def _clusters(launch: Launch, work: Tiles, total: Expr) -> Expr:
    if not launch.schedule.persistent:
        return total
    usable = Input("multiprocessors", "", 0, i32) - apply("max", work.spare, 0)
    resident = usable * launch.schedule.resident // launch.cluster
    return apply("min", total, apply("max", resident, 1))


def _for_each_item(launch: Launch, role: Role, item: Value, total: Expr, body: Block) -> Block:
    first = BLOCK // launch.cluster
    if not launch.schedule.persistent:
        return [Assign(item, first), *body]
    next_item = Value("next_item", i32, mutable=True)
    if launch.first_draw and not launch.scheduler:
        trip = [Assign(item, next_item), *body, launch.first_draw.but(target=next_item)]
        return [Declare(next_item), Assign(next_item, first), While(next_item < total, body=trip)]
    if not launch.scheduler:
        return [ItemLoop(item, first, total, launch.cluster, body=body)]

    count = Value("items_count", i32, mutable=True)
    if role.name == "produce":
        body = _drawing(launch, role, count, next_item, total, body)
    if len(role.threads) > 1:
        body += [
            Await(launch.scheduler, count),
            ReadItem(launch.scheduler, count, next_item),
            ArriveEmpty(launch.scheduler, count),
        ]
    loop = While(next_item < total, body=[Assign(item, next_item), *body, Assign(count, count + 1)])
    return [Declare(count), Assign(count, ZERO), Declare(next_item), Assign(next_item, first), loop]


def _drawing(launch: Launch, role: Role, count: Value, next_item: Value, total: Expr, body: Block) -> Block:
    """The producer draws the next item once it has started this one's last load, while the slots that are full last.

    Any sooner, and a block with a long item would claim the next before one with a short item, which ends first.
    """
    scheduler, counter = launch.scheduler, launch.counter
    assert scheduler is not None and counter is not None
    acquire = Acquire(scheduler, count)

    def draw(target: Value) -> Block:
        if not launch.first_draw:
            return [DrawItem(target, counter, total)]
        # A `DrawItem` passes over one item for each block, and here those have been drawn like the others.
        blocks = launch.on_host("blocks", launch.first_draw.draws - total)
        return [DrawItem(target, counter, launch.first_draw.draws), Assign(target, target - blocks)]

    if len(role.threads) == 1:
        post = [PostItem(scheduler, count, next_item), Publish(scheduler, count)]
        return [*body, *draw(next_item), acquire, *post]
    drawn = Value("drawn", i32, mutable=True)
    is_first_thread = apply("eq", THREAD, 0)
    drawing = When(is_first_thread, body=draw(drawn))
    posting = When(is_first_thread, body=[PostItem(scheduler, count, drawn), Publish(scheduler, count)])
    # After a wait by one lane, ptxas would take the warp for diverged.
    waiting = When(apply("eq", WARP_INDEX, 0), body=[acquire, posting])
    return [Declare(drawn), Assign(drawn, ZERO), *body, drawing, waiting]
