"""The models' problems: our calls and the peers' give the exact result, and their work is counted right."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from turnout.tools.bench.catalogue import from_source, matching, problems
from turnout.tools.bench.goals import GOALS
from turnout.tools.bench.models.tables import MODEL_TABLES
from turnout.tools.bench.race import TOLERANCE, relative_error
from turnout.tools.bench.report import Report, Result, Row
from turnout.tools.bench.scale import HOLLOW, SMALL
from turnout.tools.bench.speed import TABLES

ONE_OF_EACH_KIND = [
    "model-gemm llama3-8b out dx *",
    "model-gemm llama3-8b out dw *",
    "model-attention llama3-8b 4x2048",
    "model-backward gemma3-12b 8 mixed window",
    "model-decoding gemma3-12b 16 mixed window",
    "model-decoding qwen3-30b 1x8192 unpaged",
    "model-wide gemma4 1x8192",
    "model-wide-backward deepseek-v3 1x8192",
    "model-latent deepseek-v3/8 16 mixed",
    "model-scan mamba2-130m 8 mixed",
    "model-scan-backward mamba2-130m 8 mixed",
    "model-step mamba2-130m batch 16",
    "model-layer mamba2-130m conv 8 mixed backward",
    "model-layer mamba2-130m conv update 256",
    "model-batched qwen3-30b up 64 *",
    "model-rows llama3-8b rms_norm backward *",
    "model-experts qwen3-30b up 16x*",
]


def made(name, scale):
    (entry,) = matching([name], scale).values()
    return entry.make()


def assert_all_are_right(problem, peers):
    exact = problem.exact()
    for contender in [problem.ours(from_source(), "sm90"), *peers]:
        if contender.absent or contender.work:
            continue
        with contender.setting():
            own = contender.run()
        results = [own] if torch.is_tensor(own) else own or problem.outputs
        for got, want in zip(results, exact, strict=True):
            assert got.shape == want.shape
            assert relative_error(got, want) < getattr(problem, "tolerance", TOLERANCE[got.dtype]), contender.name


@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
@pytest.mark.long(but="^(?!model-rows)")
def test_one_of_each_kind_is_right(name, reference):
    torch.manual_seed(0)
    problem = made(name, SMALL)
    takes_long = name.startswith(("model-rows", "model-layer"))  # Their peers are compiled.
    assert_all_are_right(problem, [] if takes_long else problem.peers({}, "sm90"))


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:`torch.jit.script_method` is deprecated")
@pytest.mark.parametrize("table", MODEL_TABLES)
def test_all_are_right(table, reference):
    torch.manual_seed(0)
    for entry in TABLES[table].entries(SMALL, False):
        problem = entry.make()
        assert_all_are_right(problem, problem.peers({}, "sm90"))


@pytest.mark.parametrize("name", ["model-attention gemma3-12b 4x2048 window", "model-decoding llama3-8b 16 mixed"])
def test_the_peer_for_packed_sequences_takes_its_arguments(name):
    """It has no CPU path, so only its shapes are worked out."""
    problem = made(name, SMALL)
    peer = problem.peers({}, "sm90")[-1]
    with FakeTensorMode(allow_non_fake_inputs=True):
        shape = peer.run().shape
    assert (peer.name, shape) == ("FA2", problem.exact()[0].shape)


def test_only_what_a_query_sees_counts_as_work():
    seen = 1024 * 1025 // 2 + (8192 - 1024) * 1024
    assert made("model-attention gemma3-12b 1x8192 window", HOLLOW).work == 4 * seen * 16 * 256
    keys, query = 2 * 1024 * 8 * 256, 2 * 16 * 256  # k and v, and q and the output
    assert made("model-decoding gemma3-12b 1x8192 window unpaged", HOLLOW).work == 1000 * 2 * (keys + query)
    seen = 8192 * 8193 // 2
    assert made("model-wide-backward deepseek-v3/8 1x8192", HOLLOW).work == pytest.approx(2 * seen * 16 * 832)
    assert made("model-latent deepseek-v3/8 1x8192", HOLLOW).work == 1000 * 2 * (8192 * 576 + 16 * (576 + 512))


def test_each_problem_has_a_name_of_its_own_and_each_goal_a_table():
    names = [name for name, _ in problems(SMALL)]
    assert len(names) == len(set(names))
    assert {goal.table for goal in GOALS} <= set(TABLES)
    assert all(f"{name} {table.quick}" in names for name, table in MODEL_TABLES.items() if table.quick)


@pytest.mark.parametrize(
    ("triton", "copy", "verdict"),
    [
        ([60], [300], "over Triton: mean 1.67, least 1.67. The goal is 1.5: ok"),
        ([90], [190], "over copy: mean 0.53, least 0.53. The goal is 0.5: ok"),
        ([90], [300], "over Triton: mean 1.11, least 1.11. The goal is 1.5: UNDER"),
        ([], [300], "over copy: mean 0.33, least 0.33. The goal is 0.5: UNDER"),
    ],
)
def test_the_scan_may_reach_either_of_its_goals(triton, copy, verdict):
    results = {"sm90": Result((), None, [100]), "Triton": Result((), None, triton)}
    results["copy"] = Result(("sm90",), None, copy, target=0)
    report = Report({}, ["sm90"], [Row("model-scan", "a", results)], goals=GOALS)
    assert verdict in str(report) and report.passed == verdict.endswith("ok")
