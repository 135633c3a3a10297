"""Steps that compute: arithmetic, bits, choosing and random numbers."""

from random_source.memory import like, some
from random_source.writer import INTEGERS

import turnout as tn

NUMBERS = ("int", "float")
ANY_NUMBER = ("{} + {}", "{} - {}", "{} * {}", "tn.minimum({}, {})", "tn.maximum({}, {})")
INTEGER = (
    *("{} & {}", "{} | ~{}", "{} ^ -{}", "{} // {}", "{} % {}", "{} << {}", "{} >> {}", "{} >> ({} & 7)"),
    *("{} // 8 + {} % 4", "{} // 7 - abs({}) % 3", "({} >> 3) * ({} << 2)"),
)


def partner(w, tile, dtype=None):
    """A tile that broadcasts against this one."""
    return like(w, tuple(1 if w.chance(0.15) else size for size in tile.shape), dtype)


def arithmetic(w):
    a = some(w, NUMBERS)
    if a.dtype.kind == "int":
        b = partner(w, a, w.pick(a.dtype, *INTEGERS))
        w.let(w.pick(*ANY_NUMBER, *INTEGER).format(a, b))
    else:
        a = w.converted(a, tn.f16) if a.dtype.is_fp8 else a
        result = w.pick(*ANY_NUMBER, "tn.round(({} + {}).to(tn.f32) * 0.5)").format(a, partner(w, a, a.dtype))
        w.let(f"tn.clamp({result}, -7, 7).to(tn.{a.dtype})")


def convert(w):
    tile = some(w)
    w.let(f"{w.converted(tile, w.dtype())}.copy()")


def compare(w):
    a = some(w, NUMBERS)
    b = partner(w, a, w.pick(*INTEGERS) if a.dtype.kind == "int" else a.dtype)
    holds = f"{a} {w.pick('<', '<=', '==', '!=', '>')} {b}"
    if w.chance(0.4):
        w.let(f"({holds}) {w.pick('&', '|', '^')} ~{partner(w, a, tn.boolean)}")
    else:
        first = partner(w, a)
        w.let(f"tn.where({holds}, {first}, {partner(w, a, first.dtype)})")


def bitcast(w):
    tile = some(w, NUMBERS)
    row = tile.shape[-1] * tile.dtype.bits
    dtype = w.pick(*(dtype for dtype in (*INTEGERS, tn.i8) if row % dtype.bits == 0))
    if tile.dtype.kind == "float":  # The sign of a zero is not defined.
        tile = w.define(f"tn.where({tile} == 0, 1.0, {tile}.to(tn.f32)).to(tn.{tile.dtype})")
    w.let(f"{tile}.bitcast(tn.{dtype})")


def high_half(w):
    a = w.converted(some(w), w.pick(tn.i32, tn.u32))
    w.let(f"tn.mulhi({a}, {like(w, a.shape, a.dtype)})")


def unpack(w):
    words, dtype = some(w, ("int",)), w.pick(tn.f16, tn.f16, tn.bf16, tn.f32, tn.i8, tn.i32)
    words = w.converted(words, w.pick(tn.u8, tn.i32, tn.u32)) if words.dtype is tn.i64 else words
    nibbles = f"tn.unpack4({words}, tn.{dtype}, signed={w.chance(0.5)})"
    w.let(nibbles if dtype.kind == "int" else f"tn.clamp({nibbles} - 4, -7, 7).to(tn.{dtype})")


def fold(w):
    tile = some(w, NUMBERS)
    axis = w.rng.randrange(len(tile.shape))
    result = w.pick("{}.sum({})", "{}.max({})", "{}.min({})", "tn.cumsum({}, {})").format(tile, axis)
    if tile.dtype.kind == "int":
        w.let(result)
    else:
        w.small(result, tile.dtype)


def position(w):
    tile = some(w, NUMBERS)
    w.let(f"{tile}.{w.pick('argmax', 'argmin')}({w.rng.randrange(len(tile.shape))})")


def order(w):
    tile = some(w, NUMBERS)
    axis = w.rng.randrange(len(tile.shape))
    if w.chance(0.6):
        w.let(f"tn.{w.pick('sort', 'argsort')}({tile}, {axis}, descending={w.chance(0.5)})")
    else:
        w.let(f"tn.topk({tile}, {min(w.pick(1, 2, 3, 8), tile.shape[axis])}, {axis})[{w.pick(0, 1, 1)}]")


def reduce(w):
    """The first function composes affine maps, so its operands may not be swapped."""
    a = w.converted(some(w), w.pick(tn.i32, tn.u32, tn.i64))
    b, axis = like(w, a.shape, a.dtype), w.rng.randrange(len(a.shape))
    if w.chance(0.5):
        w.let(f"tn.reduce(lambda f, g: (f[0] * g[0], f[1] * g[0] + g[1]), ({a} | 1, {b}), {axis})[1]")
    else:
        combine = "lambda f, g: (f[0] ^ g[0], f[1] + g[1])"
        w.let(f"tn.reduce({combine}, ({a}, {b}), {axis}, commutative=True)[{w.pick(0, 1)}]")


def random_numbers(w):
    """Counters that are aligned let a thread's neighbours share a call, and others do not."""
    tile = some(w)
    shape, last = tile.shape, len(tile.shape) - 1
    start = w.pick("item * 4096", "item", "item.to(tn.i64) * 2**36", "item.to(tn.i64) + (2**34 - 9)")
    pitch, step = w.pick(shape[-1], 256, 257), w.pick(1, 1, 1, 2, 2**32 + 1)
    column = f"tn.indices({shape})[{last}]" + (".to(tn.i64)" if step > 2 else "")
    counters = f"{start} + tn.indices({shape})[0] * {pitch} + {column} * {step}"
    if w.chance(0.2):
        counters = f"{w.converted(tile, tn.u32)}"
    seed = w.pick("seed", "seed", "seed + item", "7", "-seed")
    if w.chance(0.3):
        drawn = f"(tn.rand({seed}, {counters}) * 2**24).to(tn.i32)"
    else:
        drawn = f"tn.random_bits({seed}, {counters}, dtype=tn.{w.pick(tn.u32, tn.i32, tn.i16, tn.u8, tn.i8)})"
    w.let(f"{drawn} ^ {w.converted(tile, tn.i8)}")
