"""The backward kernel by itself, against autograd on a plain formula, on any device."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from oracles import relative_error, visible
from problems.gradients import gradients, randn

from turnout.kernels.attention.backward import attention_backward
from turnout.ops.attention.working_memory import working_memory
from turnout.tools.bench.dropout_mask import attention_dropout_mask


@dataclass
class Backward:
    """`change(scores, batch, head, query, key, *learned)` is the user's functions in torch, with -inf to hide a key."""

    lengths: tuple[int, int] = (150, 200)
    sizes: tuple[int, int] = (16, 16)
    batch: int = 1
    heads: tuple[int, int] = (2, 1)
    causal: bool = False
    cap: float = 0.0
    dropout_p: float = 0.0
    change: Callable | None = None
    learned: list = field(default_factory=list)
    dtype: torch.dtype = torch.bfloat16
    device: str = "cpu"

    def __post_init__(self):
        (seq_q, seq_k), (d, dv), (heads, kv_heads) = self.lengths, self.sizes, self.heads
        shapes = (seq_q, heads, d), (seq_k, kv_heads, d), (seq_k, kv_heads, dv), (seq_q, heads, dv)
        *self.inputs, self.dout = randn(*((self.batch, *each) for each in shapes), dtype=self.dtype, device=self.device)
        self.keywords = {"scale": d**-0.5, "cap": self.cap, "right": 0 if self.causal else -1}
        if self.dropout_p:
            drops = {"dropout_p": self.dropout_p, "rng": torch.tensor([7, 11], device=self.device)}
            self.keywords |= drops
            self.kept = torch.empty(self.batch, heads, seq_q, seq_k, dtype=torch.bool, device=self.device)
            attention_dropout_mask(self.kept, **drops)

    def plain(self, q, k, v, *learned):
        seq_q, seq_k = self.lengths
        q, k, v = (x.transpose(1, 2).repeat_interleave(self.heads[0] // x.shape[2], 1) for x in (q, k, v))
        scores = q @ k.mT * self.keywords["scale"]
        if self.cap:
            scores = self.cap * torch.tanh(scores / self.cap)
        if self.change:
            axes = (torch.arange(size, device=self.device) for size in scores.shape)
            batch, head, query, key = torch.meshgrid(*axes, indexing="ij")
            scores = self.change(scores, batch, head, query + seq_k - seq_q, key, *learned).to(q.dtype)
        scores = scores.masked_fill(~visible(seq_q, seq_k, self.causal, device=self.device), -math.inf)
        sees_nothing = scores.isneginf().all(-1, keepdim=True)
        weights = scores.masked_fill(sees_nothing, 0).softmax(-1) * ~sees_nothing
        if self.dropout_p:
            weights = weights * self.kept / (1 - self.dropout_p)
        return (weights @ v).transpose(1, 2), scores.logsumexp(-1)

    def saved(self):
        """The forward pass's output and log-sum-exp."""
        out, lse = self.plain(*(x.double() for x in (*self.inputs, *self.learned)))
        return out.to(self.dtype).contiguous(), lse.float()

    def run(self, kernel=attention_backward, memory=None, **keywords):
        """Gives dq, dk and dv. `memory` has options for the working memory, which starts as junk."""
        q, k, v = self.inputs
        working = working_memory(q, k, right=self.keywords["right"], value_size=v.shape[-1], **memory or {})
        for tensor in filter(torch.is_tensor, working.values()):
            tensor.fill_(-7)
        found = [torch.full_like(x, math.nan) for x in self.inputs]
        kernel(q, k, v, *self.saved(), self.dout, *found, **working | self.keywords | keywords)
        return found

    def check(self, found):
        """`found` ends with the gradients of what is learned. Each may have twice the error of torch's own."""
        inputs = [*self.inputs, *self.learned]
        torchs, exact = (gradients(self.plain, inputs, [self.dout], dtype) for dtype in (None, torch.float64))
        for number, (mine, theirs, want) in enumerate(zip(found, torchs, exact, strict=True)):
            assert relative_error(mine, want) <= 2 * relative_error(theirs, want), f"gradient {number}"
