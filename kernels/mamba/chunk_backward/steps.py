"""The launches that work on each token's step: the first turns dt into decays, and a later one gives its gradient.

A token's decay multiplies all that the state carries past it. So the gradient of the decay's logarithm is the sum of
the *flows* that cross it. A flow is what one token's x adds to the loss through a later token's y. `products.py` sums
a chunk's flows by where they start and end, into `passing`, `received` and `flows`:

                       +------------------------ PASSING ------------------------+
                       |                                                         v
    earlier chunks ----+-- INHERITED --> [ token ] -- SENT --+-------------> later chunks
                                             ^               |
    earlier tokens ------- RECEIVED ---------+               +-------------> later tokens

Then the flows that cross token t are:

    PASSING  +  INHERITED by t and later tokens  +  SENT by earlier tokens, less what those RECEIVED

The subtraction is only between f32 sums of the same numbers, and never reaches past a chunk, so no error builds up.

A step also scales its own token's x. That gradient is SENT plus KEPT, the flow from a token to its own y. So these two
are stored without the step as a factor. PASSING is stored for each channel, not each token, and without the chunk's
decay. SKIPPED is each token's part of the gradient of D.
"""

import itertools
from math import e, log2

import turnout as tn
from turnout.kernels.mamba.chunk_backward.arguments import ACROSS, CHUNK, DOWN, Call, Chunk, Flow, Total, Weight
from turnout.kernels.mamba.ssd import STEEPEST, HeadSteps, own_log_decay
from turnout.kernels.mamba.steps import StepMap, step_length, step_slope, values_before

HEADS = 16  # in a work item. With 16 bits, a token's dt is then a whole sector.


def _steps_of(call: Call, heads: tn.Index) -> HeadSteps:
    """With a row for each head of tile `heads`."""
    A, bias = (tn.load(each.tiled(HEADS)[heads])[:, None] for each in (call.inputs.A, call.inputs.dt_bias))
    return HeadSteps(A * log2(e), bias, call.options.softplus, call.options.least, call.options.most)


def _by_head(tensor: tn.View, chunk: Chunk, heads: tn.Index) -> tn.View:
    """A chunk's tile of dt or of its gradient, with a row for each head."""
    return chunk.segment.tokens_of(tensor).tiled(CHUNK, HEADS)[chunk.number, heads].permute(1, 0)


def weigh_tokens(call: Call) -> None:
    """Fills `weights`."""
    batch, _, head_count = call.inputs.dt.shape
    for heads, slot, row in tn.tiles(tn.cdiv(head_count, HEADS), call.slots, batch, schedule=tn.Schedule()):
        chunk = call.chunk(row, slot)
        with tn.when(chunk.exists):
            (place,) = tn.indices(CHUNK)
            steps = _steps_of(call, heads)
            dt = tn.load(_by_head(call.inputs.dt, chunk, heads))
            step = tn.where(chunk.is_a_token(place), steps.length(dt), 0.0)
            log_decay = tn.cumsum(own_log_decay(step, steps.A_log2), axis=1)
            last_log_decay = tn.where(place == CHUNK - 1, log_decay, 0.0).sum(axis=1)
            from_start = tn.exp2(log_decay)
            to_end = tn.exp2(last_log_decay - log_decay)
            if call.segments.packed:
                first_start = tn.where(chunk.restarts(place), place, CHUNK).min()
                from_start = tn.where(place < first_start, from_start, 0.0)
                to_end = tn.where(chunk.sequence_ends() == CHUNK, to_end, 0.0)

            for kind, weight in zip(Weight, (step, log_decay, from_start, to_end), strict=True):
                tn.store(call.memory.weights[row, slot, :, kind].tiled(HEADS, CHUNK)[heads, 0], weight)


def differentiate_steps(call: Call, channels: int) -> None:
    """Gives ddt, and fills `chunk_totals`. `flows` has an entry for every so many `channels` of a head."""
    batch, _, head_count = call.inputs.dt.shape
    memory = call.memory
    for heads, slot, row in tn.tiles(tn.cdiv(head_count, HEADS), call.slots, batch, schedule=tn.Schedule()):
        chunk = call.chunk(row, slot)
        totals = [memory.chunk_totals[kind, row * call.slots + slot].tiled(HEADS)[heads] for kind in Total]
        if isinstance(chunk.exists, tn.Tile):  # Only a packed row has slots to spare.
            with tn.when(~chunk.exists):
                for total in totals:
                    tn.store(total, 0.0)

        with tn.when(chunk.exists):
            flows, received, passing = _add_up_flows(call, row, slot, heads, channels)
            (place,) = tn.indices(CHUNK)
            is_a_token = chunk.is_a_token(place)
            steps = _steps_of(call, heads)
            dt = tn.load(_by_head(call.inputs.dt, chunk, heads))
            step = tn.where(is_a_token, steps.length(dt), 0.0)

            # The sum over earlier tokens starts afresh with each sequence, so not even a rounding error joins two.
            goes_on = tn.full((HEADS, CHUNK), 1.0)
            if call.segments.packed:
                goes_on = tn.where(chunk.restarts(place + 1), 0.0, goes_on)
            under_way = StepMap(goes_on, goes_on * (step * flows[Flow.SENT] - received))
            crossing = passing + tn.cumsum(flows[Flow.INHERITED], axis=1, reverse=True) + values_before(under_way, 0.0)
            # Nothing crosses so steep a decay. What rounding left must not be multiplied by its large step or A.
            crossing = tn.where(step * steps.A_log2 < -STEEPEST, 0.0, crossing)

            dstep = flows[Flow.SENT] + flows[Flow.KEPT] + crossing * (steps.A_log2 / log2(e))
            unclamped = step_length(dt, steps.bias, steps.softplus)
            is_clamped = (unclamped < steps.least) | (unclamped > steps.most)
            ddt = tn.where(is_a_token & ~is_clamped, dstep * step_slope(dt, steps.bias, steps.softplus), 0.0)
            tn.store(_by_head(call.gradients.ddt, chunk, heads), ddt.to(call.gradients.ddt.dtype))
            for total, terms in zip(totals, (crossing * step, ddt, flows[Flow.SKIPPED]), strict=True):
                tn.store(total, terms.sum(axis=1)[:, 0])


def _add_up_flows(
    call: Call, row: tn.Index, slot: tn.Index, heads: tn.Index, channels: int
) -> tuple[dict[Flow, tn.Var], tn.Var, tn.Tile]:
    """A chunk's `flows`, `received` and `passing`, each summed over the channels, with a row for each head."""
    memory = call.memory
    p = call.inputs.x.shape[3]

    def load(by_head: tn.View, number: tn.Index = 0) -> tn.Tile:
        return tn.load(by_head.tiled(HEADS, CHUNK)[heads, number])

    flows = {kind: tn.var(tn.zeros((HEADS, CHUNK))) for kind in Flow}
    received = tn.var(tn.zeros((HEADS, CHUNK)))
    for part in tn.loop(tn.cdiv(p, channels)):
        for kind, warp in itertools.product(Flow, range(ACROSS)):
            flows[kind] += load(memory.flows[row, slot, :, part, kind, warp])
        for warp in range(DOWN):
            received += load(memory.received[row, slot, :, part, warp])

    passing = tn.var(tn.zeros((HEADS, CHUNK)))
    for number in tn.loop(tn.cdiv(p, CHUNK)):
        products = load(memory.passing[row, slot], number)
        if call.inputs.x.dtype is tn.f16:
            products = products * load(memory.scales[row, slot, :, 0], number)
            products = products * load(memory.scales[row, slot, :, 1], number)
        passing += products
    across_chunk = tn.load(memory.weights[row, slot, :, Weight.FROM_START, CHUNK - 1].tiled(HEADS)[heads])
    return flows, received, passing.sum(axis=1) * across_chunk[:, None]
