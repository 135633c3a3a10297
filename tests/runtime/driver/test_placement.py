"""Where work goes: the tensor's card, the current stream there, and a tile counter that no other launch is using."""

import ctypes
import math
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from driver import model
from driver.calls import attend, attention_inputs, check_attention, check_matmul, randn
from oracles import assert_attention

import turnout as tn
from turnout.runtime import cuda
from turnout.runtime.bundle import Bundle


@pytest.fixture
def counters(bundle):
    """The address of the tile counter in each of a driver's launches."""
    (launch,) = Bundle(bundle).kernels["attention"].variants[0].launches
    position = [parameter["kind"] for parameter in launch.parameters].index("workspace")
    return lambda driver: [int.from_bytes(launch.parameters[position], "little") for launch in driver.launches]


def is_zero(counter):
    return ctypes.c_uint32.from_address(counter).value == 0


def test_each_card_runs_its_own_tensors_and_the_threads_context_is_restored(cards):
    driver = cards(90, 86)
    for device in ("cuda:1", "cuda:0", "cuda:1"):
        check_matmul(device=device)
        assert driver.contexts.stack == [driver.cards[0]]
    ran = [(launch.module.card.index, launch.module.target) for launch in driver.launches]
    assert ran == [(1, "sm_86"), (0, "sm_90a"), (1, "sm_86")]


def test_tensors_on_two_cards_are_refused(cards, bundle):
    cards(90, 90)
    with pytest.raises(tn.Error, match="a on cuda:0, b on cuda:1, c on cuda:0"):
        tn.open_bundle(bundle)["gemm"](randn(8, 8), randn(8, 8, device="cuda:1"), randn(8, 8))


def test_a_launch_goes_to_the_current_stream_of_the_tensors_card(cards):
    driver = cards(90, 90)
    first, second = torch.cuda.Stream(0), torch.cuda.Stream(1)
    with torch.cuda.stream(first):
        check_attention("cuda:0")
        check_attention("cuda:1")
        with torch.cuda.stream(second):
            check_attention("cuda:1")
    check_attention("cuda:0")
    assert [launch.stream for launch in driver.launches] == [first.cuda_stream, 0, second.cuda_stream, 0]


def test_a_thread_with_no_context_can_launch_and_is_left_with_none(cards):
    driver = cards(90)

    def work():
        with torch.cuda.stream(torch.cuda.Stream()):
            check_attention()
        return driver.contexts.stack

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(work).result() == []


def test_each_stream_keeps_a_tile_counter_of_its_own(cards, counters):
    driver = cards(90)
    inputs, streams = attention_inputs(), [torch.cuda.Stream(), torch.cuda.Stream()]
    results = []
    for _ in range(2):
        results.append(attend(*inputs))
        for stream in streams:
            with torch.cuda.stream(stream):
                results.append(attend(*inputs))
    for result in results:
        assert_attention(*result, *inputs, causal=True)
    first, second = counters(driver)[:3], counters(driver)[3:]
    assert first == second and len(set(first)) == 3 and all(map(is_zero, first))


def test_a_new_stream_with_an_old_handle_gets_a_new_counter(cards, counters):
    driver = cards(90)
    with torch.cuda.stream(side := torch.cuda.Stream()):
        check_attention()
        driver.objects[side.cuda_stream] = model.Stream(driver.cards[0])
        check_attention()
    assert len(set(counters(driver))) == 2


def test_streams_past_a_limit_keep_no_memory(cards, monkeypatch):
    driver = cards(90)
    monkeypatch.setattr(cuda, "KEPT_WORKSPACES", 1)
    for _ in range(3):
        with torch.cuda.stream(torch.cuda.Stream()):
            check_attention()
    assert len(driver.allocations) == 1


def test_a_stream_gets_its_counter_while_another_is_being_captured(cards):
    driver = cards(90)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), torch.cuda.stream(torch.cuda.Stream()):
        check_attention()
    assert driver.contexts.capture_mode == 0


def test_graphs_replay_on_new_values_and_share_no_counter_with_the_stream_that_captured_them(cards, counters):
    driver = cards(90)
    inputs, side = attention_inputs(), torch.cuda.Stream()
    graphs, results = [torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()], []
    for graph in graphs:  # The first is captured before any other use of the stream, and the second after.
        with torch.cuda.graph(graph, stream=side):
            results.append(attend(*inputs))
        with torch.cuda.stream(side):
            assert_attention(*attend(*inputs), *inputs, causal=True)
    first, _, second, last = counters(driver)
    assert len({first, second, last}) == 3
    for graph, result in [*zip(graphs, results)] * 2:
        for tensor in inputs:
            tensor.normal_()
        result[0].fill_(math.nan)
        graph.replay()
        assert_attention(*result, *inputs, causal=True)
    assert is_zero(first) and is_zero(second)


class OfAnotherLibrary:
    def __init__(self, tensor, streams):
        self.tensor, self.streams = tensor, streams

    def __dlpack_device__(self):
        return 2, self.tensor.device.index

    def __dlpack__(self, stream, max_version):
        self.streams.append(stream)
        return torch.utils.dlpack.to_dlpack(self.tensor)


def test_dlpack_tensors_take_the_default_stream_and_the_drivers_memory_where_torch_has_no_card(cards, bundle):
    driver, streams = cards(86, 90), []
    q, k, v = attention_inputs("cuda:1")
    out, lse = torch.empty_like(q), torch.empty((1, 3, 20), device="cuda:1")
    arguments = [*(OfAnotherLibrary(x, streams) for x in (q, k, v, out, lse)), 64**-0.5]
    with mock.patch.object(torch.cuda, "is_initialized", lambda: False):
        for _ in range(2):
            tn.open_bundle(bundle)["attention"](*arguments, right=0)
    assert_attention(out, lse, q, k, v, causal=True)
    assert (set(streams), len(driver.allocations), driver.launches[-1].module.card.index) == ({1}, 1, 1)
    with torch.cuda.stream(side := torch.cuda.Stream(1)):
        tn.open_bundle(bundle)["attention"](*arguments, right=0)
    assert streams[-1] == driver.launches[-1].stream == side.cuda_stream
