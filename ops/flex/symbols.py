"""Records a `score_mod` or a `mask_mod`, by running it on symbols in place of torch's scalars.

It runs in every call, which takes a few microseconds for each operation. Only running a Python function shows what it
reads, so nothing else could tell for certain that it is the one of the call before.

What a function does to captured tensors alone, as in `slopes.exp()`, torch computes then and there, with its history.
"""

import functools
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from turnout.dsl.dtypes import I32_RANGE
from turnout.dsl.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from turnout.ops.flex.formulas import Argument, Step
from turnout.ops.flex.operations import OPERATIONS
from turnout.ops.library.operators import is_watched
from turnout.runtime.autograd import is_forward_mode

NAME = "flex_attention"
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
DTYPE_NAMES = {
    dtype: str(dtype).removeprefix("torch.")
    for dtype in (torch.bool, *INTEGERS, torch.float16, torch.bfloat16, torch.float32)
}

METHODS = {"where": "Tensor.where"}
"""The methods whose parameters are not those of the function of their name."""

Spellings = Mapping[str, Callable[..., Any]]


class Captured:
    """The tensors and numbers that the functions of one call have read, by the names that the kernels give them."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.arguments: list[Argument] = []
        self.values: dict[str, Tensor | float] = {}
        self._names: dict[int, str] = {}  # by a tensor's id, which stays its own while `values` holds it

    def number(self, value: float, dtype: torch.dtype) -> str:
        return self._add(Argument(f"number{len(self.values)}", DTYPE_NAMES[dtype]), value)

    def tensor(self, tensor: Tensor, function: str) -> str:
        if id(tensor) in self._names:
            return self._names[id(tensor)]
        if tensor.dtype not in DTYPE_NAMES or tensor.layout is not torch.strided:
            raise UnsupportedError(
                f"{NAME}: {function} reads a tensor of {tensor.dtype}, but takes only dense ones of "
                f"{', '.join(DTYPE_NAMES.values())}; convert it"
            )
        if tensor.device != self.device:
            raise ArgumentError(f"{NAME}: {function} reads a tensor on {tensor.device}, but query is on {self.device}")
        has_unit_stride = tensor.dim() > 0 and tensor.stride(-1) == 1
        argument = Argument(f"captured{len(self.values)}", DTYPE_NAMES[tensor.dtype], tensor.dim(), has_unit_stride)
        self._names[id(tensor)] = self._add(argument, tensor)
        return argument.name

    def _add(self, argument: Argument, value: Tensor | float) -> str:
        self.arguments.append(argument)
        self.values[argument.name] = value
        return argument.name


class Recording:
    """The steps of one function. `function` is what messages call it, and `spellings` has torch's functions."""

    def __init__(self, function: str, captured: Captured, spellings: Spellings) -> None:
        self.function, self.captured, self.spellings = function, captured, spellings
        self.steps: list[Step] = []

    def step(
        self, operation: str, dtype: torch.dtype, operands: Sequence["Symbol"] = (), detail: str | float | None = None
    ) -> "Symbol":
        """A narrow float is rounded, and then widened again: as in torch's compiled kernels, arithmetic is in f32."""
        self.steps.append(Step(operation, DTYPE_NAMES[dtype], tuple([each.number for each in operands]), detail))
        return Symbol(self, len(self.steps) - 1, torch.float32 if dtype.is_floating_point else dtype)

    def constant(self, value: float, dtype: torch.dtype | None = None) -> "Symbol":
        """A number that the compiler sees. Another value of it would compile another kernel."""
        symbol = self.step("constant", dtype or _dtype_of(value), detail=value)
        symbol.is_weak = dtype is None
        return symbol

    def symbol(self, item: Any) -> "Symbol":
        """Any operand: a symbol, a number, or a tensor of one element."""
        if isinstance(item, Symbol):
            if item.recording is not self:
                self.refuse("a value that it kept from another call or function")
            return item
        item = as_number(item)
        if isinstance(item, bool):
            return self.constant(item)
        if isinstance(item, int | float):
            symbol = self.step("argument", _dtype_of(item), detail=self.captured.number(item, _dtype_of(item)))
            symbol.is_weak = True
            return symbol
        if isinstance(item, Tensor) and item.numel() == 1:
            tensor = item if item.dim() else item.to(self.captured.device)  # Torch lets the host's scalars mix in.
            return self.load(tensor, [self.constant(0)] * item.dim())
        if isinstance(item, Tensor | Row):
            self.refuse(f"a whole tensor of shape {tuple(item.shape)}; index it down to one element")
        raise ArgumentTypeError(f"{NAME}: {self.function} computes with {item!r}, which is no number and no tensor")

    def load(self, tensor: Tensor, indices: Sequence["Symbol"]) -> "Symbol":
        name = self.captured.tensor(tensor, self.function)
        return self.step("load", tensor.dtype, indices, name)

    def apply(self, operation: str, *items: Any) -> "Symbol":
        """One of `OPERATIONS`, with torch's rule for the dtype."""
        operands = [self.symbol(item) for item in items]
        gives = OPERATIONS[operation].gives
        if gives == "common":
            dtype = _common_dtype(operands[1:] if operation == "where" else operands)
        else:
            dtype = torch.float32 if gives == "float" else torch.bool
        return self.step(operation, dtype, operands)

    def call(self, name: str, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """The function or the method that torch has under this name."""
        if name not in self.spellings:
            self.refuse(f"`{name}`; docs/flex.md lists the operations that it takes")
        try:
            return self.spellings[name](self, *args, **keywords)
        except TypeError as fault:
            if fault.__traceback__ and fault.__traceback__.tb_next:  # It came from within, and not from the call.
                raise
            self.refuse(f"`{name}` with these arguments ({str(fault).partition('() ')[2]})")

    def finish(self, result: "Symbol") -> list[Step]:
        """The steps up to the result's."""
        return self.steps[: result.number + 1]

    def refuse(self, what: str) -> NoReturn:
        raise UnsupportedError(f"{NAME}: {self.function} cannot use {what}")


def as_number(item: Any) -> Any:
    """NumPy's numbers, and torch's scalars that the host can read without waiting, as Python's. Others stay."""
    if isinstance(item, (Symbol, int, float)):
        return item
    if isinstance(item, Tensor):
        is_plain = type(item) is Tensor and item.is_cpu and not item.dim() and not item.requires_grad
        return item.item() if is_plain and not (is_watched() or is_forward_mode()) else item
    if isinstance(item, numbers.Real):
        return int(item) if isinstance(item, numbers.Integral) else float(item)
    return item


def _dtype_of(number: float) -> torch.dtype:
    if isinstance(number, bool):
        return torch.bool
    if isinstance(number, int):
        return torch.int32 if number in I32_RANGE else torch.int64
    return torch.float32


def _common_dtype(operands: Sequence["Symbol"]) -> torch.dtype:
    """As in torch, a Python integer does not widen the integers that it meets, unless it needs 64 bits."""
    dtypes = [each.dtype for each in operands]
    if torch.float32 in dtypes:
        return torch.float32
    if dtypes[0] is dtypes[-1]:  # No operation has more than two.
        return dtypes[0]
    strong = [each.dtype for each in operands if not each.is_weak or each.dtype is torch.int64]
    has_integer = any(dtype is not torch.bool for dtype in strong)
    return functools.reduce(torch.promote_types, strong if has_integer else dtypes)


class _Recorded:
    """Torch hands every call that has one of these among its arguments, or its indices, to `__torch_function__`."""

    recording: Recording
    __array_ufunc__ = None  # NumPy's scalars then leave their operators to ours.

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        items = [*args, *(kwargs or {}).values()]
        items += [inner for item in items if isinstance(item, tuple | list) for inner in item]
        recording = next(item.recording for item in items if isinstance(item, _Recorded))
        name = function.__name__
        if name == "__getitem__":
            return Row(recording, args[0], [])[args[1]]
        if function is Tensor.where:
            name = METHODS[name]
        return recording.call(name.removeprefix("special_"), args, kwargs or {})

    def __getattr__(self, name: str) -> Any:
        """Each of torch's functions is also a method."""
        if name.startswith("__"):
            raise AttributeError(name)
        if name not in self.recording.spellings:
            self.recording.refuse(f"`.{name}`; docs/flex.md lists the operations that it takes")
        return lambda *args, **keywords: self.recording.call(METHODS.get(name, name), (self, *args), keywords)

    def __bool__(self) -> NoReturn:
        self.recording.refuse("`if`, `and`, `or`, `not`, `min` or `max` on its arguments; write torch.where, &, | or ~")

    def __index__(self) -> NoReturn:
        self.recording.refuse("an argument as a Python number, as a list or `math` needs; use tensors and torch")


class Symbol(_Recorded):
    """Stands for a scalar tensor: the result of one step."""

    shape = torch.Size()

    def __init__(self, recording: Recording, number: int, dtype: torch.dtype) -> None:
        self.recording, self.number, self.dtype = recording, number, dtype
        self.is_weak = False  # whether it was a Python number

    @property
    def device(self) -> torch.device:
        return self.recording.captured.device

    def __repr__(self) -> str:
        return f"<a symbol of {self.dtype}>"


class Row(_Recorded):
    """A captured tensor whose first dimensions have been indexed by symbols, as in `bias[head]`."""

    def __init__(self, recording: Recording, tensor: Tensor, indices: list[Symbol]) -> None:
        self.recording, self.tensor, self.indices = recording, tensor, indices

    @property
    def shape(self) -> torch.Size:
        return self.tensor.shape[len(self.indices) :]

    def __getitem__(self, key: Any) -> "Row | Symbol":
        given = key if isinstance(key, tuple) else (key,)
        tensor, items = self.tensor, list(given)
        if len(items) > len(self.shape) or not all(isinstance(item, Symbol) for item in items):
            tensor, items = self._with_static_indices(given)
        indices = self.indices + [self.recording.symbol(item) for item in items]
        if any(index.dtype not in INTEGERS[1:] for index in indices):  # Torch takes uint8 for a mask.
            self.recording.refuse("a float or a mask as an index; convert it with .long()")
        if len(indices) < tensor.dim():
            return Row(self.recording, tensor, indices)
        return self.recording.load(tensor, indices)

    def _with_static_indices(self, key: Sequence[Any]) -> tuple[Tensor, list[Any]]:
        """Torch takes the integers and slices, as a view. The dimensions of the other indices move to the front."""
        items = self._one_for_each_dimension(key)
        static = [item if isinstance(item, int | slice) else slice(None) for item in items]
        tensor, bound = self.tensor, len(self.indices)
        if any(item != slice(None) for item in static):
            tensor = tensor[*[slice(None)] * bound, *static]
        kept = [item for item in items if not isinstance(item, int)]
        indexed = [n for n, item in enumerate(kept) if not isinstance(item, slice)]
        if indexed != list(range(len(indexed))):
            tensor = tensor.movedim([bound + n for n in indexed], [bound + n for n in range(len(indexed))])
        return tensor, [kept[n] for n in indexed]

    def _one_for_each_dimension(self, key: Sequence[Any]) -> list[Any]:
        items = [as_number(item) for item in key]
        if any(item is None or isinstance(item, bool) for item in items):
            self.recording.refuse("None, True or False as an index")
        ends = [end for item in items if isinstance(item, slice) for end in (item.start, item.stop, item.step)]
        if any(isinstance(end, Symbol) for end in ends):
            self.recording.refuse("a slice whose ends are its arguments")
        at = next((n for n, item in enumerate(items) if item is ...), len(items))
        missing = len(self.shape) - len(items) + (at < len(items))
        if missing < 0:
            raise ArgumentError(
                f"{NAME}: {self.recording.function} gives {len(items)} indices to a tensor of shape {tuple(self.shape)}"
            )
        return [*items[:at], *[slice(None)] * missing, *items[at + 1 :]]


def _operator(name: str, is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: _Recorded, *other: Any) -> Any:
        return self.recording.call(name, (*other, self) if is_reflected else (self, *other), {})

    return method


_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
for _name in (*_ARITHMETIC, "lshift", "rshift", "and", "or", "xor"):
    setattr(_Recorded, f"__{_name}__", _operator(f"__{_name}__"))
    setattr(_Recorded, f"__r{_name}__", _operator(f"__{_name}__", is_reflected=True))
for _name in ("neg", "pos", "abs", "invert", "lt", "le", "gt", "ge", "eq", "ne"):
    setattr(_Recorded, f"__{_name}__", _operator(f"__{_name}__"))
