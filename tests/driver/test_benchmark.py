"""`turnout bench` at tiny sizes, on a clock that counts calls. This checks its logic, and measures nothing."""

import importlib
import json
import shlex

import pytest
import torch
from attention_variants import AXES
from driver.torch_cuda import EVENT_MS, LAUNCH_MS
from runtime_tests.support import command

import turnout as tn
from turnout.kernels.attention import attention
from turnout.ops import _attention_splits
from turnout.runtime import dispatch

pytestmark = pytest.mark.filterwarnings("ignore:.*kernel not used because", "ignore:.*has been runtime disabled")

SMALL = {
    "problems": {
        "GEMMS": [(40, 24, 72)],
        "HEAD_SIZES": [64],
        "LENGTHS": [16],
        "TOKENS": 16,
        "CHANNELS": 128,
        "COPIED_BYTES": 64,
    },
    "speed": {"CEILING_SIZE": 16},
    "timing": {"ROUNDS": 2, "PAUSE_S": 0, "PROBES": 1, "TIMED_MS": 0, "FLUSH_BYTES": 64},
}


@pytest.fixture
def load(monkeypatch):
    """Imports one of the benchmark's modules."""

    def load(name):
        return importlib.import_module("turnout.cli.measured" if name == "bundle" else f"turnout._bench.{name}")

    for module, settings in SMALL.items():
        for name, value in settings.items():
            monkeypatch.setattr(load(module), name, value)
    return load


def test_it_runs_each_branch_and_reports_what_the_clock_said(load, cards, tmp_path):
    driver = cards(90)
    status, out, _ = command("bench --table GEMM --json {} --plot {}", tmp_path / "speed.json", tmp_path / "speed.svg")
    assert (
        status == 1
        and "gemm, sm90 over cuBLAS: mean 0.10, least 0.10. The goal is 1.02, and at least 0.97: UNDER" in out
    )
    assert "gemm: 40x24x72 / cuBLAS" in (tmp_path / "speed.svg").read_text()
    targets = [launch.module.target for launch in driver.launches]
    turns = [target for target, earlier in zip(targets, [None, *targets]) if target != earlier]
    assert turns == ["sm_90a", "sm_80", "sm_86"] * 3  # the check, then two rounds
    (row,) = json.loads((tmp_path / "speed.json").read_text())["rows"]
    ours, library = (2 * 40 * 24 * 72 / milliseconds / 1e9 for milliseconds in (LAUNCH_MS + EVENT_MS, EVENT_MS))
    assert row["speed"] == pytest.approx({"sm90": ours, "sm80": ours, "sm86": ours, "cuBLAS": library})
    assert row["share_of_ceiling"] == pytest.approx(ours / (2 * 16**3 / EVENT_MS / 1e9))
    assert torch.cuda.get_device_properties(0).name in out


def test_a_contender_is_timed_only_if_it_writes_every_output_right(load, cards, bundle):
    cards(90)
    problems = load("problems")
    problem = problems.Attention(64, True, 16)
    ours = problem.ours(tn.open_bundle(bundle), "sm90")

    def only_out():
        problem.out.copy_(problem.exact()[0])

    fakes = {"idle": lambda: None, "no lse": only_out, "off": lambda: problem.exact()[0].bfloat16() * 1.01}
    contenders = [ours, *(problems.Contender(*fake) for fake in fakes.items()), *problem.peers({})]
    results = load("race").race(problem, contenders)
    assert [name for name, result in results.items() if result.speed] == ["sm90", "FA2"]
    assert all(results[name].fault.startswith("wrong") for name in fakes)
    assert results["cuDNN"].fault.startswith("failed")  # It has no kernel for host memory.


@pytest.mark.parametrize(
    ("rounds", "fault", "passed", "text"),
    [
        ([10, 97, 98], None, True, "sm90/by_hand 0.970 ok"),
        ([96, 96.9, 500], None, False, "sm90/by_hand 0.969 UNDER"),
        ([], "wrong: by far", False, "sm90 at 1x2x3 wrong: by far"),
    ],
)
def test_the_verdict(load, rounds, fault, passed, text):
    report, result = load("report"), load("race").Result
    results = {
        "sm90": result((), fault, rounds),
        "cuBLAS": result((), "failed"),
        "by_hand": result(("sm90",), None, [100]),
    }
    made = report.Report({}, ["sm90"], [report.Row("gemm", "1x2x3", results)])
    assert made.passed is passed and text in str(made)


@pytest.mark.parametrize(
    ("capability", "arguments", "message"),
    [
        (None, [], "needs an NVIDIA GPU"),
        (75, [], "can run are: none"),
        (86, ["--arch", "sm90"], "can run are: sm86"),
        (90, ["--bundle", ""], "name a bundle"),
        (90, ["--table", "flash"], "there is no table 'flash'"),
        (90, ["--plot", "speed.txt"], "ends in .svg"),
        (90, ["--reference", "nowhere"], "run its build.py first"),
        (90, ["--table", "gemm", "--json", "nowhere/speed.json"], "there is no folder nowhere"),
        (90, ["--table", "attention"], "needs mask=none"),
    ],
)
def test_refusals(load, cards, monkeypatch, capability, arguments, message):
    if capability:
        cards(capability)
    else:
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    status, _, err = command(shlex.join(["bench", *arguments]))
    assert status == 2 and message in err


def test_each_axis_and_decoding_is_checked_timed_and_in_the_bundle(load, cards, monkeypatch):
    """The interpreter stands in for the kernels, which other tests compile, and says which variants they would be."""
    features, race, build, needed = load("features"), load("race"), load("bundle"), []
    sizes = {"LENGTH": 256, "PAGES": (0, 16, 256), "BATCHES": (1,), "CACHE_LENGTHS": (256,)}
    for name, value in {**sizes, "QUERY_HEADS": 4, "KV_HEADS": 1}.items():
        monkeypatch.setattr(features, name, value)
    for name, value in {"HEAD_SIZES": (64, 128, 256), "TOKENS": 256, "CHANNELS": 256, "COPIED_BYTES": 64}.items():
        monkeypatch.setattr(load("problems"), name, value)
    monkeypatch.setattr(_attention_splits, "capacity", lambda device: (132, 1))
    monkeypatch.setattr(load("timing"), "_milliseconds", lambda run, flush: 1.0)
    monkeypatch.setenv("TURNOUT_BACKEND", "reference")
    cards(90)
    monkeypatch.setattr(dispatch, "_card_of", lambda tensors: None)
    real = dispatch.check_call
    monkeypatch.setattr(dispatch, "check_call", lambda *given: needed.append(real(*given)) or needed[-1])

    for problem in (*features.features(False), *features.decodings(False)):
        kernels = {"attention": attention}
        results = race.race(problem, [problem.ours(kernels, "sm90"), problem.peers(kernels)[0]])
        assert [result.fault for result in results.values()] == [None, None], problem.title
        if problem.title == "d=128 window":  # The mask leaves three blocks of four.
            assert results["sm90"].speed / results["plain"].speed == 0.75
    built = [
        choice for program, choice in build.variants(attention, build.MEASURED[attention]) if program.arch is tn.sm90
    ]
    assert [call.choice for call in needed if call.choice not in built] == []
    for name in AXES.keys() - {"short"}:  # That is in the attention table.
        assert len({call.choice[name] for call in needed}) > 1, name


def flex_attention(q, k, v, scored, seen):
    """Its meaning, since the real one needs a card's own tensors."""
    key, head = torch.arange(k.shape[2]), torch.arange(k.shape[1])[:, None, None]
    scores = scored(q.float() @ k.float().mT * q.shape[3] ** -0.5, 0, head, key[:, None], key)
    return (scores.masked_fill(~seen(0, head, key[:, None], key), -torch.inf).softmax(-1) @ v.float()).to(q.dtype)


def test_the_other_tables_are_checked_and_in_the_bundle(load, cards, monkeypatch):
    streaming, race, build, needed = load("streaming"), load("race"), load("bundle"), []
    monkeypatch.setattr(streaming, "ROW_SIZES", [(n, n) for _, n in streaming.ROW_SIZES])
    monkeypatch.setattr(streaming, "SCANS", [(1, 70, 2, *streaming.SCANS[0][3:])])
    monkeypatch.setattr(streaming, "LARGE", 1 << 20)
    monkeypatch.setattr(load("problems"), "PROJECTIONS", [(64, 2048)])
    monkeypatch.setattr(load("problems"), "LENGTHS", [1600])
    monkeypatch.setattr(load("problems"), "TOKENS", 1600)
    monkeypatch.setattr(load("custom"), "create_block_mask", lambda seen, *sizes, device: seen)
    monkeypatch.setattr(load("custom"), "flex_attention", flex_attention)
    monkeypatch.setattr(torch, "compile", lambda function, dynamic: function)
    monkeypatch.setattr(torch.compiler, "reset", lambda: None)
    monkeypatch.setattr(load("timing"), "_milliseconds", lambda run, flush: 1.0)
    monkeypatch.setenv("TURNOUT_BACKEND", "reference")
    cards(90)
    monkeypatch.setattr(dispatch, "_card_of", lambda tensors: None)
    real = dispatch.check_call
    monkeypatch.setattr(
        dispatch, "check_call", lambda *given: needed.append((given[0].name, real(*given))) or needed[-1][1]
    )

    kernels = {kernel.__name__: kernel for kernel in build.MEASURED}
    tables = load("speed").TABLES
    for problem in (
        each for name in ("rows", "scan", "backward", "skinny", "custom", "others") for each in tables[name][0](False)
    ):
        results = race.race(problem, [problem.ours(kernels, "sm90"), *problem.peers(kernels)[-1:]])
        assert not any(result.fault for result in results.values()), (problem.title, results)
    assert {name for name, _ in needed} == kernels.keys() - {"attention"}
    for name in {name for name, _ in needed}:
        built = [choice for _, choice in build.variants(kernels[name], build.MEASURED[kernels[name]])]
        assert [call.choice for own, call in needed if own == name and call.choice not in built] == []
