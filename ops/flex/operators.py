"""The two operators that run attention with a user's hooks, forward and backward.

An operator takes only tensors, numbers and text, and its schema is fixed. So text says which hooks are meant, and the
kernels' further arguments come in numbered slots, with their names in one string.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.types import Number

from turnout.dsl.errors import ArgumentError, UnsupportedError
from turnout.ops.attention.call import results_for, run_forward
from turnout.ops.attention.gradients import Saved, gradients_for, run_backward
from turnout.ops.attention.operators import draw_rng
from turnout.ops.attention.options import Options
from turnout.ops.attention.tensors import Tensors
from turnout.ops.flex.formulas import Formula
from turnout.ops.flex.hooks import hooks_of
from turnout.ops.flex.kernels import Kernels, gradient_name
from turnout.ops.library.operators import Operator, differentiate

SLOTS = 24  # A block mask takes up to 8 of them.
MOST_FORMULAS = 256  # whose kernels stay in memory. The others' are still in the cache on disk.

written: dict[str, Kernels] = {}
"""The kernels of the hooks that were written in Turnout, by a text that only this process knows."""


def attend(
    function: str, tensors: Tensors, options: Options, hooks: str, arguments: Mapping[str, Any], deterministic: bool
) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp, from checked tensors.

    `hooks` is a key of `written`, or a formula's text. `arguments` are the kernels' further keywords. One that sets
    an axis gives the value's index.
    """
    in_slots = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    numbers = {name: value for name, value in arguments.items() if name not in in_slots}
    if len(in_slots) > SLOTS:
        raise UnsupportedError(
            f"{function}: the functions and the block mask read {len(in_slots)} tensors, but may read {SLOTS}; "
            "stack some into one"
        )
    out, lse = _forward(
        tensors.q,
        tensors.k,
        tensors.v,
        tensors.cu_seqlens_q,
        tensors.cu_seqlens_k,
        draw_rng(tensors.q.device) if options.dropout_p else None,
        options.scale,
        options.left,
        options.right,
        options.cap,
        options.dropout_p,
        deterministic,
        hooks,
        " ".join([*numbers, *in_slots]),
        list(numbers.values()),
        *in_slots.values(),
        *[None] * (SLOTS - len(in_slots)),
    )
    return out, lse


def _kernels_of(hooks: str) -> Kernels:
    if hooks.startswith("["):
        return _kernels_of_formula(hooks)
    if hooks not in written:
        raise ArgumentError(
            f"custom_attention: this graph was made in another process, and its Python functions are not here: {hooks}"
        )
    return written[hooks]


@functools.lru_cache(maxsize=MOST_FORMULAS)
def _kernels_of_formula(text: str) -> Kernels:
    return Kernels(hooks_of(Formula.from_text(text)))


def _keywords(kernels: Kernels, names: str, numbers: Sequence[Number], slots: Sequence[Any]) -> dict[str, Any]:
    """The `arguments` of `attend`, gathered again."""
    values = [*numbers, *(tensor.resolve_neg() for tensor in slots if tensor is not None)]
    keywords = dict(zip(names.split(), values))
    return keywords | {
        name: axis.values[int(keywords[name])] for name, axis in kernels.axes.items() if name in keywords
    }


def _with_slots(run: Callable[..., Any]) -> Callable[..., Any]:
    """Spells out a function's `*slots` in its signature, from which torch reads the schema."""
    signature = inspect.signature(run)
    *fixed, _ = signature.parameters.values()
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    slots = [inspect.Parameter(f"slot{n}", kind, annotation=Tensor | None) for n in range(SLOTS)]
    run.__signature__ = signature.replace(parameters=[*fixed, *slots])  # type: ignore[attr-defined]
    return run


@_with_slots
def _run_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_q: Tensor | None,
    cu_k: Tensor | None,
    rng: Tensor | None,
    scale: float | None,
    left: int,
    right: int,
    cap: float,
    dropout_p: float,
    deterministic: bool,  # Only the backward pass reads it.
    hooks: str,
    names: str,
    numbers: Sequence[Number],
    *slots: Tensor | None,
) -> tuple[Tensor, Tensor]:
    kernels = _kernels_of(hooks)
    keywords = _keywords(kernels, names, numbers, slots)
    for name in ("q_num_blocks", "q_indices", "full_q_num_blocks", "full_q_indices"):  # for the backward pass
        keywords.pop(name, None)
    tensors = Tensors(q=q, k=k, v=v, cu_seqlens_q=cu_q, cu_seqlens_k=cu_k, rng=rng)
    options = Options(
        scale=scale,
        left=left,
        right=right,
        chunk=0,
        cap=cap,
        splits=0,
        pack_gqa=False if "kv_indices" in keywords else None,
        margin=0,
        dropout_p=dropout_p,
    )
    out, lse, _ = run_forward(tensors, options, bound=(kernels.forward, keywords))
    return out, lse


@_with_slots
def _run_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    dlse: Tensor,
    learned: str,  # the names of the tensors that need gradients
    cu_q: Tensor | None,
    cu_k: Tensor | None,
    rng: Tensor | None,
    scale: float | None,
    left: int,
    right: int,
    cap: float,
    dropout_p: float,
    deterministic: bool,
    hooks: str,
    names: str,
    numbers: Sequence[Number],
    *slots: Tensor | None,
) -> list[Tensor]:
    kernels = _kernels_of(hooks)
    keywords = _keywords(kernels, names, numbers, slots)
    sums = {name: q.new_zeros(keywords[name].shape, dtype=torch.float32) for name in learned.split()}
    if sums and "score" in kernels.hooks:  # A mask has no slope, so what only masks read has a gradient of zero.
        torch._prims_common.alert_not_deterministic("the gradient of a tensor that a score function reads")
        kernel = kernels.backward(tuple(sums))
        keywords |= {gradient_name(name): total for name, total in sums.items()}
    else:
        kernel = kernels.backward(())
    saved = Saved(
        q=q,
        k=k,
        v=v,
        out=out,
        lse=lse,
        cu_q=cu_q,
        cu_k=cu_k,
        used_q=None,
        used_k=None,
        scale=scale,
        left=left,
        right=right,
        chunk=0,
        cap=cap,
        deterministic=deterministic,
        rng=rng,
        dropout_p=dropout_p,
    )
    has_span = "span" in kernels.hooks
    gradients = run_backward(saved, dout, dlse, (kernel, keywords), has_span=has_span)
    return [*gradients, *(total.to(keywords[name].dtype) for name, total in sums.items())]


def _results_of_backward(*arguments: Any) -> list[Tensor]:
    named = dict(zip(_backward.names, arguments))
    tensors = dict(zip(named["names"].split(), [*named["numbers"], *arguments[_backward.names.index("slot0") :]]))
    of_learned = [tensors[name].new_empty(tensors[name].shape) for name in named["learned"].split()]
    return [*gradients_for(named["q"], named["k"], named["v"]), *of_learned]


def _backward_of_forward(needed: Sequence[bool], given: Sequence[Tensor], *kept: Any) -> Sequence[Tensor | None]:
    out, lse, *inputs = kept
    named = dict(zip(_forward.names, inputs))
    in_slots = named["names"].split()[len(named["numbers"]) :]
    learned = {position: name for position, name in enumerate(in_slots, _FIRST_SLOT) if needed[position]}
    dout, dlse = given
    gradients = _backward(out=out, lse=lse, dout=dout, dlse=dlse, learned=" ".join(learned.values()), **named)
    by_position = dict(zip([0, 1, 2, *learned], gradients))
    return [by_position.get(position) for position in range(len(inputs))]


_forward = Operator("attention_with_hooks", _run_forward, results_for)
_backward = Operator("attention_with_hooks_backward", _run_backward, _results_of_backward)
_FIRST_SLOT = _forward.names.index("slot0")
differentiate(_forward.op, _backward_of_forward, lambda inputs, output: (*output, *inputs))
