"""The arguments that `turnout check` cannot make up for the backward passes: working memory of the right sizes."""

from turnout.kernels.common.check_inputs import Inputs, Random, for_chunk_scan
from turnout.kernels.mamba.chunk_backward.arguments import CHUNK, FEWEST_CHANNELS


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
