"""Steps that branch, loop and leave early, and the choice among all steps."""

import math

from random_source import between, memory, products, shapes, values
from random_source.memory import like, some

import turnout as tn

MOST_DEPTH = 2


def condition(w):
    if w.chance(0.6):
        return f"{w.scalar()} {w.pick('==', '!=', '>')} {w.pick(0, 1, 1, 2)}"
    tile = w.converted(some(w), tn.i32)
    total = "".join(f".sum({axis})" for axis in range(len(tile.shape)))
    return f"{tile}{total}[{', '.join('0' * len(tile.shape))}] % 3 == 0"


def leave(w):
    exits = ["break", "continue"] * bool(w.loops) + ["return"] * w.may_return
    if exits:
        w.line(f"tn.{w.pick(*exits)}_if({condition(w)})")


def region(w):
    if w.depth == MOST_DEPTH:
        return leave(w)
    first = some(w)
    carried, trip, left = w.define(f"tn.var({first})"), w.name("k"), None
    match w.rng.randrange(3):
        case 0:
            header, trip = f"with tn.when({condition(w)}):", None
        case 1:
            header = f"for {trip} in tn.loop({w.pick('3', 'item + 1', 'item * 2')}):"
            w.schedule.setdefault("depth", w.pick(1, 1, 2))
        case _:
            left = w.define(f"tn.var(item + {w.pick(0, 2)})", "s")
            header = f"for {trip} in tn.while_loop(lambda: {left} > 0):"
    outer = list(w.pool)
    with w.block(header, trip):
        if left:
            w.line(f"{left} -= 1 + {trip} % 2")
        w.let(f"{carried}.copy()")
        grow(w, w.pick(1, 2), (leave,))
        w.line(f"{carried}.set({like(w, carried.shape, carried.dtype)})")
        memory.store_unused(w, outer)
    w.let(f"{carried}.copy()")


FAMILIES = {
    "arithmetic": (values.arithmetic, values.arithmetic, values.compare, values.convert, values.fold),
    "memory": (memory.load, memory.load_scalar, memory.store),
    "bits": (values.bitcast, values.bitcast, values.high_half, values.unpack),
    "shapes": (shapes.reshape, shapes.permute, shapes.static_slice, shapes.join, shapes.look_up, shapes.cross),
    "choosing": (values.position, values.order, values.order, values.reduce),
    "random": (values.random_numbers,),
    "products": (products.product, products.summed_products),
    "control": (region, region, region, leave),
    "between": (between.own_atomic, between.shared_atomic, between.chain, between.locked, between.last_to_arrive),
}


def grow(w, steps, favourites=()):
    """A tile that has grown too large is stored, and no later step takes it."""
    for _ in range(steps):
        w.pick(*FAMILIES[w.pick(*w.families)])(w)
        for tile in [tile for tile in w.pool if math.prod(tile.shape) > 2 * w.most]:
            if tile in w.unused:
                memory.store(w, tile)
            w.pool.remove(tile)
        if favourites and "control" in w.families and w.chance(0.5):
            w.pick(*favourites)(w)
