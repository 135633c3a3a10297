"""Wide accesses to a thread's runs of neighbours in one row, which need not start or end where aligned vectors do.

    memory     | aligned vector | aligned vector | aligned vector |
    runs             |     lane 0     |     lane 1     |
               <shift><-- lead ->

A thread loads both vectors that its run meets, and shifts the run out of them. It stores the vector that starts within
its run, and has the rest of that from the next lane. A run too near an edge for this moves an element at a time, behind
a branch that other threads skip.

Positions along the row count elements from the thread's first. `edges` are a start and a stop, or None for either.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64
from cutlass._mlir.dialects import llvm
from cutlass.cutlass_dsl import if_generate

from turnout.lowering.emit.device.memory import GMEM, neighbours, vector
from turnout.lowering.emit.device.packed import words_in
from turnout.lowering.emit.device.scalars import where


def runs_at(address: Int64, exists: Any, edges: tuple[Any, Any], dtype: Any, **form: Any) -> SimpleNamespace:
    """A row. `form` has the runs' `firsts` and `length`, a vector's `width`, and the `shifts` that may occur."""
    row = SimpleNamespace(address=address, exists=Boolean(exists), edges=edges, dtype=dtype, **form)
    row.size = dtype.width // 8
    row.run_words, row.vector_words = row.length * row.size // 4, row.width * row.size // 4
    row.shift = Int32(address) & (row.width * row.size - 1) if len(row.shifts) > 1 else row.shifts[0]
    return row


def lies_within(edges: tuple[Any, Any], first: int, stop: int) -> Boolean:
    inside = Boolean(True)
    if edges[0] is not None:
        inside &= edges[0] <= first
    if edges[1] is not None:
        inside &= edges[1] >= stop
    return inside


def run_within(row: SimpleNamespace, edges: tuple[Any, Any], first: int) -> Boolean:
    return row.exists & lies_within(edges, first, first + row.length)


def run_meets(row: SimpleNamespace, edges: tuple[Any, Any], first: int) -> Boolean:
    return lies_within(edges, first + row.length - 1, first + 1)


def all_runs_within(row: SimpleNamespace, edges: tuple[Any, Any]) -> Boolean:
    return lies_within(edges, min(row.firsts), max(row.firsts) + row.length)


def reinterpreted(values: Sequence[Any], dtype: Any) -> list[Any]:
    """The same bytes, as values of another type."""
    held = cute.make_rmem_tensor(len(values), type(values[0]))
    for n, value in enumerate(values):
        held[n] = value
    count = len(values) * values[0].width // dtype.width
    seen = cute.make_tensor(cute.recast_ptr(held.iterator, dtype=dtype), count)
    return [seen[n] for n in range(count)]


def in_lists(words: Sequence[Int32], length: int) -> list[list[Int32]]:
    return [list(words[n : n + length]) for n in range(0, len(words), length)]


def either_words(condition: Any, if_true: Callable[[], Any], otherwise: Callable[[], Any], count: int) -> list[Int32]:
    """The words that one of two functions gives. Only that one runs."""
    words = if_generate(condition, if_true, otherwise, return_types=[Int32] * count)
    return list(words) if count > 1 else [words]


def by_whole_words(shift: Any, shifts: Sequence[int], case: Callable[[int], list[Int32]], count: int) -> list[Int32]:
    """Branches on how many words a shift holds, since no instruction indexes registers."""
    cases = sorted({each // 4 for each in shifts})
    if len(cases) == 1:
        return case(cases[0])
    middle = 4 * cases[len(cases) // 2]
    lower = partial(by_whole_words, shift, [each for each in shifts if each < middle], case, count)
    upper = partial(by_whole_words, shift, [each for each in shifts if each >= middle], case, count)
    return either_words(shift < middle, lower, upper, count)


def shifted_words(span: Sequence[Int32], count: int, shift: Any, shifts: Sequence[int], skipped: int) -> list[Int32]:
    """So many words from byte `shift` of a span on. That byte lies in the word after `skipped` others."""
    if all(each % 4 == 0 for each in shifts):
        return list(span[skipped : skipped + count])
    # Were the instruction pure, or its amount the same in each case, the backend would do all the cases and select one.
    code, bits = "shf.r.wrap.b32 {$w0}, {$r0}, {$r1}, {$r2};", Int32((shift - 4 * skipped) * 8)
    pairs = itertools.pairwise(span[skipped : skipped + count + 1])
    return [cute.arch.inline_ptx(code, write_only_types=[Int32], read_only_args=[*pair, bits]) for pair in pairs]


def aligned_words(address: Int64, count: int) -> list[Int32]:
    words = cute.make_rmem_tensor(count, Int32)
    words.store(vector(address, Int32, count, GMEM).load())
    return [words[n] for n in range(count)]


def may_be_aligned(row: SimpleNamespace) -> bool:
    return len(row.shifts) > 1 and 0 in row.shifts


def unless_aligned(row: SimpleNamespace, edges: Any, aligned: Callable[[], Any], otherwise: Any, count: int) -> Any:
    """A row that turns out to be aligned needs no overhang and no shift, away from its edges."""
    if not may_be_aligned(row):
        return otherwise()
    return either_words(row.exists & (row.shift == 0) & all_runs_within(row, edges), aligned, otherwise, count)


def load_spans(row: SimpleNamespace, readable: tuple[Any, Any], overhang: int, fill: Any) -> tuple[Any, ...]:
    """A run's span has as many aligned words as the run, and `overhang` more. Where it is not readable, the fill."""
    start, count = row.address - row.shift, row.run_words + overhang

    def span(first: int) -> list[Int32]:
        places = [
            (first * row.size + 4 * n, min(row.vector_words, count - n)) for n in range(0, count, row.vector_words)
        ]
        return [word for offset, length in places for word in aligned_words(start + offset, length)]

    def span_or_fill(first: int) -> list[Int32]:
        filled = partial(reinterpreted, [fill] * (4 * count // row.size), Int32)
        return either_words(run_within(row, readable, first), partial(span, first), filled, count)

    def run_alone(first: int) -> list[Int32]:
        places = range(0, row.run_words, row.vector_words)
        run = [word for n in places for word in aligned_words(start + first * row.size + 4 * n, row.vector_words)]
        return run + [Int32(llvm.mlir_undef(Int32.mlir_type))] * overhang

    def every(load: Callable[[int], list[Int32]]) -> list[Int32]:
        return [word for first in row.firsts for word in load(first)]

    is_readable = row.exists & all_runs_within(row, readable)
    total = count * len(row.firsts)
    spans = partial(either_words, is_readable, partial(every, span), partial(every, span_or_fill), total)
    words = unless_aligned(row, readable, partial(every, run_alone), spans, total)
    return row, readable, in_lists(words, count), fill


def realigned(row: SimpleNamespace, readable: tuple[Any, Any], spans: list[list[Int32]], fill: Any) -> Any:
    """A row's words, from what `load_spans` gave. The runs that it left out are loaded now."""

    def case(skipped: int) -> list[Int32]:
        return [word for span in spans for word in shifted_words(span, row.run_words, row.shift, row.shifts, skipped)]

    def element(at: int) -> Any:
        source = vector(row.address + at * row.size, row.dtype, 1, GMEM)
        return if_generate(lies_within(row.edges, at, at + 1), lambda: source[0], lambda: fill, None, [row.dtype])

    def by_elements(first: int) -> list[Int32]:
        return reinterpreted([element(first + n) for n in range(row.length)], Int32)

    def mended(words: list[Int32]) -> list[Int32]:
        result = []
        for first, run in zip(row.firsts, in_lists(words, row.run_words)):
            is_left_out = run_meets(row, row.edges, first) & ~run_within(row, readable, first)
            result += either_words(is_left_out, partial(by_elements, first), run.copy, row.run_words)
        return result

    def shifted() -> list[Int32]:
        words = by_whole_words(row.shift, row.shifts, case, len(unshifted))
        is_near_edge = row.exists & ~all_runs_within(row, readable)
        return either_words(is_near_edge, partial(mended, words), words.copy, len(words))

    unshifted = [word for span in spans for word in span[: row.run_words]]
    return unless_aligned(row, readable, unshifted.copy, shifted, len(unshifted))


def realign(tile: cute.Tensor, rows: dict[Any, tuple[Any, ...]], axis: int, is_packed: bool) -> None:
    for key, loaded in rows.items():
        index, words = key if isinstance(key, tuple) else [key], realigned(*loaded)
        count = 32 * len(words) // tile.element_type.width
        if is_packed:
            held = words_in(tile, index, axis, count)
            for n, word in enumerate(words):
                held[n] = word
        else:
            for coordinate, element in zip(neighbours(index, axis, count), reinterpreted(words, tile.element_type)):
                tile[coordinate] = element


def store_bytes(wanted: Boolean, address: Int64, offset: int, words: Sequence[Int32], first: int, count: int) -> None:
    """Stores `count` of the words' bytes, from the `first` on. The words' own start belongs at `address + offset`."""
    if count < 4:
        kind, sources, values = f"b{8 * count}", "{$r2}", [words[first // 4] >> 8 * (first % 4)]
    elif count == 4:
        kind, sources, values = "b32", "{$r2}", [words[first // 4]]
    else:
        values = list(words[first // 4 : (first + count) // 4])
        kind, sources = f"v{len(values)}.b32", "{ " + ", ".join(f"{{$r{n + 2}}}" for n in range(len(values))) + " }"
    # A constant cannot stand in a predicate's place, so it is copied.
    code = f"{{ .reg .pred go; mov.pred go, {{$r0}}; @go st.global.{kind} [{{$r1}}+{offset + first}], {sources}; }}"
    cute.arch.inline_ptx(code, read_only_args=[wanted, address, *values])


def store_words(wanted: Boolean, address: Int64, offset: int, words: Sequence[Int32], some: range, most: int) -> None:
    """Stores some of the words that start at an aligned address, with at most so many in an instruction."""
    first = some.start
    while first < some.stop:
        count = max(n for n in (1, 2, 4) if n <= most and first % n == 0 and first + n <= some.stop)
        store_bytes(wanted, address, offset, words, 4 * first, 4 * count)
        first += count


def store_elements(row: SimpleNamespace, edges: tuple[Any, Any], first: int, run: Sequence[Int32]) -> None:
    """Stores those of a run's elements that lie between two edges."""
    for n in range(row.length):
        wanted = lies_within(edges, first + n, first + n + 1)
        store_bytes(wanted, row.address, first * row.size, run, n * row.size, row.size)


def store_aligned_runs(row: SimpleNamespace, elements: Sequence[Any]) -> None:
    runs = list(zip(row.firsts, in_lists(reinterpreted(elements, Int32), row.run_words)))
    for first, run in runs:
        store_bytes(run_within(row, row.edges, first), row.address, first * row.size, run, 0, 4 * len(run))

    def cut_runs() -> None:
        for first, run in runs:
            is_cut = run_meets(row, row.edges, first) & ~run_within(row, row.edges, first)
            if_generate(is_cut, partial(store_elements, row, row.edges, first, run))

    if_generate(row.exists & ~all_runs_within(row, row.edges), cut_runs)


def from_next_lane(word: Int32, lane: Int32, lanes: int) -> Int32:
    """In each group of so many lanes, the first comes after the last."""
    code = f"shfl.sync.idx.b32 {{$w0}}, {{$r0}}, {{$r1}}, {(32 - lanes) << 8 | 31}, -1;"
    return cute.arch.inline_ptx(code, write_only_types=[Int32], read_only_args=[word, Int32(lane + 1)])


def wide_edges(row: SimpleNamespace, is_last: Boolean, lanes: int, moved: Any = 0) -> tuple[Any, Any]:
    """A lane stores whole vectors for its runs between these edges, since all that it takes from the next exists."""
    start, stop = row.edges
    behind, ahead = where(is_last, (lanes - 1) * row.length, 0, Int32), where(is_last, 0, row.width, Int32)
    return None if start is None else start + (behind + moved), None if stop is None else stop + (moved - ahead)


def store_leftovers(row: SimpleNamespace, runs: list[list[Int32]], lead: Any, lane: Int32, lanes: int) -> None:
    """Stores the elements near an edge that neither this lane's vectors hold, nor those of the lane before it."""
    mine = wide_edges(row, lane == lanes - 1, lanes)
    theirs = wide_edges(row, lane == 0, lanes, where(lane == 0, (1 - lanes) * row.length, row.length, Int32))

    def leftovers() -> None:
        for first, run in zip(row.firsts, runs):
            start, stop = (end if edge is None else edge for edge, end in zip(row.edges, (first, first + row.length)))
            start = where(run_within(row, theirs, first), first + lead // row.size, start, Int32)
            stop = where(run_within(row, mine, first), first + lead // row.size, stop, Int32)
            is_any = (start < stop) & run_meets(row, (start, stop), first)
            if_generate(is_any, partial(store_elements, row, (start, stop), first, run))

    if_generate(row.exists & ~(all_runs_within(row, mine) & all_runs_within(row, theirs)), leftovers)


def store_shifted_runs(row: SimpleNamespace, elements: Sequence[Any], lane: Int32, lanes: int) -> None:
    words = reinterpreted(elements, Int32)
    if not may_be_aligned(row):
        store_stretches(row, words, lane, lanes)
        return

    def whole_runs() -> None:
        for first, run in zip(row.firsts, in_lists(words, row.run_words)):
            store_words(Boolean(True), row.address, first * row.size, run, range(len(run)), row.vector_words)

    aligned: Callable[[], None]
    # The whole warp goes one way, since the other has shuffles.
    if row.run_words == row.vector_words:  # Then an aligned row needs no shuffle at its edges either.
        is_aligned = cute.arch.vote_all_sync(row.shift == 0)
        aligned = partial(store_aligned_runs, row, elements)
    else:
        is_aligned = cute.arch.vote_all_sync(row.exists & (row.shift == 0) & all_runs_within(row, row.edges))
        aligned = whole_runs
    if_generate(is_aligned, aligned, partial(store_stretches, row, words, lane, lanes))


def store_stretches(row: SimpleNamespace, words: Sequence[Int32], lane: Int32, lanes: int) -> None:
    """The runs of so many lanes make a stretch. The last lane's last vector has the stretch's end, then its beginning.

    That vector is stored in pieces. Where the lead is not whole words, one of its words is split too.
    """
    own, wide, stretch = row.run_words, row.vector_words, lanes * row.length * row.size
    lead, leads = -row.shift & (4 * wide - 1), [-each % (4 * wide) for each in row.shifts]
    runs = in_lists(words, own)
    store_leftovers(row, runs, lead, lane, lanes)

    spans = [run + [from_next_lane(word, lane, lanes) for word in run[: (max(leads) + 3) // 4]] for run in runs]
    start, is_last = row.address + lead, lane == lanes - 1
    is_wide = [run_within(row, wide_edges(row, is_last, lanes), first) for first in row.firsts]
    splits = range(0, 4, row.size) if any(each % 4 for each in leads) else range(0)
    starts = {byte: where((lead & 3) >= 4 - byte, start - stretch, start, Int64) for byte in splits}

    def case(skipped: int) -> list[Int32]:
        result, end = [], own - skipped  # The words from `end` on are of the stretch's beginning.
        for first, span, wanted in zip(row.firsts, spans, is_wide):
            words, offset = shifted_words(span, own, lead, leads, skipped), first * row.size
            store_words(wanted & is_last, start, offset, words, range(own - wide, end - bool(splits)), wide)
            store_words(wanted & is_last, start, offset - stretch, words, range(end, own), wide)
            for byte in splits:
                store_bytes(wanted & is_last, starts[byte], offset, words, 4 * (end - 1) + byte, row.size)
            result += words
        return result

    shifted = in_lists(by_whole_words(lead, leads, case, own * len(runs)), own)
    for first, words, wanted in zip(row.firsts, shifted, is_wide):
        store_words(wanted, start, first * row.size, words, range(own - wide), wide)
        store_words(wanted & ~is_last, start, first * row.size, words, range(own - wide, own), wide)
