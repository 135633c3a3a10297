"""Turns every load, store and copy into each thread's byte addresses and masks."""

import math
from collections.abc import Sequence

from turnout.dsl.core import Layout
from turnout.dsl.ir.expressions import TRUE, ZERO, Expr, apply, rearrange, rearranged
from turnout.dsl.ir.statements import Block, Load, Print, Share, Stmt, Store, When, each, transform
from turnout.lowering.ir import machine as m
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.machine import spreads_of
from turnout.lowering.layouts import boxes, matmuls, shared_layouts
from turnout.lowering.layouts.axis_layouts import Spread, Threads, in_vectors
from turnout.lowering.layouts.global_addresses import GlobalAddresses
from turnout.lowering.layouts.shared_addresses import shared_address
from turnout.lowering.layouts.transposes import transposing
from turnout.lowering.targets.archs import VECTOR_BYTES


def address_accesses(launch: Launch) -> None:
    addresser = _Addresser(launch)

    def lowered(stmt: Stmt) -> Block | None:
        before: Block = []
        access = addresser.access(stmt, before)
        return [*(scalar.but(**stmt.at) for scalar in before), access] if access else None

    launch.body = transform(launch.body, lowered)


class _Addresser:
    def __init__(self, launch: Launch) -> None:
        self.launch, self.in_tensor = launch, GlobalAddresses(launch)
        self.fetched: dict[tuple[Expr, Expr], tuple[Expr, bool]] = {}
        self.slots = {tile: bind.slot for bind in each(m.Bind, launch.body) for tile in bind.target}
        self.slots |= {share.target: share.slot for share in each(m.ShareInto, launch.body)}  # type: ignore[misc]

    def access(self, stmt: Stmt, before: Block) -> Stmt | None:
        at = stmt.at
        store: Stmt
        match stmt:
            case Load(target=tile, access=access):
                return m.LoadVectors(tile, self.in_tensor(access, spreads_of(tile), before), "gmem", stmt.fill, **at)
            case Store(value=tile, access=access):
                store = m.StoreVectors(self.in_tensor(access, spreads_of(tile), before), tile, "gmem", stmt.add, **at)
                if stmt.add and access.is_dense and store.addresses.mask.shape:
                    # ptxas branches around each masked atomic, so a box that is wholly inside takes one branch.
                    whole, bare = self.in_tensor.is_whole(access), store.but(addresses=store.addresses.but(mask=TRUE))
                    store = When(TRUE, body=[When(whole, body=[bare]), When(apply("not", whole), body=[store])], **at)
                return self.once(store, spreads_of(tile))
            case Print(tiles=tiles):
                return self.once(stmt, spreads_of(tiles[0]) if tiles else ())
            case m.Fetch(target=fragment, operand=operand):
                view = operand if fragment.side == "A" else rearrange(operand, (1, 0))
                if stmt.step == 0 or (fragment, view) not in self.fetched:  # Later steps follow in the same block.
                    self.fetched[fragment, view] = self.matrices(view, fragment, before)
                return m.LoadMatrices(fragment, *self.fetched[fragment, view], stmt.step, **at)
            case m.Read(target=tile, value=view) if matmuls.moves_as_matrices(tile, view):
                return m.LoadMatrices(tile, *self.matrices(view, tile, before), **at)
            case m.Read(target=tile, value=view):
                return m.LoadVectors(tile, self.vectors(view, spreads_of(tile), before), "smem", **at)
            case Share(target=shared, value=tile):
                before.append(m.Bind((shared,), getattr(stmt, "slot", ZERO)))  # type: ignore[arg-type]
                has_stmatrix = self.launch.target.warpgroups and self.launch.schedule.blocks == 1
                if has_stmatrix and matmuls.moves_as_matrices(tile, shared):
                    store = m.StoreMatrices(*self.matrices(shared, tile, before), tile, **at)
                else:
                    store = m.StoreVectors(self.vectors(shared, spreads_of(tile), before), tile, "smem", **at)
                return self.once(store, spreads_of(tile))
            case m.Fill(buffer=buffer, box=box):
                axis, copiers = boxes.unit_axis(box) or 0, self.launch.copiers(stmt.by_producer)
                spreads = copiers.chunks(box.shape, buffer.dtype, axis)
                source = self.in_tensor.for_copy(box, copiers, spreads, before)
                if not self.in_tensor.facts.holds(stmt.wanted):
                    source = source.but(mask=stmt.wanted & source.mask)
                vectors = in_vectors(spreads, axis, VECTOR_BYTES // buffer.dtype.bytes)
                destination = shared_address(buffer, stmt.slot, (0, 1), box.shape, vectors, before)
                copy = m.CopyVectors(destination, source, tuple(spread.count for spread in vectors), **at)
                return self.once(copy, spreads, copiers)
            case m.Transpose():
                return transposing(stmt, before)
        return None

    def once(self, stmt: Stmt, spreads: Sequence[Spread], threads: Threads | None = None) -> Stmt:
        """Of the threads that hold copies of an element, only the first writes it."""
        threads = threads or self.launch.threads
        spare = [n for n in range(len(threads.radices)) if not any(n in spread.digits for spread in spreads)]
        copy = m.thread_offset(threads.spread(threads.strides(spare, 1), Layout(1)))
        return When(apply("eq", copy, 0), body=[stmt], **stmt.at) if spare else stmt

    def in_shared(self, view: Expr, spreads: Sequence[Spread], before: Block) -> Expr:
        tile, axes = rearranged(view)
        assert isinstance(tile, m.Shared)
        return shared_address(tile.buffer, self.slots.get(tile, ZERO), axes, view.shape, spreads, before)

    def vectors(self, view: Expr, spreads: Sequence[Spread], before: Block) -> m.Addresses:
        axis, run = shared_layouts.contiguity(view)
        width = math.gcd(run, spreads[axis].run) if spreads else 1
        return m.Addresses(self.in_shared(view, in_vectors(spreads, axis, width), before), TRUE, axis, width)

    def matrices(self, view: Expr, tile: Expr, before: Block) -> tuple[Expr, bool]:
        """The rows that lanes point ldmatrix or stmatrix at, and whether it must transpose."""
        axis, _ = shared_layouts.contiguity(view)
        by_columns = isinstance(tile, m.Fragment) and tile.side == "B"
        return self.in_shared(view, matmuls.matrix_rows(spreads_of(tile), axis, by_columns), before), axis == 0
