"""Seeded random kernels and schedules, on small integers so that every backend must agree exactly.

`python tests/support/random_kernels.py FIRST LAST` tries a range of seeds.
"""

import os
import random
import sys
from typing import Annotated
from unittest import mock

import numpy as np

import turnout as tn
from turnout.dsl.arch import Branch

STAGES = ("one", "two", "three")


def has_sums(seed):
    return seed % 4 == 3


def random_schedule(seed, arch):
    rng, sums = random.Random(seed), has_sums(seed)
    warps = rng.choice([(1, 1), (2, 1), (4, 1), (4, 1), (4, 1), (8, 1), (2, 2), (4, 2), (3, 1)])
    tile = (16 * warps[0] * rng.choice([1, 1, 2]), 16 * warps[1] * rng.randint(1, 4), 16 * rng.randint(1, 4))
    first_late = rng.randint(1, 3)
    order = [tn.lag(stage) if n >= first_late else stage for n, stage in enumerate(STAGES)]
    if first_late < 3 and rng.random() < 0.7:
        rng.shuffle(order)
    hopper = arch == tn.sm90 and warps[0] % 4 == 0
    has_producer = hopper or (arch.has("tma") and arch != tn.sm90)
    persistent = rng.random() < 0.5
    slots = {"passed": rng.randint(1, 3)} if sums else {}
    if sums:
        tile = (tile[0], 64, rng.choice([32, 64]))
    return tn.Schedule(
        tile=tile,
        warps=warps,
        depth=rng.choice([1, 2, 3, {"a": rng.randint(1, 3), ...: rng.randint(1, 3)}])
        if not sums
        else slots | {...: rng.randint(1, 2)},
        order=tuple(order) if rng.random() < 0.6 else (),
        turns=rng.choice([("one", "three"), ("one",)])
        if hopper and warps[0] * warps[1] > 4 and rng.random() < 0.4
        else (),
        persistent=persistent,
        balance=has_producer and persistent and rng.random() < 0.3,
        cluster=rng.choice([(2, 1), (1, 2)]) if hopper and rng.random() < 0.2 else (1, 1),
        last_first=rng.random() < 0.3,
        group=rng.choice([0, 0, 2]),
    )


def random_kernel(seed):
    kinds = random.Random(seed)
    a_unit, b_unit, out_unit, out_type = *(kinds.choice([0, 1, 1]) for _ in range(3)), kinds.choice([tn.f16, tn.f32])
    gathers_a, gathers_b, scatters, two_bounds = (kinds.random() < 0.3 for _ in range(4))

    @tn.kernel(schedule=lambda arch: random_schedule(seed, arch))
    def fuzzed(
        plan: tn.Schedule,
        a: Annotated[tn.In, tn.f16, "m", "k", tn.Strides(unit=a_unit)],
        b: Annotated[tn.In, tn.f16, "n", "k", tn.Strides(unit=b_unit)],
        out: Annotated[tn.Out, out_type, "m", "n", tn.Strides(unit=out_unit)],
        rows: Annotated[tn.Out, tn.f32, "blocks", "m"],
        order: Annotated[tn.In, tn.i32, "n"],
        edge: tn.i32,
        total: Annotated[tn.InOut, tn.f32, "n", "k", tn.Strides(unit=out_unit)],
    ):
        (bm, bn, bk), rng = plan.tile, random.Random(seed + 1)
        sliced, by_item, reverse, split, nested = (rng.random() < p for p in (0.2, 0.4, 0.5, 0.6, 0.2))
        middles, last = rng.sample(range(8), 2), rng.randrange(6)
        a_tiles, b_tiles = (a[8 : a.shape[0] - 3] if sliced else a).tiled(bm, bk), b.tiled(bn, bk)

        def left_tile(i, step):
            return tn.load(
                a[(i * bm + tn.indices(bm)[0]) * 3 % (a.shape[0] + 2)].tiled(bm, bk)[0, step]
                if gathers_a
                else a_tiles[i, step]
            )

        def right_tile(j, step):
            if not gathers_b:
                return tn.load(b_tiles[j, step])
            looked_up = tn.load(order[j * bn + tn.indices(bn)[0] + step], fill=-1)
            return tn.load(b[looked_up].tiled(bn, bk)[0, step])

        def middle(kind, s, state, step):
            row, col = tn.indices(s.shape)
            if kind == 0:
                with tn.when((step >= edge) | (two_bounds and step < edge - 1), split=split):
                    s.set(tn.where(col - row < edge * 3 - step, s, 1))
            elif kind == 1:
                s.set(tn.minimum(s, s.max(axis=1) - 2))
            elif kind == 2:
                s += tn.clamp(s.sum(axis=0), -1, 1)
            elif kind == 3:
                state.set(tn.maximum(state - 1, s.min(axis=1)))
            elif kind == 4:
                s -= tn.shared(s.T).T * 2
            elif kind == 5:
                s += tn.load(b_tiles[0, step])[:, None][:, 0].sum(axis=1).T
            elif kind == 6:
                with tn.when(s.sum(axis=1).max(axis=0)[0, 0] > 9):
                    s *= -1

        for i, j in tn.tiles(*out.tiled(bm, bn).shape):
            acc, state = tn.var(tn.zeros((bm, bn))), tn.var(tn.zeros((bm, 1)))
            fixed = tn.load(b.tiled(bn, bn)[j, 0], name="fixed") if last == 3 else None
            for again in tn.loop(2) if nested else [0]:
                for step in tn.loop(again + (i if by_item else 0), a_tiles.shape[1], reverse=reverse):
                    with tn.stage("one"):
                        s = tn.var(left_tile(i, step) @ right_tile(j, step).T)
                    with tn.stage("two"):
                        for kind in middles:
                            middle(kind, s, state, step)
                        narrow = tn.clamp(s, -2, 2).to(tn.f16)
                    with tn.stage("three"):
                        if has_sums(seed):
                            passed, place = tn.shared(narrow, "passed"), total.tiled(bn, bk)[j, step]
                            if bk == 64 and reverse:
                                tn.store(place.permute(1, 0), left_tile(i, step).T @ passed, add=True)
                            else:
                                tn.store(place, passed.T @ left_tile(i, step), add=True)
                        if last == 0:
                            acc += s
                        elif last == 1:
                            acc += tn.load(a_tiles[i, step + 1]) @ tn.load(b_tiles[0, step]).T + narrow
                        else:
                            left = tn.shared(narrow) if last == 2 or plan.warps[1] > 1 else narrow
                            acc += left @ (tn.load(b.tiled(bn, bn)[step, 0]) if fixed is None else fixed)
            tn.store(rows[j].tiled(bm)[i], state[:, 0])
            backward = out[out.shape[0] - 1 - i * bm - tn.indices(bm)[0]].tiled(bm, bn)[0, j]
            tn.store(backward if scatters else out.tiled(bm, bn)[i, j], acc.to(out_type))

    return fuzzed, (a_unit, b_unit, out_unit, out_type.numpy)


def check(seed, capability):
    """Compares compiled code with the interpreter. A kernel may be refused, at one of its own lines."""
    kernel, (a_unit, b_unit, out_unit, out_type) = random_kernel(seed)
    rng = np.random.default_rng(seed)
    bm, bn, bk = random_schedule(seed, Branch(capability).arch).tile
    for trips in (1, 2, 5):
        m, n, k = 2 * bm + 8, 2 * bn - 8, trips * bk - 8
        a = np.asarray(rng.integers(-1, 2, (m, k)), np.float16, order="FC"[a_unit])
        b = np.asarray(rng.integers(-1, 2, (n, k)), np.float16, order="FC"[b_unit])
        order, results = rng.integers(-1, n + 1, n).astype(np.int32), []
        for backend in ("reference", "simulator"):
            out, rows = np.full((m, n), np.nan, out_type, order="FC"[out_unit]), np.full((2, m), np.nan, np.float32)
            total = np.ones((n, k), np.float32, order="FC"[out_unit])
            with mock.patch.dict(os.environ, TURNOUT_BACKEND=backend, TURNOUT_ARCH=str(capability)):
                try:
                    kernel(a, b, out, rows, order, 2, total)
                except tn.Error as error:
                    if not (isinstance(error, ValueError) and __file__ in str(error)):
                        raise
                    return f"refused: {error}"
            results.append((out, rows, total))
        np.testing.assert_equal(results[1], results[0])
        assert not np.isnan(results[0][0]).any()
    return "right"


if __name__ == "__main__":
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        for capability in (80, 90, 120):
            try:
                print(seed, capability, check(seed, capability).splitlines()[0], flush=True)
            except (AssertionError, tn.Error) as fault:
                print(seed, capability, "FAULT", type(fault).__name__, " ".join(str(fault).split())[:300], flush=True)
