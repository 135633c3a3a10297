"""The launches that only stream: the gate's gradient, and the sums that finish the other gradients."""

from math import nan

import turnout as tn
from turnout.kernels.mamba.chunk_backward.arguments import Call, Gate, Total
from turnout.kernels.mamba.steps import gate_gradients

TOKENS, COLUMNS = 32, 64  # in a tile of an elementwise launch
TERMS, SUMS = 256, 16  # A launch that sums takes so many terms of so many sums at a time.


def open_gate(gate: Gate, dout: tn.View) -> None:
    """Gives dz, and fills `dy`."""
    batch, time, heads, p = dout.shape
    for j, h, i, row in tn.tiles(tn.cdiv(p, COLUMNS), heads, tn.cdiv(time, TOKENS), batch, schedule=tn.Schedule()):

        def tile(tensor: tn.View) -> tn.View:
            return tensor[row, :, h].tiled(TOKENS, COLUMNS)[i, j]

        dy, dz_for_y = gate_gradients(tn.load(tile(dout)), tn.load(tile(gate.z)))
        tn.store(tile(gate.dy), dy.to(dout.dtype))
        tn.store(tile(gate.dz), (dz_for_y * tn.load(tile(gate.y))).to(dout.dtype))


def add_up_shares(call: Call) -> None:
    """Gives dB and dC, if several work items shared each group's heads."""
    memory, gradients = call.memory, call.gradients
    batch, time, groups, n = gradients.dB.shape
    rows = tn.where(tn.given(memory.dB_shares), batch, 0)
    shape = (TOKENS, min(COLUMNS, call.width))
    for j, group, i, row in tn.tiles(tn.cdiv(n, shape[1]), groups, tn.cdiv(time, TOKENS), rows, schedule=tn.Schedule()):
        for gradient, shares in ((gradients.dB, memory.dB_shares), (gradients.dC, memory.dC_shares)):
            total = tn.var(tn.zeros(shape))
            for share in tn.loop(shares.shape[0]):
                total += tn.load(shares[share, row, :, group].tiled(*shape)[i, j])
            tn.store(gradient[row, :, group].tiled(*shape)[i, j], total.to(gradient.dtype))


def add_up_chunks(call: Call) -> None:
    """Gives the gradients that have one number for each head."""
    gradients = call.gradients
    chunks = call.inputs.x.shape[0] * call.slots
    for heads, kind in tn.tiles(tn.cdiv(gradients.dA.shape[0], SUMS), len(Total), schedule=tn.Schedule()):
        terms = tn.var(tn.zeros((TERMS, SUMS)))
        for i in tn.loop(tn.cdiv(chunks, TERMS)):
            terms += tn.load(call.memory.chunk_totals[kind].tiled(TERMS, SUMS)[i, heads])
        total = _nan_if_table_is_wrong(call, terms.sum(axis=0)[0])
        for its_kind, gradient in zip(Total, (gradients.dA, gradients.ddt_bias, gradients.dD), strict=True):
            with tn.when(kind == its_kind):
                tn.store(gradient.tiled(SUMS)[heads], total.to(gradient.dtype))


def sum_skips(call: Call) -> None:
    """Gives the gradient of a D that has a number for each channel. Few models have one, so it has its own launch."""
    dD, segments = call.gradients.dD_by_channel, call.segments
    for j, h in tn.tiles(tn.cdiv(dD.shape[1], SUMS), dD.shape[0], schedule=tn.Schedule(depth=4)):
        first, end = (segments.start(0).token, segments.row_end().token) if segments.packed else (0, segments.time)
        terms = tn.var(tn.zeros((TERMS, SUMS)))
        for row in tn.loop(segments.batch):
            x, dy = (each[row, first:end, h].tiled(TERMS, SUMS) for each in (call.inputs.x, call.dy))
            for i in tn.loop(x.shape[0]):
                terms += tn.load(x[i, j]).to(tn.f32) * tn.load(dy[i, j])
        tn.store(dD[h].tiled(SUMS)[j], _nan_if_table_is_wrong(call, terms.sum(axis=0)[0]).to(dD.dtype))


def _nan_if_table_is_wrong(call: Call, total: tn.Tile) -> tn.Tile:
    """If `cu_seqlens` falls or leaves the row, every result is NaN, as in the forward pass."""
    if not call.segments.packed:
        return total
    is_sound = tn.var(tn.full(TERMS, True, tn.boolean))
    for i in tn.loop(tn.cdiv(call.segments.in_a_row, TERMS)):
        is_sound &= call.table.starts_in_order(i * TERMS + tn.indices(TERMS)[0])
    return tn.where(is_sound.all(axis=0), total, nan)
