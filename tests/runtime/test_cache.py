"""The cache of compiled code, and the compiler's processes behind it."""

import os
import shutil
import subprocess
import sys
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest
from bundles.building import PLAIN, SAMPLES, affine_of, child_environment, edited, without_compiler
from bundles.samples import affine

import turnout as tn
from turnout._kernel import definition_of
from turnout.dsl.arch import Branch
from turnout.dsl.errors import CompilerError
from turnout.lowering.driver import cache, toolchain
from turnout.lowering.driver.build import lower_variant
from turnout.lowering.driver.cache_limit import trim
from turnout.runtime import settings

OPTIONS = toolchain.options_for(Branch.sm90)


@pytest.fixture(scope="module")
def source():
    choice = {"dtype": tn.f32, "negate": False}
    return lower_variant(definition_of(affine).trace(Branch.sm90, choice), choice).launches[0][1].source


@pytest.fixture(scope="module")
def binary(source):
    return cache.compile_cached(source, OPTIONS)


@pytest.fixture
def entry(source, binary, tmp_path, monkeypatch):
    """The one entry of a cache that was copied from elsewhere."""
    original, folder = cache._entry(source, OPTIONS), tmp_path / "cache"
    folder.mkdir()
    monkeypatch.setenv("TURNOUT_CACHE", str(folder))
    return shutil.copyfile(original, folder / original.name)


@pytest.fixture
def compiles():
    with mock.patch.object(cache, "compile_source", side_effect=toolchain.compile_source) as spy:
        yield spy


def test_a_cache_serves_with_no_compiler(entry, tmp_path):
    kernel = edited(tmp_path)["affine"]
    with without_compiler():
        assert affine_of(kernel) == 7
        with pytest.raises(CompilerError, match=r"needs nvidia-cutlass-dsl==\S+, and it is not installed. .*_BUNDLE"):
            affine_of(kernel, negate=True)


def test_a_comment_does_not_rebuild_and_a_constant_does(entry, compiles, tmp_path):
    commented = edited(tmp_path, "tn.tiles(*xs.shape):", "tn.tiles(*xs.shape):  # Here,\n        # and here.")
    assert (affine_of(commented["affine"]), compiles.call_count) == (7, 0)
    assert (affine_of(edited(tmp_path, "OFFSET = 1.0", "OFFSET = 2.0")["affine"]), compiles.call_count) == (8, 1)


def test_the_target_and_the_toolchain_are_in_the_key(source, entry, monkeypatch):
    assert cache.cached(source, OPTIONS) and not cache.cached(source, toolchain.options_for(Branch.sm80))
    monkeypatch.setattr(cache, "TOOLCHAIN", "another")
    assert not cache.cached(source, OPTIONS)


def test_no_damage_to_an_entry_gives_other_code(source, binary, entry):
    whole = entry.read_bytes()
    for at in [*range(0, len(whole) - 250, 13), *range(len(whole) - 250, len(whole))]:
        entry.write_bytes(whole[:at] + bytes([whole[at] ^ 6]) + whole[at + 1 :])
        assert cache.cached(source, OPTIONS) in (None, binary), at


def test_a_damaged_entry_is_rebuilt_once_for_all_who_wait(source, binary, entry, compiles):
    entry.write_bytes(entry.read_bytes()[:-40])
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: cache.compile_cached(source, OPTIONS), range(4))) == [binary] * 4
    assert (compiles.call_count, cache.cached(source, OPTIONS)) == (1, binary)


def test_a_cache_that_cannot_be_written_only_warns(source, binary, entry, monkeypatch):
    monkeypatch.setenv("TURNOUT_CACHE", str(entry))
    with pytest.warns(UserWarning, match=r"cannot write to its cache at .*; set TURNOUT_CACHE"):
        assert cache.compile_cached(source, OPTIONS) == binary


class TestTheLimit:
    """Copies of one entry stand for those of other kernels."""

    def copies(self, entry, count):
        """The first was used longest ago."""
        made = [shutil.copy(entry, entry.with_name(f"{number:064x}.zip")) for number in range(count)]
        for age, path in enumerate(reversed(made), 1):
            os.utime(path, (time.time() - age * 60,) * 2)
        return made

    def test_a_compile_evicts_what_was_used_longest_ago(self, source, entry, monkeypatch):
        newest = self.copies(entry, 4)[-1]
        os.utime(entry, (0, 0))
        assert cache.cached(source, OPTIONS)  # This use makes the oldest entry the newest.
        monkeypatch.setenv("TURNOUT_CACHE_SIZE", f"{3.8 * entry.stat().st_size / 1024:.1f} KiB")
        cache.compile_cached(other := source + "\nunused = 1\n", OPTIONS)
        assert set(entry.parent.iterdir()) == {newest, entry, cache._entry(other, OPTIONS)}

    def test_only_the_cache_s_own_files_are_counted_or_deleted(self, entry):
        folder = entry.parent
        with zipfile.ZipFile(folder / f"{'a' * 64}.zip", "w") as archive:
            archive.writestr("thesis", "x" * 10 * entry.stat().st_size)
        (folder / f"{'b' * 64}.zip").mkdir()
        (folder / f"{'c' * 64}.lock").write_text("another program's")
        shutil.copy(entry, folder / "kept.zip")
        for path in folder.iterdir():
            os.utime(path, (0, 0))
        before = set(folder.iterdir())
        trim(folder, entry.stat().st_size)
        assert set(folder.iterdir()) == before
        trim(folder, 0)
        assert set(folder.iterdir()) == before - {entry}

    def test_what_a_killed_process_left_goes_and_what_a_live_one_holds_stays(self, entry):
        dead, live = ([entry.with_name(f"{c * 64}.lock"), entry.with_name(f".{c * 32}.partial")] for c in "ab")
        for path in dead + live:
            path.touch()
        for path in dead:
            os.utime(path, (0, 0))
        trim(entry.parent, 1 << 30)
        assert set(entry.parent.iterdir()) == {entry, *live}

    def test_several_may_trim_at_once(self, entry):
        made = self.copies(entry, 200)
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(trim, [entry.parent] * 4, [10 * entry.stat().st_size] * 4))
        assert entry.exists() and set(entry.parent.iterdir()) <= {entry, *made[-9:]}

    @pytest.mark.parametrize(("text", "size"), [("", 1 << 30), ("500m", 500 << 20), (" 1.5 GB", 3 << 29), ("0K", 0)])
    def test_a_size_is_read_as_people_type_it(self, text, size, monkeypatch):
        monkeypatch.setenv("TURNOUT_CACHE_SIZE", text)
        assert settings.cache_limit() == size

    @pytest.mark.parametrize("text", ["5", "-1G", "1,5G", "lots"])
    def test_any_other_is_refused(self, text, source, monkeypatch):
        monkeypatch.setenv("TURNOUT_CACHE_SIZE", text)
        with pytest.raises(tn.Error, match=f"TURNOUT_CACHE_SIZE is '{text}', but must be a size with its unit"):
            cache.compile_cached(source, OPTIONS)


def test_a_new_process_gives_the_same_bytes_whatever_its_environment(source, binary, tmp_path, monkeypatch):
    (tmp_path / "it's here").mkdir()
    awkward = {"TMPDIR": str(tmp_path / "it's here"), "CUTE_DSL_LINEINFO": "1", "PYTHONWARNINGS": "error"}
    toolchain.abandon_jobs()
    with mock.patch.dict(os.environ, awkward):
        assert toolchain.compile_source(source, OPTIONS) == binary
    toolchain.abandon_jobs()


@pytest.mark.parametrize(
    ("stub", "message"),
    [
        ("import sys; sys.modules['cutlass'] = None", r"is installed, but cannot be imported \(ModuleNotFoundError"),
        ("import os; os.kill(os.getpid(), 9)", "it was killed, perhaps for lack of memory"),
    ],
)
def test_a_broken_compiler_is_not_blamed_on_the_code(stub, message, source, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(stub)
    toolchain.abandon_jobs()
    with mock.patch.dict(os.environ, PYTHONPATH=str(tmp_path)), pytest.raises(CompilerError, match=message):
        toolchain.compile_source(source, OPTIONS)
    assert all(worker.process.poll() is not None for worker in toolchain._workers)


@pytest.mark.long
def test_eight_processes_build_one_variant_into_one_bundle(tmp_path):
    line = f"compile {SAMPLES}:affine -o {tmp_path / 'bundle'} --arch 90 {PLAIN}".split()
    environment = child_environment(TURNOUT_CACHE=str(tmp_path / "cache"))
    with ThreadPoolExecutor(8) as pool:
        start = partial(subprocess.run, env=environment, capture_output=True, text=True)
        results = list(pool.map(start, [[sys.executable, "-P", "-m", "turnout", *line]] * 8))
    assert [result.returncode for result in results] == [0] * 8, results
    assert len(list((tmp_path / "cache").iterdir())) == 2  # a blueprint and a binary
    assert len(list((tmp_path / "bundle").glob("*.cubin"))) == 1
    assert affine_of(tn.open_bundle(tmp_path / "bundle")["affine"]) == 7


@pytest.mark.long
def test_another_process_folder_and_cache_give_the_same_bundle(tmp_path):
    built = []
    for seed in "12":
        (folder := tmp_path / ("elsewhere" * int(seed))).mkdir()
        shutil.copy(SAMPLES, folder)
        line = [sys.executable, "-P", "-m", "turnout", "compile", "samples.py:product", "-o", "bundle", "--arch", "90"]
        environment = child_environment(TURNOUT_CACHE="cache", PYTHONHASHSEED=seed)
        subprocess.run(line, env=environment, cwd=folder, capture_output=True, check=True)
        built.append({path.name: path.read_bytes() for path in (folder / "bundle").iterdir()})
    assert built[0] == built[1] and len(built[0]) > 4
