"""`turnout check`, on kernels with mistakes of their own, and on code that was spoiled after it was compiled."""

import re
from collections import Counter

import mutants
import pytest
from bundles.building import command

KERNELS = """
from typing import Annotated

import turnout as tn

Rows, Indices = Annotated[tn.In, tn.f32, "m", 8], Annotated[tn.In, tn.i32, "m"]
Result = Annotated[tn.Out, tn.f32, "m", 8]


def scatter(x: Rows, to: Indices, y: Result, *, negate: bool):
    for (i,) in tn.tiles(tn.cdiv(x.shape[0], 16)):
        tn.store(y[tn.load(to.tiled(16)[i], fill=-1)], tn.load(x.tiled(16)[i]) * (-1 if negate else 1))


def fussy(x: Rows, y: Result):
    tn.require(x.shape[0] == 1000, "x needs 1,000 rows")
    for (i,) in tn.tiles(tn.cdiv(x.shape[0], 16)):
        tn.store(y.tiled(16)[i], tn.load(x.tiled(16)[i]))


@tn.kernel
def total(x: Rows, y: Annotated[tn.InOut, tn.f32, 1, 8]):
    for (i,) in tn.tiles(tn.cdiv(x.shape[0], 16)):
        before = tn.load(y)
        tn.store(y, before + tn.load(x.tiled(16)[i]).sum(axis=0))


scattered, unmet = tn.kernel(scatter), tn.kernel(fussy)
colliding = tn.kernel(check_inputs=lambda m: {"to": [n % 16 for n in range(m)]})(scatter)
met = tn.kernel(check_inputs=lambda: {"m": 1000})(fussy)
misnamed = tn.kernel(check_inputs=lambda: {"rows": 1000})(fussy)
broken = tn.kernel(check_inputs=lambda m: {"m": m // 0})(fussy)
"""


@pytest.fixture
def check(tmp_path):
    (tmp_path / "mine.py").write_text(KERNELS)
    return lambda name, options="--arch 80 -j 1": command(f"check {{}}:{name} {options}", tmp_path / "mine.py")


def line_of(text):
    return f"mine.py:{KERNELS[: KERNELS.index(text)].count(chr(10)) + 1}"


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_table_of_variants(check):
    status, out, _ = check("scattered", "--arch 80,90 -j 2")
    rows = [line.split()[:2] for line in out.splitlines() if line.endswith("5 cases pass")]
    assert sorted(rows) == [[arch, flag] for arch in ("sm80", "sm90") for flag in ("false", "true")]
    assert (status, out.splitlines()[-1]) == (0, "No fault found")


def test_work_items_that_race_are_named_at_both_lines(check):
    status, out, _ = check("total")
    assert status == 1 and "work items run in no fixed order" in out and "The arguments were x (" in out
    assert set(re.findall(r"(mine.py:\d+), PTX line", out)) == {line_of("before = "), line_of("tn.store(y, before")}


def test_supplied_inputs(check):
    assert check("met").status == 0
    for name, message in [
        ("colliding", "races with the write"),
        ("unmet", "are refused, as in: x needs 1,000 rows. Supply some with check_inputs"),
        ("misnamed", "gives 'rows', which is neither an argument nor a dimension"),
        ("broken", f"{line_of('broken =')}: ZeroDivisionError"),
    ]:
        status, out, err = check(name)
        assert status == 1 and message in out + err


@pytest.fixture(scope="module")
def gemms():
    return {name: mutants.prepared(*mutants.VARIANTS[f"gemm-{name}"]) for name in ("sm80", "sm90")}


@pytest.mark.parametrize(
    ("arch", "old", "new", "fault"),
    [
        (
            "sm80",
            r"st\.global[^;]*;",
            "",
            r"never writes c\[\d+, \d+\], which the reference sets .* at .*matmul.py:\d+",
        ),
        (
            "sm80",
            r"mma\.sync[^;]*f32\.bf16\.bf16",
            "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16",
            "the reference has",
        ),
        (
            "sm90",
            r"wgmma\.wait_group\S*\s+0;",
            "",
            r"matmul.py:\d+, PTX line .* that matmul.py:\d+, .* still owns|races",
        ),
        ("sm90", r"49152;(?=\s+mbarrier.arrive.expect)", "32768;", r"matmul.py:\d+, .* -16384 bytes"),
        ("sm90", r"49152;(?=\s+mbarrier.arrive.expect)", "49168;", r"deadlock.* at matmul.py:\d+, .* 16 bytes"),
    ],
    ids=["a lost store", "a wrong product", "no wait", "too few bytes", "too many bytes"],
)
def test_spoiled_code(gemms, arch, old, new, fault):
    checker, compiled = gemms[arch]
    spoiled = mutants.changed(compiled, 0, re.search(old, compiled.files[0]["ptx"].decode()), new)
    assert re.search(fault, checker.check(spoiled).fault)


@pytest.mark.parametrize(
    ("name", "harmless"),
    [("gemm-sm80", {}), ("gemm-sm90", {"fence.mbarrier_init": 1}), ("softmax-sm80", {}), ("norm-sm90", {})],
)
@pytest.mark.long(but="gemm-sm80")
def test_each_barrier_wait_and_fence_is_missed(name, harmless):
    """A barrier follows the one fence, and is enough. `python tests/support/mutants.py` takes the other kernels too."""
    outcomes = list(mutants.outcomes(name))
    left = Counter(".".join(text.split(".")[:2]) for text, _, _, outcome in outcomes if outcome != "caught")
    assert len(outcomes) > 1 and left == harmless


@pytest.mark.parametrize(
    "selection",
    [
        "attention --only dtype=bf16,head_dim=128,mask=causal,softcap=false,"
        "paged_kv=rows,append_kv=true,split=true,pack_gqa=true",
        "attention_backward --only dtype=bf16,head_dim=128,mask=causal,softcap=false,varlen=true,"
        "deterministic=turns,v_head_dim=false,dropout=false",
        f"mamba_chunk_scan --only {mutants.VARIANTS['scan-sm90'][2].replace('false', 'true')}",
    ],
    ids=["a cache", "backward", "scan"],
)
@pytest.mark.long
def test_shipped_kernels_supply_their_tables(selection):
    status, out, _ = command(f"check {selection} --arch 90 -j 1")
    assert status == 0 and "1 variant\n" in out, out
