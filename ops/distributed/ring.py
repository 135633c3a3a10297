"""The ranks of a group as a ring, in which each sends to the next and receives from the one before."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, distributed


class Transfer(NamedTuple):
    """Tensors that are on their way round the ring."""

    requests: Sequence[distributed.Work]
    outgoing: Sequence[Tensor]  # held, so that their memory is not reused while it is being sent
    incoming: list[Tensor]

    def wait(self) -> list[Tensor]:
        """What the rank before sent. With NCCL it is torch's current stream that waits, and not the host."""
        for request in self.requests:
            request.wait()
        return self.incoming


class Ring:
    """`rank` and `size` count within the group."""

    def __init__(self, group: distributed.ProcessGroup) -> None:
        self.group = group
        self.rank = distributed.get_rank(group)
        self.size = distributed.get_world_size(group)

    def owner_in(self, step: int) -> int:
        """The rank whose tensors this one holds, after they have moved on so many times."""
        return (self.rank - step) % self.size

    def pass_on(self, *tensors: Tensor) -> Transfer:
        """Starts to send these to the next rank, and to receive their like from the one before.

        Call it before the work that is to hide it: NCCL first waits for all that is already on the current stream.
        """
        outgoing = [tensor.contiguous() for tensor in tensors]
        incoming = [torch.empty_like(tensor) for tensor in outgoing]
        following, preceding = (self.rank + 1) % self.size, (self.rank - 1) % self.size
        operations = []
        # gloo pairs a send with a receive by their tag, and NCCL by their order.
        for tag, (sent, received) in enumerate(zip(outgoing, incoming)):
            if sent.numel():
                send = distributed.P2POp(distributed.isend, sent, group=self.group, group_peer=following, tag=tag)
                receive = distributed.P2POp(
                    distributed.irecv, received, group=self.group, group_peer=preceding, tag=tag
                )
                operations += [send, receive]
        # They start as one batch. One at a time, every rank's send would wait in NCCL for a receive that is behind it.
        requests = distributed.batch_isend_irecv(operations) if operations else []
        return Transfer(requests=requests, outgoing=outgoing, incoming=incoming)
