"""`turnout check` on kernels whose work items meet in memory, and on tensors of the narrow and wide integer types."""

import re

import mutants
import pytest
from bundles.building import command

KERNELS = """
from typing import Annotated

import turnout as tn

Rows, Sums = Annotated[tn.In, tn.f32, "m", 128], Annotated[tn.InOut, tn.f32, "m", 128]
Flags, Cell = Annotated[tn.InOut, tn.i32, "m"], Annotated[tn.InOut, tn.i32, 1]


def chain(back=1, early=False):
    @tn.kernel(check_inputs=lambda: {"m": 4})
    def running_sums(x: Rows, sums: Sums, flags: Flags):
        for (i,) in tn.tiles(x.shape[0]):
            tn.wait(flags[i - back])
            total = tn.load(sums[i - 1]) + tn.load(x[i])
            tn.store(flags[i - back], 0)
            if early:
                tn.signal(flags[i])
            tn.store(sums[i], total)
            if not early:
                tn.signal(flags[i])

    return running_sums


chained, unwaited, early, ahead = chain(), chain(back=9), chain(early=True), chain(back=-1)


@tn.kernel(check_inputs=lambda: {"m": 4})
def too_few(x: Rows, parts: Sums, count: Cell):
    for (i,) in tn.tiles(x.shape[0]):
        with tn.when(i == 3):
            tn.wait(count[0], 2)
        tn.store(parts[i], tn.load(x[i]) + tn.load(parts[tn.where(i == 3, 0, -1)]))
        tn.signal(count[0])


@tn.kernel(check_inputs=lambda: {"m": 4})
def locked(x: Rows, latest: Sums, lock: Cell):
    for (i,) in tn.tiles(x.shape[0]):
        for _ in tn.while_loop(lambda: tn.atomic_cas(lock[0], 0, 1) != 0):
            pass
        tn.store(latest[0], tn.load(x[i]))
        tn.atomic_exchange(lock[0], 0)


def probing(**inputs):
    @tn.kernel(check_inputs=lambda: inputs)
    def insert(keys: Annotated[tn.In, tn.i32, "n"], table: Flags):
        for (i,) in tn.tiles(keys.shape[0]):
            key = tn.load(keys[i]) + 1
            for probe in tn.while_loop(lambda: True):
                tn.break_if(tn.atomic_cas(table[(key + probe) % table.shape[0]], 0, key) == 0)

    return insert


overfull, roomy = probing(n=5, m=4), probing(n=3, m=4)


@tn.kernel
def compact(
    keep: Annotated[tn.In, tn.boolean, "m"],
    x: Annotated[tn.In, tn.i64, "m"],
    kept: Annotated[tn.Out, tn.i64, "m"],
    first: Annotated[tn.Out, tn.i64, 1],
    count: Cell,
):
    for (i,) in tn.tiles(tn.cdiv(x.shape[0], 64)):
        flags, values = tn.load(keep.tiled(64)[i]), tn.load(x.tiled(64)[i]) + 2**60
        places = tn.atomic_add(count[tn.where(flags, 0, -1)], 1)
        tn.store(kept[tn.where(flags, places, -1)], values)
        tn.store(first[tn.where(flags, places, -1)], values)


@tn.kernel
def widen(
    x: Annotated[tn.In, tn.i8, "n"],
    wide: Annotated[tn.Out, tn.i64, "n"],
    negative: Annotated[tn.Out, tn.boolean, "n"],
    key: tn.u32,
):
    for (i,) in tn.tiles(tn.cdiv(x.shape[0], 128)):
        values = tn.load(x.tiled(128)[i])
        tn.store(wide.tiled(128)[i], values.to(tn.i64) + 0x1000_0000_0000_0003 + key)
        tn.store(negative.tiled(128)[i], values < 0)
"""


@pytest.fixture
def kernels(tmp_path):
    (tmp_path / "mine.py").write_text(KERNELS)
    return tmp_path / "mine.py"


def check(kernels, name):
    return command(f"check {{}}:{name} --arch 80 -j 1", kernels)


def line_of(text):
    return f"mine.py:{KERNELS[: KERNELS.index(text)].count(chr(10)) + 1}"


def test_flags_start_at_zero_and_may_be_reset(kernels):
    status, out, _ = check(kernels, "chained")
    assert status == 0 and "Note" not in out, out


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("unwaited", ("total = ", "tn.store(sums[i]")),
        pytest.param("early", ("total = ", "tn.store(sums[i]"), marks=pytest.mark.long),
        ("too_few", ("tn.store(parts[i]",)),
    ],
)
def test_data_that_no_flag_orders_races(kernels, name, lines):
    status, out, _ = check(kernels, name)
    assert status == 1 and "no flag or lock orders these two" in out, out
    assert set(re.findall(r"(mine.py:\d+), PTX line", out)) == set(map(line_of, lines))


def test_a_wait_for_a_later_item_is_a_deadlock(kernels):
    status, out, _ = check(kernels, "ahead")
    assert status == 1 and f"{line_of('tn.wait(flags')}: deadlock" in out, out


def test_a_loop_that_its_inputs_never_end_is_reported(kernels):
    status, out, _ = check(kernels, "overfull")
    assert status == 1 and f"{line_of('for probe in')}: this loop has not ended after 5,000 trips" in out, out
    assert "check_inputs" in out and check(kernels, "roomy").status == 0


def test_spoiled_ordering(kernels):
    checker, compiled = mutants.prepared(f"{kernels}:chained", "sm80", "")
    ptx = compiled.files[0]["ptx"].decode()

    def fault(old, new):
        return checker.check(mutants.changed(compiled, 0, re.search(old, ptx), new), locates=False).fault

    assert "races with" in fault(r"\.release", ".relaxed")
    assert "races with" in fault(r"\.acquire", ".relaxed")
    assert re.search(r"deadlock.* of `flags` to change from 0", fault(r"red\.release[^;]*;", "fence.sc.gpu;"))
    # A card may start its blocks in any order, so their numbers will not do as items.
    item = re.search(r"atom\.\S*\s+(\S+),", ptx)[1]
    assert "Other blocks cannot start" in fault(r"atom\.[^;]*;", f"mov.u32 {item}, %ctaid.x;")


def test_results_that_depend_on_the_order_of_atomics(kernels):
    status, out, _ = check(kernels, "compact")
    assert status == 0, out
    assert re.findall(r"Note: (\w+) depends on the order of atomics, and is (.*)\.", out) == [
        ("first", "not compared"),
        ("kept", "compared only in sorted order"),
    ]
    checker, compiled = mutants.prepared(f"{kernels}:compact", "sm80", "")
    found = re.search(rf"(add.s64.*){2**60}", compiled.files[0]["ptx"].decode())
    assert (
        "kept holds other values" in checker.check(mutants.changed(compiled, 0, found, f"{found[1]}{2**60 + 1}")).fault
    )


def test_results_that_depend_on_who_takes_a_lock(kernels):
    status, out, _ = check(kernels, "locked")
    assert status == 0 and "compared only with one resident block" in out, out


def test_integers_are_compared_in_every_bit(kernels):
    checker, compiled = mutants.prepared(f"{kernels}:widen", "sm80", "")
    assert not checker.check(compiled).fault
    assert all(each.after["negative"].array.any() for each in checker.expected[:2])
    found = re.search(str(2**60 + 3), compiled.files[0]["ptx"].decode())
    fault = checker.check(mutants.changed(compiled, 0, found, str(2**60 + 2))).fault
    ours, theirs = re.match(r"wide\[0\] is (\d+), and the reference has (\d+)", fault).groups()
    assert int(ours) == int(theirs) - 1
