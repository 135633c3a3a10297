"""`turnout compile` and `turnout inspect`."""

import json
import os
import re
import signal
import subprocess
import sys
import warnings
from threading import Barrier
from unittest import mock

import pytest
from bundles.building import (
    PLAIN,
    SAMPLES,
    affine_of,
    build,
    child_environment,
    command,
    edited,
    without_compiler,
)

import turnout as tn
from turnout.lowering.driver import cache
from turnout.providers.origin import installed_compiler, release, source_digest
from turnout.tools.cli import jobs, processes


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if not path.name.startswith(".")}


def test_a_dry_run_counts_and_lists_the_variants(tmp_path):
    status, out, _ = command("compile {}:product --disable sm86 --dry-run -o {}", SAMPLES, tmp_path / "new")
    assert (status, (tmp_path / "new").exists()) == (0, False)
    assert re.sub(r"py:\d+", "py", out).splitlines() == [
        "product: 3 variants",
        "  arch: sm80, sm90 (left out: sm86)",
        "  depth: 32, 64",
        "  1 ruled out: a depth of 64 needs sm90 (samples.py)",
        "sm80 depth=32",
        "sm90 depth=32",
        "sm90 depth=64",
    ]


def test_a_long_dry_run_shows_its_progress(tmp_path):
    wide = "negate: bool = False, unused: Annotated[int, tn.Switch('unused', *range(60))],"
    edited(tmp_path, "negate: bool = False,", wide)
    status, out, err = command("compile {}:affine --arch 90 --dry-run", tmp_path / "samples.py")
    assert (status, out.count("\nsm90 ")) == (0, 240)
    assert err.splitlines() == [f"Tracing: {count} of 240" for count in (0, 100, 200)]


def test_a_build_writes_three_files_for_each_variant(tmp_path, monkeypatch):
    folder = tmp_path / "Ann's kernels [new]" / "a b"
    _, out, err = build("affine", folder, PLAIN)
    assert out.startswith("affine: 3 variants\n") and f"Wrote {folder / 'manifest.json'}: " in out
    assert re.findall(r"^\[(\d)/3\] (sm\d+) dtype=f32", err, re.M) == [("1", "sm80"), ("2", "sm86"), ("3", "sm90")]
    for arch in ("80", "86", "90"):
        cubin, ptx, source = (path.read_bytes() for path in sorted(folder.glob(f"affine-sm{arch}-*")))
        assert cubin.startswith(b"\x7fELF") and f".target sm_{arch}".encode() in ptx and b"@cute.kernel" in source
        monkeypatch.setenv("TURNOUT_ARCH", arch)
        assert affine_of(tn.open_bundle(folder)["affine"]) == 7

    edited(tmp_path)
    with without_compiler():
        _, out, err = build("affine", tmp_path / "again", PLAIN, tmp_path / "samples.py")
    assert "0 compiled, 3 cached" in out and err.count("(cached)") == 3
    assert files(tmp_path / "again") == files(folder)


@pytest.mark.parametrize("content", ['{"name": "my web app", "format": 7}', "", '{"kind": "turnout bundle"}'])
def test_a_foreign_or_damaged_manifest_is_left_alone(content, tmp_path):
    (tmp_path / "manifest.json").write_text(content)
    status, _, err = command("compile {}:affine -o {}", SAMPLES, tmp_path)
    assert status == 2 and "manifest.json" in err and "will not overwrite it" in err
    assert files(tmp_path) == {"manifest.json": content.encode()}


def test_variants_compile_at_the_same_time(tmp_path):
    def cached(source, options):
        both.wait(timeout=20)
        return original(source, options)

    build("affine", tmp_path, f"--arch 80,90 {PLAIN}")
    both, original = Barrier(2), cache.cached
    with mock.patch.object(cache, "cached", cached):
        build("affine", tmp_path, f"--arch 80,90 {PLAIN} -j 2")


def test_processes_that_share_the_cached_variants_give_the_same_bundle(tmp_path, monkeypatch):
    monkeypatch.setenv("TURNOUT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(processes, "FEW", 1)
    build("affine", tmp_path / "part", f"--arch 80,90 {PLAIN}")
    assert "1 compiled, 2 cached" in build("affine", tmp_path / "resumed", f"{PLAIN} -j 2").out
    with mock.patch.object(jobs, "blueprint_of", wraps=jobs.blueprint_of) as here:
        assert "0 compiled, 3 cached" in build("affine", tmp_path / "shared", f"{PLAIN} -j 2").out
    build("affine", tmp_path / "alone", f"{PLAIN} -j 1")
    assert not here.called and files(tmp_path / "resumed") == files(tmp_path / "shared") == files(tmp_path / "alone")


def test_a_mistake_that_another_process_meets_is_named(tmp_path):
    edited(tmp_path, "xs, ys = x.tiled(4, 32),", "xs, ys = x.tiled(4, 32 // (not negate)),")
    status, _, err = command("compile {}:affine -o {} -j 2", tmp_path / "samples.py", tmp_path / "out")
    assert status == 1 and re.match(r"error: sm80 dtype=f32 negate=true: .*samples.py:\d+: ZeroDivisionError", err)


def test_forked_processes_end_when_their_parent_is_killed():
    program = """
import os, time
from turnout.tools.cli.processes import in_processes
list(in_processes(lambda n: os.write(1, b"started\\n") and time.sleep(600), 2, 2))
"""
    with subprocess.Popen([sys.executable, "-Pc", program], stdout=subprocess.PIPE, env=child_environment()) as process:
        assert [process.stdout.readline() for _ in range(2)] == [b"started\n"] * 2
        process.kill()
        assert process.communicate(timeout=60)[0] == b""  # The pipe closes with the last of them.


def test_a_missing_compiler_is_a_fault_that_harms_no_earlier_bundle(tmp_path, monkeypatch):
    build("affine", tmp_path / "bundle", f"--arch 90 {PLAIN}")
    before = files(tmp_path / "bundle")
    monkeypatch.setenv("TURNOUT_CACHE", str(tmp_path / "empty"))
    with without_compiler():
        status, _, err = command("compile {}:affine -o {}", SAMPLES, tmp_path / "bundle")
    assert status == 1 and re.fullmatch(r"error: .*compiling needs nvidia-cutlass-dsl==.* not installed\. .*\n", err)
    assert files(tmp_path / "bundle") == before


def test_a_kernel_that_overflows_shared_memory_is_named(tmp_path):
    edited(tmp_path, "tn.load(xs[i, j])", "tn.shared(tn.load(x.tiled(256, 128)[i, j])).max(axis=0).max(axis=1)")
    status, _, err = command(
        f"compile {{}}:affine -o {{}} --arch 86 {PLAIN}", tmp_path / "samples.py", tmp_path / "out"
    )
    assert status == 1 and re.match(r"error: sm86 dtype=f32: .*samples.py:\d+: .*shared memory", err)
    assert not (tmp_path / "out").exists()


def test_a_warning_is_one_plain_line(tmp_path, monkeypatch):
    monkeypatch.setenv("TURNOUT_CACHE", str(SAMPLES))
    with warnings.catch_warnings(action="default"):
        err = build("affine", tmp_path, f"--arch 90 {PLAIN}").err
    assert re.match(r"warning: Turnout cannot write to its cache .*\n\[1/1\]", err)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)], ids=["int", "kill"])
def test_a_stopped_build_resumes(number, status, tmp_path, monkeypatch):
    monkeypatch.setenv("TURNOUT_CACHE", str(tmp_path / "cache"))
    folder = tmp_path / "bundle"
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "turnout", "compile", f"{SAMPLES}:affine", "-o", folder, "-j1"],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        env=child_environment(TMPDIR=str(tmp_path)),
        process_group=0,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A shell's background jobs ignore it.
    ) as process:
        assert process.stderr.readline().startswith("[1/12]")
        os.killpg(process.pid, number)  # As a terminal does, to the compilers too.
        assert "Traceback" not in process.stderr.read()
    assert (process.returncode, files(folder)) == (status, {})
    assert re.search("[1-4] cached", build("affine", folder, "--arch 80").out)
    monkeypatch.setenv("TURNOUT_ARCH", "80")
    assert affine_of(tn.open_bundle(folder)["affine"], negate=True) == -5


def test_inspect_lists_what_was_built(tmp_path):
    build("product", tmp_path, "--arch 80")
    status, out, _ = command("inspect {}", tmp_path)
    launch = json.loads((tmp_path / "manifest.json").read_text())["kernels"]["product"]["variants"][0]["launches"][0]
    assert status == 0
    assert re.search(r"^product: 1 variant, compiled by nvidia-cutlass-dsl \S+, with --arch 80$", out, re.M)
    assert f"  release: Turnout {release()}, compiler {installed_compiler()[:12]}\n" in out
    assert f"  source: samples:product, {source_digest(SAMPLES)[:12]}\n" in out and "outdated" not in out
    assert "  c: Out f16 (m, width)\n  scale: f32 = 1.0\n  1 ruled out: a depth of 64 needs sm90" in out
    assert [line.split() for line in out.splitlines()[-2:]] == [
        ["arch", "depth", "threads", "shared", "registers", "spilled", "notices"],
        ["sm80", "32", "128", str(launch["shared_bytes"]), str(launch["registers"]), "0", "-"],
    ]


def test_inspect_names_every_damaged_file(tmp_path):
    build("affine", tmp_path, f"--arch 90 {PLAIN}")
    cubin, ptx, source = sorted(tmp_path.glob("affine*"))
    cubin.unlink()
    source.write_text("# edited")
    status, out, err = command("inspect {}", tmp_path)
    assert (status, out) == (1, "")
    assert [path.name in err for path in (cubin, ptx, source)] == [True, False, True]
