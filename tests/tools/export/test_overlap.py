"""C finds just the overlaps that NumPy's exact search finds for Python."""

import random
from collections import Counter

import pytest
from driver.library import library
from exported.building import exported_library
from exported.calling import CUDA, Tensor
from exported.comparing import CAPABILITIES, both
from exported.uncompiled import by_hand, write

import turnout as tn
from turnout.dsl.declarations import Strides, TensorType
from turnout.runtime.manifest import Interface

BASE = 1 << 50


@pytest.fixture(scope="module")
def compare(tmp_path_factory):
    library()
    folder = tmp_path_factory.mktemp("overlap")
    x = TensorType("x", "In", tn.f16, ("a", "b", "c"), Strides(unit=None))
    y = TensorType("y", "Out", tn.f32, ("d", "e", "f"), Strides(unit=None))
    write(folder / "bundle", Interface("copy", [x, y], {}, {}, {}), [by_hand({}, [{"kind": "address", "tensor": "y"}])])
    card = (CUDA, CAPABILITIES.index(90))
    with both(folder / "bundle", exported_library(folder / "bundle", folder / "c")) as sides:

        def compare(x, y, distance):
            """Each is a shape and strides. `x` has elements of two bytes, and starts this many bytes after `y`."""
            tensors = {"x": Tensor(BASE + distance, *x, (2, 16, 1), card), "y": Tensor(BASE, *y, (2, 32, 1), card)}
            return sides.compare("copy", tensors).code

        yield compare


def test_random_views(compare):
    draw = random.Random(0)

    def view():
        return tuple(draw.randint(1, 5) for _ in range(3)), tuple(
            draw.choice([1, 2, 3, 5, 8, 16, 37, 64]) for _ in range(3)
        )

    ends = Counter(compare(view(), view(), 2 * draw.randint(-150, 300)) for _ in range(1200))
    assert min(ends[code] for code in ("OK", "OverlapError", "ArgumentError")) > 150


def test_large_views_that_interleave(compare):
    rows = 50_000_000
    halves = ((rows, 8, 128), (2048, 128, 1))  # one of kv[:, 0] and kv[:, 1]
    assert compare(((rows, 8, 256), (4096, 256, 1)), halves, 4096) == "OK"
    assert compare(((rows, 8, 256), (4096, 256, 1)), halves, 4094) == "OverlapError"
    every_second, every_third = ((1, rows, 16), (0, 256, 1)), ((1, rows, 8), (0, 192, 1))  # rows of 256 bytes
    assert compare(every_second, every_third, 64) == "OK"
    assert compare(every_second, every_third, 256 + 30) == "OverlapError"
