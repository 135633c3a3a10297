"""Kernels whose signatures, picks and names have what the shipped ones lack."""

from typing import Annotated

import turnout as tn

DTYPE = tn.Switch("dtype", tn.f32, tn.f16, tn.i8)
WIDER = DTYPE.map(lambda dtype: tn.i32 if dtype is tn.i8 else tn.f32)
WIDTH = tn.Switch("width", 16, 32)
MAJOR = tn.Switch("major", "m", "n")
ALIGN = tn.Switch("align", 16, 4, 1)


@tn.kernel
def typed(
    total: Annotated[tn.Out, WIDER, "m", 4],
    x: Annotated[tn.In, DTYPE, "m", "n", tn.Strides(unit=MAJOR, align=ALIGN)] = tn.absent,
    y: Annotated[tn.InOut, DTYPE, "m", WIDTH, tn.Strides(align=ALIGN)] = tn.absent,
    z: Annotated[tn.In, tn.boolean, "m", WIDTH, tn.Strides(unit=None)] = tn.absent,
    big: tn.i64 = -(2**63),
    bits: tn.u32 = 2**32 - 1,
    *,
    writes: bool = False,
):
    """Every axis but one follows from the tensors."""
    mixed = (big >> 40).to(tn.i32) + (bits * 3).to(tn.f32).to(tn.i32)
    for (i,) in tn.tiles(total.shape[0]):
        tn.store(total[i, 0], (tn.load(x[i, 0]).to(tn.i32) + tn.load(z[i, 0]).to(tn.i32) + mixed).to(total.dtype))
        if writes:
            tn.store(y[i, 0], 1)


def _pick_size(x, arch):
    tn.require(x.shape[0] != 2, "two rows are too few")
    return x.shape[0] * (2 if arch.has("fp8") else 1)


SIZE = tn.Switch("size", 4, 64, 2**20, pick=_pick_size, fallback={4: 64, 64: 2**20})
LEVEL = tn.Switch("level", "off", 1, 2, 7, 70, pick=lambda n: n, exact=True)
LIMIT = tn.Switch("limit", 1, 8, pick=lambda rate: rate, fallback={1: 8, 8: 1})
SIGN = tn.Switch("sign", "plus", "minus", pick=lambda n, size: {"plus": n * size > 0, "minus": n <= 0})
EXTRA = tn.Flag("extra", opt_in=True)


def _schedule(arch, size, sign):
    tn.require(arch is tn.sm90 or size < 2**20 or sign == "plus", "that needs sm90")
    return tn.Schedule(persistent=True)


@tn.kernel(schedule=_schedule)
def picked(
    x: Annotated[tn.InOut, tn.f32, "m", tn.Strides(unit=None)],
    n: int,
    rate: float,
    steps: Annotated[tn.In, tn.i32],
    *,
    size: Annotated[int, SIZE],
    level: Annotated[int | str, LEVEL],
    limit: Annotated[int, LIMIT],
    sign: Annotated[str, SIGN],
    extra: Annotated[bool, EXTRA],
    mode: Annotated[str, tn.Switch("mode", "fast", "exact")],
):
    """It has each kind of pick, and an axis that the caller must set."""
    tn.require(rate != 0.5, "the rate must not be a half")
    for (i,) in tn.tiles(x.shape[0] * (n + 1) // 2):
        tn.store(x[i], rate / 3 + tn.load(steps[()]))


NASTY = '*/ "); exit(1); /* %s %n ??/ \\ \t é \u202e $(x) ${x} \\\n#error */*/'
STYLE = tn.Switch("register", "a/*b*/", "a-b", "a_b", '"%s"', "é", "\\", "??/", "1st", "64")
BYTES = tn.Flag("bytes", pick=lambda int32_t: int32_t == int32_t)


def _odd_schedule(register):
    tn.require(register != "a_b", NASTY)
    return tn.Schedule()


@tn.kernel(schedule=_odd_schedule)
def math(
    int: Annotated[tn.In, tn.f32, NASTY],
    stream: Annotated[tn.Out, tn.f32, NASTY],
    NULL: tn.f32,
    größe: tn.i32 = 3,
    linux: tn.boolean = True,
    int32_t: tn.i32 = 0,
    workspace: Annotated[tn.In, tn.f32, "call", "sqrt"] = tn.absent,
    tn_given: tn.f32 = float("inf"),
    *,
    register: Annotated[str, STYLE] = "a-b",
    bytes: Annotated[bool, BYTES],
):
    """Its name is a system header's, and its other names mean something to C."""
    errno = größe + workspace.shape[0]
    switch = tn.sqrt(NULL) * workspace.shape[1]
    tn.require(errno < 60, NASTY)
    for (i,) in tn.tiles(int.shape[0]):
        tn.store(stream[i], tn.load(int[i]) * switch + errno + tn.where(linux, tn_given, 0.0))


KERNELS = (typed, picked, math)
