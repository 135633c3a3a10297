"""Kernels that are called through exported C give the very bits that they give in Python."""

import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from exported.calling import kernels_in
from on_card.inputs import DEVICE, attention_inputs, randn
from oracles import TOLERANCE, assert_attention, exact_matmul, relative_error

from turnout._kernel import interface_of
from turnout.dsl.arch import Branch
from turnout.kernels.attention import attention
from turnout.kernels.gemm import gemm
from turnout.runtime.branches import runnable_branches
from turnout.runtime.settings import bundle_folders

pytestmark = [pytest.mark.gpu, pytest.mark.quick]


@pytest.fixture(scope="session")
def in_c(card, tmp_path_factory):
    built = (Path(folder).with_name("exported.so") for folder in bundle_folders())
    library = next((path for path in built if path.exists()), None)
    if library is None:  # A kit has it ready. Building it needs the compiler.
        from on_card import exported

        branches = runnable_branches(card.capability, card.shared_limit)
        library = exported.build(tmp_path_factory.mktemp("exported"), branches)
    try:
        return kernels_in(library, map(interface_of, (attention, gemm)))
    except OSError as error:
        pytest.skip(f"the exported library was built for another kind of machine: {error}")


class Matmul:
    kernel, keywords = gemm, (("size", "large"),)

    def __init__(self, size):
        m, n, k = size((2056, 4104, 328), (40, 24, 72))
        self.inputs, self.outputs, self.scalars = [randn(m, k), randn(n, k)], [randn(m, n)], []

    def check(self):
        a, b = self.inputs
        assert relative_error(*self.outputs, exact_matmul(a, b.T)) < TOLERANCE[a.dtype]


class Attention:
    kernel, keywords = attention, (("right", 0), ("pack_gqa", False))

    def __init__(self, size):
        batch, seq_q, seq_k, heads = size((2, 1100, 1300, 16), (1, 20, 30, 3))
        self.inputs, self.scalars = attention_inputs(batch, seq_q, seq_k, heads, 1, 128), [128**-0.5]
        self.outputs = [randn(batch, seq_q, heads, 128), randn(batch, heads, seq_q, dtype=torch.float32)]

    def check(self):
        assert_attention(*self.outputs, *self.inputs, causal=True)


@pytest.fixture(params=[Matmul, Attention], ids=["matmul", "attention"])
def job(request, size, in_c, card, branch):
    """It has `call`, which goes through C on torch's current stream, with a workspace that is not zero."""
    job = request.param(size)
    kernel = in_c[job.kernel.__name__]
    workspace = torch.full((max(kernel.workspace_size(), 16),), 0xFF, dtype=torch.uint8, device=DEVICE)

    def call():
        settings = {"capability": Branch[branch].value, "stream": card.stream()}
        settings |= {"workspace": workspace.data_ptr(), "workspace_bytes": workspace.numel()}
        status = kernel(*job.inputs, *job.outputs, *job.scalars, **dict(job.keywords), settings=settings)
        assert (status.message, status.variant.split()[0]) == ("", branch)

    job.call = call
    return job


def spoil(job):
    for tensor in job.outputs:
        tensor.fill_(math.nan)


def test_a_new_thread_gets_pythons_bits(job):
    job.kernel(*job.inputs, *job.outputs, *job.scalars, **dict(job.keywords))
    wanted = [tensor.clone() for tensor in job.outputs]
    spoil(job)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(job.call).result()
    job.check()
    assert all(map(torch.equal, job.outputs, wanted))


def test_a_graph_replays_on_new_values(job):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        job.call()
    for _ in range(2):
        for tensor in job.inputs:
            tensor.normal_()
        spoil(job)
        graph.replay()
        job.check()
