"""The arguments of attention's backward pass that `turnout check` cannot make up, as in check_inputs.py."""

from turnout.kernels.attention import dropout as drops
from turnout.kernels.attention.backward_rows import PLANES
from turnout.kernels.attention.check_inputs import PACKED_SEQUENCES, random_block_lists, random_lengths, random_scalars
from turnout.kernels.common.check_inputs import Inputs, Random


def for_backward(
    random: Random,
    rows: int,
    seq_q: int,
    seq_k: int,
    kv_heads: int,
    d: int,
    d_v: int,
    head_dim: int,
    v_head_dim: int,
    mask: str,
    softcap: bool,
    varlen: bool,
    sparse: bool,
    deterministic: bool | str,
    dropout: bool | int,
) -> Inputs:
    inputs = random_scalars(random, mask, softcap) | drops.check_inputs_for(random, dropout)
    inputs |= random_lengths(random, rows, seq_q, seq_k, varlen, may_pack=True)
    is_packed = inputs["cu_q"] is not None
    group, query_shares, interleave = map(int, random.integers(1, 3, size=3))
    heads, shares = kv_heads * group, int(random.integers(1, group + 1)) * query_shares
    capacity = (seq_q // 128 + 1 + PACKED_SEQUENCES) * 128
    inputs |= dict.fromkeys(("dk_parts", "dv_parts"), ... if shares > 1 else None)
    inputs |= random_block_lists(random, "kv", (rows, heads), (seq_q, seq_k), sparse)
    inputs |= random_block_lists(random, "q", (rows, heads), (seq_k, seq_q), sparse)
    return inputs | {
        "batch": PACKED_SEQUENCES if is_packed else rows,
        "d": min(d, head_dim),
        "d_v": min(d_v, v_head_dim or head_dim),
        "lse": random.uniform(4, 6, (1 if is_packed else rows, heads, seq_q)),  # Any lower could overflow a weight.
        "planes": PLANES,
        "capacity": capacity,
        "turns": ... if deterministic == "turns" else None,
        "counters": capacity // 16,
        "shares": shares,
        "query_shares": query_shares,
        "interleave": interleave,
    }
