"""Keeps the compile cache within its size limit. The entries that were used longest ago go first.

It takes no lock. An entry appears and vanishes in one step, a reader that has it open reads on, and one that misses it
compiles it again. The folder may hold other things, so a file is deleted only if it is known to be the cache's own.
"""

import contextlib
import os
import re
import time
from pathlib import Path

TRIMMED_TO = 0.9  # of the limit, so that a full cache is not trimmed at every compile
ABANDONED_SECONDS = 24 * 60 * 60  # No compile holds a lock, or writes a file, for so long.
CUBIN, BLUEPRINT = "cubin", "blueprint"  # the name of the first member, in each kind of entry

_ENTRY = re.compile(r"[0-9a-f]{64}\.zip")
_LOCK = re.compile(r"[0-9a-f]{64}\.lock")
_PARTIAL = re.compile(r"\.[0-9a-f]{32}\.partial")
_NAME_IN_ZIP = 30  # the offset of the first member's name in a zip file


def mark_used(entry: Path) -> None:
    """The time of modification stands for that of use, since many file systems keep no time of access."""
    with contextlib.suppress(OSError):  # A cache that cannot be written still serves.
        os.utime(entry)


def trim(folder: Path, limit: int) -> None:
    """Deletes what killed processes left behind, and then old entries if there are more than `limit` bytes of them."""
    entries: list[tuple[int, int, Path]] = []
    for path in folder.iterdir():
        with contextlib.suppress(OSError):  # Another process may have deleted it.
            status = path.lstat()
            if _ENTRY.fullmatch(path.name):
                entries.append((status.st_mtime_ns, status.st_size, path))
            elif _is_abandoned(path.name, status):
                path.unlink()
    if sum(size for _, size, _ in entries) <= limit:
        return
    entries = [entry for entry in entries if _is_ours(entry[2])]
    total = sum(size for _, size, _ in entries)
    if total <= limit:
        return
    for _, size, path in sorted(entries):
        if total <= limit * TRIMMED_TO:
            break
        total -= size
        with contextlib.suppress(OSError):  # It is gone already, or is another user's.
            path.unlink()


def _is_abandoned(name: str, status: os.stat_result) -> bool:
    is_working_file = _PARTIAL.fullmatch(name) or (_LOCK.fullmatch(name) and status.st_size == 0)
    return bool(is_working_file) and time.time() - status.st_mtime > ABANDONED_SECONDS


def _is_ours(path: Path) -> bool:
    """Other programs name files by a hash too, so this looks at how the file starts."""
    try:
        with path.open("rb") as file:
            start = file.read(_NAME_IN_ZIP + len(BLUEPRINT))
    except OSError:
        return False
    return start.startswith(b"PK") and start.startswith((CUBIN.encode(), BLUEPRINT.encode()), _NAME_IN_ZIP)
