"""The arguments that `turnout check` cannot make up for the backward passes: working memory of the right sizes."""

from turnout.kernels.common.check_inputs import Inputs, Random, for_chunk_scan, for_selective_scan
from turnout.kernels.mamba.chunk_backward.arguments import CHUNK, FEWEST_CHANNELS

SELECTIVE_CHUNK = 256  # the tokens between two cuts of `selective_scan_backward`


def for_chunk_scan_backward(
    random: Random, batch: int, time: int, heads: int, p: int, packed: bool, gated: bool
) -> Inputs:
    forward = for_chunk_scan(random, batch, time, heads, packed)
    inputs = {name: forward[name] for name in ("A", "least", "most", "starts", "seq_idx", "cu_seqlens")}
    inputs |= {"sequences": 3} if packed else {"dends": None}
    slots = -(-time // CHUNK) + 3 * packed
    inputs |= {
        "slots": slots,
        "chunks": batch * slots,
        "parts": -(-p // FEWEST_CHANNELS),
        "initial": ...,
        "scales": ...,
    }
    inputs |= dict.fromkeys(("z", "y", "dy", "dz"), ... if gated else None)
    return inputs | dict.fromkeys(("dB_shares", "dC_shares"), ... if random.integers(2) else None)


def for_selective_scan_backward(random: Random, batch: int, channels: int, time: int, by_channel: bool) -> Inputs:
    inputs = for_selective_scan(random, batch, channels, time)
    cuts = max(-(-time // SELECTIVE_CHUNK) - 1, 0)
    inputs |= {"cuts": cuts, "starts": ... if cuts else None, "dB": ..., "dC": ...}
    inputs |= dict.fromkeys(("z", "dz"), ... if random.integers(2) else None)
    inputs |= dict.fromkeys(("db_room", "dc_room"), time + -time % 4)
    inputs |= {"b_groups": 1, "db_groups": 1} | dict.fromkeys(("c_groups", "dc_groups"), channels if by_channel else 1)
    return inputs if by_channel else inputs | {"dB_constant": None, "dC_constant": None}
