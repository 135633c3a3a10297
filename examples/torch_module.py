"""Call Turnout from a torch module: the shipped matmul and attention, and a kernel of your own.

It runs on a card if there is one, and otherwise on the simulator: python torch_module.py
"""

import torch
from transpose import transpose

from turnout import ops


class Block(torch.nn.Module):
    """Causal self-attention over (tokens, width), whose result comes out channels first."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = torch.nn.Linear(width, 3 * width, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        tokens, width = x.shape
        q, k, v = ops.matmul(x, self.qkv.weight.T).view(1, tokens, 3, self.heads, -1).unbind(2)
        mixed = ops.flash_attn_func(q, k, v, causal=True).view(tokens, width)
        out = x.new_empty(width, tokens)
        transpose(mixed, out)
        return out

    def in_float64(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = (x.double() @ self.qkv.weight.double().T).view(len(x), 3, self.heads, -1).permute(1, 2, 0, 3)
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).mT.flatten(0, 1)


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    block = Block(width=256, heads=2).to(device, torch.bfloat16)
    x = torch.randn(200, 256, device=device, dtype=torch.bfloat16)
    got, want = block(x), block.in_float64(x)
    error = float((got - want).norm() / want.norm())
    print(f"matmul, attention and a transpose on {device}: relative error {error:.1e} against float64")
    if not error < 1e-2:
        raise SystemExit("that is more than bfloat16's rounding explains")


if __name__ == "__main__":
    main()
