"""What "From Triton" says of both languages holds. Triton's code runs on the simulator too."""

import re
import runpy
from typing import Annotated

import pytest
import torch
import triton
import triton.language as tl
from checkout import ROOT
from manual import blocks
from witnesses.card import Card

import turnout as tn

PAGE = (ROOT / "docs/from-triton.md").read_text()


@pytest.fixture
def card(monkeypatch):
    """Triton's launches go to the simulator."""
    card = Card(90, checks_races=False)
    monkeypatch.setattr(triton.runtime.driver, "_active", card)

    def on_grid(kernel, grid):
        return lambda *arguments, **options: card.run(kernel, *arguments, blocks=grid, **options)

    monkeypatch.setattr(triton.JITFunction, "__getitem__", on_grid)


def check_example(number, folder):
    (folder / "example.py").write_text(blocks(ROOT / "docs/from-triton.md", "python")[number])
    x, w = (torch.randint(-3, 4, (rows, 72)).half() for rows in (130, 72))
    bias, y = torch.arange(72.0), torch.empty(130, 72, dtype=torch.float16)
    runpy.run_path(str(folder / "example.py"))["linear"](x, w, bias, y)
    assert torch.equal(y.float(), x.float() @ w.float().T + bias)


def test_our_example(tmp_path, reference):
    check_example(1, tmp_path)


@pytest.mark.long
def test_our_example_compiled(tmp_path, arch):
    check_example(1, tmp_path)


@pytest.mark.long
def test_triton_s_example(tmp_path, card):
    check_example(0, tmp_path)


def test_every_name_exists():
    modules = {"tn": tn, "tl": tl, "triton": triton}
    named = re.findall(r"\b(tn|tl|triton)\.(\w+)", PAGE)
    assert [f"{module}.{name}" for module, name in named if not hasattr(modules[module], name)] == []


@triton.jit
def differences_in_triton(x, out, peak):
    at = tl.arange(0, 2)
    tl.store(out + at, tl.load(x + at) // 2)
    tl.store(out + 2 + at, tl.load(x + at) % 2)
    tl.store(out + 4 + at, tl.randint(11, at))
    tl.store(peak, tl.maximum(tl.load(peak), 1.0))


@tn.kernel
def differences(
    x: Annotated[tn.In, tn.i32, 2], out: Annotated[tn.Out, tn.i32, 6], peak: Annotated[tn.InOut, tn.f32, 1]
):
    for _ in tn.tiles(1):
        bits = tn.random_bits(11, 4 * tn.indices(2)[0], tn.i32)
        tn.store(out, tn.concatenate([tn.load(x) // 2, tn.load(x) % 2, bits], 0))
        tn.store(peak, tn.maximum(tn.load(peak), 1.0))


@pytest.mark.long
def test_the_differences_in_arithmetic(card, reference):
    x = torch.tensor([-7, 7], dtype=torch.int32)
    theirs, ours = (torch.empty(6, dtype=torch.int32) for _ in range(2))
    their_peak, our_peak = (torch.tensor([torch.nan]) for _ in range(2))
    differences_in_triton[(1,)](x, theirs, their_peak)
    differences(x, ours, our_peak)
    assert (theirs[:4].tolist(), ours[:4].tolist()) == ([-3, 3, -1, 1], [-4, 3, 1, 1])
    assert torch.equal(theirs[4:], ours[4:])
    assert their_peak == 1 and our_peak.isnan()


def test_the_loop_of_compare_and_swap_is_an_atomic_or(backend):
    names = {"tn": tn}
    exec(re.search(r"```python\n(def atomic_or.*?)```", PAGE, re.DOTALL)[1], names)
    atomic_or = names["atomic_or"]

    @tn.kernel
    def mark(words: Annotated[tn.InOut, tn.i32, 4]):
        for (i,) in tn.tiles(2):
            (n,) = tn.indices(15)
            atomic_or(words[n % 5], 1 << (15 * i + n))  # Three elements meet in each word, and three miss them all.

    words = torch.full((4,), 2**30 + 1, dtype=torch.int32)
    mark(words)
    assert words.tolist() == [2**30 | 1 | sum(1 << n for n in range(word, 30, 5)) for word in range(4)]
