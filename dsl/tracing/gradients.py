"""`tn.vjp`, which differentiates a function in reverse mode.

The function is traced as any other code is. Its statements are then read from the last to the first, and each hands
the gradient of its result on to its operands. That is all ordinary arithmetic, so lowering never hears of gradients.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from turnout.dsl.dtypes import f32
from turnout.dsl.ir import expressions as ir
from turnout.dsl.ir.expressions import Apply, Expr, Shape, Value, mistake
from turnout.dsl.ir.statements import Assign, Block, Load, Region, Stmt, Store, Tensor, walk
from turnout.dsl.tracing.accesses import accessible
from turnout.dsl.tracing.builder import builder, error
from turnout.dsl.tracing.derivatives import DERIVATIVES, WITHOUT_SLOPE
from turnout.dsl.tracing.operands import assigned, common_shape, convert, describe, operand, with_rank
from turnout.dsl.tracing.regrouping import rearranged
from turnout.dsl.tracing.tiles import Number, Tile, tile_of
from turnout.dsl.tracing.views import View


class Pullback(Protocol):
    """What `vjp` gives: from the gradient of the function's result to that of its argument."""

    def __call__(self, gradient: Number, /) -> Tile: ...


def vjp(
    function: Callable[[Tile], Tile], x: Tile, *, gradients: Iterable[tuple[View, View]] = ()
) -> tuple[Tile, Pullback]:
    """Gives `function(x)`, and a function that takes the gradient of that result to the gradient of `x`.

        y, pullback = tn.vjp(lambda x: tn.tanh(x) * tn.load(gain[i]), x, gradients=[(gain, dgain)])
        dx = pullback(dy)

    The function works on each element. It may broadcast, convert, transpose, and load or gather from tensors.

    `gradients` pairs tensor arguments with `tn.InOut` tensors of f32, of the same shapes. For each load that the
    function makes from the first, the pullback adds that load's gradient to the second, atomically.

    Gradients are f32. One that is exactly zero stays zero, even where that element's own slope is infinite or NaN. So
    an element that is masked out, or a branch of `tn.where` that is not taken, cannot spoil a sum.
    """
    argument = operand(x)
    if argument.dtype.kind != "float":
        raise error(f"tn.vjp differentiates with respect to floats, not {describe(argument)}")
    targets = _gradient_tensors(gradients)

    # The function may also reach `x` by its closure. That use is a constant, so the argument is a value of its own.
    own = Value("", argument.dtype, argument.shape)
    builder().emit(Assign(own, argument))
    block = builder().scopes[-1].block
    first = len(block)
    returned: object = function(Tile(own))
    if not isinstance(returned, Tile | int | float):
        raise error(f"the function of tn.vjp must return one tile, not {returned!r}")
    result = assigned(operand(returned))
    tape = _Tape(block[first:], own, targets)

    def pullback(gradient: Number, /) -> Tile:
        given = operand(gradient)
        if common_shape(given, result) != result.shape:
            raise error(f"the result is {describe(result)}, so its gradient cannot be {describe(given)}")
        return tape.pull(result, tile_of(with_rank(convert(given, f32), len(result.shape)), result.shape))

    return Tile(result), pullback


def _gradient_tensors(gradients: Iterable[tuple[View, View]]) -> dict[Tensor, Tensor]:
    """For each tensor that is to get a gradient, the one that it is added to."""
    targets = {}
    for pair in gradients:
        if not (isinstance(pair, Sequence) and len(pair) == 2 and all(isinstance(view, View) for view in pair)):
            raise error(f"tn.vjp's gradients are pairs of a tensor argument and its gradient, not {pair!r}")
        for view in pair:
            if not view._is_whole_tensor:
                raise error(f"tn.vjp's gradients are whole tensor arguments, and {view!r} is not one")
        tensor, target = (view._tensor for view in pair)
        for refused in ("In", "Out"):  # Adding both reads and writes.
            accessible(pair[1], "vjp", refused)
        if tensor.dtype.kind != "float":
            raise error(f"{tensor.name} holds {pair[0].dtype}, and only floats have gradients")
        if target.dtype is not f32 or len(target.extents) != len(tensor.extents):
            raise error(f"{target.name} must hold f32, and have as many dimensions as {tensor.name}")
        targets[tensor] = target
    return targets


class _Tape:
    """The statements of one call of the function. A value is *active* if it varies with something that is learned."""

    def __init__(self, statements: Block, argument: Value, targets: dict[Tensor, Tensor]) -> None:
        self.statements, self.argument, self.targets = statements, argument, targets
        self.active = {argument}
        for stmt in statements:
            if isinstance(stmt, Assign):
                is_active = self.is_active(stmt.value)
            else:
                is_active = any(self.is_learned(inner) or self.active & set(inner.reads) for inner in walk([stmt]))
            if is_active:
                written = (value for inner in walk([stmt]) for value in inner.writes)
                self.active.update(value for value in written if value.dtype.kind == "float")

    def is_learned(self, stmt: Stmt) -> bool:
        return isinstance(stmt, Load) and stmt.access.tensor in self.targets

    def is_active(self, expr: Expr) -> bool:
        if isinstance(expr, Apply):
            return expr.dtype.kind == "float" and expr.op not in WITHOUT_SLOPE and any(map(self.is_active, expr.args))
        return isinstance(expr, Value) and expr in self.active

    def pull(self, result: Value, gradient: Tile) -> Tile:
        """Walks the statements backward, and gives the argument's gradient."""
        known: dict[Value, Tile] = {}
        self.hand_on(gradient, result, known)
        for stmt in reversed(self.statements):
            if not any(value in known for inner in walk([stmt]) for value in inner.writes):
                continue
            if isinstance(stmt, Assign):  # Once it is taken out, a variable's earlier value starts from no gradient.
                self.hand_on(known.pop(stmt.target), stmt.value, known, stmt.target)
            elif isinstance(stmt, Load) and not (stmt.fill and self.is_active(stmt.fill)):
                box = stmt.access.but(tensor=self.targets[stmt.access.tensor])
                builder().emit(Store(box, known.pop(stmt.target).read(), add=True))
            else:
                raise mistake(stmt.source, f"tn.vjp cannot differentiate {_spelling(stmt)}; it works on each element")
        if self.argument not in known:
            return tile_of(ir.const(0.0, f32), self.argument.shape)
        return known[self.argument]

    def hand_on(self, gradient: Tile, expr: Expr, known: dict[Value, Tile], held_in: Value | None = None) -> None:
        """Shares out the gradient of an expression among the values in it. `held_in` may have its result already."""
        if not self.is_active(expr):
            return
        gradient = _summed_to(gradient, expr.shape)
        if isinstance(expr, Value):
            known[expr] = known[expr] + gradient if expr in known else gradient
            return
        assert isinstance(expr, Apply)
        if expr.op == "rearrange":
            assert isinstance(expr.detail, tuple)
            (inner,) = expr.args
            axes = [expr.detail.index(axis) if axis in expr.detail else None for axis in range(len(inner.shape))]
            self.hand_on(Tile(rearranged(gradient.read(), axes)), inner, known)
            return
        is_held = held_in is not None and held_in.shape == expr.shape and not held_in.mutable
        result = tile_of(held_in if held_in is not None and is_held else expr)
        operands = [tile_of(arg) if not isinstance(arg, ir.Const) else arg.value for arg in expr.args]
        for arg, derivative in zip(expr.args, DERIVATIVES[expr.op]):
            if derivative and self.is_active(arg):
                self.hand_on(derivative(gradient, result, *operands), arg, known)


def _summed_to(gradient: Tile, shape: Shape) -> Tile:
    """Undoes broadcasting: an element that was used many times gets the sum of those gradients."""
    if gradient.shape == shape:
        return gradient
    for axis in reversed(range(len(gradient.shape))):
        if gradient.shape[axis] > (shape[axis] if shape else 1):
            gradient = gradient.sum(axis)
    return gradient.reshape(shape)


def _spelling(stmt: Stmt) -> str:
    """What the user wrote to get a statement that has no derivative here."""
    if isinstance(stmt, Region):
        return "through a tn.loop or a tn.when"
    if isinstance(stmt, Load):
        return "the fill of a load"
    return f"this {type(stmt).__name__.lower()}"
