"""Trains one small transformer twice, with Turnout's functions and with torch's, and prints both losses.

With no GPU, `TURNOUT_BACKEND=reference python train_transformer.py` takes seconds, and the simulator some minutes.
"""

import copy
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from turnout import ops

WORDS, WIDTH, HEADS, LENGTH, STEPS = 32, 128, 2, 32, 12
TORCH = SimpleNamespace(
    matmul=torch.matmul,
    rms_norm=lambda x, weight: functional.rms_norm(x, weight.shape, weight, 1e-6),
    scaled_dot_product_attention=functional.scaled_dot_product_attention,
)


def weights(rows: int, columns: int) -> nn.Parameter:
    return nn.Parameter(torch.randn(rows, columns) / rows**0.5)


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.gains, self.qkv, self.mix = (
            nn.Parameter(torch.ones(3, WIDTH)),
            weights(WIDTH, 3 * WIDTH),
            weights(WIDTH, WIDTH),
        )
        self.up, self.down, self.head = weights(WIDTH, 2 * WIDTH), weights(2 * WIDTH, WIDTH), weights(WIDTH, WORDS)

    def forward(self, tokens: torch.Tensor, f: Any) -> torch.Tensor:
        x = self.words(tokens) + self.places
        q, k, v = f.matmul(f.rms_norm(x, self.gains[0]), self.qkv).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + f.matmul(f.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2), self.mix)
        x = x + f.matmul(functional.gelu(f.matmul(f.rms_norm(x, self.gains[1]), self.up)), self.down)
        return f.matmul(f.rms_norm(x, self.gains[2]), self.head)


def train(model: Transformer, functions: Any, batches: torch.Tensor) -> list[float]:
    optimiser, losses = torch.optim.Adam(model.parameters(), lr=3e-3), []
    for tokens in batches:
        with torch.autocast(tokens.device.type, torch.bfloat16):
            loss = functional.cross_entropy(model(tokens[:, :-1], functions).flatten(0, 1), tokens[:, 1:].flatten())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    first, stride = torch.randint(WORDS, (STEPS, 4, 1)), torch.randint(1, 3, (STEPS, 4, 1))
    batches, model = ((first + stride * torch.arange(LENGTH + 1)) % WORDS).to(device), Transformer().to(device)
    for step, (ours, theirs) in enumerate(zip(*(train(copy.deepcopy(model), f, batches) for f in (ops, TORCH)))):
        print(f"step {step}: loss {ours:.3f} with Turnout, {theirs:.3f} with torch")


if __name__ == "__main__":
    main()
