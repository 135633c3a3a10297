"""`custom_attention`: a torch function, with gradients, from hooks that are written in Turnout."""

import functools
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from turnout.dsl.declarations import TensorType
from turnout.dsl.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from turnout.kernels.attention.sparsity import BLOCK
from turnout.ops.attention.options import read_options
from turnout.ops.attention.tensors import Tensors, checked
from turnout.ops.flex.block_masks import Scores, check_block_mask, fits_tiles, tables_of
from turnout.ops.flex.kernels import Kernels
from turnout.ops.flex.operators import attend, written
from turnout.ops.library.operators import autocast
from turnout.ops.library.tensors import HALVES, check_alike

NAME = "custom_attention"
Hook = Callable[..., Any] | None


def custom_attention(*, score: Hook = None, span: Hook = None, visible: Hook = None) -> "CustomAttention":
    """Makes a torch function of attention with your own score function and masks, which are written in Turnout.

    `score(score, batch, head, query, key)` gives a new score. `span(batch, query)` gives the first key that a query
    sees, and the one after its last. `visible(batch, head, query, key)` says whether a query sees a key.

    A hook's annotated keyword-only parameters become keywords of the function. The compiler differentiates `score`,
    and each tensor that it reads gets a gradient if it requires one.
    """
    return _made_once(score, span, visible)


class CustomAttention:
    """What `custom_attention` gives. Call it as you would `flash_attn_func`."""

    def __init__(self, score: Hook, span: Hook, visible: Hook) -> None:
        self._hooks = {"score": score, "span": span, "visible": visible}
        kernels = Kernels({name: hook for name, hook in self._hooks.items() if hook is not None})
        self._key = f"{kernels.forward.__name__} {uuid.uuid4().hex}"
        self._tensors = [name for name, declared in kernels.parameters.items() if isinstance(declared, TensorType)]
        self._numbers = [name for name in kernels.parameters if name not in self._tensors]
        self._axes = {name: axis.values for name, axis in kernels.axes.items()}
        for name, declared in kernels.parameters.items():
            if isinstance(declared, TensorType) and declared.role != "In":
                raise UnsupportedError(f"{NAME}: a hook runs in both passes, so it may not write {name}; make it tn.In")
        own = self.__call__.__kwdefaults__ or {}
        if taken := [name for name in (*kernels.parameters, *kernels.axes) if name in own]:
            raise ArgumentError(f"{NAME}: a hook declares {taken[0]}, which the function has already; rename it")
        written[self._key] = kernels

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        softmax_scale: float | None = None,
        causal: bool = False,
        window_size: Sequence[int] = (-1, -1),
        softcap: float = 0.0,
        dropout_p: float = 0.0,
        block_mask: Any = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_k: Tensor | None = None,
        deterministic: bool = False,
        return_lse: bool = False,
        **for_hooks: Any,
    ) -> Any:
        """Attention of q (batch, seq_q, heads, d) over k and v, which may have fewer heads.

        A key must pass the built-in mask, the hooks and `block_mask`. That is torch's `BlockMask`, of which only the
        lists of blocks are read: `visible` takes the place of its `mask_mod`. With `cu_seqlens_q` and `cu_seqlens_k`
        the sequences lie end to end, as for `flash_attn_varlen_func`.
        """
        options = read_options(
            NAME,
            softmax_scale=softmax_scale,
            causal=causal,
            window_size=window_size,
            softcap=softcap,
            dropout_p=dropout_p,
        )
        q, k, v = autocast(q, k, v)
        check_alike(NAME, HALVES, q=q, k=k, v=v)
        tensors = checked(NAME, Tensors(q=q, k=k, v=v, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k))
        arguments = self._arguments(for_hooks)
        if block_mask is not None:
            arguments.update(self._tables(block_mask, tensors))
        out, lse = attend(NAME, tensors, options, self._key, arguments, bool(deterministic))
        return (out, lse) if return_lse else out

    def _arguments(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The hooks' arguments as the operator takes them. The kernel checks their dtypes and shapes."""
        arguments: dict[str, Any] = {}
        for name, value in given.items():
            if name in self._axes:
                if value not in self._axes[name]:
                    raise ArgumentError(f"{NAME}: {name} must be one of {self._axes[name]}, not {value!r}")
                arguments[name] = self._axes[name].index(value)
            elif name not in self._tensors and name not in self._numbers:
                known = ", ".join([*self._tensors, *self._numbers, *self._axes]) or "none"
                raise ArgumentTypeError(f"{NAME}: there is no argument {name}; those of the hooks are: {known}")
            elif isinstance(value, Tensor if name in self._tensors else (int, float)):
                arguments[name] = value
            elif value is not None:
                wanted = "a torch tensor" if name in self._tensors else "a Python number"
                raise ArgumentTypeError(f"{NAME}: {name} must be {wanted}, not {type(value).__name__}")
        return arguments

    def _tables(self, block_mask: Any, tensors: Tensors) -> Mapping[str, Tensor | int]:
        if tensors.has_lengths:
            raise UnsupportedError(f"{NAME}: block_mask cannot go with cu_seqlens; mask the documents by `visible`")
        batch, seq_q, heads, _ = tensors.q.shape
        scores = Scores(batch, heads, seq_q, tensors.k.shape[1])
        check_block_mask(NAME, block_mask, scores, tensors.q.device)
        if not fits_tiles(block_mask):
            raise UnsupportedError(f"{NAME}: BLOCK_SIZE must be a multiple of {BLOCK}, not {block_mask.BLOCK_SIZE}")
        if self._hooks["visible"] is None and getattr(block_mask.mask_mod, "__name__", "") != "noop_mask":
            raise ArgumentError(
                f"{NAME}: block_mask's mask_mod would be ignored; write it as `visible`, or call flex_attention"
            )
        return tables_of(block_mask, scores)

    def __reduce__(self) -> tuple[Any, ...]:
        """It is pickled as its hooks are, so a model that holds one can be saved or copied."""
        return _made_once, tuple(self._hooks.values())


@functools.cache
def _made_once(score: Hook, span: Hook, visible: Hook) -> CustomAttention:
    """So the layers of a model share their kernels."""
    return CustomAttention(score, span, visible)
