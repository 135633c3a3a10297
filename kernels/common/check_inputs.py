"""The arguments that `turnout check` cannot make up for the shipped kernels: tables that must agree with the sizes."""

import numpy as np
from numpy.typing import NDArray

Random = np.random.Generator
Inputs = dict[str, object]


def random_starts(random: Random, total: int, count: int) -> NDArray[np.int64]:
    """The table of starts for `count` sequences that lie end to end in `total` tokens. Some may be empty."""
    return np.array([0, *np.sort(random.integers(0, total + 1, count - 1)), total])


def for_chunk_scan(random: Random, batch: int, time: int, heads: int, packed: bool) -> Inputs:
    inputs: Inputs = {"A": -random.uniform(0.1, 1, heads), "least": 0.0, "most": np.inf, "starts": batch}
    cuts = random.integers(3)
    inputs |= {"cuts": cuts} | dict.fromkeys(("span_gains", "span_decays", "cut_table"), ... if cuts else None)
    if not packed:
        return inputs | dict.fromkeys(("seq_idx", "cu_seqlens", "ends", "cut_table"))
    starts = random_starts(random, time, 3)
    labels = np.searchsorted(starts[1:], np.arange(time), "right")[None]
    return inputs | {"seq_idx": labels, "cu_seqlens": starts, "sequences": 3, "starts": random.choice([1, 3])}


def for_selective_scan(random: Random, batch: int, channels: int, time: int) -> Inputs:
    delta, rates = random.uniform(0.1, 0.5, (batch, channels, time)), -random.uniform(0.1, 1, (channels, 3))
    return {"A": rates, "delta": delta, "softplus": True, "b_room": time, "c_room": time}
