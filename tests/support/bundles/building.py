"""What the tests of the runtime and of the command line share."""

import contextlib
import importlib.metadata
import io
import json
import os
import runpy
import shlex
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

import turnout
from turnout.runtime.bundle import checksum
from turnout.tools.cli import main

SAMPLES = Path(__file__).with_name("samples.py")
PLAIN = "--only dtype=f32 --disable negate"


class Result(NamedTuple):
    status: int
    out: str
    err: str


def command(line, *paths):
    """Runs `turnout` in this process. Each {} stands for a path."""
    given = iter(paths)
    words = [word.format(next(given)) if "{}" in word else word for word in shlex.split(line)]
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), mock.patch.object(sys, "path", [*sys.path]):
        try:
            main(words)
        except SystemExit as end:
            return Result(end.code, out.getvalue(), err.getvalue())


def build(name, folder, options, file=SAMPLES):
    result = command(f"compile {{}}:{name} -o {{}} -j 1 {options}", file, folder)
    assert result.status == 0, result.err
    return result


def rewrite(folder, change):
    """Changes a bundle's manifest, and gives it the right checksum."""
    manifest = json.loads((folder / "manifest.json").read_text())
    change(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest | {"sha256": checksum(manifest)}))


def child_environment(**variables):
    """For a process that imports this copy of Turnout."""
    return os.environ | {"PYTHONPATH": str(Path(turnout.__file__).parents[1])} | variables


def without_compiler():
    return mock.patch("importlib.metadata.version", side_effect=importlib.metadata.PackageNotFoundError)


def edited(folder, old="", new=""):
    """The names in an edited copy of the samples."""
    source = SAMPLES.read_text()
    assert old in source
    (folder / "samples.py").write_text(source.replace(old, new))
    return runpy.run_path(str(folder / "samples.py"))


def affine_of(kernel, *args, **keywords):
    """What `affine` makes of 3."""
    x, y = np.full((5, 8), 3, np.float32), np.zeros((5, 8), np.float32)
    kernel(x, y, *args, **keywords)
    (value,) = np.unique(y)
    return value


def check_product(kernel, rows=200):
    """Small integers, so that the result is exact."""
    a, b = (np.random.default_rng(n).integers(-3, 4, (n, 24)).astype(np.float16) for n in (rows, 16))
    c = np.full((rows, 16), np.nan, np.float16)
    kernel(a, b, c, 0.5)
    np.testing.assert_array_equal(c, 0.5 * a @ b.T)
