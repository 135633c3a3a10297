"""Naming a kernel, `turnout emit`, and what each kind of mistake prints and exits with."""

import ast
import os
import re
import subprocess
import sys

import pytest
from bundles.building import SAMPLES, child_environment, command

ONE = """\
from typing import Annotated
import turnout as tn

def schedule(arch):
    return tn.Schedule()

@tn.kernel(schedule=schedule)
def fill(x: Annotated[tn.Out, tn.f32, 1], *, big: Annotated[bool, tn.Flag("big", pick=lambda x: False)]):
    for _ in tn.tiles(1):
        tn.store(x[0], 1.5)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "one.py").write_text(ONE)
    (tmp_path / "my kernels").mkdir()
    (tmp_path / "my kernels" / "v1.2.py").write_text("from neighbour import fill")
    (tmp_path / "my kernels" / "neighbour.py").write_text(ONE)
    (tmp_path / "broken.py").write_text("import no_such_package")
    yield tmp_path
    for name in ("one", "neighbour"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("target", "name"),
    [
        ("gemm", "gemm"),
        ("turnout.kernels.gemm:gemm", "gemm"),
        ("one.py:fill", "fill"),
        ("one.py::fill", "fill"),
        ("one.py", "fill"),
        ("one:fill", "fill"),
        ("'my kernels/v1.2.py:fill'", "fill"),
    ],
)
def test_targets(target, name):
    status, out, _ = command(f"compile {target} --dry-run --arch 90")
    assert status == 0 and re.match(rf"{name}: \d+ variants\n", out)


def test_emit_shows_the_first_sm90_variant_and_says_so():
    status, out, err = command("emit gemm")
    assert status == 0 and out.startswith("# gemm: sm90 dtype=f16 a_major=k b_major=k size=large\n") and ast.parse(out)
    assert (
        err == "Showing sm90 dtype=f16 a_major=k b_major=k size=large; choose another variant with --arch and --only\n"
    )


def test_emit_of_one_variant_says_nothing_else():
    status, out, err = command("emit {}:affine --arch sm_86 --only dtype=half --only negate=True", SAMPLES)
    assert (status, out.splitlines()[0], err) == (0, "# affine: sm86 dtype=f16 negate=true", "")
    assert command("emit one.py --ir").out.startswith("kernel fill for sm90\n")


def test_what_a_file_prints_stays_out_of_the_result(folder):
    (folder / "one.py").write_text(ONE.replace("    for _", "    print('tracing')\n    for _") + "print('loading')")
    _, out, err = command("emit one.py")
    assert out.startswith("# fill") and err.startswith("loading\ntracing\n")


def test_an_edit_within_the_same_second_is_seen(folder, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    for value in ("1.5", "2.5"):
        (folder / "one.py").write_text(ONE.replace("1.5", value))
        os.utime("one.py", (0, 0))
        assert value in command("emit one.py --ir").out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "Usage: turnout"),
        ("build gemm", "No such command"),
        ("compile", "Missing argument"),
        ("compile gemm", "say where the bundle goes, with -o DIR"),
        ("compile gemm -o out -j 0", "Invalid value for '-j'"),
        ("compile one.py -o one.py", "cannot use one.py as the bundle's folder: it is a file"),
        ("compile one.py -o out --only big=2", "axis big has no value '2'"),
        ("emit gem", "there is no kernel 'gem'; give attention, "),
        ("emit two.py", "cannot read two.py: No such file"),
        ("emit one.py:schedule", "one.py has no kernel named 'schedule'; its kernels are fill"),
        ("emit {}", "has several kernels, so write"),
        ("emit json:loads", "json has no kernel"),
        ("emit two:fill", "cannot import two: No module named 'two'"),
        ("emit a/one:fill", "'a/one' is neither a module's name nor a file"),
        ("emit {}:product --arch 80 --only depth=64", "rules out every selected variant: a depth of 64 needs sm90"),
        ("inspect nowhere", "there is no folder nowhere"),
        ("layout _4:", "column 4"),
    ],
)
def test_a_usage_error_exits_with_2(line, message):
    status, out, err = command(line, SAMPLES)
    assert status == 2 and message in out + err


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("(arch):", "(arch)", 4, "SyntaxError: expected ':'"),
        ("    return", "return", 5, "IndentationError"),
        ("import turnout as tn", "import turnot as tn", 2, "ModuleNotFoundError: No module named 'turnot'"),
        ("import turnout as tn", "import sys; sys.exit()", 2, "this exits the program"),
        ("import turnout as tn", "eval('1 +')", 2, "SyntaxError"),
        ("tn.Schedule()", "{}[arch]", 5, "KeyError: sm80"),
        ("tn.Schedule()", "schedule(arch)", 5, "RecursionError"),
        ("tn.Schedule()", "tn.Schedule(warp=4)", 5, "TypeError: .* 'warp'"),
        ("tn.Schedule()", "tn.Schedule(warps=4)", 5, "the schedule's warps must be a tuple"),
        ("tn.Schedule()", "None", 7, "the schedule for sm80 must be a tn.Schedule"),
        ("(arch):", "(card):", 4, "asks for 'card'"),
        ("(arch):", "(arch, /):", 7, "TypeError: .* positional-only"),
        ('Flag("big"', 'Flag("b g"', 8, "an axis needs a name"),
        ("x: False", "x: x.size", 8, "AttributeError"),
        ("x: False", "y: False", 8, "the pick of axis big asks for 'y'"),
        ("1.5", "1 / big", 10, "ZeroDivisionError"),
        ("1.5", "__import__('numpy').linspace(0, 1, -1)", 10, "ValueError: Number of samples"),
        ("1.5", "tn.Layout((2, 2), (1,))", 10, "stride"),
        ("1.5", "tn.load(x[0])", 10, "tn.load cannot use x"),
    ],
)
def test_a_mistake_in_a_file_exits_with_1_and_shows_its_line(old, new, line, message, folder):
    (folder / "one.py").write_text(source := ONE.replace(old, new))
    status, out, err = command("compile one.py -o out")
    first, second = err.splitlines()
    assert (status, out, (folder / "out").exists()) == (1, "", False)
    assert re.match(rf"error: (sm80: )?one\.py:{line}: .*{message}", first)
    assert second.strip() == source.splitlines()[line - 1].strip()


def test_a_module_that_fails_to_import_shows_its_line():
    status, _, err = command("emit broken:fill")
    assert status == 1 and "broken.py:1: ModuleNotFoundError" in err


@pytest.mark.parametrize(("encoding", "status"), [("utf-8-sig", 0), ("utf-16", 1), ("cp1252", 1)])
def test_files_saved_on_windows(encoding, status, folder):
    (folder / "one.py").write_text(f'"""Größe."""\n{ONE}', encoding, newline="\r\n")
    result = command("emit one.py")
    assert result.status == status and result.err.startswith("error: one.py" if status else "Showing")


def test_a_folder_with_no_manifest_is_a_fault():
    status, _, err = command("inspect .")
    assert status == 1 and "is not a bundle" in err


def test_layout_is_a_command():
    assert command("layout 'coalesce((_4,_8):(_1,_4))'") == (0, "_32:_1\n", "")


def test_version(folder, monkeypatch):
    (folder / "turnout-7.8.dist-info").mkdir()
    (folder / "turnout-7.8.dist-info" / "METADATA").write_text("Name: turnout\nVersion: 7.8\n")
    monkeypatch.syspath_prepend(folder)
    status, out, _ = command("--version")
    assert status == 0 and out.startswith("turnout 7.8, ")


def test_a_closed_pipe_ends_the_command_in_silence():
    reader, writer = os.pipe()
    os.close(reader)
    environment = child_environment(PYTHONUNBUFFERED="")
    line = [sys.executable, "-m", "turnout", "emit", "one.py", "--arch=90", "--only=big=no"]
    result = subprocess.run(line, stdout=writer, stderr=subprocess.PIPE, env=environment)
    os.close(writer)
    assert (result.returncode, result.stderr) == (1, b"")


def test_emit_stops_after_a_pass():
    before, after = (command(f"emit gemm --after {name}").out for name in ("round_products", "select_atoms"))
    assert before.startswith("kernel gemm for sm90\n") and "= matmul(" in before and "wgmma" not in before
    assert "wgmma.m64nNk16" in after and "shared_load(" not in after
    assert "role('produce'" in command("emit gemm --ir --after simplify:4").out
    refusal = command("emit gemm --after select")
    assert refusal.status == 2 and "there is no pass 'select'; in order, they are fuse_multiply_adds," in refusal.err
