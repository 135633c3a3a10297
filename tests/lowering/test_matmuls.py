"""Matmuls in kernels that a user might write, which take paths that the shipped ones do not."""

import itertools
from typing import Annotated

import numpy as np
import pytest

import turnout as tn

Matrix = Annotated[tn.In, tn.f16, "m", "k"]
Weights = Annotated[tn.In, tn.f16, "k", 64]
Result = Annotated[tn.Out, tn.f32, "m", 64]
RANDOM = np.random.default_rng(0)


def small(*shape):
    """Small integers, so that every product and sum is exact."""
    return RANDOM.integers(-2, 3, shape).astype(np.float16)


def product(a, b):
    return a.astype(np.float32) @ b.astype(np.float32)


def test_two_accumulators_with_a_bias_and_a_gate(backend):
    @tn.kernel(schedule=tn.Schedule(depth=2))
    def gated(x: Matrix, u: Weights, v: Weights, bias: Annotated[tn.In, tn.f32, 64], out: Result):
        for (i,) in tn.tiles(tn.cdiv(x.shape[0], 64)):
            up, gate = tn.var(tn.zeros((64, 64)) + tn.load(bias)), tn.var(tn.zeros((64, 64)))
            for k in tn.loop(tn.cdiv(x.shape[1], 32)):
                rows = tn.load(x.tiled(64, 32)[i, k])
                up += rows @ tn.load(u.tiled(32)[k])
                gate += rows @ tn.load(v.tiled(32)[k])
            tn.store(out.tiled(64)[i], up * tn.maximum(gate, 0))

    x, u, v, bias = small(100, 136), small(136, 64), small(136, 64), small(64).astype(np.float32)
    out = np.zeros((100, 64), np.float32)
    gated(x, u, v, bias, out)
    np.testing.assert_array_equal(out, (product(x, u) + bias) * np.maximum(product(x, v), 0))


@pytest.mark.parametrize("warps", [(4, 1), (4, 2)])
def test_a_result_passes_through_shared_memory_as_either_operand(backend, warps):
    @tn.kernel(schedule=tn.Schedule(warps=warps, depth=2, persistent=True))
    def gram(x: Matrix, w: Weights, out: Annotated[tn.Out, tn.f32, "copies", 64, 64]):
        for (i,) in tn.tiles(out.shape[0]):
            total = tn.var(tn.zeros((64, 64)))
            weights = tn.load(w.tiled(16)[0])
            for j in tn.loop(i, tn.cdiv(x.shape[0], 64)):
                hidden = tn.shared((tn.load(x.tiled(64, 16)[j, 0]) @ weights).to(tn.f16))
                total += hidden.T @ hidden
            tn.store(out[i], total)

    x, w, out = small(170, 16), small(16, 64), np.ones((4, 64, 64), np.float32)
    gram(x, w, out)
    hidden = product(x, w)
    np.testing.assert_array_equal(out, [hidden[64 * i :].T @ hidden[64 * i :] for i in range(4)])


def test_an_operand_is_also_read_elementwise_and_another_is_computed(backend):
    @tn.kernel(schedule=tn.Schedule(depth=2))
    def residual(x: Matrix, w: Weights, out: Result):
        for (i,) in tn.tiles(tn.cdiv(x.shape[0], 64)):
            acc = tn.var(tn.zeros((64, 64)))
            for k in tn.loop(tn.cdiv(x.shape[1], 64), reverse=True):
                rows, weights = tn.load(x.tiled(64, 64)[i, k]), tn.load(w.tiled(64)[k])
                acc.set(acc * 2 + rows @ weights)
                acc += abs(rows) @ weights + rows
            tn.store(out.tiled(64)[i], acc)

    x, w, out = small(70, 192), small(192, 64), np.zeros((70, 64), np.float32)
    residual(x, w, out)
    parts = [(x[:, 64 * k : 64 * k + 64], w[64 * k : 64 * k + 64]) for k in range(3)]
    want = sum(2**k * (product(a, b) + product(abs(a), b) + a) for k, (a, b) in enumerate(parts))
    np.testing.assert_array_equal(out, want)


def test_ragged_groups_whose_bounds_are_loaded(backend):
    @tn.kernel(schedule=tn.Schedule(depth=3, persistent=True))
    def grouped(
        x: Matrix,
        w: Annotated[tn.In, tn.f16, "groups", "k", 64],
        starts: Annotated[tn.In, tn.i32, "bounds"],
        out: Annotated[tn.Out, tn.f16, "m", 64],
    ):
        for (g,) in tn.tiles(w.shape[0]):
            first, last = tn.load(starts[g]), tn.load(starts[g + 1])
            rows = x[first:last].tiled(64, 32)
            for i in tn.loop(rows.shape[0]):
                acc = tn.var(tn.zeros((64, 64)))
                for k in tn.loop(rows.shape[1]):
                    acc += tn.load(rows[i, k]) @ tn.load(w[g].tiled(32)[k])
                tn.store(out[first:last].tiled(64)[i], acc.to(tn.f16))

    starts = np.array([0, 5, 5, 140, 150], np.int32)
    x, w, out = small(150, 104), small(4, 104, 64), np.zeros((150, 64), np.float16)
    grouped(x, w, starts, out)
    np.testing.assert_array_equal(
        out, np.concatenate([product(x[a:b], w[g]) for g, (a, b) in enumerate(itertools.pairwise(starts))])
    )


def test_a_table_skips_and_reorders_blocks(backend):
    @tn.kernel(schedule=tn.Schedule(depth=2))
    def sparse(x: Matrix, w: Weights, table: Annotated[tn.In, tn.i32, "blocks"], out: Result):
        for _ in tn.tiles(1):
            acc = tn.var(tn.zeros((64, 64)))
            for n in tn.loop(table.shape[0]):
                k = tn.load(table[n])
                rows = tn.load(x.tiled(64, 16)[0, k])
                with tn.when(k % 2 == 0):
                    acc += rows @ tn.load(w.tiled(16)[k])
            tn.store(out.tiled(64)[0], acc)

    x, w, out = small(64, 112), small(112, 64), np.zeros((64, 64), np.float32)
    sparse(x, w, np.array([6, 1, 0, 3, 5, 2, 2], np.int32), out)
    np.testing.assert_array_equal(
        out, sum(product(x[:, 16 * k : 16 * k + 16], w[16 * k : 16 * k + 16]) for k in (6, 0, 2, 2))
    )


def test_operands_that_are_unaligned_gathered_or_rewritten_in_place(backend):
    @tn.kernel
    def power(
        x: Annotated[tn.InOut, tn.f16, 64, 64],
        loose: Annotated[tn.In, tn.f16, 64, 64, tn.Strides(unit=None)],
        flat: Annotated[tn.In, tn.f16, "size"],
    ):
        for _ in tn.tiles(1):
            for _ in tn.loop(2):
                step = tn.load(x) @ tn.load(loose) + tn.load(flat.compose(tn.Layout((64, 64), (1, 1)))) @ tn.load(x)
                tn.store(x, tn.clamp(step, -3, 3).to(tn.f16))

    x, loose, flat = small(64, 64), small(64, 129)[:, 1::2], small(127)
    want = x.copy()
    for _ in range(2):
        want = np.clip(product(want, loose) + product(flat[np.add(*np.indices((64, 64)))], want), -3, 3)
    power(x, loose, flat)
    np.testing.assert_array_equal(x, want)


def test_an_accumulator_is_stored_transposed_and_reduced_down_its_columns(backend):
    @tn.kernel
    def columns(
        x: Annotated[tn.In, tn.f16, 64, 32],
        w: Annotated[tn.In, tn.f16, 32, 48],
        flipped: Annotated[tn.Out, tn.f16, 48, 64],
        sums: Annotated[tn.Out, tn.f32, 48],
    ):
        for _ in tn.tiles(1):
            y = tn.load(x) @ tn.load(w)
            tn.store(flipped, y.T.to(tn.f16))
            tn.store(sums, y.sum(axis=0)[0])

    x, w, flipped, sums = small(64, 32), small(32, 48), np.zeros((48, 64), np.float16), np.zeros(48, np.float32)
    columns(x, w, flipped, sums)
    np.testing.assert_array_equal(flipped, product(x, w).T)
    np.testing.assert_array_equal(sums, product(x, w).sum(0))


def test_a_rotated_loop_may_have_no_trips(backend):
    @tn.kernel(schedule=tn.Schedule(depth=2, order=("first", tn.lag("second"), "narrow"), persistent=True))
    def chain(x: Matrix, w: Weights, out: Annotated[tn.Out, tn.f32, "trips", 64, 64]):
        for (trips,) in tn.tiles(out.shape[0]):
            acc = tn.var(tn.zeros((64, 64)))
            for j in tn.loop(trips):
                with tn.stage("first"):
                    hidden = tn.load(x.tiled(64, 16)[0, j]) @ tn.load(x.tiled(16, 16)[0, j]).T
                with tn.stage("narrow"):
                    narrow = hidden.to(tn.f16)
                with tn.stage("second"):
                    acc += narrow @ tn.load(w.tiled(16)[j])
            tn.store(out[trips], acc)

    x, w, out = small(64, 64), small(64, 64), np.ones((5, 64, 64), np.float32)
    chain(x, w, out)
    blocks = [slice(16 * j, 16 * j + 16) for j in range(4)]
    parts = [np.zeros((64, 64)), *(product(product(x[:, j], x[:16, j].T), w[j]) for j in blocks)]
    np.testing.assert_array_equal(out, np.cumsum(parts, 0))


def test_a_loop_of_static_length_with_a_lifted_factor(backend):
    @tn.kernel(schedule=tn.Schedule(depth={"factor": 2, ...: 2}))
    def scaled(x: Matrix, w: Weights, factor: Annotated[tn.In, tn.f32, "rows", 64], out: Result):
        for _ in tn.tiles(1):
            acc = tn.var(tn.zeros((64, 64)))
            for j in tn.loop(2):
                acc += tn.load(x.tiled(64, 16)[0, j]) @ tn.load(w.tiled(16)[j]) * tn.load(factor.tiled(64)[j])
            tn.store(out.tiled(64)[0], acc)

    x, w, factor, out = small(64, 32), small(32, 64), small(128, 64).astype(np.float32), np.zeros((64, 64), np.float32)
    scaled(x, w, factor, out)
    want = product(x[:, :16], w[:16]) * factor[:64] + product(x[:, 16:], w[16:]) * factor[64:]
    np.testing.assert_array_equal(out, want)
