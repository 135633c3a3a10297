"""Accounts for every keyword that a model passes to the attention function."""

from collections.abc import Mapping
from typing import Any

import torch

from turnout.dsl.errors import UnsupportedError
from turnout.ops.transformers.calls import current_call
from turnout.ops.transformers.documents import KEYWORD
from turnout.ops.transformers.models import eager_keywords
from turnout.ops.transformers.names import NAME, USE_EAGER
from turnout.ops.transformers.paged import STEP_KEYWORDS

HONOURED = (
    *("scaling", "softcap", "is_causal", "sliding_window", "position_bias", "s_aux", "sinks", "deterministic"),
    *("dropout", "position_ids", "cu_seq_lens_q", "cu_seq_lens_k", "seq_idx", KEYWORD),
)
# Models hand down all the keywords of their call. These say nothing about what attention computes.
UNRELATED = (
    *("max_length_q", "max_length_k", "cache_position", "use_cache", "return_dict", "logits_to_keep"),
    *("num_items_in_batch", "labels", "shift_labels", "output_hidden_states", "output_router_logits"),
)
# These change the result even where eager attention does not read them.
UNSUPPORTED = {
    "head_mask": "a mask over the heads",
    "layer_head_mask": "a mask over the heads",
}
# A sparse model passes the keys that it chose. Beside a mask they only repeat it, and with none they are all there is.
CHOICES = ("indices", "block_indices")


def check_keywords(layer: torch.nn.Module, given: Mapping[str, Any], has_mask: bool) -> None:
    """Raises for a keyword that would change the result, and that the attention function does not honour.

    One that is in none of the lists above is passed over only if the model's own eager attention does not read it.
    """
    call = current_call()
    if given.get("output_attentions") or (call is not None and call.wants_weights):
        raise UnsupportedError(
            f"{NAME} never holds the attention weights, so output_attentions=True cannot return them; {USE_EAGER}"
        )
    read_by_eager = eager_keywords(type(layer))
    for name, value in given.items():
        if value is None or name in HONOURED or name in UNRELATED or name == "output_attentions":
            continue
        if name in STEP_KEYWORDS and call is not None and call.step is not None:
            continue
        if name in CHOICES and not has_mask:
            raise UnsupportedError(f"{NAME} does not support {name} without a mask of the chosen keys; {USE_EAGER}")
        if name in UNSUPPORTED:
            raise UnsupportedError(f"{NAME} does not support {name}, {UNSUPPORTED[name]}; {USE_EAGER}")
        if read_by_eager is None or name in read_by_eager:
            raise UnsupportedError(
                f"{NAME} does not know the keyword {name}, which {type(layer).__name__} passes to attention; "
                f"{USE_EAGER}"
            )
