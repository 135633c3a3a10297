"""Register tiles in the order that the matrix instructions want, and the ldmatrix and stmatrix that move them.

A thread's values of one row come in runs: a word of an operand, or two neighbours of an accumulator. They are stored
run by run, and then in the same way for each further 16 rows:

             an accumulator or a left operand          a right operand, as (n, k)
    row 0    0 1    4 5    8  9    12 13               0 1    2 3     8  9    10 11
    row 8    2 3    6 7   10 11    14 15               4 5    6 7    12 13    14 15
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import cutlass.cute as cute
from cutlass import Float16, Float32, Int32

from turnout.lowering.emit.device.memory import SMEM, vector
from turnout.lowering.emit.device.scalars import pick_bytes, where
from turnout.lowering.emit.device.tiles import assign, coordinates_of


def fragment_tile(rows: int, columns: int, dtype: Any, run: int = 0) -> cute.Tensor:
    """A thread's (row, column) values, stored in the order of the matrix instructions' fragments."""
    run = run or (4 if dtype.width == 8 else 2)
    layout = cute.make_layout(((2, rows // 2), (run, columns // run)), stride=((run, 2 * columns), (1, 2 * run)))
    return cute.make_tensor(cute.make_rmem_tensor(rows * columns, dtype).iterator, layout)


def right_fragment_tile(rows: int, columns: int, dtype: Any) -> cute.Tensor:
    """The same for a right operand, of which one instruction takes two runs of one row."""
    step = 64 // dtype.width
    shape, stride = ((2, rows // 2), (step, columns // step)), ((step, 2 * columns), (1, 2 * step))
    return cute.make_tensor(
        cute.make_rmem_tensor(rows * columns, dtype).iterator, cute.make_layout(shape, stride=stride)
    )


def turned(tile: cute.Tensor) -> cute.Tensor:
    """The same storage, with rows and columns swapped."""
    return cute.make_tensor(tile.iterator, cute.select(tile.layout, mode=[1, 0]))


def blocks_in(tile: cute.Tensor) -> tuple[int, int]:
    """An operand's blocks of 16 rows by 32 bytes, down and across. Each is four words to a thread."""
    rows, columns = cute.product_each(tile.shape)
    return rows // 2, columns * tile.element_type.width // 64


def words_of(tile: cute.Tensor) -> cute.Tensor:
    words = cute.size(tile) * tile.element_type.width // 32
    return cute.make_tensor(cute.recast_ptr(tile.iterator, dtype=Int32), words)


def as_a_operand(tile: cute.Tensor, dtype: Any) -> cute.Tensor:
    """The same storage as (one instruction's values, block of rows, step along k)."""
    down, steps = blocks_in(tile)
    run = 32 // dtype.width
    layout = cute.make_layout(((run, 2, 2), down, steps), stride=((1, run, 2 * run), 4 * run * steps, 4 * run))
    return cute.make_tensor(cute.recast_ptr(tile.iterator, dtype=dtype), layout)


def narrow(tile: cute.Tensor, kind: str, element: Callable[[int, int], Any]) -> None:
    """Rounds floats into an operand's registers. A plain conversion would sink between wgmmas, and stall them."""
    (_, down), (run, across) = tile.shape
    if run == 2:
        code = f"cvt.rn.{kind}x2.f32 {{$w0}}, {{$r1}}, {{$r0}};"
    elif kind in ("s8", "u8"):
        code = "{ .reg .b32 whole<4>, high; "  # From sm89 on, ptxas makes two instructions of all this.
        code += "".join(f"cvt.rzi.s32.f32 whole{e}, {{$r{e}}}; " for e in range(run))
        code += f"cvt.pack.sat.{kind}.s32.b32 high, whole3, whole2, 0; "
        code += f"cvt.pack.sat.{kind}.s32.b32 {{$w0}}, whole1, whole0, high; }}"
    else:
        code = (
            "{ .reg .b16 low, high; "
            f"cvt.rn.satfinite.{kind}x2.f32 low, {{$r1}}, {{$r0}}; "
            f"cvt.rn.satfinite.{kind}x2.f32 high, {{$r3}}, {{$r2}}; "
            "mov.b32 {$w0}, { low, high }; }"
        )
    words = words_of(tile)
    for column, block, half in coordinates_of((across, down, 2)):
        values = [element(2 * block + half, run * column + e) for e in range(run)]
        word = cute.arch.inline_ptx(code, write_only_types=[Int32], read_only_args=values)
        words[(block * across + column) * 2 + half] = word


def permute_k(target: cute.Tensor, tile: cute.Tensor) -> None:
    """Lane t holds columns 2t, 2t + 1, 2t + 8 and 2t + 9 of two rows, and gets 4t to 4t + 3, in two shuffles."""
    lane = cute.arch.lane_idx()
    odd, upper = lane & 1, (lane >> 1) & 1
    sent, kept = 0x5410 + odd * 0x2222, 0x5410 ^ (upper * 0x4444)
    partner = (lane & 28) + 2 * odd + upper
    held, wanted = words_of(tile), words_of(target)
    for n in range(0, cute.size(held), 2):
        first = cute.arch.shuffle_sync(pick_bytes(held[n], held[n + 1], sent), partner)
        second = cute.arch.shuffle_sync(pick_bytes(held[n], held[n + 1], sent ^ 0x2222), partner ^ 1)
        wanted[n] = pick_bytes(first, second, kept)
        wanted[n + 1] = pick_bytes(first, second, kept ^ 0x2222)


def permute_k_of_words(target: cute.Tensor, tile: cute.Tensor) -> None:
    """Lane t holds columns 2t and 2t + 1 of each eight, and gets t and t + 4, in two shuffles."""
    lane = cute.arch.lane_idx()
    odd, upper = lane & 1, (lane >> 1) & 1
    partner = (lane & 28) + 2 * odd + upper
    rows, columns = cute.product_each(tile.shape)
    for r, c in itertools.product(range(rows), range(0, columns, 2)):
        first = cute.arch.shuffle_sync(where(upper, tile[r, c + 1], tile[r, c], Float32), partner)
        second = cute.arch.shuffle_sync(where(upper, tile[r, c], tile[r, c + 1], Float32), partner ^ 2)
        target[r, c] = where(odd, second, first, Float32)
        target[r, c + 1] = where(odd, first, second, Float32)


def in_single_words(tile: cute.Tensor) -> cute.Tensor:
    """A copy of a tile that is stored as an accumulator, in the order of a left operand of 32 bits."""
    rows, columns = cute.product_each(tile.shape)
    copy = fragment_tile(rows, columns, tile.element_type, run=1)
    assign(copy, lambda r, c: tile[r, c])
    return copy


def in_pairs_of_words(tile: cute.Tensor) -> cute.Tensor:
    """The reverse: a copy of a tile of 32 bits, in the order of an accumulator."""
    rows, columns = cute.product_each(tile.shape)
    copy = fragment_tile(rows, columns, tile.element_type, run=2)
    assign(copy, lambda r, c: tile[r, c])
    return copy


def blocks_of(tile: cute.Tensor, address: Callable[[int, int], Any], step: int | None) -> Iterator[tuple[Any, Any]]:
    """For each block of 16 rows by 32 bytes: its registers, and the row of shared memory that this lane points at."""
    dtype = tile.element_type if tile.element_type.width == 16 else Float16  # Bytes move in pairs.
    blocks = as_a_operand(tile, dtype)
    for r, c in coordinates_of(blocks.shape[1:]):
        if step in (None, c):
            yield cute.coalesce(blocks[None, r, c]), vector(address(r, c), dtype, 8, SMEM)


def ldmatrix(op: Any, tile: cute.Tensor, address: Callable[[int, int], Any], step: int | None = None) -> None:
    for registers, row in blocks_of(tile, address, step):
        cute.copy(cute.make_copy_atom(op, row.element_type), row, registers)


def stmatrix(op: Any, tile: cute.Tensor, address: Callable[[int, int], Any]) -> None:
    for registers, row in blocks_of(tile, address, None):
        cute.copy(cute.make_copy_atom(op, row.element_type), registers, row)


def load_words(tile: cute.Tensor, address: Callable[[int, int], Any], step: int) -> None:
    """Where ldmatrix would have to transpose words, which it cannot, each has an address and a load of its own."""
    for r, c in itertools.product(range(cute.size(tile, mode=[0])), (2 * step, 2 * step + 1)):
        tile[r, c] = vector(address(r, c), tile.element_type, 1, SMEM)[0]


def even_bytes(permuted_k: bool) -> Any:
    """The selector that picks a lane's even column from two transposed matrices."""
    if permuted_k:
        return 0x6420
    # To avoid bank conflicts, the upper lanes of each four get their two matrices crossed.
    return 0x6420 ^ (cute.arch.lane_idx() & 2) * 0x2222


def ldmatrix_bytes(
    op: Any, tile: cute.Tensor, address: Callable[[int, int], Any], step: int, side: str, permuted_k: bool
) -> None:
    """Transposes bytes. Of each block's rows, the even ones take the place of the first eight."""
    halves = [(n, odd) for n in (0, 2) for odd in (0, 0x1111)]
    if side == "B":
        halves.sort(key=lambda half: half[1])
    even = even_bytes(permuted_k)
    for registers, row in blocks_of(tile, address, step):
        cute.copy(cute.make_copy_atom(op, row.element_type), row, registers)
        words = words_of(registers)
        picked = [pick_bytes(words[n], words[n + 1], even ^ odd) for n, odd in halves]
        for n, word in enumerate(picked):
            words[n] = word


def transpose_bytes(
    counts: Sequence[int], origin: Callable[..., Any], destination: Callable[..., Any], permuted_k: bool
) -> None:
    """Within shared memory. Each block's load starts before the last one's store, to hide its latency."""
    even = even_bytes(permuted_k) + (cute.arch.lane_idx() >> 4) * 0x1111

    def load(at: tuple[int, ...]) -> Any:
        code = "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 { {$w0}, {$w1}, {$w2}, {$w3} }, [{$r0}];"
        return cute.arch.inline_ptx(code, write_only_types=[Int32] * 4, read_only_args=[origin(*at)])

    blocks = coordinates_of(counts)
    coming = load(blocks[0])
    for number, at in enumerate(blocks, 1):
        words = coming
        if number < len(blocks):
            coming = load(blocks[number])
        picked = [pick_bytes(words[n], words[n + 1], even ^ odd) for n in (0, 2) for odd in (0, 0x1111)]
        code = "stmatrix.sync.aligned.m8n8.x4.shared.b16 [{$r0}], { {$r1}, {$r2}, {$r3}, {$r4} };"
        cute.arch.inline_ptx(code, read_only_args=[destination(*at), *picked])


def transpose_words(counts: Sequence[int], origin: Callable[..., Any], destination: Callable[..., Any]) -> None:
    """The same for words. Of each block a thread reads four from a column, and writes them side by side."""

    def load(r: int, c: int) -> cute.Tensor:
        words = cute.make_rmem_tensor(4, Int32)
        for n in range(4):
            words[n] = vector(origin(4 * r + n, c), Int32, 1, SMEM)[0]
        return words

    blocks = coordinates_of(counts)
    coming = load(*blocks[0])
    for number, at in enumerate(blocks, 1):
        words = coming
        if number < len(blocks):
            coming = load(*blocks[number])
        vector(destination(*at), Int32, 4, SMEM).store(words.load())
