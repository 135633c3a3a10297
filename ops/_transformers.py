"""`attn_implementation="turnout"` for Hugging Face transformers."""

from typing import Any

import torch
from torch import Tensor

from turnout.dsl.errors import UnsupportedError
from turnout.ops._attention import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from turnout.ops._attention_tensors import Tensors, checked
from turnout.ops._library import autocast
from turnout.ops._sdpa import as_bias, biased
from turnout.ops._tensors import readable
from turnout.ops._transformers_masks import Runs, find_runs

NAME = 'attn_implementation="turnout"'


def register_with_transformers() -> None:
    """After this, a model that uses the attention interface of transformers takes `attn_implementation="turnout"`."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register("turnout", _attention)
    AttentionMaskInterface.register("turnout", _mask)  # Without one, a model passes no mask at all.


def _mask(q_length: int, kv_length: int, q_offset: Any = 0, kv_offset: int = 0, **given: Any) -> Tensor | None:
    """None for plain attention. Otherwise the model's whole mask, with any runs that it amounts to."""
    from transformers import masking_utils as masks

    function, padding = given.get("mask_function", masks.causal_mask_function), given.get("attention_mask")
    is_causal, traced = "allow_is_bidirectional_skip" not in given, torch.compiler.is_compiling()
    if is_causal:  # A static cache has keys past the last query.
        is_filled = isinstance(q_offset, int) and q_offset + q_length == kv_offset + kv_length
        is_plain = function is masks.causal_mask_function and given.get("allow_is_causal_skip", True) and is_filled
    else:
        is_plain = function is masks.bidirectional_mask_function and given["allow_is_bidirectional_skip"]
    padding = masks.prepare_padding_mask(padding, kv_length, kv_offset)
    if is_plain and (padding is None or (not traced and padding.all())):
        return None
    given |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    mask: Any = masks.sdpa_mask(q_length=q_length, kv_length=kv_length, q_offset=q_offset, kv_offset=kv_offset, **given)
    if not traced and mask.shape[1] == 1 and mask.numel():
        places = torch.arange(q_length, device=mask.device) + q_offset
        real = torch.ones_like(mask[:, 0, :, 0])
        if is_causal and padding is not None and int(places[-1]) < padding.shape[1]:
            real = padding[:, places].bool()
        mask.turnout_runs = find_runs(mask[:, 0], places - kv_offset if is_causal else None, real), _version(mask)
    return mask  # type: ignore[no-any-return]


def _version(mask: Tensor) -> int:
    return 0 if mask.is_inference() else mask._version


def _attention(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **given: Any
) -> tuple[Tensor, None]:
    if given.get("dropout"):
        raise UnsupportedError(f"{NAME} has no dropout, and the model asks for {given['dropout']}; set it to 0")
    q, k, v = (x.transpose(1, 2) for x in autocast(query, key, value))
    if q.dtype is torch.float32:
        raise UnsupportedError(f"{NAME} needs float16 or bfloat16, and the model is in float32; convert or autocast it")
    options: dict[str, Any] = {"softmax_scale": given.get("scaling"), "softcap": given.get("softcap") or 0.0}
    causal = getattr(module, "is_causal", True) if given.get("is_causal") is None else given["is_causal"]
    runs, version = getattr(attention_mask, "turnout_runs", (None, 0))
    if given.get("position_bias") is not None or (
        attention_mask is not None and (runs is None or version != _version(attention_mask))
    ):
        out, lse = _under_a_bias(q, k, v, attention_mask, given.get("position_bias"), causal, **options)
    elif runs:
        out, lse = _in_runs(q, k, v, runs, **options)
    elif given.get("cu_seq_lens_q") is not None:
        starts = (given[f"cu_seq_lens_{side}"].to(q.device, torch.int32) for side in "qk")
        out, lse = _packed(q, k, v, *starts, causal=causal, **options)
    else:
        out, lse = flash_attn_func(q, k, v, causal=causal, num_splits=0, return_attn_probs=True, **options)
    if (sinks := given.get("s_aux")) is not None:  # A sink is one more score, with no value.
        out = (out * torch.sigmoid(lse - sinks[:, None]).transpose(1, 2)[..., None]).to(out.dtype)
    return out, None


def _packed(q: Tensor, k: Tensor, v: Tensor, *starts: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    rows = (x.flatten(0, 1) for x in (q, k, v))
    out, lse = flash_attn_varlen_func(*rows, *starts, None, None, return_attn_probs=True, **options)  # type: ignore[call-arg,arg-type,misc]
    return out.unflatten(0, q.shape[:2]), lse.unflatten(1, q.shape[:2]).transpose(0, 1)


def _in_runs(q: Tensor, k: Tensor, v: Tensor, runs: Runs, **options: Any) -> tuple[Tensor, Tensor]:
    """A query in no run is padding, and gets zeros."""
    options |= {} if runs.left is None else {"causal": True, "window_size": (runs.left, 0)}
    trains = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
    if runs.by_rows and not trains and q.shape[-1] % 8 == 0:  # The cache is read where it lies.
        first = runs.cu_k[:-1] % k.shape[1]
        options |= {"cache_leftpad": first, "cache_seqlens": first + runs.used_k, "return_softmax_lse": True}
        out, lse, *_ = flash_attn_with_kvcache(q, readable(k), readable(v), **options)
    else:
        out, lse = _packed(q, k, v, runs.cu_q, runs.cu_k, seqused_q=runs.used_q, seqused_k=runs.used_k, **options)
    return torch.where(runs.real[..., None, None], out, 0), torch.where(runs.real[:, None], lse, -torch.inf)


def _under_a_bias(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, bias: Tensor | None, causal: bool, **options: Any
) -> tuple[Tensor, Tensor]:
    checked(NAME, Tensors(q, k, v, None, None, None))
    (batch, queries, heads, _), keys = q.shape, k.shape[1]
    if mask is None and causal:
        mask = torch.ones((queries, keys), dtype=torch.bool, device=q.device).tril(keys - queries)
    terms = [as_bias(term, q.dtype)[..., :keys] for term in (mask, bias) if term is not None]
    total = sum(terms[1:], start=terms[0]).expand(batch, heads, queries, keys)
    return biased(q, k, v, total, options["softmax_scale"], float(options["softcap"]))  # type: ignore[no-any-return]
