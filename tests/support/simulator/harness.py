"""Launches PTX on NumPy arrays."""

import functools
import re

import numpy as np
from ml_dtypes import bfloat16

from turnout.runtime.device import Code, Span, TensorMap
from turnout.sim import Simulator

DTYPE_NAMES = {np.dtype(np.float16): "f16", np.dtype(bfloat16): "bf16", np.dtype("f4"): "f32", np.dtype("i4"): "i32"}


def aligned(values, dtype=None):
    """A copy that starts on 256 bytes, with a gap after it that is in no buffer."""
    values = np.asarray(values, dtype)
    raw = np.zeros(values.nbytes + 512, np.uint8)
    start = -raw.ctypes.data % 256
    copy = raw[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


def normal(seed, *shape, dtype=bfloat16):
    return aligned(np.random.default_rng(seed).standard_normal(shape), dtype)


def nans(*shape, dtype=bfloat16):
    return aligned(np.full(shape, np.nan), dtype)


class Boxes:
    """An array that is passed as a tensor map. `box` is innermost first."""

    def __init__(self, array, box, swizzle=0):
        self.array = array
        self.map = TensorMap(
            DTYPE_NAMES[array.dtype], array.ctypes.data, array.shape[::-1], array.strides[-2::-1], tuple(box), swizzle
        )


def span(name, array):
    low, high = np.lib.array_utils.byte_bounds(array)
    return Span(name, low, high - low, array.flags.writeable)


@functools.lru_cache(16)
def _load(device, code):
    return device.load(code)


def launch(ptx, args, *, grid=(1, 1, 1), threads=32, shared=0, cluster=1, device=None, spans=None):
    """An array is passed as its address, an int as an i32, a float as an f32, and a NumPy scalar as it is."""
    device = device or Simulator()
    packed, offsets, found = b"", [], []
    for number, arg in enumerate(args):
        if isinstance(arg, Boxes):
            data, align = device.encode(arg.map), 64
            found.append(span(f"arg{number}", arg.array))
        elif isinstance(arg, np.ndarray):
            data, align = np.uint64(arg.ctypes.data).tobytes(), 8
            found.append(span(f"arg{number}", arg))
        else:
            data = {int: np.int32, float: np.float32}.get(type(arg), type(arg))(arg).tobytes()
            align = len(data)
        packed += bytes(-len(packed) % align)
        offsets.append(len(packed))
        packed += data
    symbol = re.search(r"\.entry (\w+)", ptx)[1]
    code = Code(symbol, ptx, None, threads, shared, cluster, tuple(offsets), len(packed))
    _load(device, code).launch(grid, packed, 0, found if spans is None else spans)


def kernel(body, args, directives="", target="sm_90a"):
    """PTX around `body`. Argument i is in the register `argi`, and a tensor map's is its generic address.

    `tid` is the thread's number, `smem` is dynamic shared memory, and `base` holds its address.
    """
    parameters, prologue = [], []
    for number, arg in enumerate(args):
        if isinstance(arg, Boxes):
            parameters.append(f".param .align 64 .b8 param{number}[128]")
            prologue.append(f".reg .b64 arg{number}; cvta.param.u64 arg{number}, param{number};")
        else:
            bits = "b64" if isinstance(arg, np.ndarray | np.uint64) else "b32"
            parameters.append(f".param .{bits} param{number}")
            prologue.append(f".reg .{bits} arg{number}; ld.param.{bits} arg{number}, [param{number}];")
    return f""".version 8.8
.target {target}
.address_size 64
.extern .shared .align 1024 .b8 smem[];
.visible .entry test({", ".join(parameters)}) {directives} {{
.reg .pred p<8>; .reg .b16 h<8>; .reg .b32 r<40>, tid, base; .reg .b64 d<8>; {" ".join(prologue)}
mov.u32 tid, %tid.x; mov.u32 base, smem;
{body}
}}"""


BODY_LINE = 8  # the line of the PTX on which a body starts


def run(body, *args, directives="", target="sm_90a", shared=1024, **options):
    launch(kernel(body, args, directives, target), args, shared=shared, **options)


def results(body, *args, threads=32, grid=(1, 1, 1), **options):
    """What each thread leaves in `r0`, by block along x. The arguments start at `arg1`."""
    out = aligned(np.full((grid[0], threads), -1), np.int32)
    save = """
        mov.u32 r39, %ctaid.x; mov.u32 r38, %ntid.x; mad.lo.u32 r39, r39, r38, tid;
        mad.wide.u32 d7, r39, 4, arg0; st.global.b32 [d7], r0;"""
    run(body + save, out, *args, threads=threads, grid=grid, **options)
    return out.ravel().tolist()


def evaluate(text, dtype, *columns, **options):
    """Runs instructions once for each row of `columns`, whose values are `a`, `b`, `c` and `e`, and returns `d`."""
    columns = [aligned(column) for column in np.broadcast_arrays(*columns)]
    out = aligned(np.zeros(len(columns[0])), dtype)
    lines = ["mov.u32 r0, %ctaid.x; mad.lo.u32 r0, r0, 32, tid;", f"setp.ge.u32 p0, r0, {len(out)}; @p0 ret;"]
    for number, (name, array) in enumerate(zip("dabce", [out, *columns])):
        bits = 8 * array.itemsize
        lines.append(f"mad.wide.u32 d{number}, r0, {array.itemsize}, arg{number};")
        lines.append(f".reg .pred {name};" if array.dtype == bool else f".reg .b{max(bits, 16)} {name};")
        if number and array.dtype == bool:
            lines.append(f"ld.global.u8 h0, [d{number}]; setp.ne.u16 {name}, h0, 0;")
        elif number:
            lines.append(f"ld.global.b{bits} {name}, [d{number}];")
    lines.append(f"{text};")
    lines.append(
        "selp.b16 h0, 1, 0, d; st.global.b8 [d0], h0;" if dtype is bool else f"st.global.b{8 * out.itemsize} [d0], d;"
    )
    run("\n".join(lines), out, *columns, grid=(-(-len(out) // 32), 1, 1), **options)
    return out
