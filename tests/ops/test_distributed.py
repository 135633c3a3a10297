"""Attention across two and four processes, on the CPU. The checks themselves are in `on_each_rank.py`."""

import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import on_each_rank
import pytest
import torch

import turnout as tn
from turnout import ops
from turnout.ops.distributed.zigzag import block_over, shard_of, whole_of


@functools.cache
def outcomes(suite):
    """By the number of ranks, each rank's outcome of each check. One run serves all the tests of a suite."""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    if suite != "simulated":
        environment["TURNOUT_BACKEND"] = "reference"
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, on_each_rank.__file__, folder, suite]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return {
            ranks: [json.loads(Path(folder, f"{rank}-of-{ranks}.json").read_text()) for rank in range(ranks)]
            for ranks in on_each_rank.SUITES[suite]
        }


@pytest.mark.parametrize(
    ("suite", "ranks", "name"),
    [
        pytest.param(suite, ranks, check.__name__, marks=() if suite == "quick" else pytest.mark.long)
        for suite, by_ranks in on_each_rank.SUITES.items()
        for ranks, checks in by_ranks.items()
        for check in checks
    ],
)
def test_on_each_rank(suite, ranks, name):
    for outcome in outcomes(suite)[ranks]:
        assert outcome[name] == "passed", outcome[name]


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 8])
def test_the_blocks_cover_the_causal_mask_once_and_are_equal_in_each_step(ranks):
    tokens = 6 * ranks
    shards = [shard_of(torch.arange(tokens), 0, rank=rank, ranks=ranks) for rank in range(ranks)]
    assert torch.equal(whole_of(shards, 0), torch.arange(tokens))
    covered = torch.zeros(tokens, tokens)
    for step in range(ranks):
        scores = set()
        for rank in range(ranks):
            owner = (rank - step) % ranks
            block = block_over(owner, rank=rank, queries=6, causal=True)
            queries, keys = shards[rank][block.queries], shards[owner][block.keys]
            computed = torch.ones(len(queries), len(keys))
            computed = computed.tril() if block.causal else computed
            covered[queries[:, None], keys] += computed
            scores.add(int(computed.sum()))
        assert len(scores) == 1
    assert torch.equal(covered, torch.ones(tokens, tokens).tril())


def test_a_process_group_is_needed():
    q = torch.zeros(1, 4, 1, 16, dtype=torch.float16)
    with pytest.raises(tn.Error, match=r"call torch\.distributed\.init_process_group first"):
        ops.context_parallel_attention(q, q, q)
