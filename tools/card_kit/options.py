"""Makes a problem's call take a rival's value, and not its own."""

import contextlib
import itertools
import os
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any
from unittest import mock

from turnout.runtime.dispatch import Dispatcher, Planned
from turnout.tools.bench.contenders import Contender
from turnout.tools.card_kit.rivals import Axis, Constant, Keyword, Option

_paddings = itertools.count(1)


def unseen_setting(*first_bundles: str) -> dict[str, str]:
    """TURNOUT_BUNDLE with these in front, spelled as never before, so that no cached call matches."""
    folders = [*first_bundles, os.environ.get("TURNOUT_BUNDLE", "")]
    return {"TURNOUT_BUNDLE": os.pathsep.join(folders) + " " * next(_paddings)}


def with_option(own: Contender, option: Option, value: Any) -> Contender:
    environment = unseen_setting()

    @contextlib.contextmanager
    def setting() -> Iterator[None]:
        with own.setting(), mock.patch.dict(os.environ, environment), _replacement(option, value):
            yield

    run = partial(own.run, **{option.name: value}) if isinstance(option, Keyword) else own.run
    return Contender(f"{option.name}={getattr(value, '__name__', value)}", run, setting)


def _replacement(option: Option, value: Any) -> contextlib.AbstractContextManager[Any]:
    if isinstance(option, Constant):
        return mock.patch(option.name, value)
    if isinstance(option, Axis):
        return _pinned(option.kernel, {option.name: value})
    return contextlib.nullcontext()


def _pinned(kernel: str, axes: Mapping[str, Any]) -> contextlib.AbstractContextManager[Any]:
    """As if every caller of the kernel set these axes, even a torch function that has no keyword for them."""
    prepare = Dispatcher.prepare

    def with_axes(dispatcher: Dispatcher, values: dict[str, Any], overrides: Mapping[str, Any]) -> Planned:
        return prepare(dispatcher, values, {**overrides, **axes} if dispatcher.interface.name == kernel else overrides)

    return mock.patch.object(Dispatcher, "prepare", with_axes)
