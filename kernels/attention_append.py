"""The launch that writes new keys and values into the cache, and turns them and the queries by rotary embedding."""

from math import nan
from typing import Any, NamedTuple

import turnout as tn
from turnout.kernels.attention_sequences import Cache, Sequences


class Rotary(NamedTuple):
    cos: tn.View
    sin: tn.View
    origins: tn.View
    interleaved: tn.Tile
    moves_queries: Any  # Otherwise all of a sequence's queries stand at its first new position.

    def copy(self, source: tn.View, target: tn.View, position: tn.Index | None, width: int) -> None:
        """One token's heads, eight at a time. With no tables nothing turns, and a position that they lack gives NaN."""
        lane, half = tn.indices(width)[0], self.cos.shape[1]
        for g in tn.loop(tn.cdiv(source.shape[0], 8)):
            tile = tn.load(heads := source.tiled(8, width)[g, 0])
            if position is not None:
                low, gap = tn.where(self.interleaved, lane % 2 == 0, lane < half), tn.where(self.interleaved, 1, half)
                angle = tn.where(self.interleaved, lane // 2, tn.where(low, lane, lane - half))
                cos, sin = (tn.load(table[position, angle], fill=nan).to(tn.f32) for table in (self.cos, self.sin))
                other = tn.load(heads[:, tn.where(low, lane + gap, lane - gap)])
                tile = tn.where(lane < 2 * half, (tile * cos + other * tn.where(low, -sin, sin)).to(tile.dtype), tile)
            tn.store(target.tiled(8, width)[g, 0], tile)


def append(fresh: Sequences, cache: Cache, queries: Sequences, rotary: Rotary, width: int, **moves: Any) -> None:
    """`moves` gives the source and the target of q, k and v. A work item takes one new token and one query."""
    counts = [tn.maximum(each.slots(), 1) for each in (fresh, queries)]
    for (item,) in tn.tiles(tn.maximum(fresh.rows * counts[0], queries.rows * counts[1]), schedule=tn.Schedule()):
        for each, count, names in zip((fresh, queries), counts, ("kv", "q")):
            b, n, span, exists = each.locate(item // count, item % count)
            with tn.when(exists):
                filled = cache.keys.span(b).last
                position = tn.load(rotary.origins[b], fill=filled) + n * (names == "kv" or rotary.moves_queries)
                for name, (source, target) in zip(names, map(moves.__getitem__, names)):
                    target = span.of(target)[n] if name == "q" else cache.place(target, cache.span(b), filled + n)
                    rotary.copy(span.of(source)[n], target, None if name == "v" else position, width)
