"""Context-parallel attention, and the functions that shard a sequence for it. docs/distributed.md shows their use."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, distributed

from turnout.dsl.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from turnout.ops.attention.functions import flash_attn_func
from turnout.ops.attention.options import read_options, whole_number
from turnout.ops.attention.tensors import Tensors, checked
from turnout.ops.distributed.agreement import Facts, agreement, backends_of
from turnout.ops.distributed.passes import Options, RingAttention
from turnout.ops.distributed.ring import Ring
from turnout.ops.distributed.zigzag import shard_of, whole_of
from turnout.ops.library.operators import autocast, needs_gradients, refuse_learned_numbers
from turnout.ops.library.tensors import HALVES, check_alike
from turnout.runtime.autograd import refuse_tangents

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def _outside_graphs(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Keeps `torch.compile` from tracing a function, since it could move a transfer away from the work that hides it.

    `torch.compiler.disable` would do as a decorator, but it imports the compiler, which takes seconds.
    """

    @functools.wraps(function)
    def call(*args: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        run = torch.compiler.disable(function) if torch.compiler.is_compiling() else function  # type: ignore[no-untyped-call]
        return run(*args, **keywords)

    return call


@_outside_graphs
def context_parallel_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: distributed.ProcessGroup | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    softcap: float = 0.0,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    compare_ranks: bool = True,
) -> Any:
    """Attention over a sequence that is shared out among the ranks of `group`, by default all ranks.

    Every rank calls it with its own tokens, as `shard_sequence` gives them: q is (batch, tokens, heads, d), and k and v
    are (batch, tokens, kv_heads, d). It returns the output for those queries, and with `return_attn_probs` their
    log-sum-exp too. The options mean what they do in `flash_attn_func`. If one rank runs the backward pass, all must.

    The ranks first compare their arguments, so that all of them raise if any has made a mistake. `compare_ranks=False`,
    on every rank, leaves that out.
    """
    name = "context_parallel_attention"
    group = _checked_group(name, group)
    checks = agreement(name, group, q) if compare_ranks else contextlib.nullcontext(Facts())
    with checks as facts:
        q, k, v = autocast(q, k, v)
        _check_shards(name, q, k, v, causal=bool(causal), group=group)
        numbers = {"softmax_scale": softmax_scale, "softcap": softcap}
        refuse_learned_numbers(name, list(enumerate(numbers)), (), numbers)
        read = read_options(name, softmax_scale=softmax_scale, causal=causal, softcap=softcap, sm_margin=sm_margin)
        options = Options(
            causal=bool(causal), scale=read.scale, cap=read.cap, margin=read.margin, deterministic=bool(deterministic)
        )
        facts |= _facts_about(q=q, k=k, v=v)
        facts |= {"causal": str(options.causal), "softmax_scale": str(options.scale), "softcap": str(options.cap)}
        facts["whether the call needs a gradient"] = str(needs_gradients([q, k, v]))
    ring = Ring(group)
    if ring.size == 1:
        return flash_attn_func(
            q,
            k,
            v,
            softmax_scale=softmax_scale,
            causal=causal,
            softcap=softcap,
            deterministic=deterministic,
            sm_margin=sm_margin,
            return_attn_probs=return_attn_probs,
        )
    out, lse = RingAttention.apply(q, k, v, ring, options)  # type: ignore[no-untyped-call]
    return (out, lse) if return_attn_probs else out


def shard_sequence(x: Tensor, dim: int = 1, *, group: distributed.ProcessGroup | None = None) -> Tensor:
    """This rank's tokens of a whole sequence, which runs along `dim`: one early chunk and one late chunk.

    The length must be a multiple of twice the number of ranks. Nothing is sent, so each rank needs the whole of `x`.
    Shard the positions and the labels in the same way as the tokens.
    """
    name = "shard_sequence"
    ring = Ring(_checked_group(name, group))
    dim = _checked_dim(name, x, dim)
    if x.shape[dim] % (2 * ring.size):
        raise ArgumentError(
            f"{name}: each of {ring.size} ranks takes two equal chunks, so the sequence must be a multiple of "
            f"{2 * ring.size} long, but x has {x.shape[dim]} along dimension {dim}; pad it"
        )
    return shard_of(x, dim, rank=ring.rank, ranks=ring.size)


@_outside_graphs
def unshard_sequence(x: Tensor, dim: int = 1, *, group: distributed.ProcessGroup | None = None) -> Tensor:
    """The whole sequence on every rank, from each rank's shard. It undoes `shard_sequence`, and all ranks must call it.

    A shard's gradient is its own part of the whole's gradient, which is right if all ranks compute the same loss.
    """
    name = "unshard_sequence"
    group = _checked_group(name, group)
    with agreement(name, group, x) as facts:
        dim = _checked_dim(name, x, dim)
        _check_two_chunks(name, "x", x.shape[dim])
        _check_can_move(name, group, x=x)
        facts |= _facts_about(x=x) | {"dim": str(dim)}
    whole: Tensor = _Unshard.apply(x, dim, Ring(group))  # type: ignore[no-untyped-call]
    return whole


class _Unshard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, dim: int, ring: Ring) -> Tensor:
        ctx.dim, ctx.ring = dim, ring
        shards = shard.new_empty((ring.size, *shard.shape))
        shards[ring.rank] = shard
        if shard.numel():
            as_bytes = list(shards.flatten(1).view(torch.uint8))  # Every backend moves these, and not every dtype.
            distributed.all_gather(as_bytes, as_bytes[ring.rank].clone(), group=ring.group)
        return whole_of(list(shards), dim)

    @staticmethod
    def backward(ctx: Any, dwhole: Tensor) -> tuple[Tensor | None, ...]:
        return shard_of(dwhole, ctx.dim, rank=ctx.ring.rank, ranks=ctx.ring.size), None, None


def _checked_group(function: str, group: object) -> distributed.ProcessGroup:
    if not distributed.is_initialized():
        raise ArgumentError(f"{function}: there is no process group; call torch.distributed.init_process_group first")
    if group is None:
        group = distributed.group.WORLD
    if not isinstance(group, distributed.ProcessGroup):
        raise ArgumentTypeError(
            f"{function}: group must be a process group that this rank is in, such as a device mesh's get_group(), "
            f"not {group!r}"
        )
    return group


def _checked_dim(function: str, x: object, dim: object) -> int:
    """The dimension of `x`, counted from 0."""
    if not isinstance(x, Tensor):
        raise ArgumentTypeError(f"{function}: x must be a torch tensor, not {type(x).__name__}")
    number = whole_number(function, "dim", dim, least=-torch.inf)
    if not -x.dim() <= number < x.dim():
        raise ArgumentError(f"{function}: dim is {number}, but x has shape {tuple(x.shape)}")
    return number % x.dim()


def _check_shards(
    function: str, q: Tensor, k: Tensor, v: Tensor, *, causal: bool, group: distributed.ProcessGroup
) -> None:
    check_alike(function, HALVES, q=q, k=k, v=v)
    _check_can_move(function, group, q=q, k=k, v=v)
    shapes = f"q is {tuple(q.shape)}, k {tuple(k.shape)} and v {tuple(v.shape)}"
    if not q.dim() == k.dim() == v.dim() == 4:
        raise ArgumentError(f"{function}: each must have the shape (batch, tokens, heads, head size), but {shapes}")
    checked(function, Tensors(q=q, k=k, v=v))
    if causal:
        if q.shape[1] != k.shape[1]:
            raise ArgumentError(f"{function}: causal attention needs as many keys as queries, but {shapes}")
        _check_two_chunks(function, "q", q.shape[1])


def _check_two_chunks(function: str, name: str, tokens: int) -> None:
    if tokens % 2:
        raise ArgumentError(
            f"{function}: a shard is two equal chunks, as shard_sequence makes it, but {name} has {tokens} tokens"
        )


def _check_can_move(function: str, group: distributed.ProcessGroup, **tensors: Tensor) -> None:
    """They must be plain tensors, on a device whose memory the group can send."""
    refuse_tangents(function, list(tensors.values()))
    backends = backends_of(group)
    for name, tensor in tensors.items():
        if hasattr(tensor, "placements"):
            raise UnsupportedError(f"{function}: {name} is a DTensor; pass this rank's own part, {name}.to_local()")
        backend = backends.get(tensor.device.type)
        if backend is None or (backend == "gloo" and tensor.is_cuda):
            raise ArgumentError(
                f"{function}: {name} is on {tensor.device}, and the group's backend ({distributed.get_backend(group)}) "
                "cannot send it; use nccl for CUDA tensors, and gloo for CPU tensors"
            )


def _facts_about(**tensors: Tensor) -> Facts:
    facts = {}
    for name, tensor in tensors.items():
        facts[f"the shape of {name}"] = str(tuple(tensor.shape))
        facts[f"the dtype of {name}"] = str(tensor.dtype)
        facts[f"the device type of {name}"] = tensor.device.type
    return facts
