"""Philox 4x32-10. A round is two wide products and two three-way XORs."""

from typing import Any

from cutlass import Int32, Int64, Uint32, Uint64

from turnout.lowering.emit.device.scalars import at_run_time, pick_bytes, pure, where


def low_and_high(x: Any) -> tuple[Uint32, Uint32]:
    return Uint32(x), Uint32(x >> Uint64(32))


def wide_product(x: Uint32, factor: int) -> tuple[Uint32, Uint32]:
    """Its low and its high half. From a product of 64-bit numbers, ptxas would keep additions of zero in a loop."""
    return low_and_high(Uint64(pure(f"mul.wide.u32 {{$w0}}, {{$r0}}, {factor};", Int64, Int32(x))))


def philox(seed: Int64, call: Uint64) -> list[Uint32]:
    keys = low_and_high(Uint64(at_run_time(seed)))
    a, b = low_and_high(call)
    c = d = at_run_time(Uint32(0))
    for step in range(10):
        low_a, high_a = wide_product(a, 0xD2511F53)
        low_c, high_c = wide_product(c, 0xCD9E8D57) if step else (c, c)  # It starts as zero.
        a, b, c, d = high_c ^ b ^ keys[0], low_c, high_a ^ d ^ keys[1], low_a
        keys = keys[0] + Uint32(0x9E3779B9), keys[1] + Uint32(0xBB67AE85)
    return [a, b, c, d]


def random_run(seed: Int64, first: Any, count: int, dtype: Any) -> list[Any]:
    """Some neighbours in a seed's stream. `count` divides `first`, and one call gives them all."""
    bits, first = dtype.width, at_run_time(first)
    left = 128 // bits
    words = philox(seed, Uint64(Int64(first)) >> Uint64(left.bit_length() - 1))
    while left > count:  # Each step keeps the half that they lie in.
        left //= 2
        lower, upper = words[: len(words) // 2] or words, words[len(words) // 2 :]
        if len(words) == 1:
            upper = [words[0] >> Uint32(left * bits)]
        words = [where((Int32(first) & left) != 0, high, low, Uint32) for low, high in zip(lower, upper)]
    if bits == 8:  # From a shift, the backend would take two instructions to widen a middle byte.
        picked = [pick_bytes(Int32(words[n // 4]), Int32(0), 0x4440 + n % 4) for n in range(count)]
        return list(map(dtype, picked))
    return [dtype(words[n * bits // 32] >> Uint32(n * bits % 32)) for n in range(count)]
