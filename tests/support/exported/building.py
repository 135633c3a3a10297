"""Compiles exported C as a user would, against NVIDIA's own cuda.h."""

import atexit
import functools
import importlib.metadata
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from driver import library

from turnout.runtime.bundle import Bundle
from turnout.tools.export.folder import export

WARNINGS = ["-Wall", "-Wextra", "-pedantic", "-Werror"]
SANITIZERS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]


@functools.cache
def cuda_headers():
    """The folder of cuda.h."""
    files = importlib.metadata.files("nvidia-cuda-runtime-cu12")
    return next(Path(file.locate()).parent for file in files if file.name == "cuda.h")


def run(*command, **options):
    """It must succeed in silence. A sanitizer that this process has loaded is not passed on."""
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    done = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True, **options)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr
    return done.stdout


def compile_c(*arguments, compiler="cc"):
    """As C99, or with a compiler of C++ as C++17. Any warning fails it."""
    standard = "-std=c++17" if compiler.endswith("++") else "-std=c99"
    libraries = [] if {"-c", "-fsyntax-only"} & {*arguments} else ["-pthread", "-lm"]
    run(compiler, standard, *WARNINGS, f"-I{cuda_headers()}", *arguments, *libraries)


@functools.cache
def _stand_in():
    """A libcuda.so.1 to link to. Only its name is kept in what is linked."""
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    return library.build(Path(folder))


def exported_library(bundle, folder, *options):
    """Exports a bundle into a folder, and builds all its kernels. The library takes whichever driver is loaded."""
    export(Bundle(bundle), folder)
    built = folder / "kernels.so"
    compile_c("-shared", "-fPIC", *options, *sorted(folder.glob("*.c")), _stand_in(), "-o", built)
    return built
