"""For how long each buffer needs its bytes, where it is to share them with a producer's buffer or with TMA's staging.

Such bytes change hands at a point that all compute threads pass, outside any loop. A producer runs ahead of them, so it
must stop there too. It knows only the outermost statements of a work item for the same as theirs, and so that is where
the tenancy of one of its buffers starts.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from turnout.dsl.ir.statements import Block, Loop, Region, Stmt, Tiles, each, walk
from turnout.lowering.ir.pipelines import Await, Bind, Fill, Pipeline, TmaLoad, Transpose
from turnout.lowering.ir.tiles import StagedStore
from turnout.lowering.ir.values import Buffer, Shared

Path = tuple[Stmt, ...]
"""A statement outside any loop, after the branches around it."""


@dataclass(frozen=True)
class Tenancy:
    span: range
    """The compute warps' statements, counted through a work item."""
    opens_at: Stmt
    """Their statement before which the bytes must be free."""
    pipeline: Pipeline | None = None
    """What brings the buffer's tiles, if a producer does."""
    filled_at: int = -1
    """If so, the number of the producer's outermost statement before which the bytes must be free."""


def buffers_of(stmt: Stmt) -> list[Buffer]:
    if isinstance(stmt, Fill | StagedStore | Transpose):
        return [buffer for buffer in (stmt.buffer, stmt.buffer.raw) if buffer]
    return [value.buffer for value in (*stmt.reads, *stmt.writes) if isinstance(value, Shared)]


def find_tenancies(roles: Block) -> dict[Buffer, Tenancy]:
    """The producer is the first role, if there is one, and the compute warps are the last."""
    items = each(Tiles, roles)
    item = items[-1].body
    clock = {stmt: n for n, stmt in enumerate(walk(item))}
    uses, pipelines = _uses(item)
    fills = _fills(items[0].body) if pipelines else {}
    tenancies = {}
    for buffer, paths in uses.items():
        first, last, pipeline = paths[0], paths[-1], pipelines.get(buffer)
        stop = clock[last[-1]] + sum(1 for _ in walk([last[-1]]))
        if pipeline is None:
            opens_at = next((own for own, other in zip(first, last) if own is not other), first[-1])
            tenancies[buffer] = Tenancy(range(clock[opens_at], stop), opens_at)
            continue
        # While the producer waits, the compute warps must need nothing that it has yet to load.
        at = fills[buffer.raw or buffer][0]
        later = [uses[other][0][0] for other in pipelines if fills[other.raw or other][-1] >= at]
        opens_at = item[0] if pipeline.multicast else min(later, key=clock.__getitem__)  # Its peers would not wait.
        tenancy = Tenancy(range(clock[opens_at], stop), opens_at, pipeline.raw or pipeline, at)
        tenancies.update(dict.fromkeys((buffer, buffer.raw or buffer), tenancy))
    return tenancies


def _paths(block: Block, around: Path = ()) -> Iterator[tuple[Stmt, Path]]:
    """Each statement, with the path to it, or to the outermost loop around it."""
    for stmt in block:
        if isinstance(stmt, Region) and not isinstance(stmt, Loop):
            yield from _paths(stmt.body, (*around, stmt))
        else:
            yield from ((inner, (*around, stmt)) for inner in walk([stmt]))


def _uses(item: Block) -> tuple[dict[Buffer, list[Path]], dict[Buffer, Pipeline]]:
    """Where the compute warps use each buffer, or wait for it, and the pipelines of those that they wait for."""
    uses: dict[Buffer, list[Path]] = {}
    pipelines: dict[Buffer, Pipeline] = {}
    awaited: tuple[Pipeline, Path] | None = None
    for stmt, path in _paths(item):
        if isinstance(stmt, Await):
            awaited = stmt.pipeline, path
        for buffer in buffers_of(stmt):
            if isinstance(stmt, Bind) and buffer.asynchronous and awaited:
                pipelines[buffer], waited_at = awaited
                uses.setdefault(buffer, []).append(waited_at)
            uses.setdefault(buffer, []).append(path)
    return uses, pipelines


def _fills(item: Block) -> dict[Buffer, list[int]]:
    """The numbers of the producer's outermost statements that fill each buffer."""
    fills: dict[Buffer, list[int]] = {}
    for n, outermost in enumerate(item):
        for stmt in walk([outermost]):
            if isinstance(stmt, Fill | TmaLoad):
                fills.setdefault(stmt.buffer, []).append(n)
    return fills
