"""The examples in the layout algebra's docstrings give the output that they show."""

import doctest
import importlib

import pytest


@pytest.mark.parametrize("name", ["algebra", "compose", "layout", "recast", "tiling"])
def test_the_examples_in_docstrings(name):
    result = doctest.testmod(importlib.import_module(f"turnout.dsl.core.{name}"))
    assert result.attempted
    assert not result.failed
