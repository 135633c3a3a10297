"""The stages, most valuable first. Each ends in under 8 minutes, and says what it did not reach."""

import math
from dataclasses import dataclass, field
from typing import Any

from turnout.dsl.errors import Error

STAGE_SECONDS = 440  # That leaves time to start, and to stop a worker that hangs.


@dataclass(frozen=True)
class Step:
    title: str
    suite: str
    options: dict[str, Any] = field(default_factory=dict)  # Each suite's module says what it takes.
    shares_the_card: bool = False  # Several workers run at once. Nothing that is timed may.
    seconds: float = math.inf  # the most of its stage's time that it may take
    case_seconds: float = 120  # after which a case counts as hung
    sanitizer: str = ""  # the tool of compute-sanitizer that it runs under
    repeats_faults: bool = False  # It runs only the cases that failed earlier in its stage.


@dataclass(frozen=True)
class Stage:
    summary: str
    steps: tuple[Step, ...]
    seconds: float = STAGE_SECONDS
    is_in_quick_kit: bool = True


_PRODUCTS = ["attention", "backward", "gemm", "skinny"]
_MODELS = ["model-attention", "model-backward", "model-decoding", "model-latent", "model-scan", "model-gemm"]
_SERVING = [
    "model-step",
    "model-skinny",
    "model-rows",
    "model-experts",
    "model-layer",
    "model-scan-backward",
    "model-batched",
    "model-wide",
    "model-wide-backward",
]

STAGES = {
    "first": Stage(
        "every kernel on every branch beside the simulator, a model, and the headline benchmarks",
        (
            Step(
                "every kernel",
                "tests",
                {"marks": "first", "compared": True},
                shares_the_card=True,
                seconds=100,
                case_seconds=45,
            ),
            Step("headline", "benchmarks", {"tables": _PRODUCTS[:3], "headline": True}, case_seconds=30),
        ),
        seconds=160,
    ),
    "tests": Stage(
        "the GPU tests; one that fails is run again beside the simulator",
        (
            Step("tests", "tests", {"marks": "not first and not large"}, shares_the_card=True, seconds=320),
            Step("large tests", "tests", {"marks": "large"}, seconds=60, case_seconds=45),
            Step("failed tests again", "tests", {"compared": True}, shares_the_card=True, repeats_faults=True),
        ),
    ),
    "products": Stage(
        "the benchmarks that tensor cores bound",
        (Step("products", "benchmarks", {"tables": [*_PRODUCTS, "fp8", "custom", "axes"]}),),
    ),
    "memory": Stage(
        "the benchmarks that memory bounds, for sm90",
        (Step("memory", "benchmarks", {"tables": ["decoding", "rows", "scan", "others"]}),),
    ),
    "models": Stage(
        "attention, decoding, Mamba's scan and GEMM at the shapes of real models, for sm90",
        (Step("models", "benchmarks", {"tables": _MODELS}),),
    ),
    "serving": Stage(
        "the models' other benchmarks, in the full kit",
        (Step("serving", "benchmarks", {"tables": _SERVING}, case_seconds=180),),
        is_in_quick_kit=False,
    ),
    "dropout": Stage(
        "attention with dropout, ALiBi or a bias beside torch's, for sm90, in the full kit",
        (Step("dropout", "benchmarks", {"tables": ["dropout", "biases"]}),),
        is_in_quick_kit=False,
    ),
    "custom-backward": Stage(
        "the backward pass of a user's functions beside FlexAttention's, for sm90, in the full kit",
        (Step("custom-backward", "benchmarks", {"tables": ["custom-backward"]}, case_seconds=180),),
        is_in_quick_kit=False,
    ),
    "gallery": Stage(
        "the gallery's kernels beside Triton and torch, in the full kit",
        # A case may have to compile and tune several Triton kernels.
        (Step("gallery", "benchmarks", {"tables": ["gallery"]}, case_seconds=180),),
        is_in_quick_kit=False,
    ),
    "branches": Stage(
        "the benchmarks of the other branches that the card can run",
        (Step("branches", "benchmarks", {"tables": _PRODUCTS, "other_branches": True}),),
    ),
    "sanitizer": Stage(
        "every kernel under compute-sanitizer, if that is there",
        (
            Step(
                "memcheck",
                "tests",
                {"keywords": "test_one_case or test_every_pair", "own_branch": True},
                shares_the_card=True,
                seconds=280,
                sanitizer="memcheck",
            ),
            Step(
                "racecheck",
                "tests",
                {"keywords": "test_one_case", "own_branch": True},
                shares_the_card=True,
                sanitizer="racecheck",
            ),
        ),
    ),
    "tuning": Stage(
        "rivals to the schedules and the thresholds that were guessed",
        (Step("tuning", "tuning", case_seconds=60),),
    ),
}


def stages_to_run(asked: list[str], quick: bool) -> list[str]:
    """Those that are asked for, or else all that the kit has."""
    held = [name for name, stage in STAGES.items() if stage.is_in_quick_kit or not quick]
    if lacking := [name for name in asked if name not in held]:
        raise Error(f"the stage {lacking[0]} needs the full kit, and this is the quick one")
    return list(dict.fromkeys(asked or held))
