"""Every error that Turnout raises. Users catch `turnout.Error`, or the built-in type that Python would raise."""

from typing import TypeVar

ErrorClass = TypeVar("ErrorClass", bound=type[Exception])


def _public(error: ErrorClass) -> ErrorClass:
    """Makes tracebacks and pickles call the class what users call it: `turnout.KernelError`, say."""
    error.__module__ = "turnout"
    return error


@_public
class Error(Exception):
    """The base of all Turnout errors."""


@_public
class LayoutError(Error, ValueError):
    """A layout, a static integer or an operation on them is not admissible."""


@_public
class KernelError(Error, ValueError):
    """A mistake in a kernel or its schedule."""


@_public
class RuledOut(KernelError):
    """A `tn.require` is false for these axis values, so the variant does not exist."""


@_public
class ArgumentError(Error, ValueError):
    """An argument has the wrong shape, strides, device or value."""


@_public
class OverlapError(ArgumentError):
    """A tensor that is written shares memory with another, or with itself."""


@_public
class ArgumentTypeError(Error, TypeError):
    """An argument is missing, unknown, or of the wrong type or dtype."""


@_public
class UnsupportedError(Error, NotImplementedError):
    """An option that a function accepts by name and does not implement."""


@_public
class VariantError(Error, ValueError):
    """An axis has no such value, or the variant that a call selects was not built."""


@_public
class BundleError(Error):
    """A bundle or a cache entry cannot be read or written."""


@_public
class CompilerError(Error):
    """The compiler is missing, or failed on code that Turnout emitted."""


@_public
class DeviceError(Error, RuntimeError):
    """The driver or the simulator refused a launch, or the kernel faulted."""
