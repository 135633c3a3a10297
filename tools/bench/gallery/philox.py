"""Philox 4x32-10 in torch, for the exact results of the kernels that draw random numbers."""

import torch

WORD = 0xFFFFFFFF
MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
ROUNDS = 10


def words(seed: int, calls: torch.Tensor) -> torch.Tensor:
    """The four words of each call, along a new last axis. They are held in int64, whose products wrap harmlessly."""
    a, b, c, d = calls & WORD, calls >> 32, torch.zeros_like(calls), torch.zeros_like(calls)
    for number in range(ROUNDS):
        low_key, high_key = (half + number * step for half, step in zip((seed, seed >> 32), KEY_STEPS))
        first, second = a * MULTIPLIERS[0], c * MULTIPLIERS[1]
        a, b = ((second >> 32) ^ b ^ (low_key & WORD)) & WORD, second & WORD
        c, d = ((first >> 32) ^ d ^ (high_key & WORD)) & WORD, first & WORD
    return torch.stack([a, b, c, d], dim=-1)


def random_bytes(seed: int, count: int, device: torch.device) -> torch.Tensor:
    """The start of a seed's stream, as `tn.random_bits(..., tn.u8)` gives it."""
    calls = torch.arange((count + 15) // 16, device=device)
    return words(seed, calls).to(torch.int32).view(torch.uint8).flatten()[:count]


def rand(seed: int, counters: torch.Tensor) -> torch.Tensor:
    """As `tn.rand`."""
    bits = words(seed, counters // 4).gather(-1, counters[..., None] % 4)[..., 0]
    return (bits >> 8).float() * 2.0**-24
