"""Merges attention over several parts of the keys. A part whose log-sum-exp is -inf is empty, whatever it holds."""

from math import inf
from typing import Annotated

import turnout as tn
from turnout.kernels.common.sequences import Sequences

F32_MAX, ANY = 3.4028234e38, tn.Strides(unit=None)
PARTS, COLUMNS = 16, 128  # what one warp merges at a time


def combine(queries: Sequences, parts: tn.View, levels: tn.View, out: tn.View, lse: tn.View) -> None:
    extents = tn.cdiv(out.shape[3], COLUMNS), out.shape[2], queries.slots(), queries.rows
    for c, h, slot, row in tn.tiles(*extents, schedule=tn.Schedule(warps=(1, 1))):
        _, n, span, exists = queries.locate(row, slot)
        with tn.when(exists):
            at = (span.row, span.first + n, h)
            peak, mass, acc = map(tn.var, (tn.full(1, -F32_MAX), tn.zeros(1), tn.zeros((1, COLUMNS))))
            for s in tn.loop(tn.cdiv(parts.shape[0], PARTS)):
                level = tn.load(levels[:, *at].tiled(PARTS)[s], fill=-inf)
                part = tn.load(parts[:, *at].tiled(PARTS, COLUMNS)[s, c])
                top = tn.maximum(peak, level.max(axis=0))
                weight, decay = tn.exp(level - top), tn.exp(peak - top)
                acc.set(acc * decay + tn.where(level[:, None] == -inf, 0.0, part * weight[:, None]).sum(axis=0))
                mass.set(mass * decay + weight.sum(axis=0))
                peak.set(top)
            tn.store(out[at].tiled(COLUMNS)[c], (acc * tn.where(mass == 0, 0.0, 1 / mass)).to(out.dtype)[0])
            with tn.when(c == 0):
                tn.store(lse[at], tn.where(mass == 0, -inf, peak + tn.log(mass))[0])


@tn.kernel
def attention_combine(
    parts: Annotated[tn.In, tn.f32, "splits", "batch", "seq", "heads", "d"],
    part_lse: Annotated[tn.In, tn.f32, "splits", "batch", "seq", "heads", ANY],
    out: Annotated[tn.Out, tn.Switch("dtype", tn.f16, tn.bf16, tn.f32), "batch", "seq", "heads", "d"],
    lse: Annotated[tn.Out, tn.f32, "batch", "seq", "heads", ANY],
) -> None:
    combine(Sequences(*out.shape[:2]), parts, part_lse, out, lse)
