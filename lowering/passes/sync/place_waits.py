"""Waits for each wgmma as late as possible: before the first statement that touches what it owns.

A slot's release follows the wait for the last wgmma that reads it. A loop that only accumulates keeps one trip's
wgmmas in flight under the next trip's, and releases a trip late.
"""

from dataclasses import dataclass, field

from turnout.dsl.ir.statements import Block, Loop, Matmul, Region, Stmt, When, each, walk
from turnout.lowering.analysis.register_budget import taken_by
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.pipelines import Await, Bind, Pipeline, Release
from turnout.lowering.ir.sync import AwaitMatmuls, Barrier
from turnout.lowering.ir.tiles import Read
from turnout.lowering.ir.values import Buffer, Registers, Shared
from turnout.lowering.passes.contracts import contract
from turnout.lowering.passes.properties import BARRIERS_PLACED, PRODUCTS_EXPANDED, WAITS_PLACED

EARLY_REGISTERS = 16


@dataclass
class _Flight:
    """A product that has been started, with the releases that must follow the wait for it."""

    product: Matmul
    releases: list[Release] = field(default_factory=list)

    def blocks(self, stmt: Stmt) -> bool:
        """Whether a statement must wait for it."""
        product = self.product
        if isinstance(stmt, Matmul) and stmt.accumulate and stmt.target is product.target:
            return False
        if isinstance(stmt, Barrier):  # Other threads may then overwrite its operands.
            return any(isinstance(tile, Shared) and not tile.buffer.asynchronous for tile in product.reads)
        if isinstance(stmt, Await):
            return any(release.pipeline is stmt.pipeline for release in self.releases)
        in_registers = {value for value in (product.target, *product.reads) if not value.shared}
        return product.target in stmt.reads or not in_registers.isdisjoint(stmt.writes)


@contract(needs=[BARRIERS_PLACED, PRODUCTS_EXPANDED], leaves=[WAITS_PLACED])
def place_waits(launch: Launch) -> None:
    if launch.has_asynchronous_products:
        launch.body = _Placer(launch).drained(launch.body)


class _Placer:
    def __init__(self, launch: Launch) -> None:
        self.pipelines: dict[Buffer, Pipeline] = {}  # what fills each buffer
        pipeline = None
        for stmt in walk(launch.body):
            if isinstance(stmt, Await):
                pipeline = stmt.pipeline
            elif isinstance(stmt, Bind) and pipeline:
                self.pipelines.update({tile.buffer: pipeline for tile in stmt.target if tile.buffer.asynchronous})

    def drained(self, block: Block) -> Block:
        """The block with its waits, and with nothing left in flight at its end."""
        result, flights = self.block(block)
        return result + _land(flights, len(flights))

    def block(self, block: Block) -> tuple[Block, list[_Flight]]:
        result: Block = []
        flights: list[_Flight] = []
        for stmt in block:
            if isinstance(stmt, Release):
                readers = [flight for flight in flights if self.reads_pipeline(flight, stmt.pipeline)]
                if readers:
                    readers[-1].releases.append(stmt)
                    continue
            inside = list(walk([stmt]))
            if isinstance(stmt, Region) and any(isinstance(inner, Matmul | Await | Release) for inner in inside):
                landing = len(flights)
            else:
                blocking = [n for n, flight in enumerate(flights) if any(map(flight.blocks, inside))]
                landing = blocking[-1] + 1 if blocking else 0
            at = len(result)
            while at and _is_large_read(result[at - 1]):
                at -= 1
            result[at:at] = _land(flights, landing)
            if isinstance(stmt, Loop):
                result += self.loop(stmt)
            else:
                result.append(stmt.but(body=self.drained(stmt.body)) if isinstance(stmt, Region) else stmt)
            if isinstance(stmt, Matmul):
                flights.append(_Flight(stmt))
        return result, flights

    def reads_pipeline(self, flight: _Flight, pipeline: Pipeline) -> bool:
        return any(
            isinstance(tile, Shared) and self.pipelines.get(tile.buffer) is pipeline for tile in flight.product.reads
        )

    def loop(self, loop: Loop) -> Block:
        body, flights = self.block(loop.body)
        releases = [release for flight in flights for release in flight.releases]
        others = [stmt for stmt in walk(body) if not isinstance(stmt, Await)]
        overlaps = (
            bool(flights)
            and len(flights) == len(each(Matmul, body))
            and all(release.pipeline.depth > 1 for release in releases)
            and not any(flight.blocks(stmt) for flight in flights for stmt in others)
        )
        if not overlaps:
            return [loop.but(body=body + _land(flights, len(flights)))]
        not_first = loop.target < loop.stop - 1 if loop.reverse else loop.target > loop.start
        late: Block = [release.but(count=release.count - 1) for release in releases]
        body += [AwaitMatmuls(len(flights)), When(not_first, body=late)]
        # The last wait stands inside the branch. Otherwise the accumulator would be copied in flight, where it merges
        # with that of a loop of no trips, and ptxas would serialise every wgmma.
        return [
            When(loop.start < loop.stop, body=[loop.but(body=body), AwaitMatmuls(0), *releases], source=loop.source)
        ]


def _is_large_read(stmt: Stmt) -> bool:
    """Before a wait, it must be whole in registers. After it, ptxas can read each part as it is needed."""
    return isinstance(stmt, Read) and isinstance(stmt.target, Registers) and taken_by(stmt.target) > EARLY_REGISTERS


def _land(flights: list[_Flight], count: int) -> Block:
    """Waits for the oldest `count` wgmmas, and releases what they read."""
    if not count:
        return []
    releases = [release for flight in flights[:count] for release in flight.releases]
    del flights[:count]
    return [AwaitMatmuls(len(flights)), *releases]
