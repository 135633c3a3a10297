"""Waits, barriers, fences, pipelines and TMA. Each of these statements is one line."""

from turnout.dsl.ir.expressions import ZERO, apply
from turnout.dsl.ir.statements import Stmt
from turnout.lowering.emit.expressions import Expressions
from turnout.lowering.emit.writer import Writer
from turnout.lowering.ir.accesses import TmaStore
from turnout.lowering.ir.pipelines import Acquire, ArriveEmpty, Await, Expect, PipelineStmt, Publish, TmaLoad
from turnout.lowering.ir.sync import (
    AwaitCopies,
    AwaitMatmuls,
    AwaitStores,
    BlockBarrier,
    ClusterBarrier,
    Commit,
    CommitStores,
    Fence,
    NamedBarrier,
)
from turnout.lowering.ir.values import SHARED_BASE
from turnout.lowering.ir.work import DrawItem, PostItem, ReadItem


def spell_sync(stmt: Stmt, out: Writer, code: Expressions) -> str | None:
    """The statement's line, or None if it is of another kind."""
    match stmt:
        case Commit(keeps_a_branch=True):
            return "cute.arch.cp_async_commit_group()  # This empty group keeps the branch a branch."
        case Commit():
            return "cute.arch.cp_async_commit_group()"
        case AwaitCopies():
            return f"cute.arch.cp_async_wait_group({stmt.pending})"
        case AwaitMatmuls():
            return f"warpgroup.wait_group({stmt.pending})"
        case CommitStores():
            return "cute.arch.cp_async_bulk_commit_group()"
        case AwaitStores(written=True):
            return f"cute.arch.cp_async_bulk_wait_group({stmt.pending})"
        case AwaitStores():
            return f"cute.arch.cp_async_bulk_wait_group({stmt.pending}, read=True)"
        case Fence():
            return "cute.arch.fence_view_async_shared()"
        case BlockBarrier():
            return "cute.arch.sync_threads()"
        case ClusterBarrier():
            return "sync_cluster()"
        case NamedBarrier():
            function = "barrier_arrive" if stmt.only_arrives else "barrier"
            return f"cute.arch.{function}(barrier_id={code(stmt.number)}, number_of_threads={stmt.threads})"
        case TmaStore():
            function = "tma_add" if stmt.add else "tma_store"
            return f"{function}({code(stmt.address)}, {out.names[stmt.tensor_map]}, {code.listed(stmt.coordinates)})"
        case DrawItem():
            return f"{code.name(stmt.target)} = draw_item({code(stmt.counter)}, {code.typed(stmt.total)})"
        case PipelineStmt():
            return _on_pipeline(stmt, out, code)
    return None


def _on_pipeline(stmt: PipelineStmt, out: Writer, code: Expressions) -> str | None:
    pipeline = stmt.pipeline
    barriers = out.once(f"{pipeline.name}_pipeline", f"barriers({code(SHARED_BASE + pipeline.offset)})")
    slot = f"{barriers}, {pipeline.depth}, {code(stmt.count)}"
    match stmt:
        case Acquire():
            return f"await_empty({slot})"
        case Expect():
            return f"expect_bytes({slot}, {stmt.bytes})"
        case TmaLoad(buffer=buffer):
            start = apply("umod", stmt.count, buffer.depth) * buffer.slot_bytes if buffer.depth > 1 else ZERO
            destination = code(SHARED_BASE + buffer.offset + stmt.offset + start)
            arguments = [slot, destination, out.names[stmt.tensor_map], code.listed(stmt.coordinates)]
            if stmt.multicast:
                arguments.append(code(stmt.multicast))
            return f"{stmt.atom.spelling}({', '.join(arguments)})"
        case Publish():
            return f"publish_copies({slot})" if stmt.on_landing else f"publish({slot})"
        case Await():
            return f"await_full({slot})"
        case ArriveEmpty():
            return f"release({slot}, {code(stmt.rank)})" if stmt.rank else f"release({slot})"
        case PostItem():
            return f"post_item({slot}, {code(stmt.item)})"
        case ReadItem():
            return f"{code.name(stmt.target)} = read_item({slot})"
    return None
