"""Compiles exported C as a user would, against NVIDIA's own cuda.h."""

import importlib.metadata
import os
import subprocess
from pathlib import Path

WARNINGS = ["-Wall", "-Wextra", "-pedantic", "-Werror"]
SANITIZERS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]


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
    run(compiler, standard, *WARNINGS, f"-I{cuda_headers()}", *arguments, "-pthread", "-lm")


def shared_library(folder, driver, *options):
    """All the kernels that were exported to a folder. `driver` is a libcuda.so.1 to link to."""
    library = folder / "kernels.so"
    compile_c("-shared", "-fPIC", *options, *sorted(folder.glob("*.c")), driver, "-o", library)
    return library
