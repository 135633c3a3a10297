"""Gives a kernel's variables their addresses."""

import numpy as np

from turnout.dsl.errors import DeviceError
from turnout.runtime.device import Span
from turnout.sim.faults import Fault
from turnout.sim.loading.steps import Symbol
from turnout.sim.machine.memory import SHARED_START
from turnout.sim.machine.registers import literal_bits
from turnout.sim.numerics.dtypes import DTYPES, Array
from turnout.sim.ptx import Variable


class Variables:
    def __init__(self, variables: list[Variable]) -> None:
        self.symbols: dict[str, Symbol] = {}
        self.sizes = dict.fromkeys(("param", "shared", "local"), 0)  # of shared memory: the static part
        self.offsets: list[int] = []  # of the parameters
        self.spans: list[Span] = []  # the module's own global memory, such as the tables of math functions
        self._buffers: list[Array] = []
        for variable in sorted(variables, key=lambda variable: variable.size == 0):  # dynamic shared memory is last
            if variable.space in self.sizes:
                self._place(variable)
            else:
                self._allocate(variable)

    def _place(self, variable: Variable) -> None:
        offset = -(-self.sizes[variable.space] // variable.align) * variable.align
        self.sizes[variable.space] = offset + variable.size
        shared = variable.space == "shared"
        self.symbols[variable.name] = Symbol(SHARED_START + offset if shared else offset, shared)
        if variable.space == "param":
            self.offsets.append(offset)

    def _allocate(self, variable: Variable) -> None:
        dtype = DTYPES[variable.type]
        try:
            data = b"".join(literal_bits(text, dtype).to_bytes(dtype.itemsize, "little") for text in variable.values)
        except Fault as fault:
            raise DeviceError(f"The simulator cannot initialise `{variable.name}`: {fault}.") from None
        size = max(variable.size, len(data))
        buffer = np.zeros(size + variable.align, np.uint8)
        start = -buffer.ctypes.data % variable.align
        buffer[start : start + len(data)] = np.frombuffer(data, np.uint8)
        self._buffers.append(buffer)
        self.symbols[variable.name] = Symbol(buffer.ctypes.data + start, False)
        self.spans.append(Span(variable.name, buffer.ctypes.data + start, size, variable.space == "global"))
