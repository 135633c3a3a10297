"""Matmuls once they have an atom, and the steps that they are spelled out into."""

from dataclasses import dataclass
from functools import cached_property

from turnout.dsl.ir.expressions import Expr, Shape, Value, values_in
from turnout.dsl.ir.statements import Matmul, Stmt
from turnout.lowering.ir.accesses import TransposeMatrices
from turnout.lowering.ir.values import Fragment
from turnout.lowering.targets.copy_atoms import CopyAtom
from turnout.lowering.targets.mma_atoms import MmaAtom


@dataclass(frozen=True, eq=False, kw_only=True)
class Product(Matmul):
    """A matmul with its atom. One whose atom reads shared memory reaches the emitter as it is."""

    atom: MmaAtom
    permuted_k: bool = False
    """Whether the left operand holds k in an accumulator's order, which the right one is read to match."""
    slot_zeros: tuple[Expr, ...] = ()
    """What `vary_descriptors` adds to the slot of each operand."""

    @cached_property
    def reads(self) -> tuple[Value, ...]:
        return (*super().reads, *(value for zero in self.slot_zeros for value in values_in(zero)))


@dataclass(frozen=True, eq=False, kw_only=True)
class ProductSlice(Product):
    """A part of a product: some of each warpgroup's `columns`, summed over some of the `terms` along k."""

    columns: range
    terms: range

    @property
    def groups_across(self) -> int:
        """The warpgroups that stand side by side."""
        return self.target.shape[1] // len(self.columns)

    @property
    def result_shape(self) -> Shape:
        return self.a.shape[0], len(self.columns) * self.groups_across


@dataclass(frozen=True, eq=False)
class Promote(Stmt):
    """`target = target * factor + part` in f32, for the columns of each warpgroup that start at `first_column`."""

    target: Value
    part: Value
    first_column: int = 0
    factor: Expr | None = None

    @cached_property
    def reads(self) -> tuple[Value, ...]:
        return (self.target, self.part, *(values_in(self.factor) if self.factor else ()))


@dataclass(frozen=True, eq=False)
class PermuteK(Stmt):
    """Trades elements between lanes, from an accumulator's order of columns to that of an operand of 8 or 32 bits."""

    target: Value
    value: Value


@dataclass(frozen=True, eq=False)
class TransposeBytes(TransposeMatrices):
    permuted_k: bool
    """Whether it leaves k in an accumulator's order."""


@dataclass(frozen=True, eq=False)
class TransposeWords(TransposeMatrices):
    """The same for elements of 32 bits. A thread has four loads for each block, and one store of 16 bytes."""


@dataclass(frozen=True, eq=False)
class Fetch(Stmt):
    """Reads one instruction's worth of k, number `step`, from an operand in shared memory into its fragment."""

    target: Fragment
    operand: Expr
    step: int
    atom: CopyAtom
    permuted_k: bool = False


@dataclass(frozen=True, eq=False)
class Mma(Stmt):
    """Adds the product of two fragments over one instruction's worth of k, number `step`, to an accumulator."""

    target: Value
    a: Value
    b: Value
    step: int
    atom: MmaAtom
    paired: bool = False
    """Whether instructions come in pairs, of which one forms the even columns and the other the odd ones."""
    promoted: bool = False
    """Whether each instruction starts from zero, and an f32 addition then takes its result into the accumulator."""

    @cached_property
    def reads(self) -> tuple[Value, ...]:
        return (self.a, self.b, self.target)
