"""The cache of lowered variants: what it saves, and that it never serves what lowering would not make now."""

import dataclasses
import json
import shutil
import subprocess
import sys
import uuid
from pathlib import Path
from typing import Annotated

import pytest
from attention_variants import PLAIN
from bundles.building import SAMPLES, child_environment, edited

import turnout as tn
from turnout._kernel import definition_of
from turnout.dsl.arch import Branch
from turnout.dsl.ir.digest import exact_digest
from turnout.kernels.attention import attention
from turnout.lowering.driver.build import lower_variant
from turnout.lowering.driver.cache_limit import trim
from turnout.providers.blueprints import blueprint_of
from turnout.runtime.bundle import Bundle

AFFINE = {"dtype": tn.f32, "negate": False}


@pytest.fixture
def entries(tmp_path, monkeypatch):
    """Lists the files of a cache that starts empty."""
    monkeypatch.setenv("TURNOUT_CACHE", str(tmp_path / "cache"))
    return lambda: list((tmp_path / "cache").glob("*"))


def traced(kernel, choice=AFFINE, branch=Branch.sm90):
    return definition_of(kernel).trace(branch, choice), choice


def test_a_second_trace_finds_what_lowering_made_of_the_first(entries):
    choice = PLAIN | {"dtype": tn.bf16, "head_dim": 64, "mask": "causal"}
    made = blueprint_of(*traced(attention, choice))
    (entry,) = entries()
    written = entry.stat().st_ino
    assert blueprint_of(*traced(attention, choice)) == made
    assert [each.stat().st_ino for each in entries()] == [written]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("OFFSET = 1.0", "OFFSET = 2.0"),
        ("tn.tiles(*xs.shape):", "tn.tiles(*xs.shape):  # A comment, which the emitted source quotes."),
        ("OFFSET = 1.0", "OFFSET = 1.0\n"),
        ("@tn.kernel\n", "@tn.kernel(schedule=tn.Schedule(persistent=True))\n"),
        ("scale", "gain"),
    ],
)
def test_an_edit_is_never_served_the_earlier_blueprint(old, new, entries, tmp_path):
    blueprints = []
    for folder, edit in (("before", ()), ("after", (old, new))):
        (tmp_path / folder).mkdir()
        variant = traced(edited(tmp_path / folder, *edit)["affine"])
        blueprints.append(blueprint_of(*variant))
        assert blueprints[-1] == lower_variant(*variant).blueprint
    assert blueprints[0] != blueprints[1]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Counted(tn.Schedule):
    threads: int = 128  # It hides a property that the passes read.


def filling(number, schedule=None):
    @tn.kernel(schedule=schedule or tn.Schedule())
    def fill(y: Annotated[tn.Out, tn.f32, "n"]):
        for (i,) in tn.tiles(y.shape[0]):
            tn.store(y[i], number)

    return traced(fill, {})[0]


def test_the_digest_tells_apart_what_prints_alike():
    nan = float("nan")
    programs = [filling(number) for number in (0.0, -0.0, nan, -nan)]
    programs += [filling(0.0, plan) for plan in (tn.Schedule(promote_every=64), Counted(), Counted(threads=64))]
    assert len({exact_digest(program) for program in programs}) == len(programs)
    assert exact_digest(filling(nan)) == exact_digest(programs[2])


def test_a_program_with_an_object_of_the_user_s_is_lowered_every_time(entries):
    class Name(str):
        """It could behave in any way."""

    program = dataclasses.replace(filling(1.0), label=Name("sm90"))
    assert blueprint_of(program, {}) == lower_variant(program, {}).blueprint and not entries()


def test_a_damaged_blueprint_is_made_again_and_one_counts_toward_the_limit(entries, tmp_path):
    made = blueprint_of(filling(1.0), {})
    (entry,) = entries()
    whole = entry.read_bytes()
    for at in range(0, len(whole), len(whole) // 20):
        entry.write_bytes(whole[:at] + bytes([whole[at] ^ 6]) + whole[at + 1 :])
        assert blueprint_of(filling(1.0), {}) == made
    entry.write_bytes(whole)
    trim(entry.parent, 0)
    assert not entries()


_SCRIPT = """
import runpy, sys
import turnout as tn
from turnout._kernel import definition_of
from turnout.dsl.arch import Branch
from turnout.providers.blueprints import blueprint_of

choice = {{"dtype": tn.f32, "negate": False}}
program = definition_of(runpy.run_path({samples!r})["affine"]).trace(Branch.sm90, choice)
{meanwhile}
source = blueprint_of(program, choice).launches[0].source
print(source.splitlines()[1].split(".")[0], "turnout.lowering.pipeline" in sys.modules)
"""


def test_a_blueprint_serves_only_the_compiler_that_made_it(tmp_path):
    """Each process prints a comment of the emitter's, and whether it loaded the passes."""
    package = shutil.copytree(Path(tn.__file__).parent, tmp_path / "turnout")
    emitter = package / "lowering/emit/module.py"
    environment = child_environment(PYTHONPATH=str(tmp_path), TURNOUT_CACHE=str(tmp_path / "cache"))

    def run(meanwhile=""):
        command = [sys.executable, "-Pc", _SCRIPT.format(samples=str(SAMPLES), meanwhile=meanwhile)]
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout.strip()

    assert [run(), run()] == ["# Emitted by Turnout True", "# Emitted by Turnout False"]
    # An upgrade under a process that has loaded the old emitter, and has yet to take the digest of its files.
    upgraded = emitter.read_text().replace("Emitted by Turnout", "Upgraded")
    assert run(f"import turnout.lowering.emit.module as m; open(m.__file__, 'w').write({upgraded!r})").endswith("True")
    assert run() == "# Upgraded True"


@pytest.mark.long
def test_a_build_of_a_shipped_kernel_follows_its_files_its_tuning_and_a_user_s_code(tmp_path):
    package = shutil.copytree(Path(tn.__file__).parent, tmp_path / "turnout")
    with (package / "dsl/definition.py").open("a") as file:
        file.write("\n_trace = Definition.trace\nDefinition.trace = lambda *a: print('TRACED') or _trace(*a)\n")
    (tmp_path / "mine.py").write_text("from turnout.kernels.gemm import gemm")
    only = "--arch 90 --only dtype=bf16,a_major=k,b_major=k,size=large"

    def build(target="gemm", options=""):
        """Whether it traced, and its manifest's variant."""
        command = [sys.executable, "-P", "-m", "turnout", "compile", *f"{target} -o out {only} {options}".split()]
        environment = child_environment(PYTHONPATH=str(tmp_path))
        result = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True, check=True)
        (variant,) = Bundle(tmp_path / "out").kernels["gemm"].variants
        shutil.rmtree(tmp_path / "out")
        return "TRACED" in result.stderr, variant

    with (package / "kernels/__init__.py").open("a") as file:  # No earlier run's cache knows these files.
        file.write(f"# {uuid.uuid4()}\n")
    was_traced, variant = build()
    assert was_traced and build() == (False, variant)
    assert build("mine.py:gemm") == (True, variant)

    entry = {"kernel": "gemm", "arch": "sm90", "axes": {}, "changes": {"group": 3}}
    (tmp_path / "tuning.json").write_text(json.dumps({"kind": "turnout tuning", "format": 1, "entries": [entry]}))
    was_traced, tuned = build(options="--tuning tuning.json")
    assert was_traced and tuned.changes and build() == (False, variant)

    with (package / "kernels/__init__.py").open("a") as file:
        file.write("# Edited.\n")
    assert build() == (True, variant)
