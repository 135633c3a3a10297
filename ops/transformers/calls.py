"""Watches each call of a model whose attention is Turnout's.

Neither the mask function nor the attention function is told all that states a packing. transformers makes a mask of
document numbers boolean, looks at `position_ids` only if there is no cache and no mask, and in many models drops the
other keywords on the way. Only the call itself shows them all.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Cache, GenerationMixin, PreTrainedModel

from turnout.dsl.errors import UnsupportedError
from turnout.ops.transformers import models as models
from turnout.ops.transformers.documents import (
    KEYWORD,
    Documents,
    can_read,
    find_starts,
    holds_numbers,
    real_tokens,
    refuse_if,
)
from turnout.ops.transformers.indexers import ask_indexers_for_masks
from turnout.ops.transformers.names import IMPLEMENTATION, NAME
from turnout.ops.transformers.paged import Step, step_of
from turnout.ops.transformers.spans import reading_of

CACHE_KEYWORDS = ("past_key_values", "cache")


class Call(NamedTuple):
    """A call of a model that has not returned yet."""

    model: Any
    documents: Documents | None
    passes_keywords: bool  # so that the documents reach attention even with no mask
    wants_weights: bool  # by `output_attentions`
    step: Step | None  # of continuous batching


class _Innermost:
    def __init__(self) -> None:
        self.call: Call | None = None


class _ThisThread(threading.local):
    """It holds a plain object, because `torch.compile` loses a write to a thread's own attribute at a graph break."""

    def __init__(self) -> None:
        self.innermost = _Innermost()


_this_thread = _ThisThread()


def current_call() -> Call | None:
    """None if a layer was called by itself, as gradient checkpointing does to recompute."""
    return _this_thread.innermost.call


@functools.cache
def watch_models() -> None:
    """Wraps the methods that call a model, generate with it and choose its attention, once."""
    choose, generate = PreTrainedModel.get_correct_attn_implementation, GenerationMixin.generate

    @functools.wraps(choose)
    def choose_attention(model: Any, requested_attention: str | None, *args: Any, **keywords: Any) -> Any:
        if requested_attention == IMPLEMENTATION:
            models.keep_own_attention_classes(type(model))
            ask_indexers_for_masks(type(model))
            for module in model.modules():
                if isinstance(module, PreTrainedModel):
                    _watch_forward(module.__class__)
        return choose(model, requested_attention, *args, **keywords)

    def call(model: Any, /, *args: Any, **keywords: Any) -> Any:
        if not _is_unwatched(model):
            return super(PreTrainedModel, model).__call__(*args, **keywords)
        return _watched(super(PreTrainedModel, model).__call__, model, args, keywords)

    @functools.wraps(generate)
    def checked_generate(model: Any, /, *args: Any, **keywords: Any) -> Any:
        if _is_unwatched(model):
            _check_prompts_are_not_numbered(model, keywords.get("attention_mask"))
        return generate(model, *args, **keywords)

    GenerationMixin.generate = checked_generate
    PreTrainedModel.get_correct_attn_implementation = choose_attention
    PreTrainedModel.__call__ = call


@functools.cache
def _watch_forward(kind: Any) -> None:
    """Wraps a class's `forward` too, since wrappers such as PEFT's call that directly.

    It cannot replace `__call__`, which alone sees a model whose implementation was written into its config.
    """
    forward = kind.forward

    @functools.wraps(forward)
    def watched_forward(model: Any, /, *args: Any, **keywords: Any) -> Any:
        if not _is_unwatched(model):
            return forward(model, *args, **keywords)
        return _watched(functools.partial(forward, model), model, args, keywords)

    kind.forward = watched_forward


def _is_unwatched(model: Any) -> bool:
    """Whether the model's attention is ours, and this call of it is not being watched already."""
    if getattr(model.config, "_attn_implementation", None) != IMPLEMENTATION:
        return False
    call = current_call()
    return call is None or call.model is not model


def _watched(run: Callable[..., Any], model: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Calls `run`, the model or its `forward`, with the documents that these arguments pack made known."""
    parameters = models.parameters_of(type(model))
    given = dict(zip(parameters, args)) | keywords
    outer = current_call()
    step = _step_of_batching(given, outer)
    documents = _documents_of(model, given, outer) if step is None else None  # A step keeps its requests apart itself.
    _check_cache_is_not_packed(given)
    numbers = given.get("attention_mask")
    if documents is not None and holds_numbers(numbers):
        # Models count and multiply by the mask, so they get it as zeros and ones.
        ones = (numbers != 0).to(numbers.dtype)
        args = tuple(ones if each is numbers else each for each in args)
        keywords = {name: ones if name == "attention_mask" else each for name, each in keywords.items()}
    passes_keywords = models.passes_keywords_to_attention(model) and "input_ids" in parameters
    if passes_keywords:
        keywords[KEYWORD] = documents
        if documents is not None and (torch.compiler.is_compiling() or getattr(model, "gradient_checkpointing", False)):
            documents.are_kept_apart = True  # A compiled layer cannot report it from inside a checkpoint.
    wants_weights = bool(given.get("output_attentions"))
    _this_thread.innermost.call = Call(
        model=model, documents=documents, passes_keywords=passes_keywords, wants_weights=wants_weights, step=step
    )
    try:
        result = run(*args, **keywords)
    finally:
        _this_thread.innermost.call = outer
    if documents is not None:
        _finish_packed_call(model, documents, result)
    return result


def _step_of_batching(given: dict[str, Any], outer: Call | None) -> Step | None:
    """A model with a head passes its step on to the model inside it."""
    cache = given.get("cache", given.get("past_key_values"))
    if outer is not None and outer.step is not None and outer.step.cache is cache:
        return outer.step
    return step_of(cache, given)


def _documents_of(model: Any, given: dict[str, Any], outer: Call | None) -> Documents | None:
    """The documents that this call packs. It raises if the model cannot keep them apart."""
    shape = _shape_of_tokens(model, given)
    if shape is None:
        return None
    starts = _stated_starts(given, *shape)
    inherited = None if outer is None else outer.documents
    if inherited is not None and inherited.starts.shape == shape:
        # A model with a head need not pass the packing on to the model inside it.
        starts = inherited.starts if starts is None else starts | inherited.starts.to(starts.device)
        inherited.are_kept_apart = True  # This call now answers for them.
    if starts is None:
        return None
    reason = models.why_documents_would_mix(model)
    if given.get("encoder_hidden_states") is not None:
        reason = "its cross-attention cannot tell which document a token belongs to"
    if not (can_read(starts) or torch.compiler.is_compiling()):
        reason = "finding them would wait for the card, while a CUDA graph is being captured"
    cache = _cache_in(given)
    if reason is None and cache is not None:
        if cache.is_compileable and torch.compiler.is_compiling():
            reason = "a compiled graph cannot tell whether its static cache is empty"
        elif cache.get_seq_length() > 0:
            reason = "its cache already holds tokens, whose documents are not known"
    if reason is not None:
        _refuse_packing(model, starts, reason)
        return None
    return Documents(starts)


def _shape_of_tokens(model: Any, given: dict[str, Any]) -> tuple[int, int] | None:
    """(batch, tokens), or None for a model of images or sound, whose positions and masks mean other things."""
    if "input_ids" in models.parameters_of(type(model)):
        for name, rank in (("input_ids", 2), ("inputs_embeds", 3)):
            tokens = given.get(name)
            if isinstance(tokens, Tensor) and tokens.dim() >= rank:
                return tokens.shape[0], tokens.shape[1]
    return None


def _stated_starts(given: dict[str, Any], batch: int, tokens: int) -> Tensor | None:
    """Where documents start, by this call's own arguments."""
    if tokens < 2:
        return None
    mask: Any = given.get("attention_mask")
    real = None
    if isinstance(mask, dict):  # One for each type of layer, as `generate` makes them for a static cache.
        mask = next((each for each in mask.values() if isinstance(each, Tensor) and each.dim() == 4), None)
    if isinstance(mask, Tensor) and mask.dim() == 2:
        if mask.shape[0] == batch and mask.shape[1] >= tokens:
            real = mask[:, -tokens:] != 0
    elif reading_of(mask) is not None and mask.shape[3] >= tokens:
        real = real_tokens(mask)
    elif mask is not None:
        # The caller's own mask says what each query sees. Beside it, positions also repeat for a tree of drafts.
        given = given | {"position_ids": None}
    cache = _cache_in(given)
    cached = 0 if cache is None or given.get("cu_seq_lens_k") is None else cache.get_seq_length()
    return find_starts(given, batch=batch, tokens=tokens, real=real, cached=cached)


def _refuse_packing(model: Any, starts: Tensor, reason: str) -> None:
    message = (
        f"{NAME}: a row holds several documents (by position_ids that restart, cu_seq_lens_q, seq_idx or the numbers "
        f"in attention_mask), and {type(model).__name__} would let them see each other: {reason}. "
        "Give each document a row of its own, with padding"
    )
    refuse_if(starts, message, UnsupportedError)


def _check_prompts_are_not_numbered(model: Any, mask: Any) -> None:
    """For a static cache, `generate` builds the masks before it calls the model, which then never sees the numbers."""
    if holds_numbers(mask):
        starts = _stated_starts({"attention_mask": mask}, mask.shape[0], mask.shape[1])
        if starts is not None:
            _refuse_packing(model, starts, "each generated token would see the whole row")


def _finish_packed_call(model: Any, documents: Documents, result: Any) -> None:
    """Raises if nothing took the documents in. Marks the cache that now holds them."""
    if not documents.are_kept_apart:
        _refuse_packing(model, documents.starts, "its layers got neither a mask of Turnout's nor the call's keywords")
        return
    if not isinstance(result, (dict, tuple)):
        return
    for part in result.values() if isinstance(result, dict) else result:
        if isinstance(part, Cache):
            part.turnout_is_packed = documents.starts.any()


def _cache_in(given: dict[str, Any]) -> Any:
    for name in CACHE_KEYWORDS:
        if isinstance(given.get(name), Cache):
            return given[name]
    return None


def _check_cache_is_not_packed(given: dict[str, Any]) -> None:
    """A new token would see every document in its row of the cache."""
    cache = _cache_in(given)
    is_packed = getattr(cache, "turnout_is_packed", None)
    if is_packed is not None:
        message = (
            f"{NAME}: the cache holds packed documents, and a new token would see them all. "
            "To generate, give each prompt a row of its own, with padding"
        )
        refuse_if(is_packed & (cache.get_seq_length() > 0), message, UnsupportedError)
        cache.turnout_is_packed = None  # It was reset, or never held more than one document in a row.
