"""The variants of a kernel from `tn.open_bundle`, which are only those that were built."""

from collections.abc import Collection, Sequence

from turnout.dsl.arch import Branch
from turnout.dsl.errors import DeviceError
from turnout.runtime.arguments import Call
from turnout.runtime.branches import Request
from turnout.runtime.bundle import Bundle, Compiled
from turnout.runtime.replay import Run


class FromBundle:
    """One kernel of a bundle. It has no source, so it never compiles."""

    def __init__(self, bundle: Bundle, name: str) -> None:
        self.bundle = bundle
        self.name = name
        self.interface = bundle.kernels[name].interface

    def compiled(self, requests: Sequence[Request], pinned: Collection[str]) -> Compiled:
        return self.bundle.load(self.bundle.find(self.name, self.interface.axes, requests, pinned))

    def interpreted(self, branch: Branch, call: Call) -> tuple[Run, set[str]]:
        raise DeviceError(f"TURNOUT_BACKEND=reference needs the source of {self.name}, and a bundle has only its code")
