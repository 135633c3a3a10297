"""Bit casts, the high half of a product, packed 4-bit values and random numbers."""

from typing import Annotated

import numpy as np
import pytest

import turnout as tn
from turnout._kernel import definition_of
from turnout.dsl.arch import Branch
from turnout.dsl.ir.statements import each
from turnout.lowering.ir.tiles import Draw
from turnout.lowering.pipeline import lower

ONE_WARP = tn.Schedule(warps=(1, 1))
BYTES = np.random.default_rng(0).integers(0, 256, (4, 64), np.uint8)


def test_a_bitcast_is_numpys_view(backend):
    pairs = [(tn.f32, tn.i32), (tn.u32, tn.f32), (tn.i32, tn.bf16), (tn.f16, tn.u32), (tn.i8, tn.i64), (tn.i64, tn.i16)]

    @tn.kernel(schedule=ONE_WARP)
    def through(x: Annotated[tn.In, tn.u8, 4, 64], y: Annotated[tn.Out, tn.f32, 7, 4, 64], half: tn.f32):
        on_the_host = half.bitcast(tn.i32)
        for _ in tn.tiles(1):
            for n, (first, second) in enumerate(pairs):
                result = tn.load(x).bitcast(first).bitcast(second)
                tn.store(y[n, :, : result.shape[1]], result.to(tn.f32))
            tn.store(y[6], (on_the_host + 2**23).bitcast(tn.f32))

    y = np.zeros((7, 4, 64), np.float32)
    through(BYTES, y, 0.5)
    for result, (_, second) in zip(y, pairs):
        wanted = BYTES.view(second.numpy).astype(np.float32)
        np.testing.assert_array_equal(result[:, : wanted.shape[1]], wanted)
    assert (y[6] == 1).all()


def test_the_high_half_of_a_product(backend):
    @tn.kernel(schedule=ONE_WARP)
    def high(x: Annotated[tn.In, tn.i32, 4, 16], y: Annotated[tn.Out, tn.i64, 2, 16]):
        for _ in tn.tiles(1):
            tn.store(y[0], tn.mulhi(tn.load(x[0]), tn.load(x[1])).to(tn.i64))
            tn.store(y[1], tn.mulhi(tn.load(x[0]).to(tn.u32), 0xD2511F53).to(tn.i64))

    x, y = BYTES.view(np.int32), np.empty((2, 16), np.int64)
    high(x, y)
    assert y[0].tolist() == [a * b >> 32 for a, b in zip(x[0].tolist(), x[1].tolist())]
    assert y[1].tolist() == [a % 2**32 * 0xD2511F53 >> 32 for a in x[0].tolist()]


def nibbles(packed, signed):
    raw = packed.view(np.uint8)
    values = np.stack([raw & 15, raw >> 4], -1).reshape(len(raw), -1).astype(np.float32)
    return np.where(signed & (values > 7), values - 16, values)


@pytest.mark.parametrize(
    "words", [tn.i32, *(pytest.param(each, marks=pytest.mark.long) for each in (tn.u8, tn.i64))], ids=str
)
def test_values_of_four_bits_are_unpacked_lowest_first(backend, words):
    cases = [(dtype, signed) for dtype in (tn.f16, tn.bf16, tn.i8) for signed in (False, True)]

    @tn.kernel(schedule=ONE_WARP)
    def unpack(x: Annotated[tn.In, words, 4, 64 // words.bytes], y: Annotated[tn.Out, tn.f32, 6, 4, 128]):
        for _ in tn.tiles(1):
            for n, (dtype, signed) in enumerate(cases):
                tn.store(y[n], tn.unpack4(tn.load(x), dtype, signed=signed).to(tn.f32))

    y = np.empty((6, 4, 128), np.float32)
    unpack(BYTES.view(words.numpy), y)
    np.testing.assert_array_equal(y, [nibbles(BYTES, signed) for _, signed in cases])


def philox(seed, call):
    """One call in Python's integers."""
    counter, key = [call % 2**32, call >> 32, 0, 0], [seed % 2**32, seed >> 32]
    for _ in range(10):
        (high0, low0), (high1, low1) = divmod(counter[0] * 0xD2511F53, 2**32), divmod(counter[2] * 0xCD9E8D57, 2**32)
        counter = [high1 ^ counter[1] ^ key[0], low1, high0 ^ counter[3] ^ key[1], low0]
        key = [(key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32]
    return np.array(counter, np.uint32)


def stream(seed, counters, dtype):
    each = 16 // np.dtype(dtype).itemsize
    return [philox(seed % 2**64, c % 2**64 // each).view(dtype)[c % each] for c in counters]


def test_the_generator_gives_random123s_known_answer():
    assert philox(0, 0).tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


@tn.kernel(schedule=ONE_WARP)
def draw(
    bits: Annotated[tn.Out, tn.u32, 3, 128],
    small: Annotated[tn.Out, tn.u8, 3, 512],
    uniform: Annotated[tn.Out, tn.f32, 4, "n"],
    seed: tn.i64,
    offset: tn.i64,
):
    tn.require(offset % 16 == 0, "offset must be a multiple of 16")
    for _ in tn.tiles(1):
        (position,), (place,) = tn.indices(128), tn.indices(512)
        tn.store(bits[0], tn.random_bits(seed, offset + position))
        tn.store(bits[1], tn.random_bits(2**64 - 1, position * 3 - 5))
        tn.store(bits[2], tn.random_bits(seed, 7))
        for n, start in enumerate((0, 8, 2)):
            tn.store(small[n], tn.random_bits(seed, offset + (place + start), tn.u8))
        rows, columns = tn.indices(4)[0][:, None], tn.indices(32)[0][None, :]
        tn.store(uniform[:, :32], tn.rand(seed, rows * uniform.shape[1] + columns))


def test_random_numbers_are_philoxs_whoever_shares_a_call(backend):
    bits, small, uniform = np.empty((3, 128), np.uint32), np.empty((3, 512), np.uint8), np.empty((4, 32), np.float32)
    seed, offset = -(2**62) + 12345, 2**40 - 64
    draw(bits, small, uniform, seed, offset)
    assert bits[0].tolist() == stream(seed, range(offset, offset + 128), np.uint32)
    assert bits[1].tolist() == stream(-1, range(-5, 379, 3), np.uint32)
    assert set(bits[2]) == set(stream(seed, [7], np.uint32))
    for drawn, start in zip(small, (0, 8, 2)):
        assert drawn.tolist() == stream(seed, range(offset + start, offset + start + 512), np.uint8)
    assert uniform.ravel().tolist() == [(word >> 8) / 2**24 for word in stream(seed, range(128), np.uint32)]


def test_one_call_serves_four_numbers_or_sixteen_bytes():
    (launch,) = lower(definition_of(draw).trace(Branch.sm80, {}))
    assert [stmt.served for stmt in each(Draw, launch.body)] == [4, 1, 1, 16, 8, 2, 4]


@pytest.mark.parametrize("dtype", [tn.f16, tn.bf16], ids=str)
def test_halves_in_pairs_round_as_they_would_through_f32(arch, dtype):
    def results(a, b):
        return a + b, a - b, a * b, (a * b[:1] - 3) * a, -0.0 * a

    @tn.kernel(schedule=ONE_WARP)
    def paired(x: Annotated[tn.In, dtype, 2, 4, 256], y: Annotated[tn.Out, dtype, 5, 4, 256]):
        for _ in tn.tiles(1):
            for n, result in enumerate(results(tn.load(x[0]), tn.load(x[1]))):
                tn.store(y[n], result)

    x = np.random.default_rng(0).integers(0, 2**16, (2, 4, 256), np.uint16).view(dtype.numpy)
    y = np.empty((5, 4, 256), dtype.numpy)
    paired(x, y)
    with np.errstate(all="ignore"):
        a, b = x
        three, zero = dtype.numpy.type(3), dtype.numpy.type(-0.0)
        wanted = np.stack([a + b, a - b, a * b, (a * b[:1] - three) * a, zero * a])
        is_number = ~np.isnan(wanted.astype(np.float32))
        assert np.isnan(y.astype(np.float32)[~is_number]).all()
    np.testing.assert_array_equal(y.view(np.uint16)[is_number], wanted.view(np.uint16)[is_number])


def test_counters_share_a_call_only_if_they_count_up_by_one():
    def counters(xp, position, loaded):
        return (
            position * 5,
            position + 4 * loaded,
            position + position // 2 * 16,
            position + 4 * xp.minimum(position, 9),
        )

    @tn.kernel(schedule=ONE_WARP)
    def leaping(steps: Annotated[tn.In, tn.i32, 128], bits: Annotated[tn.Out, tn.u32, 4, 128]):
        for _ in tn.tiles(1):
            for n, each_counter in enumerate(counters(tn, tn.indices(128)[0], tn.load(steps))):
                tn.store(bits[n], tn.random_bits(3, each_counter))

    steps, bits = np.arange(128, dtype=np.int32) % 3, np.empty((4, 128), np.uint32)
    leaping(steps, bits)
    assert bits.tolist() == [stream(3, row.tolist(), np.uint32) for row in counters(np, np.arange(128), steps)]


def test_counters_that_differ_in_their_high_words_share_no_call():
    def counters(position):
        return (position * (2**32 + 1), position * 2**32 + position, (position << 32) + position)

    @tn.kernel(schedule=ONE_WARP)
    def leaping(bits: Annotated[tn.Out, tn.u32, 3, 128]):
        for _ in tn.tiles(1):
            for n, each_counter in enumerate(counters(tn.indices(128)[0].to(tn.i64))):
                tn.store(bits[n], tn.random_bits(3, each_counter))

    bits = np.empty((3, 128), np.uint32)
    leaping(bits)
    assert bits.tolist() == [stream(3, row.tolist(), np.uint32) for row in counters(np.arange(128, dtype=np.int64))]
