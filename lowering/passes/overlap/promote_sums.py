"""Adds FP8 products into f32 often enough that the error of a sum does not grow with its length.

An FP8 wgmma keeps 13 bits of its accumulator and cuts toward zero, so a sum of 8,192 positive terms falls 13% short.
No wgmma may therefore add up more than the schedule's `promote_every` terms. Each starts a partial sum instead, which
ordinary additions then "promote" into the kernel's own variable.

A loop that only accumulates is cut into runs of trips, so that its wgmmas still follow one another with no wait:

    for j in trips:                     for run in runs of trips:
        acc += a @ b        becomes         part = 0
                                            for j in run:
                                                part += a @ b
                                            acc += part

Any other product is promoted on its own, and as late as possible, so that other work hides under it. A scaling that
comes just before rides along for free. Where the registers cannot hold a second accumulator, it goes a few columns
at a time:

    acc *= scale                        part = a @ b[:, :64]
    acc += a @ b            becomes     acc[:, :64] = acc[:, :64] * scale + part
    softmax()                           part = a @ b[:, 64:]
                                        softmax()
                                        acc[:, 64:] = acc[:, 64:] * scale + part

Products by mma.sync are promoted as they are spelled out, in `expand_matmuls`.
"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace

from turnout.dsl.dtypes import f32, i32
from turnout.dsl.ir.expressions import ZERO, Apply, Expr, Value, apply, const, values_in
from turnout.dsl.ir.statements import (
    Assign,
    Block,
    Declare,
    Loop,
    Matmul,
    Region,
    Stmt,
    each,
    replace_values,
    transform,
    walk,
)
from turnout.lowering.analysis import register_budget
from turnout.lowering.analysis.liveness import Live, live_after_each, live_at_end_of, live_before
from turnout.lowering.analysis.register_budget import taken_by
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.products import Product, ProductSlice, Promote
from turnout.lowering.ir.values import Registers
from turnout.lowering.layouts.matmuls import accumulator_layouts
from turnout.lowering.passes.contracts import contract, holds_if_none
from turnout.lowering.passes.properties import PRODUCTS_EXPANDED, ROLES_ASSIGNED
from turnout.lowering.targets.mma_atoms import MmaAtom

SCALAR_REGISTERS = 12  # what a tight loop needs for its counters, masks and addresses
FEWEST_COLUMNS = 32  # Where no slice fits, ptxas spills to make room for one of at least so many.


@holds_if_none("a product whose sums are short adds only to a partial sum")
def SUMS_ARE_SHORT(launch: Launch) -> Iterator[Stmt]:
    parts = {promotion.part for promotion in each(Promote, launch.body)}
    for product in each(Product, launch.body) if launch.schedule.promote_every else ():
        if _is_short_sum(product) and product.target not in parts:
            yield product


@contract(needs=[ROLES_ASSIGNED, PRODUCTS_EXPANDED], leaves=[SUMS_ARE_SHORT])
def promote_sums(launch: Launch) -> None:
    if launch.schedule.promote_every and any(product.atom.short_sums for product in each(Product, launch.body)):
        launch.body = _Promoter(launch).block(_with_long_products_as_sums(launch), Live())


def _with_long_products_as_sums(launch: Launch) -> Block:
    """One product may have more terms than a period by itself. It becomes a sum that starts from zero."""
    variables: dict[Value, Expr] = {}

    def as_sum(stmt: Stmt) -> Block | None:
        if not _has_short_sums(stmt):
            return None
        assert isinstance(stmt, Product)
        if stmt.accumulate or _terms(stmt) <= launch.schedule.promote_every:
            return None
        start: Block = [Assign(stmt.target, const(0, f32), **stmt.at)]
        if not stmt.target.mutable:
            variables[stmt.target] = replace(stmt.target, mutable=True)
            start.insert(0, Declare(stmt.target, **stmt.at))
        return [*start, stmt.but(accumulate=True)]

    return replace_values(transform(launch.body, as_sum), variables)


class _Promoter:
    def __init__(self, launch: Launch) -> None:
        self.launch, self.period = launch, launch.schedule.promote_every
        self.budget = register_budget.for_compute(launch) - SCALAR_REGISTERS

    def fit(self, tiles: Iterable[Value]) -> bool:
        return sum(taken_by(tile) for tile in tiles if isinstance(tile, Registers)) <= self.budget

    def block(self, block: Block, live_at_end: Live) -> Block:
        live_after = live_after_each(block, live_at_end)
        result: Block = []
        pending: Stmt | None = None  # the last product's promotion, while it can still be put off
        in_flight: set[Value] = set()  # the registers that this product holds until then
        for stmt in block:
            if pending and not self.may_run_before(pending, stmt, in_flight | live_after[stmt]):
                result.append(pending)
                pending = None
            if isinstance(stmt, Region):
                result += self.region(stmt, live_after[stmt])
            elif _is_short_sum(stmt):
                assert isinstance(stmt, Product)
                factor = self.take_scaling(result, stmt.target)
                part = self.widest_part(stmt.target, stmt.atom, live_before(stmt, live_after[stmt]))
                *slices, pending = self.in_slices(stmt, part, factor)
                result += slices
                in_flight = {*values_in(stmt.a), part}
            else:
                result.append(stmt)
        return [*result, pending] if pending else result

    def may_run_before(self, promotion: Stmt, stmt: Stmt, held: set[Value]) -> bool:
        is_product = any(isinstance(inner, Matmul) for inner in walk([stmt]))
        return not is_product and not _touches(stmt, *promotion.writes) and self.fit(held)

    def region(self, region: Region, live_after: Live) -> Block:
        live_at_end = live_at_end_of(region, live_after)
        if isinstance(region, Loop) and (runs := self.in_runs(region, live_at_end)):
            return runs
        return [region.but(body=self.block(region.body, live_at_end))]

    def in_runs(self, loop: Loop, live_at_end: Live) -> Block | None:
        """The loop in runs of trips, if it does nothing to its FP8 sums but add to them, and has the registers.

        One that may end early is left whole.
        """
        sums = [stmt for stmt in each(Product, loop.body) if _is_short_sum(stmt)]
        if not sums or loop.condition is not None or any(product not in loop.body for product in sums):
            return None
        totals = list(dict.fromkeys(product.target for product in sums))
        if any(_touches(stmt, total) for stmt in loop.body if stmt not in sums for total in totals):
            return None
        terms_in_a_trip = max(sum(_terms(product) for product in sums if product.target is total) for total in totals)
        trips = self.period // terms_in_a_trip
        parts = {total: replace(total, name=_name_of_part(total)) for total in totals}
        lives = live_after_each(loop.body, live_at_end).values()
        if trips < 2 or not all(self.fit([*live, *parts.values()]) for live in lives):
            return None

        run, first, end = Value("run", i32), Value("run_start", i32), Value("run_stop", i32)
        at = loop.at
        # Written so that nothing wraps, whatever the loop's bounds.
        runs = (apply("max", loop.stop, loop.start) - loop.start - 1) // trips + 1
        body: Block = [
            Assign(first, loop.start + run * trips, **at),
            Assign(end, first + apply("min", loop.stop - first, trips), **at),
        ]
        for part in parts.values():
            body += [Declare(part, **at), Assign(part, const(0, f32), **at)]
        body.append(loop.but(start=first, stop=end, body=replace_values(loop.body, parts)))
        body += [Promote(total, part, **sums[0].at) for total, part in parts.items()]
        return [Loop(run, ZERO, runs, loop.reverse, body=body, **at)]

    def take_scaling(self, block: Block, total: Value) -> Value | None:
        """If the block's last use of `total` is `total *= factor`, leaves the product undone, and gives the factor."""
        last = next((stmt for stmt in reversed(block) if _touches(stmt, total)), None)
        match last:
            case Assign(target=target, value=Apply(op="mul", args=args)) if target is total and total in args:
                factor = args[1] if args[0] is total else args[0]
            case _:
                return None
        if factor.shape == total.shape:  # Keeping it would take as many registers as another accumulator.
            return None
        assert isinstance(total, Registers)
        kept = Value("factor", f32)
        if factor.shape:
            axis_layouts = self.launch.threads.projected(total.axis_layouts, factor.shape)
            kept = Registers("factor", f32, factor.shape, axis_layouts=axis_layouts)
        block[block.index(last)] = last.but(target=kept, value=factor)
        return kept

    def in_slices(self, product: Product, part: Registers, factor: Value | None) -> Block:
        """Partial products that take turns in `part`, each followed by its promotion."""
        groups_across = self.launch.for_product(part.shape[0]).warps[1]
        columns, width = product.target.shape[1] // groups_across, part.shape[1] // groups_across
        terms = range(_terms(product))
        statements: Block = [Declare(part, **product.at)]
        for first, start in itertools.product(range(0, columns, width), terms[:: self.period]):
            piece = ProductSlice(
                part,
                product.a,
                product.b,
                atom=product.atom,
                permuted_k=product.permuted_k,
                columns=range(first, first + width),
                terms=terms[start : start + self.period],
                **product.at,
            )
            # Only the first promotion of some columns scales them.
            statements += [piece, Promote(product.target, part, first, None if start else factor, **product.at)]
        return statements

    def widest_part(self, total: Value, atom: MmaAtom, live: Live) -> Registers:
        """Room for a partial sum: an equal share of the columns, as wide as fits beside the live tiles."""
        rows, columns = total.shape
        groups_across = self.launch.for_product(rows).warps[1]
        shares = []
        for width in range(columns, 0, -atom.shape[1] * groups_across):
            if columns % width == 0:
                axis_layouts = accumulator_layouts(self.launch, (rows, width))
                shares.append(
                    Registers(_name_of_part(total), f32, (rows, width), mutable=True, axis_layouts=axis_layouts)
                )
        fitting = [part for part in shares if self.fit([*live, part])]
        worth_spilling_for = [part for part in shares if part.shape[1] >= FEWEST_COLUMNS * groups_across]
        return fitting[0] if fitting else (worth_spilling_for or shares)[-1]


def _terms(product: Product) -> int:
    return product.a.shape[1]


def _has_short_sums(stmt: Stmt) -> bool:
    return isinstance(stmt, Product) and stmt.atom.short_sums


def _is_short_sum(stmt: Stmt) -> bool:
    return isinstance(stmt, Product) and _has_short_sums(stmt) and stmt.accumulate


def _touches(stmt: Stmt, value: Value) -> bool:
    return any(value in (*inner.reads, *inner.writes) for inner in walk([stmt]))


def _name_of_part(total: Value) -> str:
    return f"{total.name or 'product'}_part"
