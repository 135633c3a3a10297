"""Finds the documents that are packed into the rows of a batch, in each of the ways that a caller can state them."""

from collections.abc import Mapping
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.nn import functional

from turnout.dsl.errors import ArgumentError
from turnout.ops.transformers.names import NAME
from turnout.ops.transformers.runs import Pass

KEYWORD = "turnout_documents"  # Under this name a model hands its call's `Documents`, or None, to each layer.


class Documents:
    """The packed documents of one call of a model. `starts` is (batch, tokens), and true where a second one starts."""

    def __init__(self, starts: Tensor) -> None:
        self.starts = starts
        self.numbers = starts.cumsum(1)  # of each token's document, within its row
        self.are_kept_apart = False  # until a mask or the attention function has taken them in
        self.passes: dict[tuple[bool, torch.device], list[Pass] | None] = {}  # by whether attention is causal

    def first_tokens(self) -> Tensor:
        """For each token, the place of its document's first token."""
        return torch.searchsorted(self.numbers, self.numbers)

    def spans(self, causal: bool) -> Tensor:
        """(batch, tokens, 2): the first key that each token sees, and the one after its last."""
        if causal:
            end = torch.ones_like(self.numbers).cumsum(1)
        else:
            end = torch.searchsorted(self.numbers, self.numbers, right=True)
        return torch.stack([self.first_tokens(), end], dim=2)

    def same_document(self, keys: int) -> Tensor:
        """(batch, 1, tokens, keys): whether a query and a key are in one document.

        Keys past the last token are the empty slots of a static cache, which the model's own mask hides.
        """
        of_keys = functional.pad(self.numbers, (0, keys - self.numbers.shape[1]))
        return self.numbers[:, None, :, None] == of_keys[:, None, None, :]


def is_capturing(tensor: Tensor) -> bool:
    """Whether a CUDA graph is being captured, so that nothing may wait for the card."""
    return not torch.compiler.is_compiling() and tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def can_read(tensor: Tensor) -> bool:
    """Whether Python can branch on the values of this tensor."""
    return not (torch.compiler.is_compiling() or is_capturing(tensor))


def refuse_if(fault: Tensor, message: str, kind: type[Exception] = ArgumentError) -> None:
    """Raises if any of `fault` is true. In a graph the check is one of torch's assertions, which needs no wait."""
    if not can_read(fault):
        torch._assert_async(~fault.any(), message.replace('"', "'"))  # Inductor pastes it into C++ unescaped.
    elif fault.any():
        raise kind(message)


def find_starts(
    stated: Mapping[str, Any], *, batch: int, tokens: int, real: Tensor | None, cached: int | Tensor
) -> Tensor | None:
    """(batch, tokens): true at the first token of each document but a row's first. None if no row is packed.

    `stated` has the arguments of a model or of its attention function, by name. Where several of them state the
    packing, a document starts wherever any one says so. `real` is false at padding, which starts no document.
    `cached` is how many keys a row has before these tokens. Where values cannot be read, the result may be all false.
    """
    if tokens < 2 or not batch:
        return None
    found = [
        _from_offsets(stated.get("cu_seq_lens_q"), stated.get("cu_seq_lens_k"), batch, tokens, cached),
        _from_numbers("seq_idx", stated.get("seq_idx"), batch, tokens, real),
        _from_positions(stated.get("position_ids"), batch, tokens, real),
    ]
    mask = stated.get("attention_mask")
    if holds_numbers(mask):
        found.append(_from_numbers("attention_mask", mask[:, -tokens:], batch, tokens, real))
    starts = None
    for each in found:
        if each is not None:
            starts = each if starts is None else starts | each.to(starts.device)
    return None if starts is None or (can_read(starts) and not starts.any()) else starts


def holds_numbers(mask: Any) -> TypeGuard[Tensor]:
    """Whether this `attention_mask` has the rank and dtype to number documents, as in 1, 1, 2, 2, 2, 0."""
    return isinstance(mask, Tensor) and mask.dim() == 2 and mask.dtype is not torch.bool


def real_tokens(mask: Tensor) -> Tensor:
    """(batch, queries): those that are no padding, from a whole mask with no cached keys. They see their own key."""
    own = mask[:, 0].diagonal(dim1=1, dim2=2)
    return own if own.dtype is torch.bool else own > torch.finfo(own.dtype).min


def _is_by_token(values: Tensor, batch: int, tokens: int) -> bool:
    """Whether it has a value for each token, in every row or in one that serves them all.

    The sizes are compared one by one: `torch.compile` finds no dynamic shape `in` a tuple of shapes.
    """
    if values.dim() not in (1, 2) or values.shape[-1] != tokens:
        return False
    return values.dim() == 1 or values.shape[0] == 1 or values.shape[0] == batch


def _from_offsets(
    of_queries: Tensor | None, of_keys: Tensor | None, batch: int, tokens: int, cached: int | Tensor
) -> Tensor | None:
    """From `cu_seq_lens_q` and `cu_seq_lens_k`, which count through the rows of the batch laid end to end."""
    if of_queries is None and of_keys is None:
        return None
    if of_queries is None or of_keys is None or of_queries.dim() != 1 or of_queries.shape != of_keys.shape:
        raise ArgumentError(f"{NAME}: give both cu_seq_lens_q and cu_seq_lens_k, as vectors of one length")
    total = batch * tokens
    offsets = of_queries.long()
    marks = torch.zeros(total + 1, dtype=torch.bool, device=offsets.device).index_fill(0, offsets.clamp(0, total), True)
    marks = marks[:total].view(batch, tokens)
    refuse_if(
        (offsets.diff() < 0).any() | ((offsets < 0) | (offsets > total)).any() | ~marks[:, 0].all(),
        f"{NAME}: cu_seq_lens_q must rise from 0 through the rows of the batch laid end to end, padding included, "
        "with an entry at the start of each row and none past the last token",
    )
    refuse_if(
        (of_keys != offsets) & (of_keys != offsets + offsets // tokens * cached),
        f"{NAME}: a document's keys are its own tokens, and those in its row of the cache; "
        "give a cu_seq_lens_k that equals cu_seq_lens_q",
    )
    return functional.pad(marks[:, 1:], (1, 0))


def _from_numbers(name: str, numbers: Tensor | None, batch: int, tokens: int, real: Tensor | None) -> Tensor | None:
    """From a number for each token, which changes with the document."""
    if numbers is None:
        return None
    if not _is_by_token(numbers, batch, tokens):
        if name == "attention_mask":  # It covers other tokens than these, in a way that the model knows.
            return None
        raise ArgumentError(f"{NAME}: {name} has shape {tuple(numbers.shape)}, but must be ({batch}, {tokens})")
    numbers = _without_padding(numbers.expand(batch, tokens), real)
    changes = numbers.diff(dim=1) != 0
    distinct = numbers.sort(dim=1).values.diff(dim=1) != 0
    refuse_if(
        changes.sum(1) != distinct.sum(1),
        f"{NAME}: a document's number comes back in {name} after another's; keep each document's tokens together",
    )
    return functional.pad(changes, (1, 0))


def _from_positions(positions: Any, batch: int, tokens: int, real: Tensor | None) -> Tensor | None:
    """From `position_ids` that fall, or that repeat the row's least, as they do after a document of one token."""
    if not isinstance(positions, Tensor):
        return None
    has_axes = positions.dim() == 3  # One plane for each axis of multimodal rotary embedding.
    positions = positions.amax(0) if has_axes else positions
    if not _is_by_token(positions, batch, tokens):
        return None
    positions = _without_padding(positions.expand(batch, tokens), real)
    starts = positions[:, 1:] == positions.amin(1, keepdim=True)
    if not has_axes:  # Within an image, the positions fall at each row of patches.
        starts = starts | (positions.diff(dim=1) < 0)
    if real is not None:
        real = real.to(starts.device)
        starts = starts & real[:, 1:] & (real.cumsum(1)[:, :-1] > 0)
    return functional.pad(starts, (1, 0))


def _without_padding(values: Tensor, real: Tensor | None) -> Tensor:
    """Padding takes the value of the real token before it, or at the start of a row, that of the first real token."""
    if real is None:
        return values
    real = real.to(values.device)
    first = real.int().argmax(1, keepdim=True)
    places = torch.arange(values.shape[1], device=values.device)
    return values.gather(1, torch.where(real, places, first).cummax(1).values)
