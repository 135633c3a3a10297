"""On the rehearsal's card, calls take the warm path as on a real one. And the kit sees where a card differs."""

import math
from unittest import mock

import pytest
import torch
from driver.calls import attend, attention_inputs
from oracles import assert_attention

from turnout import ops
from turnout.runtime.dispatch import Dispatcher
from turnout.tools.card_kit.comparison import beside_the_simulator


def inputs_of(width):
    """Replays outlive a test's card, so each test has a head size of its own."""
    return [x[..., :width].contiguous() for x in attention_inputs("cpu")]


@pytest.mark.parametrize(("where", "width"), [("default", 8), ("side", 16), ("captured", 24)])
def test_a_call_that_needs_a_tile_counter_is_replayed_on_any_stream(rehearse, where, width):
    driver, inputs, graph = rehearse(90), inputs_of(width), torch.cuda.CUDAGraph()
    places = {"default": torch.no_grad(), "side": torch.cuda.stream(torch.cuda.Stream())}
    with places.get(where) or torch.cuda.graph(graph):
        attend(*inputs), attend(*inputs)
        with mock.patch.object(Dispatcher, "call", autospec=True, side_effect=Dispatcher.call) as dispatched:
            result = attend(*inputs)
    graph.replay()
    assert not dispatched.called and len(driver.launches) == 3
    assert_attention(*result, *inputs, causal=True)


def test_a_card_that_agrees_with_the_simulator_keeps_nothing(rehearse, tmp_path):
    rehearse(90)
    with beside_the_simulator(tmp_path) as calls:
        attend(*inputs_of(32))
    assert calls == [("attention sm90 dtype=bf16 head_dim=64 mask=causal", 1.0, "")]
    assert list(tmp_path.iterdir()) == []


def test_a_card_that_differs_is_reported_with_its_inputs(rehearse, tmp_path):
    driver, (q, k, v) = rehearse(90), inputs_of(40)
    driver.ptx_of = lambda cubin, real=driver.ptx_of: real(cubin).replace("lg2.approx", "sqrt.approx")
    with beside_the_simulator(tmp_path) as calls:
        ops.flash_attn_func(q, k.flip(1)[:, ::2], v[:, ::2], causal=True)
    ((_, equal, difference),) = calls
    assert 0.5 < equal < 1 and difference.startswith("lse[0, 0, ") and "out" not in difference
    kept = torch.load(tmp_path / "call0.pt")
    assert (kept["kernel"], kept["arch"], kept["axes"]["mask"]) == ("attention", "sm90", "causal")
    assert math.isclose(kept["scalars"]["scale"], 40**-0.5, rel_tol=1e-6)
    torch.testing.assert_close(kept["tensors"]["v"], v[:, ::2], rtol=0, atol=0, check_stride=True)
    assert torch.equal(kept["card"]["out"], kept["simulator"]["out"])
    assert not torch.equal(kept["card"]["lse"], kept["simulator"]["lse"])
