"""The compiler's own process, and the only module that imports `cutlass`.

It runs as a script, so that the CuTe compiler's environment, memory and crashes stay out of the user's process. Each
line of standard input is a job, `{"source", "options"}`; each gets one line in reply, with the result or an error.
"""

import base64
import contextlib
import json
import linecache
import os
import re
import sys
import tempfile
import types
from pathlib import Path
from typing import Any

FILE_NAME = "kernel.py"  # A real path would end up in the output.
LINE_INFO = "--generate-line-info"


def compile_source(source: str, options: str) -> dict[str, Any]:
    try:
        import cutlass.cute as cute
        from cutlass._mlir_helpers import op
        from cutlass.base_dsl import dsl
    except Exception as error:
        return {"unusable": f"{type(error).__name__}: {error}"}

    # Asking for the assembler's log makes it find a source position for every operation, which we never read. That
    # takes half of a compile, and changes no byte of the result. The hooks are private, and the version is pinned.
    dsl._set_enable_frame_filtering = lambda enable: None
    op._set_enable_frame_filtering(LINE_INFO in options)
    if LINE_INFO in options:  # It would name a helper's own line. They all stand before the first role.
        helpers = source.partition("\n@cute.jit")[0].count("\n")
        op._is_framework_stack_frame = lambda frame: frame.f_code.co_filename != FILE_NAME or frame.f_lineno <= helpers

    module = types.ModuleType("kernel")
    module.__file__ = FILE_NAME
    linecache.cache[FILE_NAME] = (len(source), None, source.splitlines(keepends=True), FILE_NAME)
    exec(compile(source, FILE_NAME, "exec"), module.__dict__)
    # The compiler's option parser fails on some characters in a path, so it gets relative ones.
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        log = Path("remarks.yaml")
        outputs = f"--keep-ptx --keep-cubin --dump-dir . remarks{{ptx}} --remark-output {log}"
        compiled = cute.compile(module.entry, *module.arguments, options=f"{options} {outputs}")
        return {
            "cubin": base64.b64encode(compiled.__cubin__).decode(),
            "ptx": compiled.__ptx__.rstrip("\0"),
            "log": log.read_text(encoding="utf-8"),
        }


def serve() -> None:
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Whatever the compiler prints is no reply.
    for line in sys.stdin:
        try:
            reply = compile_source(**json.loads(line))
        except Exception as error:
            reply = {"error": re.sub(r"\x1b\[[0-9;]*m", "", f"{type(error).__name__}: {error}")}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    serve()
