"""Sphinx's settings for the manual's site, which `scripts/manual` builds.

The pages are written to be browsed in the repository, and the site is made from them as they stand: the README is its
front page, the README's table of pages is its menu, and a source file that a page links to becomes a page too.
"""

import re
from pathlib import Path

from sphinx.application import Sphinx

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", "CONTRIBUTING.md", "CHANGELOG.md", "benchmarks/README.md", "docs/*.md"]
LANGUAGES = {".py": "python", ".cpp": "cpp"}
LINKED_PATH = re.compile(r"\]\(([\w./-]+)[#)]")
EXAMPLE_START = re.compile(r"^(\S.*)\n\n(?=    )", re.MULTILINE)
MENU_ROW = re.compile(r"^\| (?:\*\*(?P<group>.+?)\*\*|\[(?P<title>.+?)\]\((?P<page>\S+)\.md\))", re.MULTILINE)


def linked_source() -> list[str]:
    pages = [page for pattern in PAGES for page in ROOT.glob(pattern)]
    linked = {(page.parent / link).resolve() for page in pages for link in LINKED_PATH.findall(page.read_text())}
    return sorted(path.relative_to(ROOT).as_posix() for path in linked if path.suffix in LANGUAGES)


def menu(readme: str) -> str:
    """A `toctree` for each group of rows in the README's table of pages, and one for the API reference."""
    groups: dict[str, list[str]] = {}
    for row in MENU_ROW.finditer(readme.partition("## Manual")[2]):
        if row["group"]:
            entries = groups[row["group"]] = []
        else:
            entries.append(f"{row['title']} <{row['page']}>")
    groups["API reference"] = ["docs/site/api/*"]

    trees = []
    for caption, entries in groups.items():
        trees += ["", "```{toctree}", ":hidden:", ":glob:", f":caption: {caption}", *entries, "```"]
    return "\n".join(trees)


def adapt_page(app: Sphinx, name: str, text: list[str]) -> None:
    path = Path(app.env.doc2path(name))
    if name == root_doc:
        text[0] += menu(text[0])
    elif path.suffix in LANGUAGES:
        header = f"---\norphan: true\nnosearch: true\n---\n# `{path.relative_to(ROOT)}`\n"
        text[0] = f"{header}`````{LANGUAGES[path.suffix]}\n{text[0]}`````\n"


def mark_examples(app: Sphinx, what: str, name: str, value: object, options: object, lines: list[str]) -> None:
    """In our docstrings an indented paragraph is code, as in Markdown. reStructuredText needs `::` before it."""
    lines[:] = EXAMPLE_START.sub(r"\1\n\n::\n\n", "\n".join(lines)).split("\n")


def setup(app: Sphinx) -> None:
    app.connect("autodoc-process-docstring", mark_examples)
    app.connect("source-read", adapt_page)


project = "Turnout"
extensions = ["myst_parser", "sphinx.ext.autodoc"]

root_doc = "README"
include_patterns = [*PAGES, "docs/site/api/*.rst", *linked_source()]
exclude_patterns = [".*", "build", "kit", "src"]
source_suffix = {".md": "markdown", ".rst": "restructuredtext"} | dict.fromkeys(LANGUAGES, "markdown")
myst_heading_anchors = 4  # the anchors that GitHub makes

default_role = "code"  # Docstrings mark code with single backticks.
autodoc_default_options = {"members": True, "undoc-members": True}
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
python_maximum_signature_line_length = 80
python_use_unqualified_type_names = True
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = "Turnout"
html_extra_path = ["index.html"]
html_copy_source = False
html_show_copyright = False
