"""Trains one layer of causal attention on a sequence that is shared out among processes.

Run it with `torchrun --nproc-per-node 2 examples/context_parallel.py`. It uses a card for each process if there are
enough of them, and otherwise the CPU.
"""

import os

import torch
from torch import distributed

from turnout import ops

TOKENS, HEADS, HEAD_SIZE = 96, 2, 64
WIDTH = HEADS * HEAD_SIZE


def loss_of(projection: torch.nn.Linear, x: torch.Tensor, attention) -> torch.Tensor:
    """These tokens' part of the loss. It divides by the length of the whole sequence, so the parts add up."""
    with torch.autocast(x.device.type, torch.bfloat16):
        q, k, v = projection(x).unflatten(2, (3, HEADS, HEAD_SIZE)).unbind(2)
        out = attention(q, k, v, causal=True)
    return (out.flatten(2).float() - x).square().sum() / TOKENS


def main(device: torch.device) -> None:
    torch.manual_seed(0)  # Every rank starts with the same weights and the same sequence.
    projection = torch.nn.Linear(WIDTH, 3 * WIDTH, bias=False).to(device)
    whole = torch.randn(1, TOKENS, WIDTH).to(device)

    loss = loss_of(projection, ops.shard_sequence(whole), ops.context_parallel_attention)
    (gradient,) = torch.autograd.grad(loss, projection.weight)
    distributed.all_reduce(gradient)  # Each rank has the part that its own tokens give.

    (alone,) = torch.autograd.grad(loss_of(projection, whole, ops.flash_attn_func), projection.weight)
    assert (gradient - alone).norm() < 0.01 * alone.norm()
    print(f"rank {distributed.get_rank()} has the gradient that one process finds for the whole sequence")


if __name__ == "__main__":
    on_cards = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    own = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_cards else torch.device("cpu")
    distributed.init_process_group("nccl" if on_cards else "gloo", device_id=own if on_cards else None)
    main(own)
    distributed.destroy_process_group()
