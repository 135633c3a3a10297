"""A Llama with random weights, in plain torch, and the shape of SmolLM2-135M."""

import torch
from torch.nn import functional

CHANNELS, HEADS, KV_HEADS, HEAD_SIZE, HIDDEN = 576, 9, 3, 64, 1536
LAYER = {
    "q": (HEADS * HEAD_SIZE, CHANNELS),
    "k": (KV_HEADS * HEAD_SIZE, CHANNELS),
    "v": (KV_HEADS * HEAD_SIZE, CHANNELS),
    "out": (CHANNELS, HEADS * HEAD_SIZE),
    "gate": (HIDDEN, CHANNELS),
    "up": (HIDDEN, CHANNELS),
    "down": (CHANNELS, HIDDEN),
}


class Llama:
    def __init__(self, layers, vocabulary, device):
        """Each matrix keeps its input's size, so scores are near 1, and attention is far from an average."""

        def matrix(rows, columns):
            return (torch.randn(rows, columns, device=device) * columns**-0.5).bfloat16()

        self.embedding, self.head = matrix(vocabulary, CHANNELS), matrix(vocabulary, CHANNELS)
        self.layers = [{name: matrix(*shape) for name, shape in LAYER.items()} for _ in range(layers)]

    def logits(self, tokens, attend, dtype, cache):
        """For tokens that follow those in `cache`, which maps a layer's number to its keys and values."""

        def project(x, matrix):
            return functional.linear(x, matrix.to(dtype))

        first = cache[0][0].shape[1] if cache else 0
        x = self.embedding[tokens].to(dtype)[None] * CHANNELS**0.5
        for number, layer in enumerate(self.layers):
            q, k, v = (project(normed(x), layer[name]).unflatten(2, (-1, HEAD_SIZE)) for name in "qkv")
            q, k = turned(q, first), turned(k, first)
            if number in cache:
                k, v = (torch.cat(pair, dim=1) for pair in zip(cache[number], (k, v)))
            cache[number] = k, v
            x = x + project(attend(q, k, v).flatten(2), layer["out"])
            gate, up = (project(normed(x), layer[name]) for name in ("gate", "up"))
            x = x + project(functional.silu(gate) * up, layer["down"])
        return project(normed(x), self.head)[0]

    def generate(self, prompt, count, attend):
        """Greedily, in bfloat16. Returns the tokens that were fed in, and the logits after each."""
        fed, logits, cache = [prompt], [], {}
        for _ in range(count):
            logits.append(self.logits(fed[-1], attend, torch.bfloat16, cache))
            fed.append(logits[-1][-1:].argmax(-1))
        return torch.cat(fed[:-1]), torch.cat(logits)


def normed(x):
    return functional.rms_norm(x, [CHANNELS], eps=1e-5)


def turned(x, first):
    """Rotary embedding, for tokens whose positions start at `first`."""
    positions = first + torch.arange(x.shape[1], device=x.device)
    rates = 100_000 ** -(torch.arange(0, HEAD_SIZE, 2, device=x.device) / HEAD_SIZE)
    angles = (positions[:, None] * rates)[:, None]
    cos, sin, (low, high) = angles.cos(), angles.sin(), x.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(x.dtype)
