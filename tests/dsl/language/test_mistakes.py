"""A mistake in a kernel or its schedule is reported at the user's line, with the values involved and a way out."""

import inspect
import re
from typing import Annotated

import numpy as np
import pytest

import turnout as tn
from turnout._kernel import definition_of
from turnout.dsl.arch import Branch
from turnout.lowering.driver.build import lower_variant

MISTAKES = []


def mistake(message, arch=Branch.sm80, **schedule):
    """Registers a work item's body. The error must point at the line marked `# here`, if there is one."""
    return lambda body: MISTAKES.append(pytest.param(body, message, arch, schedule, id=body.__name__))


def tile(x, rows=64, columns=64, at=0):
    return tn.load(x.tiled(rows, columns)[at, 0])


def keep(y, value):
    tn.store(y.tiled(*value.shape)[0, 0], value.to(tn.f32))


@mistake("Python cannot branch on a scalar of boolean.*tn.when")
def python_if(x, y):
    if x.shape[0] > 3:  # here
        pass


@mistake("tn.cdiv needs a positive divisor, not -2")
def negative_divisor(x, y):
    tn.cdiv(x.shape[0], -2)  # here


@mistake("Python needs a number here.*tn.loop")
def python_range(x, y):
    range(x.shape[0])  # here


@mistake(r"`total` is rebound at test_mistakes.py:\d+ and read on the next trip.*tn.var")
def rebound_tile(x, y):
    total = tn.zeros((64, 64))
    for j in tn.loop(4):
        total = total + tile(x, at=j)  # here


@mistake("changes a Python value that its next trip reads")
def rebound_number(x, y):
    count, total = 0, tn.var(0)
    for _ in tn.loop(4):  # here
        count += 2
        total += count


@mistake(r"`last` was made at .* does not exist after it")
def used_after_its_branch(x, y):
    with tn.when(x.shape[0] > 0):
        last = tile(x)
    last + 1  # here


@mistake("cannot be left by `break`")
def early_exit(x, y):
    for _ in tn.loop(4):  # here
        break


@mistake(r"shapes \(64, 64\) and \(32, 64\) do not broadcast")
def shapes(x, y):
    tile(x) + tile(x, 32)  # here


@mistake(r"the view of y holds f32, but this is a \(64, 64\) tile of f16; convert it with .to\(tn.f32\)")
def store_dtype(x, y):
    tn.store(y.tiled(64, 64)[0, 0], tile(x))  # here


@mistake(r"needs a view whose sizes are static and positive, not a \(m, k\) view of x")
def whole_tensor(x, y):
    tn.load(x)  # here


@mistake("tn.store cannot use x, which is declared tn.In")
def store_to_input(x, y):
    tn.store(x[0, 0], 0)  # here


@mistake("index -1 does not count from the end")
def negative_index(x, y):
    x[-1]  # here


@mistake(r"index 64 is outside an axis of size 64 of a \(64, 64\) tile of f16 \(`scores`\)")
def index_outside_a_tile(x, y):
    scores = tile(x)
    scores[64]  # here


@mistake(r"a slice of .* \(`acc`\) must be static")
def run_time_slice_of_a_variable(x, y):
    acc = tn.var(tile(x))
    acc[: x.shape[0]]  # here


@mistake(r"shapes \(64, 64\) of `wide` and \(64, 32\) of `narrow` do not broadcast")
def named_shapes(x, y):
    wide, narrow = tile(x), tile(x, columns=32)
    wide + narrow  # here


@mistake(r"has 4,096 elements, so it cannot take the shape \(-1, 48\)")
def uneven_reshape(x, y):
    tile(x).reshape(-1, 48)  # here


@mistake("may differ only in axis 0")
def uneven_concatenation(x, y):
    tn.concatenate([tile(x), tile(x, columns=32)])  # here


@mistake("one i32 takes 2 elements along the last axis")
def uneven_bitcast(x, y):
    tile(x, columns=1).bitcast(tn.i32)  # here


@mistake("300 does not fit an i8")
def large_literal(x, y):
    tile(x).to(tn.i8) + 300  # here


@mistake("k must be a static integer from 1 to 64")
def too_many_greatest(x, y):
    tn.topk(tile(x), 65)  # here


@mistake(r"takes a function, as in tn.while_loop\(lambda")
def while_on_a_value(x, y):
    for _ in tn.while_loop(x.shape[0] > 0):  # here
        pass


@mistake("tn.break_if must stand in a tn.loop.*tn.return_if")
def break_with_no_loop(x, y):
    tn.break_if(x.shape[0] > 0)  # here


@mistake("`seen` is changed inside the block")
def python_after_an_exit(x, y):
    seen = 0
    for j in tn.loop(4):
        tn.break_if(j > x.shape[0])
        seen = 1  # here
    keep(y, tile(x) * seen)


@mistake("so the loop can neither end early", order=("a",))
def ordered_loop_with_an_exit(x, y):
    for j in tn.loop(4):  # here
        with tn.stage("a"):
            keep(y, tile(x, at=j))
            tn.break_if(j > x.shape[0])


@mistake("tn.atomic_max cannot use y, which is declared tn.Out")
def atomic_on_an_output(x, y):
    tn.atomic_max(y[0, 0], 1.0)  # here


@mistake("there is no `mask=` here. A view has edges of its own.*fill=")
def tritons_mask(x, y):
    tn.load(x.tiled(64, 64)[0, 0], mask=True)  # here


@mistake(r"Turnout has no `program_id`.*tn.tiles\(m, n\)")
def tritons_program_id(x, y):
    tn.program_id(0)  # here


@mistake(r"`tl.arange` is Triton's.*tn.indices\(n\)")
def tritons_arange(x, y):
    import triton.language as tl

    tl.arange(0, 64)  # here


@mistake(r"`tl.exp` is Triton's. Try `tn.exp`")
def tritons_module_with_no_import(x, y):
    tl.exp(tile(x))  # here  # noqa: F821


@mistake(r"is no pointer; index it, as in x\[offsets\]")
def tritons_pointers(x, y):
    tn.load(x + tn.indices(64)[0])  # here


@mistake(r"tn.loop takes no step.*tn.cdiv\(n, step\)")
def loop_with_a_step(x, y):
    tn.loop(0, 64, 16)  # here


@mistake("tn.indices takes one shape")
def indices_from_a_start(x, y):
    tn.indices(0, 32)  # here


@mistake("there is no `dim=` here. Write `axis=`")
def torchs_dim(x, y):
    tile(x).sum(dim=1)  # here


@mistake(r"exponent of \*\* must be static.*`1 << n`")
def run_time_exponent(x, y):
    2 ** x.shape[0]  # here


@mistake("tn.reduce takes two arguments.*each is a tuple")
def tritons_combine(x, y):
    tn.reduce(lambda a, b, c, d: (a + c, b + d), (tile(x), tile(x)), 1)  # here


@mistake(r"a tile has no `.mean`. Write `t.sum\(axis\) / n`")
def numpys_mean(x, y):
    tile(x).mean(1)  # here


@mistake(r"a tile has no `.float`. Write `t.to\(tn.f32\)`")
def torchs_float(x, y):
    tile(x).float()  # here


@mistake("NumPy cannot compute with a tile.*tn.log")
def numpys_function(x, y):
    np.log(tile(x))  # here


@mistake("a view .* has no arithmetic. Read it with tn.load")
def a_product_with_no_load(x, y):
    x.tiled(16, 16)[0, 0] @ tile(x)  # here


@mistake("a view .* has no arithmetic. Read it with tn.load")
def a_scaled_tensor(x, y):
    2 * x  # here


@mistake("a view .* has no arithmetic. Read it with tn.load")
def an_ordered_tensor(x, y):
    _ = x > 0  # here


@mistake("a view .* has no `.sum`. Read it with tn.load")
def a_sum_with_no_load(x, y):
    x.tiled(16, 16)[0, 0].sum(1)  # here


@mistake(r"not the tuple .*unpack it, as in `\(i,\) = tn.indices")
def indices_that_are_not_unpacked(x, y):
    tile(x) + tn.indices(16)  # here


@mistake(r"a tile has no `.flatten`. Write `t.reshape\(-1\)`")
def numpys_flatten(x, y):
    tn.var(tile(x)).flatten()  # here


@mistake(r"Turnout has no `atomic_or`.*tn.atomic_cas\(view, old, old \| t\)")
def tritons_atomic_or(x, y):
    tn.atomic_or(y[0, 0], 1)  # here


@mistake("Turnout has no `abs`")
def the_package_by_another_name(x, y):
    language = tn
    language.abs(tile(x))  # here


@mistake(r"fit an i32; for the same bits write -1640531527, or convert the tile with .to\(tn.u32\)")
def unsigned_constant(x, y):
    x.shape[0] * 0x9E3779B9  # here


@mistake(r"fit an i64; for the same bits write -7046029254386353131\n")
def unsigned_wide_constant(x, y):
    x.shape[0].to(tn.i64) * 0x9E3779B97F4A7C15  # here


@mistake(r"-16 does not fit a u32; for the same bits write 0xfffffff0\n")
def negative_mask(x, y):
    x.shape[0].to(tn.u32) & ~15  # here


@mistake(r"4294967296 does not fit an i32\n")
def constant_with_too_many_bits(x, y):
    x.shape[0] * 2**32  # here


@mistake(r"no bits can be read as booleans; .to\(tn.boolean\)")
def bitcast_to_booleans(x, y):
    tile(x).bitcast(tn.boolean)  # here


@mistake("a view takes no `...`; write `:`")
def ellipsis_in_a_view(x, y):
    x[0:16, ...]  # here


@mistake("a view takes no None; load it")
def new_axis_in_a_view(x, y):
    x[0:16, None, 0:32]  # here


@mistake(r"a \(4, k\) view of x is no pointer")
def a_slice_is_described_by_its_length(x, y):
    x[0:4] + 1  # here


@mistake("take a tile of counters.*not a shape")
def random_numbers_of_a_shape(x, y):
    tn.rand(1, (16, 32))  # here


@mistake("@ .*f32 and f16")
def matmul_dtype(x, y):
    tile(x).to(tn.f32) @ tile(x)  # here


@mistake("mma.sync cannot form a product of m=64, n=64, k=24 .* k must be a multiple of 16")
def matmul_depth(x, y):
    keep(y, tile(x, 64, 24) @ tile(x, 64, 24).T)  # here


@mistake(r"wgmma cannot form .* warps=\(8, 1\): m must be a multiple of 128", Branch.sm90, warps=(8, 1))
def matmul_rows(x, y):
    keep(y, tile(x) @ tile(x))  # here


@mistake("a partial sum can only start from zeros")
def untotalled(x, y):
    keep(y, tn.exp(tile(x).partial_sum(axis=1)))  # here


@mistake("gives each thread 4096 values, and the limit is 1024")
def too_many_values(x, y):
    keep(y, tn.load(x.tiled(1024, 512)[0, 0]))  # here


@mistake(
    r"on sm86, .* needs 131,072 bytes of shared memory \(x 8 x 8,192, x 8 x 8,192\), and a block has 101,376",
    Branch.sm86,
    depth=8,
)
def too_much_shared_memory(x, y):
    acc = tn.var(tn.zeros((64, 64)))
    for j in tn.loop(x.shape[0]):
        acc += tile(x, at=j) @ tile(x, at=j)
    keep(y, acc)


@mistake("depth of 2, but it cannot be loaded ahead: its address depends on `at`, a variable", depth=2)
def carried_address(x, y):
    acc, at = tn.var(tn.zeros((64, 64))), tn.var(0)
    for _ in tn.loop(x.shape[0]):
        acc += tn.load(x.tiled(64, 64)[at, 0]) @ tile(x)  # here
        at += 2
    keep(y, acc)


@mistake("runs stage 'use' before the same trip's stage 'make' .* through `made`", order=("use", "make"))
def broken_order(x, y):
    for j in tn.loop(4):
        with tn.stage("make"):
            made = tile(x, at=j) * 2
        with tn.stage("use"):
            tn.store(y.tiled(64, 64)[j, 0], made.to(tn.f32))  # here


@mistake("split=True needs comparisons")
def unsplittable(x, y):
    for j in tn.loop(4):
        with tn.when(j % 2 == 0, split=True):  # here
            keep(y, tile(x))


@mistake("the schedule's depth names 'z', but the kernel's loads and shared tiles are: x", depth={"z": 2})
def unknown_name(x, y):
    keep(y, tile(x))


@mistake("the schedule's cluster needs sm90", cluster=(2, 1))
def cluster_on_ampere(x, y):
    keep(y, tile(x))


@mistake("must give each element an offset of its own", layouts={"shared": tn.Layout((64, 64), (32, 1))})
def overlapping_layout(x, y):
    keep(y, tn.shared(tile(x)))  # here


@mistake(r"wgmma cannot read 'x' in the layout .*\(_72,_1\)", Branch.sm90, layouts={"x": tn.Layout((64, 64), (72, 1))})
def layout_unknown_to_wgmma(x, y):
    keep(y, tile(x) @ tile(x))  # here


@mistake("a tile of indices must hold integers, not f16")
def float_indices(x, y):
    x[tile(x)]  # here


@mistake(r"indices of shapes \(4,\) and \(8,\) do not broadcast")
def unequal_indices(x, y):
    x[tn.indices(4)[0], tn.indices(8)[0]]  # here


@mistake("already indexed by tiles; give them all in one index")
def indexed_twice(x, y):
    x[tn.indices(4)[0]][:, tn.indices(8)[0]]  # here


@mistake("axis 0 of .* comes from tiles of indices, so it cannot be cut")
def gathered_axis_cut(x, y):
    x[tn.indices(64)[0]].tiled(32, 32)[1, 0]  # here


@mistake(r"the fill for x has shape \(\), but this is a \(64, 64\) tile")
def tile_as_fill(x, y):
    tn.load(x.tiled(64, 64)[0, 0], fill=tile(x))  # here


@mistake("neither true nor false; tn.given says")
def python_if_on_a_view(x, y):
    if x:  # here
        pass


@mistake("second argument is a name for schedules, not -1.0; a fill goes in as fill=")
def fill_by_position(x, y):
    tn.load(x[0, 0], -1.0)  # here


@mistake("e4m3 needs sm89, sm90 or sm120, and this is compiled for sm86", Branch.sm86)
def fp8_on_ampere(x, y):
    keep(y, tile(x).to(tn.e4m3))  # here


@mistake(r"@ on e4m3 needs wgmma, so warps\[0\] must be a multiple of 4", Branch.sm90, warps=(2, 2))
def fp8_with_no_warpgroup(x, y):
    narrow = tn.shared(tile(x).to(tn.e4m3))
    keep(y, narrow @ narrow.T)  # here


@mistake(
    "@ reads an e4m3 operand only along k.*the schedule states",
    Branch.sm90,
    layouts={"narrow": tn.Layout((64, 64), (1, 64))},
)
def fp8_stated_across_k(x, y):
    narrow = tn.shared(tile(x).to(tn.e4m3), "narrow")
    keep(y, narrow @ narrow.T)  # here


def stated(x, y):
    held = tn.load(x.tiled(64, 64)[0, 0])  # here
    keep(y, held)


for fault, layout in {
    "has 64 threads, but the schedule has 128": tn.Layout((64, 64)),
    r"gives element \(0, 32\) .* to no thread": tn.Layout((128, 16)),
    "reaches outside the tile": tn.Layout((128, 32), (1, 256)),
    "must be static, with two modes": tn.Layout(4096),
    "gives a thread the same element twice": tn.Layout((128, (2, 32)), (1, (0, 128))),
}.items():
    mistake(f"held.*{fault}", register_layouts={"held": layout})(stated)


@mistake(
    "register_layouts names 'hold', but the kernel's tiles are: held, value, x", register_layouts={"hold": tn.Layout(1)}
)
def unknown_tile(x, y):
    held = tile(x)
    keep(y, held)


@mistake(
    r"axis 0 of `result`, of shape \(64, 64\), needs two layouts: the matmul at .* register_layouts",
    register_layouts={"result": tn.Layout((128, 32))},
)
def stated_against_a_matmul(x, y):
    result = tile(x) @ tile(x)
    keep(y, result)


@mistake(r"each thread must hold 512 registers here .* it has 255. Give the schedule a smaller tile")
def too_many_registers(x, y):
    keep(y, tile(x, 256) @ tile(x, 256).T)  # here


@mistake("a wgmma of 128 columns needs 90 registers .* start with 80", Branch.sm90, warps=(8, 1), resident=2)
def too_few_registers_for_a_wgmma(x, y):
    keep(y, tile(x, 128) @ tile(x, 128).T)  # here


@mistake(
    r"a multiprocessor holds 1536 threads, and warps=\(8, 1\) and resident=8", Branch.sm86, warps=(8, 1), resident=8
)
def too_many_resident_blocks(x, y):
    keep(y, tile(x))


@mistake("blocks.* needs sm90", blocks=2)
def shared_tiles_on_ampere(x, y):
    keep(y, tile(x))


@mistake("tn.scan takes a function first")
def scan_with_its_arguments_swapped(x, y):
    tn.scan(tile(x), tn.maximum, 0)  # here


@mistake("a scan of 2 tiles needs a function that returns a tuple of 2")
def scan_with_one_result(x, y):
    tn.scan(lambda a, b: a[0] + b[0], (tile(x), tile(x)), 0)  # here


@mistake("axis 2")
def scan_along_no_axis(x, y):
    tn.cumsum(tile(x), 2)  # here


@mistake("add=True cannot use y, which is declared tn.Out; declare it tn.InOut")
def adding_to_an_output(x, y):
    tn.store(y[0, 0], 1, add=True)  # here


@pytest.mark.parametrize(("body", "message", "arch", "schedule"), MISTAKES)
def test_mistake(body, message, arch, schedule):
    @tn.kernel(schedule=tn.Schedule(**schedule))
    def mistaken(x: Annotated[tn.In, tn.f16, "m", "k"], y: Annotated[tn.Out, tn.f32, "m", "k"]):
        for _ in tn.tiles(1):
            body(x, y)

    with pytest.raises(tn.Error, match=message) as caught:
        lower_variant(definition_of(mistaken).trace(arch, {}), {})
    lines, first = inspect.getsourcelines(body)
    marked = [str(first + n) for n, line in enumerate(lines) if "# here" in line]
    assert re.match(rf"{re.escape(__file__)}:{marked[0] if marked else '[0-9]+'}: ", str(caught.value))
    assert "\n\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tile": (64, 0)}, r"tile must be positive integers, not \(64, 0\)"),
        ({"warps": 4}, "warps must be a tuple, not 4"),
        ({"warps": (8, 8)}, "product is at most 32"),
        ({"depth": 0}, "depth must be an integer from 1 to 16"),
        ({"turns": "scores"}, "turns must be a tuple, not 'scores'"),
        ({"order": ("a", tn.lag("a"))}, "stages that each appear once"),
        ({"balance": True}, "unless persistent=True"),
    ],
)
def test_a_schedule_checks_itself(fields, message):
    with pytest.raises(tn.Error, match=message):
        tn.Schedule(**fields)


def test_the_language_works_only_inside_a_kernel():
    with pytest.raises(tn.Error, match="only inside a kernel"):
        tn.zeros((4, 4))
