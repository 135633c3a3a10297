"""Faults are raised with a bare cause. Whoever knows the line, block and warp turns them into a `DeviceError`."""

from turnout.dsl.errors import DeviceError


class Fault(DeviceError):
    """Something that a kernel may not do, or that the simulator cannot run, as a clause with no location."""


def abbreviate(text: str, limit: int = 100) -> str:
    text = " ".join(text.split())
    return text if len(text) <= limit else f"{text[: limit - 30]} ... {text[-25:]}"
