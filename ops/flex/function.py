"""`flex_attention`, with torch's signature."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from turnout.dsl.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from turnout.ops.attention.options import read_options
from turnout.ops.attention.tensors import Tensors, checked
from turnout.ops.flex import block_masks
from turnout.ops.flex.block_masks import Scores
from turnout.ops.flex.formulas import Formula, Step
from turnout.ops.flex.hooks import COORDINATES, FIRST_QUERY
from turnout.ops.flex.operators import attend
from turnout.ops.flex.spellings import SPELLINGS
from turnout.ops.flex.symbols import NAME, Captured, Recording, Row, Symbol
from turnout.ops.library.operators import autocast
from turnout.ops.library.tensors import HALVES, check_alike


@_disable_dynamo  # Unlike `torch.compiler.disable`, it imports Dynamo only at the first call.
def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: Any = None,
) -> Any:
    """Torch's FlexAttention, over (batch, heads, sequence, head size). It needs no `torch.compile`.

    `score_mod(score, batch, head, q_idx, kv_idx)` gives a new score, and the tensors that it captures get gradients.
    `block_mask` is torch's `BlockMask`: its hidden blocks are skipped, and its `mask_mod` runs only in partial ones.
    `kernel_options` tune torch's own kernels, so they are ignored.
    """
    if return_lse and return_aux is not None:
        raise ArgumentError(f"{NAME}: give return_lse or return_aux, not both")
    if return_aux is not None and return_aux.max_scores:
        raise UnsupportedError(f"{NAME}: max_scores is not supported, since the kernel's running maximum may lag")
    if getattr(scale, "requires_grad", False):
        raise ArgumentTypeError(f"{NAME}: scale has no gradient; multiply by it in score_mod, and pass scale=1.0")
    options = read_options(NAME, softmax_scale=scale)
    query, key, value = autocast(query, key, value)
    tensors = _by_tokens(query, key, value, enable_gqa)
    batch, seq_q, heads, _ = tensors.q.shape
    scores = Scores(batch, heads, seq_q, tensors.k.shape[1])

    captured = Captured(query.device)
    score_steps = [] if score_mod is None else record_score(score_mod, captured)
    mask_steps: list[Step] = []
    tables: Mapping[str, Tensor | int] = {}
    if block_mask is not None:
        block_masks.check_block_mask(NAME, block_mask, scores, query.device)
        if block_masks.fits_tiles(block_mask):
            kinds, tables = None, block_masks.tables_of(block_mask, scores)
        else:
            kinds = block_masks.kinds_of(block_mask, scores)
            tables = block_masks.redrawn(kinds, block_mask, scores)
        mask_steps = _record_mask(block_mask, kinds, captured)

    formula = Formula(captured.arguments, score_steps, mask_steps)
    for_hooks = {**captured.values, FIRST_QUERY: scores.seq_k - seq_q} if score_steps or mask_steps else {}
    out, lse = attend(NAME, tensors, options, formula.to_text(), {**for_hooks, **tables}, deterministic=False)
    out = out.transpose(1, 2)
    if return_aux is not None:
        from torch.nn.attention.flex_attention import AuxOutput  # It is slow to import, but the caller has done so.

        return out, AuxOutput(lse=lse if return_aux.lse else None)
    return (out, lse) if return_lse else out


def _by_tokens(query: Tensor, key: Tensor, value: Tensor, grouped: bool) -> Tensors:
    """Checks them, and gives the kernel's views of them: (batch, sequence, heads, head size)."""
    if getattr(query, "dtype", None) is torch.float32:
        raise UnsupportedError(f"{NAME}: query is float32, and tensor cores need float16 or bfloat16; convert it")
    check_alike(NAME, HALVES, query=query, key=key, value=value)
    if any(x.dim() != 4 for x in (query, key, value)):
        fault = "each must have the shape (batch, heads, sequence, head size)"
    elif key.shape[1] != query.shape[1] and not grouped:
        fault = "their heads must agree, unless enable_gqa=True"
    elif any(x.shape[0] not in (1, query.shape[0]) for x in (key, value)):
        fault = "the batch of key and value must be query's, or 1"
    else:
        q, k, v = (x.expand(query.shape[0], -1, -1, -1).transpose(1, 2) for x in (query, key, value))
        return checked(NAME, Tensors(q=q, k=k, v=v, names={"k": "key", "v": "value"}))
    shapes = f"query is {tuple(query.shape)}, key {tuple(key.shape)} and value {tuple(value.shape)}"
    raise ArgumentError(f"{NAME}: {fault}, but {shapes}")


def _coordinates(recording: Recording) -> list[Symbol]:
    return [recording.step("input", torch.int32, detail=name) for name in COORDINATES]


def record_score(score_mod: Callable[..., Any], captured: Captured) -> list[Step]:
    """The steps of the function, or none if it gives the score back as it is."""
    if not callable(score_mod):
        raise ArgumentTypeError(f"{NAME}: score_mod must be a function, not {type(score_mod).__name__}")
    recording = Recording("score_mod", captured, SPELLINGS)
    score = recording.step("input", torch.float32, detail="score")
    result = recording.symbol(score_mod(score, *_coordinates(recording)))
    return [] if result is score else recording.finish(recording.call("float", [result], {}))


def _record_mask(block_mask: Any, kinds: Tensor | None, captured: Captured) -> list[Step]:
    """With `kinds`, the kernel walks larger blocks than the mask's, so the function hides the hidden ones too."""
    recording = Recording("mask_mod", captured, SPELLINGS)
    batch, head, row, key = coordinates = _coordinates(recording)
    result = recording.symbol(block_mask.mask_mod(*coordinates))
    if result.dtype is not torch.bool:
        raise ArgumentTypeError(f"{NAME}: mask_mod must give a boolean, not {result.dtype}")
    if kinds is not None:
        leading = [index if size > 1 else 0 for index, size in zip((batch, head), kinds.shape)]
        blocks = [recording.call("floor_divide", pair, {}) for pair in zip((row, key), block_mask.BLOCK_SIZE)]
        kind = Row(recording, kinds, [])[*leading, *blocks]
        result = recording.apply("and", result, recording.apply("ne", kind, recording.constant(block_masks.HIDDEN)))
    steps = recording.finish(result)
    hides_nothing = steps[-1].operation == "constant" and steps[-1].detail
    return [] if hides_nothing else steps
