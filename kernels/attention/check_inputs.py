"""The arguments of attention that `turnout check` cannot make up: tables that must agree with the sizes.

Each function takes the sizes that were drawn, and gives arguments and any sizes that must be otherwise. None leaves a
tensor out, and `...` has it made up as usual.
"""

import numpy as np

import turnout as tn
from turnout.kernels.attention.dropout import check_inputs_for
from turnout.kernels.attention.sparsity import BLOCK
from turnout.kernels.attention.split_table import TABLE_ROWS
from turnout.kernels.common.check_inputs import Inputs, Random, random_starts

PACKED_SEQUENCES = 3


def for_forward(
    random: Random,
    rows: int,
    seq_q: int,
    seq_k: int,
    kv_heads: int,
    d: int,
    dv: int,
    dtype: tn.DType,
    head_dim: int,
    v_head_dim: int,
    has_qv: bool,
    mask: str,
    softcap: bool,
    varlen: bool,
    paged_kv: bool | str,
    append_kv: bool,
    sparse: bool,
    pack_gqa: bool,
    split: bool | str,
    dropout: bool | int,
) -> Inputs:
    rows, kv_heads = min(rows, 2), min(kv_heads, 2)
    if append_kv or split:
        seq_q = min(seq_q, 5)  # Their other launches take a token at a time.
    inputs = random_scalars(random, mask, softcap)
    inputs |= random_lengths(random, rows, seq_q, seq_k, varlen, may_pack=not (paged_kv or append_kv))
    heads = 3 * kv_heads if pack_gqa else kv_heads
    inputs |= {"kv_heads": kv_heads, "seq_q": seq_q, "heads": heads, "splits": 3}
    inputs |= {"d": min(d, head_dim), "dv": min(dv, v_head_dim or head_dim), "qv": ... if has_qv else None}
    inputs |= check_inputs_for(random, dropout)
    inputs |= dict.fromkeys(("cache_rows", "leftpad", "pages", "cu_new", "rotary_at"))
    inputs |= dict.fromkeys(("parts", "part_lse"), ... if split else None)
    inputs |= _choice_of_splits(random, rows if inputs["cu_q"] is None else PACKED_SEQUENCES, bool(split) and varlen)
    inputs |= dict.fromkeys(("new_k", "new_v", "rotated_q", "cos", "sin"), ... if append_kv else None)
    inputs |= random_block_lists(random, "kv", (rows, heads), (seq_q, seq_k), sparse)

    takes_descales = dtype.is_fp8 and inputs["cu_q"] is None
    for name in ("q_descale", "k_descale", "v_descale"):
        descale = None if random.random() < 0.5 else random.uniform(0.5, 1, (rows, kv_heads))
        inputs[name] = descale if takes_descales else None
    if paged_kv:
        page_size = 128 if paged_kv == "boxes" else 24
        pages = seq_k // page_size + 1  # for each sequence
        table = random.permutation(rows * pages).reshape(rows, pages)
        inputs |= {"seq_k": page_size, "k_rows": rows * pages, "pages": table}
    if append_kv:
        added = 3
        inputs |= {"new_rows": rows, "seq_new": added, "positions": seq_k + 8, "half": 4}
        # Tokens that do not fit would make every result NaN.
        inputs["used_k"] = np.maximum(np.asarray(inputs["used_k"]) - added, 0)
    return inputs


def random_scalars(random: Random, mask: str, softcap: bool) -> Inputs:
    left, right, chunk = random.choice([(70, 9, 0), (-1, 33, 0), (200, 0, 0), (-1, -1, 50)])
    if mask != "local":
        left, right, chunk = -1, 0 if mask == "causal" else -1, 0
    return {"scale": 0.25, "cap": 3.0 if softcap else 0.0, "left": left, "right": right, "chunk": chunk}


def random_block_lists(
    random: Random, name: str, leading: tuple[int, int], lengths: tuple[int, int], sparse: bool
) -> Inputs:
    """One direction of a block mask, in which each block is hidden, partial or whole by chance."""
    names = [f"{name}_num_blocks", f"{name}_indices", f"full_{name}_num_blocks", f"full_{name}_indices"]
    if not sparse:
        return dict.fromkeys(names)
    kinds = random.integers(3, size=(*leading, *(tn.cdiv(length, BLOCK) for length in lengths)))
    tables = []
    for is_listed in (kinds == 1, kinds == 2):
        tables += [is_listed.sum(axis=-1), np.argsort(~is_listed, axis=-1)]
    return {**dict(zip(names, tables)), "mask_block_q": BLOCK, "mask_block_k": BLOCK}


def _choice_of_splits(random: Random, batch: int, may_weigh: bool) -> Inputs:
    if not may_weigh or random.random() < 0.3:
        return {"split_table": None, "at_once": 0}
    return {"split_table": np.zeros((TABLE_ROWS, batch + 1)), "at_once": 16}


def random_lengths(random: Random, rows: int, seq_q: int, seq_k: int, varlen: bool, may_pack: bool) -> Inputs:
    """For a varlen variant, either packed sequences or a used length for each row."""
    inputs: Inputs = {"rows": rows, "k_rows": rows, "cu_q": None, "cu_k": None, "used_q": None, "used_k": None}
    if varlen and may_pack and random.random() < 0.5:
        cu_q = random_starts(random, seq_q, PACKED_SEQUENCES)
        cu_k = random_starts(random, seq_k, PACKED_SEQUENCES)
        return inputs | {"rows": 1, "k_rows": 1, "cu_q": cu_q, "cu_k": cu_k}
    used_q = random.integers(seq_q // 2, seq_q + 1, rows)
    used_k = random.integers(seq_k // 2, seq_k + 1, rows)
    return inputs | {"used_q": used_q, "used_k": used_k} if varlen else inputs
