"""The command, and the files that it writes, as compilers and other people's headers meet them."""

import importlib.util
import json
import shutil
from pathlib import Path

import pytest
from bundles.building import command
from driver.library import library
from exported import samples
from exported.building import compile_c, exported_library, run
from exported.calling import CUDA, Tensor
from exported.comparing import CAPABILITIES, both
from exported.random_calls import Source
from exported.uncompiled import by_hand, uncompiled, write

import turnout as tn
from turnout._kernel import definition_of
from turnout.dsl.declarations import TensorType
from turnout.runtime import tuning
from turnout.runtime.manifest import Interface

COMPILERS = [
    pytest.param(name, marks=pytest.mark.skipif(not shutil.which(name), reason=f"there is no {name}"))
    for name in ("gcc", "g++", "clang", "clang++")
]
TORCH_HEADERS = Path(importlib.util.find_spec("torch").origin).with_name("include")
X = TensorType("x", "Out", tn.f32, ("n",))


def named(folder, *names):
    """A bundle with the least that a kernel can have, under each name."""
    for name in names:
        write(folder, Interface(name, [X], {}, {}, {}), [by_hand({}, [{"kind": "address", "tensor": "x"}])])
    return folder


def exported(bundle, folder, options=""):
    result = command(f"export {{}} -o {{}} {options}", bundle, folder)
    assert result.status == 0, result.err
    return result.out


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    """The export of the kernel whose names and messages would break C."""
    folder = tmp_path_factory.mktemp("odd")
    source = Source(definition_of(samples.math), 0, 6)
    write(
        folder / '"odd" *',
        source.interface,
        list(map(uncompiled, source.blueprints)),
        source.ruled_out,
        [samples.NASTY],
    )
    exported(folder / '"odd" *', folder)
    return folder


@pytest.mark.parametrize("compiler", COMPILERS)
def test_no_compiler_warns(compiler, odd, released, tmp_path):
    exported(released, tmp_path)
    language = ["-x", "c++" if compiler.endswith("++") else "c"]
    compile_c(*language, "-O1", "-c", tmp_path / "product.c", "-o", tmp_path / "product.o", compiler=compiler)
    compile_c(*language, "-fsyntax-only", odd / "math_kernel.c", compiler=compiler)


@pytest.mark.long
@pytest.mark.parametrize("compiler", COMPILERS)
def test_no_compiler_warns_when_it_unrolls_the_smallest_tables(compiler, tmp_path):
    exported(named(tmp_path / "bundle", "one"), tmp_path)
    language = ["-x", "c++" if compiler.endswith("++") else "c"]
    compile_c(*language, "-O3", "-c", tmp_path / "one.c", "-o", tmp_path / "one.o", compiler=compiler)


def test_users_names_and_messages_stay_text(odd):
    header = (odd / "math_kernel.h").read_text()
    assert "turnout_math(const DLTensor *int_, const DLTensor *stream_, float NULL_," in header
    assert "bool linux_;" in header and "const DLTensor *workspace_;" in header and "int64_t register_;" in header
    assert "TURNOUT_MATH_REGISTER_A_B_3" in header  # Three values are spelled alike in C.
    code = run("cc", "-E", "-P", odd / "math_kernel.h")
    assert "exit(1)" in header and "exit(1)" not in code


@pytest.mark.parametrize("compiler", ["cc", "c++"])
@pytest.mark.parametrize("dlpack", ["none", "first", "last", "elsewhere"])
def test_headers_stand_beside_each_other_and_a_users_dlpack(compiler, dlpack, tmp_path):
    exported(named(tmp_path / "bundle", "one", "two"), tmp_path)
    includes = ['"one.h"', '"two.h"', '"one.h"']
    if dlpack != "none":
        theirs = f'"{TORCH_HEADERS}/ATen/dlpack.h"' if dlpack == "elsewhere" else "<ATen/dlpack.h>"
        includes.insert(len(includes) if dlpack == "last" else 0, theirs)
    program = [f"#include {each}" for each in includes]
    program += ["typedef DLManagedTensor theirs_is_whole;"] * (dlpack != "none")
    program += [
        "typedef char layout[sizeof(DLTensor) == 48 && offsetof(DLTensor, dtype) == 20 && kDLBfloat == 4 ? 1 : -1];",
        "turnout_status call(void) {",
        "    DLTensor x = {NULL, {kDLCUDA, 0}, 0, {kDLFloat8_e4m3fn, 8, 1}, NULL, NULL, 0};",
        "    return turnout_two(&x, NULL, NULL);",
        "}",
    ]
    (tmp_path / "user.c").write_text("\n".join(program) + "\n")
    folders = [f"-I{TORCH_HEADERS}"] * (dlpack in ("first", "last"))
    language = ["-x", "c++"] * (compiler == "c++")
    compile_c(*language, "-fsyntax-only", *folders, tmp_path / "user.c", compiler=compiler)


def test_kernels_whose_names_would_collide_get_their_own(tmp_path):
    names = ["<lambda>", "Scale", "scale", "scale_load", "status", "cuda", "../up", "缩放"]
    out = exported(named(tmp_path / "bundle", *names), tmp_path / "c")
    headers = sorted(path.name for path in (tmp_path / "c").glob("*.h"))
    assert " ".join(headers) == "Scale.h cuda_kernel.h kernel.h lambda.h scale_2.h scale_load.h status.h up.h"
    assert "turnout_status_2()" in out and "turnout_scale_load_2()" in out
    compile_c("-fsyntax-only", *(f"-include{tmp_path / 'c' / name}" for name in headers), tmp_path / "c/cuda_kernel.c")


def test_a_prefix_keeps_two_exports_apart(tmp_path):
    bundle = named(tmp_path / "bundle", "one")
    for prefix in ("old", "new"):
        assert f"{prefix}_one()" in exported(bundle, tmp_path / prefix, f"--prefix {prefix}")
        assert f"add_exported_kernel({prefix}_one one.c)" in (tmp_path / prefix / "CMakeLists.txt").read_text()
    compile_c("-fsyntax-only", f"-include{tmp_path}/old/one.h", tmp_path / "new/one.c")


def test_the_files_depend_only_on_the_bundle_and_are_not_written_twice(released, tmp_path):
    moved = shutil.copytree(released, tmp_path / "elsewhere" / released.name)
    exported(released, tmp_path / "c")
    before = {path.name: (path.stat().st_ino, path.read_bytes()) for path in (tmp_path / "c").iterdir()}
    exported(moved / "manifest.json", tmp_path / "c")
    assert {path.name: (path.stat().st_ino, path.read_bytes()) for path in (tmp_path / "c").iterdir()} == before
    assert sorted(before) == ["CMakeLists.txt", "product.c", "product.h"]
    assert "product.c is from an earlier export" in exported(named(tmp_path / "other", "one"), tmp_path / "c")


def test_a_users_file_is_never_replaced(released, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text("project(mine)\n")
    status, _, err = command("export {} -o {}", released, tmp_path)
    assert status == 2 and "CMakeLists.txt is there, and is not from an export" in err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["project(mine)\n"]


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("export bundle", 2, "say where the files go, with -o OUT"),
        ("export nowhere -o c", 2, "there is no folder nowhere"),
        ("export . -o c", 1, "is not a bundle"),
        ("export bundle -o bundle/manifest.json", 2, "it is a file"),
        ("export bundle -o c --prefix 'a;b'", 2, "--prefix must be a C name"),
        ("export damaged -o c", 1, "does not match its checksum"),
    ],
)
def test_bad_input_is_named(line, status, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    named(tmp_path / "bundle", "one")
    next(named(tmp_path / "damaged", "one").glob("*.cubin")).write_bytes(b"")
    result = command(line)
    assert result.status == status and message in result.err
    assert not (tmp_path / "c").exists()


def test_a_tuning_file_chooses_among_schedules_as_in_python(tmp_path, monkeypatch):
    library()
    address = [{"kind": "address", "tensor": "x"}]
    schedules = [by_hand({}, address), by_hand({}, address, changes={"depth": 2}, cluster=16, shared_bytes=100_000)]
    write(tmp_path / "bundle", Interface("one", [X], {}, {}, {}), schedules)
    entry = {"kernel": "one", "arch": "sm90", "axes": {}, "changes": {"depth": 2}}
    (tmp_path / "tuning.json").write_text(json.dumps({"kind": tuning.KIND, "format": 1, "entries": [entry]}))
    x = Tensor(1 << 40, (4,), None, (2, 32, 1), (CUDA, CAPABILITIES.index(90)))
    for file, cluster in [("", 1), (str(tmp_path / "tuning.json"), 16)]:
        monkeypatch.setenv("TURNOUT_TUNING", file)
        with both(tmp_path / "bundle", exported_library(tmp_path / "bundle", tmp_path / "c")) as sides:
            assert [launch["cluster"] for launch in sides.compare("one", {"x": x}).launches] == [cluster]
    monkeypatch.delenv("TURNOUT_TUNING")
    exported(tmp_path / "bundle", tmp_path / "by_option", f"--tuning {tmp_path}/tuning.json")
    assert (tmp_path / "by_option/one.c").read_bytes() == (tmp_path / "c/one.c").read_bytes()
