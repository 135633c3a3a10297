"""Whole programs: those of the manual, built with its commands and run through the stand-in for the driver."""

import doctest
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from bundles.building import child_environment, command
from checkout import ROOT
from driver import remote
from driver.model import Driver
from exported.building import SANITIZERS, WARNINGS, compile_c, cuda_headers, run
from manual import blocks


def turnout(*lines):
    for line in lines:
        result = command(line.removeprefix("turnout "))
        assert result.status == 0, result.err


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")  # for cmake


def test_the_first_program_runs_with_no_toolkit_and_no_card():
    (kernel,) = blocks(ROOT / "docs/export.md", "python")
    Path("scale.py").write_text(kernel)
    Path("main.cpp").write_text(*blocks(ROOT / "docs/export.md", "cpp"))
    Path("CMakeLists.txt").write_text(*blocks(ROOT / "docs/export.md", "cmake"))
    turnout(*re.findall(r"^\$ (.*)", *blocks(ROOT / "docs/export.md", "console"), re.MULTILINE))
    _, installing, running = blocks(ROOT / "docs/export.md", "sh")
    script = re.sub(r"pip install .*\n", "", installing) + running
    environment = child_environment(checkout=str(ROOT), CFLAGS="-O0", CMAKE_BUILD_TYPE="Debug")
    done = subprocess.run(["sh", "-ec", script], env=environment, capture_output=True, text=True)
    assert done.stdout.endswith("\n10 0 30 0\n"), done.stdout + done.stderr


def test_paged_attention_and_a_users_kernel_under_the_sanitizers(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    exporting, building = (block.replace("\\\n", "").splitlines() for block in blocks(ROOT / "docs/from-cpp.md", "sh"))
    turnout(*exporting)
    configure, build, program = (shlex.split(line.replace("$PWD", str(tmp_path))) for line in building)
    flags = " ".join([*WARNINGS, *SANITIZERS])
    settings = {"CUDA_INCLUDE_DIR": cuda_headers(), "CUDA_DRIVER_LIBRARY": remote.build(tmp_path)}
    settings |= {"CMAKE_BUILD_TYPE": "Debug", "CMAKE_C_FLAGS": flags, "CMAKE_CXX_FLAGS": flags}
    run(*configure, *(f"-D{name}={value}" for name, value in settings.items()))
    run(*build)

    with Path("printed").open("w") as printed:
        status = remote.run(program, Driver([90], [tmp_path / "build/serving"]), stdout=printed)
    shown, got = blocks(ROOT / "docs/from-cpp.md", "text")[-1], Path("printed").read_text()
    assert status == 0 and doctest.OutputChecker().check_output(shown, got, doctest.ELLIPSIS), got


def test_the_page_quotes_the_example():
    (quoted,) = blocks(ROOT / "docs/from-cpp.md", "cpp")
    assert "".join(f"    {line}\n" for line in quoted.splitlines()) in (ROOT / "examples/cpp/main.cpp").read_text()


# The address sanitizer finds what a thread leaves behind when it ends.
@pytest.mark.parametrize("sanitizer", ["thread", pytest.param("address", marks=pytest.mark.long)])
def test_threads_share_nothing_unguarded(sanitizer, released, tmp_path):
    turnout(f"export {released} -o .")
    run("cc", "-shared", "-fPIC", ROOT / "benchmarks/null_driver.c", "-o", "libcuda.so.1")
    sources = [Path(__file__).with_name("threads.c"), "product.c", tmp_path / "libcuda.so.1"]
    compile_c(f"-fsanitize={sanitizer}", "-I.", *sources, "-o", "threads")
    done = subprocess.run(["./threads"], capture_output=True, text=True)
    if "unexpected memory mapping" in done.stderr:
        pytest.skip("this kernel lays memory out in a way that the thread sanitizer does not know")
    assert (done.returncode, done.stdout, done.stderr) == (0, "6 of 6\n", "")
