"""Runs the tables, and keeps the report."""

import importlib.metadata
import os
import platform
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from cuda.bindings import driver

import turnout as tn
from turnout.dsl.arch import DEFAULT_BRANCHES, Branch
from turnout.dsl.errors import ArgumentError
from turnout.runtime import cuda
from turnout.runtime.branches import runnable_branches
from turnout.runtime.bundle import Bundle
from turnout.runtime.settings import bundle_folders
from turnout.tools.bench.biases import biases
from turnout.tools.bench.contenders import copy_of_memory
from turnout.tools.bench.custom import customs
from turnout.tools.bench.custom_backward import custom_backwards
from turnout.tools.bench.dropout import dropouts
from turnout.tools.bench.features import decodings, features, fp8_attentions
from turnout.tools.bench.gallery.table import gallery
from turnout.tools.bench.goals import GOALS
from turnout.tools.bench.models.tables import MODEL_TABLES
from turnout.tools.bench.problems import Entry, Gemm, attentions, gemms, skinnies
from turnout.tools.bench.race import race
from turnout.tools.bench.references import References
from turnout.tools.bench.report import Report, Row
from turnout.tools.bench.scale import Scale
from turnout.tools.bench.streaming import others, rows, scans
from turnout.tools.bench.timing import in_turns
from turnout.tools.bench.training import backwards


class Table(NamedTuple):
    entries: Callable[[Scale, bool], Iterator[Entry]]
    """Its problems at a scale: a few if the flag says quick, and otherwise all."""
    kernel: str
    """One that they need in the bundle."""
    branches: tuple[str, ...] = tuple(map(str, Branch))
    """Those that it measures."""


_WITH_FP8 = tuple(str(branch) for branch in Branch if branch.has("fp8"))
_HOPPER = ("sm90",)

TABLES = {
    "attention": Table(attentions, "attention"),
    "backward": Table(backwards, "attention_backward"),
    "dropout": Table(dropouts, "attention_dropout_mask", _HOPPER),
    "biases": Table(biases, "attention_sloped", _HOPPER),
    "gemm": Table(gemms, "gemm"),
    "skinny": Table(skinnies, "gemm"),
    "fp8": Table(fp8_attentions, "attention", _WITH_FP8),
    "custom": Table(customs, "attention_alibi", _HOPPER),
    "custom-backward": Table(custom_backwards, "attention_backward_alibi", _HOPPER),
    "axes": Table(features, "attention", _HOPPER),
    "decoding": Table(decodings, "attention", _HOPPER),
    "rows": Table(rows, "softmax", _HOPPER),
    "scan": Table(scans, "mamba_chunk_scan", _HOPPER),
    "others": Table(others, "softmax_backward", _HOPPER),
    "gallery": Table(gallery, "histogram"),
    **{name: Table(table.entries, table.kernel, _HOPPER) for name, table in MODEL_TABLES.items()},
}


def describe_machine() -> dict[str, str]:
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


def card_branches(scale: Scale, bundle: str = "") -> list[str]:
    """Those that the first card can run from a bundle, by default TURNOUT_BUNDLE's, starting with the one it prefers.

    Dispatch replaces a later branch that the bundle lacks with a default one, which must not be reported as the former.
    """
    if scale.device == "cuda" and not torch.cuda.is_available():
        raise ArgumentError(f"this needs an NVIDIA GPU, and torch {torch.__version__} sees none")
    card = cuda.card(0)
    runnable = runnable_branches(card.capability, card.shared_limit)
    held = set(DEFAULT_BRANCHES)
    if not held.issuperset(runnable):
        for folder in [bundle] if bundle else bundle_folders():
            held |= {variant.arch for built in Bundle(folder).kernels.values() for variant in built.variants}
    return [branch.name for branch in runnable if branch in held]


def _branches(asked: Sequence[str], quick: bool, scale: Scale, bundle: str) -> list[str]:
    possible = card_branches(scale, bundle)
    if not possible or not set(asked) <= set(possible):
        name = torch.cuda.get_device_properties(0).name
        raise ArgumentError(f"with this bundle, the branches that {name} can run are: {', '.join(possible) or 'none'}")
    if asked:
        return [branch for branch in possible if branch in asked]
    return possible[:1] if quick else possible


def _tables(asked: Sequence[str], branches: Sequence[str]) -> list[str]:
    possible = [name for name, table in TABLES.items() if set(table.branches) & set(branches)]
    asked = [name for word in asked for name in (MODEL_TABLES if word == "models" else [word])]
    for name in asked:
        if name not in TABLES:
            raise ArgumentError(f"there is no table {name!r}; there are {', '.join(TABLES)}")
        if name not in possible:
            wanted = " or ".join(TABLES[name].branches)
            raise ArgumentError(f"--table {name} measures the {wanted} branch, and this run has {', '.join(branches)}")
    return [name for name in possible if name in (asked or possible)]


def measure_ceilings(scale: Scale) -> dict[str, float]:
    """The rates of a large product in cuBLAS, and of a large copy."""
    product = Gemm(scale.ceiling, scale.ceiling, scale.ceiling, scale)
    (cublas,) = product.peers({}, branch="")
    copy = copy_of_memory(scale, branch="", target=0)
    product_ms, copy_ms = map(
        statistics.median, in_turns([(each.run, each.setting) for each in (cublas, copy)], scale.method)
    )
    return {"TFLOP/s": product.work / product_ms / 1e9, "GB/s": (copy.work or 0) / copy_ms / 1e9}


def measure(
    table: str,
    entry: Entry,
    branches: Sequence[str],
    kernels: Mapping[str, tn.Kernel],
    scale: Scale,
    references: References | None = None,
) -> Row:
    """One line of a table."""
    problem = entry.make()
    contenders = [problem.ours(kernels, branch) for branch in branches] + problem.peers(kernels, branches[0])
    if references:
        contenders += references.contenders(problem)
    return Row(table, entry.title, race(problem, contenders, scale.method), own_unit=getattr(problem, "unit", ""))


class Bench:
    """One run of `turnout bench`. Whatever can be refused is refused when it is made, before anything runs."""

    def __init__(
        self,
        bundle: str,
        tables: Sequence[str],
        archs: Sequence[str],
        quick: bool,
        reference: Path | None,
        scale: Scale,
    ) -> None:
        self.bundle, self.quick, self.scale = bundle, quick, scale
        self.branches = _branches(archs, quick, scale, bundle)
        self.tables = _tables(tables, self.branches)
        if not bundle:
            raise ArgumentError("name a bundle with --bundle or TURNOUT_BUNDLE; `turnout bench --build DIR` makes one")
        if reference and not any(reference.glob("build/*.cubin")):
            raise ArgumentError(f"{reference} has no build/*.cubin; run its build.py first")
        self.kernels = tn.open_bundle(bundle)
        self._require_kernels()
        self.references = References(reference, self.branches) if reference else None
        on_hopper = torch.cuda.get_device_properties(0).major == 9
        self.report = Report(describe_machine(), self.branches, goals=GOALS if on_hopper else ())

    def _require_kernels(self) -> None:
        built = Bundle(self.bundle).kernels
        for table in self.tables:
            kernel = TABLES[table].kernel
            if kernel not in built:
                raise ArgumentError(
                    f"{self.bundle} has no {kernel}; build it with `turnout bench --build`, or pass --table"
                )
            has = {str(variant.arch) for variant in built[kernel].variants}
            for branch in self._branches_of(table):
                if branch not in has and Branch[branch] not in DEFAULT_BRANCHES:
                    raise ArgumentError(
                        f"{self.bundle} has no {kernel} for {branch}; build it with `turnout bench --build`, "
                        "or pass --table or --arch"
                    )

    def _branches_of(self, table: str) -> list[str]:
        return [branch for branch in self.branches if branch in TABLES[table].branches]

    def run(self) -> Iterator[Row]:
        self.report.ceilings = measure_ceilings(self.scale)
        with mock.patch.dict(os.environ, TURNOUT_BUNDLE=self.bundle):  # for turnout.ops
            for table in self.tables:
                for entry in TABLES[table].entries(self.scale, self.quick):
                    branches = [branch for branch in self._branches_of(table) if branch in entry.branches]
                    if not branches:
                        continue
                    try:
                        row = measure(table, entry, branches, self.kernels, self.scale, self.references)
                    except torch.OutOfMemoryError:
                        self.report.too_large.append(f"{table} {entry.title}")
                        continue
                    self.report.add(row)
                    yield row
