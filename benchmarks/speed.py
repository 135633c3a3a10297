"""Measures the shipped kernels, from a bundle, beside cuBLAS, cuDNN, FlashAttention-2, torch.compile and a copy.

Exits with 1 if a branch is wrong or under its target, and with 2 if it cannot run.
"""

import argparse
import importlib.metadata
import os
import platform
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from cuda.bindings import driver
from features import decodings, features
from problems import attentions, gemms
from race import race
from references import References
from report import Report, Row
from streaming import rows, scans
from training import backwards

import turnout as tn

KERNELS = {
    "attention": attentions,
    "gemm": gemms,
    "axes": features,
    "decoding": decodings,
    "rows": rows,
    "scan": scans,
    "backward": backwards,
}
NEEDS = {"axes": "attention", "decoding": "attention", "rows": "softmax", "scan": "mamba_chunk_scan"}
NEEDS["backward"] = "attention_backward"
HOPPER_ONLY = ("axes", "decoding", "rows", "scan")  # Their targets are for an H100.

# The sm80 branch needs 163 KB of shared memory, and PTX loads on later cards only.
BRANCHES = {80: ["sm80"], 87: ["sm80", "sm86"], 90: ["sm90", "sm80", "sm86"], 100: ["sm80", "sm86"]}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    bundle = os.environ.get("TURNOUT_BUNDLE")
    parser.add_argument("--bundle", metavar="DIR", default=bundle, help="from `turnout compile`; or set TURNOUT_BUNDLE")
    parser.add_argument("--reference", metavar="DIR", type=Path, help="a built folder of hand-written schedules")
    parser.add_argument("--kernel", choices=KERNELS, action="append", help="only this table; may be repeated")
    parser.add_argument("--arch", choices=BRANCHES[90], action="append", help="only this branch; may be repeated")
    parser.add_argument("--json", metavar="FILE", type=Path, help="rewritten after each problem, with every round")
    return parser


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


def _branches(parser: argparse.ArgumentParser, asked: Sequence[str] | None) -> list[str]:
    if not torch.cuda.is_available():
        parser.error(f"this needs an NVIDIA GPU, and torch {torch.__version__} sees none; host.py needs no GPU")
    card = torch.cuda.get_device_properties(0)
    capability = 10 * card.major + card.minor
    possible = BRANCHES.get(capability, ["sm86"] if capability >= 86 else [])
    if not possible or not set(asked or ()) <= set(possible):
        parser.error(f"the branches that {card.name} can run are: {', '.join(possible) or 'none'}")
    return [branch for branch in possible if branch in (asked or possible)]


def main(arguments: Sequence[str]) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    branches = _branches(parser, options.arch)
    names = [name for name in KERNELS if name in (options.kernel or KERNELS)]
    if "sm90" not in branches:
        if asked := [name for name in options.kernel or () if name in HOPPER_ONLY]:
            parser.error(f"--kernel {asked[0]} measures the sm90 branch")
        names = [name for name in names if name not in HOPPER_ONLY]
    if not options.bundle:
        parser.error("name a bundle with --bundle or TURNOUT_BUNDLE; benchmarks/README.md says how to build it")
    if options.reference and not any(options.reference.glob("build/*.cubin")):
        parser.error(f"{options.reference} has no build/*.cubin; run its build.py first")
    report = Report(_machine(), branches)
    try:
        kernels = tn.open_bundle(options.bundle)
        if missing := sorted({NEEDS.get(name, name) for name in names} - kernels.keys()):
            parser.error(f"{options.bundle} has no {missing[0]}; add it with `turnout compile`, or pass --kernel")
        if options.json:
            options.json.write_text(report.json())
        references = References(options.reference, branches) if options.reference else None
        os.environ["TURNOUT_BUNDLE"] = str(options.bundle)  # for turnout.ops
        for problem in (problem for name in names for problem in KERNELS[name]()):
            timed = ["sm90"] if problem.kernel in HOPPER_ONLY else branches
            contenders = [problem.ours(kernels, branch) for branch in timed] + problem.peers(kernels)
            contenders += references.contenders(problem) if references else []
            report.rows.append(Row(problem.kernel, problem.title, race(problem, contenders)))
            print(report.rows[-1], flush=True)
            if options.json:
                options.json.write_text(report.json())
    except (tn.Error, OSError) as error:
        parser.error(str(error))
    finally:
        if report.rows:  # A kernel's fault ends the run, but what was measured stands.
            print(f"\n{report}", flush=True)
    return 0 if report.passed else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
