"""A user's kernel for main.cpp: the gate that some models put on attention's output."""

from typing import Annotated

import turnout as tn


@tn.kernel(schedule=tn.Schedule(tile=(8, 128)))
def output_gate(
    plan: tn.Schedule,
    x: Annotated[tn.In, tn.bf16, "tokens", "width"],
    gate: Annotated[tn.In, tn.bf16, "tokens", "width"],
    y: Annotated[tn.Out, tn.f32, "tokens", "width"],
    gain: tn.f32 = 1.0,
) -> None:
    """y = gain * x * sigmoid(gate)"""
    x_tiles, gate_tiles, y_tiles = x.tiled(*plan.tile), gate.tiled(*plan.tile), y.tiled(*plan.tile)
    for i, j in tn.tiles(*y_tiles.shape):
        opening = tn.sigmoid(tn.load(gate_tiles[i, j]).to(tn.f32))
        tn.store(y_tiles[i, j], gain * opening * tn.load(x_tiles[i, j]))
