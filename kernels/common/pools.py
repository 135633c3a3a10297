"""Pools of states, in which each item of a batch names the row that it owns: its *slot*."""

import turnout as tn

SLOTS_AT_A_TIME = 128  # in the search for a slot that is named twice


def is_repeated(slots: tn.View, slot: tn.Tile) -> tn.Tile:
    """Whether several items of the batch name this slot. Their updates would overwrite each other."""
    uses = tn.var(0)
    with tn.when(tn.given(slots)):
        slot_tiles = slots.tiled(SLOTS_AT_A_TIME)
        matches = tn.var(tn.zeros(SLOTS_AT_A_TIME, tn.i32))
        for j in tn.loop(slot_tiles.shape[0]):
            others = tn.load(slot_tiles[j], fill=-1)
            matches += (others == slot).to(tn.i32)
        uses.set(matches.sum(axis=0)[0])
    return uses > 1
