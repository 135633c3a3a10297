"""Seeded random graphs of tiles, under random schedules that also state layouts and share tiles among blocks.

`random_kernels.py` has pipelined matmuls, and `random_sources.py` has more of the language under plainer schedules.

Every value is a small integer, so all backends must agree exactly.
`python tests/support/random_programs.py FIRST LAST` tries a range of seeds, which take the branches in turn.
"""

import operator
import os
import random
import sys
from typing import Annotated
from unittest import mock

import numpy as np

import turnout as tn
from turnout.dsl.arch import Branch

CAPABILITIES = (80, 86, 90, 89, 120, 90)
DTYPES = (tn.f16, tn.bf16, tn.f32, tn.i32)
TILE_DTYPES = (*DTYPES, tn.i8, tn.i16, tn.i64)
BINARY = (operator.add, operator.sub, operator.mul, tn.minimum, tn.maximum)
INTEGER = (operator.and_, operator.or_, operator.xor, lambda a, b: a // (abs(b) + 1), lambda a, b: a % (abs(b) + 1))
COMPARISONS = (operator.lt, operator.le, operator.eq, operator.ne)
WARPS = ((1, 1), (2, 1), (4, 1), (4, 1), (1, 4), (2, 2), (3, 1), (1, 3), (4, 2), (8, 1))


def random_schedule(seed, arch):
    rng = random.Random(seed)
    warps, rows, columns = rng.choice(WARPS), rng.choice([1, 4, 8, 12, 16, 32, 64]), rng.choice([8, 16, 24, 32, 64])
    if rng.random() < 0.3:
        rows, columns = 16 * warps[0], 16 * warps[1]
    if rng.random() < 0.15:
        rows, columns = rng.choice([1, 2]), rng.choice([512, 768, 1024])
    options = {"persistent": rng.random() < 0.3, "last_first": rng.random() < 0.3, "group": rng.choice([0, 0, 2])}
    if rng.random() < 0.25 and (rows * columns) % (threads := 32 * warps[0] * warps[1]) == 0:
        each = rows * columns // threads
        options["register_layouts"] = {"first": tn.Layout((threads, each), rng.choice([(each, 1), (1, threads)]))}
    if rng.random() < 0.3:
        padded = tn.Layout((rows, columns), rng.choice([(columns + rng.choice([1, 2, 8]), 1), (1, rows)]))
        swizzled = tn.Swizzle(rng.randint(1, 3), rng.randint(0, 3), 3) @ tn.Layout((rows, columns), (columns, 1))
        options["layouts"] = {"staged": rng.choice([padded, swizzled])}
    if rng.random() < 0.25:
        options["depth"] = {"ahead": rng.randint(2, 3)}
    if arch == tn.sm90 and rng.random() < 0.2:
        options["blocks"] = 2
    return tn.Schedule(tile=(rows, columns), warps=warps, resident=rng.choice([1, 1, 2]), **options)


class Graph:
    """Grows a pool of tiles, some of which broadcast. A loop's body is traced twice, so each region has a seed."""

    def __init__(self, seed, pool, shape, tensors, item, depth=0):
        self.rng, self.pool, self.shape = random.Random(seed), list(pool), shape
        self.tensors, self.item, self.depth = tensors, item, depth

    def grow(self, steps):
        kinds = [self.load, self.arithmetic, self.choose, self.reduce, self.scan, self.exchange, self.multiply]
        kinds += [self.load, self.arithmetic, self.regroup, self.regroup, self.pick, self.draw]
        kinds += [self.region] * 2 * (self.depth < 2)
        for _ in range(steps):
            self.pool.append(tn.clamp(self.rng.choice(kinds)(), -7, 7).to(self.rng.choice(TILE_DTYPES)))
        return self.pool[-1]

    def any(self):
        return self.rng.choice(self.pool[-3:] if self.rng.random() < 0.7 else self.pool)

    def whole(self, dtype=tn.f32):
        return self.any().to(dtype) + tn.zeros(self.shape, dtype)

    def load(self):
        (x, turned), (i, j), (rows, columns) = self.tensors, self.item, self.shape
        row, column = tn.indices((rows, 1))[0], tn.indices((1, columns))[1]
        match self.rng.randrange(8):
            case 0:
                return tn.load(x[self.rng.randrange(3) : x.shape[0] - 1, j + 1 :].tiled(rows, columns)[i, 0], fill=3)
            case 1:
                return tn.load(x[(row * 5 + i) % (x.shape[0] + 1), column + self.any().to(tn.i32)])
            case 2:
                return tn.shared(tn.load(turned.tiled(columns, rows)[j, i])).T
            case 3:
                return tn.load(turned.permute(1, 0).tiled(rows, columns)[i, j])
            case 4:
                return tn.load(x[i].tiled(columns)[j])[None, :]
            case 5:
                return tn.load(tn.composition(x, (tn.Layout(rows, 2), tn.Layout((2, columns // 2), (columns // 2, 1)))))
            case 6:
                return row * 3 % 5 - column % 3 + tn.load(x[i, j]).to(tn.i32)
        return tn.load(x.tiled(rows, columns)[i, j])

    def arithmetic(self):
        if self.rng.random() < 0.3:
            return self.rng.choice(INTEGER)(self.any().to(tn.i32), self.any().to(tn.i32))
        return self.rng.choice(BINARY)(self.any(), self.any())

    def choose(self):
        holds = self.rng.choice(COMPARISONS)(self.any(), self.any())
        return tn.where(holds & (self.any() > -2) | ~(self.any() < 6), self.any(), -self.any())

    def reduce(self):
        tile = self.whole(self.rng.choice(DTYPES))
        return self.rng.choice([tile.sum, tile.max, tile.min])(self.rng.randrange(2)).to(tn.i32) % 5

    def scan(self):
        axis, reverse = self.rng.randrange(2), self.rng.random() < 0.4
        match self.rng.randrange(3):
            case 0:
                return tn.cumsum(self.whole(self.rng.choice(DTYPES)), axis, reverse=reverse).to(tn.i32) % 7
            case 1:
                return tn.scan(tn.maximum, self.whole(), axis, reverse=reverse)
        pair = (self.whole(tn.i32) % 6 + 1, self.any().to(tn.i32) % 7)
        return tn.scan(lambda f, g: (f[0] * g[0] % 7, (f[1] * g[0] + g[1]) % 7), pair, axis, reverse=reverse)[1]

    def exchange(self):
        return tn.shared(self.any().T).T if self.rng.random() < 0.5 else tn.shared(self.any()) + self.any()

    def regroup(self):
        tile, (rows, columns) = self.whole(self.rng.choice(TILE_DTYPES)), self.shape
        match self.rng.randrange(5):
            case 0:
                return tn.concatenate([tile[:, columns // 2 :], -tile[:, : columns // 2]], 1)
            case 1:
                return tn.stack([tile[:, 1::2], -tile[:, ::2]], -1).reshape(rows, columns)
            case 2:
                return tile.reshape(columns, rows).T
            case 3:
                return tile.to(tn.i8).bitcast(tn.i16).max(1) % 7
        return tn.shared(tile)[tn.indices((rows, 1))[0], self.any().to(tn.i32) + 2] + tn.zeros(self.shape, tn.i32)

    def pick(self):
        tile, axis = self.whole(self.rng.choice(TILE_DTYPES)), self.rng.randrange(2)
        if self.rng.random() < 0.3 and self.shape[axis] <= 32:
            return tn.sort(tile, axis)
        return self.rng.choice([tile.argmax, tile.argmin])(axis) % 7

    def draw(self):
        (i, j), (row, column) = self.item, tn.indices(self.shape)
        counters = (i * self.shape[0] + row) * 4096 + j * self.shape[1] + column
        return tn.random_bits(5, counters, self.rng.choice([tn.i8, tn.i32])) % 5 + self.any()

    def multiply(self):
        (rows, columns), x = self.shape, self.tensors[0]
        if rows % 16 or columns % 16 or columns > 64:
            return self.arithmetic()
        right = tn.load(x.tiled(columns, columns)[0, self.item[1]])
        return tn.shared(self.whole(tn.f16)) @ (right if x.dtype is tn.f16 else tn.shared(right.to(tn.f16)))

    def region(self):
        carried, seed, (i, j) = tn.var(self.whole()), self.rng.random(), self.item

        def body(item):
            return Graph(seed, [*self.pool, carried + 0], self.shape, self.tensors, item, self.depth + 1).grow(2)

        if self.rng.random() < 0.4:
            with tn.when((i + j) % 2 == 0 if self.rng.random() < 0.5 else self.whole().sum(0).sum(1)[0, 0] > 0):
                carried.set(body(self.item).to(tn.f32))
        else:
            for step in tn.loop(j, i + 2, reverse=self.rng.random() < 0.5):
                carried += body((step, j)).to(tn.f32)
                if seed < 0.3:  # Not by `self.rng`, which the second trace of this body would find moved on.
                    tn.break_if(carried.sum() > 0)
        return carried


def random_kernel(seed):
    rng = random.Random(-seed - 1)
    source, result, total = (rng.choice(DTYPES) for _ in range(3))
    align = rng.choice([16, 16, 4])
    strides, scatters = tn.Strides(align=align), rng.random() < 0.2

    @tn.kernel(schedule=lambda arch: random_schedule(seed, arch))
    def fuzzed(
        plan: tn.Schedule,
        x: Annotated[tn.In, source, "m", "n", strides],
        turned: Annotated[tn.In, source, "n", "m", tn.Strides(unit=None)],
        y: Annotated[tn.Out, result, "m", "n", strides],
        sums: Annotated[tn.InOut, total, "rows", "n", strides],
    ):
        xs, rows = x.tiled(*plan.tile), plan.tile[0]
        for i, j in tn.tiles(*xs.shape):
            first, streamed = tn.load(xs[i, j]), tn.var(tn.zeros(plan.tile))
            pool = [first, tn.shared(first, name="staged")] if plan.layouts else [first]
            if plan.depth != 1:
                for step in tn.loop(xs.shape[0]):
                    streamed += tn.load(xs[step, j], name="ahead")
                pool.append(streamed + 0)
            graph = Graph(seed, pool, plan.tile, (x, turned), (i, j))
            graph.grow(6)
            mixed = sum((tile.to(tn.i32) * weight for weight, tile in enumerate(graph.pool, 1)), start=0) % 127
            backward = y[y.shape[0] - 1 - i * rows - tn.indices(rows)[0]].tiled(*plan.tile)[0, j]
            tn.store(backward if scatters else y.tiled(*plan.tile)[i, j], mixed.to(result))
            tn.store(sums.tiled(*plan.tile)[0, j], graph.any().to(total), add=True)

    return fuzzed, (source, result, total), align


def check(seed):
    """Compares compiled code with the interpreter. A kernel may be refused, at one of its own lines."""
    kernel, (source, result, total), align = random_kernel(seed)
    capability = CAPABILITIES[seed % len(CAPABILITIES)]
    rows, columns = random_schedule(seed, Branch(capability).arch).tile
    m, n, results = 2 * rows + 1, 2 * columns - (8 if align == 16 else 6), []
    x, turned = (np.random.default_rng(seed).integers(-3, 4, s).astype(source.numpy) for s in ((m, n), (n, m)))
    for backend in ("reference", "simulator"):
        y, sums = np.full((m, n), -1, result.numpy), np.ones((rows, n), total.numpy)
        with mock.patch.dict(os.environ, TURNOUT_BACKEND=backend, TURNOUT_ARCH=str(capability)):
            try:
                kernel(x, turned, y, sums)
            except tn.Error as error:
                if not (isinstance(error, ValueError) and __file__ in str(error)):
                    raise
                return f"refused: {error}"
        results.append((y.astype(float), sums.astype(float)))
    np.testing.assert_array_equal(results[1][0], results[0][0])
    np.testing.assert_array_equal(results[1][1], results[0][1])
    assert (results[0][0] >= 0).all()
    return "right"


if __name__ == "__main__":
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        try:
            print(seed, check(seed).splitlines()[0], flush=True)
        except Exception as fault:
            print(seed, "FAULT", type(fault).__name__, " ".join(str(fault).split())[:300], flush=True)
