"""Turns every load, store and copy into each thread's byte addresses, and the masks that keep it inside its tensor."""

import math
from collections.abc import Sequence

from turnout.dsl.core import Layout
from turnout.dsl.ir.expressions import TRUE, ZERO, Expr, Value, apply, rearrange, rearranged
from turnout.dsl.ir.statements import (
    Assign,
    Block,
    Load,
    Print,
    Region,
    Share,
    Stmt,
    Store,
    When,
    each,
    transform,
    writes,
)
from turnout.lowering.ir.accesses import (
    Addresses,
    CopyVectors,
    LoadMatrices,
    LoadSpans,
    LoadVectors,
    Realign,
    StoreMatrices,
    StoreVectors,
)
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.pipelines import Bind, Fill, Transpose
from turnout.lowering.ir.products import Fetch
from turnout.lowering.ir.tiles import Read, ShareInto
from turnout.lowering.ir.values import Fragment, Shared, layouts_of, thread_offset
from turnout.lowering.layouts import boxes, shared_layouts
from turnout.lowering.layouts.axis_layouts import AxisLayout, Threads, in_vectors
from turnout.lowering.layouts.global_addresses import GlobalAddresses
from turnout.lowering.layouts.matrices import matrix_atom, pointed_rows
from turnout.lowering.layouts.runs import RunAccesses
from turnout.lowering.layouts.shared_addresses import shared_address
from turnout.lowering.layouts.transposes import transposing_copy, transposing_fetch
from turnout.lowering.passes.contracts import contract
from turnout.lowering.passes.properties import ADDRESSED, LAYOUTS_INFERRED, MEMORY_ALLOCATED, STAGING_EXPANDED
from turnout.lowering.targets.limits import VECTOR_BYTES


@contract(needs=[LAYOUTS_INFERRED, MEMORY_ALLOCATED, STAGING_EXPANDED], leaves=[ADDRESSED])
def address_accesses(launch: Launch) -> None:
    addresser = _Addresser(launch)

    def lowered(stmt: Stmt) -> Block | None:
        before: Block = []
        access = addresser.access(stmt, before)
        return [*(step.but(**stmt.at) for step in before), access] if access else None

    launch.body = _with_loads_together(transform(launch.body, lowered))


def _with_loads_together(block: Block) -> Block:
    """A `Realign` waits for its spans. So it moves down past other loads, which are then in flight at the same time."""
    result: Block = []
    waiting: Block = []
    for stmt in block:
        if isinstance(stmt, Region):
            stmt = stmt.but(body=_with_loads_together(stmt.body))
        is_load = isinstance(stmt, Assign | LoadSpans | LoadVectors | Realign)
        if not (is_load and writes(waiting).isdisjoint([*stmt.reads, *stmt.writes])):
            result += waiting
            waiting = []
        (waiting if isinstance(stmt, Realign) else result).append(stmt)
    return result + waiting


class _Addresser:
    """Each method defines the scalars that its result is made from by statements that it adds to `before`."""

    def __init__(self, launch: Launch) -> None:
        self.launch, self.in_tensor = launch, GlobalAddresses(launch)
        self.in_runs = RunAccesses(self.in_tensor)
        self.fetched: dict[Fragment, tuple[Expr, Expr]] = {}  # the last view that each was fetched from, and where
        self.slots: dict[Value, Expr] = {tile: bind.slot for bind in each(Bind, launch.body) for tile in bind.target}
        self.slots |= {share.target: share.slot for share in each(ShareInto, launch.body)}

    def access(self, stmt: Stmt, before: Block) -> Stmt | None:
        match stmt:
            case Load():
                return self.in_runs.load(stmt, before) or self.load(stmt, before)
            case Store():
                return self.once(self.in_runs.store(stmt, before) or self.store(stmt, before), layouts_of(stmt.value))
            case Print(tiles=tiles):
                return self.once(stmt, layouts_of(tiles[0]) if tiles else ())
            case Fetch():
                return self.fetch(stmt, before)
            case Read():
                return self.read(stmt, before)
            case Share():
                return self.once(self.share(stmt, before), layouts_of(stmt.value))
            case Fill():
                return self.fill(stmt, before)
            case Transpose():
                return transposing_copy(stmt, before)
        return None

    def load(self, stmt: Load, before: Block) -> Stmt:
        addresses = self.in_tensor(stmt.access, layouts_of(stmt.target), before)
        return LoadVectors(stmt.target, addresses, "global", stmt.fill, **stmt.at)

    def store(self, stmt: Store, before: Block) -> Stmt:
        addresses = self.in_tensor(stmt.access, layouts_of(stmt.value), before)
        store = StoreVectors(addresses, stmt.value, "global", stmt.add, **stmt.at)
        if not (stmt.add and addresses.mask.shape):
            return store
        # ptxas branches around each masked atomic. So a box that is wholly inside takes one branch and no masks, or
        # one for each of its rows if those are scattered.
        of_rows = self.in_tensor.mask_if_whole(stmt.access, layouts_of(stmt.value), addresses.width, before)
        if of_rows.shape == addresses.mask.shape:
            return store
        is_whole = self.in_tensor.is_whole(stmt.access)
        unmasked = store.but(addresses=addresses.but(mask=of_rows))
        cases: Block = [When(is_whole, body=[unmasked]), When(apply("not", is_whole), body=[store])]
        return When(TRUE, body=cases, **stmt.at)

    def fetch(self, stmt: Fetch, before: Block) -> Stmt:
        fragment = stmt.target
        view = stmt.operand if fragment.side == "A" else rearrange(stmt.operand, (1, 0))
        last_view, address = self.fetched.get(fragment, (None, ZERO))
        if stmt.step == 0 or last_view != view:  # Later steps follow in the same block, and share its addresses.
            if stmt.atom.transposes and fragment.dtype.bytes == 1:
                address = transposing_fetch(stmt, view, self.slot_of(view), before)
            else:
                address = self.matrices(view, fragment, before)
            self.fetched[fragment] = view, address
        return LoadMatrices(fragment, address, stmt.atom, stmt.step, stmt.permuted_k, **stmt.at)

    def read(self, stmt: Read, before: Block) -> Stmt:
        tile, view = stmt.target, stmt.value
        if atom := matrix_atom(self.launch, tile, view, "shared", "registers"):
            return LoadMatrices(tile, self.matrices(view, tile, before), atom, **stmt.at)
        return LoadVectors(tile, self.vectors(view, layouts_of(tile), before), "shared", **stmt.at)

    def share(self, stmt: Share, before: Block) -> Stmt:
        shared, tile = stmt.target, stmt.value
        assert isinstance(shared, Shared)
        before.append(Bind((shared,), self.slot_of(shared)))
        atom = matrix_atom(self.launch, tile, shared, "registers", "shared")
        if atom and self.launch.schedule.blocks == 1:  # stmatrix cannot reach another block's memory.
            return StoreMatrices(self.matrices(shared, tile, before, is_stored=True), atom, tile, **stmt.at)
        return StoreVectors(self.vectors(shared, layouts_of(tile), before), tile, "shared", **stmt.at)

    def fill(self, stmt: Fill, before: Block) -> Stmt:
        buffer, box = stmt.buffer, stmt.box
        axis, copiers = boxes.unit_axis(box) or 0, self.launch.copiers(stmt.by_producer)
        layouts = copiers.chunks(box.shape, buffer.dtype, axis)
        source = self.in_tensor.for_copy(box, stmt.is_whole, copiers, layouts, before)
        if not self.in_tensor.ranges.holds(stmt.wanted):
            source = source.but(mask=stmt.wanted & source.mask)
        vectors = in_vectors(layouts, axis, VECTOR_BYTES // buffer.dtype.bytes)
        destination = shared_address(buffer, stmt.slot, range(len(box.shape)), box.shape, vectors, before)
        copy = CopyVectors(destination, source, tuple(along.count for along in vectors), stmt.atom, **stmt.at)
        return self.once(copy, layouts, copiers)

    def once(self, stmt: Stmt, layouts: Sequence[AxisLayout], threads: Threads | None = None) -> Stmt:
        """Of the threads that hold copies of an element, only the first writes it."""
        threads = threads or self.launch.threads
        spare = [n for n in range(len(threads.radices)) if not any(n in along.digits for along in layouts)]
        if not spare:
            return stmt
        number_of_copy = thread_offset(threads.axis_layout(threads.strides(spare, 1), Layout(1)))
        return When(apply("eq", number_of_copy, 0), body=[stmt], **stmt.at)

    def slot_of(self, view: Expr) -> Expr:
        tile = rearranged(view)[0]
        assert isinstance(tile, Shared)
        return self.slots.get(tile, ZERO)

    def in_shared(self, view: Expr, layouts: Sequence[AxisLayout], before: Block) -> Expr:
        tile, axes = rearranged(view)
        assert isinstance(tile, Shared)
        return shared_address(tile.buffer, self.slot_of(tile), axes, view.shape, layouts, before)

    def vectors(self, view: Expr, layouts: Sequence[AxisLayout], before: Block) -> Addresses:
        axis, run = shared_layouts.contiguity(view)
        width = math.gcd(run, layouts[axis].run) if layouts else 1
        return Addresses(self.in_shared(view, in_vectors(layouts, axis, width), before), TRUE, axis, width)

    def matrices(self, view: Expr, tile: Expr, before: Block, is_stored: bool = False) -> Expr:
        """Where the lanes point ldmatrix or stmatrix."""
        contiguous, _ = shared_layouts.contiguity(view)
        return self.in_shared(view, pointed_rows(tile, contiguous, is_stored), before)
