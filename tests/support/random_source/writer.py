"""Writes a kernel line by line. Each value is also worked out in NumPy, which gives its shape and dtype.

Integers take any value. Floats are whole numbers from -7 to 7, which every float type holds, so all results are exact.
"""

import contextlib
import math
import random
from typing import NamedTuple

import numpy as np
from random_source import plain

import turnout as tn
from turnout.dsl.dtypes import DTYPES

ITEMS = 3
SEED = 2**40 + 12345  # the value of the kernel's `seed`
INTEGERS = (tn.i8, tn.u8, tn.i16, tn.i32, tn.i32, tn.u32, tn.i64)
SIZES = (1, 2, 3, 4, 5, 8, 8, 12, 16, 16, 24, 32, 32, 33, 64, 64, 100, 128, 256)
WARPS = ((1, 1), (2, 1), (4, 1), (4, 1), (4, 1), (1, 4), (2, 2), (3, 1), (1, 3), (4, 2), (8, 1))
VALUES_OF_A_THREAD = 12  # in one tile. More would only take longer to compile.


class Tile(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: tn.DType

    def __str__(self):
        return self.name


class Tensor(NamedTuple):
    annotation: str
    values: np.ndarray


class Writer:
    def __init__(self, seed, capability):
        self.rng, self.data = random.Random(seed), np.random.default_rng(seed)
        self.capability, self.warps = capability, self.rng.choice(WARPS)
        self.most = VALUES_OF_A_THREAD * 32 * math.prod(self.warps)  # elements
        self.floats = (tn.f16, tn.bf16, tn.f32, tn.f32, *([tn.e4m3, tn.e5m2] if capability >= 89 else []))
        self.sizes = self.rng.sample(SIZES, 3)
        self.schedule = {"warps": self.warps, "persistent": self.chance(0.3), "resident": self.pick(1, 1, 2)}
        self.lines, self.tensors = [], {}
        self.pool, self.unused = [], {}  # the tiles in scope, and those that nothing has read
        self.scalars = ["item"]  # small run-time integers in scope
        self.depth = self.loops = self.count = 0
        self.may_return = self.chance(0.3)  # An item that leaves early would never signal.
        self._values = {"tn": plain, "item": plain.tile(1, tn.i32), "seed": plain.tile(SEED, tn.i64)}

    def pick(self, *options):
        return self.rng.choice(options)

    def chance(self, probability):
        return self.rng.random() < probability

    def dtype(self):
        return self.pick(*INTEGERS, *self.floats, tn.boolean)

    def shape(self):
        while True:
            shape = tuple(self.pick(*self.sizes) for _ in range(self.pick(1, 2, 2, 2, 2, 3)))
            if math.prod(shape) <= self.most:
                return shape

    def name(self, prefix):
        self.count += 1
        return f"{prefix}{self.count}"

    def line(self, text):
        self.lines.append("    " * self.depth + text)

    def define(self, expression, prefix="v"):
        """A value that later steps will not pick."""
        name = self.name(prefix)
        self.line(f"{name} = {expression}")
        with np.errstate(all="ignore"):
            value = self._values[name] = eval(expression, self._values)
        return Tile(name, value.shape, next(dtype for dtype in DTYPES.values() if dtype.numpy == value.dtype))

    def let(self, expression):
        tile = self.define(expression)
        self.pool.append(tile)
        self.unused[tile] = None
        return tile

    def small(self, expression, dtype):
        """A number of any size, made into one that this dtype may hold."""
        return self.let(f"(({expression}).to(tn.i32) % 15 - 7).to(tn.{dtype})")

    def converted(self, tile, dtype):
        if tile.dtype is dtype:
            return tile
        is_too_large = dtype.kind == "float" and tile.dtype.kind == "int"
        return self.use(self.small(tile, dtype) if is_too_large else self.let(f"{tile}.to(tn.{dtype})"))

    def use(self, tile):
        self.unused.pop(tile, None)
        return tile

    def any(self, suits=lambda tile: True):
        """A tile in scope that suits, and more likely a recent one."""
        tiles = [tile for tile in self.pool if tile.shape and suits(tile)]
        if not tiles:
            return None
        return self.use(self.pick(*(tiles[-2:] if self.chance(0.7) else tiles)))

    def scalar(self):
        """From -1 to about 5."""
        base = self.pick(*self.scalars)
        return self.pick(base, base, f"({base} % 2)", f"({base} + 1)", "(item - 1)")

    def values(self, dtype, shape):
        if dtype.kind != "int":
            return self.data.integers(*((0, 2) if dtype is tn.boolean else (-3, 4)), shape).astype(dtype.numpy)
        limits = np.iinfo(dtype.numpy)
        common = np.array([0, 1, 2, 3, 31, limits.max, limits.min, -1 if limits.min else 4], dtype.numpy)
        drawn = self.data.integers(limits.min, limits.max, shape, dtype.numpy, endpoint=True)
        return np.where(self.data.random(shape) < 0.5, self.data.choice(common, shape), drawn)

    def tensor(self, role, dtype, values):
        """Declares an argument, with some sizes static and the widest alignment or a narrower one."""
        name, shape = self.name("x" if role == "In" else "y"), values.shape
        sizes = [repr(size if self.chance(0.3) else f"{name}_{axis}") for axis, size in enumerate(shape)]
        unit = self.pick(-1, -1, -1, -1, 0, None)
        row = shape[unit] * dtype.bytes if unit is not None else dtype.bytes
        align = math.gcd(row, 16) if self.chance(0.8) else dtype.bytes
        annotation = f"tn.{role}, tn.{dtype}, {', '.join(sizes)}, tn.Strides(unit={unit}, align={align})"
        self.tensors[name] = Tensor(annotation, values.astype(dtype.numpy))
        self._values[name] = plain.View(values.astype(dtype.numpy))
        return name

    @contextlib.contextmanager
    def block(self, header, trip=None):
        """What is defined inside goes out of scope at its end."""
        outer = list(self.pool), list(self.scalars), self.loops
        self.line(header)
        self.depth += 1
        if trip:
            self._values[trip] = plain.tile(0, tn.i32)
            self.scalars += [trip] * 3
            self.loops += 1
        yield
        self.depth -= 1
        self.pool, self.scalars, self.loops = outer
