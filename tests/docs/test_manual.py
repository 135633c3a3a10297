"""The kernels in the README and the manual run as they are printed, and the pages' links lead somewhere."""

import re
import runpy

import numpy as np
from checkout import ROOT

import turnout as tn


def first_example(page, folder):
    (folder / "example.py").write_text(re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1])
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


def test_the_tutorial_from_top_to_bottom(tmp_path, arch):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
    assert [block.count("assert ") for block in blocks] == [1] * 5
    (tmp_path / "tutorial.py").write_text("\n\n".join(blocks))
    runpy.run_path(str(tmp_path / "tutorial.py"))


def test_the_tutorial_s_attention_is_the_example_s():
    example = (ROOT / "examples/flash_attention.py").read_text()
    assert example[example.index("Heads = ") : example.index("if __name__")] in (ROOT / "docs/tutorial.md").read_text()


def test_links():
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "benchmarks/README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\[[^\]]+\]\(([\w./]*[./]\w+|LICENSE|examples)[#)]", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)


def test_every_public_name_is_in_the_manual():
    manual = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    assert [name for name in tn.__all__ if not re.search(rf"\btn\.{name}\b", manual)] == []
