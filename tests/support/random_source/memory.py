"""Steps that load and store, through every kind of view."""

import numpy as np
from random_source.writer import INTEGERS, ITEMS

import turnout as tn


def like(w, shape, dtype=None):
    """A tile of this shape: made from one in scope if it can be, so that layouts meet."""
    size = np.prod(shape)
    if w.chance(0.15):
        tile = w.use(load(w, shape, dtype))
    elif tile := w.any(lambda tile: tile.shape == shape[::-1] and len(shape) == 2 and w.chance(0.5)):
        tile = w.use(w.let(f"{tile}.T"))
    elif tile := w.any(lambda tile: tile.shape == shape):
        pass
    elif tile := w.any(lambda tile: np.prod(tile.shape) == size):
        tile = w.use(w.let(f"{tile}.reshape{(*shape,)}"))
    else:
        tile = w.use(load(w, shape, dtype))
    return w.converted(tile, dtype or tile.dtype)


def some(w, kinds=("int", "float", "bool")):
    """Any tile, converted if it is of none of these kinds."""
    tile = w.any() or w.use(load(w))
    if tile.dtype.kind in kinds:
        return tile
    return w.converted(tile, w.pick(*(INTEGERS if "int" in kinds else w.floats)))


def index_tile(w, shape, size):
    """Of any integer type, with some indices past the edge."""
    dtype = w.pick(*INTEGERS)
    if w.chance(0.6):
        table = w.tensor("In", dtype, w.data.integers(-1, size + 1, (ITEMS, *shape)))
        return w.define(f"tn.load({table}[item].tiled{(*shape,)}[{_origin(shape)}])")
    return w.define(f"({like(w, shape, tn.i32)} % {size + 2} - 1).to(tn.{dtype})")


def _origin(shape):
    return ", ".join("0" * len(shape))


def window(w, size):
    """A slice with a run-time start, and a static size."""
    start = w.pick(f"{w.scalar()} * {size}", w.scalar(), f"{w.scalar()} * 8")
    return f"{start} : {start} + {size}"


def load(w, shape=None, dtype=None):
    shape, dtype = shape or w.shape(), dtype or w.dtype()
    extents = [w.pick(2 * size + 1, -(-2 * size // 16) * 16, 3 * size) for size in shape]
    x = w.tensor("In", dtype, w.values(dtype, extents))
    fill = w.pick("", "", ", fill=True" if dtype is tn.boolean else ", fill=3")
    match w.rng.randrange(5):
        case 0 | 1:
            view = f"{x}.tiled{(*shape,)}[{', '.join(w.scalar() for _ in shape)}]"
        case 2 | 3:
            view = f"{x}[{', '.join(window(w, size) for size in shape)}]"
        case _:
            items, axis = [window(w, size) for size in shape], w.rng.randrange(len(shape))
            items[axis] = index_tile(w, shape[axis : axis + 1], extents[axis]).name
            view = f"{x}[{', '.join(items)}]"
    return w.let(f"tn.load({view}{fill})")


def load_scalar(w):
    dtype = w.pick(*INTEGERS)
    table = w.tensor("In", dtype, w.data.integers(0, 3, 8))
    widened = ".to(tn.i32)" if dtype.bits < 32 else ""  # Or the end of a slice might wrap.
    w.scalars.append(w.define(f"tn.load({table}[{w.scalar()}]){widened}", "s").name)


def own_part(w, tile, role="Out"):
    """A view of the tile's shape that no other item touches. It may be cut by an edge, shifted or scattered."""
    extents = [max(size + w.pick(0, 0, 0, -1, 1, 8), 1) for size in tile.shape]
    y = w.tensor(role, tile.dtype, w.values(tile.dtype, (ITEMS, *extents)))
    if not tile.shape:
        return f"{y}[item]"
    if w.chance(0.5):
        return f"{y}[item].tiled{(*tile.shape,)}[{_origin(tile.shape)}]"
    items = [w.pick(f"0:{size}", f"item - 1 : item - 1 + {size}") for size in tile.shape]
    items = [
        item if size <= extent else f"item : item + {size}" for item, size, extent in zip(items, tile.shape, extents)
    ]
    if w.chance(0.4):
        axis = w.rng.randrange(len(items))
        size, dtype = tile.shape[axis], w.pick(tn.i16, tn.i32, tn.i64)
        order = w.tensor("In", dtype, w.data.permutation(size + 1)[:size] - 1)
        items[axis] = w.define(f"tn.load({order}.tiled({size})[0])").name
    return f"{y}[item, {', '.join(items)}]"


def store(w, tile=None):
    tile = w.use(tile or some(w))
    w.line(f"tn.store({own_part(w, tile)}, {tile})")


def store_unused(w, outer=()):
    """So that no step is dead code."""
    for tile in [tile for tile in w.pool if tile in w.unused and tile not in outer]:
        store(w, tile)
