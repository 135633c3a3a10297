"""`benchmarks/bounds.py` holds a call to each target, and goes on from where it stopped."""

import dataclasses
import json
import runpy
from pathlib import Path

import pytest

from turnout.tools.profile import LaunchProfile

SCRIPT = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks/bounds.py"))
SOUND = {"bound_us": 100, "bound_by": "tensor", "busy": 0.9, "bytes": 1000, "l2_bytes": 1000, "sector_use": 1}


def launch(**figures):
    zeros = {field.name: 0 for field in dataclasses.fields(LaunchProfile)}
    return LaunchProfile(**zeros | SOUND | figures)


@pytest.mark.parametrize(
    ("table", "launches", "is_streamed", "misses"),
    [
        ("gemm", [{"bytes": 5000}], False, []),
        ("gemm", [{"busy": 0.84}], False, ["busy under 0.85"]),
        ("gemm", [{}, {"bound_us": 5, "busy": 0.1}], False, []),
        ("gemm", [{}, {"bound_us": 10, "busy": 0.1}], False, ["busy under 0.85"]),
        ("gemm", [{"bound_us": 6, "busy": 0.5}], False, []),  # It could not fill the card.
        ("gemm", [{"bound_by": "dram", "busy": 0.5, "bytes": 1101}], False, ["bytes over 1.1"]),
        ("rows", [{"bytes": 600}, {"bytes": 600}], True, ["bytes over 1.1"]),
        ("model-scan", [{"bytes": 1600}], True, []),
        ("model-scan", [{"bytes": 1601}], True, ["bytes over 1.6"]),
        ("gemm", [{}, {"l2_bytes": 10, "sector_use": 0.125}], False, []),
        ("gemm", [{}, {"sector_use": 0.875}], False, ["sectors under 0.95"]),
        ("gemm", [{"bank_conflicts": 9, "spilled_bytes": 8}], False, []),
        (
            "gemm",
            [{"loop_bank_conflicts": 1}, {"loop_spills": 1}],
            False,
            ["bank conflicts in a loop", "spills in a loop"],
        ),
    ],
)
def test_the_targets(table, launches, is_streamed, misses):
    call = SCRIPT["judged"](f"{table} title", [launch(**each) for each in launches], 1000, is_streamed)
    assert call.misses == misses


def test_it_profiles_what_its_file_lacks_and_exits_with_1_on_a_miss(tmp_path, capsys):
    file, missed, new = tmp_path / "bounds.json", "rows softmax 4096x4096", "rows softmax 256x4096"
    file.write_text(json.dumps([{"problem": missed, "misses": ["made up"]}]))
    assert SCRIPT["main"]([missed, new, "--json", str(file), "--resume"]) == 1
    assert "1 of 2 calls reach every target" in capsys.readouterr().out
    kept, found = json.loads(file.read_text())
    assert (kept["misses"], found["problem"], found["bound_by"]) == (["made up"], new, "dram")
    assert found["bytes_ratio"] == pytest.approx(1)
    assert SCRIPT["main"]([new, "--json", str(file), "--resume"]) == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["gem"], "no problem is named like 'gem *'"), (["--resume"], "needs --json"), (["--json", "no/a"], "no folder")],
)
def test_refusals(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        SCRIPT["main"](arguments)
    assert message in capsys.readouterr().err
