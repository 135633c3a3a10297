"""Every error that Turnout raises. Users catch `turnout.Error`, or the built-in type that Python would raise."""


class Error(Exception):
    """The base of all Turnout errors."""


class LayoutError(Error, ValueError):
    """A layout, a static integer or an operation on them is not admissible."""


class KernelError(Error, ValueError):
    """A mistake in a kernel or its schedule."""


class RuledOut(KernelError):
    """A `tn.require` is false for these axis values, so the variant does not exist."""


class ArgumentError(Error, ValueError):
    """An argument has the wrong shape, strides, device or value."""


class ArgumentTypeError(Error, TypeError):
    """An argument is missing, unknown, or of the wrong type or dtype."""


class UnsupportedError(Error, NotImplementedError):
    """An option that a function accepts by name and does not implement."""


class VariantError(Error, ValueError):
    """An axis has no such value, or the variant that a call selects was not built."""


class BundleError(Error):
    """A bundle or a cache entry cannot be read or written."""


class CompilerError(Error):
    """The compiler is missing, or failed on code that Turnout emitted."""


class DeviceError(Error, RuntimeError):
    """The driver or the simulator refused a launch, or the kernel faulted."""
