"""How matrices lie in a warp's registers. Arrays of registers are (..., register, lane); lane 4g + t is (g, t).

An operand register holds one 8-row, 16-byte tile: g is the row, and t picks 4 bytes of it.

    A: registers 0 2     B, as N x K: 0 1     accumulator, 8 columns to 4 registers: 0,1  4,5  ...
                 1 3                          (t picks two neighbouring columns)     2,3  6,7  ...
"""

import numpy as np

from turnout.sim.numerics.dtypes import Array, DType


def widen(raw: Array, dtype: DType) -> Array:
    """Bytes or words of `dtype` values, as tensor cores read them: integers as i32, and floats as f32.

    An f32 is read as a tf32, which is to ignore its last 13 bits.
    """
    if dtype == np.float32:
        cut: Array = (raw.view(np.uint32) & 0xFFFF_E000).view(np.float32)
        return cut
    return raw.view(dtype).astype(np.int32 if dtype.kind in "iu" else np.float32)


def product(a: Array, b: Array) -> Array:
    """`a @ b.T` as f32. It is summed in f64, since BLAS's order may depend on an element's place, and a card's not."""
    exact: Array = a.astype(np.float64) @ b.astype(np.float64).swapaxes(-1, -2)
    return exact.astype(np.float32)


def integer_sum(a: Array, b: Array, accumulator: Array, saturates: bool = False) -> Array:
    """`a @ b.T + accumulator`, as an i32 that wraps or saturates."""
    # An f32 holds one instruction's sum exactly, and NumPy multiplies floats far faster.
    exact = a.astype(np.float32) @ b.astype(np.float32).swapaxes(-1, -2)
    total: Array = exact.astype(np.int64) + accumulator
    if saturates:
        total = np.clip(total, -(2**31), 2**31 - 1)
    return total.astype(np.int32)


def operand(registers: Array, tiles_down: int, dtype: DType) -> Array:
    """The (..., rows, K) matrix of an operand whose registers walk down its rows first."""
    *batch, count, _ = registers.shape
    tiles = np.ascontiguousarray(registers).view("V16").reshape(-1, count // tiles_down, 8 * tiles_down)
    return widen(np.ascontiguousarray(tiles.swapaxes(1, 2)), dtype).reshape(*batch, 8 * tiles_down, -1)


def accumulator_matrix(registers: Array) -> Array:
    """(batch, N / 2, 32) → (batch, 16, N)."""
    batch, count, _ = registers.shape
    return registers.reshape(batch, count // 4, 2, 2, 8, 4).transpose(0, 2, 4, 1, 5, 3).reshape(batch, 16, 2 * count)


def accumulator_registers(matrix: Array) -> Array:
    """(batch, 16, N) → (batch, N / 2, 32)."""
    batch, _, n = matrix.shape
    return matrix.reshape(batch, 2, 8, n // 8, 4, 2).transpose(0, 3, 1, 5, 2, 4).reshape(batch, n // 2, 32)
