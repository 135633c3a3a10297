"""Builds into a folder that has a bundle already: what stays, what goes, and what is refused."""

import shutil

import numpy as np
import pytest
from bundles.building import PLAIN, SAMPLES, affine_of, build, check_product, command, edited, rewrite

import turnout as tn
from turnout.dsl.arch import Branch
from turnout.dsl.errors import ArgumentError
from turnout.lowering.driver.build import lower_variant
from turnout.providers.interface import describe_interface
from turnout.runtime.bundle import Bundle
from turnout.tools.cli.destination import Destination
from turnout.tools.cli.targets import locate

HOOKED = """
from typing import Annotated

import turnout as tn


@tn.kernel
def apply(x: Annotated[tn.InOut, tn.f32, 8], *, step: tn.Hook = None):
    for _ in tn.tiles(1):
        tn.store(x, step(tn.load(x)))


double = apply.bind(step=lambda value: value * 2)
triple = apply.bind(step=lambda value: value * 3)
alias = double
"""


def variants(folder, name="affine"):
    return [variant.arch.name for variant in Bundle(folder).kernels[name].variants]


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_second_build_adds_to_the_first(tmp_path, monkeypatch):
    (tmp_path / "notes.ptx").write_text("mine")
    build("affine", tmp_path, f"--arch 90 {PLAIN}")
    build("product", tmp_path, "--arch 90 --only depth=32")
    assert "keeps 1 variant of affine" in build("affine", tmp_path, f"--arch 80 {PLAIN}").out
    assert variants(tmp_path) == ["sm80", "sm90"] and (tmp_path / "notes.ptx").read_text() == "mine"
    check_product(tn.open_bundle(tmp_path)["product"])
    for arch in ("80", "90"):
        monkeypatch.setenv("TURNOUT_ARCH", arch)
        assert affine_of(tn.open_bundle(tmp_path)["affine"]) == 7
    monkeypatch.setenv("TURNOUT_ARCH", "86")
    with pytest.raises(tn.Error, match=f"built with --arch 90 {PLAIN}, and with --arch 80 {PLAIN}$"):
        affine_of(tn.open_bundle(tmp_path)["affine"])


def test_building_again_changes_nothing(tmp_path):
    build("affine", tmp_path, f"--arch 90 {PLAIN}")
    before = files(tmp_path)
    assert f"replaces 1 variant of affine in {tmp_path}\n" in build("affine", tmp_path, f"--arch 90 {PLAIN}").out
    assert files(tmp_path) == before


def test_what_an_earlier_build_found_ruled_out_keeps_its_reason(tmp_path, monkeypatch):
    build("product", tmp_path, "--arch 80")
    build("product", tmp_path, "--arch 90 --only depth=32")
    monkeypatch.setenv("TURNOUT_ARCH", "80")
    a = np.ones((8, 40), np.float16)
    with pytest.raises(tn.Error, match="a depth of 64 needs sm90"):
        tn.open_bundle(tmp_path)["product"](a, a, np.zeros((8, 8), np.float16))


def test_labels_that_list_every_axis_keep_their_reason_and_are_shortened(tmp_path):
    """That is how the first release wrote them."""
    folder, ruled_out = tmp_path / "bundle", "sm90 dtype=f16"
    edited(tmp_path, "    xs, ys =", '    tn.require(x.dtype == tn.f32, "only f32")\n    xs, ys =')
    build("affine", folder, "--arch 90 --disable negate", tmp_path / "samples.py")
    ((reason, labels),) = Bundle(folder).kernels["affine"].ruled_out.items()
    assert labels == [ruled_out]
    in_full = {reason: [f"{ruled_out} negate=false"]}
    rewrite(folder, lambda manifest: manifest["kernels"]["affine"].update(ruled_out=in_full))
    with pytest.raises(tn.Error, match=f"no variant {ruled_out}: only f32"):
        tn.open_bundle(folder)["affine"](np.ones((4, 8), np.float16), np.ones((4, 8), np.float16))

    build("affine", folder, "--arch 90 --only dtype=f32,negate=true", tmp_path / "samples.py")
    assert Bundle(folder).kernels["affine"].ruled_out == {reason: [ruled_out]}
    stems = {path.name.rpartition("-")[0] for path in folder.glob("*.cubin")}
    assert stems == {"affine-sm90-dtype_f32", "affine-sm90-dtype_f32-negate"}


def test_an_edit_removes_only_the_variants_that_it_changes_and_names_them(tmp_path):
    folder = tmp_path / "bundle"
    build("affine", folder, f"--arch 80,86 {PLAIN}")
    on_sm80 = "@tn.kernel(schedule=lambda arch: tn.Schedule(warps=(1 if arch == tn.sm80 else 4, 1)))\n"
    edited(tmp_path, "@tn.kernel\n", on_sm80)
    out = build("affine", folder, f"--arch 90 {PLAIN}", tmp_path / "samples.py").out
    assert "removes 1 variant of affine" in out and "other source or another schedule:\n    sm80 dtype=f32" in out
    assert variants(folder) == ["sm86", "sm90"] and not list(folder.glob("*sm80*"))


def from_another_compiler(folder):
    rewrite(folder, lambda manifest: manifest["kernels"]["affine"]["origin"].update(compiler="other"))


@pytest.mark.parametrize(
    ("spoil", "option", "reason"),
    [
        (from_another_compiler, "", "another state of Turnout's compiler"),
        (lambda folder: next(folder.glob("*.cubin")).unlink(), "", "has a damaged file"),
        (lambda folder: None, "--replace", "is discarded by --replace"),
    ],
)
def test_other_reasons_to_remove_a_variant_are_named(spoil, option, reason, tmp_path):
    build("affine", tmp_path, f"--arch 80 {PLAIN}")
    spoil(tmp_path)
    assert reason in build("affine", tmp_path, f"--arch 90 {PLAIN} {option}").out
    assert variants(tmp_path) == ["sm90"] and command("inspect {}", tmp_path).status == 0


def test_a_kernel_may_move_to_another_file(tmp_path):
    build("affine", tmp_path / "bundle", f"--arch 80 {PLAIN}")
    build("affine", tmp_path / "bundle", f"--arch 90 {PLAIN}", shutil.copy(SAMPLES, tmp_path / "moved.py"))
    assert variants(tmp_path / "bundle") == ["sm80", "sm90"]


def test_kernels_of_one_name_in_two_packages_are_refused(tmp_path):
    for package, offset in (("first", "1.0"), ("second", "2.0")):
        (tmp_path / package).mkdir()
        (tmp_path / package / "__init__.py").touch()
        edited(tmp_path / package, "OFFSET = 1.0", f"OFFSET = {offset}")
    build("affine", tmp_path / "bundle", f"--arch 90 {PLAIN}", tmp_path / "first/samples.py")
    for verb in ("compile", "tune build"):
        line = f"{verb} {{}}:affine -o {{}} --arch 90 {PLAIN}"
        status, _, err = command(line, tmp_path / "second/samples.py", tmp_path / "bundle")
        assert status == 2 and "another kernel named affine, from first.samples:affine" in err
    assert affine_of(tn.open_bundle(tmp_path / "bundle")["affine"]) == 7


def test_two_binds_of_lambdas_are_refused_and_an_alias_is_not(tmp_path):
    (source := tmp_path / "hooked.py").write_text(HOOKED)
    folder = tmp_path / "bundle"
    build("double", folder, "--arch 90", source)
    status, _, err = command("compile {}:triple -o {} --arch 90", source, folder)
    assert status == 2 and "another kernel named apply_step, from hooked:double" in err and "--replace" in err
    build("alias", folder, "--arch 90", source)
    tn.open_bundle(folder)["apply_step"](x := np.ones(8, np.float32))
    assert (x == 2).all()


class TestBuildsThatOverlap:
    """One build starts and finds the folder empty. Another runs whole before the first one writes."""

    def started(self, target, folder, choice):
        found = locate(target)
        destination = Destination(folder, found, describe_interface(found.definition))
        compiled = lower_variant(found.definition.trace(Branch.sm90, choice), choice).compile()
        return lambda: destination.add([compiled], [], {})

    def test_the_variants_of_both_are_kept(self, tmp_path):
        finish = self.started(f"{SAMPLES}:affine", tmp_path, {"dtype": tn.f32, "negate": False})
        build("affine", tmp_path, f"--arch 80 {PLAIN}")
        finish()
        assert variants(tmp_path) == ["sm80", "sm90"] and command("inspect {}", tmp_path).status == 0

    def test_the_later_of_two_namesakes_is_refused(self, tmp_path):
        (source := tmp_path / "hooked.py").write_text(HOOKED)
        finish = self.started(f"{source}:triple", tmp_path / "bundle", {})
        build("double", tmp_path / "bundle", "--arch 90", source)
        before = files(tmp_path / "bundle")
        with pytest.raises(ArgumentError, match="another kernel named apply_step"):
            finish()
        assert files(tmp_path / "bundle") == before
