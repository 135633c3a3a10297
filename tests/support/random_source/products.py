"""Steps that multiply matrices of every type, from memory or from registers."""

from random_source.memory import like

import turnout as tn


def _problem(w):
    m, n = 16 * w.warps[0], 16 * w.warps[1] * w.pick(1, 2, 2, 4)
    dtype = w.pick(tn.i8, tn.i8, tn.u8, *w.floats)
    if dtype.is_fp8 and w.capability == 90 and w.warps[0] % 4:  # There only `wgmma` takes it.
        dtype = tn.f16
    return m, n, w.pick(32, 64) if dtype.bits == 8 else w.pick(16, 32, 64), dtype


def _loaded(w, shape, dtype, k_axis, trip):
    """Straight from a tensor that either axis runs along."""
    is_turned = w.chance(0.5)
    coordinates = [w.pick("item", "0")] * 2
    coordinates[k_axis] = trip
    if is_turned:
        shape, coordinates = shape[::-1], coordinates[::-1]
    x = w.tensor("In", dtype, w.values(dtype, [3 * size - w.pick(0, 0, 16) for size in shape]))
    return f"tn.load({x}.tiled{shape}[{', '.join(coordinates)}]){'.T' if is_turned else ''}"


def _operand(w, shape, dtype, k_axis, trip):
    match w.rng.randrange(6):
        case 0 | 1:
            return like(w, shape, dtype).name
        case 2 if dtype in (tn.f16, tn.bf16):  # 4-bit weights, with a scale for each row
            rows, k = shape if k_axis else shape[::-1]
            words = w.tensor("In", tn.i32, w.values(tn.i32, (2 * rows, 3 * k // 8)))
            scales = w.tensor("In", dtype, w.values(dtype, (3, 2 * rows)))
            nibbles = f"tn.unpack4(tn.load({words}.tiled({rows}, {k // 8})[item, {trip}]), tn.{dtype})"
            weights = f"(({nibbles} - 8) * tn.load({scales}[{trip}].tiled({rows})[item])[:, None]).to(tn.{dtype})"
            return weights if k_axis else f"{weights}.T"
    return _loaded(w, shape, dtype, k_axis, trip)


def _product(w, m, n, k, dtype, trip):
    a, b = _operand(w, (m, k), dtype, 1, trip), _operand(w, (k, n), dtype, 0, trip)
    return f'tn.matmul({a}, {b}, precision="tf32")' if dtype is tn.f32 else f"{a} @ {b}"


def _result(w, expression, dtype):
    if dtype.kind == "int":
        w.let(expression)
    else:
        w.small(expression, w.pick(*w.floats))


def product(w):
    m, n, k, dtype = _problem(w)
    if left := w.any(lambda tile: tile.shape in ((m, 32), (m, 64))):
        k, w.unused[left] = left.shape[1], None
    _result(w, _product(w, m, n, k, dtype, w.scalar()), dtype)


def summed_products(w):
    """A loop that may be pipelined, with a vector of scales."""
    m, n, k, dtype = _problem(w)
    sums = tn.i32 if dtype.kind == "int" else tn.f32
    total, trip = w.define(f"tn.var(tn.zeros(({m}, {n}), tn.{sums}))"), w.name("k")
    w.schedule["depth"] = w.pick(1, 2, 3)
    with w.block(f"for {trip} in tn.loop({w.pick('3', 'item + 1', 'item * 2')}):", trip):
        term = _product(w, m, n, k, dtype, trip)
        if w.chance(0.4):
            size, axes = w.pick((m, ":, None"), (n, "None, :"))
            scales = w.tensor("In", sums, w.values(sums, (3, w.pick(size, 2 * size - 1))))
            term = f"({term}) * tn.load({scales}[{trip}].tiled({size})[item % 2], fill={w.pick(0, 1)})[{axes}]"
        w.line(f"{total} += {term}")
    _result(w, f"{total}.copy()", dtype)
