"""The arguments that `turnout check` cannot make up for the shipped kernels: tables that must agree with the sizes."""

from typing import Any

import numpy as np

import turnout as tn

Random = np.random.Generator
Inputs = dict[str, Any]


def _starts(random: Random, total: int, count: int) -> Any:
    """Of sequences that lie end to end, and may be empty."""
    return np.array([0, *np.sort(random.integers(0, total + 1, count - 1)), total])


def _mask(random: Random, mask: str, softcap: bool) -> Inputs:
    left, right, chunk = random.choice([(70, 9, 0), (-1, 33, 0), (200, 0, 0), (-1, -1, 50)])
    window = {"left": left, "right": right, "chunk": chunk}
    plain = {"left": -1, "right": 0 if mask == "causal" else -1, "chunk": 0}
    return {"scale": 0.25, "cap": 3.0 * softcap, **(window if mask == "local" else plain)}


def _lengths(random: Random, varlen: bool, packs: bool, rows: int, seq_q: int, seq_k: int) -> Inputs:
    inputs: Inputs = {"rows": rows, "k_rows": rows, **dict.fromkeys(("cu_q", "cu_k", "used_q", "used_k"))}
    if varlen and packs and random.random() < 0.5:
        return inputs | {"rows": 1, "k_rows": 1, "cu_q": _starts(random, seq_q, 3), "cu_k": _starts(random, seq_k, 3)}
    used = {name: random.integers(size // 2, size + 1, rows) for name, size in (("used_q", seq_q), ("used_k", seq_k))}
    return inputs | used if varlen else inputs


def for_attention(
    random: Random, rows: int, seq_q: int, seq_k: int, kv_heads: int, d: int, dtype: Any,
    head_dim: int, mask: str, softcap: bool, varlen: bool, paged_kv: Any, append_kv: bool, pack_gqa: bool, split: bool,
) -> Inputs:  # fmt: skip
    rows, kv_heads = min(rows, 2), min(kv_heads, 2)
    seq_q = min(seq_q, 5) if append_kv or split else seq_q  # Their other launches take a token at a time.
    inputs = _mask(random, mask, softcap) | _lengths(random, varlen, not (paged_kv or append_kv), rows, seq_q, seq_k)
    inputs |= {
        "kv_heads": kv_heads,
        "seq_q": seq_q,
        "d": min(d, head_dim),
        "heads": kv_heads * (1 + 2 * pack_gqa),
        "splits": 3,
    }
    inputs |= dict.fromkeys(("cache_rows", "leftpad", "pages", "cu_new", "rotary_at"))
    inputs |= dict.fromkeys(("parts", "part_lse"), ... if split else None)
    inputs |= dict.fromkeys(("new_k", "new_v", "rotated_q", "cos", "sin"), ... if append_kv else None)
    inputs |= {
        f"{name}_descale": None if random.random() < 0.5 else random.uniform(0.5, 1, (rows, kv_heads)) for name in "qkv"
    }
    if inputs["cu_q"] is not None or dtype is not tn.e4m3:
        inputs |= dict.fromkeys(("q_descale", "k_descale", "v_descale"))
    if paged_kv:
        size = 128 if paged_kv == "boxes" else 24
        count = seq_k // size + 1
        inputs |= {
            "seq_k": size,
            "k_rows": rows * count,
            "pages": random.permutation(rows * count).reshape(rows, count),
        }
    if append_kv:
        inputs |= {"new_rows": rows, "seq_new": 3, "positions": seq_k + 8, "half": 4}
        inputs["used_k"] = np.maximum(inputs["used_k"] - 3, 0)  # Tokens that do not fit would make every result NaN.
    return inputs


def for_attention_backward(
    random: Random, rows: int, seq_q: int, seq_k: int, kv_heads: int, d: int,
    head_dim: int, mask: str, softcap: bool, varlen: bool,
) -> Inputs:  # fmt: skip
    inputs = _mask(random, mask, softcap) | _lengths(random, varlen, True, rows, seq_q, seq_k)
    heads = kv_heads * int(random.integers(1, 3))
    lse = random.uniform(4, 6, (inputs["rows"], heads, seq_q))
    inputs["batch"] = inputs["rows"] if inputs["cu_q"] is None else len(inputs["cu_q"]) - 1
    return inputs | {"d": min(d, head_dim), "lse": lse, "room": (seq_q // 128 + 4) * 128}


def for_chunk_scan(random: Random, batch: int, time: int, heads: int, packed: bool) -> Inputs:
    inputs: Inputs = {"A": -random.uniform(0.1, 1, heads), "least": 0.0, "most": np.inf, "starts": batch}
    if not packed:
        return inputs | dict.fromkeys(("seq_idx", "cu_seqlens", "ends"))
    starts = _starts(random, time, 3)
    labels = np.searchsorted(starts[1:], np.arange(time), "right")[None]
    return inputs | {"seq_idx": labels, "cu_seqlens": starts, "sequences": 3, "starts": random.choice([1, 3])}


def for_selective_scan(random: Random, batch: int, channels: int, time: int) -> Inputs:
    delta, rates = random.uniform(0.1, 0.5, (batch, channels, time)), -random.uniform(0.1, 1, (channels, 3))
    return {"A": rates, "delta": delta, "softplus": True, "b_room": time, "c_room": time}
