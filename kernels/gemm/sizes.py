"""GEMM's axis `size`: which value a call takes, what stands in for one that a bundle lacks, and what a build makes."""

import functools
import itertools

import turnout as tn
from turnout.kernels.gemm.estimates import RATES, Estimates
from turnout.kernels.gemm.schedules import EVERYWHERE, STEPPED

LONGEST_SIDE = 2**20  # Past it the choice no longer changes, and counts of tiles could overflow.
MOST_MULTIPROCESSORS = 2**10
SHORTEST_TO_CUT = 2048  # of k. A shorter sum is over before a second launch could start.
LEAST_SHARE = 256  # of k, in one part

SLOT = (128, 256)  # of stream-K's working memory. It holds the largest tile.
SLOTS_PER_WORKER = 2

# Along a contiguous n, any other width would be loaded in pieces of 32 bytes, which TMA moves slowly.
STEPS_OF_32 = tuple(size for size, (_, columns) in STEPPED.items() if columns % 32 == 0)


def whole_sizes(arch: tn.Arch, b_major: str) -> tuple[str, ...]:
    """The sizes that need no working memory, "large" first."""
    stepped = () if not arch.has("wgmma") else STEPPED if b_major == "k" else STEPS_OF_32
    return ("large", "medium", "small", *stepped)


def split_sizes(arch: tn.Arch) -> tuple[str, ...]:
    """The sizes that take `parts`. Small tiles fill a card with fewer splits, and so with less to add up."""
    return ("small_split", "split") if arch.has("wgmma") else ("split",)


def _size(
    arch: tn.Arch, b_major: str, a: tn.In, b: tn.In, parts: tn.In, scratch: tn.In, multiprocessors: tn.Tile
) -> dict[str, tn.Tile | bool]:
    """Working memory says how to share out k. Without any, the size with the least estimate is taken."""
    (m, k), (n, _) = a.shape, b.shape
    estimates = _estimates(arch, multiprocessors, m, n, k)
    conditions: dict[str, tn.Tile | bool] = {}
    if "small_split" in split_sizes(arch):
        conditions["small_split"] = tn.given(parts) & (parts.shape[0] <= estimates.most_splits("small_split"))
    conditions |= {"split": tn.given(parts), "stream": tn.given(scratch)}
    return conditions | _is_fastest(estimates, b_major)


def _batched_size(arch: tn.Arch, b_major: str, a: tn.In, c: tn.In, multiprocessors: tn.Tile) -> dict[str, tn.Tile]:
    outer, middle, inner, m, n = c.shape
    batch = tn.maximum(outer * middle * inner, 1)
    return _is_fastest(_estimates(arch, multiprocessors, m, n, a.shape[-1], batch), b_major)


def _estimates(
    arch: tn.Arch, multiprocessors: tn.Tile, m: tn.Index, n: tn.Index, k: tn.Index, batch: tn.Index = 1
) -> Estimates:
    """For a pick, whose arguments may be 0, or so large that they would overflow."""
    count = tn.where(multiprocessors > 0, multiprocessors, RATES[arch].multiprocessors)
    m, n = (tn.clamp(side, 1, LONGEST_SIDE) for side in (m, n))
    return Estimates(arch, tn.minimum(count, MOST_MULTIPROCESSORS), m, n, k, batch)


def _is_fastest(estimates: Estimates, b_major: str) -> dict[str, tn.Tile]:
    """For each size that needs no working memory, whether its estimate is the least."""
    cycles = {size: estimates.whole(size) for size in whole_sizes(estimates.arch, b_major)}
    least = functools.reduce(tn.minimum, cycles.values())
    return {size: cycles[size] <= least for size in cycles}


@functools.lru_cache(maxsize=4096)
def memory_shapes(
    arch: tn.Arch, multiprocessors: int, m: int, n: int, k: int, b_major: str
) -> dict[str, tuple[int, ...]]:
    """The working memory with which a product is fastest, if any: the argument's name, and its shape."""
    if max(m, n) > LONGEST_SIDE or k < SHORTEST_TO_CUT:
        return {}
    estimates = Estimates(arch, multiprocessors, m, n, k)
    choices: list[tuple[float, dict[str, tuple[int, ...]]]] = [
        (min(estimates.whole(size) for size in whole_sizes(arch, b_major)), {}),
        (estimates.streamed(), {"scratch": (SLOTS_PER_WORKER * multiprocessors, *SLOT)}),
    ]
    for size in split_sizes(arch):
        most_splits = min(int(estimates.most_splits(size)), k // LEAST_SHARE)
        for splits in range(2, most_splits + 1):
            choices.append((estimates.split(size, splits), {"parts": (splits, m, n)}))
    return min(choices, key=lambda choice: choice[0])[1]


def _chain(*sizes: str) -> dict[str, str]:
    """Each falls back to the next. That has a larger tile, and so never makes more waves."""
    return dict(itertools.pairwise(sizes))


_WHOLE_FALLBACKS = (
    _chain("small", "medium", "large")
    | _chain("128x144", "128x160", "128x176", "128x192", "128x208", "128x224", "128x240", "large")
    | _chain("128x80", "128x96", "128x112", "medium")
    | _chain("64x64", "64x96", "64x112", "64x128", "medium")
    | _chain("64x160", "128x160")
)
_CUT_FALLBACKS = _chain("small_split", "split", "medium") | _chain("stream", "large")

SIZE = tn.Switch("size", *EVERYWHERE, "small_split", *STEPPED, pick=_size, fallback=_WHOLE_FALLBACKS | _CUT_FALLBACKS)
# A batch is one launch, so it has no size that cuts the sums.
BATCHED_SIZE = tn.Switch("size", "large", "medium", "small", *STEPPED, pick=_batched_size, fallback=_WHOLE_FALLBACKS)

_WIDE = ("128x224", "128x192", "128x160")
DEFAULT_VARIANTS: list[dict[str, object]] = [
    {"size": "large"},
    # A linear layer's product, and the gradient of its input.
    {"a_major": "k", "size": EVERYWHERE},
    {"a_major": "k", "size": (*_WIDE, "64x128", "64x64", "small_split"), "arch": "sm90"},
    # The gradient of its weight.
    {"a_major": "m", "b_major": "n", "size": (*_WIDE, "medium", "stream"), "arch": "sm90"},
]
