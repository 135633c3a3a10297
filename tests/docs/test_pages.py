"""Every example in the manual runs, and gives the output that it shows."""

import sys

import pytest
from checkout import ROOT
from manual import BLOCK, blocks, run_page

from turnout.tools.cli import jobs

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
WITH_EXAMPLES = {page.stem: page for page in PAGES if BLOCK.search(page.read_text())}

# These pages use the files that the ones before them make.
SEQUENCE = ("switches", "from-cpp", "cli", "bundles")
READINGS = [SEQUENCE, *((name,) for name in WITH_EXAMPLES if name not in SEQUENCE)]


@pytest.mark.parametrize("reading", READINGS, ids="+".join)
def test_examples(reading, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(jobs, "DEFAULT_JOBS", 1)
    pages = [WITH_EXAMPLES[name] for name in reading]
    commands = "".join(block for page in pages for block in blocks(page, "console"))
    if not commands:  # The interpreter is much the quicker, and other tests compile the same functions.
        monkeypatch.setenv("TURNOUT_BACKEND", "reference")

    try:
        for page in pages:
            if commands:  # A build prints how many variants were in the cache.
                monkeypatch.setenv("TURNOUT_CACHE", str(tmp_path / "caches" / page.stem))
            run_page(page)
    finally:
        for saved in tmp_path.glob("*.py"):
            sys.modules.pop(saved.stem, None)
