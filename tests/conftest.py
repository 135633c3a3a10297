"""Every run compiles afresh, into one cache that its workers share. TURNOUT_TEST_CACHE keeps one between runs."""

import gc
import os
import re

import pytest

if "PYTEST_XDIST_WORKER" in os.environ:  # Each worker has one core, and threads of NumPy or torch would fight over it.
    os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_ignore_collect(collection_path, config):
    """`pytest -m gpu` must work where the compiler, which other tests import, is not installed."""
    if config.getoption("markexpr") == "gpu" and collection_path.parent == config.rootpath / "tests":
        return collection_path.name != "gpu"
    return None


def pytest_collection_modifyitems(config, items):
    """The long tests run only when they are asked for."""
    if "long" not in config.getoption("markexpr"):
        items[:] = [item for item in items if not is_long(item)]


def is_long(item):
    """`@pytest.mark.long(but=PATTERN)` spares the cases whose ids match, so that every run has a sample of the test."""
    case = item.name.partition("[")[2].removesuffix("]")
    marks = item.iter_markers("long")
    return any("but" not in mark.kwargs or not re.search(mark.kwargs["but"], case) for mark in marks)


def pytest_collection_finish():
    """Tracing makes many small objects, and each full collection would walk all of torch and transformers again."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="session", autouse=True)
def compile_cache(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TURNOUT_CACHE", os.environ.get("TURNOUT_TEST_CACHE") or str(shared / "cache"))
        patch.setattr("turnout.lowering.pipeline.VERIFIES_EACH_PASS", True)
        patch.delenv("TURNOUT_ARCH", raising=False)
        patch.delenv("TURNOUT_BACKEND", raising=False)
        patch.delenv("TURNOUT_TUNING", raising=False)
        patch.delenv("TURNOUT_DEPENDENT_LAUNCH", raising=False)
        yield


@pytest.fixture(autouse=True)
def no_outside_bundle(request, monkeypatch):
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.delenv("TURNOUT_BUNDLE", raising=False)


@pytest.fixture(params=["80", pytest.param("86", marks=pytest.mark.long), "90"])
def arch(request, monkeypatch):
    """Runs a test on each default branch. sm86 differs from sm80 only in its limits, so it is left to the long run."""
    monkeypatch.setenv("TURNOUT_ARCH", request.param)
    return int(request.param)


@pytest.fixture(params=["reference", pytest.param("80", marks=pytest.mark.long), "90"])
def backend(request, monkeypatch):
    """Runs a test in the reference interpreter, and compiled. sm80 is slow to simulate, but `arch` still takes it."""
    monkeypatch.setenv("TURNOUT_BACKEND" if request.param == "reference" else "TURNOUT_ARCH", request.param)
    return request.param


@pytest.fixture
def reference(monkeypatch):
    monkeypatch.setenv("TURNOUT_BACKEND", "reference")
