"""Each thread's addresses in a tensor, 64-bit throughout, and the masks that keep them inside its edges."""

import math
from collections.abc import Sequence

from turnout.dsl.dtypes import i32, i64
from turnout.dsl.ir.dependencies import definitions, depends_on
from turnout.dsl.ir.expressions import TRUE, ZERO, Const, Expr, Value, apply, values_in, wide
from turnout.dsl.ir.statements import Assign, Block, Box, Loop, Tensor, each
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.machine import Addresses, Pool, Registers, steps, thread_offset
from turnout.lowering.layouts import boxes
from turnout.lowering.layouts.axis_layouts import Spread, Threads, in_vectors


class GlobalAddresses:
    def __init__(self, launch: Launch) -> None:
        self.launch, self.facts = launch, launch.facts()
        self.defined = definitions(launch.body)
        self.indices = {loop.target for loop in each(Loop, launch.body)}

    def __call__(self, access: Box, spreads: Sequence[Spread], before: Block) -> Addresses:
        """Named scalars are added to `before`."""
        return self.along(range(len(access.origin)), access.tensor.address, access, spreads, before)

    def for_copy(self, box: Box, threads: Threads, spreads: Sequence[Spread], before: Block) -> Addresses:
        """The lanes that copy the same gathered rows each work out a few, and pool them. 0 stands for no row."""
        if box.is_dense:
            return self(box, spreads, before)
        axis, dimensions = box.dimensions.index(None), range(len(box.origin))
        spread, lanes = threads.pooled(spreads[axis], spreads[1 - axis])
        shape = tuple(size if n == axis else 1 for n, size in enumerate(box.shape))
        own = Registers("own_rows", i64, shape, spreads=threads.projected([spread] * 2, shape))
        pooled = Registers("rows_at", i64, shape, spreads=threads.projected(spreads, shape))
        rows = self.along([n for n in dimensions if n != box.tensor.unit], box.tensor.address, box, spreads, before)
        before += [Assign(own, apply("where", rows.mask, rows.address, 0)), Pool(pooled, own, lanes)]
        columns = [n for n in dimensions if n == box.tensor.unit]
        return self.along(columns, pooled, box.but(inside=apply("ne", pooled, 0)), spreads, before)

    def along(
        self, dimensions: Sequence[int], address: Expr, access: Box, spreads: Sequence[Spread], before: Block
    ) -> Addresses:
        """Adds these dimensions' part to an address, and tests their edges."""
        axis = boxes.unit_axis(access) or 0
        width = math.gcd(boxes.access_width(access, self.facts), spreads[axis].run) if spreads else 1
        own: dict[int, Expr] = {}
        static: dict[int, Expr] = {}
        for n, (dimension, spread) in enumerate(zip(access.dimensions, in_vectors(spreads, axis, width))):
            if dimension is None or dimension not in dimensions:
                continue
            own[dimension], static[dimension] = thread_offset(spread), steps(access.shape, n, spread.values)
            if not isinstance(own[dimension], Const):
                before.append(Assign(named := Value("row" if n == 0 else "column", i32), own[dimension]))
                own[dimension] = named
        # What no loop changes comes first, so that the beginning of the sum is the same on every trip.
        origin = {n: access.origin[n] for n in dimensions}
        moving = {
            n: at for n, at in origin.items() if not self.indices.isdisjoint(depends_on(values_in(at), self.defined))
        }
        first = {n: at + own.get(n, 0) for n, at in origin.items()}
        for n in sorted(first, key=lambda n: (n in moving, n in own)):
            # A box that starts before the tensor lies wholly outside it if its start is a multiple of its size.
            unsigned = self.facts.holds(origin[n] >= 0) or self.facts.divisor(origin[n]) % access.size(n) == 0
            address += (wide(first[n]) & 2**32 - 1 if unsigned else wide(first[n])) * self.pitch(access.tensor, n)
        for n, at in static.items():
            address += wide(at) * self.pitch(access.tensor, n)
        return Addresses(address, self.mask(access, dimensions, own, static), axis, width)

    def pitch(self, tensor: Tensor, dimension: int) -> Expr:
        stride = wide(tensor.strides[dimension]) * tensor.dtype.bytes
        return self.launch.on_host(f"{tensor.name}_pitch{dimension}", stride)

    def mask(self, box: Box, dimensions: Sequence[int], own: dict[int, Expr], static: dict[int, Expr]) -> Expr:
        """Tests an edge only if the box is not provably inside it."""
        whole = box.inside
        each_vector: Expr = TRUE
        for dimension, start, stop in _edges(box, dimensions):
            first, last = box.origin[dimension], boxes.last_coordinate(box, dimension)
            for edge, op, extreme in ((start, "ge", first), (stop, "lt", last)):
                if self.facts.holds(apply(op, extreme, edge)):
                    continue
                if self.facts.divisor(edge - first) % box.size(dimension) == 0:  # The edge never cuts the box.
                    whole &= apply(op, first, edge)
                else:
                    each_vector &= apply(op, static[dimension], edge - first - own[dimension])
        return whole & each_vector

    def is_whole(self, box: Box) -> Expr:
        """Whether every element of a dense box exists."""
        whole = box.inside
        for dimension, start, stop in _edges(box, range(len(box.origin))):
            for test in (box.origin[dimension] >= start, boxes.last_coordinate(box, dimension) < stop):
                whole &= TRUE if self.facts.holds(test) else test
        return whole


def _edges(box: Box, dimensions: Sequence[int]) -> list[tuple[int, Expr, Expr]]:
    edges: list[tuple[int, Expr, Expr]] = [(n, ZERO, box.tensor.extents[n]) for n in dimensions]
    return edges + [(w.dimension, w.start, w.stop) for w in box.windows if w.dimension in dimensions]
