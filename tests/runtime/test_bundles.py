"""Opening a bundle, finding one through TURNOUT_BUNDLE, and what happens when it is stale or damaged."""

import dataclasses
import errno
import json
import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import numpy as np
import pytest
from bundles.building import PLAIN, SAMPLES, affine_of, build, child_environment, edited, rewrite, without_compiler
from hollow import hollow
from rescheduled import rescheduled

import turnout as tn
from turnout.dsl.errors import BundleError, VariantError
from turnout.kernels.gemm import gemm
from turnout.runtime import writing
from turnout.runtime.bundle import Bundle


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    build("affine", folder, f"--arch 90 {PLAIN}")
    return folder


@pytest.fixture
def bundle(built, tmp_path):
    return shutil.copytree(built, tmp_path / "bundle")


@pytest.fixture
def only_bundles(tmp_path, monkeypatch):
    """No compiler and no cache, so that a call succeeds only if a bundle serves it."""
    monkeypatch.setenv("TURNOUT_CACHE", str(tmp_path / "empty"))
    with without_compiler():
        yield


def first_launch(manifest):
    return manifest["kernels"]["affine"]["variants"][0]["launches"][0]


def test_an_opened_bundle_runs_what_was_built_and_no_more(bundle, monkeypatch):
    kernel = tn.open_bundle(str(bundle / "manifest.json"))["affine"]
    assert (affine_of(kernel), affine_of(pickle.loads(pickle.dumps(kernel)), scale=-1)) == (7, -2)
    with pytest.raises(VariantError, match=r"^affine: this call needs negate=true .* only negate=false .*e negate$"):
        affine_of(kernel, negate=True)
    monkeypatch.setenv("TURNOUT_BACKEND", "reference")
    with pytest.raises(tn.Error, match="TURNOUT_BACKEND=reference needs the source of affine"):
        affine_of(kernel)


def test_a_bundle_needs_none_of_the_compiler(bundle, tmp_path):
    script = f"""
import runpy, sys
import numpy as np
import turnout

def loaded():
    return sorted(name for name in ("cutlass", "torch", "turnout.lowering", "turnout.sim") if name in sys.modules)

print(loaded())
for kernels in (runpy.run_path({str(SAMPLES)!r}), turnout.open_bundle({str(bundle)!r})):
    y = np.zeros((1, 4), np.float32)
    kernels["affine"](y + 3, y)
    print(y[0, 0], loaded())
"""
    environment = child_environment(TURNOUT_BUNDLE=str(bundle), TURNOUT_CACHE=str(tmp_path / "empty"))
    result = subprocess.run([sys.executable, "-P", "-c", script], env=environment, capture_output=True, text=True)
    assert result.stdout.splitlines() == ["[]", *["7.0 ['turnout.sim']"] * 2], result.stderr
    assert result.stderr.count("runs CPU tensors on its PTX simulator") == 1


def test_each_bundle_in_the_list_is_searched(bundle, tmp_path, monkeypatch, only_bundles):
    kernels = edited(tmp_path)
    for name, options in [("product", {}), ("affine", {"arch": ["80"]})]:
        (tmp_path / name).mkdir()
        hollow(kernels[name], tmp_path / name, **options)
    monkeypatch.setenv(
        "TURNOUT_BUNDLE", os.pathsep.join(map(str, [tmp_path / "product", "", tmp_path / "affine", bundle]))
    )
    assert affine_of(kernels["affine"]) == 7
    with pytest.raises(VariantError, match=r"needs arch=sm90 .* cannot be compiled here: .* it is not installed"):
        affine_of(kernels["affine"], negate=True)
    monkeypatch.setenv("TURNOUT_BUNDLE", str(tmp_path / "product"))
    with pytest.raises(VariantError, match="no bundle in TURNOUT_BUNDLE has this kernel"):
        affine_of(kernels["affine"])


def test_a_variant_that_no_bundle_has_is_compiled(bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("TURNOUT_BUNDLE", str(bundle))
    assert affine_of(edited(tmp_path)["affine"], negate=True) == -5


@pytest.mark.parametrize(
    ("old", "new", "result"),
    [("    xs, ys =", "    # A remark.\n    xs, ys =", 7), ("xs", "sources", 7), ("tn.f32 = 2.0", "tn.f32 = 5.0", 16)],
)
def test_an_edit_that_changes_no_code_keeps_the_bundle(old, new, result, bundle, tmp_path, monkeypatch, only_bundles):
    monkeypatch.setenv("TURNOUT_BUNDLE", str(bundle))
    assert affine_of(edited(tmp_path, old, new)["affine"]) == result


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("OFFSET = 1.0", "OFFSET = 2.0"),
        ("+ OFFSET)", "- OFFSET)"),
        ("tiled(4, 32)", "tiled(8, 32)"),
        ("@tn.kernel\n", "@tn.kernel(schedule=tn.Schedule(warps=(1, 1)))\n"),
        ('tn.In, DTYPE, "m", "n"]', 'tn.In, DTYPE, "m", "n", tn.Strides(align=4)]'),
        ('tn.Out, DTYPE, "m", "n"]', 'tn.Out, DTYPE, "rows", "n"]'),
        ("negate: bool = False,", "negate: bool = False, extra: bool = False,"),
        ("scale", "factor"),
    ],
)
def test_a_stale_bundle_is_never_served(old, new, bundle, tmp_path, monkeypatch, only_bundles):
    monkeypatch.setenv("TURNOUT_BUNDLE", str(bundle))
    kernel = edited(tmp_path, old, new)["affine"]
    with pytest.warns(UserWarning, match="not using a bundle"), pytest.raises(VariantError, match="affine in the bund"):
        affine_of(kernel)


def test_an_outdated_variant_is_compiled_anew(bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("TURNOUT_BUNDLE", str(bundle))
    with pytest.warns(UserWarning, match="not using a bundle"):
        assert affine_of(edited(tmp_path, "OFFSET = 1.0", "OFFSET = 2.0")["affine"]) == 8


def sized(name="n", **switch):
    """A kernel with a picked axis, and a tensor that may be absent."""
    size = tn.Switch("size", 8, 16, **{"pick": lambda x: x.shape[0]} | switch)

    @tn.kernel
    def copy(
        x: Annotated[tn.Out, tn.f32, "n"],
        y: Annotated[tn.In, tn.f32, name] = tn.absent,
        *,
        size: Annotated[int, size],
    ):
        for _ in tn.tiles(1):
            tn.store(x.tiled(size)[0], tn.load(y.tiled(size)[0]))

    return copy


class TestEditedDeclarations:
    """The bundle has size=16 and no code, so a call that it serves does nothing, and any other fails to compile."""

    @pytest.fixture(autouse=True)
    def bundle(self, tmp_path, monkeypatch, only_bundles):
        hollow(sized(fallback={8: 16}), tmp_path, arch=["90"], only=["size=16"])
        monkeypatch.setenv("TURNOUT_BUNDLE", str(tmp_path))

    def test_a_fallback_serves_only_while_the_source_has_it(self):
        sized(fallback={8: 16})(np.zeros(4, np.float32))
        with pytest.raises(VariantError, match="this call needs size=8"):
            sized()(np.zeros(4, np.float32))

    def test_the_source_s_pick_selects(self):
        sized(pick=lambda x: 16)(np.zeros(4, np.float32))
        with pytest.raises(VariantError, match="this call needs size=8"):
            sized(pick=lambda x: 8)(np.zeros(16, np.float32))

    def test_code_that_takes_two_sizes_to_be_equal_is_not_served_once_they_may_differ(self):
        with pytest.warns(UserWarning), pytest.raises(VariantError, match="was built from other source"):
            sized("other")(np.zeros(16, np.float32))


class TestShippedKernels:
    """The bundle has no code, so a call that it serves does nothing, and any other fails to compile."""

    @pytest.fixture(autouse=True)
    def bundle(self, tmp_path, monkeypatch, only_bundles):
        hollow(gemm, tmp_path, arch=["80"], only=["dtype=f16 a_major=k b_major=k size=large"])
        monkeypatch.setenv("TURNOUT_BUNDLE", str(tmp_path))
        monkeypatch.setenv("TURNOUT_ARCH", "80")
        return tmp_path

    def call(self, kernel):
        kernel(*(np.ones((8, 8), np.float16) for _ in range(3)))

    def test_the_installed_kernel_s_code_is_served(self):
        self.call(gemm)

    @pytest.mark.parametrize(
        ("change", "reason"),
        [
            (lambda kernel: kernel["variants"][0].update(fingerprint="other"), "from other source"),
            (lambda kernel: kernel["origin"].update(compiler="other"), "by another state of Turnout's compiler"),
            (lambda kernel: kernel.pop("origin"), "by an earlier release"),
        ],
    )
    def test_outdated_code_is_not_and_the_error_says_how_to_rebuild(self, change, reason, bundle):
        rewrite(bundle, lambda manifest: change(manifest["kernels"]["gemm"]))
        with pytest.warns(UserWarning), pytest.raises(VariantError, match=f"was built {reason}") as refusal:
            self.call(gemm)
        options = "--arch 80 --only 'dtype=f16 a_major=k b_major=k size=large'"
        assert f"`turnout compile gemm -o {bundle} {options}`" in str(refusal.value)
        self.call(tn.open_bundle(bundle)["gemm"])

    def test_the_function_under_another_schedule_is_not(self):
        with pytest.warns(UserWarning), pytest.raises(VariantError, match="another schedule"):
            self.call(rescheduled(gemm, tile=(32, 64, 32), warps=(2, 2), depth=2))


@pytest.mark.parametrize("suffix", ["cubin", "ptx"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-1])])
def test_a_damaged_file_is_named(suffix, damage, bundle, tmp_path, monkeypatch):
    (path,) = bundle.glob(f"*.{suffix}")
    damage(path)
    monkeypatch.setenv("TURNOUT_BUNDLE", str(bundle))
    for kernel in (tn.open_bundle(bundle)["affine"], edited(tmp_path)["affine"]):
        with pytest.raises(BundleError, match=path.name):
            affine_of(kernel)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:100], "is damaged, or is not Turnout's"),
        (lambda text: "[" * 100_000, "is damaged, or is not Turnout's"),
        (lambda text: "[]", "is not the manifest of a Turnout bundle"),
        (lambda text: '{"format": 3, "name": "an app"}', "is not the manifest of a Turnout bundle"),
        (lambda text: text.replace('"threads": 128', '"threads": 64'), "does not match its checksum"),
        (lambda text: text.replace('"format": 1', '"format": 0'), "does not match its checksum"),
        (lambda text: text.replace('"format": 1', '"format": 99'), r"has format 99, and this Turnout reads up to \d"),
    ],
)
def test_a_damaged_manifest_is_named(damage, message, bundle):
    path = bundle / "manifest.json"
    path.write_text(damage(path.read_text()))
    with pytest.raises(BundleError, match=f"manifest.json .*{message}"):
        tn.open_bundle(bundle)


def test_a_manifest_may_be_laid_out_afresh(bundle):
    path = bundle / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=4, sort_keys=True), "utf-8-sig", newline="\r\n")
    assert affine_of(tn.open_bundle(bundle)["affine"]) == 7


@pytest.mark.parametrize("name", ["../a.cubin", "/tmp/a.cubin", "sub/a.cubin", "manifest.json", "a.cubin\n"])
def test_a_manifest_names_only_its_own_files(name, bundle):
    rewrite(bundle, lambda manifest: first_launch(manifest)["files"]["cubin"].update(name=name))
    with pytest.raises(BundleError, match=r"not a \.cubin file in its own folder"):
        tn.open_bundle(bundle)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("failing", [".ptx", ".json"])
def test_a_full_disk_leaves_the_earlier_bundle(failing, bundle, monkeypatch):
    def replace(source, target):
        if target.suffix == failing:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        os.rename(source, target)

    before, kernel = contents(bundle), Bundle(bundle).kernels["affine"]
    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(BundleError, match=r"cannot write the bundle in .*: No space left"):
        writing.write_bundle(bundle, kernel, [[dict.fromkeys(["cubin", "ptx", "source"], b"new")]])
    assert contents(bundle) == before


def test_a_kill_before_any_step_leaves_one_whole_bundle_or_the_other(bundle):
    script = """if True:
        import os, pathlib, sys
        from turnout.runtime import bundle, writing
        folder, steps = pathlib.Path(sys.argv[1]), iter(range(int(sys.argv[2])))
        def killing(real):
            return lambda *given: real(*given) if next(steps, None) is not None else os.kill(os.getpid(), 9)
        os.replace, os.unlink = killing(os.replace), killing(os.unlink)
        new = dict.fromkeys(["cubin", "ptx", "source"], b"new")
        writing.write_bundle(folder, bundle.Bundle(folder).kernels["affine"], [[new]])"""
    seen = []
    for step in range(0, 99, 2):
        line = [sys.executable, "-P", "-c", script, bundle, str(step)]
        status, opened = subprocess.run(line, env=child_environment()).returncode, Bundle(bundle)
        seen.append(opened.load(opened.kernels["affine"].variants[0]).files[0]["ptx"] == b"new")
        if status != -9:
            break
    assert status == 0 and seen == sorted(seen) and not seen[0] and seen[-1] and not list(bundle.glob(".*.partial"))


def test_kernels_written_to_one_folder_at_once_all_arrive(bundle):
    kernel, names = Bundle(bundle).kernels["affine"], [f"k{n}" for n in range(6)]

    def write(name):
        renamed = dataclasses.replace(kernel, interface=dataclasses.replace(kernel.interface, name=name))
        writing.write_bundle(bundle, renamed, [[dict.fromkeys(["cubin", "ptx", "source"], b"code")]])

    with ThreadPoolExecutor(len(names)) as pool:
        list(pool.map(write, names))
    assert list(tn.open_bundle(bundle)) == ["affine", *names]
