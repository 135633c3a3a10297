"""The language in plain NumPy, written from its manual. It shares only the dtypes' rows with Turnout.

A kernel's source runs with this module as its `tn`, once `runnable` has made its branches and exits Python's own.
"""

import functools
import re

import numpy as np

from turnout import In, InOut, Out, Strides, bf16, boolean, e4m3, e5m2, f16, f32, i8, i16, i32, i64, u8, u32

__all__ = ["In", "InOut", "Out", "Strides"]
__all__ += ["bf16", "boolean", "e4m3", "e5m2", "f16", "f32", "i8", "i16", "i32", "i64", "u8", "u32"]
OUTSIDE = -1


def runnable(source):
    """The body of `tn.tiles` becomes a function, so that `return` leaves one item."""
    source = re.sub(r"for \(item,\) in tn\.tiles\((.*)\):", r"@tn.for_each_item(\1)\n    def _(item):", source)
    source = re.sub(r"with tn\.when\((.*)\):", r"if \1:", source)
    return re.sub(r"tn\.(break|continue|return)_if\((.*)\)", r"if \2: \1", source)


def tile(values, dtype=None):
    return np.array(values, dtype and dtype.numpy).view(Tile)


class Tile(np.ndarray):
    def __getitem__(self, key):
        items = key if isinstance(key, tuple) else (key,)
        if any(isinstance(item, Tile) for item in items):
            return load(View(np.asarray(self))[key])
        return tile(np.asarray(self)[key])

    def __matmul__(self, other):
        return tile(_widened(self) @ _widened(other))

    def to(self, dtype):
        values = np.asarray(self)
        if dtype.kind == "int" and values.dtype.kind not in "iub":
            limits = np.iinfo(dtype.numpy)
            values = np.trunc(values.astype(np.float64)).clip(limits.min, limits.max)
        elif dtype.kind == "float":
            values = values.astype(np.float32)
        return tile(values.astype(dtype.numpy))

    def bitcast(self, dtype):
        return tile(np.array(self, order="C").view(dtype.numpy))

    def permute(self, *axes):
        return self.transpose(axes)

    def set(self, value):
        self[...] = value

    def sum(self, axis):
        values = _widened(self)
        return tile(values.sum(axis, values.dtype, keepdims=True))

    def max(self, axis):
        return tile(_widened(self).max(axis, keepdims=True))

    def min(self, axis):
        return tile(_widened(self).min(axis, keepdims=True))

    def argmax(self, axis):
        return tile(_widened(self).argmax(axis, keepdims=True), i32)

    def argmin(self, axis):
        return tile(_widened(self).argmin(axis, keepdims=True), i32)


def _widened(values):
    values = np.asarray(values)
    if values.dtype.kind not in "iub":
        return values.astype(np.float32)
    return values.astype(np.int32) if values.itemsize < 4 else values


class View:
    """`places` has the row-major number of each of its elements in `data`, or `OUTSIDE`."""

    def __init__(self, data, places=None):
        self.data = data
        self.places = np.arange(data.size).reshape(data.shape) if places is None else places
        self.shape = self.places.shape

    def __getitem__(self, key):
        items = list(key) if isinstance(key, tuple) else [key]
        items += [slice(None)] * (len(self.shape) - len(items))
        gathers = [axis for axis, item in enumerate(items) if np.ndim(item)]
        gathered = np.broadcast_shapes(*(items[axis].shape for axis in gathers))
        indices, rank, first_gathered = [], 0, None
        for axis, (item, size) in enumerate(zip(items, self.shape)):
            if isinstance(item, slice):
                start, stop = (0, size) if item == slice(None) else (int(item.start), int(item.stop))
                indices.append((np.arange(start, stop), rank + 1))
                rank += 1
            elif axis in gathers:
                if first_gathered is None:
                    first_gathered, rank = rank, rank + len(gathered)
                indices.append((np.asarray(item, np.int64), first_gathered + len(gathered)))
            else:
                indices.append((np.asarray(item, np.int64), 0))
        # Each index has its last axis at `end`. One past the edge finds the padding.
        point = [index.reshape(index.shape + (1,) * (rank - end)) for index, end in indices]
        point = [np.where((index >= 0) & (index < size), index, size) for index, size in zip(point, self.shape)]
        padded = np.pad(self.places, (0, 1), constant_values=OUTSIDE)
        return View(self.data, np.asarray(padded[tuple(point)]))

    def permute(self, *axes):
        return View(self.data, self.places.transpose(axes))

    def tiled(self, *sizes):
        return Tiling(self, sizes)

    def elements(self, *operands):
        """For each element that exists: where it is in the view, where in `data`, and the operands' values for it."""
        operands = [np.broadcast_to(np.asarray(operand), self.shape) for operand in operands]
        for at in np.ndindex(self.shape):
            if self.places[at] != OUTSIDE:
                yield at, np.unravel_index(self.places[at], self.data.shape), [operand[at] for operand in operands]


class Tiling:
    def __init__(self, view, sizes):
        self.view, self.sizes = view, sizes

    def __getitem__(self, key):
        numbers = map(int, key if isinstance(key, tuple) else (key,))
        return self.view[tuple(slice(n * size, n * size + size) for n, size in zip(numbers, self.sizes))]


def load(view, fill=0):
    return tile(np.append(view.data, np.array(fill).astype(view.data.dtype))[view.places])


def store(view, values, add=False):
    if add:
        atomic_add(view, values)
    else:
        inside = view.places != OUTSIDE
        view.data.flat[view.places[inside]] = np.broadcast_to(np.asarray(values), view.shape)[inside]


def _atomic(combine, view, *operands):
    old = np.zeros(view.shape, view.data.dtype)
    for at, place, values in view.elements(*operands):
        old[at] = view.data[place]
        view.data[place] = combine(old[at], *values)
    return tile(old)


atomic_add = functools.partial(_atomic, np.add)
atomic_max = functools.partial(_atomic, np.maximum)
atomic_min = functools.partial(_atomic, np.minimum)
atomic_exchange = functools.partial(_atomic, lambda old, new: new)
atomic_cas = functools.partial(_atomic, lambda old, expected, new: new if old == expected else old)


def signal(flag, amount=1):
    atomic_add(flag, amount)


def wait(flag, count=1):
    """Items run in order here, so the flag is already there."""
    assert flag.places == OUTSIDE or load(flag) >= count


def for_each_item(count):
    return lambda body: [body(item) for item in loop(count)]


def loop(count):
    return [tile(trip, i32) for trip in range(int(count))]


def while_loop(condition):
    trip = 0
    while condition():
        yield tile(trip, i32)
        trip += 1


def _wrapped(function):
    return lambda *operands: tile(function(*operands))


var = shared = tile
where, minimum, maximum, concatenate, stack = map(
    _wrapped, (np.where, np.minimum, np.maximum, np.concatenate, np.stack)
)


def zeros(shape, dtype):
    return tile(np.zeros(shape), dtype)


def indices(shape):
    return [tile(axis, i32) for axis in np.indices(shape)]


def clamp(values, low, high):
    return tile(_widened(values).clip(low, high))


def round(values):
    return tile(np.rint(values))


def cumsum(values, axis):
    values = _widened(values)
    return tile(values.cumsum(axis, values.dtype))


def matmul(a, b, precision):
    """Small integers are exact in tf32."""
    return a @ b


def mulhi(a, b):
    return tile((np.asarray(a).astype(object) * np.asarray(b).astype(object) >> 8 * a.itemsize).astype(a.dtype))


def unpack4(words, dtype, signed=False):
    pairs = np.array(words, order="C").view(np.uint8).astype(np.int32)
    nibbles = np.stack([pairs & 15, pairs >> 4], -1).reshape(*words.shape[:-1], -1)
    return tile(np.where(signed & (nibbles > 7), nibbles - 16, nibbles)).to(dtype)


def argsort(values, axis, descending=False):
    """Equal elements keep their order, in either direction."""
    ranks = np.unique(_widened(values), return_inverse=True)[1].reshape(values.shape)
    return tile(np.argsort(-ranks if descending else ranks, axis, kind="stable"), i32)


def sort(values, axis, descending=False):
    return tile(np.take_along_axis(np.asarray(values), np.asarray(argsort(values, axis, descending)), axis))


def topk(values, k, axis):
    return [tile(np.take(np.asarray(order(values, axis, True)), range(k), axis)) for order in (sort, argsort)]


def reduce(combine, tiles, axis, commutative=False):
    lines = zip(*(map(tile, np.split(np.asarray(each), each.shape[axis], axis)) for each in tiles))
    return functools.reduce(combine, lines)


def random_bits(seed, counters, dtype=u32):
    """Philox 4x32-10, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3"."""
    call, element = np.divmod(np.asarray(counters).astype(np.uint64).ravel(), np.uint64(16 // dtype.bytes))
    low = 2**32 - 1
    a, b, c, d = call & low, call >> 32, 0 * call, 0 * call
    for n in range(10):
        key_low, key_high = (int(seed) + n * 0x9E3779B9) & low, ((int(seed) >> 32) + n * 0xBB67AE85) & low
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = second >> 32 ^ b ^ key_low, second & low, first >> 32 ^ d ^ key_high, first & low
    stream = np.stack([a, b, c, d], -1).astype(np.uint32).view(dtype.numpy)
    return tile(stream[np.arange(len(call)), element].reshape(counters.shape))


def rand(seed, counters):
    return (random_bits(seed, counters) >> 8).to(f32) * 2**-24
