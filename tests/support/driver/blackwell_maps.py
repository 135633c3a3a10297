"""Bit 85 of a tensor map on Blackwell, which must be clear if less than 128 KB of memory lies behind the map.

A real driver sets it wrongly for some small tensors, and the card then faults now and then. The stand-in sets it for
every tensor, and faults every time. The simulator's own format uses that byte, so its value waits in the last one.
"""

from turnout.runtime.device import TENSOR_MAP_BYTES
from turnout.sim.machine import tensor_map

BYTE, MASK = 10, 0x20  # NVIDIA writes it as bit 21 of the second 64-bit word.
LEAST_BYTES = 131_072


def has_bit(encoded):
    return bool(encoded[BYTE] & MASK)


def from_driver(encoded):
    """What the driver gives for a map that the simulator encoded."""
    changed = bytearray(encoded)
    assert not changed[-1], "the simulator now uses a tensor map's last byte"
    changed[-1], changed[BYTE] = changed[BYTE], 0xFF
    return bytes(changed)


def for_simulator(parameter, card):
    """A launch's parameter as the simulator reads it. It fails where a card might fault."""
    if len(parameter) != TENSOR_MAP_BYTES:
        return parameter
    assert parameter[BYTE] | MASK == 0xFF, "a bit other than 85 was cleared"
    restored = bytearray(parameter)
    restored[BYTE], restored[-1] = restored[-1], 0
    restored = bytes(restored)
    if has_bit(parameter):
        address = tensor_map.decode(restored).address
        sizes = [span.size for span in card.spans([restored]) if span.address <= address < span.address + span.size]
        assert max(sizes, default=0) >= LEAST_BYTES, "a tensor map has bit 85 set, and under 128 KB behind it"
    return restored
