"""The gallery's benchmark problems: our calls, torch's and Triton's all give the exact result."""

import pkgutil

import pytest
import triton
from problems.gallery import assert_right
from witnesses.card import Card

import turnout.gallery
from turnout.dsl.arch import Branch
from turnout.tools.bench.gallery.table import exhibits
from turnout.tools.bench.scale import SMALL

each_exhibit = pytest.mark.parametrize("exhibit", exhibits(), ids=lambda exhibit: exhibit.title)


def test_each_file_of_the_gallery_has_a_problem():
    files = {module.name for module in pkgutil.iter_modules(turnout.gallery.__path__)}
    assert files == {exhibit.name() for exhibit in exhibits()}


@each_exhibit
def test_ours(exhibit, reference):
    problem = exhibit(SMALL)
    assert_right(problem, lambda: problem.run({kernel.__name__: kernel for kernel in exhibit.variants}))


@each_exhibit
@pytest.mark.long
@pytest.mark.filterwarnings("ignore:`torch.jit.script_method` is deprecated")
def test_torch_s(exhibit):
    problem = exhibit(SMALL)
    peer = problem.in_torch()
    if peer.absent:
        pytest.skip(peer.absent)
    if peer.work:  # It draws other random numbers.
        assert peer.run().shape == problem.outputs[0].shape
    else:
        assert_right(problem, peer.run)


@each_exhibit
@pytest.mark.long
def test_triton_s(exhibit, monkeypatch):
    """Triton compiles as for an H100, and the simulator runs its PTX."""
    card = Card(90, checks_races=False)
    monkeypatch.setattr(triton.runtime.driver, "_active", card)

    def launch(kernel, grid, *arguments, **constants):
        card.run(kernel, *arguments, blocks=grid, **exhibit.tried[0], **constants)

    problem = exhibit(SMALL)
    assert_right(problem, lambda: problem.in_triton(exhibit.peer_module(), launch, Branch.sm90))
