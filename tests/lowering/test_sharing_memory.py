"""Where shared memory is short, a producer's buffers and TMA's staging share their bytes with tiles that are dead."""

from typing import Annotated

import pytest
import torch
from bundles.building import command
from watching_races import races_are_faults  # noqa: F401

import turnout as tn
from turnout._kernel import definition_of
from turnout.dsl.arch import Branch
from turnout.lowering.pipeline import lower

pytestmark = pytest.mark.usefixtures("races_are_faults")

LATENT, ROTARY = 512, 64


def lowered(kernel, branch=Branch.sm90, **axes):
    (launch,) = lower(definition_of(kernel).trace(branch, axes))
    return launch


def sharing(launch):
    """The names of the pairs of buffers that share bytes, of which one is asynchronous."""
    pairs = [(a, b) for a in launch.buffers for b in launch.buffers if a is not b and a.asynchronous and a.overlaps(b)]
    return {frozenset((a.name, b.name)) for a, b in pairs}


def gates(launch):
    return [pipeline.name for pipeline in launch.pipelines if pipeline.name.endswith("_room")]


def latent_attention(
    q: Annotated[tn.In, tn.f16, "batch", 64, LATENT + ROTARY],
    cache: Annotated[tn.In, tn.f16, "batch", "keys", LATENT + ROTARY],
    out: Annotated[tn.Out, tn.f16, "batch", 64, LATENT],
    scale: tn.f32 = 0.05,
):
    """Decoding with multi-head latent attention: 64 heads share one cache, whose rows are both keys and values."""
    keys = cache.shape[1]
    for (b,) in tn.tiles(q.shape[0]):
        q_latent, q_rotary = tn.load(q[b, :, :LATENT], name="q"), tn.load(q[b, :, LATENT:], name="q")
        latents, rotaries = cache[b, :, :LATENT].tiled(64, LATENT), cache[b, :, LATENT:].tiled(64, ROTARY)
        acc, peak, total = tn.var(tn.zeros((64, LATENT))), tn.var(tn.full((64, 1), -1e30)), tn.var(tn.zeros((64, 1)))
        for j in tn.loop(latents.shape[0]):
            latent, rotary = tn.load(latents[j, 0]), tn.load(rotaries[j, 0])
            scores = q_latent @ latent.T + q_rotary @ rotary.T
            scores = tn.where(j * 64 + tn.indices((64, 64))[1] < keys, scores * scale, -1e30)
            new_peak = tn.maximum(peak, scores.max(axis=1))
            weights, factor = tn.exp(scores - new_peak), tn.exp(peak - new_peak)
            total.set(total * factor + weights.sum(axis=1))
            peak.set(new_peak)
            acc *= factor
            acc += tn.shared(weights.to(tn.f16), name="weights") @ latent
        tn.store(out[b], (acc / total).to(tn.f16))


def mla_schedule(**changes):
    return tn.Schedule(warps=(4, 2), depth={"q": 1, "cache": 2}, **changes)


mla = tn.kernel(schedule=mla_schedule())(latent_attention)
persistent_mla = tn.kernel(schedule=mla_schedule(persistent=True))(latent_attention)
balanced_mla = tn.kernel(schedule=mla_schedule(persistent=True, balance=True))(latent_attention)


@pytest.mark.parametrize(("kernel", "stops"), [(mla, []), (persistent_mla, ["cache_room"])], ids=["once", "persistent"])
def test_mla_s_output_leaves_through_its_cache_s_slots(kernel, stops):
    launch = lowered(kernel)
    assert (sharing(launch), gates(launch)) == ({frozenset(("out_staging", "cache"))}, stops)


def test_mla_against_torch():
    """Each of the simulator's two blocks takes several items."""
    q, cache = torch.randn(4, 64, LATENT + ROTARY).half(), torch.randn(4, 150, LATENT + ROTARY).half()
    out = torch.full((4, 64, LATENT), torch.nan).half()
    persistent_mla(q, cache, out)
    weights = (q.float() @ cache.float().mT * 0.05).softmax(-1)
    torch.testing.assert_close(out.float(), weights @ cache[..., :LATENT].float(), atol=3e-3, rtol=3e-3)


@pytest.mark.long
@pytest.mark.parametrize("name", ["mla", "persistent_mla", "balanced_mla"])
def test_mla_passes_the_check(name):
    status, out, err = command(f"check {__file__}:{name} --arch sm90")
    assert status == 0, out + err


Matrix = Annotated[tn.In, tn.f16, "m", "k"]
Weights = Annotated[tn.In, tn.f16, 16, "k"]
Halves = Annotated[tn.Out, tn.f16, "m", 16]


def product(rows, weights, i):
    acc = tn.var(tn.zeros((64, 16)))
    for j in tn.loop(tn.cdiv(rows.shape[1], 64)):
        acc += tn.load(rows.tiled(64, 64)[i, j]) @ tn.load(weights.tiled(16, 64)[0, j]).T
    return acc


def difference(a: Matrix, b: Matrix, w: Weights, out: Halves, *, backward: bool = False):
    for (i,) in tn.tiles(tn.cdiv(a.shape[0], 64)):
        first = product(a, w, i)
        second = product(b[b.shape[0] - 1 - i * 64 - tn.indices(64)[0]], w, 0) if backward else product(b, w, i)
        tn.store(out.tiled(64, 16)[i, 0], (first - second).to(tn.f16))


def small_integers(*shape):
    return torch.randint(-2, 3, shape).half()


@pytest.mark.parametrize(
    ("capability", "backward", "persistent"),
    [
        (90, False, True),
        pytest.param(90, True, True, marks=pytest.mark.long),
        pytest.param(90, False, False, marks=pytest.mark.long),
        pytest.param(120, True, False, marks=pytest.mark.long),
    ],
)
def test_one_loop_s_slots_serve_the_next(monkeypatch, capability, backward, persistent):
    """A gather is copied by all the producer's threads. With k = 0, neither side waits for any tile."""
    monkeypatch.setenv("TURNOUT_ARCH", str(capability))
    schedule = tn.Schedule(depth=16 if capability == 90 else 8, persistent=persistent)
    kernel = tn.kernel(schedule=schedule)(difference)
    launch = lowered(kernel, Branch(capability), backward=backward)
    assert frozenset("ab") in sharing(launch)
    assert len(gates(launch)) == 1 + persistent
    for k in (0, 64, 200):
        a, b, w, out = small_integers(400, k), small_integers(400, k), small_integers(16, k), torch.ones(400, 16).half()
        kernel(a, b, w, out, backward=backward)
        assert torch.equal(out.float(), (a - (b.flip(0) if backward else b)).float() @ w.float().T)


def turned_first(x: Annotated[tn.In, tn.f32, "items", 128, 128], a: Matrix, w: Weights, out: Halves):
    for (i,) in tn.tiles(tn.cdiv(a.shape[0], 64)):
        tile = tn.load(x[i])
        peak = (tn.shared(tile, "turned").T - tile).max()
        tn.store(out.tiled(64, 16)[i, 0], (product(a, w, i) + peak).to(tn.f16))


@pytest.mark.long
def test_a_producer_waits_until_the_compute_warps_have_left_its_slots():
    kernel = tn.kernel(schedule=tn.Schedule(depth=8, resident=2, persistent=True))(turned_first)
    assert frozenset(("turned", "a")) in sharing(lowered(kernel))
    x, a, w = small_integers(5, 128, 128).float(), small_integers(320, 128), small_integers(16, 128)
    x[:, 0, 1] = 10 + torch.arange(5)
    out = torch.ones(320, 16).half()
    kernel(x, a, w, out)
    peaks = (x.mT - x).amax((1, 2)).repeat_interleave(64)
    assert torch.equal(out.float(), a.float() @ w.float().T + peaks[:, None])


def every_step(a: Matrix, w: Annotated[tn.In, tn.f16, 64, "k"], out: Annotated[tn.Out, tn.f16, "m", "k"]):
    for (i,) in tn.tiles(tn.cdiv(a.shape[0], 64)):
        for j in tn.loop(tn.cdiv(a.shape[1], 64)):
            step = tn.load(a.tiled(64, 64)[i, j]) @ tn.load(w.tiled(64, 64)[0, j]).T
            tn.store(out.tiled(64, 64)[i, j], step.to(tn.f16))


def test_a_store_with_no_room_and_nothing_dead_goes_straight_from_registers():
    roomy, full = (tn.kernel(schedule=tn.Schedule(depth=depth))(every_step) for depth in (13, 14))
    assert [buffer.name for buffer in lowered(roomy).buffers] == ["a", "w", "out_staging"]
    assert [buffer.name for buffer in lowered(full).buffers] == ["a", "w"]
    a, w, out = small_integers(64, 128), small_integers(64, 128), torch.ones(64, 128).half()
    full(a, w, out)
    assert torch.equal(
        out.float(), torch.einsum("msk,nsk->msn", a.view(64, 2, 64).float(), w.view(64, 2, 64).float()).flatten(1)
    )


def test_a_refusal_counts_only_what_cannot_be_given_up():
    with pytest.raises(tn.KernelError, match=r"needs 246,000 bytes of shared memory \(a 15 x 8,192, w 15 x 8,192\)"):
        lowered(tn.kernel(schedule=tn.Schedule(depth=15))(every_step))
