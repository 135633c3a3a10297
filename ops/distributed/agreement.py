"""Lets the ranks of a group compare their arguments before any tensor moves.

A rank that raised by itself would leave the others waiting for it, and so would one that sent a tensor of another size.
So each rank first tells all the others what it was given, or what was wrong with that, in a message of a fixed size.
"""

import contextlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, distributed

from turnout.dsl.errors import ArgumentError

MESSAGE_BYTES = 2048
LONGEST_FAULT = 600  # in bytes of UTF-8. JSON spells a byte in three at most, once the unprintable ones are gone.

Facts = dict[str, str]
"""What all ranks must have in common, by the name that an error gives it."""


@contextlib.contextmanager
def agreement(function: str, group: distributed.ProcessGroup, tensor: object) -> Iterator[Facts]:
    """The block checks this rank's arguments, and notes facts about them. Then every rank raises, or none does.

    `tensor` is an argument that tells which card this rank uses, if it is a tensor at all.
    """
    facts = {"the function": function}
    try:
        yield facts
    except Exception as error:
        _exchange({"fault": _shortened(str(error).removeprefix(f"{function}: "))}, group, tensor)
        raise
    _check_alike(function, _exchange(facts, group, tensor))


def backends_of(group: distributed.ProcessGroup) -> dict[str, str]:
    """By the type of device whose tensors each moves, as in {"cpu": "gloo", "cuda": "nccl"}."""
    pairs = (pair.split(":") for pair in distributed.get_backend_config(group).split(","))
    return dict(pairs)


def _shortened(fault: str) -> str:
    printable = "".join(letter if letter.isprintable() else " " for letter in fault)
    return printable.encode()[:LONGEST_FAULT].decode(errors="ignore")


def _exchange(facts: Facts, group: distributed.ProcessGroup, tensor: object) -> list[Facts]:
    """Every rank's facts, in the order of the ranks."""
    ranks = distributed.get_world_size(group)
    if ranks == 1:
        return [facts]
    text = json.dumps(facts).encode().ljust(MESSAGE_BYTES)
    device = _device_for_messages(group, tensor)
    with _beside_other_work(device):
        message = torch.frombuffer(bytearray(text), dtype=torch.uint8).to(device)
        messages = message.new_empty((ranks, MESSAGE_BYTES))
        distributed.all_gather(list(messages), message, group=group)
        return [json.loads(row.tobytes()) for row in messages.cpu().numpy()]


def _device_for_messages(group: distributed.ProcessGroup, tensor: object) -> torch.device:
    """The CPU if the group can use it, since then nothing waits for a card."""
    if "cpu" in backends_of(group):
        return torch.device("cpu")
    if group.bound_device_id is not None:
        return group.bound_device_id
    if isinstance(tensor, Tensor) and tensor.is_cuda:
        return tensor.device
    return torch.device("cuda", torch.cuda.current_device())


def _beside_other_work(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """On a card, another stream than the current one, so that the host need not wait for all that is queued there."""
    if device.type == "cpu":
        return contextlib.nullcontext()
    if device not in _message_streams:
        _message_streams[device] = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
    return torch.cuda.stream(_message_streams[device])


_message_streams: dict[torch.device, torch.cuda.Stream] = {}


def _check_alike(function: str, all_facts: Sequence[Facts]) -> None:
    for rank, facts in enumerate(all_facts):
        if "fault" in facts:
            raise ArgumentError(f"{function}: rank {rank} refused its arguments: {facts['fault']}")
    for name, first in all_facts[0].items():
        for rank, facts in enumerate(all_facts):
            if facts[name] != first:
                raise ArgumentError(
                    f"{function}: the ranks must agree in {name}, but rank 0 has {first} and rank {rank} has "
                    f"{facts[name]}"
                )
