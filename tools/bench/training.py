"""Attention's backward pass, at the forward pass's sizes, beside torch's fused backends."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial

import torch

import turnout as tn
from turnout.ops.attention.working_memory import working_memory
from turnout.tools.bench.contenders import Contender, on_branch
from turnout.tools.bench.problems import Attention, at_attention_sizes
from turnout.tools.bench.scale import Scale


class Backward:
    """Its work is five matrix products, however many a contender takes."""

    tolerance = 6e-3
    forward_kind = Attention

    def __init__(self, d: int, causal: bool, length: int, scale: Scale) -> None:
        self.start_from(self.forward_kind(d, causal, length, scale), scale)

    def start_from(self, forward: Attention, scale: Scale) -> None:
        self.forward = forward
        self.work, self.dout = 2.5 * forward.work, scale.randn(*forward.q.shape)
        self.inputs = forward.q, forward.k, forward.v
        self.outputs = [scale.randn(*x.shape) for x in self.inputs]
        if scale.is_hollow:
            forward.lse.zero_()  # A large one would take a slower loop.
        else:
            for result, exact in zip(forward.outputs, forward.exact()):
                result.copy_(exact)

    def exact(self) -> list[torch.Tensor]:
        """A head at a time, by autograd."""
        results, (_, length, heads, _) = [x.double() for x in self.outputs], self.dout.shape
        hidden = torch.ones((length, length), dtype=torch.bool, device=self.dout.device).triu(1) & self.forward.causal
        for head in range(heads):
            q, k, v = (x[:, :, head].double().requires_grad_() for x in self.inputs)
            scores = self.forward.changed(q * self.forward.softmax_scale @ k.mT, head).masked_fill(hidden, -math.inf)
            out = self.forward.weights(scores, head) @ v
            for result, gradient in zip(results, torch.autograd.grad(out, (q, k, v), self.dout[:, :, head].double())):
                result[:, :, head] = gradient
        return results

    def ours(self, kernels: Mapping[str, tn.Kernel], branch: str) -> Contender:
        forward = self.forward
        arguments = (*self.inputs, *forward.outputs, self.dout, *self.outputs)
        keywords = working_memory(forward.q, forward.k, right=0 if forward.causal else -1)
        keywords |= {"scale": forward.softmax_scale, "mask": forward.mask, **forward.keywords}
        return on_branch(branch, partial(kernels[forward.backward_kernel], *arguments, **keywords))

    def peers(self, kernels: Mapping[str, tn.Kernel], branch: str) -> list[Contender]:
        q, k, v = (x.detach().requires_grad_() for x in self.inputs)

        def backward(peer: Contender) -> Contender:
            out = cache(peer.run)  # The forward pass runs once, in the check.
            peer = replace(peer, work=peer.work and self.work)  # One that cannot be checked states its work.
            return replace(peer, run=lambda: torch.autograd.grad(out(), (q, k, v), self.dout, retain_graph=True)[0])  # type: ignore[arg-type]

        return [backward(peer) for peer in self.forward.backends(q, k, v)]


backwards = partial(at_attention_sizes, Backward, (64, 128))
