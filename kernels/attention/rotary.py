"""Rotary embedding, which turns pairs of a head's channels by angles that follow from the token's position.

Pair n is turned by angle n of the tables. Channels past the last pair stay as they are. With 3 angles and 8 channels:

    channel        0 1 2 3 4 5 6 7
    interleaved    0 0 1 1 2 2 . .
    in halves      0 1 2 0 1 2 . .
"""

from math import nan
from typing import Annotated

import turnout as tn
from turnout.kernels.attention.arguments import ANY_STRIDES, PerSequence, refuse_unless
from turnout.kernels.attention.axes import DTYPE

Angles = Annotated[tn.In, DTYPE, "positions", "half", ANY_STRIDES]


class Rotary(tn.ArgumentGroup):
    cos: Angles = tn.absent
    sin: Angles = tn.absent
    rotary_at: PerSequence = tn.absent  # the position of each sequence's first new token, if that is not its slot
    interleaved: tn.boolean = True

    def check(self, head_size: tn.Index) -> None:
        tn.require(tn.given(self.cos) == tn.given(self.sin), "cos and sin go together")
        tn.require(
            2 * self.cos.shape[1] <= head_size, "cos and sin may have at most half as many columns as a head has"
        )
        refuse_unless(tn.given(self.cos), "it needs cos and sin", rotary_at=self.rotary_at)

    def first_position(self, batch: tn.Index, first_slot: tn.Index) -> tn.Tile:
        """The position of a sequence's first new token."""
        return tn.load(self.rotary_at[batch], fill=first_slot)

    def load_turned(self, heads: tn.View, position: tn.Index) -> tn.Tile:
        """Loads a tile of one token's (heads, channels), and turns it.

        With no tables nothing turns, and a position that they lack gives NaN.
        """
        channel = tn.indices(heads.shape[1])[0]
        pairs = self.cos.shape[1]
        tile = tn.load(heads)
        is_first_of_pair: tn.Tile = tn.where(self.interleaved, channel % 2 == 0, channel < pairs)
        gap = tn.where(self.interleaved, 1, pairs)
        pair = tn.where(self.interleaved, channel // 2, tn.where(is_first_of_pair, channel, channel - pairs))
        cos = tn.load(self.cos[position, pair], fill=nan).to(tn.f32)
        sin = tn.load(self.sin[position, pair], fill=nan).to(tn.f32)
        partner = tn.load(heads[:, tn.where(is_first_of_pair, channel + gap, channel - gap)])
        turned = (tile * cos + partner * tn.where(is_first_of_pair, -sin, sin)).to(tile.dtype)
        return tn.where(channel < 2 * pairs, turned, tile)
