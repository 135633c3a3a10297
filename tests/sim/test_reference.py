"""The reference kernels against float64, at ragged sizes, with several tiles to a persistent block."""

import pytest
from simulator import reference

from turnout.sim import Simulator
from turnout.sim.loading import batching

GEMMS = ["gemm_cluster1", "gemm_cluster2", "sm80_gemm_128x128w4", "sm80_gemm_128x256w8"]
ATTENTIONS = [
    "attention_d64_causal_192x128tp",
    "attention_d128_full_128x128tsp",
    "attention_d128_causal_128x128tsp",
    "attention_d256_causal_128x64tls",
    "sm80_attention_d64_causal_128x128w4s",
    "sm80_attention_d128_full_128x64w4s",
    "sm80_attention_d128_causal_128x128w8qs",
]


@pytest.mark.parametrize("shape", [(300, 520, 328), (5, 8, 8)], ids=str)
@pytest.mark.parametrize("name", GEMMS)
def test_gemm(name, shape):
    assert reference.gemm(name, *shape) < reference.TOLERANCE


@pytest.mark.parametrize("capability", [86, 89, 90, 120])
def test_sm80_code_runs_on_later_cards(capability):
    assert reference.gemm("sm80_gemm_128x128w4", 70, 72, 80, device=Simulator(capability)) < reference.TOLERANCE


@pytest.mark.parametrize("shape", [(1, 2, 200, 333), (2, 1, 300, 40)], ids=str)
@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention(name, shape):
    assert reference.attention(name, *shape) < reference.TOLERANCE


@pytest.mark.parametrize("shape", [(1, 2, 200, 150), (1, 1, 70, 300)], ids=str)
@pytest.mark.parametrize("name", ["backward_full", "backward_causal"])
def test_backward(name, shape):
    assert reference.backward(name, *shape) < reference.TOLERANCE


@pytest.mark.parametrize("name", ["attention_d128_causal_128x128tsp", "sm80_attention_d128_full_128x64w4s"])
def test_batching_changes_no_bit(name, monkeypatch):
    batched = reference.attention(name, 1, 1, 128, 200)
    monkeypatch.setattr(batching, "_batches", lambda steps: [[step] for step in steps])
    assert reference.attention(name, 1, 1, 128, 200, reference.ptx(name) + "// loaded afresh") == batched < 1
