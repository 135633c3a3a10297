"""A tuning file can change only rounding, and a slip in one is an error. These run in the reference interpreter."""

import json
from typing import Annotated

import numpy as np
import pytest
from bundles.building import PLAIN, SAMPLES, command, edited, without_compiler
from hollow import hollow

import turnout as tn
from turnout.runtime import kernel_names
from turnout.tools.cli.targets import shipped_kernels


def entry(kernel, changes, **others):
    return {"kernel": kernel, "arch": "sm90", "axes": {}, "changes": changes} | others


@pytest.fixture
def tune(tmp_path, monkeypatch, reference):
    """Writes a tuning file with these entries and other fields, and puts it to use."""

    def write(*entries, **fields):
        path = tmp_path / "tuning.json"
        path.write_text(json.dumps({"kind": "turnout tuning", "format": 1, "entries": entries} | fields))
        monkeypatch.setenv("TURNOUT_TUNING", str(path))
        return path

    return write


def doubled(only_rows=None):
    """What a new kernel makes of ones. It takes for granted that a tile spans a row."""

    @tn.kernel(schedule=tn.Schedule(tile=(8, 64)))
    def twice(plan: tn.Schedule, x: Annotated[tn.InOut, tn.f32, "m", 64]):
        tn.require(plan.tile[0] <= 64, "a tile has at most 64 rows")
        tn.require(only_rows is None or x.shape[0] == only_rows, "x has the wrong number of rows")
        for (i,) in tn.tiles(tn.cdiv(x.shape[0], plan.tile[0])):
            tn.store(x.tiled(*plan.tile)[i, 0], 2 * tn.load(x.tiled(*plan.tile)[i, 0]))

    twice(x := np.ones((only_rows or 20, 64), np.float32))
    return set(x.flat)


@pytest.mark.parametrize("changes", [{"tile": [16, 64]}, {"tile": [4, 128]}, {"promote_every": 512, "group": 4}])
def test_changes_that_keep_the_meaning_are_taken(changes, tune):
    tune(entry("twice", changes))
    assert doubled() == {2}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"tile": [8, 32]}, "it changes what the kernel does"),
        ({"tile": [128, 64]}, "a tile has at most 64 rows"),
        ({"tile": [8]}, r"tile must be like \(8, 64\)"),
        ({"turns": [["a"]]}, "turns must be like"),
        ({"group": 2**32}, "group must be 0 or a positive integer that fits i32"),
        ({"promote_every": 0}, "may set promote_every from 32 to 512, not to 0"),
        ({"promote_every": 8192}, "may set promote_every from 32 to 512, not to 8192"),
        ({"depht": 2}, "no field 'depht'"),
    ],
)
def test_any_others_are_refused(changes, cause, tune):
    tune(entry("twice", changes))
    with pytest.raises(tn.Error, match=rf"tuning\.json gives twice the changes .* remove that entry\. .*{cause}"):
        doubled()


def test_a_changed_body_that_cannot_be_compared_is_refused(tune):
    tune(entry("twice", {"tile": [8, 32]}))
    with pytest.raises(tn.Error, match="no arguments were found to compare the two on; give it check_inputs"):
        doubled(only_rows=1234)


def test_a_build_does_not_take_a_refused_change_for_a_variant_that_is_ruled_out(tune):
    path = tune(entry("attention_backward", {"tile": [128, 192]}))
    status, _, err = command("compile attention_backward --dry-run --only head_dim=64 --arch 90")
    assert status == 1 and str(path) in err and "a tile of queries must divide" in err


def test_a_number_must_be_finite(tune):
    tune(entry("attention", {"slack": float("nan")}))
    status, _, err = command("emit attention --ir --arch 90 --only head_dim=128")
    assert status == 1 and "slack must be like 8.0, not nan" in err


def test_a_bad_field_is_refused_even_where_a_bundle_serves(tune, tmp_path, monkeypatch):
    affine = edited(tmp_path)["affine"]
    hollow(affine, tmp_path, arch=["90"])
    tune(entry("affine", {"promote_every": 0}))
    monkeypatch.setenv("TURNOUT_BUNDLE", str(tmp_path))
    monkeypatch.delenv("TURNOUT_BACKEND")
    with without_compiler(), pytest.raises(tn.Error, match="may set promote_every from"):
        affine(*np.zeros((2, 4, 4), np.float32))


class TestNames:
    @pytest.mark.parametrize("typed", ["twise", "twcie", "twic", "twicce", "twi-ce"])
    def test_a_slip_is_an_error_when_the_kernel_is_called(self, typed, tune):
        tune(entry(typed, {"tile": [16, 64]}))
        with pytest.raises(tn.Error, match=f"entry 1 of .* is for '{typed}', .* Did you mean twice?"):
            doubled()

    def test_other_processes_kernels_are_not(self, tune):
        others = [entry(name, {"tile": [8, 32]}) for name in ("twice2", "twice_t", "halve", "gemm")]
        tune(*others, entry("twine", {"tile": [8, 32]}, axes={"strands": 2}))
        assert doubled() == {2}

    def test_the_file_s_list_of_kernels_settles_every_doubt(self, tune):
        tune(entry("twine", {"tile": [8, 32]}), entry("gemm", {}), entry("twice", {}), kernels=["twine"])
        assert doubled() == {2}
        tune(entry("halve", {}), kernels=["twine"])
        with pytest.raises(tn.Error, match=r"is for 'halve', .* The file's kernels are twine"):
            doubled()

    def test_a_build_refuses_a_written_entry_that_may_have_been_meant_for_it(self, tune):
        line = f"compile {{}}:affine --arch 90 {PLAIN} --dry-run --tuning {{}}"
        status, _, err = command(line, SAMPLES, tune(entry("linear", {"group": 2})))
        assert status == 1 and "is for 'linear'" in err and "No entry names affine" in err
        assert command(line, SAMPLES, tune(entry("linear", {"group": 2}, card="H100"))).status == 0
        assert command(line, SAMPLES, tune(entry("linear", {"group": 2}), entry("affine", {}))).status == 0

    def test_every_shipped_kernel_is_known_without_being_imported(self):
        assert sorted(shipped_kernels()) == list(kernel_names.SHIPPED)
