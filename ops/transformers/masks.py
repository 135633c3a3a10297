"""The mask function that transformers calls, once for each type of layer in a forward pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from turnout.ops.transformers.calls import current_call
from turnout.ops.transformers.documents import Documents, can_read
from turnout.ops.transformers.models import can_go_without_a_mask
from turnout.ops.transformers.spans import mark_as_ours


def make_mask(q_length: int, kv_length: int, q_offset: Any = 0, kv_offset: int = 0, **given: Any) -> Tensor | None:
    """The mask of eager attention, in which packed documents are kept apart. None where plain attention needs none.

    It has eager's form, 0 and the least float, because a model may add it to scores of its own or compute with it.
    """
    call = current_call()
    documents = None if call is None else call.documents
    sizes = {"q_length": q_length, "kv_length": kv_length, "q_offset": q_offset, "kv_offset": kv_offset}
    may_skip = call is not None and can_go_without_a_mask(type(call.model))
    if call is not None and documents is not None and not call.passes_keywords:
        may_skip = False  # Only a mask can take the documents to the layers.
    if may_skip and _is_plain(**sizes, **given):
        return None
    if documents is not None and (documents.starts.shape != (given["batch_size"], q_length) or kv_length < q_length):
        documents = None  # This mask is over other tokens. If none is over theirs, the call is refused when it ends.
    if documents is not None and _is_chunked(given):
        given["mask_function"] = _chunks_of_each(documents, given["local_size"], kv_length, given.get("attention_mask"))
    given |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    seen = masking_utils.sdpa_mask(**sizes, **given)
    if documents is not None:
        seen = seen & documents.same_document(kv_length).to(seen.device)
        documents.are_kept_apart = True
    dtype = given.get("dtype", torch.float32)
    if torch.compiler.is_compiling():
        return _additive(seen, dtype)
    with torch.inference_mode(False):  # Only a normal tensor counts the writes to it.
        return mark_as_ours(_additive(seen, dtype), has_documents=documents is not None)


def _additive(seen: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(seen, torch.zeros((), dtype=dtype, device=seen.device), torch.finfo(dtype).min)


def _is_plain(q_length: int, kv_length: int, q_offset: Any, kv_offset: int, **given: Any) -> bool:
    """Whether each query sees every key, or every key up to its own, with the last query level with the last key."""
    function = given.get("mask_function", masking_utils.causal_mask_function)
    if function is masking_utils.causal_mask_function:
        # A static cache has keys past the last query, and keeps its offset in a tensor.
        is_filled = not isinstance(q_offset, Tensor) and q_offset + q_length == kv_offset + kv_length
        may_skip = is_filled and given.get("allow_is_causal_skip", True)
    else:
        is_bidirectional = function is masking_utils.bidirectional_mask_function
        may_skip = is_bidirectional and given.get("allow_is_bidirectional_skip", False)
    if not may_skip or _has_a_stray_window(given.get("config"), kv_length):
        return False
    padding = masking_utils.prepare_padding_mask(given.get("attention_mask"), kv_length, kv_offset)
    return padding is None or (can_read(padding) and bool(padding.all()))


def _has_a_stray_window(config: Any, keys: int) -> bool:
    """Whether the layers may name a window that this mask lacks. Only a mask that is built overrules them."""
    window = getattr(config, "sliding_window", None)
    return isinstance(window, int) and 0 < window < keys and not getattr(config, "layer_types", None)


def _is_chunked(given: dict[str, Any]) -> bool:
    """Whether this is a mask of `create_chunked_causal_mask`, with no function of the model's laid over it."""
    chunk = getattr(given.get("config"), "attention_chunk_size", None)
    return chunk is not None and given.get("local_size") == chunk and not given.get("use_vmap")


def _chunks_of_each(documents: Documents, size: int, keys: int, padding: Tensor | None) -> Callable[..., Tensor]:
    """A causal mask function whose chunks start anew with each document, as they would if it were alone."""
    first = documents.first_tokens()
    if padding is not None:  # A row's first document starts after the padding on its left.
        first = first.maximum(padding.int().argmax(1, keepdim=True).to(first.device))
    chunks = (torch.arange(first.shape[1], device=first.device) - first) // size
    chunks = torch.nn.functional.pad(chunks, (0, keys - first.shape[1]))

    def sees(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (chunks.to(row.device)[row, query] == chunks.to(row.device)[row, key])

    return sees
