"""The one call that kernels make: `vprintf`, with a C format and its packed arguments. Lanes print lowest first."""

import re
import sys

import numpy as np

from turnout.sim.faults import Fault
from turnout.sim.isa.access import GENERIC, load
from turnout.sim.isa.forms import Form, Kind, Spelling, instruction
from turnout.sim.machine.state import Warp
from turnout.sim.numerics.dtypes import Array

_CONVERSION = re.compile(r"(%[-+ #0-9.]*)(l{0,2})(.?)")
_ARGUMENTS = {**dict.fromkeys("di", "i4"), **dict.fromkeys("uxX", "u4"), **dict.fromkeys("efgEG", "f8")}


@instruction("call.vprintf")
def _vprintf(spelling: Spelling) -> Form:
    spelling.flag("uni")

    def action(warp: Warp, formats: Array, arguments: Array) -> Array:
        text, offset, columns = _text(warp, formats.astype(np.int64)), 0, []
        for _, long, kind in _CONVERSION.findall(text):
            if kind == "%":
                continue
            if kind not in _ARGUMENTS:
                raise Fault(f"the simulator lacks the conversion `%{kind}` of printf")
            dtype = np.dtype(f"{_ARGUMENTS[kind][0]}8" if long else _ARGUMENTS[kind])
            size = dtype.itemsize
            offset += -offset % size
            columns.append(load(warp, GENERIC, arguments.astype(np.int64) + offset, size).view(dtype).tolist())
            offset += size
        text = _CONVERSION.sub(r"\1\3", text)  # Python has no `ll`.
        sys.stdout.write("".join(text % tuple(column[lane] for column in columns) for lane in range(len(formats))))
        return np.full(len(formats), len(columns), np.int32)

    return Form(action, "=s32 u64 u64", Kind.ORDERED)


def _text(warp: Warp, addresses: Array) -> str:
    if (addresses != addresses[0]).any():
        raise Fault("the simulator needs the lanes of a printf to share its format")
    data = b""
    while (byte := load(warp, GENERIC, addresses + len(data), 1)[0].tobytes()) != b"\0":
        data += byte
    return data.decode(errors="replace")
