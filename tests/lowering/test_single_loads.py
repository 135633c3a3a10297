"""Many masked loads of single elements, as a bias with any strides takes."""

from typing import Annotated

import numpy as np
import pytest

import turnout as tn
from turnout._kernel import definition_of
from turnout.dsl.arch import Branch
from turnout.lowering.driver.build import lower_variant

DTYPE = tn.Switch("dtype", tn.f16, tn.u32)
SHAPE = 32, 64


@tn.kernel
def corner(x: Annotated[tn.In, DTYPE, "m", "n", tn.Strides(unit=None)], out: Annotated[tn.Out, DTYPE, *SHAPE]):
    for _ in tn.tiles(1):
        tn.store(out, tn.load(x.tiled(*SHAPE)[0, 0], fill=7))


@pytest.mark.parametrize(("dtype", "kind"), [(tn.f16, np.float16), (tn.u32, np.uint32)], ids=["f16", "u32"])
def test_they_take_no_branch_and_keep_their_fill(dtype, kind):
    x, out = np.arange(19 * 90).astype(kind).reshape(19, 90)[:, ::2], np.zeros(SHAPE, kind)
    corner(x, out)
    assert np.array_equal(out, np.pad(x, ((0, 13), (0, 19)), constant_values=7))

    choice = {"dtype": dtype}
    ptx = lower_variant(definition_of(corner).trace(Branch.sm90, choice), choice).compile().files[0]["ptx"].decode()
    assert ptx.count("ld.global") == 16 and ptx.count("bra") < 4
