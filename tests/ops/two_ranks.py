"""One of two gloo processes: `python two_ranks.py RANK FILE`. It checks DTensor attention, then the ring example."""

import runpy
import sys
from pathlib import Path

import torch
from torch import distributed
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

from turnout import ops

distributed.init_process_group("gloo", f"file://{sys.argv[2]}", rank=int(sys.argv[1]), world_size=2)
mesh = init_device_mesh("cpu", (2,))
torch.manual_seed(0)

for placed, kv_heads, stays in [(Shard(0), 2, True), (Shard(2), 2, True), (Shard(2), 3, False), (Shard(1), 2, False)]:
    whole = [torch.randn(2, 10, heads, 16).half().requires_grad_() for heads in (6, kv_heads, kv_heads)]
    parts = [distribute_tensor(x.detach(), mesh, [placed]).requires_grad_() for x in whole]
    got, want = (ops.flash_attn_func(*inputs, causal=True) for inputs in (parts, whole))
    assert (got.placements == (placed,)) == stays, (placed, kv_heads, got.placements)
    for out in (got.redistribute(mesh, [Replicate()]).to_local(), want):
        out.square().sum().backward()
    torch.testing.assert_close(
        [x.full_tensor() for x in (got, *(x.grad for x in parts))], [want, *(x.grad for x in whole)]
    )

runpy.run_path(str(Path(__file__).parents[2] / "examples/ring_attention.py"))["check"](torch.device("cpu"))
distributed.destroy_process_group()
