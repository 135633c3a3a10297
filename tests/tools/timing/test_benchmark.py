"""`turnout bench` at small sizes, on a clock that counts calls. This checks its logic, and measures nothing.

The card kit's rehearsal runs its tables beside their real peers.
"""

import dataclasses
import json
import shlex

import pytest
import torch
from bundles.building import command
from driver.torch_cuda import EVENT_MS, LAUNCH_MS
from listening import variants_that_run
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.errors import OutOfResources

import turnout as tn
from turnout.dsl.arch import Branch
from turnout.tools.bench import scale
from turnout.tools.bench.contenders import Contender
from turnout.tools.bench.features import features
from turnout.tools.bench.gallery.exhibit import Fastest, configurations
from turnout.tools.bench.problems import Attention
from turnout.tools.bench.race import race
from turnout.tools.bench.report import Report, Result, Row
from turnout.tools.bench.scale import SMALL
from turnout.tools.bench.speed import TABLES
from turnout.tools.bench.timing import in_turns
from turnout.tools.cli import measured

TINY = dataclasses.replace(SMALL, squares=(40,), projections=(), method=dataclasses.replace(SMALL.method, rounds=2))


@pytest.fixture
def card(rehearse, monkeypatch):
    monkeypatch.setattr(scale, "FULL", TINY)
    return rehearse


def test_it_runs_each_branch_and_reports_what_the_clock_said(card, tmp_path):
    driver = card(90)
    status, out, _ = command("bench --table GEMM --json {} --plot {}", tmp_path / "speed.json", tmp_path / "speed.svg")
    assert status == 1
    assert "gemm, sm90 over cuBLAS: mean 0.10, least 0.10. The goal is 1.02, and at least 0.95: UNDER" in out
    assert "gemm: 40x40x40 / cuBLAS" in (tmp_path / "speed.svg").read_text()
    targets = [launch.module.target for launch in driver.launches]
    turns = [target for target, earlier in zip(targets, [None, *targets]) if target != earlier]
    assert turns == ["sm_90a", "sm_80", "sm_86"] * 3  # the check, then two rounds
    (row,) = json.loads((tmp_path / "speed.json").read_text())["rows"]
    ours, library = (2 * 40**3 / milliseconds / 1e9 for milliseconds in (LAUNCH_MS + EVENT_MS, EVENT_MS))
    assert row["speed"] == pytest.approx({"sm90": ours, "sm80": ours, "sm86": ours, "cuBLAS": library})
    assert row["share_of_ceiling"] == pytest.approx(ours / (2 * 16**3 / EVENT_MS / 1e9))
    assert torch.cuda.get_device_properties(0).name in out


@pytest.mark.parametrize(
    ("capability", "target"), [(80, "sm_80"), (87, "sm_80"), (89, "sm_86"), (90, "sm_90a"), (100, "sm_86")]
)
def test_quick_times_the_branch_that_dispatch_takes(card, capability, target):
    driver = card(capability)
    command("bench --quick --table gemm")
    assert {launch.module.target for launch in driver.launches} == {target}


def test_a_contender_is_timed_only_if_it_writes_every_output_right(card, bundle):
    card(90)
    problem = Attention(64, True, 16, TINY)

    def only_out():
        problem.out.copy_(problem.exact()[0])

    def broken():
        raise AssertionError

    wrong = {"idle": lambda: None, "no lse": only_out, "off": lambda: problem.exact()[0].bfloat16() * 1.01}
    others = [Contender(*each) for each in [*wrong.items(), ("broken", broken)]]
    results = race(
        problem, [problem.ours(tn.open_bundle(bundle), "sm90"), *others, *problem.peers({}, "sm90")], TINY.method
    )
    assert [name for name, result in results.items() if result.speed] == ["sm90", "FA2"]
    assert all(results[name].fault.startswith("wrong") for name in wrong)
    assert results["broken"].fault.startswith("failed: AssertionError")
    assert (results["cuDNN"].fault, results["cuDNN"].absent) == (None, "it has no CPU path")


def test_the_cache_is_flushed_by_reading(card):
    """Dirty lines would be written back during the timed call."""
    card(90)
    operations = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), keywords=None):
            operations.append(operation)
            return operation(*args, **keywords or {})

    with Watching():
        in_turns([(lambda: operations.append("call"), Contender.setting)], SMALL.method)
    assert operations[1:] == [torch.ops.aten.sum.default, "call"] * 3


class Costly:
    """A kernel that takes as many ticks of the clock as its warps are from the best count. 16 warps do not fit."""

    def __init__(self, name, best):
        self.__name__, self.best = name, best

    def __getitem__(self, grid):
        return self.launch

    def launch(self, num_warps, num_stages):
        if num_warps == 16:
            raise OutOfResources(2, 1, "shared memory")
        for _ in range(abs(num_warps - self.best)):
            torch.cuda.Event(enable_timing=True).record()


def test_each_of_a_triton_peer_s_kernels_gets_its_fastest_configuration_that_fits(card):
    card(90)
    launch, kernels = Fastest(configurations(warps=(2, 4, 8, 16))), [Costly("first", 4), Costly("second", 16)]
    launch.tune(lambda: [launch(kernel, (1,)) for kernel in kernels], SMALL.method)
    assert {name: chosen["num_warps"] for name, chosen in launch.chosen.items()} == {"first": 4, "second": 8}


def test_the_gallery_s_rates_are_printed_by_their_units():
    results = {
        "sm90": Result((), None, [3]),
        "Triton": Result((), absent="it is not installed"),
        "torch": Result((), None, [2]),
    }
    rows = [Row("gallery", title, results, own_unit=unit) for title, unit in (("a", "GB/s"), ("b", "TFLOP/s"))]
    text = str(Report({}, ["sm90"], rows))
    assert "gallery GB/s" in text and "gallery TFLOP/s" in text and text.count("1.50 of torch") == 2
    assert "Triton was not run: it is not installed." in text


def test_a_mask_counts_the_blocks_that_it_leaves():
    (window,) = (entry.make() for entry in features(SMALL, quick=False) if entry.title == "d=128 window")
    assert window.work / window.plain.work == 0.75


@pytest.mark.parametrize(
    ("rounds", "fault", "passed", "text"),
    [
        ([10, 97, 98], None, True, "sm90/by_hand 0.970 ok"),
        ([96, 96.9, 500], None, False, "sm90/by_hand 0.969 UNDER"),
        ([], "wrong: by far", False, "sm90 at 1x2x3 wrong: by far"),
    ],
)
def test_the_verdict(rounds, fault, passed, text):
    results = {
        "sm90": Result((), fault, rounds),
        "cuBLAS": Result((), "failed"),
        "by_hand": Result(("sm90",), None, [100]),
    }
    made = Report({}, ["sm90"], [Row("gemm", "1x2x3", results)])
    assert made.passed is passed and text in str(made)


@pytest.mark.parametrize(
    ("capability", "arguments", "message"),
    [
        (75, [], "can run are: none"),
        (86, ["--arch", "sm90"], "can run are: sm86"),
        (89, ["--arch", "sm89"], "can run are: sm86"),
        (89, ["--table", "fp8"], "--table fp8 measures the sm89 or sm90 or sm120 branch, and this run has sm86"),
        (90, ["--bundle", ""], "name a bundle"),
        (90, ["--table", "flash"], "there is no table 'flash'"),
        (90, ["--plot", "speed.txt"], "ends in .svg"),
        (90, ["--reference", "nowhere"], "run its build.py first"),
        (90, ["--table", "gemm", "--json", "nowhere/speed.json"], "there is no folder nowhere"),
        (90, ["--table", "attention"], "needs mask=none"),
    ],
)
def test_refusals(card, capability, arguments, message):
    card(capability)
    status, _, err = command(shlex.join(["bench", *arguments]))
    assert status == 2 and message in err


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a card")
def test_with_no_card_it_says_so():
    status, _, err = command("bench")
    assert status == 2 and "needs an NVIDIA GPU" in err


@pytest.mark.parametrize(
    "table",
    [
        "attention",
        "dropout",
        "biases",
        "gemm",
        "skinny",
        "fp8",
        "custom",
        "custom-backward",
        "axes",
        "decoding",
        "rows",
    ],
)
@pytest.mark.long
def test_the_bundle_has_the_very_variants_that_an_h100_picks_at_full_size(table, reference):
    """In these tables sizes pick variants, so a rehearsal's small ones show nothing. A fallback would be slower."""
    kernels = {kernel.__name__: kernel for kernel in measured.MEASURED}
    with variants_that_run(runs=False) as picked:
        for entry in TABLES[table].entries(scale.HOLLOW, False):
            entry.make().ours(kernels, "sm90").run()
    for name in dict(picked):
        variants = measured.variants(kernels[name], measured.MEASURED[kernels[name]])
        built = [choice for program, choice in variants if program.arch is Branch.sm90]
        assert [choice for kernel, choice in picked if kernel == name and choice not in built] == []
    assert picked
