"""The attention function that transformers calls, once for each layer in a forward pass."""

from typing import Any

import torch
from torch import Tensor

from turnout.dsl.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from turnout.ops.attention.operators import draw_rng
from turnout.ops.attention.options import read_options
from turnout.ops.attention.tensors import MOST_CHANNELS, Tensors, checked
from turnout.ops.library.operators import autocast
from turnout.ops.library.tensors import HALVES
from turnout.ops.transformers.calls import current_call
from turnout.ops.transformers.documents import KEYWORD, Documents, find_starts, is_capturing, real_tokens, refuse_if
from turnout.ops.transformers.keywords import check_keywords
from turnout.ops.transformers.models import attends_over_depth, eager_function, eager_keywords, is_eager_only
from turnout.ops.transformers.names import NAME, USE_EAGER
from turnout.ops.transformers.paged import attend_in_step
from turnout.ops.transformers.runs import spans_of
from turnout.ops.transformers.spans import (
    Options,
    Results,
    in_passes,
    passes_of,
    reading_of,
    trains,
    under_a_bias,
    with_no_mask,
    within_spans,
)


def attend(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **given: Any
) -> tuple[Tensor, None]:
    """Takes (batch, heads, tokens, head size). Returns (batch, tokens, heads, head size), and None for the weights.

    A mask says all that a query sees, as in eager attention. With none, `is_causal` and `sliding_window` do.
    """
    if attends_over_depth(type(module)):
        eager: Any = eager_function(type(module))
        return eager(module, query, key, value, attention_mask, **given)[0], None
    check_keywords(module, given, has_mask=attention_mask is not None)
    q, k, v = (x.transpose(1, 2) for x in autocast(query, key, value))
    _check_tensors(q, k, v)
    options = _options_of(module, given, q.device)
    call = current_call()
    if call is not None and call.step is not None:
        if attention_mask is not None or given.get("position_bias") is not None:
            raise UnsupportedError(f"{NAME} takes no mask or bias in continuous batching; use generate instead")
        out, lse = attend_in_step(call.step, module, q, k, v, given, options)
    else:
        out, lse = _attend_in_rows(module, q, k, v, attention_mask, given, options)
    name = "sinks" if given.get("s_aux") is None else "s_aux"  # Models call them by either.
    if given.get(name) is not None:
        out = _with_sinks(out, lse, name, given[name])
    return out.contiguous(), None  # Some models take a view of it.


def _options_of(module: torch.nn.Module, given: dict[str, Any], device: torch.device) -> Options:
    # Some models pass their dropout in either mode, and leave the mode for attention to read.
    dropout = given.get("dropout") if getattr(module, "training", True) else None
    read = read_options(
        NAME, softmax_scale=given.get("scaling"), softcap=given.get("softcap"), dropout_p=dropout or 0.0
    )
    return Options(
        scale=read.scale,
        cap=read.cap,
        deterministic=bool(given.get("deterministic")),
        dropout_p=read.dropout_p,
        rng=draw_rng(device) if read.dropout_p else None,
    )


def _attend_in_rows(
    module: torch.nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Tensor | None,
    given: dict[str, Any],
    options: Options,
) -> Results:
    """Attention within each row of a batch, in the cheapest way that its mask, bias and documents allow."""
    causal = _is_causal(module, given)
    bias = given.get("position_bias")
    window = _window(module, given, causal, k.shape[1])
    mask = None if attention_mask is None else _fitted("attention_mask", attention_mask, q, k)
    bias = None if bias is None else _fitted("position_bias", bias, q, k)
    documents = _documents_of(given, q, k, mask, causal)

    if mask is None and (window is not None or (causal and bias is not None and documents is not None)):
        mask = _band(q, k, causal, window)
    if documents is not None and (mask is not None or bias is not None):
        mask = _kept_apart(mask, documents.same_document(k.shape[1]).to(q.device))

    if bias is not None:
        out, lse = under_a_bias(q, k, v, mask=mask, bias=bias, options=options, causal=causal and mask is None)
    elif mask is not None:
        out, lse = _under_a_mask(q, k, v, mask, options)
    elif documents is not None:
        out, lse = _within_documents(q, k, v, documents, causal, options)
    else:
        out, lse = with_no_mask(q, k, v, causal, options)

    is_additive = bias is not None or (mask is not None and mask.is_floating_point())
    if is_additive and q.shape[1] > 1 and k.shape[1] > 0:
        out = _with_blind_queries(out, lse, v)
    return out, lse


def _check_tensors(q: Tensor, k: Tensor, v: Tensor) -> None:
    if q.dtype not in HALVES:
        dtype = str(q.dtype).removeprefix("torch.")
        raise UnsupportedError(f"{NAME} needs float16 or bfloat16, and the model is in {dtype}; convert or autocast it")
    if max(q.shape[-1], v.shape[-1]) > MOST_CHANNELS:
        raise UnsupportedError(
            f"{NAME} takes head sizes of at most {MOST_CHANNELS}, and the model has {q.shape[-1]} for its queries and "
            f"{v.shape[-1]} for its values; {USE_EAGER}"
        )
    checked(NAME, Tensors(q=q, k=k, v=v))


def _is_causal(module: torch.nn.Module, given: dict[str, Any]) -> bool:
    """Whether attention with no mask is causal."""
    if is_eager_only(type(module)):
        return False
    stated = given.get("is_causal")
    return bool(getattr(module, "is_causal", True) if stated is None else stated)


def _window(module: torch.nn.Module, given: dict[str, Any], causal: bool, keys: int) -> int | None:
    """The sliding window of attention with no mask, if it cuts any key."""
    window = given.get("sliding_window")
    if not window or window >= keys:
        return None
    read_by_eager = eager_keywords(type(module))
    if not causal and read_by_eager is not None and "sliding_window" not in read_by_eager:
        return None  # A block of queries, such as DiffusionGemma's, sees all of a cache that was cut to the window.
    return int(window)


def _fitted(name: str, term: Any, q: Tensor, k: Tensor) -> Tensor:
    """A mask or a bias with four dimensions, which broadcast to (batch, heads, queries, keys)."""
    if not isinstance(term, Tensor) or not (term.dtype is torch.bool or term.is_floating_point()):
        kind = term.dtype if isinstance(term, Tensor) else type(term).__name__
        raise ArgumentTypeError(f"{NAME}: {name} must reach attention as a boolean or a float tensor, not {kind}")
    shape = q.shape[0], q.shape[2], q.shape[1], k.shape[1]
    fitted = term if term.dim() >= 4 else term[(None,) * (4 - term.dim())]
    if fitted.shape[-1] > shape[-1]:  # It may cover the whole capacity of a cache.
        fitted = fitted[..., : shape[-1]]
    if fitted.dim() > 4 or any(size != 1 and size != wanted for size, wanted in zip(fitted.shape, shape)):
        raise ArgumentError(f"{NAME}: {name} has shape {tuple(term.shape)}, which does not broadcast to {shape}")
    return fitted


def _documents_of(given: dict[str, Any], q: Tensor, k: Tensor, mask: Tensor | None, causal: bool) -> Documents | None:
    """The packed documents that the mask does not yet keep apart."""
    batch, queries, keys = q.shape[0], q.shape[1], k.shape[1]
    reading = reading_of(mask)
    if reading is not None and reading.has_documents:
        return None
    documents: Documents | None
    if KEYWORD in given:
        documents = given[KEYWORD]
    else:
        documents = _documents_in_keywords(given, mask, batch=batch, queries=queries, keys=keys, causal=causal)
    if documents is None:
        return None
    if documents.starts.shape != (batch, queries) or keys < queries or (mask is None and keys != queries):
        _refuse_other_keys(documents.starts)
        return None
    if not documents.are_kept_apart:  # In a compiled checkpoint, even a write that changes nothing breaks the graph.
        documents.are_kept_apart = True
    return documents


def _documents_in_keywords(
    given: dict[str, Any], mask: Tensor | None, *, batch: int, queries: int, keys: int, causal: bool
) -> Documents | None:
    """For a layer that is not handed its call's documents: those that the keywords of attention itself state."""
    call = current_call()
    if call is not None and call.documents is not None:
        return None  # The call's masks keep them apart.
    # A watched call has read the positions already. Beside a caller's own mask, or among the patches of an image,
    # positions that restart are no packing.
    is_ours = causal if mask is None else reading_of(mask) is not None or torch.compiler.is_compiling()
    stated = given if call is None and is_ours else given | {"position_ids": None}
    real = None if mask is None or mask.shape[2:] != (queries, queries) else real_tokens(mask).expand(batch, queries)
    if keys != queries and mask is not None:
        stated = stated | {"position_ids": None}  # Which of these tokens are padding is not known.
    starts = find_starts(stated, batch=batch, tokens=queries, real=real, cached=keys - queries)
    if starts is None:
        return None
    if keys != queries:
        _refuse_other_keys(starts)
        return None
    return Documents(starts)


def _refuse_other_keys(starts: Tensor) -> None:
    message = (
        f"{NAME}: a row holds several documents, and a layer attends to other tokens than theirs, such as those of a "
        "cache or an encoder; give each document a row of its own, with padding"
    )
    refuse_if(starts, message, UnsupportedError)


def _band(q: Tensor, k: Tensor, causal: bool, window: int | None) -> Tensor:
    """The boolean mask of a causal rule and a window. A window counts the query's own key, as in FlashAttention."""
    queries, keys = q.shape[1], k.shape[1]
    behind = torch.arange(keys - queries, keys, device=q.device)[:, None] - torch.arange(keys, device=q.device)
    seen = behind >= 0 if causal else torch.ones_like(behind, dtype=torch.bool)
    return (seen if window is None else seen & (behind.abs() < window))[None, None]


def _kept_apart(mask: Tensor | None, same_document: Tensor) -> Tensor:
    """The mask, with the keys of other documents hidden too."""
    if mask is None:
        return same_document
    return mask & same_document if mask.dtype is torch.bool else torch.where(same_document, mask, -torch.inf)


def _under_a_mask(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, options: Options) -> Results:
    """Reading a mask waits for the card. That is worth it if the layers share the reading, or to train."""
    sizes = q.shape[0], q.shape[1], k.shape[1]
    reading = reading_of(mask)
    can_have_spans = mask.shape[1] == 1 and q.numel() > 0 and k.numel() > 0 and not trains(mask)
    if can_have_spans and (reading is not None or trains(q, k, v)) and not is_capturing(mask):
        if torch.compiler.is_compiling():  # The compiler merges the layers' readings of one mask.
            return within_spans(q, k, v, spans=spans_of(mask, *sizes).cpu(), mask=mask, options=options)
        known = {} if reading is None else reading.passes
        if sizes not in known:
            known[sizes] = passes_of(spans_of(mask, *sizes), k)
        passes = known[sizes]
        if passes:
            return in_passes(q, k, v, passes, options)
    return under_a_bias(q, k, v, mask=mask, bias=None, options=options)


def _within_documents(q: Tensor, k: Tensor, v: Tensor, documents: Documents, causal: bool, options: Options) -> Results:
    """Plain attention within each document, with no mask in memory."""
    if torch.compiler.is_compiling():
        return within_spans(q, k, v, spans=documents.spans(causal).cpu(), mask=None, options=options)
    if (causal, k.device) not in documents.passes:
        documents.passes[causal, k.device] = passes_of(documents.spans(causal), k)
    passes = documents.passes[causal, k.device]
    assert passes is not None, "documents share no key, so they take one pass"
    return in_passes(q, k, v, passes, options)


def _with_blind_queries(out: Tensor, lse: Tensor, v: Tensor) -> Tensor:
    """Gives a query that sees no key, as padding on the left does, the mean of the values, as eager attention does.

    The result means nothing, but a model with a recurrence or a pooling carries it on to real tokens. A single query
    is spared this second reading of the cache: it is a new token, and sees itself.
    """
    mean = v.mean(1, keepdim=True).repeat_interleave(out.shape[2] // v.shape[2], dim=2)
    return torch.where(lse.isneginf().transpose(1, 2)[..., None], mean, out)


def _with_sinks(out: Tensor, lse: Tensor, name: str, sinks: Tensor) -> Tensor:
    """A sink is one more score, with no value. There is one for each head, or one for each head and query."""
    if sinks.shape == lse.shape[1:2]:
        sinks = sinks[:, None]
    elif sinks.shape == (*lse.shape, 1):
        sinks = sinks[..., 0]
    else:
        raise ArgumentError(
            f"{NAME}: {name} has shape {tuple(sinks.shape)}, but must be (heads,) or (batch, heads, queries, 1)"
        )
    share = torch.sigmoid(lse - sinks).transpose(1, 2)[..., None]
    return (out * share).to(out.dtype)
