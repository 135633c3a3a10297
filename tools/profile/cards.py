"""The cards that a launch can be profiled for. The figures are NVIDIA's peaks, at each card's highest rated clock."""

import re
from dataclasses import dataclass

from turnout.dsl.arch import Branch
from turnout.dsl.errors import ArgumentError
from turnout.lowering.targets.limits import REGISTER_FILE, RESERVED_BYTES, WARP

PORT_BYTES = 64  # what a multiprocessor can take from L2 in a cycle
_QUARTERS = 4  # A multiprocessor has four schedulers, each with its own part of the register file.
_REGISTER_STEP, _SHARED_STEP = 8, 128  # what a thread's registers and a block's shared memory are rounded up to


@dataclass(frozen=True)
class Card:
    title: str
    branch: Branch
    multiprocessors: int
    megahertz: int
    dram_gb_per_s: int
    l2_mib: int
    most_blocks: int  # on one multiprocessor
    half_operations: int  # of a multiprocessor's tensor cores in a cycle, with 16-bit operands and f32 sums
    int8_operations: int

    def tensor_operations(self, operand: str) -> int:
        """A multiprocessor's peak in one cycle, for operands of one of PTX's types."""
        if operand in ("s8", "u8"):
            return self.int8_operations
        if operand in ("e4m3", "e5m2"):
            return 2 * self.half_operations
        return self.half_operations // 2 if operand == "tf32" else self.half_operations

    def resident(self, threads: int, registers: int, shared_bytes: int) -> int:
        """How many such blocks one multiprocessor holds."""
        limits, warps = self.branch.cards, -(-threads // WARP)
        warps_by_registers = REGISTER_FILE // _QUARTERS // (WARP * _round_up(registers, _REGISTER_STEP)) * _QUARTERS
        by_shared = (limits.shared_bytes + RESERVED_BYTES) // _round_up(shared_bytes + RESERVED_BYTES, _SHARED_STEP)
        return min(self.most_blocks, limits.resident_threads // WARP // warps, warps_by_registers // warps, by_shared)


def _round_up(value: int, step: int) -> int:
    return -(-value // step) * step


CARDS = {
    "a100": Card("A100 SXM 80GB", Branch.sm80, 108, 1410, 2039, 40, 32, 2048, 4096),
    "a10": Card("A10", Branch.sm86, 72, 1695, 600, 6, 16, 1024, 2048),
    "rtx3090": Card("RTX 3090", Branch.sm86, 82, 1695, 936, 6, 16, 512, 2048),
    "l4": Card("L4", Branch.sm89, 58, 2040, 300, 48, 24, 1024, 2048),
    "l40s": Card("L40S", Branch.sm89, 142, 2520, 864, 96, 24, 1024, 2048),
    "rtx4090": Card("RTX 4090", Branch.sm89, 128, 2520, 1008, 72, 24, 512, 2048),
    "h100": Card("H100 SXM", Branch.sm90, 132, 1980, 3352, 50, 32, 4096, 8192),
    "h100pcie": Card("H100 PCIe", Branch.sm90, 114, 1755, 2039, 50, 32, 4096, 8192),
    "h200": Card("H200 SXM", Branch.sm90, 132, 1980, 4800, 60, 32, 4096, 8192),
    "rtx5090": Card("RTX 5090", Branch.sm120, 170, 2407, 1792, 96, 24, 512, 2048),
    "rtxpro6000": Card("RTX PRO 6000 Blackwell", Branch.sm120, 188, 2617, 1792, 128, 24, 1024, 2048),
}


def card_named(name: str) -> Card:
    """Takes `h100`, `H100 SXM`, `rtx-4090`, `4090`, `NVIDIA GeForce RTX 4090` and the like."""
    for key, card in CARDS.items():
        if _plain(name) in (_plain(key), _plain(card.title)):
            return card
    raise ArgumentError(f"there is no card {name!r}; the cards are {', '.join(CARDS)}")


def _plain(name: str) -> str:
    return re.sub(r"nvidia|geforce|rtx|[\s_-]", "", name.lower())
