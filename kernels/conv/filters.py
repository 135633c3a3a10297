"""The weights of some channels, and the sum that they make of a token and those before it."""

from collections.abc import Sequence

import turnout as tn
from turnout.kernels.conv.schedules import padded_width


class Filter:
    """For the channels of strip `i`. Every tile here has them as its last axis."""

    def __init__(self, weight: tn.View, bias: tn.View, i: tn.Index, channels: int) -> None:
        # A weight's rows are too short for wide loads. So neighbouring threads load neighbouring elements, and each
        # then takes its own channels from shared memory.
        width = int(weight.shape[1])
        loaded = tn.load(weight.tiled(channels, padded_width(width))[i, 0])
        weights = tn.var(tn.shared(loaded, name="shared_weights"))
        biases = tn.shared(tn.load(bias.tiled(channels)[i]).to(tn.f32), name="biases")
        self.taps = [tn.var(weights[:, width - 1 - lag].to(tn.f32)) for lag in range(width)]
        """`taps[lag]` multiplies the token that came `lag` before."""
        self.bias = tn.var(biases)

    def apply(self, tokens: Sequence[tn.Tile]) -> tn.Tile:
        """The output before its activation. `tokens[lag]` is the token that came `lag` before."""
        total = self.bias.copy()
        for tap, token in zip(self.taps, tokens, strict=True):
            total = total + tap * token
        return total
