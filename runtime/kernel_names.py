"""The names that are known to be kernels', and whether an unknown name is a slip for one of them."""

import difflib
import re

SHIPPED = (
    "attention",
    "attention_backward",
    "attention_backward_biased_learned",
    "attention_backward_sloped",
    "attention_biased",
    "attention_combine",
    "attention_sloped",
    "batched_gemm",
    "causal_conv1d",
    "causal_conv1d_backward",
    "causal_conv1d_update",
    "gated_norm",
    "gated_norm_backward",
    "gemm",
    "layer_norm",
    "mamba_chunk_scan",
    "mamba_chunk_scan_backward",
    "norm_backward",
    "rms_norm",
    "selective_scan",
    "selective_scan_backward",
    "selective_state_update",
    "softmax",
    "softmax_backward",
)
"""They are listed here because a process imports only those that it calls."""

LONG_NAME = 8  # letters, from which on two slips are likelier than another kernel

_known = set(SHIPPED)


def register(name: str) -> None:
    """Notes a kernel that this process has defined, or has found in a bundle."""
    _known.add(name.lower())


def is_known(name: str) -> bool:
    """Case plays no part, as in a tuning file."""
    return name.lower() in _known


def is_slip_for(typed: str, name: str) -> bool:
    """Whether a letter is missing, added, wrong or out of place, or only the separators differ.

    People name related kernels by adding a number or a word, as in `scale2` and `scale_t`, so those are no slips.
    """
    typed, name = typed.lower(), name.lower()
    first, second = (re.sub(r"[\W_]", "", each) for each in (typed, name))
    if first == second:
        return True
    if re.sub(r"\d", "", first) == re.sub(r"\d", "", second):
        return False
    words = [set(re.split(r"[\W_]+", each)) for each in (typed, name)]
    if words[0] < words[1] or words[1] < words[0]:
        return False
    shared = sum(block.size for block in difflib.SequenceMatcher(None, first, second).get_matching_blocks())
    slips = max(len(first), len(second)) - shared
    return slips <= (2 if len(second) >= LONG_NAME else 1)
