"""The launch that writes new keys and values into the cache, and turns them and the queries by rotary embedding."""

from math import nan
from typing import Any, NamedTuple

import turnout as tn
from turnout.kernels.attention.arguments import refuse_unless
from turnout.kernels.common.sequences import Cache, Sequences

OTHERS = 128  # how many other sequences are compared with at a time


class Rotary(NamedTuple):
    cos: tn.View
    sin: tn.View
    origins: tn.View
    interleaved: tn.Tile
    moves_queries: Any  # Otherwise all of a sequence's queries stand at its first new position.

    def check(self, d: tn.Index) -> None:
        tn.require(tn.given(self.cos) == tn.given(self.sin), "cos and sin go together")
        tn.require(2 * self.cos.shape[1] <= d, "cos and sin may have at most half as many columns as a head has")
        refuse_unless(tn.given(self.cos), "it needs cos and sin", rotary_at=self.origins)

    def copy(self, source: tn.View, target: tn.View, position: tn.Index | None, width: int, is_spoiled: Any) -> None:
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
            tn.store(target.tiled(8, width)[g, 0], tn.where(is_spoiled, nan, tile))


def append(fresh: Sequences, cache: Cache, queries: Sequences, rotary: Rotary, width: int, **moves: Any) -> None:
    """`moves` gives the source and the target of q, k and v. A work item takes one new token and one query."""
    (q, rotated_q), (new_k, k), (new_v, _) = moves["q"], moves["k"], moves["v"]
    tn.require(tn.given(cache.keys.used) & (tn.given(rotated_q) == tn.given(q)), "give used_k and rotated_q")
    tn.require(tn.given(new_k) == tn.given(new_v), "new_k and new_v go together")
    rotary.check(k.shape[3])
    counts = [tn.maximum(each.slots(), 1) for each in (fresh, queries)]
    for (item,) in tn.tiles(tn.maximum(fresh.rows * counts[0], queries.rows * counts[1]), schedule=tn.Schedule()):
        for each, count, names in zip((fresh, queries), counts, ("kv", "q")):
            b, n, span, exists = each.locate(item // count, item % count)
            with tn.when(exists):
                filled = cache.keys.span(b).last
                position = tn.load(rotary.origins[b], fill=filled) + n * (names == "kv" or rotary.moves_queries)
                # A query of NaN is how this launch tells the next that a sequence's new tokens were overwritten.
                is_spoiled = names == "q" and _shares_slots(cache, b, queries.number, k.shape[1])
                slot = tn.where(cache.keys.fits(b), filled + n, -1)  # A length that was cut says nothing of the place.
                for name, (source, target) in zip(names, map(moves.__getitem__, names)):
                    target = span.of(target)[n] if name == "q" else cache.place(target, cache.span(b), slot)
                    rotary.copy(span.of(source)[n], target, None if name == "v" else position, width, is_spoiled)


def _shares_slots(cache: Cache, b: tn.Index, batch: tn.Index, size: tn.Index) -> Any:
    """Whether another sequence appends to the same slots of the row, or the page, in which this one's tokens start.

    `size` is the length of a row or a page.
    """
    found = tn.var(0)
    with tn.when(tn.given(cache.rows) | bool(cache.paged)):  # Otherwise each has a row of its own.
        home, first, end = _first_run(cache, b, size)
        clashes = tn.var(tn.zeros(OTHERS, tn.i32))
        for piece in tn.loop(tn.cdiv(batch, OTHERS)):
            other = piece * OTHERS + tn.indices(OTHERS)[0]
            other_home, other_first, other_end = _first_run(cache, other, size)
            overlaps = (other_home == home) & (tn.maximum(first, other_first) < tn.minimum(end, other_end))
            clashes.set(tn.where(overlaps & (other != b) & (other < batch), 1, clashes))
        found.set(clashes.max(axis=0)[0])
    return found > 0


def _first_run(cache: Cache, b: tn.Index, size: tn.Index) -> tuple[Any, Any, Any]:
    """The row or the page that takes a sequence's first new token, and the slots there that its new tokens fill."""
    span, filled = cache.span(b), cache.keys.span(b).last
    if not cache.paged:
        return span.row, filled, span.last
    first = filled % size
    return tn.load(cache.pages[span.row, filled // size]), first, first + (span.last - filled)
