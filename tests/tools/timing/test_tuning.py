"""`turnout tune`, on a stand-in card whose clock the test sets, and the file that it writes."""

import re
import runpy
import shutil

import numpy as np
import pytest
import torch
from bundles.building import command, rewrite, without_compiler
from driver.stand_in import stand_in

import turnout as tn
from turnout.dsl.arch import Branch
from turnout.dsl.errors import BundleError
from turnout.runtime import kernel_names
from turnout.runtime.bundle import Bundle
from turnout.runtime.tuning import Tuning
from turnout.tools.bench import timing
from turnout.tools.tune import trials

PROGRAM = """
import sys
from typing import Annotated

import turnout as tn


@tn.kernel(schedule=tn.Schedule(tile=(8, 64)))
def double(plan: tn.Schedule, x: Annotated[tn.InOut, tn.f32, "m", 64]):
    for (i,) in tn.tiles(tn.cdiv(x.shape[0], plan.tile[0])):
        tn.store(x.tiled(*plan.tile)[i, 0], 2 * tn.load(x.tiled(*plan.tile)[i, 0]))


if __name__ == "__main__":
    import torch

    for rows in map(int, sys.argv[1:]):
        double(x := torch.ones((rows, 64), device="cuda"))
        assert (x == 2).all()
"""
# Every later release must read this, as it stands.
FORMAT_1 = """{"kind": "turnout tuning", "format": 1, "entries": [
  {"kernel": "double", "arch": "sm90", "axes": {}, "changes": {"tile": [32, 64]}, "speedup": 2.0, "card": "a stand-in, whose times are made up", "calls": ["x (64, 64)", "x (32, 64)"]}
]}
"""  # noqa: E501
# And this, which lists its kernels.
LISTED = FORMAT_1.replace('"entries"', '"kernels": ["double"], "entries"')


@pytest.fixture(autouse=True)
def double_is_known():
    """As if the script had been run. Some tests only read a file, and may be the first in their process."""
    kernel_names.register("double")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    (folder / "mine.py").write_text(PROGRAM)
    tries = "--try 'tile=32x64, 16 X 64, 8x64, 8x32, 1024x64, 8192x64'"
    return folder, command(f"tune build {{}} -o {{}} --arch 90 -j 1 {tries}", folder / "mine.py", folder / "bundle")


def test_a_build_drops_what_spills_does_not_fit_or_changes_the_meaning(built):
    folder, (status, out, _) = built
    verdicts = dict(line.strip().split(": ", 1) for line in out.splitlines()[1:-1])
    assert status == 0 and list(verdicts) == [f"tile={n}" for n in ("32x64", "16x64", "8x32", "1024x64", "8192x64")]
    expected = ["kept", "kept", "it changes what the kernel does", "it spills", "the limit is 1024"]
    assert all(text in verdict for text, verdict in zip(expected, verdicts.values())), verdicts
    assert [each.changes.get("tile") for each in Bundle(folder / "bundle").kernels["double"].variants] == [
        None,
        [32, 64],
        [16, 64],
    ]


def test_a_second_build_adds_its_schedules(built, tmp_path):
    folder = shutil.copytree(built[0] / "bundle", tmp_path / "bundle")
    _, out, _ = command("tune build {} -o {} --arch 90 -j 1 --try tile=16x64", built[0] / "mine.py", folder)
    tiles = [each.changes.get("tile") for each in Bundle(folder).kernels["double"].variants]
    assert "keeps 1 variant" in out and tiles == [None, [16, 64], [32, 64]]


def test_a_run_refuses_schedules_that_another_compiler_built(built, tmp_path):
    folder = shutil.copytree(built[0] / "bundle", tmp_path / "bundle")
    rewrite(folder, lambda manifest: manifest["kernels"]["double"]["origin"].update(compiler="other"))
    status, _, err = command("tune run {} {} -o {}", folder, built[0] / "mine.py", tmp_path / "tuning.json")
    assert status == 1 and "run `turnout tune build` again" in err


def test_a_run_records_the_fastest_and_the_runtime_then_takes_it(built, tmp_path, monkeypatch):
    folder, file = built[0], tmp_path / "tuning.json"
    monkeypatch.setenv("TURNOUT_CACHE", str(tmp_path / "empty"))
    with stand_in([90], [folder / "bundle"]) as driver, without_compiler():
        monkeypatch.setattr(timing, "_milliseconds", lambda run, *_: run() or driver.launches[-1].blocks ** 0.5)
        status, out, err = command("tune run {} {} -o {} -- 64 32", folder / "bundle", folder / "mine.py", file)
        assert status == 0 and "tile=32x64: 2.000, chosen\n    tile=16x64: 1.414\n    its own: 1.000" in out, err
        assert file.read_text() == LISTED
        kernel = tn.open_bundle(folder / "bundle")["double"]
        for setting, blocks in [("", 8), (str(file), 2)]:
            monkeypatch.setenv("TURNOUT_TUNING", setting)
            kernel(torch.ones((64, 64), device="cuda"))
            assert driver.launches[-1].blocks == blocks
        status, _, err = command("tune run {} {} -o {}", folder / "bundle", folder / "mine.py", file)
        assert status == 2 and "made no call" in err and file.read_text() == LISTED


@pytest.mark.parametrize("branch", ["sm89", "sm86"])
@pytest.mark.long
def test_a_run_records_under_the_branch_that_it_timed(branch, built, tmp_path, monkeypatch):
    """With a bundle that lacks the card's own branch, it times the default one, though it has the compiler."""
    script, folder, file = built[0] / "mine.py", tmp_path / "bundle", tmp_path / "tuning.json"
    command(f"tune build {{}} -o {{}} --arch {branch} -j 1 --try tile=32x64", script, folder)
    with stand_in([89], [folder]) as driver:
        monkeypatch.setattr(timing, "_milliseconds", lambda run, *_: run() or driver.launches[-1].blocks)
        status, _, err = command("tune run {} {} -o {} -- 64", folder, script, file)
    assert status == 0, err
    assert [(entry["arch"], entry["changes"]) for entry in Tuning(file).entries] == [(branch, {"tile": [32, 64]})]


def test_a_run_keeps_what_another_wrote_meanwhile(built, tmp_path, monkeypatch):
    folder, file, script = built[0], tmp_path / "tuning.json", tmp_path / "slow.py"
    other = FORMAT_1.replace("double", "halve")
    script.write_text(f"{PROGRAM}\nimport pathlib\npathlib.Path({str(file)!r}).write_text({other!r})")
    with stand_in([90], [folder / "bundle"]):
        monkeypatch.setattr(timing, "_milliseconds", lambda *_: 1.0)
        status, _, err = command("tune run {} {} -o {} -- 8", folder / "bundle", script, file)
    assert status == 0, err
    assert [entry["kernel"] for entry in Tuning(file).entries] == ["halve", "double"]


def test_a_schedule_that_overflows_in_one_element_gives_another_result():
    want = torch.ones(10_000)
    got = want.index_fill(0, torch.tensor(0), torch.inf)
    assert trials._differ(got, want) and not trials._differ(got * 1.001, got)


@pytest.mark.parametrize("text", [FORMAT_1, LISTED], ids=["plain", "listed"])
def test_compile_uses_the_file_and_that_bundle_serves_without_it(text, built, tmp_path, monkeypatch):
    (tmp_path / "tuning.json").write_text(text, "utf-8-sig", newline="\r\n")
    source = built[0] / "mine.py"
    _, out, _ = command("compile {} -o {} --arch 90 --tuning {}", source, tmp_path / "b", tmp_path / "tuning.json")
    assert "tuned: 1 of them" in out and "tile=32x64" in command("inspect {}", tmp_path / "b").out
    monkeypatch.setenv("TURNOUT_BUNDLE", str(tmp_path / "b"))
    monkeypatch.setenv("TURNOUT_CACHE", str(tmp_path / "empty"))
    with without_compiler():
        runpy.run_path(str(source))["double"](x := np.ones((40, 64), np.float32))
    assert (x == 2).all()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 1', '"format": 2', "has format 2, and this Turnout reads up to 1"),
        ('"format": 1', '"format": 1.0', "must be an integer such as 1, not 1.0"),
        ("turnout tuning", "other", "is not a tuning file"),
        ('"changes"', '"chanegs"', 'entry 1 of .* needs "changes"'),
        ("sm90", "h100", "entry 1 of .*'h100' is not an architecture"),
        ('"axes": {}', '"axes": {}, "axes": {}', 'an object has "axes" twice'),
        ('"entries"', '"kernels": "double", "entries"', "must be a list of names"),
        ("]}\n]}", "]},\n]}", "is not JSON .*line 3"),
    ],
)
def test_a_bad_file_is_named(tmp_path, old, new, message):
    (tmp_path / "tuning.json").write_text(FORMAT_1.replace(old, new))
    with pytest.raises(BundleError, match=message):
        Tuning(tmp_path / "tuning.json")


def test_an_entry_is_read_as_people_type_it(tmp_path):
    axes = {"dtype": tn.Switch("dtype", tn.f16, tn.bf16), "fast": tn.Flag("fast")}

    def tuned(named):
        (tmp_path / "t.json").write_text(FORMAT_1.replace("sm90", "SM_90a").replace('"axes": {}', f'"axes": {named}'))
        tuning = Tuning(tmp_path / "t.json")
        assert not tuning.changes("double", axes, Branch.sm80, {"dtype": tn.bf16, "fast": True})
        choices = [{"dtype": dtype, "fast": fast} for dtype in (tn.f16, tn.bf16) for fast in (False, True)]
        return [bool(tuning.changes("Double", axes, Branch.sm90, choice)) for choice in choices]

    assert tuned('{"dtype": "BFloat16", "fast": true}') == [False, False, False, True]
    assert tuned('{"fast": "off"}') == [True, False, True, False]
    with pytest.raises(BundleError, match=r"entry 1 of .*, for double: there is no axis 'fats'; the axes are dtype, f"):
        tuned('{"fats": true}')
    for value in ('"f32"', "null", "[1]"):
        with pytest.raises(BundleError, match="axis dtype has no value"):
            tuned(f'{{"dtype": {value}}}')


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--try tiles=8x8", "The schedule has tile=8x64 warps=4x1"),
        ("--try tile=8,64", "cannot read '8'; the schedule's own is written tile=8x64"),
        ("--try persistent=maybe", "cannot read 'maybe'"),
        (f"--try depth={','.join('1' * 40)} --try group={','.join('1' * 40)}", "1,600 schedules .* the limit is 1,000"),
    ],
)
def test_a_bad_try_is_named(built, tmp_path, options, message):
    status, _, err = command(f"tune build {{}} -o {{}} --arch 90 {options}", built[0] / "mine.py", tmp_path)
    assert status == 2 and re.search(message, err)
