"""Attention under a mask, as packed sequences where the mask allows it, and otherwise as a bias.

Tensors here are (batch, tokens, heads, head size). Each function returns the output and the log-sum-exp. A query that
sees no key gets zeros and -inf.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from turnout.ops.attention.call import results_for
from turnout.ops.attention.functions import flash_attn_func, flash_attn_with_kvcache
from turnout.ops.attention.gradients import Saved, gradients_for, gradients_of
from turnout.ops.attention.operators import attend
from turnout.ops.attention.options import read_options
from turnout.ops.attention.sdpa import as_bias
from turnout.ops.attention.tensors import Tensors
from turnout.ops.library.operators import Operator, by_name, differentiate
from turnout.ops.library.tensors import readable
from turnout.ops.transformers.names import NAME
from turnout.ops.transformers.runs import Pass, find_passes, is_hidden

Results = tuple[Tensor, Tensor]


class Options(NamedTuple):
    """What attention takes besides its mask, under the names that the operators below have for it."""

    scale: float | None
    cap: float
    deterministic: bool
    dropout_p: float
    rng: Tensor | None  # dropout's seed, drawn once for the layer


class Reading:
    """What the layers of one forward pass share about a mask of ours, so that only the first waits for the card."""

    def __init__(self, version: int, has_documents: bool) -> None:
        self.version = version
        self.has_documents = has_documents  # whether it keeps the call's packed documents apart
        self.passes: dict[tuple[int, int, int], list[Pass] | None] = {}  # by the batch, queries and keys


def mark_as_ours(mask: Tensor, has_documents: bool) -> Tensor:
    """For a mask that the mask function has just made."""
    mask.turnout_reading = Reading(mask._version, has_documents)  # type: ignore[attr-defined]
    return mask


def reading_of(mask: Any) -> Reading | None:
    """None unless the mask function made this mask, and nothing has written to it since."""
    if torch.compiler.is_compiling():
        return None
    reading: Reading | None = getattr(mask, "turnout_reading", None)
    return reading if reading is not None and reading.version == mask._version else None


def trains(*tensors: Tensor) -> bool:
    """Whether a gradient may be asked for. Unlike `needs_gradients`, this can be compiled."""
    return torch.is_grad_enabled() and any(each.requires_grad for each in tensors)


def passes_of(spans: Tensor, k: Tensor) -> list[Pass] | None:
    """The passes for these spans over the keys `k`. This waits for the card, unless the spans are on the host."""
    return _passes_of_bytes(spans.cpu().numpy().tobytes(), tuple(spans.shape), k.shape[1], k.device)


@lru_cache(maxsize=4)
def _passes_of_bytes(spans: bytes, shape: tuple[int, ...], keys: int, device: torch.device) -> list[Pass] | None:
    """Every layer of a compiled model asks for the same few, forward and backward."""
    with torch.inference_mode(False):  # A later call may save them for its backward pass.
        return find_passes(np.frombuffer(spans, dtype=np.int64).reshape(shape), keys, device)


def with_no_mask(q: Tensor, k: Tensor, v: Tensor, causal: bool, options: Options) -> Results:
    """Plain or causal attention. The public function has no dropout, but repeats a call with less work on the host."""
    if options.dropout_p:
        return _launch(Tensors(q=q, k=k, v=v), options, causal=causal)
    results: Results = flash_attn_func(
        q,
        k,
        v,
        softmax_scale=options.scale,
        softcap=options.cap,
        causal=causal,
        num_splits=0,
        deterministic=options.deterministic,
        return_attn_probs=True,
    )
    return results


def under_a_bias(
    q: Tensor, k: Tensor, v: Tensor, *, mask: Tensor | None, bias: Tensor | None, options: Options, causal: bool = False
) -> Results:
    """Reads the mask and the bias an element at a time. Either gets a gradient, if it requires one."""
    terms = [_as_term(term, q.dtype) for term in (mask, bias) if term is not None]
    return _launch(Tensors(q=q, k=k, v=v, bias=sum(terms[1:], start=terms[0])), options, causal=causal)


def _launch(tensors: Tensors, options: Options, *, causal: bool, left: int = -1) -> Results:
    read = read_options(
        NAME,
        softmax_scale=options.scale,
        softcap=options.cap,
        dropout_p=options.dropout_p,
        causal=causal,
        window_size=(left, -1),
    )
    return attend(NAME, tensors._replace(rng=options.rng), read, options.deterministic)


def _as_term(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """What to add to the scores, with -inf for a hidden key."""
    return as_bias(mask, dtype) if mask.dtype is torch.bool else mask.masked_fill(is_hidden(mask), -math.inf)


def in_passes(q: Tensor, k: Tensor, v: Tensor, passes: list[Pass], options: Options) -> Results:
    """Runs each pass, and takes each query's results from the one that covers it."""
    batch, queries, heads, _ = q.shape
    out = q.new_zeros(()).expand(batch, queries, heads, v.shape[-1])
    lse = q.new_full((), -math.inf, dtype=torch.float32).expand(batch, heads, queries)
    for number, each in enumerate(passes):
        part, part_lse = _one_pass(q, k, v, each, options._replace(rng=_rng_of_pass(options.rng, number)))
        out = torch.where(each.covered[..., None, None], part, out)
        lse = torch.where(each.covered[:, None], part_lse, lse)
    return out.contiguous(), lse.contiguous()


def _rng_of_pass(rng: Tensor | None, number: int) -> Tensor | None:
    """Each pass counts its sequences from 0, so with one seed the passes would drop the same weights."""
    return rng if rng is None or not number else rng + number


def _one_pass(q: Tensor, k: Tensor, v: Tensor, runs: Pass, options: Options) -> Results:
    """One launch, with a sequence for each of the pass's runs."""
    is_aligned = q.shape[-1] % 8 == 0 and v.shape[-1] % 8 == 0  # A cache is read in pieces of 16 bytes.
    if runs.by_rows and is_aligned and not trains(q, k, v) and not options.dropout_p:
        first = runs.cu_k[:-1] % k.shape[1]
        out, lse, _, _ = flash_attn_with_kvcache(  # The cache is read where it lies.
            q,
            k_cache=readable(k),
            v_cache=readable(v),
            cache_leftpad=first,
            cache_seqlens=first + runs.used_k,
            softmax_scale=options.scale,
            softcap=options.cap,
            causal=runs.causal,
            window_size=(runs.left, -1),
            return_softmax_lse=True,
        )
        return out, lse
    packed = Tensors(
        q=_flat(q),
        k=_flat(k),
        v=_flat(v),
        cu_seqlens_q=runs.cu_q,
        cu_seqlens_k=runs.cu_k,
        seqused_q=runs.used_q,
        seqused_k=runs.used_k,
    )
    out, lse = _launch(packed, options, causal=runs.causal, left=runs.left)
    return torch.unflatten(out, 0, q.shape[:2]), torch.unflatten(lse, 1, q.shape[:2]).transpose(0, 1)


def _flat(x: Tensor) -> Tensor:
    """With the rows of the batch laid end to end."""
    return x.flatten(0, 1)


def _flat_lse(lse: Tensor) -> Tensor:
    """The same for (batch, heads, tokens), which becomes (heads, all tokens)."""
    return lse.transpose(0, 1).flatten(1)


# A compiled graph cannot hold the passes, since their number and sizes depend on the mask's values. These two operators
# find them when the graph runs, from spans that are on the host. A CUDA graph must therefore leave them out.


def within_spans(q: Tensor, k: Tensor, v: Tensor, *, spans: Tensor, mask: Tensor | None, options: Options) -> Results:
    """`mask` is what the spans were read from. It serves as a bias if they give no passes."""
    results: Results = over_spans(q, k, v, spans=spans, mask=mask, **options._asdict())
    return results


def _run_over_spans(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    spans: Tensor,
    mask: Tensor | None,
    scale: float | None,
    cap: float,
    deterministic: bool,
    dropout_p: float,
    rng: Tensor | None,
) -> tuple[Tensor, Tensor]:
    options = Options(scale=scale, cap=cap, deterministic=deterministic, dropout_p=dropout_p, rng=rng)
    passes = passes_of(spans, k)
    if passes is None:
        assert mask is not None, "documents share no key, so they take one pass"
        return under_a_bias(q, k, v, mask=mask, bias=None, options=options)
    return in_passes(q, k, v, passes, options)


def _run_backward(
    dout: Tensor,
    dlse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    spans: Tensor,
    mask: Tensor | None,
    scale: float | None,
    cap: float,
    deterministic: bool,
    dropout_p: float,
    rng: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The sum of each pass's gradients. A pass gives zeros for the tokens that it does not cover."""
    whole = Saved(
        q=q,
        k=k,
        v=v,
        out=out,
        lse=lse,
        cu_q=None,
        cu_k=None,
        used_q=None,
        used_k=None,
        scale=scale,
        left=-1,
        right=-1,
        chunk=0,
        cap=cap,
        deterministic=deterministic,
        dropout_p=dropout_p,
        rng=rng,
    )
    passes = passes_of(spans, k)
    if passes is None:
        assert mask is not None, "documents share no key, so they take one pass"
        dq, dk, dv = gradients_of(whole._replace(bias=_as_term(mask, q.dtype)), dout, dlse)
        return dq, dk, dv
    packed = whole._replace(q=_flat(q), k=_flat(k), v=_flat(v), out=_flat(out), lse=_flat_lse(lse))
    packed_dout, packed_dlse = _flat(dout), _flat_lse(dlse)
    dq, dk, dv = (x.new_zeros(x.shape) for x in (q, k, v))
    for number, runs in enumerate(passes):
        saved = packed._replace(
            cu_q=runs.cu_q,
            cu_k=runs.cu_k,
            used_q=runs.used_q,
            used_k=runs.used_k,
            left=runs.left,
            right=0 if runs.causal else -1,
            rng=_rng_of_pass(rng, number),
        )
        for total, part in zip((dq, dk, dv), gradients_of(saved, packed_dout, packed_dlse)):
            total += part.view(total.shape)
    return dq, dk, dv


def _save_for_backward(inputs: Sequence[Any], output: Sequence[Tensor]) -> list[Any]:
    """All that the backward operator takes but for the two gradients, in its order."""
    out, lse = output
    named = dict(zip(over_spans.names, inputs), out=out, lse=lse)
    return [named[name] for name in _backward.names if name not in ("dout", "dlse")]


_READS_THE_HOST = (torch.Tag.cudagraph_unsafe,)
over_spans = Operator("attention_over_spans", _run_over_spans, results_for, tags=_READS_THE_HOST)
_backward = Operator(
    "attention_over_spans_backward", _run_backward, by_name(gradients_for, _run_backward), tags=_READS_THE_HOST
)
differentiate(over_spans.op, lambda needed, given, *saved: _backward(*given, *saved), _save_for_backward)
