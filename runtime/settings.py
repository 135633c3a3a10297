"""The environment variables that a call reads. A blank one counts as unset."""

import os
import re
from typing import Any

from turnout.dsl.arch import parse_capability
from turnout.dsl.errors import BundleError, DeviceError, VariantError

DEFAULT_CACHE_BYTES = 1 << 30

profiler: Any = None
"""While `turnout profile` runs a script: the `dispatch.Profiler` that takes the simulator's place."""

_NAMES = ("ARCH", "BACKEND", "BUNDLE", "DEPENDENT_LAUNCH", "TUNING")
_ARCH, _BACKEND, _BUNDLE, _DEPENDENT, _TUNING = (os.environ.encodekey(f"TURNOUT_{name}") for name in _NAMES)
_read = os.environ._data.get  # type: ignore[attr-defined]


def snapshot() -> tuple[object, ...]:
    """Something that changes when a setting does. Misses in `os.environ` itself cost as much as a launch."""
    return _read(_ARCH), _read(_BACKEND), _read(_BUNDLE), _read(_DEPENDENT), _read(_TUNING), profiler


def forced_capability() -> int | None:
    text = os.environ.get("TURNOUT_ARCH", "").strip()
    try:
        capability = parse_capability(text) if text else None
    except VariantError as error:
        raise DeviceError(f"TURNOUT_ARCH: {error}") from None
    if capability is not None and capability < 80:
        raise DeviceError(f"TURNOUT_ARCH is {text!r}, but Turnout needs compute capability 8.0 or later")
    return capability


def wants_reference() -> bool:
    text = os.environ.get("TURNOUT_BACKEND", "").strip()
    if text.lower() not in ("", "simulator", "reference"):
        raise DeviceError(f"TURNOUT_BACKEND is {text!r}, but must be simulator or reference")
    return text.lower() == "reference"


def wants_dependent_launch() -> bool:
    text = os.environ.get("TURNOUT_DEPENDENT_LAUNCH", "").strip()
    if text not in ("", "0", "1"):
        raise DeviceError(f"TURNOUT_DEPENDENT_LAUNCH is {text!r}, but must be 0 or 1")
    return text == "1"


def bundle_folders() -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, os.environ.get("TURNOUT_BUNDLE", "").split(os.pathsep))))


def tuning_file() -> str:
    return os.environ.get("TURNOUT_TUNING", "").strip()


def cache_limit() -> int:
    """The most bytes that the compile cache may hold. Each of K, M, G and T is 1,024 of the unit before it."""
    text = os.environ.get("TURNOUT_CACHE_SIZE", "").strip()
    if not text:
        return DEFAULT_CACHE_BYTES
    # A number needs its unit, since one that was meant as gigabytes would empty the cache if it were read as bytes.
    size = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) *([KMGT])(?:I?B)?", text.upper())
    if size is None:
        raise BundleError(f"TURNOUT_CACHE_SIZE is {text!r}, but must be a size with its unit, such as 500M or 2GB")
    return int(float(size[1]) * 2 ** (10 * (1 + "KMGT".index(size[2]))))
