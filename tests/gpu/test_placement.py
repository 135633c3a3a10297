"""Streams, threads, graphs and devices."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from on_card.inputs import DEVICE, attention_inputs, randn
from oracles import TOLERANCE, assert_attention, exact_matmul, relative_error

import turnout as tn
from turnout import ops
from turnout._kernel import definition_of
from turnout.kernels.gemm import gemm
from turnout.kernels.gemm.schedules import schedule

pytestmark = [pytest.mark.gpu, pytest.mark.quick]
DELAY = 100_000_000  # cycles: long enough for the host to queue all that follows


class Matmul:
    def __init__(self, size, device):
        m, n, k = size((2056, 4104, 328), (40, 24, 72))
        self.inputs = [randn(m, k, device=device), randn(n, k, device=device).T]

    def run(self):
        return (ops.matmul(*self.inputs),)

    def check(self, c):
        assert relative_error(c, exact_matmul(*self.inputs)) < TOLERANCE[c.dtype]


class Attention:
    def __init__(self, size, device):
        self.inputs = attention_inputs(*size((2, 1100, 1100, 16, 4), (1, 20, 30, 3, 1)), 128, device=device)

    def run(self):
        return ops.flash_attn_func(*self.inputs, causal=True, return_attn_probs=True)

    def check(self, out, lse):
        assert_attention(out, lse, *self.inputs, causal=True)


@pytest.fixture(params=[Matmul, Attention], ids=["matmul", "attention"])
def make_job(request, size):
    def make(device=DEVICE):
        job = request.param(size, device)
        job.run()  # Loading a module waits for the card, which would hide a launch on the wrong stream.
        refill(job)
        torch.cuda.synchronize(device)
        return job

    return make


def refill(job):
    for tensor in job.inputs:
        tensor.normal_()


def test_a_launch_waits_its_turn_on_a_side_stream(make_job):
    job, side = make_job(), torch.cuda.Stream()
    with torch.cuda.stream(side):
        job.run()  # A stream's first allocations can wait for the card too.
        torch.cuda._sleep(DELAY)
        refill(job)
        result = job.run()
    torch.cuda.synchronize()
    job.check(*result)


def test_streams_run_at_once(make_job, size):
    jobs = [(make_job(), torch.cuda.Stream()) for _ in range(3)]
    results = []
    for turn in range(size(8, 2)):
        for job, stream in jobs:
            with torch.cuda.stream(stream):
                torch.cuda._sleep(DELAY if turn == 0 else 0)
                results.append((job, job.run()))
    torch.cuda.synchronize()
    for job, result in results:
        job.check(*result)


def test_a_new_thread(make_job):
    job = make_job()
    with ThreadPoolExecutor(1) as pool:
        job.check(*pool.submit(job.run).result())


def test_a_second_device(make_job):
    if torch.cuda.device_count() < 2:
        pytest.skip("there is one card")
    first, second = map(torch.cuda.get_device_properties, (0, 1))
    if (first.major, first.minor) != (second.major, second.minor):
        pytest.skip("the second card runs other branches")
    job = make_job("cuda:1")
    result = job.run()
    assert torch.cuda.current_device() == 0 and result[0].device == torch.device("cuda:1")
    job.check(*result)
    job.inputs[0] = randn(*job.inputs[0].shape)
    with pytest.raises(tn.Error, match="must be on one device"):
        job.run()


def test_a_graph_replays_on_new_values(make_job):
    job, graph = make_job(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = job.run()
    for _ in range(3):
        refill(job)
        for tensor in result:
            tensor.fill_(math.nan)
        graph.replay()
        job.check(*result)


def test_a_kernel_loads_during_a_capture():
    unloaded = tn.kernel(schedule=schedule)(definition_of(gemm).function)
    a, b, c, graph = randn(40, 72), randn(24, 72), randn(40, 24), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        unloaded(a, b, c)
    c.fill_(math.nan)
    graph.replay()
    assert relative_error(c, exact_matmul(a, b.T)) < TOLERANCE[c.dtype]
