"""Each thread's addresses in a tensor, 64-bit throughout, and the masks that keep them inside its edges."""

import math
from collections.abc import Sequence

from turnout.dsl.dtypes import i32
from turnout.dsl.ir.dependencies import definitions, depends_on
from turnout.dsl.ir.expressions import TRUE, ZERO, Const, Expr, Value, apply, values_in, wide
from turnout.dsl.ir.statements import Assign, Block, Box, Gather, Loop, Tensor, each
from turnout.lowering import boxes
from turnout.lowering.launch import Launch
from turnout.lowering.machine import Addresses, steps, thread_offset
from turnout.lowering.spreads import Spread, in_vectors


class GlobalAddresses:
    def __init__(self, launch: Launch) -> None:
        self.launch, self.facts = launch, launch.facts()
        self.defined = definitions(launch.body)
        self.indices = {loop.target for loop in each(Loop, launch.body)}

    def __call__(self, access: Box | Gather, spreads: Sequence[Spread], before: Block) -> Addresses:
        """Named scalars are added to `before`."""
        if isinstance(access, Gather):
            return self.gathered(access)
        axis = boxes.unit_axis(access) or 0
        width = math.gcd(boxes.access_width(access, self.facts), spreads[axis].run) if spreads else 1
        own: dict[int, Expr] = {}
        static: dict[int, Expr] = {}
        for n, (dimension, spread) in enumerate(zip(access.dimensions, in_vectors(spreads, axis, width))):
            own[dimension], static[dimension] = thread_offset(spread), steps(access.shape, n, spread.values)
            if not isinstance(own[dimension], Const):
                before.append(Assign(named := Value("row" if n == 0 else "column", i32), own[dimension]))
                own[dimension] = named
        # What no loop changes comes first, so that the beginning of the sum is the same on every trip.
        origin = dict(enumerate(access.origin))
        moving = {
            n: at for n, at in origin.items() if not self.indices.isdisjoint(depends_on(values_in(at), self.defined))
        }
        address: Expr = access.tensor.address
        first = {n: at + own.get(n, 0) for n, at in origin.items()}
        for n in sorted(first, key=lambda n: (n in moving, n in own)):
            # A box that starts before the tensor lies wholly outside it if its start is a multiple of its size.
            size = dict(zip(access.dimensions, access.shape)).get(n, 1)
            unsigned = self.facts.holds(origin[n] >= 0) or self.facts.divisor(origin[n]) % size == 0
            address += (wide(first[n]) & 2**32 - 1 if unsigned else wide(first[n])) * self.pitch(access.tensor, n)
        for n, at in static.items():
            address += wide(at) * self.pitch(access.tensor, n)
        return Addresses(address, self.mask(access, own, static), axis, width)

    def pitch(self, tensor: Tensor, dimension: int) -> Expr:
        stride = wide(tensor.strides[dimension]) * tensor.dtype.bytes
        return self.launch.on_host(f"{tensor.name}_pitch{dimension}", stride)

    def gathered(self, access: Gather) -> Addresses:
        address: Expr = access.tensor.address
        mask = access.inside
        for n, (at, extent) in enumerate(zip(access.coordinates, access.tensor.extents)):
            address += wide(at) * self.pitch(access.tensor, n)
            mask &= (at >= 0) & (at < extent)
        return Addresses(address, mask)

    def mask(self, box: Box, own: dict[int, Expr], static: dict[int, Expr]) -> Expr:
        """Tests an edge only if the box is not provably inside it."""
        whole: Expr = TRUE
        each_vector: Expr = TRUE
        edges = [(n, ZERO, extent) for n, extent in enumerate(box.tensor.extents)]
        for dimension, start, stop in edges + [(w.dimension, w.start, w.stop) for w in box.windows]:
            first, last = box.origin[dimension], boxes.last_coordinate(box, dimension)
            size = dict(zip(box.dimensions, box.shape)).get(dimension, 1)
            for edge, op, extreme in ((start, "ge", first), (stop, "lt", last)):
                if self.facts.holds(apply(op, extreme, edge)):
                    continue
                if self.facts.divisor(edge - first) % size == 0:  # The edge never cuts the box.
                    whole &= apply(op, first, edge)
                else:
                    each_vector &= apply(op, static[dimension], edge - first - own[dimension])
        return whole & each_vector
