"""A kit's runner, with GPU tests of our own that misbehave. `.ci/kit` builds and rehearses a real kit."""

import json
import subprocess
import sys
import zipfile

import pytest
import torch
from driver.library import library

from turnout.dsl.errors import ArgumentError, Error
from turnout.runtime.tuning import Tuning
from turnout.tools.card_kit import build, report, runner
from turnout.tools.card_kit.protocol import Outcome
from turnout.tools.card_kit.results import Results, StageResults
from turnout.tools.card_kit.run import unpack
from turnout.tools.card_kit.runner import Runner, workers_for
from turnout.tools.card_kit.stages import STAGE_SECONDS, STAGES, Stage, Step, stages_to_run
from turnout.tools.cli.compile import compile_bundle

UNRULY = """
import ctypes, os, signal, time

import pytest
import torch
from on_card.inputs import randn

from turnout import ops

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("branch", ["sm90"], indirect=True)]


def multiply():
    a = randn(8, 8)
    torch.testing.assert_close(ops.matmul(a, a.T), a @ a.T)


def test_unruly_wrong():
    assert 6 * 9 == 42


def test_unruly_stray():
    nowhere = torch.frombuffer((ctypes.c_char * 128).from_address(1 << 20), dtype=torch.bfloat16).view(8, 8)
    ops.matmul(nowhere, randn(8, 8).T)


def test_unruly_after_the_stray():
    multiply()


def test_unruly_killed():
    os.kill(os.getpid(), signal.SIGKILL)


def test_unruly_endless():
    time.sleep(3600)


def test_unruly_sanitised(capfd):
    with capfd.disabled():
        print("========= Invalid __global__ write of size 4 bytes", flush=True)


def test_unruly_missing():
    ops.softmax(torch.zeros(1, 8))


def test_unruly_last():
    multiply()
"""


@pytest.fixture(scope="module")
def kit(tmp_path_factory):
    library()  # It skips where there is a real driver.
    folder = tmp_path_factory.mktemp("kit")
    build.copy_sources(folder, quick=False)
    for file in folder.glob("tests/gpu/test_*.py"):  # Each worker would collect them.
        file.unlink()
    (folder / "tests/gpu/test_unruly.py").write_text(UNRULY)
    compile_bundle("gemm", folder / "bundle", arch=["sm90"], only=["dtype=bf16,a_major=k,b_major=k,size=large"])
    return folder


def run(kit, output, *steps):
    running = Runner(kit, json.loads((kit / "kit.json").read_text()), kit, output, rehearsed=90)
    running.workers = 1  # So each case meets whatever the last one left.
    running.run_stage("tests", Stage("", steps))
    return json.loads((output / "results.json").read_text())


@pytest.mark.long
def test_a_fault_a_crash_or_a_hang_loses_only_its_own_case(kit, tmp_path):
    results = run(kit, tmp_path, Step("all", "tests", case_seconds=2))
    outcomes = results["stages"]["tests"]["steps"]["all"]
    found = {name.partition("::test_unruly_")[2].removesuffix("[sm90]"): outcomes[name] for name in outcomes}
    assert {name: outcome["status"] for name, outcome in found.items()} == {
        "wrong": "failed",
        "stray": "failed",
        "after_the_stray": "passed",
        "killed": "crashed",
        "endless": "hung",
        "sanitised": "failed",
        "missing": "failed",
        "last": "passed",
    }
    assert "bundle lacks" in found["missing"]["detail"]
    page = (tmp_path / "report.txt").read_text()
    assert all(text in page for text in ("A REHEARSAL", results["kit"]["commit"], "6 * 9", "Invalid __global__ write"))
    assert "HUNG: gpu/test_unruly.py::test_unruly_endless[sm90]" in page


@pytest.mark.long
def test_an_unfinished_stage_goes_on_where_it_stopped(kit, tmp_path):
    step = Step("some", "tests", {"keywords": "unruly_wrong or unruly_last"})
    results = run(kit, tmp_path, step)
    stage = results["stages"]["tests"]
    wrong, last = stage["steps"]["some"].values()
    wrong["detail"], last["status"], stage["finished"] = "from the first run", "not run", False
    (tmp_path / "results.json").write_text(json.dumps(results))

    again = Step("again", "tests", {"compared": True}, repeats_faults=True)
    stage = run(kit, tmp_path, step, again)["stages"]["tests"]
    wrong, last = stage["steps"]["some"].values()
    assert (wrong["detail"], last["status"], stage["finished"]) == ("from the first run", "passed", True)
    assert list(stage["steps"]["again"]) == ["gpu/test_unruly.py::test_unruly_wrong[sm90]"]


def test_a_pool_stops_at_its_deadline(kit, tmp_path):
    running = Runner(kit, {"quick": False}, kit, tmp_path, rehearsed=90)
    results = StageResults()
    assert not running._run_step(Step("late", "tests"), results, deadline=0)
    assert results.cases() == []


def test_the_stages_fit_their_limits():
    assert next(iter(STAGES)) == "first" and STAGES["first"].seconds < 180 and STAGE_SECONDS < 480
    assert all(stage.seconds <= STAGE_SECONDS for stage in STAGES.values())


def test_workers_fit_the_card_s_memory():
    assert [workers_for(gigabytes << 30, 16) for gigabytes in (4, 23, 79)] == [1, 3, 8]
    assert workers_for(79 << 30, 2) == 2


def test_the_sanitizer_is_found_on_the_path(tmp_path, monkeypatch):
    (tmp_path / "compute-sanitizer").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert runner._sanitizer("memcheck")[:3] == [str(tmp_path / "compute-sanitizer"), "--tool", "memcheck"]


KIT, MACHINE = {"commit": "0", "quick": True, "built": "today"}, {"card": "one"}


def test_results_of_another_card_or_program_are_never_overwritten(tmp_path):
    report.write(Results(tmp_path, KIT, MACHINE, rehearsal=False))
    before = (tmp_path / "results.json").read_bytes()
    with pytest.raises(ArgumentError, match="results of another machine"):
        Results(tmp_path, KIT, {"card": "other"}, rehearsal=False)
    with pytest.raises(ArgumentError, match="results of another kind of run"):
        Results(tmp_path, KIT, MACHINE, rehearsal=True)
    assert (tmp_path / "results.json").read_bytes() == before
    (tmp_path / "results.json").write_text("[1]")
    with pytest.raises(ArgumentError, match="is damaged, or is not a kit's"):
        Results(tmp_path, KIT, MACHINE, rehearsal=False)
    (tmp_path / "results.json").unlink()
    with pytest.raises(ArgumentError, match=r"report\.txt is not a kit's"):
        Results(tmp_path, KIT, MACHINE, rehearsal=False)


def test_kept_inputs_are_named_in_the_report(tmp_path):
    results = Results(tmp_path / "out", KIT, MACHINE, rehearsal=False)
    (tmp_path / "call0.pt").write_text("tensors")
    names = [results.keep_inputs("a/b::c[d]", [tmp_path / "call0.pt"]) for _ in range(2)]
    assert names == [["0-a-b-c-d.pt"], ["1-a-b-c-d.pt"]]
    assert zipfile.ZipFile(tmp_path / "out/inputs.zip").read(names[1][0]) == b"tensors"
    results.stages["first"] = StageResults({"step": {"c": Outcome("differs from the simulator", inputs=names[1])}})
    assert "    Its inputs are in inputs.zip: 1-a-b-c-d.pt" in report.page(results)


def test_the_tuning_file_has_each_variant_s_fastest_schedule_if_it_gains(tmp_path):
    def tried(kernel, depth, speedup):
        tuned = {"kernel": kernel, "arch": "sm90", "axes": {}}
        return Outcome("passed", data={"tuned": tuned, "finding": {"changes": {"depth": depth}, "speedup": speedup}})

    outcomes = [tried("one", 2, 1.2), tried("one", 3, 1.5), tried("one", 4, 1.1), tried("other", 2, 1.005)]
    results = Results(tmp_path, KIT, MACHINE, rehearsal=False)
    results.stages["tuning"] = StageResults({"tuning": dict(zip("abcd", outcomes))})
    report.write(results)
    assert [(entry["kernel"], entry["changes"]) for entry in Tuning(tmp_path / "tuning.json").entries] == [
        ("one", {"depth": 3})
    ]


@pytest.mark.parametrize("quick", [True, False])
def test_the_bundles_come_back_from_their_archive_unless_it_is_damaged(tmp_path, quick):
    code, archive = bytes(range(256)) * 20, tmp_path / "bundles.zip"
    (tmp_path / "built/tuning").mkdir(parents=True)
    (tmp_path / "built/tuning/a.cubin").write_bytes(code)
    build.pack(tmp_path / "built", archive, quick)
    unpack(archive, tmp_path / "unpacked")
    assert (tmp_path / "unpacked/tuning/a.cubin").read_bytes() == code

    packed = archive.read_bytes()
    archive.write_bytes(packed[:150] + bytes(20) + packed[170:])
    with pytest.raises(Error, match="is damaged"):
        unpack(archive, tmp_path / "damaged")


def test_the_quick_kit_has_no_gallery():
    assert "gallery" in stages_to_run([], quick=False) and "gallery" not in stages_to_run([], quick=True)
    with pytest.raises(Error, match="the stage gallery needs the full kit"):
        stages_to_run(["first", "gallery"], quick=True)


def test_a_build_leaves_a_folder_of_other_things_alone(tmp_path):
    (tmp_path / "run").write_text("mine")
    with pytest.raises(ArgumentError, match="neither empty nor a kit"):
        build.build(tmp_path, quick=True)
    assert (tmp_path / "run").read_text() == "mine"


@pytest.mark.parametrize(
    ("flags", "arguments", "message"),
    [
        ([], ["frist"], "there is no stage 'frist'; there are first, tests"),
        ([], ["--capability", "8.6"], "--capability goes with --rehearse"),
        (["-S"], [], "lacks torch>=2.11, numpy>=2.0, ml_dtypes>=0.5, cuda-bindings>=12.9"),
        pytest.param(
            [],
            [],
            "sees none. With no card, `run --rehearse`",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="there is a card"),
        ),
    ],
)
def test_what_keeps_a_run_from_starting_is_named(kit, tmp_path, flags, arguments, message):
    zipfile.ZipFile(kit / "bundles.zip", "w").close()
    command = [sys.executable, *flags, kit / "run", *arguments, "-o", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and message in done.stderr
