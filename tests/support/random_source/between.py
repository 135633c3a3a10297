"""Steps in which work items meet. Each gives the same results in any order of the items."""

import numpy as np
from random_source.memory import index_tile, like, own_part, some
from random_source.writer import ITEMS

import turnout as tn

ATOMIC_INTEGERS = (tn.i32, tn.i32, tn.u32, tn.i64)


def _flags(w, count):
    return w.tensor("InOut", tn.i32, np.zeros(count))


def _whole(tensor, shape):
    return f"{tensor}.tiled{(*shape,)}[{', '.join('0' * len(shape))}]"


def own_atomic(w):
    """On elements that no other item touches, so the old values are known."""
    operation = w.pick("add", "max", "min", "exchange", "cas")
    tile = w.converted(some(w), w.pick(*ATOMIC_INTEGERS, *([] if w.loops or operation == "cas" else [tn.f32])))
    if w.chance(0.3):
        tile = w.define(
            f"{tile}{''.join(f'.max({axis})' for axis in range(len(tile.shape)))}[{(0,) * len(tile.shape)}]"
        )
    expected = f"{tile} & 3, " if operation == "cas" else ""
    old = w.let(f"tn.atomic_{operation}({own_part(w, tile, 'InOut')}, {expected}{tile})")
    if not old.shape:
        w.scalars.append(w.define(f"{old}.to(tn.i32) & 3", "s").name)


def shared_atomic(w):
    """All items, and several elements of each, meet at a few addresses."""
    tile = w.converted(some(w), w.pick(*ATOMIC_INTEGERS))
    bins = w.tensor("InOut", tile.dtype, w.values(tile.dtype, 5))
    w.line(f"tn.atomic_{w.pick('add', 'max', 'min')}({bins}[{index_tile(w, tile.shape, 5)}], {tile})")


def chain(w):
    """Each item reads what the one before it stored, perhaps in another layout."""
    if w.may_return or w.depth:
        return own_atomic(w)
    tile = some(w)
    flags, amount = _flags(w, ITEMS), w.pick(1, 2)
    passed = w.tensor("InOut", tile.dtype, w.values(tile.dtype, (ITEMS, *tile.shape)))
    w.line(f"tn.wait({flags}[item - 1], {amount})")
    w.let(f"tn.load({_whole(f'{passed}[item - 1]', tile.shape)})")
    if w.chance(0.5):
        w.line(f"tn.store({flags}[item - 1], 0)")
    w.line(f"tn.store({_whole(f'{passed}[item]', tile.shape)}, {like(w, tile.shape, tile.dtype)})")
    w.line(f"tn.signal({flags}[item], {amount})")
    w.unused[tile] = None


def locked(w):
    tile = w.converted(some(w), w.pick(*ATOMIC_INTEGERS))
    lock, total = _flags(w, 1), _whole(w.tensor("InOut", tile.dtype, w.values(tile.dtype, tile.shape)), tile.shape)
    with w.block(f"for _ in tn.while_loop(lambda: tn.atomic_cas({lock}[0], 0, 1) != 0):"):
        w.line("pass")
    w.line(f"tn.store({total}, tn.load({total}) + {tile})")
    w.line(f"tn.atomic_exchange({lock}[0], 0)")


def last_to_arrive(w):
    """It sums what all have stored, and resets the counter."""
    if w.depth:
        return own_atomic(w)
    tile = w.converted(some(w), w.pick(*ATOMIC_INTEGERS))
    parts = w.tensor("InOut", tile.dtype, w.values(tile.dtype, (ITEMS, *tile.shape)))
    counter, total = _flags(w, 1), w.tensor("Out", tile.dtype, w.values(tile.dtype, tile.shape))
    w.line(f"tn.store({_whole(f'{parts}[item]', tile.shape)}, {tile})")
    with w.block(f"with tn.when(tn.atomic_add({counter}[0], 1) == {ITEMS - 1}):"):
        terms = " + ".join(f"tn.load({_whole(f'{parts}[{item}]', tile.shape)})" for item in range(ITEMS))
        w.line(f"tn.store({_whole(total, tile.shape)}, {terms})")
        w.line(f"tn.store({counter}[0], 0)")
