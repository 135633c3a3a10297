"""A kernel's integers wrap as NumPy's do, on every backend. The coordinates that views work out never wrap."""

import itertools
from typing import Annotated

import numpy as np
import pytest

import turnout as tn

LEAST, MOST = -(2**31), 2**31 - 1
EDGES = [LEAST, LEAST + 1, -(2**30), -33, -4, -1, 0, 1, 3, 12, 31, 32, 2**16, 2**30, MOST - 1, MOST]


def exact_cdiv(a, b):
    return (-(-np.int64(a) // b)).astype(np.int32)


# Each is given two tiles of any values, a tile of indices, a scalar argument, and the module to take functions from.
CASES = [
    lambda a, b, i, n, m: a + b,
    lambda a, b, i, n, m: a * b - n,
    lambda a, b, i, n, m: a + MOST + MOST,
    lambda a, b, i, n, m: (a - LEAST) // 3,
    lambda a, b, i, n, m: a // b,
    lambda a, b, i, n, m: a % b,
    lambda a, b, i, n, m: a // -1 + a % -1,
    lambda a, b, i, n, m: a // 7 ^ a % 7,
    lambda a, b, i, n, m: a // LEAST ^ a % LEAST,
    lambda a, b, i, n, m: a // m.maximum(b, 0) ^ a % m.maximum(b, 0),
    lambda a, b, i, n, m: i // m.maximum(b, 0) ^ i % m.maximum(b, 0),
    lambda a, b, i, n, m: a // n ^ a % n,
    lambda a, b, i, n, m: i // n ^ i % n,
    lambda a, b, i, n, m: abs(a) % 100,
    lambda a, b, i, n, m: -a // 5,
    lambda a, b, i, n, m: a << b,
    lambda a, b, i, n, m: a >> b,
    lambda a, b, i, n, m: (1 << i) ^ (-1 >> i),
    lambda a, b, i, n, m: (i * 1103515245 + 12345) % 100,
    lambda a, b, i, n, m: (i * i * i * i * i) // 1000,
    lambda a, b, i, n, m: (i << 24) % 10,
    lambda a, b, i, n, m: m.where(i + n < n, 1, 0),
    lambda a, b, i, n, m: m.where(i + (MOST - 5) > 0, 1, 0),
    lambda a, b, i, n, m: m.where(i < n, 1, 0) + m.where(n >= 9 - i, 2, 0),
    lambda a, b, i, n, m: m.where(i - 100 <= n - 3, 1, 0),
]


def test_tiles_wrap(backend):
    @tn.kernel
    def wraps(
        a: Annotated[tn.In, tn.i32, 256],
        b: Annotated[tn.In, tn.i32, 256],
        out: Annotated[tn.Out, tn.i32, "cases", 256],
        given: tn.i32,
    ):
        natural = tn.maximum(given, 0)  # The host knows this divisor, and that it is not negative.
        for _ in tn.tiles(1):
            x, y, (i,) = tn.load(a), tn.load(b), tn.indices(256)
            for number, case in enumerate(CASES):
                tn.store(out[number], case(x, y, i, given, tn))
            tn.store(out[len(CASES)], x // natural ^ x % natural)
            tn.store(out[len(CASES) + 1], tn.cdiv(x, y))
            tn.store(out[len(CASES) + 2], tn.cdiv(x, 6))

    a, b = np.int32(list(itertools.product(EDGES, EDGES))).T.copy()
    for n in np.int32([LEAST, -1, 0, 7, MOST - 3]):
        out = np.zeros((len(CASES) + 3, 256), np.int32)
        wraps(a, b, out, int(n))
        with np.errstate(all="ignore"):
            want = [case(a, b, np.arange(256, dtype=np.int32), n, np) for case in CASES]
            want += [a // max(n, 0) ^ a % max(n, 0), exact_cdiv(a, b), exact_cdiv(a, 6)]
        assert [number for number in range(len(out)) if (out[number] != want[number]).any()] == []


def test_scalars_and_constants_wrap(backend):
    """With a tile of 4, one thread holds every index, and they are known when the kernel is compiled."""

    @tn.kernel
    def scalars(out: Annotated[tn.Out, tn.i32, "n", 4, 4]):
        for (item,) in tn.tiles(out.shape[0]):
            tn.store(out[item, 0], (item * 1103515245 + 12345) % 100)
            tn.store(out[item, 1], (tn.indices(4)[0] * 1103515245 + 12345) % 100)
            tn.store(out[item, 2], (tn.full((), MOST, tn.i32) * 3 + 9) // 7 + (1 << tn.full((), 40, tn.i32)))
            tn.store(out[item, 3], 0)
            with tn.when(item * 2**30 < 0):
                tn.store(out[item, 3], 1)

    out = np.zeros((8, 4, 4), np.int32)
    scalars(out)
    hashed = (np.arange(8, dtype=np.int32) * 1103515245 + 12345) % 100
    np.testing.assert_array_equal(out[:, 0, 0], hashed)
    np.testing.assert_array_equal(out[0, 1], hashed[:4])
    np.testing.assert_array_equal(out[0, 2], (np.int32([MOST] * 4) * 3 + 9) // 7)
    np.testing.assert_array_equal(out[:, 3, 0], [0, 0, 1, 1, 0, 0, 1, 1])


def test_loops_at_the_ends_of_the_range(backend):
    @tn.kernel
    def loops(bounds: Annotated[tn.In, tn.i32, "n", 4], out: Annotated[tn.Out, tn.i32, "n", 4]):
        for (item,) in tn.tiles(bounds.shape[0]):
            start, stop, shift, seam = (tn.load(bounds[item, column]) for column in range(4))
            for column, (reverse, moved) in enumerate(itertools.product((False, True), (0, shift))):
                digits = tn.var(0)
                for j in tn.loop(start, stop, reverse=reverse):
                    digits.set(digits * 10 + j - start + 1)
                    with tn.when(j + moved <= seam, split=True):
                        digits += 5
                tn.store(out[item, column], digits)

    spans = [(LEAST, LEAST + 3), (MOST - 3, MOST), (5, LEAST), (MOST, LEAST), (-2, 2)]
    rows = [(*span, shift, seam) for span in spans for shift in (-1, 2, MOST) for seam in (LEAST, 0, MOST - 2, MOST)]
    out = np.zeros((len(rows), 4), np.int32)
    loops(np.int32(rows), out)
    for (start, stop, shift, seam), got in zip(rows, out.tolist()):
        want = []
        for step, moved in itertools.product((1, -1), (0, shift)):
            holds = {j: (j + moved - LEAST) % 2**32 + LEAST <= seam for j in range(start, stop)[::step]}
            want.append(int("0" + "".join(str(j - start + 1 + 5 * held) for j, held in holds.items())))
        assert got == want, (start, stop, shift, seam)


def test_a_quotient_rounds_up_on_the_host_too(reference):
    @tn.kernel
    def ceilings(out: Annotated[tn.Out, tn.i32, 4], b: tn.i32):
        quotient = tn.cdiv(12, b)
        for _ in tn.tiles(1):
            tn.store(out, quotient)

    out = np.zeros(4, np.int32)
    for b, want in {-4: -3, -5: -2, 5: 3, MOST: 1}.items():
        ceilings(out, b)
        assert out[0] == want


SIZE, LENGTH = 64, 200


def rows_of(start, stop, number):
    """The rows of `x[start:stop].tiled(SIZE)[number]`, in Python's exact integers; None for one past an edge."""
    rows = range(start + number * SIZE, start + (number + 1) * SIZE)
    return [row if max(start, 0) <= row < min(stop, LENGTH) else None for row in rows]


@pytest.mark.parametrize("how", ["whole", "sliced", "clamped"])
def test_no_tile_number_wraps_into_a_tensor(backend, how):
    """The product makes sm90 load by TMA where it can, and the others by cp.async."""

    @tn.kernel(schedule=tn.Schedule(warps=(4, 1)))
    def copy(
        table: Annotated[tn.In, tn.i32, "n", 4],
        x: Annotated[tn.In, tn.f16, "rows", 16],
        eye: Annotated[tn.In, tn.f16, 16, 16],
        loaded: Annotated[tn.Out, tn.f32, "n", SIZE, 16],
        stored: Annotated[tn.Out, tn.f16, "n", "rows", 16],
        counts: Annotated[tn.Out, tn.i32, "n"],
    ):
        for (item,) in tn.tiles(table.shape[0]):
            start, stop, number = (tn.load(table[item, column]) for column in range(3))
            if how == "clamped":
                start = tn.clamp(start, 0, x.shape[0])
            rows = slice(None) if how == "whole" else slice(start, stop)
            product = tn.load(x[rows].tiled(SIZE)[number]) @ tn.load(eye)
            tn.store(loaded[item], product)
            tn.store(stored[item, rows].tiled(SIZE)[number], (product + 1000).to(tn.f16))
            tn.store(counts[item], x[rows].tiled(SIZE).shape[0])

    numbers = [0, 1, 3, -1, 2**25, 2**26 + 1, 2**30, LEAST, MOST]
    spans = [(0, LENGTH)] if how == "whole" else [(8, 100), (-3, MOST), (LEAST + 5, 70), (MOST - 9, MOST), (9, LEAST)]
    table = [(*span, number, 0) for span in spans for number in numbers]
    x = np.arange(1, LENGTH + 1, dtype=np.float16)[:, None].repeat(16, axis=1)
    loaded, stored = np.zeros((len(table), SIZE, 16), np.float32), np.zeros((len(table), LENGTH, 16), np.float16)
    counts = np.zeros(len(table), np.int32)
    copy(np.int32(table), x, np.eye(16, dtype=np.float16), loaded, stored, counts)
    for item, (start, stop, number, _) in enumerate(table):
        start = min(max(start, 0), LENGTH) if how == "clamped" else start
        rows = rows_of(start, stop, number)
        assert loaded[item, :, 5].tolist() == [0 if row is None else row + 1 for row in rows], table[item]
        assert np.flatnonzero(stored[item, :, 5]).tolist() == [row for row in rows if row is not None], table[item]
        assert counts[item] == max(-((start - min(stop, LENGTH)) // SIZE), 0)


def test_no_gather_or_stride_wraps_into_a_tensor(backend):
    @tn.kernel
    def gather(
        x: Annotated[tn.In, tn.f32, "n"],
        table: Annotated[tn.In, tn.i32, 8],
        out: Annotated[tn.Out, tn.f32, 4, 8],
        far: tn.i32,
    ):
        for _ in tn.tiles(1):
            tn.store(out[0], tn.load(x[far:][far:][tn.load(table)]))
            tn.store(out[1], tn.load(x.compose(tn.Layout(8, far))))
            tn.store(out[2], tn.load(x.compose(tn.Layout((8, 8), (1, far)))[:, 4]))
            tn.store(out[3], tn.load(tn.flat_divide(x, 8)[:, far]))

    x, table = np.arange(1, 41, dtype=np.float32), np.int32([0, 1, 7, -1, 2**30, LEAST, MOST, MOST - 1])
    for far in (2, 2**29, 2**30, -(2**30) + 1, LEAST, MOST):
        out = np.zeros((4, 8), np.float32)
        gather(x, table, out, far)
        places = [
            [2 * far + index if index >= 0 and far + index >= 0 else -1 for index in table.tolist()],
            [far * n for n in range(8)],
            [n + far * 4 for n in range(8)],
            [n + far * 8 for n in range(8)],
        ]
        assert out.tolist() == [[place + 1 if 0 <= place < 40 else 0 for place in row] for row in places], far


def test_sine_and_cosine_are_accurate_or_nan(backend):
    @tn.kernel
    def waves(x: Annotated[tn.In, tn.f32, 512], out: Annotated[tn.Out, tn.f32, 2, 512]):
        for _ in tn.tiles(1):
            tn.store(out[0], tn.sin(tn.load(x)))
            tn.store(out[1], tn.cos(tn.load(x)))

    x = np.float32([*np.geomspace(1, 2**24, 254), *-np.geomspace(1, 2**24, 254), 2**24 + 2, -1e30, np.inf, np.nan])
    out = np.zeros((2, 512), np.float32)
    waves(x, out)
    angles = np.where(abs(x) <= 2**24, np.float64(x), np.nan)
    np.testing.assert_allclose(out, [np.sin(angles), np.cos(angles)], rtol=0, atol=2**-20)
