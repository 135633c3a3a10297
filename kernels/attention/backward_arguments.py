"""The backward pass's axes, and the groups of tensors that it takes."""

from typing import Annotated

import turnout as tn
from turnout.kernels.attention.arguments import ANY_STRIDES
from turnout.kernels.attention.axes import HEAD_DIM, MASK, SOFTCAP, V_HEAD_DIM, Condition, Variants

WIDEST_IN_ONE_WALK = 256
"""Wider heads take a launch for each of dq, dk and dv, since no two of those fit the registers together."""


def _pick_varlen(cu_q: tn.In, cu_k: tn.In, used_q: tn.In, used_k: tn.In) -> tn.Index:
    """On if any of these tables is given."""
    return sum(tn.given(table) for table in (cu_q, cu_k, used_q, used_k))


def _pick_deterministic(dq_sum: tn.In, turns: tn.In, head_dim: int, v_head_dim: int) -> dict[bool | str, Condition]:
    """True sums dq in registers, and so needs no memory for it. With "turns", the additions to `dq_sum` take turns."""
    if max(head_dim, v_head_dim) > WIDEST_IN_ONE_WALK:
        return {True: True}
    return {True: ~tn.given(dq_sum), "turns": tn.given(turns), False: True}


DTYPE = tn.Switch("dtype", tn.f16, tn.bf16)
VARLEN = tn.Flag("varlen", pick=_pick_varlen, fallback={False: True})
SPARSE = tn.Flag("sparse", pick=lambda q_indices, kv_indices: tn.given(q_indices) | tn.given(kv_indices))
DETERMINISTIC = tn.Switch(
    "deterministic", False, True, "turns", pick=_pick_deterministic, fallback={False: True, "turns": True}
)

_USUAL_SIZES: Variants = {"head_dim": (64, 96, 128, 192, 256)}

DEFAULT_VARIANTS: list[Variants] = [
    _USUAL_SIZES | {"mask": MASK.values},  # plain batches
    _USUAL_SIZES | {"varlen": True, "mask": ("none", "causal")},  # packed sequences
    {"head_dim": 192, "v_head_dim": 128, "mask": "causal", "varlen": (False, True)},  # DeepSeek-V3's
    {"head_dim": 512, "mask": "local", "varlen": True, "deterministic": True},
    {"head_dim": 64, "v_head_dim": 256, "mask": "local", "varlen": True, "deterministic": (False, True)},
    {"head_dim": (64, 128), "mask": ("none", "causal"), "varlen": (False, True), "dropout": 8},
    # All other calls fall back to these.
    {
        "head_dim": (128, 256),
        "mask": "local",
        "varlen": True,
        "softcap": (False, True),
        "deterministic": DETERMINISTIC.values,
    },
]


class Variant(tn.ArgumentGroup):
    """The axes' values for the variant that is being traced."""

    head_dim: Annotated[int, HEAD_DIM]
    v_head_dim: Annotated[int, V_HEAD_DIM]  # False where the values are as wide as the keys
    mask: Annotated[str, MASK]
    softcap: Annotated[bool, SOFTCAP]
    varlen: Annotated[bool, VARLEN]
    sparse: Annotated[bool, SPARSE]
    deterministic: Annotated[bool | str, DETERMINISTIC]

    @property
    def value_dim(self) -> int:
        """The columns of a tile of values."""
        return self.v_head_dim or self.head_dim

    @property
    def adds_to_dq(self) -> bool:
        """Whether dq is summed in memory, in the launch that gives dk and dv."""
        return self.deterministic is not True

    @property
    def takes_turns(self) -> bool:
        return self.deterministic == "turns"


Q_SHAPE = "rows", "seq_q", "heads", "d"
K_SHAPE = "k_rows", "seq_k", "kv_heads", "d"
V_SHAPE = "k_rows", "seq_k", "kv_heads", "d_v"
OUT_SHAPE = "rows", "seq_q", "heads", "d_v"
LikeLse = Annotated[tn.In, tn.f32, "rows", "heads", "seq_q", ANY_STRIDES]


class Saved(tn.ArgumentGroup):
    """What the forward pass took and gave."""

    q: Annotated[tn.In, DTYPE, *Q_SHAPE]
    k: Annotated[tn.In, DTYPE, *K_SHAPE]
    v: Annotated[tn.In, DTYPE, *V_SHAPE]
    out: Annotated[tn.In, DTYPE, *OUT_SHAPE]
    lse: LikeLse


class Gradients(tn.ArgumentGroup):
    """That of the output, which is given, and those of the inputs, which are wanted."""

    dout: Annotated[tn.In, DTYPE, *OUT_SHAPE]
    dq: Annotated[tn.Out, DTYPE, *Q_SHAPE]
    dk: Annotated[tn.Out, DTYPE, *K_SHAPE]
    dv: Annotated[tn.Out, DTYPE, *V_SHAPE]
