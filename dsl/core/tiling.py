"""Divides, which cut a layout into tiles, and products, which repeat it.

With a tiler `<M,N>` on a layout of rank 3, the four forms group the same modes in different ways:

    logical   ((tile M, rest M), (tile N, rest N), L)
    zipped    ((tile M, tile N), (rest M, rest N, L))
    tiled     ((tile M, tile N), rest M, rest N, L)
    flat      (tile M, tile N, rest M, rest N, L)
"""

from turnout.dsl.core import tuples
from turnout.dsl.core.algebra import coalesce, complement
from turnout.dsl.core.compose import Tiler, as_tiler, by_mode, compose
from turnout.dsl.core.integers import ceil_div, known, mul
from turnout.dsl.core.layout import Layout, as_layout, concatenate
from turnout.dsl.core.swizzle import keeps_swizzle
from turnout.dsl.core.tuples import IntTuple, show
from turnout.dsl.errors import LayoutError


def _unzip(layout: Layout, tiler: Tiler) -> Layout:
    """Gather the first halves of a logical divide or product in one mode, and all else in a second."""
    if not isinstance(tiler, tuple):
        return layout
    pairs = list(map(_unzip, layout, tiler))
    return concatenate(
        concatenate(*(pair[0] for pair in pairs)), concatenate(*(pair[1] for pair in pairs), *layout[len(tiler) :])
    )


def _top_modes(layout: Layout) -> list[Layout]:
    """The top-level modes. Like CuTe, this leaves a tuple of one mode wrapped."""
    return [layout] if layout.rank == 1 else list(layout)


@keeps_swizzle
def logical_divide(layout: Layout, tiler: Tiler) -> Layout:
    """Splits a layout into two modes: where in a tile, and which tile. With a tuple, each mode is split apart.

    >>> logical_divide(Layout(12), 4)
    (_4,_3):(_1,_4)

    A tile that does not fit evenly rounds the count of tiles up.
    """
    tiler = as_tiler(tiler)
    if isinstance(tiler, tuple):
        return concatenate(*by_mode(logical_divide, layout, tiler), *layout[len(tiler) :])
    tile = tiler if isinstance(tiler, Layout) else Layout(tiler)
    return compose(layout, concatenate(tile, complement(tile, coalesce(layout).shape)), exact=False)


@keeps_swizzle
def zipped_divide(layout: Layout, tiler: Tiler) -> Layout:
    """`logical_divide`, with all that says where in a tile in the first mode, and all that says which in the second.

    >>> zipped_divide(Layout((8, 6)), (4, 2))
    ((_4,_2),(_2,_3)):((_1,_8),(_4,_16))
    """
    return _unzip(logical_divide(layout, tiler), as_tiler(tiler))


@keeps_swizzle
def tiled_divide(layout: Layout, tiler: Tiler) -> Layout:
    """`logical_divide`, with the whole tile in the first mode, and then a mode for each count of tiles.

    >>> tiled_divide(Layout((8, 6)), (4, 2))
    ((_4,_2),_2,_3):((_1,_8),_4,_16)
    """
    tile, rest = zipped_divide(layout, tiler)
    return concatenate(tile, *_top_modes(rest))


@keeps_swizzle
def flat_divide(layout: Layout, tiler: Tiler) -> Layout:
    """`logical_divide`, with a mode for each side of the tile, and then one for each count of tiles.

    >>> flat_divide(Layout((8, 6)), (4, 2))
    (_4,_2,_2,_3):(_1,_8,_4,_16)
    """
    tile, rest = zipped_divide(layout, tiler)
    return concatenate(*_top_modes(tile), *_top_modes(rest))


def logical_product(block: Layout, tiler: Tiler) -> Layout:
    """Repeats a block. The first mode is the block, and the second its copies, placed as `tiler` places its elements.

    >>> logical_product(Layout(2, 2), Layout(4))
    (_2,(_2,_2)):(_2,(_1,_4))
    """
    block, tiler = as_layout(block, "a product"), as_tiler(tiler)
    if isinstance(tiler, tuple):
        return concatenate(*by_mode(logical_product, block, tiler), *block[len(tiler) :])
    copies = tiler if isinstance(tiler, Layout) else Layout(tiler)
    return concatenate(block, compose(complement(block, mul(block.size, copies.cosize)), copies, exact=True))


def zipped_product(block: Layout, tiler: Tiler) -> Layout:
    """`logical_product`, with all that says where in a block in the first mode, and which copy in the second."""
    return _unzip(logical_product(block, tiler), as_tiler(tiler))


def tiled_product(block: Layout, tiler: Tiler) -> Layout:
    """`logical_product`, with the whole block in the first mode, and then a mode for each count of copies."""
    first, copies = zipped_product(block, tiler)
    return concatenate(first, *_top_modes(copies))


def _pad(layout: Layout, rank: int) -> Layout:
    """With modes of size 1 added at the end, up to this rank."""
    if layout.rank == rank:
        return layout
    padding = [Layout(1) for _ in range(rank - layout.rank)]
    return concatenate(*layout, *padding)


def _padded_product(block: Layout, tiler: Layout, operation: str) -> Layout:
    rank = max(as_layout(block, operation).rank, as_layout(tiler, operation).rank)
    return logical_product(_pad(block, rank), _pad(tiler, rank))


def _zip(a: Layout, b: Layout) -> Layout:
    """Pair the modes. One side may have split its only mode into several, which then stay together."""
    if a.rank != b.rank or not a.depth or not b.depth:
        return concatenate(concatenate(a, b))
    return concatenate(*map(concatenate, a, b))


def blocked_product(block: Layout, tiler: Layout) -> Layout:
    """Copies of `block` side by side: each mode is (within the block, which copy).

    Along one mode, two copies A and B of a block of three lie as A0 A1 A2 B0 B1 B2.
    """
    block, copies = _padded_product(block, tiler, "blocked_product")
    return _zip(block, copies)


def raked_product(block: Layout, tiler: Layout) -> Layout:
    """Copies of `block` interleaved: each mode is (which copy, within the block).

    Along one mode, two copies A and B of a block of three lie as A0 B0 A1 B1 A2 B2.
    """
    block, copies = _padded_product(block, tiler, "raked_product")
    return _zip(copies, block)


@keeps_swizzle
def tile_to_shape(layout: Layout, shape: IntTuple) -> Layout:
    """Repeats `layout` in column-major order until it fills `shape`. A dynamic shape is rounded up.

    >>> tile_to_shape(Layout((2, 2)), (4, 4))
    ((_2,_2),(_2,_2)):((_1,_4),(_2,_8))
    """
    shape = tuples.as_shape(shape)
    targets = [tuples.product(mode) for mode in tuples.wrap(shape)]
    if layout.rank > len(targets):
        raise LayoutError(f"tile_to_shape: {layout} has more modes than the shape {show(shape)}")
    block = _pad(layout, len(targets))
    sizes = [mode.size for mode in block]
    for target, size in zip(targets, map(known, sizes)):
        if size and not tuples.dynamic_leaves(shape) and target % size:
            raise LayoutError(
                f"tile_to_shape: {layout} does not divide the shape {show(shape)}: {target} is no multiple of {size}"
            )
    return blocked_product(block, Layout(list(map(ceil_div, targets, sizes))))
