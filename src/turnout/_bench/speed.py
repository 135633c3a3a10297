"""Runs the tables, and keeps the report."""

import importlib.metadata
import os
import platform
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from unittest import mock

import torch
from cuda.bindings import driver

import turnout as tn
from turnout._bench.custom import customs
from turnout._bench.features import decodings, features
from turnout._bench.goals import GOALS
from turnout._bench.problems import Gemm, attentions, copy_of_memory, gemms, skinnies
from turnout._bench.race import race
from turnout._bench.references import References
from turnout._bench.report import Report, Row
from turnout._bench.streaming import others, rows, scans
from turnout._bench.timing import in_turns
from turnout._bench.training import backwards
from turnout.dsl.errors import ArgumentError

# Each table's problems, and a kernel that they need in the bundle.
TABLES = {
    "attention": (attentions, "attention"),
    "backward": (backwards, "attention_backward"),
    "gemm": (gemms, "gemm"),
    "skinny": (skinnies, "gemm"),
    "custom": (customs, "attention_alibi"),
    "axes": (features, "attention"),
    "decoding": (decodings, "attention"),
    "rows": (rows, "softmax"),
    "scan": (scans, "mamba_chunk_scan"),
    "others": (others, "softmax_backward"),
}
HOPPER_ONLY = ("custom", "axes", "decoding", "rows", "scan", "others")
CEILING_SIZE = 8192

# The sm80 branch needs 163 KB of shared memory, and PTX loads on later cards only.
BRANCHES = {80: ["sm80"], 87: ["sm80", "sm86"], 90: ["sm90", "sm80", "sm86"], 100: ["sm80", "sm86"]}


def _machine() -> dict[str, str]:
    card = torch.cuda.get_device_properties(0)
    version = driver.cuDriverGetVersion()[1]
    return {
        "card": f"{card.name} (capability {card.major}.{card.minor}, {card.multi_processor_count} multiprocessors)",
        "driver for CUDA": f"{version // 1000}.{version % 1000 // 10}",
        "torch": str(torch.__version__),
        "cuDNN": str(torch.backends.cudnn.version()),  # type: ignore[no-untyped-call]
        "cuda-bindings": importlib.metadata.version("cuda-bindings"),
        "Python": platform.python_version(),
    }


def _branches(asked: Sequence[str], quick: bool) -> list[str]:
    if not torch.cuda.is_available():
        raise ArgumentError(f"this needs an NVIDIA GPU, and torch {torch.__version__} sees none")
    card = torch.cuda.get_device_properties(0)
    capability = 10 * card.major + card.minor
    possible = BRANCHES.get(capability, ["sm86"] if capability >= 86 else [])
    if not possible or not set(asked) <= set(possible):
        raise ArgumentError(f"the branches that {card.name} can run are: {', '.join(possible) or 'none'}")
    return [branch for branch in possible if branch in (asked or possible[: 1 if quick else None])]


def _tables(asked: Sequence[str], branches: Sequence[str]) -> list[str]:
    for name in asked:
        if name not in TABLES:
            raise ArgumentError(f"there is no table {name!r}; there are {', '.join(TABLES)}")
        if name in HOPPER_ONLY and "sm90" not in branches:
            raise ArgumentError(f"--table {name} measures the sm90 branch")
    return [name for name in TABLES if name in (asked or TABLES) and (name not in HOPPER_ONLY or "sm90" in branches)]


def _ceilings() -> dict[str, float]:
    """The rates of a large product in cuBLAS, and of a large copy."""
    product, copy = Gemm(CEILING_SIZE, CEILING_SIZE, CEILING_SIZE), copy_of_memory(0)
    times = in_turns([(each.run, each.setting) for each in (*product.peers({}), copy)])
    rates = [(work or 0) / statistics.median(rounds) / 1e9 for work, rounds in zip((product.work, copy.work), times)]
    return dict(zip(("TFLOP/s", "GB/s"), rates))


class Bench:
    """Everything that can be refused is, before anything runs."""

    def __init__(self, bundle: str, tables: Sequence[str], archs: Sequence[str], quick: bool, reference: Path | None):
        self.bundle, self.quick, self.branches = bundle, quick, _branches(archs, quick)
        self.tables = _tables(tables, self.branches)
        if not bundle:
            raise ArgumentError("name a bundle with --bundle or TURNOUT_BUNDLE; `turnout bench --build DIR` makes one")
        if reference and not any(reference.glob("build/*.cubin")):
            raise ArgumentError(f"{reference} has no build/*.cubin; run its build.py first")
        self.kernels = tn.open_bundle(bundle)
        if missing := sorted({TABLES[name][1] for name in self.tables} - self.kernels.keys()):
            raise ArgumentError(f"{bundle} has no {missing[0]}; build it with `turnout bench --build`, or pass --table")
        self.references = References(reference, self.branches) if reference else None
        on_hopper = torch.cuda.get_device_properties(0).major == 9
        self.report = Report(_machine(), self.branches, goals=GOALS if on_hopper else ())

    def run(self) -> Iterator[Row]:
        self.report.ceilings = _ceilings()
        with mock.patch.dict(os.environ, TURNOUT_BUNDLE=self.bundle):  # for turnout.ops
            for problem in (problem for name in self.tables for problem in TABLES[name][0](self.quick)):
                timed = ["sm90"] if problem.kernel in HOPPER_ONLY else self.branches
                contenders = [problem.ours(self.kernels, branch) for branch in timed] + problem.peers(self.kernels)
                contenders += self.references.contenders(problem) if self.references else []
                row = Row(problem.kernel, problem.title, race(problem, contenders))
                row.ceiling = self.report.ceilings[row.unit]
                self.report.rows.append(row)
                yield row
