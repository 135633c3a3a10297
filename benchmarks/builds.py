"""Times `turnout compile` on attention's 90 plain variants, for this checkout and for a git revision, in one run.

Each builds once with an empty cache, and then again from that cache, in turns. Other arguments go to both builds, as in
`--only dtype=bf16,head_dim=128`. Exits with 1 if a target is missed.
"""

import argparse
import compileall
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

CHECKOUT = Path(__file__).resolve().parents[1]
FEATURES = "short,softcap,varlen,paged_kv,append_kv,pack_gqa,split,v_head_dim,has_qv,dropout"
PLAIN = ["attention", "--disable", f"fp8,hdim512,{FEATURES}"]
COLD_TARGET, CACHED_TARGET = 1.0, 1 / 3  # of the revision's time
CACHED_ROUNDS = 3


class Build(NamedTuple):
    variants: int
    wall: float
    cpu: float  # user and system seconds, of all its processes


def exported(revision: str, folder: Path) -> Path:
    archive = subprocess.run(["git", "-C", CHECKOUT, "archive", revision], stdout=subprocess.PIPE, check=False)
    if archive.returncode:
        sys.exit(f"git cannot export {revision}")
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def with_bytecode(tree: Path) -> Path:
    """As an installed package has it, so that neither build pays for parsing Turnout."""
    package = tree / "src" / "turnout"
    for folder in (package, *(link for link in package.iterdir() if link.is_symlink())):
        compileall.compile_dir(folder, quiet=2)
    return tree


def build(tree: Path, cache: Path, options: list[str]) -> Build:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TURNOUT_")}
    environment |= {"PYTHONPATH": str(tree / "src"), "TURNOUT_CACHE": str(cache)}
    with tempfile.TemporaryDirectory() as bundle:
        command = [sys.executable, "-P", "-m", "turnout", "compile", *PLAIN, "-o", bundle, *options]
        start, cpu_at_start = time.perf_counter(), _childrens_cpu()
        result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        wall, cpu = time.perf_counter() - start, _childrens_cpu() - cpu_at_start
    counts = re.search(r"(\d+) compiled, (\d+) cached", result.stdout)
    if counts is None:
        sys.exit(f"the build in {tree} failed:\n{result.stderr[-2000:]}")
    return Build(int(counts[1]) + int(counts[2]), wall, cpu)


def _childrens_cpu() -> float:
    times = os.times()
    return times.children_user + times.children_system


def median(builds: tuple[Build, ...]) -> Build:
    wall = statistics.median(each.wall for each in builds)
    return Build(builds[0].variants, wall, statistics.median(each.cpu for each in builds))


def compare(title: str, ours: Build, theirs: Build, target: float) -> bool:
    """Prints both, and says whether the wall time is within the target."""
    if ours.variants != theirs.variants:
        sys.exit(f"this checkout built {ours.variants} variants and the revision {theirs.variants}; select the same")
    is_within = ours.wall <= target * theirs.wall
    print(
        f"{title}, {ours.variants} variants: {ours.wall:.1f} s against {theirs.wall:.1f} s, "
        f"a ratio of {ours.wall / theirs.wall:.2f}, {'within' if is_within else 'OVER'} {target:.2f}; "
        f"CPU {ours.cpu:.1f} s against {theirs.cpu:.1f} s, a ratio of {ours.cpu / theirs.cpu:.2f}",
        flush=True,
    )
    return is_within


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--against", default="e4d8b24", metavar="REVISION", help="by default, release 0.1.0")
    arguments, options = parser.parse_known_args()
    print(f"This checkout against {arguments.against}, on {len(os.sched_getaffinity(0))} cores", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        trees = [with_bytecode(CHECKOUT), with_bytecode(exported(arguments.against, Path(scratch, "revision")))]

        def both() -> list[Build]:
            return [build(tree, Path(scratch, f"cache{number}"), options) for number, tree in enumerate(trees)]

        ours, theirs = both()
        is_cold_within = compare("Empty cache", ours, theirs, COLD_TARGET)
        ours, theirs = map(median, zip(*[both() for _ in range(CACHED_ROUNDS)]))
        is_cached_within = compare("From the cache", ours, theirs, CACHED_TARGET)
    return 0 if is_cold_within and is_cached_within else 1


if __name__ == "__main__":
    sys.exit(main())
