"""The kernels in the README and the manual give right results, and the pages keep up with the code."""

import re
import runpy

import numpy as np
import pytest
from checkout import ROOT
from manual import blocks

import turnout as tn
from turnout.tools.cli import main


def first_example(page, folder):
    (folder / "example.py").write_text(blocks(ROOT / page, "python")[0])
    return runpy.run_path(str(folder / "example.py"))


def test_the_readme_s_gemm(tmp_path, backend):
    a, b = np.random.default_rng(0).integers(-3, 4, (2, 40, 72)).astype(np.float16)
    c = np.empty((40, 40), np.float16)
    first_example("README.md", tmp_path)["gemm"](a, b, c)
    np.testing.assert_array_equal(c, a @ b.T)


def test_the_language_page_s_kernel(tmp_path, backend):
    x = np.random.default_rng(0).standard_normal((11, 600)).astype(np.float16)
    y = np.empty_like(x)
    first_example("docs/language.md", tmp_path)["normalise"](x, y)
    np.testing.assert_allclose(y, x / np.linalg.norm(x.astype(float), axis=1, keepdims=True), rtol=1e-3, atol=1e-6)


@pytest.mark.long(but="90")
def test_the_tutorial_from_top_to_bottom(tmp_path, arch):
    steps = blocks(ROOT / "docs/tutorial.md", "python")
    assert [block.count("assert ") for block in steps] == [1] * 5
    (tmp_path / "tutorial.py").write_text("\n\n".join(steps))
    runpy.run_path(str(tmp_path / "tutorial.py"))


def test_the_tutorial_s_attention_is_the_example_s():
    example = (ROOT / "examples/flash_attention.py").read_text()
    assert example[example.index("Heads = ") : example.index("if __name__")] in (ROOT / "docs/tutorial.md").read_text()


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text().partition("## Manual")[2]
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


def test_the_pictures_of_layouts_are_what_the_command_draws(tmp_path):
    page = (ROOT / "docs/layouts.md").read_text()
    pictures = re.findall(r"!\[The [\w-]* ?layout (.+?)(?: on a tile of (\d+) x (\d+))?\]\((.+)\)", page)
    assert len(pictures) == page.count("![")
    for layout, rows, columns, path in pictures:
        with pytest.raises(SystemExit, match="0"):
            main(["layout", layout, "--svg", str(tmp_path / "a.svg"), *(["--tv", f"{rows}x{columns}"] if rows else [])])
        assert (tmp_path / "a.svg").read_text() == (ROOT / "docs" / path).read_text()


def test_every_public_name_is_in_the_manual():
    manual = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    assert [name for name in tn.__all__ if not re.search(rf"\btn\.{name}\b", manual)] == []
