"""Makes one call in Python and in C, on a driver that only notes its launches, and says what came of each."""

import contextlib
import functools
import warnings
from typing import NamedTuple

import pytest
from driver import library, model
from exported.calling import kernels_in

import turnout as tn
from turnout.runtime import cuda
from turnout.runtime.bundle import Bundle

WORKSPACE = 1 << 20
CAPABILITIES = (80, 86, 87, 89, 90, 100, 120, 75)  # a card of each, in this order


class Noting(model.Driver):
    """No launch runs, so a tensor needs no memory. Python's workspace lies where C's does."""

    def cuMemAlloc(self, address, size):
        address[0] = WORKSPACE

    def cuMemsetD8Async(self, address, value, size, stream):
        assert (address, value) == (WORKSPACE, 0)

    def start(self, launch, symbol, grid, stream):
        self.launches.append(launch)


class Outcome(NamedTuple):
    code: str
    message: str
    launches: list  # each one's card, code, sizes, attributes and parameters


class Both:
    """A bundle's kernels, and those of the library that was built from its export."""

    def __init__(self, folder, built, driver):
        self.bundle, self.driver = Bundle(folder), driver
        self.in_python = tn.open_bundle(folder)
        self.in_c = kernels_in(built, (each.interface for each in self.bundle.kernels.values()))

    def python(self, name, arguments, capability=0, dependent_launch=False):
        with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
            patch.setenv("TURNOUT_ARCH", str(capability or ""))
            patch.setenv("TURNOUT_DEPENDENT_LAUNCH", str(int(dependent_launch)))
            try:
                self.in_python[name](**arguments)
            except tn.Error as error:
                # C has an option for the variable, and knows its bundle by name only.
                message = str(error).replace("TURNOUT_ARCH selects", "options.capability selects")
                return self._outcome(type(error).__name__, message.replace(str(self.bundle.folder.parent) + "/", ""))
        return self._outcome("OK", "")

    def c(self, name, arguments, **settings):
        kernel = self.in_c[name]
        settings |= {"workspace": WORKSPACE, "workspace_bytes": kernel.workspace_size()}
        return self._outcome(*kernel(**arguments, settings=settings)[:2])

    def compare(self, name, arguments, **settings):
        """Gives the outcome, which must be the same in Python, in C, and in C once it has a plan for the call."""
        wanted = self.python(name, arguments, **settings)
        for _ in range(2):
            got = self.c(name, arguments, **settings)
            assert got == wanted, f"{name}({arguments}, {settings})\nC:      {got}\nPython: {wanted}"
        return wanted

    def _outcome(self, code, message):
        if self.driver.faults:
            raise self.driver.faults.pop()
        assert not self.driver.contexts.stack, "the thread was left with a context that it did not have"
        launches = [
            vars(each) | {"module": (each.module.card.index, each.module.kind, hash(each.module.ptx))}
            for each in self.driver.launches
        ]
        self.driver.launches.clear()
        return Outcome(code, message, launches)


@contextlib.contextmanager
def both(folder, built):
    """On a machine with every kind of card."""
    driver = Noting(CAPABILITIES, [folder])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(library.library(), "handler", driver)
        patch.setattr(cuda, "card", functools.cache(cuda.Card))
        yield Both(folder, built, driver)
