"""One role's function: its loops, rings and barriers. Work on tiles is passed on."""

from contextlib import AbstractContextManager, nullcontext

from turnout.dsl.ir.expressions import Expr, Value, apply
from turnout.dsl.ir.statements import Assign, Block, Declare, Loop, Matmul, Print, Reduce, Stmt, When, each, walk
from turnout.lowering.emit.matrices import FIRST_STORE_BARRIER, MatrixEmitter
from turnout.lowering.emit.scans import emit_scan
from turnout.lowering.emit.tiles import TileEmitter
from turnout.lowering.emit.writer import Names, Writer
from turnout.lowering.ir import machine as m
from turnout.lowering.ir.launch import Launch
from turnout.lowering.targets.archs import WARPGROUP

COMPUTE_BARRIER = 1


def emit_role(launch: Launch, role: m.Role, parameters: Names) -> list[str]:
    """The lines of the function's body."""
    emitter = _RoleEmitter(launch, role, Writer(Names(parameters)))
    emitter.block(role.body)
    if any(isinstance(stmt, m.TmaStore | m.TmaAdd) for stmt in walk(role.body)):
        emitter.out.line("cute.arch.cp_async_bulk_wait_group(0, read=True)")
    return emitter.out.setup + emitter.out.lines


class _RoleEmitter:
    def __init__(self, launch: Launch, role: m.Role, out: Writer) -> None:
        self.launch, self.role, self.out = launch, role, out
        statements = list(walk(role.body))
        products = [stmt for stmt in statements if isinstance(stmt, Matmul | m.Mma)]
        operands = {stmt.a for stmt in products if isinstance(stmt.a, Value)}
        operands |= {stmt.value for stmt in each(m.Unweave, role.body)}
        fragments = operands | {stmt.target for stmt in products}
        fragments |= {stmt.target for stmt in statements if isinstance(stmt, m.LoadMatrices | m.Unweave)}
        fragments |= {v for stmt in statements if isinstance(stmt, m.StoreMatrices | m.TmaStore) for v in stmt.reads}
        self.tiles = TileEmitter(launch, out, fragments, operands)
        self.matrices = MatrixEmitter(launch, self.tiles)
        self.code = self.tiles.code
        # wgmma reads through the async proxy, so what threads wrote for it needs a fence before their barrier.
        tiles = [tile for stmt in each(Matmul, role.body) for tile in stmt.reads if isinstance(tile, m.Shared)]
        self.fenced = any(not tile.buffer.asynchronous for tile in tiles)

    def block(self, block: Block) -> None:
        for stmt in block:
            if isinstance(stmt, m.Bind):
                self.matrices.slots.update(dict.fromkeys(stmt.target, stmt.slot))
            elif not (isinstance(stmt, Declare) and not stmt.target.shape and self.is_set_next(block, stmt)):
                self.out.cite(stmt.source)
                self.statement(stmt)

    @staticmethod
    def is_set_next(block: Block, declaration: Declare) -> bool:
        following = block[block.index(declaration) + 1 :][:1]
        return any(isinstance(stmt, Assign) and stmt.target is declaration.target for stmt in following)

    def statement(self, stmt: Stmt) -> None:
        line = self.out.line
        match stmt:
            case Declare(target=target):
                self.tiles.declare(target)
            case Assign():
                self.tiles.assign(stmt)
            case Reduce():
                self.tiles.reduce(stmt)
            case m.Shuffle():
                self.tiles.shuffle(stmt)
            case m.ScanStep():
                emit_scan(self.tiles, stmt)
            case Print():
                self.tiles.print(stmt)
            case m.Pool():
                self.tiles.pool(stmt)
            case m.Vote():
                self.tiles.vote(stmt)
            case m.LoadVectors():
                self.tiles.load(stmt)
            case m.StoreVectors():
                self.tiles.store(stmt)
            case m.CopyVectors():
                self.tiles.copy(stmt)
            case m.LoadMatrices() | m.StoreMatrices():
                self.matrices.move(stmt)
            case m.TransposeMatrices():
                self.matrices.transpose(stmt)
            case m.Unweave():
                self.matrices.unweave(stmt)
            case m.Mma():
                self.matrices.mma_step(stmt)
            case Matmul():
                self.matrices.wgmma(stmt)
            case m.Promote():
                self.tiles.promote(stmt)
            case m.TmaStore():
                self.matrices.tma_store(stmt)
            case m.AwaitStaging():
                line(f"await_staging({self.matrices.leader()}, {self.matrices.group_barrier()})")
            case m.TmaAdd():
                self.matrices.tma_add(stmt)
            case m.Commit():
                line("cute.arch.cp_async_commit_group()")
            case m.AwaitCopies(pending=pending):
                line(f"cute.arch.cp_async_wait_group({pending})")
            case m.AwaitMatmuls(pending=pending):
                line(f"warpgroup.wait_group({pending})")
            case m.Barrier():
                self.barrier()
            case m.Turn(take=take):
                self.turn(take)
            case m.RingStmt():
                self.ring_statement(stmt)
            case When():
                with self.out.block(f"if {self.code.typed(stmt.condition)}"):
                    self.block(stmt.body)
            case Loop():
                self.loop(stmt)
            case m.Items():
                self.items(stmt)
            case _:
                raise AssertionError(f"{type(stmt).__name__} was not lowered")

    def loop(self, loop: Loop) -> None:
        bounds = [loop.stop - 1, loop.start - 1] if loop.reverse else [loop.start, loop.stop]
        arguments = ", ".join([*map(self.code, bounds), *["-1"] * loop.reverse])
        with self.out.block(f"for {self.code.name(loop.target)} in cutlass.range({arguments}, unroll=1)"):
            self.block(loop.body)

    def items(self, items: m.Items) -> None:
        launch, line = self.launch, self.out.line
        item, total, first = self.code.name(items.target), self.code.typed(items.total), self.code(_first_item(launch))
        if not launch.schedule.persistent:
            line(f"{item} = {first}")
            self.block(items.body)
            return
        if launch.tickets is None:
            stride = "cute.arch.grid_dim()[0]" + f" // {launch.cluster}" * (launch.cluster > 1)
            with self.out.block(f"for {item} in cutlass.range({first}, {total}, {stride}, unroll=1)"):
                self.block(items.body)
            return
        assert launch.counter is not None
        count, drawn = self.out.names("tickets", "ticket_count"), self.out.names("drawn", "drawn")
        ticket, producing = f"{self.ring(launch.tickets)}, {count}", self.role.name == "produce"
        line(f"{count} = Int32(0)")
        line(f"{item} = {first}")
        with self.out.block(f"while {item} < {total}"):
            if producing:
                line(f"{drawn} = Int32(0)")
                with self.first(m.THREAD):
                    line(f"{drawn} = draw_item({self.code(launch.counter)}, {total})")
            self.block(items.body)
            if producing:
                with self.first(m.WARP_INDEX):
                    line(f"await_empty({ticket})")
                    with self.first(m.THREAD):
                        line(f"post_item({ticket}, {drawn})")
            line(f"{item} = {drawn if len(self.role.threads) == 1 else f'receive_item({ticket})'}")
            line(f"{count} += 1")

    def first(self, index: Value) -> AbstractContextManager[None]:
        """For the role's first thread, or its first warp."""
        return self.out.block(f"if {self.code(index)} == 0") if len(self.role.threads) > 1 else nullcontext()

    def barrier(self) -> None:
        if self.fenced:
            self.out.line("cute.arch.fence_view_async_shared()")
        if self.launch.schedule.blocks > 1:
            self.out.line("sync_cluster()")
        elif self.launch.rings:
            threads = self.launch.schedule.threads
            self.out.line(f"cute.arch.barrier(barrier_id={COMPUTE_BARRIER}, number_of_threads={threads})")
        else:
            self.out.line("cute.arch.sync_threads()")

    def turn(self, take: bool) -> None:
        groups = self.launch.groups
        whose = m.GROUP if take else 1 - m.GROUP if groups == 2 else apply("umod", m.GROUP + 1, groups)
        barrier = self.out.once("my_turn" if take else "next_turn", self.code(whose + (FIRST_STORE_BARRIER + groups)))
        function = "barrier" if take else "barrier_arrive"
        self.out.line(f"cute.arch.{function}(barrier_id={barrier}, number_of_threads={2 * WARPGROUP})")

    def ring(self, ring: m.Ring) -> str:
        return (
            f"{self.out.once(f'{ring.name}_ring', f'barriers({self.code(m.SHARED_BASE + ring.offset)})')}, {ring.depth}"
        )

    def ring_statement(self, stmt: m.RingStmt) -> None:
        line, slot = self.out.line, f"{self.ring(stmt.ring)}, {self.code(stmt.count)}"
        match stmt:
            case m.Acquire():
                line(f"await_empty({slot})")
            case m.Expect():
                line(f"expect_bytes({slot}, {stmt.bytes})")
            case m.Publish(ring=ring):
                line(f"publish_copies({slot})" if ring.engine == "copy" else f"publish({slot})")
            case m.Await(ring=ring):
                line(f"await_full({slot})")
                if ring.engine == "copy" and self.role.name == "compute":  # wgmma reads through the async proxy.
                    line("cute.arch.fence_view_async_shared()")
            case m.TmaLoad(buffer=buffer):
                place = apply("umod", stmt.count, buffer.depth) * buffer.slot_bytes if buffer.depth > 1 else 0
                destination = self.code(m.SHARED_BASE + buffer.offset + stmt.offset + place)
                arguments = [slot, destination, self.out.names(stmt.tensor_map, "")]
                arguments.append(f"[{', '.join(map(self.code, stmt.coordinates))}]")
                arguments += [self.code(stmt.multicast)] if stmt.multicast else []
                line(f"tma_load({', '.join(arguments)})")
            case m.Release(every_thread=True):
                line("cute.arch.fence_view_async_shared()")
                line(f"release({slot})")
            case m.Release(ring=ring):
                # The first threads of a warpgroup tell one block of the cluster each.
                rank = self.out.once("in_group", self.code(m.THREAD % WARPGROUP))
                with self.out.block(f"if {rank} < {self.launch.cluster}" if ring.multicast else f"if {rank} == 0"):
                    line(f"release({slot}, {rank})" if ring.multicast else f"release({slot})")


def _first_item(launch: Launch) -> Expr:
    return m.BLOCK // launch.cluster
