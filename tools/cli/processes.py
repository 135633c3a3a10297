"""Shares numbered pieces of Python work among forked processes."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Generator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
FEW = 4  # variants, whose tracing and lowering are not worth a fork
_work: list[Callable[[int], Any]] = []  # Forked processes inherit it, as a kernel from a file cannot be pickled.


def in_processes(work: Callable[[int], T], count: int, jobs: int) -> Generator[T, None, None]:
    """The results in order. Closing the generator drops the work that has not started."""
    if min(count, jobs) <= 1:
        yield from map(work, range(count))
        return
    _work[:] = [work]
    pool = ProcessPoolExecutor(min(count, jobs), multiprocessing.get_context("fork"), _end_with_the_parent)
    try:
        yield from pool.map(_do, range(count))
    finally:
        pool.shutdown(cancel_futures=True)


def in_processes_if_many(work: Callable[[int], T], count: int, jobs: int) -> Generator[T, None, None]:
    return in_processes(work, count, jobs if count > FEW else 1)


def _do(number: int) -> Any:
    return _work[0](number)


def _end_with_the_parent() -> None:
    """Quietly at Ctrl-C, and also if it is killed, when a pool's processes would wait for ever."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=watch, daemon=True).start()
