"""`custom_op`: any kernel as a `torch.library` operator, derived from its signature and its stores."""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from turnout._kernel import Kernel, interface_of, written_by
from turnout.dsl.declarations import ScalarType, TensorType, axis_of, chosen, options
from turnout.dsl.dtypes import TENSOR_DTYPES, DType, boolean, f32, i32, i64, u32
from turnout.dsl.errors import ArgumentError, ArgumentTypeError, KernelError
from turnout.dsl.switches import Switch, spell, spell_all
from turnout.ops.library.compile_cache import describe_operator
from turnout.ops.library.custom_axes import SharedAxes
from turnout.ops.library.operators import Registered, differentiate

_TORCH: dict[DType, torch.dtype] = {dtype: getattr(torch, dtype.long_name) for dtype in TENSOR_DTYPES}
_SCALARS = {f32: "float", i32: "SymInt", u32: "SymInt", i64: "SymInt", boolean: "bool"}
_libraries: dict[str, torch.library.Library] = {}  # by operator. A registration lasts as long as its library.


def custom_op(kernel: Kernel, *, name: str | None = None, backward: Kernel | None = None) -> Any:
    """Makes a kernel a torch operator, which autograd, autocast, `torch.compile` and `torch.export` can see.

        gelu = ops.custom_op(gelu_forward, backward=gelu_backward)  # kernels of (x, y) and (x, dy, dx)
        y = gelu(x)

    The operator allocates and returns each `tn.Out` whose sizes the other tensors fix, and takes all the kernel's
    other arguments and its axes. `name` is like "mylib::gelu", and by default is the kernel's, in `turnout_kernels`.

    `backward` takes, by name, any of the kernel's arguments and results, and `dy` for the gradient of a result `y`.
    Its `tn.Out` named `dx` is the gradient of `x`. An axis that both kernels have takes the forward call's value.
    """
    for what, given in (("kernel", kernel), ("backward", backward or kernel)):
        if not isinstance(given, Kernel):
            raise ArgumentTypeError(f"custom_op: {what} must be a tn.Kernel, not {given!r}")
    if name is None:
        name = _unused_name(f"turnout_kernels::{kernel.__name__}")
    if not re.fullmatch(r"[A-Za-z_]\w*::[A-Za-z_]\w*", name, re.ASCII) or name.startswith("turnout::"):
        raise ArgumentError(f"custom_op: name must be like 'mylib::myop', in ASCII and outside turnout::, not {name!r}")
    if name in _libraries:
        raise ArgumentError(f"custom_op: there is an operator {name} already; give this one another name")
    form = _Form(kernel)
    back = None if backward is None else _Form(backward)
    if back:
        form.check_backward(back)
    op = Registered(name, form.schema(), form.run, form.fake)
    namespace, _, short = name.partition("::")
    _libraries[name] = torch.library.Library(namespace, "FRAGMENT")  # type: ignore[no-untyped-call]
    for device in ("cpu", "cuda"):
        _libraries[name].impl(short, partial(form.autocast, op, device), f"Autocast{device.upper()}")  # type: ignore[no-untyped-call]
    backward_op = back and custom_op(back.kernel)
    if back:
        shared = SharedAxes(form.interface, back.interface)
        form.fixed_picks = [axis for axis in shared.selected if axis in form.interface.picks]
        differentiate(op, partial(form.gradients, back, backward_op), partial(form.kept, back, shared))
    describe_operator(name, f"{form.description()}, with the backward pass {backward_op}")
    return op


def _unused_name(wanted: str) -> str:
    """`wanted`, or if that is taken, the first of `wanted_2`, `wanted_3` and so on that is not."""
    numbered = (f"{wanted}_{n}" for n in itertools.count(2))
    return next(name for name in itertools.chain([wanted], numbered) if name not in _libraries)


class _Form:
    """How a kernel's parameters become an operator's. An output stays an argument unless the others fix its shape."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.interface = kernel, interface_of(kernel)
        self.tensors = {p.name: p for p in self.interface.parameters if isinstance(p, TensorType)}
        self.results = _allocated_outputs(list(self.tensors.values()))
        self.taken = [p for p in self.interface.parameters if p not in self.results]
        self.names = [*(p.name for p in self.taken), *self.interface.axes]
        written = written_by(kernel)
        self.mutated = [p.name for p in self.taken if p.name in written]
        self.only_read = self.tensors.keys() - written
        self.fixed_picks: list[str] = []  # the picked axes whose values a backward pass is given

    def schema(self) -> str:
        """Once one argument has a default, torch needs the rest to have one too. The kernel refuses a missing one."""
        words = []
        has_defaults = False
        for n, p in enumerate(self.taken):
            if isinstance(p, ScalarType):
                kind = _SCALARS[p.dtype]
                has_defaults |= p.default is not None
            else:
                kind = f"Tensor(a{n}!)" if p.name in self.mutated else "Tensor"
                has_defaults |= p.optional
            words.append(f"{kind}? {p.name}=None" if has_defaults else f"{kind} {p.name}")
        words += [f"{_axis_kind(axis)}? {name}=None" for name, axis in self.interface.axes.items()]
        results = ["Tensor" for _ in self.results]
        return f"({', '.join(words)}) -> ({', '.join(results)})"

    def description(self) -> str:
        """All that the operator is derived from, in words that are the same in every process."""
        values = {name: axis.values for name, axis in self.interface.axes.items()}
        return repr((self.schema(), self.interface.parameters, values, self.interface.defaults, self.interface.picks))

    def named(self, arguments: Sequence[Any]) -> dict[str, Any]:
        """The operator's positional arguments by name, without those that were left out."""
        return {name: value for name, value in zip(self.names, arguments) if value is not None}

    def run(self, *arguments: Any) -> Any:
        given = self.named(arguments)
        results = self.allocated(given)
        self.kernel(**given, **results)
        self.check_unchanged()
        return _returned(results)

    def check_unchanged(self) -> None:
        """A kernel follows the globals that it reads, but the schema and the backward pass were derived once."""
        name, now = self.kernel.__name__, self.kernel._dispatcher
        undeclared = now.ever_written & self.only_read
        if undeclared:
            raise KernelError(
                f"{name} now writes {spell_all(sorted(undeclared))}, which it only read when its operator was made. "
                "Call custom_op again"
            )
        if now.interface is self.interface:
            return
        for axis in self.fixed_picks:
            if now.interface.picks[axis] != self.interface.picks[axis]:
                raise KernelError(
                    f"{name} now picks {axis} otherwise than when its operator was made, and its backward pass would "
                    "not follow. Call custom_op again"
                )

    def fake(self, *arguments: Any) -> Any:
        return _returned(self.allocated(self.named(arguments)))

    def allocated(self, given: Mapping[str, Any]) -> dict[str, Tensor]:
        """The results, by name, with the sizes and the dtypes that the given tensors and axes fix."""
        axes = self.interface.axes
        sizes: dict[Any, Any] = {}
        choice = self.interface.defaults | {name: axes[name].parse(given[name]) for name in axes.keys() & given.keys()}
        present = [(p, given[name]) for name, p in self.tensors.items() if name in given]
        for p, tensor in reversed(present):  # The first to speak wins, and the kernel names any that disagree.
            sizes |= {getattr(size, "name", size): extent for size, extent in zip(p.dimensions, tensor.shape)}
            if isinstance(p.dtype, Switch):
                held = _dtype_of(tensor)
                if held is not None and held in p.dtype.values:
                    choice[p.dtype.name] = held
        results = {}
        for p in self.results:
            try:
                shape = [_extent(size, sizes, choice) for size in p.dimensions]
                dtype = _TORCH[chosen(p.dtype, choice)]
            except KeyError:
                listed = ", ".join(f"{q.name} is {tensor.dtype} {tuple(tensor.shape)}" for q, tensor in present)
                axis = axis_of(p.dtype)
                wanted = f"; give the keyword {axis.name}" if axis else ""
                raise ArgumentError(f"{self.kernel.__name__}: {listed}, which does not fix {p.name}{wanted}") from None
            unit = None if axis_of(p.strides.unit) else p.dimension(chosen(p.strides.unit, choice))
            order = sorted(range(len(shape)), key=lambda n: n == unit)  # The unit dimension lies innermost.
            results[p.name] = torch.empty_permuted(shape, order, dtype=dtype, device=present[0][1].device)
        return results

    def autocast(self, op: Callable[..., Any], device: str, *arguments: Any) -> Any:
        """A float tensor that is only read takes autocast's dtype, if the kernel has that one and no float32 for it."""
        dtype, cast = torch.get_autocast_dtype(device), list(arguments)
        for n, (p, value) in enumerate(zip(self.taken, arguments)):
            if isinstance(p, TensorType) and value is not None and p.name not in self.mutated:
                allowed = [_TORCH[each] for each in options(p.dtype)]
                if dtype in allowed and torch.float32 not in allowed and value.is_floating_point():
                    cast[n] = value.to(dtype)
        with torch.autocast(device, enabled=False):
            return op(*cast)

    def check_backward(self, back: "_Form") -> None:
        """Refuses a backward kernel whose arguments and results do not match this kernel's by name."""
        start, results = f"custom_op: {back.kernel.__name__}", [p.name for p in self.results]
        for form in (self, back):
            if form.mutated:
                raise ArgumentError(
                    f"{start} cannot be a backward pass: {form.kernel.__name__} writes {form.mutated[0]}"
                )
        offered = [*self.names, *results, *(f"d{name}" for name in results)]
        for p in back.taken:
            if p.name not in offered and not getattr(p, "optional", False) and getattr(p, "default", None) is None:
                raise ArgumentError(f"{start} takes {p.name}, but a backward pass can take only {spell_all(offered)}")
        wanted = [f"d{p.name}" for p in self.taken if isinstance(p, TensorType)]
        for p in back.results:
            if p.name not in wanted:
                raise ArgumentError(f"{start} gives {p.name}, but the gradients are named {spell_all(wanted)}")

    def kept(self, back: "_Form", shared: SharedAxes, inputs: Sequence[Any], output: Any) -> list[Any]:
        """The backward operator's arguments, but for the gradients of the results."""
        defaults = {p.name: p.default for p in self.taken if isinstance(p, ScalarType) and p.default is not None}
        known: dict[str, Any] = defaults | self.named(inputs)
        known |= dict(zip((p.name for p in self.results), _listed(output)))
        for name, value in shared.values(known).items():
            axis = back.interface.axes.get(name)
            known[name] = spell(value) if axis and _axis_kind(axis) == "str" else value
        return [known.get(name) for name in back.names]

    def gradients(self, back: "_Form", op: Any, needed: Sequence[bool], given: Sequence[Tensor], *kept: Any) -> Any:
        """Runs the backward operator on what was kept and the results' gradients. Gives one for each argument."""
        incoming = {f"d{p.name}": gradient.contiguous() for p, gradient in zip(self.results, given)}
        results = _listed(op(*(incoming.get(name, value) for name, value in zip(back.names, kept))))
        found = dict(zip((p.name for p in back.results), results))
        return [found.get(f"d{p.name}") for p in self.taken]


def _allocated_outputs(tensors: Sequence[TensorType]) -> list[TensorType]:
    """The outputs that cannot be left out, and all of whose sizes are static or those of such an input."""
    required = [p for p in tensors if not p.optional]
    known_sizes = {size for p in required if p.role != "Out" for size in p.dimensions}
    if not known_sizes:
        return []
    return [
        p
        for p in required
        if p.role == "Out" and all(size in known_sizes or not isinstance(size, str) for size in p.dimensions)
    ]


def _axis_kind(axis: Switch) -> str:
    """Dtypes, and axes of mixed kinds, go by their spelling."""
    kinds = {type(value) for value in axis.values}
    return "bool" if kinds == {bool} else "int" if kinds == {int} else "str"


def _dtype_of(tensor: Tensor) -> DType | None:
    return next((dtype for dtype, theirs in _TORCH.items() if theirs is tensor.dtype), None)


def _extent(size: str | int | Switch, sizes: Mapping[Any, Any], choice: Mapping[str, Any]) -> Any:
    if isinstance(size, Switch):
        return sizes[size.name] if size.name in sizes else choice[size.name]
    return size if isinstance(size, int) else sizes[size]


def _returned(results: Mapping[str, Tensor]) -> Any:
    tensors = tuple(results.values())
    return tensors[0] if len(tensors) == 1 else tensors or None


def _listed(output: Any) -> Sequence[Tensor]:
    return [output] if isinstance(output, Tensor) else output
