"""Steps that move elements about."""

import math

from random_source.memory import index_tile, like, some

import turnout as tn


def reshape(w):
    tile = some(w)
    left, shape = math.prod(tile.shape), []
    for _ in range(w.rng.randrange(3)):
        shape.append(w.pick(*(size for size in range(1, left + 1) if left % size == 0)))
        left //= shape[-1]
    if w.chance(0.4) and tile.shape[-1] % 2 == 0:
        w.let(f"{tile}.reshape{(*tile.shape[:-1], -1, 2)[-3:] if len(tile.shape) < 3 else (-1, tile.shape[-1])}")
    else:
        w.let(f"{tile}.reshape{(*shape, left)}")


def permute(w):
    tile = some(w)
    w.let(f"{tile}.permute{tuple(w.rng.sample(range(len(tile.shape)), len(tile.shape)))}")


def static_slice(w):
    tile = some(w)
    items = [":"] * len(tile.shape)
    for axis in w.rng.sample(range(len(items)), w.pick(1, 1, len(items))):
        size = tile.shape[axis]
        at, half = w.rng.randrange(size), -(-size // 2)
        items[axis] = w.pick("::2", f"{min(1, size - 1)}::2", f":{half}", f"{size // 2}:", f"{at}:", f"{at}::3", "::-1")
        if w.chance(0.2) and axis:
            items[axis] = str(at)
    w.let(f"{tile}[{', '.join(items)}]")


def join(w):
    tile = some(w)
    axis = w.rng.randrange(len(tile.shape))
    if w.chance(0.4) and len(tile.shape) < 3:
        others = [like(w, tile.shape, tile.dtype).name for _ in range(w.pick(1, 1, 2))]
        stacked = w.let(f"tn.stack([{tile}, {', '.join(others)}], {w.pick(axis, -1, -1)})")
        if w.chance(0.5):
            w.let(f"{w.use(stacked)}.reshape{(*stacked.shape[:-2], -1)}")
    else:
        shape = list(tile.shape)
        shape[axis] = w.pick(shape[axis], shape[axis], min(*w.sizes, shape[axis]))
        w.let(f"tn.concatenate([{tile}, {like(w, tuple(shape), tile.dtype)}], {axis})")


def look_up(w):
    table = some(w, ("int", "float"))
    items = [":"] * len(table.shape)
    if w.chance(0.5):
        shape = w.shape()
        items = [index_tile(w, shape, size).name if w.chance(0.7) else w.scalar() for size in table.shape[1:]]
        items.insert(0, index_tile(w, shape, table.shape[0]).name)
    else:
        axis = w.rng.randrange(len(items))
        items[axis] = index_tile(w, (min(*w.sizes, table.shape[axis]),), table.shape[axis]).name
    w.let(f"tn.shared({table})[{', '.join(items)}]")


def cross(w):
    """One vector along both axes of a matrix."""
    tile = w.converted(some(w), w.pick(tn.i32, tn.f32))
    axis = w.rng.randrange(len(tile.shape))
    if tile.shape[axis] ** 2 <= w.most:
        folded = "".join(f".max({other})" for other in range(len(tile.shape)) if other != axis)
        line = w.define(f"{tile}{folded}[{', '.join(':' if n == axis else '0' for n in range(len(tile.shape)))}]")
        square = like(w, line.shape * 2, tile.dtype)
        w.small(f"{line}[:, None] - {line}[None, :] + {square}", tile.dtype)
    else:
        w.unused[tile] = None
