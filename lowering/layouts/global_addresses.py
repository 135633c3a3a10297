"""Each thread's addresses in a tensor, 64-bit throughout, and the masks that keep them inside its edges."""

import math
from collections.abc import Sequence

from turnout.dsl.dtypes import i64
from turnout.dsl.ir.dependencies import definitions, depends_on
from turnout.dsl.ir.expressions import TRUE, ZERO, Expr, apply, values_in, wide
from turnout.dsl.ir.statements import Assign, Block, Box, Loop, Tensor, each
from turnout.lowering.ir.accesses import Addresses
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.tiles import Pool
from turnout.lowering.ir.values import Registers, define, steps, thread_offset
from turnout.lowering.layouts import boxes
from turnout.lowering.layouts.axis_layouts import AxisLayout, Threads, in_vectors

Offsets = dict[int, Expr]
"""By the tensor's dimension."""


class GlobalAddresses:
    """Each method defines the scalars that its result is made from by statements that it adds to `before`."""

    def __init__(self, launch: Launch) -> None:
        self.launch, self.ranges = launch, launch.ranges()
        self.defined = definitions(launch.body)
        self.indices = {loop.target for loop in each(Loop, launch.body)}

    def __call__(self, access: Box, axis_layouts: Sequence[AxisLayout], before: Block) -> Addresses:
        return self.along(range(len(access.origin)), access.tensor.address, access, axis_layouts, before)

    def for_copy(
        self, box: Box, is_whole: bool, threads: Threads, axis_layouts: Sequence[AxisLayout], before: Block
    ) -> Addresses:
        """The lanes that copy the same gathered rows each work out a few, and pool them. 0 stands for no row."""
        if box.is_dense:
            dense = self(box, axis_layouts, before)
            return dense.but(mask=TRUE) if is_whole else dense
        axis, dimensions = box.dimensions.index(None), range(len(box.origin))
        axis_layout, lanes = threads.pooled(axis_layouts[axis], axis_layouts[1 - axis])
        shape = tuple(size if n == axis else 1 for n, size in enumerate(box.shape))
        own = Registers("own_rows", i64, shape, axis_layouts=threads.projected([axis_layout] * 2, shape))
        pooled = Registers("rows_at", i64, shape, axis_layouts=threads.projected(axis_layouts, shape))
        rows = self.along(
            [n for n in dimensions if n != box.tensor.unit], box.tensor.address, box, axis_layouts, before
        )
        before += [Assign(own, apply("where", rows.mask, rows.address, 0)), Pool(pooled, own, lanes)]
        columns = [n for n in dimensions if n == box.tensor.unit]
        is_a_row = apply("ne", pooled, 0)
        gathered = self.along(columns, pooled, box.but(inside=is_a_row), axis_layouts, before)
        return gathered.but(mask=is_a_row) if is_whole else gathered

    def of_rows(self, box: Box, axis_layouts: Sequence[AxisLayout], width: int, before: Block) -> Addresses:
        """The address of a thread's first element in each row, and whether the row exists."""
        axis, dimensions = boxes.unit_axis(box) or 0, range(len(box.origin))
        firsts = in_vectors(axis_layouts, axis, axis_layouts[axis].count)
        own, static = self.offsets(dimensions, box, firsts, before)
        address = self.address(dimensions, box.tensor.address, box, own, static, width, before)
        others = [n for n in dimensions if n != box.tensor.unit]
        return Addresses(address, self.mask(box, others, own, static, before), axis, width)

    def along(
        self, dimensions: Sequence[int], address: Expr, access: Box, axis_layouts: Sequence[AxisLayout], before: Block
    ) -> Addresses:
        """Adds these dimensions' part to an address, and tests their edges."""
        axis = boxes.unit_axis(access) or 0
        width = math.gcd(boxes.access_width(access, self.ranges), axis_layouts[axis].run) if axis_layouts else 1
        own, static = self.offsets(dimensions, access, in_vectors(axis_layouts, axis, width), before)
        address = self.address(dimensions, address, access, own, static, width, before)
        return Addresses(address, self.mask(access, dimensions, own, static, before), axis, width)

    def offsets(
        self, dimensions: Sequence[int], access: Box, vectors: Sequence[AxisLayout], before: Block
    ) -> tuple[Offsets, Offsets]:
        """How far into the box the thread's first vector lies, and how far from that one each of its vectors."""
        own: Offsets = {}
        static: Offsets = {}
        for n, (dimension, axis_layout) in enumerate(zip(access.dimensions, vectors)):
            if dimension is None or dimension not in dimensions:
                continue
            own[dimension], static[dimension] = thread_offset(axis_layout), steps(access.shape, n, axis_layout.values)
            own[dimension] = define(before, f"{access.tensor.name}_{'row' if n == 0 else 'column'}", own[dimension])
        return own, static

    def address(
        self,
        dimensions: Sequence[int],
        address: Expr,
        access: Box,
        own: Offsets,
        static: Offsets,
        width: int,
        before: Block,
    ) -> Expr:
        tensor = access.tensor
        # What no loop changes comes first, so that the beginning of the sum is the same on every trip.
        origin = {n: access.origin[n] for n in dimensions}
        moving = {
            n: at for n, at in origin.items() if not self.indices.isdisjoint(depends_on(values_in(at), self.defined))
        }
        first = {n: at + own.get(n, 0) for n, at in origin.items()}
        for n in sorted(first, key=lambda n: (n in moving, n in own)):
            # A box that starts before the tensor lies wholly outside it if its start is a multiple of its size.
            unsigned = self.ranges.holds(origin[n] >= 0) or self.ranges.divisor(origin[n]) % access.size(n) == 0
            coordinate = wide(first[n]) & (2**32 - 1) if unsigned else wide(first[n])
            address += coordinate * self.pitch(tensor, n)
        if static and not address.shape:
            remark = f"{tensor.name} in global memory: a tile of {access.shape}, in vectors of {width}"
            address = define(before, f"{tensor.name}_gmem", address, remark)
        for n, at in static.items():
            address += wide(at) * self.pitch(tensor, n)
        return address

    def pitch(self, tensor: Tensor, dimension: int) -> Expr:
        """A stride in bytes."""
        stride = wide(tensor.strides[dimension]) * tensor.dtype.bytes
        return self.launch.on_host(f"{tensor.name}_pitch{dimension}", stride)

    def mask(self, box: Box, dimensions: Sequence[int], own: Offsets, static: Offsets, before: Block) -> Expr:
        """Which of a thread's vectors exist. An edge is tested only if the box is not provably inside it."""
        whole = box.inside
        each_vector: Expr = TRUE
        for dimension, start, stop in _edges(box, dimensions):
            first, last = box.origin[dimension], boxes.last_coordinate(box, dimension)
            for edge, op, extreme in ((start, "ge", first), (stop, "lt", last)):
                if self.ranges.holds(apply(op, extreme, edge)):
                    continue
                if self.ranges.divisor(edge - first) % box.size(dimension) == 0:  # The edge never cuts the box.
                    whole &= apply(op, first, edge)
                    continue
                along = "rows" if box.dimensions.index(dimension) == 0 else "columns"
                name = f"{box.tensor.name}_{along}_{'left' if op == 'lt' else 'skipped'}"
                each_vector &= apply(op, static[dimension], define(before, name, edge - first - own[dimension]))
        return define(before, f"{box.tensor.name}_inside", whole) & each_vector

    def is_whole(self, box: Box) -> Expr:
        """Whether no edge cuts the box along the dimensions in which it starts at a scalar."""
        whole = TRUE if box.inside.shape else box.inside
        for dimension, start, stop in _edges(box, [n for n, at in enumerate(box.origin) if not at.shape]):
            for test in (box.origin[dimension] >= start, boxes.last_coordinate(box, dimension) < stop):
                whole &= TRUE if self.ranges.holds(test) else test
        return whole

    def mask_if_whole(self, box: Box, axis_layouts: Sequence[AxisLayout], width: int, before: Block) -> Expr:
        """What is left of the mask where `is_whole` holds: the tests of the tiles of indices."""
        gathered = [n for n, at in enumerate(box.origin) if at.shape]
        own, static = self.offsets(gathered, box, in_vectors(axis_layouts, boxes.unit_axis(box) or 0, width), before)
        return self.mask(box if box.inside.shape else box.but(inside=TRUE), gathered, own, static, before)


def _edges(box: Box, dimensions: Sequence[int]) -> list[tuple[int, Expr, Expr]]:
    edges: list[tuple[int, Expr, Expr]] = [(n, ZERO, box.tensor.extents[n]) for n in dimensions]
    return edges + [(w.dimension, w.start, w.stop) for w in box.windows if w.dimension in dimensions]
