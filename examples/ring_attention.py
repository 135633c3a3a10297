"""Causal attention over a sequence that is shared out among processes. Run it with `torchrun --nproc-per-node 2`.

Keys and values travel round the ring while each rank works on the ones that it holds. Partial results merge by their
log-sum-exp.
"""

import os

import torch
from torch import distributed

from turnout import ops


def ring_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """Each tensor is (batch, sequence, heads, head size), and rank r has part r of the sequence."""
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    held = torch.stack([k, v])
    outs, lses = [], []
    for step in range(ranks):
        coming, transfers = torch.empty_like(held), []
        if step < ranks - 1:
            send = distributed.P2POp(distributed.isend, held, (rank + 1) % ranks)
            receive = distributed.P2POp(distributed.irecv, coming, (rank - 1) % ranks)
            transfers = distributed.batch_isend_irecv([send, receive])
        if step <= rank:  # After that, the keys come from later in the sequence.
            out, lse = ops.flash_attn_func(q, *held, causal=step == 0, return_attn_probs=True)
            outs.append(out.float())
            lses.append(lse.transpose(1, 2))
        for transfer in transfers:
            transfer.wait()
        held = coming
    return ops.flash_attn_combine(torch.stack(outs), torch.stack(lses), out_dtype=q.dtype)[0]


def check(device: torch.device) -> None:
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    whole = torch.randn((3, 1, 96 * ranks, 2, 64), generator=torch.Generator().manual_seed(0)).half().to(device)
    exact = torch.nn.functional.scaled_dot_product_attention(*whole.double().transpose(2, 3), is_causal=True)
    out = ring_attention(*whole.chunk(ranks, dim=2)[rank])
    torch.testing.assert_close(out.double(), exact.transpose(1, 2).chunk(ranks, dim=1)[rank], atol=2e-3, rtol=0)
    print(f"rank {rank} of {ranks} matches attention over the whole sequence")


if __name__ == "__main__":
    on_cards = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    own = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_cards else torch.device("cpu")
    distributed.init_process_group("nccl" if on_cards else "gloo", device_id=own if on_cards else None)
    check(own)
    distributed.destroy_process_group()
