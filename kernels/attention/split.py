"""Split-KV, or flash decoding: several work items share one tile of queries, and each walks a part of the keys.

It keeps the card busy when there are few tiles, as in decoding. Each part writes an output and a log-sum-exp of its
own, and the launch in `combine.py` then merges them.
"""

from dataclasses import replace
from typing import Annotated

import turnout as tn
from turnout.kernels.attention.arguments import ANY_STRIDES
from turnout.kernels.attention.blocks import Blocks


class Splits(tn.ArgumentGroup):
    """Working memory for each part's results. Its first dimension says how many parts there are."""

    parts: Annotated[tn.InOut, tn.f32, "splits", "rows", "seq_q", "heads", "d"] = tn.absent
    part_lse: Annotated[tn.InOut, tn.f32, "splits", "rows", "seq_q", "heads", ANY_STRIDES] = tn.absent

    @property
    def count(self) -> tn.Index:
        return self.parts.shape[0]

    def check(self, split: bool) -> None:
        if split:
            tn.require(tn.given(self.parts) & tn.given(self.part_lse), "split needs parts and part_lse")

    def share_of(self, blocks: Blocks, part: tn.Index) -> Blocks:
        """One part's equal share of a tile's blocks. The last parts may have fewer, or none."""
        share = tn.cdiv(tn.maximum(blocks.stop - blocks.start, 0), self.count)
        start = blocks.start + part * share
        return replace(blocks, start=start, stop=tn.minimum(blocks.stop, start + share))
