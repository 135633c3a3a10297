"""Finds what a loop pays for in vain: a lagged stage that overlaps nothing, and accumulators that each trip copies."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from turnout.dsl.ir.expressions import Const, Source, Value, rearranged
from turnout.dsl.ir.statements import Assign, Block, Declare, Loop, Stmt, each, reads, walk, writes
from turnout.dsl.schedule import Lag
from turnout.lowering.ir.accesses import LoadMatrices, LoadSpans, LoadVectors
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.products import Mma, Product
from turnout.lowering.ir.sync import AwaitMatmuls
from turnout.lowering.ir.values import Registers

FEWEST_COPIES = 16  # The assembler moves a few registers about in any loop.

_WGMMA = re.compile(r"\wGMMA\.64x(?P<columns>\d+)x\S+ R(?P<first>\d+)")
_MMA = re.compile(r"\wMMA\S* R\d+, \S+, \S+, R(?P<added>\d+)?")
_MOVE = re.compile(r"(?:IMAD\.)?MOV\S* R\d+, (?:RZ, RZ, )?R(?P<origin>\d+)")
_RESULT = re.compile(r"(?P<opcode>\S+) (?:P\w, )?R(?P<first>\d+)")
_WIDTHS = {4: re.compile(r"\wMMA|.*\.128|LDSM.*\.4$"), 2: re.compile(r"CS2R|.*\.(?:64|WIDE)|LDSM.*\.2$")}

Overlap = tuple[Stmt, Stmt]
"""A matmul or a load, and work that runs while it is in flight."""


class IdleLag(NamedTuple):
    stage: str
    loop: Source | None


def idle_lags(launch: Launch) -> list[IdleLag]:
    """The lagged stages that run beside nothing of the next trip's.

    No matmul or load of theirs is in flight while that trip's stages work, nor the other way about. A stage is not
    blamed if it must be late, since it follows another that does overlap.
    """
    late = {item.stage for item in launch.schedule.order if isinstance(item, Lag)}
    verdicts: dict[IdleLag, bool] = {}  # A split loop has several copies, and one that overlaps is enough.
    for loop in each(Loop, launch.compute.body):
        stages = dict.fromkeys(stmt.stage for stmt in loop.body if stmt.stage in late and _is_busy(stmt))
        if loop.stage or not stages:
            continue
        useful = set()
        for started, work in (*_under_wgmma(loop.body), *_beside_mma_sync(loop.body), *_under_loads(loop.body)):
            if started.stage and work.stage and (started.stage in late) != (work.stage in late):
                useful |= {started.stage, work.stage} & late
        for stage in filter(None, stages):
            own = [stmt for stmt in loop.body if stmt.stage == stage]
            if _tiles(reads(own)) & writes(stmt for stmt in loop.body if stmt.stage in useful):
                useful.add(stage)
            lag = IdleLag(stage, loop.source)
            verdicts[lag] = verdicts.get(lag, False) or stage in useful
    return [lag for lag, is_useful in verdicts.items() if not is_useful]


def _tiles(values: set[Value]) -> set[Value]:
    return {value for value in values if value.shape}


def _is_busy(stmt: Stmt) -> bool:
    return any(isinstance(inner, Product | Mma) or _is_work(inner) for inner in walk([stmt]))


def _is_work(stmt: Stmt) -> bool:
    """Whether it keeps the threads busy with tiles, other than by matmuls, loads and copies."""
    if isinstance(stmt, Declare | Product | Mma | LoadVectors | LoadSpans | LoadMatrices):
        return False
    if isinstance(stmt, Assign) and isinstance(rearranged(stmt.value)[0], Value | Const):
        return False
    return any(isinstance(value, Registers) and value.shape for value in (*stmt.reads, *stmt.writes))


def _under_wgmma(body: Block) -> Iterator[Overlap]:
    """The body is gone through twice, since one trip's may be in flight under the next."""
    flying: list[Stmt] = []
    for stmt in walk([*body, *body]):
        if isinstance(stmt, Product):
            flying.append(stmt)
        elif isinstance(stmt, AwaitMatmuls):
            flying = flying[max(len(flying) - stmt.pending, 0) :]
        elif _is_work(stmt):
            yield from ((product, stmt) for product in flying)


def _beside_mma_sync(body: Block) -> Iterator[Overlap]:
    """The assembler may interleave mma.sync with any work on registers, even across a barrier."""
    firsts = {mma.stage: mma for mma in each(Mma, body)}
    return ((mma, stmt) for mma in firsts.values() for stmt in walk(body) if _is_work(stmt))


def _under_loads(body: Block) -> Iterator[Overlap]:
    flying: list[Stmt] = []
    for stmt in walk([*body, *body]):
        flying = [load for load in flying if set(load.writes).isdisjoint(stmt.reads)]
        if isinstance(stmt, LoadSpans) or (isinstance(stmt, LoadVectors) and stmt.space == "global"):
            flying.append(stmt)
        elif isinstance(stmt, Product | Mma) or _is_work(stmt):
            yield from ((load, stmt) for load in flying)


def accumulator_copies(loop: list[str]) -> int:
    """How many registers a loop's SASS moves out of a matrix instruction's result, or into what one adds to.

    Only the SASS can tell: the assembler drops most copies that a kernel spells out, and makes some of its own. The
    loop is gone through twice, to follow a register from one trip into the next.
    """
    writers: dict[int, int] = {}  # the number of the instruction that last wrote each register
    copies = set()
    for n, text in [*enumerate(loop)] * 2:
        if move := _MOVE.match(text):
            writer = writers.get(int(move["origin"]))
            if writer is not None and "MMA" in loop[writer]:
                copies.add(n)
        last_writers = {writers[register] for register in _added_to(text) if register in writers}
        copies.update(writer for writer in last_writers if _MOVE.match(loop[writer]))
        writers.update(dict.fromkeys(_written(text), n))
    return sum(len(_written(loop[n])) for n in copies)


def _written(text: str) -> range:
    """The registers that an instruction writes."""
    if wgmma := _WGMMA.match(text):
        return _registers(wgmma["first"], int(wgmma["columns"]) // 2)
    if result := _RESULT.match(text):
        width = next((width for width, opcodes in _WIDTHS.items() if opcodes.match(result["opcode"])), 1)
        return _registers(result["first"], width)
    return range(0)


def _added_to(text: str) -> range:
    """The registers that a matrix instruction adds its products to."""
    if _WGMMA.match(text):
        return range(0) if "!UPT" in text else _written(text)
    mma = _MMA.match(text)
    return _registers(mma["added"], len(_written(text))) if mma and mma["added"] else range(0)


def _registers(first: str, count: int) -> range:
    return range(int(first), int(first) + count)
