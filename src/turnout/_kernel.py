"""The callable kernel: one written in this process, or one from a bundle."""

import contextlib
import functools
import inspect
import itertools
import math
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, overload

from turnout.dsl.arch import Branch
from turnout.dsl.definition import Definition
from turnout.dsl.errors import KernelError, RuledOut
from turnout.dsl.ir.statements import stored_tensors
from turnout.dsl.schedule import Schedule
from turnout.dsl.tracing.surroundings import Surroundings
from turnout.providers import host
from turnout.providers.from_bundle import FromBundle
from turnout.providers.from_source import FromSource
from turnout.runtime.bundle import Bundle
from turnout.runtime.dispatch import Dispatcher
from turnout.runtime.manifest import Interface

MOST_TRACED = 64  # combinations of axes
MANY_FRESH_STARTS = 8  # after changes to globals


class Kernel:
    """Call it with its tensors and scalars. A keyword that names an axis sets that axis."""

    def __init__(self, name: str, provider: FromSource | FromBundle) -> None:
        self.__name__ = self.__qualname__ = name
        self._provider = provider
        self._surroundings = provider.definition.surroundings if isinstance(provider, FromSource) else Surroundings({})
        self._fresh_starts = 0
        self._bound_from: tuple[Kernel, dict[str, Any]] | None = None

    @functools.cached_property
    def _dispatcher(self) -> Dispatcher:
        return Dispatcher(self._provider.interface, self._provider, host.simulated)

    def __call__(self, /, *args: Any, **keywords: Any) -> None:
        if self._surroundings.have_changed():
            self._start_again()
        self._dispatcher.call(args, keywords)

    def _start_again(self) -> None:
        """Drops all that was traced, since it holds the earlier value of a global or a closure."""
        assert isinstance(self._provider, FromSource)
        self._surroundings.forget()
        self._fresh_starts += 1
        if self._fresh_starts == MANY_FRESH_STARTS:
            warnings.warn(
                f"{self.__name__} can reach `{self._surroundings.last_changed}`, which keeps changing, and each change "
                "costs as much as a first call. Pass it as a scalar argument, or keep it out of the kernel's reach",
                stacklevel=3,
            )
        self._provider = FromSource(self._provider.definition)
        vars(self).pop("_dispatcher", None)

    def _current_interface(self) -> Interface:
        if self._surroundings.have_changed():
            self._start_again()
        return self._provider.interface

    def bind(self, **hooks: Callable[..., Any]) -> "Kernel":
        """A new kernel with these functions for its `tn.Hook` parameters. It is named after the kernel and them."""
        definition = definition_of(self)
        if definition is None:
            raise KernelError(f"{self.__name__} comes from a bundle, so it has no source to bind a function into")
        bound = definition.bind(hooks)
        # A hook that takes another's place may bring other axes of the same names, so that kernel starts afresh.
        made = Kernel(bound.name, FromSource(bound, None if definition.bound else self._current_interface))
        made.__doc__, made._bound_from = self.__doc__, (self, hooks)
        return made

    def __repr__(self) -> str:
        return f"<turnout kernel {self.__name__}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Like a function, it is pickled by name, so a module that holds one can be saved or sent to a process."""
        if isinstance(self._provider, FromBundle):
            return _bundled, (self._provider.bundle.folder, self.__name__)
        return (_rebound, self._bound_from) if self._bound_from else self.__qualname__

    def __deepcopy__(self, memo: object) -> "Kernel":
        return self


@overload
def kernel(function: Callable[..., None], /) -> Kernel: ...
@overload
def kernel(
    *,
    schedule: Schedule | Callable[..., Schedule] = ...,
    default_variants: Sequence[Mapping[str, Any]] = ...,
    check_inputs: Callable[..., Mapping[str, Any]] = ...,
) -> Callable[[Callable[..., None]], Kernel]: ...
def kernel(
    function: Any = None, /, *, schedule: Any = None, default_variants: Any = (), check_inputs: Any = None
) -> Any:
    """Makes a kernel of a function. `schedule` is one, or a function of `arch` and any axes that returns one.

    `default_variants` lists the sets that a build makes unless it is told otherwise, each a dict from axes to values.
    `check_inputs` supplies the arguments that `turnout check` cannot make up, such as tables of indices.
    """
    if function is None:
        return functools.partial(
            kernel, schedule=schedule, default_variants=default_variants, check_inputs=check_inputs
        )
    if not inspect.isfunction(function):
        raise KernelError(f"tn.kernel decorates a function, not {function!r}; a schedule goes in as schedule=...")
    if not (check_inputs is None or callable(check_inputs)):
        raise KernelError(f"check_inputs must be a function that returns a dict, not {type(check_inputs).__name__}")
    definition = Definition(function, schedule or Schedule(), default_variants, check_inputs=check_inputs)
    made = Kernel(function.__name__, FromSource(definition))
    made.__doc__, made.__module__, made.__qualname__ = function.__doc__, function.__module__, function.__qualname__
    return made


def open_bundle(folder: str | os.PathLike[str]) -> dict[str, Kernel]:
    """A bundle's kernels, by name. They run only what was built, and never compile."""
    bundle = Bundle(folder)
    return {name: Kernel(name, FromBundle(bundle, name)) for name in bundle.kernels}


def _bundled(folder: os.PathLike[str], name: str) -> Kernel:
    return open_bundle(folder)[name]


def _rebound(original: Kernel, hooks: dict[str, Any]) -> Kernel:
    return original.bind(**hooks)


def definition_of(target: Kernel) -> Definition | None:
    return target._provider.definition if isinstance(target._provider, FromSource) else None


def interface_of(target: Kernel) -> Interface:
    return target._provider.interface


def written_by(target: Kernel) -> set[str]:
    """The tensors that some variant stores to. Where there are too many variants to trace, all that it may."""
    provider = target._provider
    writable = {tensor.name for tensor in provider.interface.tensors if tensor.role != "In"}
    unwritten = {tensor.name for tensor in provider.interface.tensors if tensor.role == "InOut"}
    if isinstance(provider, FromBundle):
        variants = provider.bundle.kernels[provider.name].variants
        return writable - unwritten.intersection(*(variant.only_read for variant in variants))

    axes = provider.interface.axes
    if math.prod(len(axis.values) for axis in axes.values()) > MOST_TRACED:
        return writable
    for branch in Branch:
        for values in itertools.product(*(axis.values for axis in axes.values())):
            if not unwritten:
                return writable
            with contextlib.suppress(RuledOut):
                program = provider.definition.trace(branch, dict(zip(axes, values)))
                unwritten -= {tensor.name for tensor in stored_tensors(program.body)}
    return writable - unwritten
