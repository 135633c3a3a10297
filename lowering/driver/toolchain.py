"""Runs the CuTe compiler, in worker processes, and reads the assembler's report."""

import atexit
import base64
import importlib.metadata
import json
import os
import queue
import re
import subprocess
import sys
import tempfile
import weakref
from dataclasses import dataclass
from pathlib import Path

from turnout.dsl.arch import Branch
from turnout.dsl.errors import CompilerError

PACKAGE, VERSION = "nvidia-cutlass-dsl", "4.9.0"
TOOLCHAIN = f"{PACKAGE} {VERSION}"
JOBS_PER_WORKER = 50  # The compiler leaks a little memory and a file descriptor with each.
# It builds large graphs of small objects for each job. A heap of huge pages, kept between jobs, saves about 5%.
_HEAP = "glibc.malloc.hugetlb=1:glibc.malloc.top_pad=0x4000000:glibc.malloc.trim_threshold=0x10000000"


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    ptx: str
    registers: int
    spilled_bytes: int
    notices: list[str]


def options_for(branch: Branch) -> str:
    return f"--gpu-arch {branch.cards.gpu_arch} --divmod-semantics=python"


def require_compiler() -> None:
    try:
        found = importlib.metadata.version(PACKAGE)
    except importlib.metadata.PackageNotFoundError:
        found = None
    if found != VERSION:
        state = f"version {found} is installed" if found else "it is not installed"
        raise CompilerError(
            f"compiling needs {PACKAGE}=={VERSION}, and {state}. Install it, or build a bundle on another machine "
            "with `turnout compile` and set TURNOUT_BUNDLE to its folder"
        )


class _Worker:
    def __init__(self) -> None:
        # The compiler's own settings would change its output. With an architecture set, it leaves the driver alone.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("CUTE_DSL_")}
        self.owner, self.jobs = os.getpid(), 0
        try:
            self.output = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-W", "ignore", str(Path(__file__).absolute().with_name("worker.py"))],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self.output,
                text=True,
                env={"GLIBC_TUNABLES": _HEAP} | environment | {"CUTE_DSL_ARCH": "sm_80"},
            )
        except OSError as error:
            raise CompilerError(f"cannot start the compiler's process: {error}") from None
        _workers.add(self)

    def run(self, source: str, options: str) -> dict[str, str]:
        assert self.process.stdin and self.process.stdout
        self.jobs += 1
        try:
            print(json.dumps({"source": source, "options": options}), file=self.process.stdin, flush=True)
            reply: dict[str, str] = json.loads(self.process.stdout.readline())
        except (OSError, ValueError):
            status = self.process.wait()
            self.output.seek(0)
            said = "it was killed, perhaps for lack of memory" if status == -9 else self.output.read()[-2000:].strip()
            raise CompilerError(f"the compiler's process ended with status {status}: {said}") from None
        return reply

    def stop(self) -> None:
        self.process.kill()
        self.process.communicate()
        self.output.close()


_workers: weakref.WeakSet[_Worker] = weakref.WeakSet()
_idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()


def _take() -> _Worker:
    while True:
        try:
            worker = _idle.get_nowait()
        except queue.Empty:
            return _Worker()
        if worker.owner == os.getpid():  # A forked child starts its own.
            if worker.process.poll() is None:
                return worker
            worker.stop()


def abandon_jobs() -> None:
    """Makes every compile that is running fail at once."""
    for worker in list(_workers):
        if worker.owner == os.getpid():
            worker.process.kill()
            worker.process.wait()


@atexit.register
def _stop_idle_workers() -> None:
    while not _idle.empty():
        if (worker := _idle.get()).owner == os.getpid():
            worker.stop()


def compile_source(source: str, options: str) -> Binary:
    """Each thread that calls this at once gets a process of its own."""
    require_compiler()
    worker = _take()
    try:
        reply = worker.run(source, options)
    except BaseException:
        worker.stop()
        raise
    if worker.jobs < JOBS_PER_WORKER and "unusable" not in reply:
        _idle.put(worker)
    else:
        worker.stop()
    if "unusable" in reply:
        raise CompilerError(f"{TOOLCHAIN} is installed, but cannot be imported ({reply['unusable']}); install it again")
    if "error" in reply:
        raise CompilerError(f"the CuTe compiler failed on emitted code, which is a bug in Turnout: {reply['error']}")
    log = reply["log"]
    figures = [re.search(pattern, log) for pattern in (r"Used (\d+) registers", r"(\d+) bytes spill stores")]
    if figures[0] is None or figures[1] is None:
        raise CompilerError(f"the assembler's report gives no register counts: {log[-2000:]}")
    notices = sorted(set(re.findall(r"\((C7\d{3})\)", log)))
    return Binary(base64.b64decode(reply["cubin"]), reply["ptx"], int(figures[0][1]), int(figures[1][1]), notices)
