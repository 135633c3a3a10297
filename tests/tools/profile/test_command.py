"""`turnout profile` as a command."""

import json

import pytest
from bundles.building import build, command
from checkout import ROOT
from manual import blocks

from turnout.tools.profile.cards import CARDS, card_named

PAGE = (ROOT / "docs/profile.md").read_text()


@pytest.fixture
def script(tmp_path):
    path = tmp_path / "add_bias.py"
    path.write_text(blocks(ROOT / "docs/profile.md", "python")[0])
    return path


def test_the_manual_has_every_field_of_the_report(script, tmp_path):
    status, _, err = command("profile {} --json {} --plot {}", script, tmp_path / "a.json", tmp_path / "a.svg")
    assert (status, err) == (0, "")
    (launch,) = json.loads((tmp_path / "a.json").read_text())
    assert [name for name in [*launch, *launch["lines"][0]] if f"`{name}`" not in PAGE] == []
    assert "not measurements" in (tmp_path / "a.svg").read_text()


def test_the_manual_lists_every_card():
    assert [name for name in CARDS if f"| `{name}` |" not in PAGE] == []


@pytest.mark.parametrize("name", ["rtx4090", "RTX 4090", "rtx-4090", "4090", "NVIDIA GeForce RTX 4090 "])
def test_a_card_s_name_as_people_type_it(name):
    assert card_named(name) is CARDS["rtx4090"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{} --card b200", "there is no card 'b200'; the cards are a100, "),
        ("{}x", "there is no file"),
        ("{0} --json {0}", "would overwrite the script"),
        ("{0} --json {0}/a.json", "there is no folder"),
        ("{} --full a --skip a", "--full and --skip both name a"),
        ("{} --plot a.txt", "--plot takes a file that ends in"),
    ],
)
def test_bad_options_are_refused_before_the_script_runs(tmp_path, line, message):
    (tmp_path / "a.py").write_text("print('ran')")
    status, out, err = command(f"profile {line.format(tmp_path / 'a.py')}")
    assert (status, out) == (2, "") and message in err


def test_a_script_has_its_arguments_and_its_neighbours(tmp_path):
    (tmp_path / "profiled_neighbour.py").write_text("WORD = 'hello'")
    (tmp_path / "a.py").write_text("import sys, profiled_neighbour as n\nprint(__name__, n.WORD, sys.argv[1:])")
    status, out, err = command("profile {} --full gem -- --size 3", tmp_path / "a.py")
    assert status == 0 and out.startswith("__main__ hello ['--size', '3']\n0 launches")
    assert "called no kernel on CPU tensors" in err and "--full names gem" in err


@pytest.mark.parametrize(("ending", "message"), [("1 / 0", "ZeroDivisionError"), ("raise SystemExit(3)", "with 3")])
def test_what_was_launched_before_a_failure_is_still_reported(script, tmp_path, ending, message):
    script.write_text(f"{script.read_text()}\n{ending}\n")
    status, out, err = command("profile {} --json {}", script, tmp_path / "a.json")
    assert status == 1 and out.startswith("1 launch on") and message in err and "runpy" not in err
    assert len(json.loads((tmp_path / "a.json").read_text())) == 1


def test_a_script_that_changes_its_folder(script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other").mkdir()
    script.write_text(f"import os\nos.chdir('other')\n{script.read_text()}")
    status, out, _ = command("profile add_bias.py --json a.json")
    assert status == 0 and "values = tn.load(xs[i, j])" in out and (tmp_path / "a.json").exists()


def test_a_kernel_from_a_bundle_is_refused(script, tmp_path):
    build("add_bias", tmp_path / "bundle", "--arch sm90", kernel_alone(script))
    opened = f"tn.open_bundle({str(tmp_path / 'bundle')!r})['add_bias'](x, "
    script.write_text(script.read_text().replace("\nadd_bias(x, ", f"\n{opened}"))
    status, _, err = command("profile {}", script)
    assert status == 1 and "the profiler needs the kernel's source" in err


def kernel_alone(script):
    path = script.with_name("add_bias_alone.py")
    path.write_text(script.read_text().partition("\nx = ")[0])
    return path
