"""Flash attention's forward pass: each tile of queries walks the blocks of keys that it sees, with an online softmax.

`examples/flash_attention.py` is the same algorithm with none of the options. Here each has a file:

    every call                                          only some calls
    grid.py      work items, and tiles of queries       scores.py   FP8's descales and the soft cap
    masks.py     which keys a query sees                hooks.py    the user's score function and mask
    blocks.py    which blocks a tile walks              paging.py   a cache in pages
    keys.py      where the keys and values lie          append.py   new tokens for a cache, with rotary.py
    softmax.py   the online softmax                     split.py    keys in parts, with split_table.py and combine.py
                                                        dropout.py  which weights are dropped
                                                        sparsity.py a block mask's lists of blocks

`axes.py` says which variant a call takes, and `schedules.py` how each card runs it.
"""

from functools import partial
from typing import Annotated

import turnout as tn
from turnout.kernels.attention.append import NewTokens, append
from turnout.kernels.attention.arguments import Lengths, check_cap, check_heads, check_value_size, refuse_unless
from turnout.kernels.attention.axes import DEFAULT_VARIANTS, DTYPE, OUT_DTYPE, V_STRIDES, Variant
from turnout.kernels.attention.blocks import Blocks
from turnout.kernels.attention.check_inputs import for_forward
from turnout.kernels.attention.combine import combine
from turnout.kernels.attention.dropout import Dropout
from turnout.kernels.attention.grid import Grid, QueryTile, heads_in_l2
from turnout.kernels.attention.hooks import Hooks
from turnout.kernels.attention.keys import Cache, KeyValues
from turnout.kernels.attention.masks import Mask, Window
from turnout.kernels.attention.paging import PagedKeyValues
from turnout.kernels.attention.schedules import Plan, schedule
from turnout.kernels.attention.scores import Descales, Scoring
from turnout.kernels.attention.softmax import OnlineSoftmax, Totals, check_softmax
from turnout.kernels.attention.sparsity import BlockMask, ListedBlocks, Lists
from turnout.kernels.attention.split import SplitGrid, Splits, share_of
from turnout.kernels.common.sequence_gaps import fill_gaps
from turnout.kernels.common.sequences import Span


@tn.kernel(schedule=schedule, default_variants=DEFAULT_VARIANTS, check_inputs=for_forward)
def attention(
    plan: Plan,
    q: Annotated[tn.In, DTYPE, "rows", "seq_q", "heads", "d"],
    # These two are written only where new tokens are appended to a cache.
    k: Annotated[tn.InOut, DTYPE, "k_rows", "seq_k", "kv_heads", "d"],
    v: Annotated[tn.InOut, DTYPE, "k_rows", "seq_k", "kv_heads", "dv", V_STRIDES],
    out: Annotated[tn.Out, OUT_DTYPE, "rows", "seq_q", "heads", "dv"],
    lse: Annotated[tn.Out, tn.f32, "rows", "heads", "seq_q", tn.Strides(align=4)],
    scale: tn.f32,
    window: Window,
    cap: tn.f32 = 0.0,
    sm_margin: tn.i32 = 0,
    *,
    lengths: Lengths,
    cache: Cache,
    new: NewTokens,
    descales: Descales,
    rotated_q: Annotated[tn.InOut, DTYPE, "rows", "seq_q", "heads", "d"] = tn.absent,
    splits: Splits,
    qv: Annotated[tn.In, DTYPE, "rows", "seq_q", "heads", "dv"] = tn.absent,
    block_mask: BlockMask,
    variant: Variant,
    hooks: Hooks,
    drops: Dropout,
) -> None:
    """out = softmax(scale * q @ k.T) @ v, with each row's log-sum-exp. docs/attention.md describes the arguments."""
    block_m, block_n = plan.tile
    rows, seq_q, heads, _ = q.shape
    queries = lengths.of_queries(rows, seq_q, variant.varlen)
    lse_by_token = lse.permute(0, 2, 1)

    check_heads(q, k, variant.head_dim)
    check_value_size(v, variant.head_dim, variant.v_head_dim)
    refuse_unless(variant.has_qv, "it needs has_qv=True", qv=qv)
    window.check(variant.mask)
    check_cap(cap, variant.softcap)
    check_softmax(scale, plan.slack, q.dtype)
    splits.check(bool(variant.split), queries.number)
    kv = _key_values(k, v, lengths, cache, new, variant)
    lengths.check(queries, kv.sequences, variant.varlen)
    kv.check(queries.number, block_n)
    descales.check(q.dtype, queries.number)
    new.check(queries.number, variant.append_kv)
    drops.check()
    block_mask.refuse_unless_sparse(variant.sparse)
    lists = block_mask.of_keys(seq_q, k.shape[1], block_m, block_n) if variant.sparse else None
    if lists:
        lists.check("kv", rows, heads)

    if variant.append_kv:
        append(new, kv, queries, q, rotated_q, is_masked=window.has_a_bound(variant.mask))

    unsplit = Grid(queries, heads, k.shape[2], block_m, variant)
    split = None
    if variant.split:
        blocks_of = partial(_blocks_of_last_tile, plan, unsplit, kv, window, variant)
        split = SplitGrid(unsplit, splits, blocks_of, block_n, variant.varlen)
        if split.table:
            split.table.write()

    grid = split or unsplit
    interleave = heads_in_l2(plan.l2_share, kv.sequences, unsplit, variant)
    common_scoring = Scoring.of(scale, cap if variant.softcap else None, hooks.score, q.dtype)
    odds = drops.odds()
    for coordinates in tn.tiles(*grid.extents, interleave=interleave, spare=sm_margin):
        tile = grid.tile_at(*coordinates)
        with tn.when(tile.exists):
            k_span = kv.span(tile.batch)
            mask = hooks.narrow(_mask_of(tile, k_span, window, variant), tile.batch)
            scoring = common_scoring.for_tile(tile, descales)
            blocks = _blocks_to_walk(plan, tile, mask, lists, variant)

            # The host cannot read tables or call hooks. So those are checked here, and a mistake makes its rows NaN.
            is_valid = kv.is_valid(tile.batch) & kv.has_keys(k_span, mask.reach(blocks))
            is_valid = is_valid & hooks.blocks_suit_rows(mask, block_n) & scoring.is_valid()

            draws = odds.draws(tile.batch) if odds else None

            # The main loop. Its stages have names, so that a schedule can reorder and overlap them.
            softmax = OnlineSoftmax(block_m, scoring.rates, plan.slack, is_valid)
            acc = tn.var(tn.zeros((block_m, variant.value_dim)))
            enters_loop = blocks.has_any if plan.skips_empty else True  # A tile may see no key at all.
            with tn.when(enters_loop):
                query = tn.load(tile.of(rotated_q if variant.append_kv else q, variant.head_dim), name="q")
                if variant.has_qv:
                    value_query = tn.load(tile.of(qv, variant.value_dim))
                for block in blocks.last_first():
                    with tn.stage("scores"):
                        scores = tn.var(query @ tn.load(kv.keys(k_span, tile.kv_head, block)).T)
                        if variant.has_qv:  # The values serve both products, so they are loaded only here.
                            values = tn.load(kv.values(k_span, tile.kv_head, block))
                            scores += value_query @ values.T
                    with tn.stage("peak"):
                        if scoring.changes_products:
                            scores.set(scoring.apply(scores, tile, mask, block))
                        hooks.hide(scores, tile, mask, block)
                        # The other blocks run in a loop with no mask. Listed ones come in any order, so they branch.
                        with tn.when(block.needs_mask, split=not variant.sparse):
                            scores.set(mask.apply(scores, block.first_key))
                        new_max, correction = softmax.raise_max(scores)
                    with tn.stage("weights"):
                        weights = softmax.weights(scores, new_max)
                        if draws:  # after the row's sum, which counts the dropped weights too
                            weights = draws.dropped_in(tile, weights, block.first_key, plan.warps[1])
                    with tn.stage("narrow"):
                        narrow_weights = weights.to(v.dtype)
                    with tn.stage("rescale"):
                        acc *= correction
                    with tn.stage("output"):
                        if not variant.has_qv:
                            values = tn.load(kv.values(k_span, tile.kv_head, block))
                        acc += narrow_weights @ values

            totals = softmax.finish()
            gain = scoring.v_descale * odds.scale if odds else scoring.v_descale
            if split:
                is_merged = split.is_merged(tile.parts)
                with tn.when(is_merged):
                    _store(tile, acc, totals, gain, splits.parts[tile.part], splits.part_lse[tile.part])
                with tn.when(~is_merged):
                    _store(tile, acc, totals, gain, out, lse_by_token)
            else:
                _store(tile, acc, totals, gain, out, lse_by_token)

    if split:
        combine(queries, splits.parts, splits.part_lse, out, lse_by_token, split.parts_to_merge)
    other_sides = [kv.sequences, kv.appended] if kv.appended else [kv.sequences]
    fill_gaps([(queries, out), (queries, lse_by_token)], also_check=other_sides)


def _key_values(k: tn.View, v: tn.View, lengths: Lengths, cache: Cache, new: NewTokens, variant: Variant) -> KeyValues:
    """Where this variant finds each sequence's keys and values."""
    k_rows, capacity, _, _ = k.shape
    if variant.paged_kv:
        capacity = capacity * cache.pages.shape[1]  # A row of `k` is a page, and a sequence may have this many.
    kind = PagedKeyValues if variant.paged_kv else KeyValues
    return kind(
        k=k,
        v=v,
        sequences=lengths.of_keys(k_rows, capacity, variant.varlen),
        appended=new.sequences() if variant.append_kv else None,
        cache=cache,
        variant=variant,
    )


def _mask_of(tile: QueryTile, k_span: Span, window: Window, variant: Variant) -> Mask:
    return Mask(
        kind=variant.mask,
        window=window,
        seq_q=tile.span.length,
        seq_k=k_span.length,
        first_row=tile.first_row,
        rows=tile.rows,
        pack=tile.pack,
    )


def _blocks_of_last_tile(
    plan: Plan, grid: Grid, kv: KeyValues, window: Window, variant: Variant, batch: tn.Index
) -> tn.Index:
    """How many blocks a sequence's last queries see. `batch` may be a tile of sequences."""
    mask = Mask(
        kind=variant.mask,
        window=window,
        seq_q=grid.queries.span(batch).length,
        seq_k=kv.span(batch).length,
        first_row=tn.maximum(grid.rows_of(batch) - grid.rows, 0),
        rows=grid.rows,
        pack=grid.pack,
    )
    blocks = mask.blocks(plan.tile[1])
    return tn.maximum(blocks.stop - blocks.start, 0)


def _blocks_to_walk(plan: Plan, tile: QueryTile, mask: Mask, lists: Lists | None, variant: Variant) -> Blocks:
    """The tile's share of the blocks that it sees. If that is none, it skips the loop or walks one block of zeros."""
    blocks = mask.blocks(plan.tile[1])
    if lists:
        blocks = ListedBlocks.of(lists.of_tile(tile.batch, tile.head, tile.number), blocks)
    if variant.split:
        blocks = share_of(blocks, tile)
    # With no mask and no split, only a sequence with no keys has no block, and its block 0 is past its end already.
    if not plan.skips_empty and (variant.split or not mask.hides_nothing):
        blocks = blocks.or_one_past(mask.seq_k)
    return blocks


def _store(tile: QueryTile, acc: tn.Tile, totals: Totals, gain: tn.Tile | float, out: tn.View, lse: tn.View) -> None:
    tn.store(tile.of(lse), totals.lse[:, 0])
    normaliser = totals.normaliser(gain)
    tn.store(tile.of(out, acc.shape[1]), (acc * normaliser).to(out.dtype))
