"""Python in a kernel does what a reader of Python expects, or is refused at its line."""

import contextlib
import copy
import dataclasses
import functools
import inspect
import itertools
import math
import re
from typing import Annotated

import numpy as np
import pytest
import random_python

import turnout as tn

X, Out = Annotated[tn.In, tn.f32, "n"], Annotated[tn.Out, tn.f32, 1]
SIGN = 1.0
OPTIONS, LOGARITHMS = {}, {}


def run(body, values=(1, 2, 3, 4)):
    """Runs `body(x)` in a launch, and gives what it returns."""

    @tn.kernel
    def kernel(x: X, out: Out):
        for _ in tn.tiles(1):
            tn.store(out[0], body(x))

    out = np.zeros(1, np.float32)
    kernel(np.float32(values), out)
    return out[0]


def never(x):
    return x.shape[0] > 99


@dataclasses.dataclass
class Sums:
    total: object = None
    sign = 1.0

    def add(self, amount):
        self.total += amount

    @functools.cached_property
    def twice(self):
        return 2 * self.sign


@contextlib.contextmanager
def unless(condition):
    with tn.when(~condition):
        yield


# Each of these is refused at the line that is marked with what the error says.
REFUSED = []


def refused(body):
    REFUSED.append(body)


@refused
def a_number_is_rebound(x):
    sign = 1.0
    with tn.when(never(x)):
        sign = -1.0  # ! `sign` is changed inside the block .* whatever the condition. Make it a tn.var
    return sign


@refused
def a_view_is_rebound(x):
    source = x[0]
    with tn.when(never(x)):
        source = x[1]  # ! `source` is changed
    return tn.load(source)


@refused
def an_earlier_tile_is_chosen(x):
    chosen, other = tn.load(x[0]), tn.load(x[1])
    with unless(x.shape[0] > 0):
        chosen = other  # ! `chosen` is changed
    return chosen


@refused
def a_tile_takes_the_place_of_none(x):
    bias = None
    with tn.when(never(x)):
        bias = tn.load(x[0])  # ! `bias` is changed
    return 0.0 if bias is None else 1.0


@refused
def the_next_trip_reads_it(x):
    total = tn.var(0.0)
    sign = 1.0
    for k in range(2):
        total += sign
        with tn.when(never(x)):
            sign = -1.0 - k  # ! `sign` is changed
    return total


@refused
def an_attribute_is_set(x):
    sums = Sums()
    with tn.when(never(x)):  # ! `sums.sign` is changed inside this block
        sums.sign = -1.0
    return sums.sign


@refused
def a_list_grows(x):
    terms = [1.0]
    with tn.when(never(x)):  # ! `terms` is changed
        terms.append(2.0)
    return sum(terms)


@refused
def an_iterator_advances(x):
    weights = iter([1.0, 2.0])
    with tn.when(never(x)):  # ! `weights` is changed
        next(weights)
    return next(weights)


@refused
def a_helper_rebinds_it(x):
    sign = 1.0

    def flip():
        nonlocal sign
        sign = -sign

    with tn.when(never(x)):  # ! `sign` is changed
        flip()
    return sign


@refused
def a_global_is_rebound(x):
    global SIGN
    with tn.when(never(x)):  # ! `SIGN` is changed
        SIGN = -SIGN
    return SIGN


@refused
def a_loop_may_make_no_trip(x):
    found = 0.0
    for _ in tn.loop(x.shape[0] - 4):
        found = 1.0  # ! `found` is changed .* even if the loop made no trip
    return found


@refused
def python_counts_trips(x):
    count = 0.0
    for _ in tn.loop(4):
        count += 1  # ! `count` is changed .* recorded once
    return count


@refused
def a_loop_is_enumerated(x):
    total = tn.var(0.0)
    for n, j in enumerate(tn.loop(4)):  # ! `n` is changed .* recorded once
        total += tn.load(x[j]) if n < 2 else 0.0
    return total


@refused
def a_trip_is_continued(x):
    total = tn.var(0.0)
    for j in tn.loop(x.shape[0]):
        with tn.when(j == 1):
            continue  # ! cannot leave a tn.when.*tn.continue_if
        total += tn.load(x[j])
    return total


@refused
def a_range_is_broken(x):
    total = tn.var(0.0)
    for k in range(4):
        with tn.stage("test"), unless(x.shape[0] > k):
            if k > 1:
                break  # ! cannot leave a tn.when
        total += tn.load(x[k])
    return total


@refused
def a_helper_returns(x):
    with tn.when(never(x)):
        return -1.0  # ! cannot leave a tn.when
    return 1.0


@refused
def a_variable_has_a_second_name(x):
    peak = tn.var(1.0)
    old = peak
    peak.set(tn.maximum(old, 3.0))  # ! `old`, .* is a second name .*\.copy\(\)
    return tn.exp(old - peak)


@refused
def an_attribute_has_a_second_name(x):
    sums = Sums(tn.var(1.0))
    old = sums.total
    sums.add(old)
    return old


@refused
def a_variable_is_passed_twice(x):
    def step(old, peak):
        peak += 1  # ! `old`, in step, is a second name
        return old

    peak = tn.var(1.0)
    return step(peak, peak)


@refused
def two_flips_may_not_cancel(x):
    sign = 1.0
    for k in range(2):
        with tn.when(x.shape[0] > 4 * k):
            sign = -sign  # ! `sign` is changed
    return sign


@refused
def either_branch_sets_a_flag(x):
    found = 0.0
    for _ in tn.loop(3):
        for k in range(2):
            with tn.when(x.shape[0] > 9 + k):
                found = 1.0  # ! `found` is changed
    return found


@refused
def only_a_handler_reads_it(x):
    sign = 1.0
    with tn.when(never(x)):
        sign = -1.0  # ! `sign` is changed
    try:
        return OPTIONS["missing"]
    except KeyError:
        return sign


@refused
def a_global_dict_grows(x):
    with tn.when(never(x)):  # ! `OPTIONS` is changed
        OPTIONS["scale"] = 2.0
    return OPTIONS.get("scale", 1.0)


@refused
def an_attribute_is_added(x):
    sums = Sums()
    with tn.when(never(x)):  # ! `sums` is changed
        sums.scale = 2.0
    return getattr(sums, "scale", 1.0)


@refused
def a_count_advances(x):
    slots = zip(itertools.count(), "ab")
    with tn.when(never(x)):  # ! `slots.*` is changed
        next(slots)
    return next(slots)[0] * 1.0


@refused
def a_tile_is_updated_in_vain(x):
    def add(total, amount):
        total += amount  # ! `total \+= ...` only rebinds .* make it a tn.var

    total = tn.zeros(())
    add(total, 1.0)
    return total


@refused
def a_size_is_looked_up(x):
    return 1.0 if x.shape[0] in {4, 8} else 0.0  # ! cannot look up a scalar of i32 .*\(n == 4\) \| \(n == 8\)


@refused
def a_size_is_a_key(x):
    return {4: 1.0}.get(x.shape[0], 0.0)  # ! cannot look up


@refused
def a_view_is_compared(x):
    return tn.where(x[0] != 1, 1.0, 0.0)  # ! read it with tn.load


@refused
def a_static_condition_is_inverted(x):
    return tn.where(~(x.tiled(2)[0].shape[0] > 1), 1.0, 0.0)  # ! write `not`


@pytest.mark.filterwarnings("ignore:Bitwise inversion")
@pytest.mark.parametrize("body", REFUSED, ids=lambda body: body.__name__)
def test_refused(reference, body):
    lines, first = inspect.getsourcelines(body)
    marks = [(first + n, line.split("# ! ")[1].strip()) for n, line in enumerate(lines) if "# ! " in line]
    line, message = marks[0] if marks else (Sums.add.__code__.co_firstlineno + 1, "`old`, in an_attribute")
    with pytest.raises(tn.Error) as raised:
        run(body)
    assert re.match(rf".*test_python.py:{line}: .*{message}", str(raised.value))


# Each of these works, and gives the number that it is marked with.
WORKING = []


def gives(result):
    return lambda body: WORKING.append((body, result))


@gives(3)
def names_are_reused(x):
    total = tn.var(0.0)
    for k in range(2):
        with tn.when(x.shape[0] > k):
            weight, source = 1.0, x[k]
            total += weight * tn.load(source)
    with tn.when(never(x)):
        for k in range(3):
            weight = 2.0 + k
            total += weight
    return total + sum([0.0 * k for k in range(2)])


@gives(8)
def a_jump_skips_nothing_or_stays_inside(x):
    total = tn.var(0.0)

    def add(j):
        with tn.when(j != 1):
            for k in range(3):
                if k == 1:
                    break
                total.set(total + tn.load(x[j]))
            if total.shape:
                return total
            return

    for j in tn.loop(x.shape[0]):
        with tn.when(j >= 0):
            add(j)
            continue
    return total


@gives(-1)
def a_branch_or_a_loop_that_must_run_is_plain_python(x):
    sign = 2.0
    with tn.when(True):
        sign = 1.0
    for _ in tn.loop(3):
        sign = -1.0
    return sign


@gives(2)
def a_property_is_cached_in_a_branch(x):
    sums, total = Sums(), tn.var(0.0)
    with tn.when(never(x)):
        total += sums.twice
    return total + sums.twice


@gives(1 + 1 + 30)
def a_copy_keeps_the_earlier_value(x):
    peak = tn.var(1.0)
    old, older = peak.copy(), copy.deepcopy([peak])
    peak.set(30.0)
    return old + older[0] + peak


@gives(5 + 4)
def a_variable_is_changed_by_any_name(x):
    def bump(variable):
        variable += 1

    def bump_first():
        first.set(first + 1)

    first = tn.var(0.0) if x.dtype is tn.f32 else None
    sums = Sums(tn.var(0.0))
    for each in (first, sums.total):
        each += 1
        each.set(each + 1)
        bump(each)
        each += 1
    bump_first()
    return first + sums.total


@gives(2 * (1 + 2) + 2 * 10)
def temporaries_are_set_under_static_conditions(x):
    total, extra, is_biased = tn.var(0.0), None, True
    for k in range(2):
        for j in tn.loop(x.shape[0] // 2):
            if is_biased:
                weight = k + 1.0
                extra = tn.load(x[j + 2 * k])
            total += weight + (2 * extra if is_biased else 0)
    return total


@gives(10 + 2 * 3)
def scratch_fields_and_caches_change_nothing(x):
    sums, total = Sums(), tn.var(0.0)
    for j in tn.loop(x.shape[0]):
        sums.total = tn.load(x[j])
        total += sums.total * sums.sign
    for k in range(2):
        with tn.when(x.shape[0] > k):
            total += LOGARITHMS.setdefault(8, math.log2(8))
    return total * sums.sign


@gives(9 + 16)
def variables_are_unpacked_and_squared(x):
    both = [tn.var(3.0), tn.var(4.0)]
    low, high = both
    for each in both:
        each **= 2
    return low + high


@gives(2 + 1)
def a_tile_is_a_value_and_a_key(x):
    def doubled(tile):
        tile *= 2
        return tile

    ones = tn.full(4, 1.0)
    return {ones: doubled(ones).max(axis=0)[0]}[ones] + ones.max(axis=0)[0]


@pytest.mark.parametrize(("body", "result"), WORKING, ids=lambda item: getattr(item, "__name__", ""))
def test_working(reference, body, result):
    assert run(body) == result


def test_a_work_item_is_not_continued(reference):
    @tn.kernel
    def skips(x: X, out: Annotated[tn.Out, tn.f32, "n"]):
        for (i,) in tn.tiles(x.shape[0]):
            with tn.when(i == 1):
                continue
            tn.store(out[i], tn.load(x[i]))

    with pytest.raises(tn.Error, match=r"cannot leave a tn\.when.*\n    continue"):
        skips(*np.zeros((2, 4), np.float32))


def test_random_programs_against_plain_python(reference):
    outcomes = [random_python.outcome(seed) for seed in range(120)]
    assert outcomes.count("right") > 60 and outcomes.count("refused") > 10


@pytest.mark.parametrize("seed", [1000, 1001])
def test_random_programs_compiled(seed):
    assert random_python.outcome(seed) == "right"
