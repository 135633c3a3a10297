"""The gallery's kernels at small, ragged sizes. The benchmark checks them at a real model's."""

import dataclasses

import pytest
from on_card.inputs import DEVICE
from problems.gallery import assert_right

from turnout.dsl.arch import Branch
from turnout.tools.bench.gallery.table import exhibits
from turnout.tools.bench.scale import SMALL

pytestmark = pytest.mark.gpu
ON_THE_CARD = dataclasses.replace(SMALL, method=dataclasses.replace(SMALL.method, device=DEVICE))


@pytest.mark.parametrize("exhibit", exhibits(), ids=lambda exhibit: exhibit.title)
def test_a_gallery_kernel(exhibit, branch):
    if Branch[branch] not in exhibit.branches():
        pytest.skip(f"the {branch} branch has no {exhibit.needs}")
    problem = exhibit(ON_THE_CARD)
    assert_right(problem, lambda: problem.run({kernel.__name__: kernel for kernel in exhibit.variants}))
