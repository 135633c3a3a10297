"""The Python values that some code can reach, kept so as to tell later whether any has changed.

From a function, a snapshot follows its closure and the globals that it names. From a container it follows every item,
and from a module, a class or an object, the attributes that any code on the way names.

It does not go into libraries: those that every kernel uses, and any large installed package but the kernel's own. From
one function of such a package, much of the process can be reached.
"""

import array
import collections
import dis
import functools
import gc
import itertools
import operator
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, MappingView
from functools import partial
from pathlib import Path
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    GeneratorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np

MISSING = object()
PLAIN = (bool, int, float, complex, str, bytes, type(None), np.generic)
_LIBRARIES = sys.stdlib_module_names | {"turnout", "numpy", "ml_dtypes", "torch"}
_LARGE_PACKAGE_FILES = 40
_REFLECTION = {"getattr", "vars", "__dict__", "attrgetter", "astuple", "asdict"}
_CALLED_UNNAMED = {"__call__", "__getitem__", "__getattr__", "__iter__", "__enter__", "__exit__", "__wrapped__"}


class Place(NamedTuple):
    """Somewhere that holds a value: a global, an item, an attribute."""

    path: str  # how code would spell it
    read: Callable[[], object]
    value: object
    holder: object = None  # the dict, list, set or cell that it is a part of


def same(old: object, new: object) -> bool:
    """Whether a trace could not tell them apart: one object, or equal numbers, strings or tuples of them."""
    if old is new:
        return True
    if type(old) is not type(new):
        return False
    if isinstance(old, tuple) and isinstance(new, tuple):
        return len(old) == len(new) and all(map(same, old, new))
    return isinstance(old, PLAIN) and repr(old) == repr(new)  # Unlike ==, this knows NaN and the sign of zero.


class Snapshot:
    """Every place that can be reached from some named roots, with what it holds now."""

    def __init__(self, roots: Mapping[str, object], within: "Snapshot | None" = None) -> None:
        """One that is taken `within` another leaves out what that has reached, and every global."""
        self.roots, self.within = roots, within
        self.names: set[str] = within.names if within else set(_CALLED_UNNAMED)
        self.own_packages: set[str] = within.own_packages if within else _packages_of(roots.values())
        self.places: list[Place] = []
        self.reached: dict[int, object] = {}
        known = -1
        while known < len(self.names):  # Code that was found late may name attributes of an object found early.
            known = len(self.names)
            self.places, self.reached = [], {}
            self.pending = list(roots.items())
            while self.pending:
                self._visit(*self.pending.pop())

    def changes(self) -> Iterator[tuple[Place, object]]:
        """Each place that holds something else now, and what that is."""
        for place in self.places:
            now = place.read()
            if not same(place.value, now):
                yield place, now

    def restorers(self) -> dict[int, Callable[[], None]]:
        """By the `id` of each holder that can be, a function that puts it back as it is now."""
        holders = {id(place.holder): place.holder for place in self.places}
        restorers = {key: _restorer(holder) for key, holder in holders.items()}
        return {key: restore for key, restore in restorers.items() if restore}

    def _is_library(self, module: str) -> bool:
        package = module.partition(".")[0]
        return package in _LIBRARIES or (package not in self.own_packages and _is_large_and_installed(package))

    def _watch(self, path: str, read: Callable[[], object], holder: object = None) -> None:
        """Keeps what a place holds, and follows it."""
        value = read()
        self.places.append(Place(path, read, value, holder))
        self.pending.append((path, value))

    def _watch_measure(self, path: str, measure: Callable[[], object], holder: object = None) -> None:
        """For a number or a copy that is made anew at each reading."""
        first = measure()
        self.places.append(Place(path, lambda: measure() == first, True, holder))

    def _visit(self, path: str, item: Any) -> None:
        if isinstance(item, PLAIN) or id(item) in self.reached or (self.within and id(item) in self.within.reached):
            return
        self.reached[id(item)] = item
        if type(item).__module__.startswith("turnout.dsl."):  # Tiles, views, layouts and schedules never change.
            return
        if isinstance(item, FunctionType):
            self._function(item)
        elif isinstance(item, BuiltinMethodType):
            self.pending.append((path, item.__self__))
        elif isinstance(item, MethodType):
            self.pending += [(path, item.__self__), (path, item.__func__)]
        elif isinstance(item, partial):
            self.pending += [(path, part) for part in (item.func, *item.args, *item.keywords.values())]
        elif isinstance(item, property):
            self.pending.append((path, item.fget))
        elif isinstance(item, functools.cached_property):
            self.pending.append((path, item.func))
        elif isinstance(item, staticmethod | classmethod):
            self.pending.append((path, item.__func__))
        elif isinstance(item, ModuleType):
            if not (self.within or self._is_library(item.__name__)):
                self._attributes(path, vars(item), vars(item).keys() & self.names)
        elif isinstance(item, type):
            self._class(path, item, self.names | {"__init__", "__post_init__"})
        else:
            self._contents(path, item)
            self._object(path, item)

    def _function(self, function: FunctionType) -> None:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            if not (self.within and id(cell) in self.within.reached):
                self.reached[id(cell)] = cell
                self._watch(name, partial(_contents_of, cell), cell)
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        self.pending += [(f"a default of {code.co_name}", default) for default in defaults]
        if self.within or self._is_library(function.__globals__.get("__name__", "")):
            return
        attributes, global_names, imports = _names_in(code)
        self.names |= attributes
        for name in (attributes if "globals" in global_names else global_names) & function.__globals__.keys():
            value = function.__globals__[name]
            if not (isinstance(value, ModuleType) and self._is_library(value.__name__)):  # such as `tn`
                self._watch(name, partial(function.__globals__.get, name, MISSING), function.__globals__)
        self.pending += [(name, sys.modules.get(name)) for name in imports]
        self._attributes(code.co_name, vars(function), vars(function).keys() & self.names)

    def _contents(self, path: str, item: object) -> None:
        if isinstance(item, tuple):
            self.pending += [(f"{path}[{n}]", part) for n, part in enumerate(item)]
        elif isinstance(item, list | collections.deque):
            self._watch_measure(path, partial(len, item), item)
            for n in range(len(item)):
                self._watch(f"{path}[{n}]", partial(_item_of, item, n), item)
        elif isinstance(item, dict):
            self._watch_measure(path, partial(list, item), item)
            for key in list(item):
                self._watch(f"{path}[{key!r}]", partial(dict.get, item, key, MISSING), item)
        elif isinstance(item, set | bytearray):
            self._watch_measure(path, item.copy, item)
        elif isinstance(item, np.ndarray | array.array):
            self._watch_measure(path, item.tobytes)
        elif isinstance(item, MappingProxyType | MappingView):
            self.pending += [(path, viewed) for viewed in gc.get_referents(item)]
        elif isinstance(item, GeneratorType):
            self._watch_measure(path, partial(_progress_of, item))
        elif isinstance(item, Iterator):
            self._watch_measure(path, partial(repr if type(item) is itertools.count else operator.length_hint, item))
            # Such as `zip` and `enumerate` advance the iterators that they hold.
            self.pending += [(path, inner) for inner in gc.get_referents(item) if isinstance(inner, Iterator | tuple)]
        elif _is_torch_tensor(item):
            self._watch_measure(path, partial(_values_of, item))

    def _object(self, path: str, item: object) -> None:
        kind = type(item)
        self._class(path, kind, self.names)
        own, names = getattr(item, "__dict__", {}), self.names
        if isinstance(item, Collection) or not names.isdisjoint(_REFLECTION):  # Code may read what it does not name.
            names = names | own.keys() | set(getattr(kind, "__slots__", ()))
        for name in names & set(own).union(*map(vars, kind.__mro__)):
            inherited = next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), MISSING)
            # A plain attribute of the class counts too, since the object may come to hide it.
            if name in own or (inherited is not MISSING and not hasattr(inherited, "__get__")):
                self._attributes(path, own, [name])
            elif isinstance(inherited, MemberDescriptorType):
                self._watch(f"{path}.{name}", partial(getattr, item, name, MISSING))
        if hasattr(item, "__dict__"):
            self._watch_measure(path, partial(operator.and_, own.keys(), names), own)  # It may gain an attribute.
        if hasattr(kind, "__getattr__"):  # As in torch.nn.Module, more attributes may lie in its dicts.
            for held in [value for value in own.values() if isinstance(value, dict)]:
                self._attributes(path, held, held.keys() & self.names)

    def _class(self, path: str, kind: type, names: set[str]) -> None:
        for base in kind.__mro__:
            if not self._is_library(base.__module__):
                self._attributes(path, vars(base), vars(base).keys() & names)

    def _attributes(self, path: str, held: Mapping[str, Any], names: Collection[str]) -> None:
        for name in names:
            self._watch(f"{path}.{name}", partial(held.get, name, MISSING), held)


def _packages_of(roots: Iterable[object]) -> set[str]:
    functions = (root for root in roots if isinstance(root, FunctionType | type))
    return {(function.__module__ or "").partition(".")[0] for function in functions}


@functools.cache
def _is_large_and_installed(package: str) -> bool:
    folders = [Path(folder) for folder in getattr(sys.modules.get(package), "__path__", ())]
    installed = [folder for folder in folders if folder.parent.name in ("site-packages", "dist-packages")]
    files = (file for folder in installed for file in folder.rglob("*.py"))
    return len(list(itertools.islice(files, _LARGE_PACKAGE_FILES))) == _LARGE_PACKAGE_FILES


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> tuple[set[str], set[str], set[str]]:
    """What a function and those within it may name: attributes, globals and the modules that they import."""
    instructions = list(dis.get_instructions(code))
    attributes = {*code.co_names, *(constant for constant in code.co_consts if isinstance(constant, str))}
    global_names = {each.argval for each in instructions if each.opname.endswith(("_GLOBAL", "LOAD_NAME"))}
    imports = {each.argval for each in instructions if each.opname == "IMPORT_NAME"}
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            for found, more in zip((attributes, global_names, imports), _names_in(inner)):
                found |= more
    return attributes, global_names, imports


def _restorer(holder: Any) -> Callable[[], None] | None:
    if isinstance(holder, CellType):
        return partial(setattr, holder, "cell_contents", _contents_of(holder))
    if isinstance(holder, list):
        return partial(holder.__setitem__, slice(None), holder.copy())
    if isinstance(holder, dict | set):
        return partial(_refill, holder, holder.copy())
    return None


def _refill(holder: Any, saved: Any) -> None:
    """Never empties it, as it may be a module's globals."""
    for key in [key for key in holder if key not in saved]:
        if isinstance(holder, set):
            holder.remove(key)
        else:
            del holder[key]
    holder.update(saved)


def _is_torch_tensor(item: object) -> bool:
    """Whether it is a tensor with a version counter. If torch has not been imported, nothing is."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(item, torch.Tensor) and not item.is_inference()


def _values_of(tensor: Any) -> object:
    """The version misses a write through `.data`, so a small tensor's values count too, if they are at hand."""
    is_at_hand = tensor.is_cpu and tensor.numel() <= 64
    return tensor._version, tensor.data_ptr(), is_at_hand and repr(tensor.tolist())


def _contents_of(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _item_of(items: list[Any] | collections.deque[Any], index: int) -> object:
    return items[index] if index < len(items) else MISSING


def _progress_of(generator: "GeneratorType[Any, Any, Any]") -> object:
    frame = generator.gi_frame
    if frame is None or generator.gi_running or frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        return None
    return frame.f_lasti, [repr(value) for value in frame.f_locals.values() if isinstance(value, PLAIN)]
