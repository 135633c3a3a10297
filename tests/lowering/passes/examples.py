"""For each pass, a small kernel that it has something to do on. `changes/` shows what it does."""

from typing import Annotated, NamedTuple

import turnout as tn
from turnout.dsl.arch import Branch

Vector = Annotated[tn.InOut, tn.f32, 128]
Left = Annotated[tn.In, tn.f16, 64, 256]
Right = Annotated[tn.In, tn.f16, 16, 256]
Result = Annotated[tn.Out, tn.f32, 64, 16]


def polynomial(x: Vector):
    for _ in tn.tiles(1):
        t = tn.load(x)
        square = t * t
        cube = square * t
        tn.store(x, (cube + 1) * (square - 2))


def sum_some_rows(table: Annotated[tn.In, tn.f32, "n", 128], x: Vector, first: tn.i32):
    for _ in tn.tiles(1):
        tn.store(x, tn.load(table.tiled(16, 128)[first, 0]).sum(axis=0)[0])


def copy_rows(x: Annotated[tn.In, tn.f32, "m", 128], y: Annotated[tn.Out, tn.f32, "m", 128]):
    for (i,) in tn.tiles(x.shape[0]):
        tn.store(y[i], tn.load(x[i]))


def differences(x: Vector):
    for _ in tn.tiles(1):
        (c,) = tn.indices(64)
        even, odd = tn.load(x[2 * c]), tn.load(x[2 * c + 1])
        tn.store(x[c + 64], odd - even)


def count_twice(x: Annotated[tn.Out, tn.i32, 128], y: Annotated[tn.Out, tn.i32, 128]):
    for _ in tn.tiles(1):
        (position,) = tn.indices(128)
        tn.store(x, position)
        tn.store(y, position)


def needless_branch(x: Vector):
    for (i,) in tn.tiles(4):
        with tn.when(i >= 0):
            tn.store(x, 1.0)


def swap_pairs_and_shift(x: Annotated[tn.InOut, tn.f32, 512]):
    for _ in tn.tiles(1):
        t = tn.load(x)
        tn.store(x.tiled(256)[0], t[::2] - t[1::2])
        tn.store(x.tiled(256)[1], t[1:257])


def square_each_place(x: Vector):
    for _ in tn.tiles(1):
        (position,) = tn.indices(128)
        tn.store(x, tn.shared(tn.load(x))[position * position])


def noise(x: Annotated[tn.Out, tn.u32, 512], seed: tn.i64):
    for _ in tn.tiles(1):
        (position,) = tn.indices(512)
        tn.store(x, tn.random_bits(seed, position))


def take_a_ticket(counter: Annotated[tn.InOut, tn.i32, 1], x: Vector):
    for _ in tn.tiles(1):
        ticket = tn.atomic_add(counter[0], 1)
        tn.store(x[ticket], 1.0)


def scale_halves(x: Annotated[tn.InOut, tn.f16, 1024]):
    for _ in tn.tiles(1):
        tn.store(x, tn.load(x) * 0.5 - 3)
        tn.store(x, tn.load(x) * 0.1)


def odd_sums(x: Annotated[tn.InOut, tn.f32, 5, 100]):
    for _ in tn.tiles(1):
        tn.store(x, tn.load(x).max(axis=1))


def gemm(a: Left, b: Right, c: Result):
    for _ in tn.tiles(1):
        acc = tn.var(tn.zeros((64, 16)))
        for j in tn.loop(8):
            acc += tn.load(a.tiled(64, 32)[0, j]) @ tn.load(b.tiled(16, 32)[0, j]).T
        tn.store(c, acc)


def gathered_gemm(rows: Annotated[tn.In, tn.i32, 64], a: Left, b: Right, c: Result):
    for _ in tn.tiles(1):
        acc, chosen = tn.var(tn.zeros((64, 16))), a[tn.load(rows)]
        for j in tn.loop(8):
            acc += tn.load(chosen.tiled(64, 32)[0, j]) @ tn.load(b.tiled(16, 32)[0, j]).T
        tn.store(c, acc)


def gemm_of_halves(a: Annotated[tn.In, tn.f16, 64, 16], c: Annotated[tn.Out, tn.f16, 64, 64]):
    for _ in tn.tiles(1):
        tile = tn.load(a)
        tn.store(c, (tile @ tile.T).to(tn.f16))


def gemm_into_a_sum(a: Annotated[tn.In, tn.f16, 64, 16], c: Annotated[tn.InOut, tn.f32, 64, 64]):
    for _ in tn.tiles(1):
        tile = tn.load(a)
        tn.store(c, tile @ tile.T, add=True)


def gemm_of_bytes(a: Annotated[tn.In, tn.e4m3, 64, 1024], b: Annotated[tn.In, tn.e4m3, 16, 1024], c: Result):
    for _ in tn.tiles(1):
        acc = tn.var(tn.zeros((64, 16)))
        for j in tn.loop(8):
            acc += tn.load(a.tiled(64, 128)[0, j]) @ tn.load(b.tiled(16, 128)[0, j]).T
        tn.store(c, acc)


def computed_bytes(a: Annotated[tn.In, tn.e4m3, 64, 32], b: Annotated[tn.In, tn.e4m3, 16, 32], c: Result):
    for _ in tn.tiles(1):
        left = (tn.load(a) @ tn.load(a.tiled(32)[0]).T).to(tn.e4m3)
        tn.store(c, left @ tn.load(b).T)


def staged(a: Annotated[tn.In, tn.f16, 128, 128], b: Right, c: Annotated[tn.Out, tn.f32, 128, 16]):
    for _ in tn.tiles(1):
        acc = tn.var(tn.zeros((128, 16)))
        for j in tn.loop(8):
            with tn.stage("prepare"):
                left = abs(tn.load(a.tiled(128, 16)[0, j]))
            with tn.stage("multiply"):
                acc += left @ tn.load(b.tiled(16, 16)[0, j]).T
        tn.store(c, acc)


def wide_gemm(a: Annotated[tn.In, tn.f16, 192, 16], c: Annotated[tn.Out, tn.f32, 192, 128]):
    for _ in tn.tiles(1):
        acc, left, right = tn.var(tn.zeros((192, 128))), tn.load(a), tn.load(a.tiled(128, 16)[0, 0], name="b")
        for _ in tn.loop(4):
            acc += left @ right.T
        tn.store(c, acc)


def turn_twice(x: Annotated[tn.InOut, tn.f32, 4, 32]):
    for _ in tn.tiles(1):
        for _ in tn.loop(2):
            tn.store(x, tn.shared(tn.load(x).T, "turned").T + 1)


def shared_operand(a: Annotated[tn.In, tn.f16, 64, 16], c: Annotated[tn.Out, tn.f32, 64, 64]):
    for _ in tn.tiles(1):
        tile = tn.shared(abs(tn.load(a)), "tile")
        tn.store(c, tile @ tile.T)


def normalise(x: Vector):
    for _ in tn.tiles(1):
        t = tn.load(x)
        tn.store(x, t / t.sum(axis=0))


def running_sum(x: Vector):
    for _ in tn.tiles(1):
        tn.store(x, tn.cumsum(tn.load(x), axis=0))


def mask_the_end(x: Vector, length: tn.i32):
    for _ in tn.tiles(1):
        tn.store(x, tn.where(tn.indices(128)[0] + 1 < tn.clamp(length, 0, 128), 1.0, 0.0))


def mask_a_band(x: Annotated[tn.Out, tn.f32, 2048], first: tn.i32, end: tn.i32):
    for _ in tn.tiles(1):
        (column,) = tn.indices(2048)
        tn.store(x, tn.where((column >= tn.clamp(first, 0, 2048)) & (column < tn.clamp(end, 0, 2048)), 1.0, 0.0))


def rescale(x: Vector, factor: tn.f32):
    for _ in tn.tiles(1):
        acc = tn.var(tn.load(x))
        with tn.stage("rescale"):
            acc *= factor
        tn.store(x, acc)


def halve_late_trips(x: Vector, edge: tn.i32):
    for _ in tn.tiles(1):
        acc = tn.var(tn.load(x))
        for j in tn.loop(8):
            with tn.when(j >= edge, split=True):
                acc *= 0.5
            acc += 1
        tn.store(x, acc)


def shift_and_divide(x: Annotated[tn.Out, tn.i32, 8], amount: tn.i32):
    for (i,) in tn.tiles(8):
        tn.store(x[i], (i << amount) + i // 3)


def scale_by_item(x: Vector, factor: tn.f32):
    for (i,) in tn.tiles(1):
        tn.store(x, tn.load(x) * (factor * i))


def scale_by_rows(factors: Annotated[tn.In, tn.f32, 8], x: Vector):
    for _ in tn.tiles(1):
        acc = tn.var(tn.load(x))
        for j in tn.loop(8):
            acc *= tn.load(factors[j])
        tn.store(x, acc)


class Example(NamedTuple):
    function: object
    branch: Branch = Branch.sm80
    schedule: tn.Schedule = tn.Schedule()


EXAMPLES = {
    "fuse_multiply_adds": Example(polynomial),
    "pad_clusters": Example(copy_rows, Branch.sm90, tn.Schedule(cluster=(2, 1))),
    "find_dense_axes": Example(differences),
    "bound_indices": Example(sum_some_rows),
    "rebuild_indices": Example(count_twice),
    "simplify": Example(needless_branch),
    "fuse_accumulations": Example(gemm),
    "round_products": Example(polynomial),
    "select_atoms": Example(gemm, Branch.sm90),
    "promote_to_shared": Example(gemm, Branch.sm120, tn.Schedule(depth=3)),
    "join_pipelines": Example(gemm),
    "read_shared": Example(turn_twice),
    "infer_layouts": Example(gemm),
    "expand_regroups": Example(swap_pairs_and_shift),
    "address_lookups": Example(square_each_place),
    "group_counters": Example(noise),
    "expand_atomics": Example(take_a_ticket),
    "address_atomics": Example(take_a_ticket),
    "pair_halves": Example(scale_halves),
    "masks_to_bits": Example(mask_a_band),
    "pad_tiles": Example(odd_sums),
    "permute_k": Example(computed_bytes, Branch.sm89),
    "finish_reductions": Example(normalise),
    "expand_scans": Example(running_sum),
    "route_stores": Example(gemm_of_halves),
    "distribute_indices": Example(mask_the_end),
    "skip_if_one": Example(rescale, schedule=tn.Schedule(skip_if_one=("rescale",))),
    "software_pipeline": Example(staged, schedule=tn.Schedule(order=(tn.lag("multiply"), "prepare"))),
    "pipeline_cp_async": Example(gemm, schedule=tn.Schedule(depth=2)),
    "expand_matmuls": Example(gemm),
    "prefetch_fragments": Example(gemm, schedule=tn.Schedule(depth=2)),
    "split_loops": Example(halve_late_trips),
    "specialise_warps": Example(gemm, Branch.sm90, tn.Schedule(depth=2)),
    "prefetch_registers": Example(scale_by_rows, schedule=tn.Schedule(depth={"factors": 2})),
    "promote_sums": Example(gemm_of_bytes, Branch.sm90),
    "multi_buffer": Example(turn_twice, schedule=tn.Schedule(depth={"turned": 2})),
    "stage_additions": Example(gemm_into_a_sum, Branch.sm90),
    "allocate_shared": Example(gemm, Branch.sm90, tn.Schedule(depth=2)),
    "place_barriers": Example(turn_twice),
    "place_waits": Example(gemm, Branch.sm90, tn.Schedule(depth=2)),
    "ping_pong": Example(staged, Branch.sm90, tn.Schedule(warps=(8, 1), turns=("multiply",))),
    "expand_staging": Example(gemm_of_halves, Branch.sm90),
    "place_fences": Example(shared_operand, Branch.sm90),
    "assign_barriers": Example(gemm, Branch.sm90),
    "hoist_gathered_rows": Example(gathered_gemm, schedule=tn.Schedule(depth=2)),
    "unmask_copies": Example(gemm, schedule=tn.Schedule(depth=2)),
    "address_accesses": Example(copy_rows),
    "guard_integers": Example(shift_and_divide),
    "choose_divisions": Example(shift_and_divide),
    "rematerialise_addresses": Example(wide_gemm),
    "vary_descriptors": Example(gemm, Branch.sm90),
    "distribute_work": Example(gemm_into_a_sum, Branch.sm90, tn.Schedule(persistent=True, balance=True)),
    "hoist_broadcasts": Example(scale_by_item),
    "common_subexpressions": Example(polynomial),
}
