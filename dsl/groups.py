"""Argument groups: named sets of parameters, which callers see flat and the body of a kernel sees as objects."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypeGuard, dataclass_transform, get_origin

from turnout.dsl.errors import KernelError

_EMPTY = inspect.Parameter.empty


@dataclass_transform(kw_only_default=True, eq_default=False)
class ArgumentGroup:
    """The base of a class whose annotated fields are parameters of any kernel that takes it.

        class Window(tn.ArgumentGroup):
            left: tn.i32 = -1
            right: tn.i32 = -1

        @tn.kernel
        def f(x: ..., window: Window, cap: tn.f32 = 0.0): ...

    Callers see `f(x, left=-1, right=-1, cap=0.0)`, and the body sees `window.left` and the class's methods.
    """

    def __init__(self, /, **values: Any) -> None:
        """Turnout makes the group that a kernel receives. The kernel may make others, to hand to its helpers."""
        kind = type(self)
        fields = {field.name: field for field in fields_of(kind)}
        if unknown := sorted(values.keys() - fields.keys()):
            raise TypeError(f"group {kind.__name__} has no field {unknown[0]!r}")
        for name, field in fields.items():
            # A tensor's default tells a caller what may be left out. It is no view, so a kernel could not use it.
            if name not in values and not isinstance(field.default, int | float | str | None):
                raise TypeError(f"group {kind.__name__} needs a value for its field {name!r}")
            setattr(self, name, values.get(name, field.default))

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({fields})"


def is_group(annotation: object) -> TypeGuard[type[ArgumentGroup]]:
    return isinstance(annotation, type) and issubclass(annotation, ArgumentGroup)


def fields_of(kind: type[ArgumentGroup]) -> list[inspect.Parameter]:
    """A group's fields, as the parameters that they stand for. Those of a base class come first."""
    classes = [each for each in reversed(kind.__mro__) if each not in (object, ArgumentGroup)]
    annotations: dict[str, Any] = {}
    for each in classes:
        annotations |= inspect.get_annotations(each, eval_str=True)
    for each in classes:
        for name, value in vars(each).items():
            is_method = callable(value) or hasattr(value, "__get__")
            if name not in annotations and not is_method and not name.startswith("_"):
                raise KernelError(
                    f"{name} has no annotation. Annotate it as a parameter would be, or with ClassVar if it is a "
                    "constant that callers do not pass"
                )
    return [
        inspect.Parameter(
            name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=getattr(kind, name, _EMPTY), annotation=annotation
        )
        for name, annotation in annotations.items()
        if ClassVar not in (annotation, get_origin(annotation))
    ]


@dataclass(frozen=True)
class Grouping:
    """How to gather flat arguments into what a function, or a group's class, takes by keyword."""

    members: Mapping[str, "tuple[type[ArgumentGroup], Grouping] | None"]
    """For each parameter, its class and that one's own grouping. None stands for the flat argument of that name."""

    def gather(self, flat: Mapping[str, Any]) -> dict[str, Any]:
        keywords = {}
        for name, group in self.members.items():
            if group is None:
                keywords[name] = flat[name]
            else:
                kind, fields = group
                keywords[name] = kind(**fields.gather(flat))
        return keywords

    def classes(self) -> Iterator[type[ArgumentGroup]]:
        """Those of all the groups, at any depth."""
        for kind, fields in filter(None, self.members.values()):
            yield kind
            yield from fields.classes()
