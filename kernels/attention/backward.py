"""Flash attention's backward pass. It works the weights out again from the log-sum-exps, a block at a time:

    weights = exp(scale * q @ k.T - lse)          dv = weights.T @ dout
    delta   = sum(out * dout) for each row        dk = scale * dscores.T @ q
    dscores = weights * (dout @ v.T - delta)      dq = scale * dscores @ k

Each launch is a function:

    1. `_prepare` works out each row's delta. With a user's `span`, `find_seers` finds the queries of each tile of keys.
       With a user's `score`, `recount` checks the rows whose scores are huge.
    2. `walk_queries` holds a tile of keys and walks the queries. It sums dk and dv in registers, and adds each step's
       part of dq to memory: five products in all. The additions have no fixed order, unless they take turns.
       For heads of 512, dk and dv do not fit the registers together, so it runs once for each.
    3. `QuerySum.finish` scales and rounds that sum. With no memory for it, `walk_keys` runs in its place, which sums
       dq in registers at the cost of two more products.
    4. `add_up_parts` finishes dk and dv, if several work items shared each tile of keys.
    5. `fill_gaps` zeroes the gradients of the tokens that are in no sequence.

Each walk's loop is compiled twice: a quick copy, and a careful one for the blocks at a mask's edge. A head with large
scores takes the careful copy throughout, since it also rounds each score as the forward pass did.
"""

from math import inf
from typing import Annotated

import turnout as tn
from turnout.kernels.attention.arguments import (
    ANY_STRIDES,
    F32_MAX,
    Lengths,
    check_cap,
    check_entries,
    check_heads,
    check_value_size,
    refuse_unless,
)
from turnout.kernels.attention.backward_arguments import DEFAULT_VARIANTS, Q_SHAPE, Gradients, LikeLse, Saved, Variant
from turnout.kernels.attention.backward_call import Call
from turnout.kernels.attention.backward_check_inputs import for_backward
from turnout.kernels.attention.backward_dkv import walk_queries
from turnout.kernels.attention.backward_dq import recount, walk_keys
from turnout.kernels.attention.backward_grid import Grid
from turnout.kernels.attention.backward_hooks import BackwardHooks
from turnout.kernels.attention.backward_rows import PAD, PLANES, RowStatistics, sums_capacity
from turnout.kernels.attention.backward_schedules import Plan, schedule
from turnout.kernels.attention.backward_scores import SoftmaxGradient
from turnout.kernels.attention.backward_sums import SMALL_TILE, QuerySum, add_up_parts
from turnout.kernels.attention.backward_turns import QUERIES
from turnout.kernels.attention.dropout import Dropout
from turnout.kernels.attention.masks import Window
from turnout.kernels.attention.sparsity import TwoWayBlockMask
from turnout.kernels.common.sequence_gaps import fill_gaps


@tn.kernel(schedule=schedule, default_variants=DEFAULT_VARIANTS, check_inputs=for_backward)
def attention_backward(
    plan: Plan,
    saved: Saved,
    gradients: Gradients,
    sums: Annotated[tn.InOut, tn.f32, "planes", "rows", "heads", "capacity"],
    scale: tn.f32,
    window: Window,
    cap: tn.f32 = 0.0,
    *,
    lengths: Lengths,
    dlse: LikeLse = tn.absent,
    dq_sum: Annotated[tn.InOut, tn.f32, *Q_SHAPE] = tn.absent,
    is_large: Annotated[tn.InOut, tn.i32, "batch", "heads", ANY_STRIDES] = tn.absent,
    variant: Variant,
    turns: Annotated[tn.InOut, tn.i32, "rows", "heads", "counters"] = tn.absent,
    grid: Grid,
    drops: Dropout,
    seers: Annotated[tn.InOut, tn.i32, "k_rows", "slots", 4, ANY_STRIDES] = tn.absent,
    block_mask: TwoWayBlockMask,
    hooks: BackwardHooks,
) -> None:
    """The gradients of `attention`, whose arguments these are. Those of a token in no sequence are zero.

    `sums`, `dq_sum`, `is_large`, `turns`, `seers` and the grid's parts are working memory, and need not be cleared.
    With `turns` the pass is deterministic. So it is without `dq_sum`, but slower. Without `is_large`, which marks each
    sequence's heads that have large scores, all take the careful loop. Without `seers`, a user's `span` skips no block.

    Bind the forward pass's `score`, `span` and `visible` here too. The score function is differentiated, and the hook
    `learned` names the tensors in it that get gradients. Those are summed atomically, in no fixed order.
    """
    rows, seq_q, heads, _ = saved.q.shape
    k_rows, seq_k, kv_heads, _ = saved.k.shape
    learned = hooks.learned_tensors()
    plan = plan.suited(has_hooks=bool(hooks.score or hooks.span or hooks.visible), learns=bool(learned))
    queries = lengths.of_queries(rows, seq_q, variant.varlen)
    keys = lengths.of_keys(k_rows, seq_k, variant.varlen)

    check_heads(saved.q, saved.k, variant.head_dim)
    check_value_size(saved.v, variant.head_dim, variant.v_head_dim)
    tn.require(variant.varlen or rows == k_rows, "q, k and v must agree in batch")
    tn.require(not variant.adds_to_dq or tn.given(dq_sum), "dq_sum is needed unless deterministic=True")
    tn.require(PAD % plan.tile[1] == PAD % plan.for_dq.tile[0] == 0, f"a tile of queries must divide {PAD}")
    planes = PLANES if hooks.score else PLANES - 1
    tn.require(sums.shape[0] >= planes, f"sums needs {planes} planes, in its first dimension")
    tn.require(
        sums.shape[3] >= sums_capacity(seq_q, lengths.cu_q.shape[0], variant.sparse),
        f"sums needs seq_q rounded up to {PAD}, and {PAD} for each packed sequence or for a block mask",
    )
    tn.require(
        not variant.takes_turns or turns.shape[2] >= sums.shape[3] // QUERIES,
        f"turns needs a counter for every {QUERIES} of the capacity of sums",
    )
    refuse_unless(variant.deterministic is not False, "it needs a deterministic variant", turns=turns)
    grid.check(heads // kv_heads, seq_q)
    tn.require(abs(scale) < F32_MAX / 2, "scale must be finite")
    window.check(variant.mask)
    check_cap(cap, variant.softcap)
    drops.check()
    block_mask.refuse_unless_sparse(variant.sparse)
    refuse_unless(variant.sparse, "it needs sparse=True", q_num_blocks=block_mask.q_num_blocks)
    tn.require(
        not (variant.takes_turns and hooks.span), "a span function cannot take turns: leave dq_sum and turns out"
    )
    lengths.check(queries, keys, variant.varlen)
    check_entries(queries.number, is_large=is_large)
    tn.require(queries.number == keys.number, "q and k must have as many sequences as each other")

    odds = drops.odds()
    call = Call(
        saved=saved,
        gradients=gradients,
        queries=queries,
        keys=keys,
        heads=heads,
        kv_heads=kv_heads,
        group=heads // kv_heads,
        scale=scale,
        window=window,
        softmax=SoftmaxGradient(scale, cap if variant.softcap else None, saved.q.dtype, hooks, odds),
        statistics=RowStatistics(sums=sums, is_large=is_large, varlen=variant.varlen),
        dq_sum=QuerySum(values=dq_sum, head_dim=variant.head_dim, evens_first=plan.evens_first),
        hooks=hooks,
        block_mask=block_mask,
        learned=learned,
        odds=odds,
        seers=seers,
        turns=turns,
        grid=grid,
        variant=variant,
    )
    _prepare(call, dlse)
    if hooks.score:
        recount(call)
    if plan.for_dv:
        walk_queries(call, plan, gives_dv=False)
        walk_queries(call, plan.for_dv, gives_dk=False)
    else:
        walk_queries(call, plan)
    if variant.adds_to_dq:
        call.dq_sum.finish(gradients.dq, scale)
    else:
        walk_keys(call, plan.for_dq)
    add_up_parts(grid, gradients, variant)
    fill_gaps([(queries, gradients.dq), (keys, gradients.dk), (keys, gradients.dv)])


def _prepare(call: Call, dlse: tn.View) -> None:
    """Fills the rows' statistics, and zeroes `dq_sum` and `turns`. Each tile of PAD queries is several work items."""
    q_shape, out_shape = (SMALL_TILE, call.variant.head_dim), (SMALL_TILE, call.variant.value_dim)
    pieces = PAD // SMALL_TILE
    lse_by_token, dlse_by_token = call.saved.lse.permute(0, 2, 1), dlse.permute(0, 2, 1)
    extents = pieces, call.queries.slots(PAD) + int(call.variant.sparse), call.heads, call.queries.rows
    for piece, slot, head, row in tn.tiles(*extents, schedule=tn.Schedule()):
        found = call.queries.locate(row, slot, PAD)
        with tn.when(found.exists):
            span, number = found.span, found.number * pieces + piece
            out = tn.load(span.tile(call.saved.out, number, head, out_shape)).to(tn.f32)
            dout = tn.load(span.tile(call.gradients.dout, number, head, out_shape)).to(tn.f32)
            lse = tn.load(span.tile(lse_by_token, number, head, (SMALL_TILE,)), fill=-inf)
            delta = (out * dout).sum(axis=1)[:, 0] - tn.load(span.tile(dlse_by_token, number, head, (SMALL_TILE,)))

            # A row that has no key, or is past the end, gets a log-sum-exp of +inf, which makes all its weights 0.
            targets = call.statistics.of_tile(found.batch, span, number, head, SMALL_TILE)
            tn.store(targets.lse, tn.where(lse == -inf, inf, call.softmax.prepared(lse)))
            tn.store(targets.delta, tn.where(lse == -inf, 0.0, delta))
            if call.hooks.score:
                tn.store(targets.excess, 0.0)
            with tn.when(number == 0):
                call.statistics.mark_if_large(found.batch, head, span.of(lse_by_token)[:, head])
        if call.variant.adds_to_dq:
            tn.store(call.dq_sum.values[row, :, head].tiled(*q_shape)[slot * pieces + piece, 0], 0.0)
        if call.variant.takes_turns:
            with tn.when(piece == 0):
                tn.store(call.turns[row, head].tiled(PAD // QUERIES)[slot], 0)
