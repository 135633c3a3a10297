"""For random calls of every shipped kernel, C picks the variant, packs the bytes and refuses as Python does."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from bundles.building import child_environment
from checkout import ROOT
from driver.library import library
from exported import samples
from exported.building import run
from exported.random_calls import check

from turnout.tools.cli.targets import shipped_kernels

SHIPPED = shipped_kernels()
# A kernel that is another with its hooks bound has that one's signature and picks, so it can wait for the long run.
BY_DEFAULT = [pytest.param(name, marks=[pytest.mark.long] if SHIPPED[name].bound else []) for name in SHIPPED]
SAMPLES = [kernel.__name__ for kernel in samples.KERNELS]


def assert_varied(ends):
    """A sweep in which every call is refused, or none, would show little."""
    assert ends["launched"] >= 5 and ends["ArgumentError"] and ends["VariantError"], ends


@pytest.mark.parametrize("name", BY_DEFAULT)
def test_a_shipped_kernel(name, tmp_path, monkeypatch):
    library()
    monkeypatch.setattr("turnout.lowering.pipeline.VERIFIES_EACH_PASS", False)  # The kernels' own tests do that.
    assert_varied(check(SHIPPED[name], 0, tmp_path, variants=1, calls=100))


@pytest.mark.parametrize(
    ("kernels", "options"),
    [
        (SAMPLES, "0 1 --calls=60"),
        pytest.param([*SHIPPED, *SAMPLES], "1 2 --variants=4 --calls=500 --optimised", marks=pytest.mark.long),
    ],
    ids=["samples", "all"],
)
def test_under_the_sanitizers(kernels, options):
    """In a process of its own, since the address sanitizer must be the first library that is loaded."""
    library()
    runtimes = [run("cc", f"-print-file-name={name}").strip() for name in ("libasan.so", "libstdc++.so")]
    if not Path(runtimes[0]).is_file():
        pytest.skip("the C compiler has no address sanitizer")
    environment = child_environment(LD_PRELOAD=" ".join(runtimes), ASAN_OPTIONS="detect_leaks=0")  # Python leaks.
    environment["PYTHONPATH"] += f":{ROOT / 'tests/support'}"
    first, last, *flags = options.split()
    command = [sys.executable, "-m", "exported.random_calls", first, last, *kernels, "--sanitized", *flags]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    ends = [json.loads(line) for line in done.stdout.splitlines()]
    assert [each["kernel"] for each in ends] == kernels
    for each in ends:
        assert_varied(each)
