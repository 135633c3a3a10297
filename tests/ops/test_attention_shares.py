"""The grid of attention's backward pass: its shares, its order, and the turns that make it deterministic."""

import itertools
from functools import partial

import pytest
import torch
from oracles import relative_error
from problems.gradients import gradients, plain_attention, randn

import turnout as tn
from turnout.kernels.attention.backward import attention_backward
from turnout.ops.attention.working_memory import working_memory
from turnout.providers.host import simulated
from turnout.sim import Simulator

MASKS = {
    "none": ({}, {}),
    "causal": ({"right": 0}, {"causal": True}),
    "window": ({"left": 70, "right": 9}, {"window_size": (70, 9)}),
    "chunks": ({"chunk": 150}, {"attention_chunk": 150}),
}


class Problem:
    """Working memory starts as junk, as it would on a card."""

    def __init__(self, mask, batch=2, heads=(4, 2), lengths=(330, 400), d=16):
        self.window, options = MASKS[mask]
        q_shape, k_shape = ((batch, length, count, d) for length, count in zip(lengths, heads))
        *self.inputs, self.dout = randn(q_shape, k_shape, k_shape, q_shape, dtype=torch.bfloat16)
        plain = partial(plain_attention, **options)
        out, lse = plain(*(x.double() for x in self.inputs))
        self.saved = out.to(torch.bfloat16).contiguous(), lse.float()
        self.exact = gradients(plain, self.inputs, [self.dout], torch.float64)

    def run(self, shares=1, takes_turns=False, **changes):
        q, k, _ = self.inputs
        self.memory = working_memory(q, k, changes.get("cu_q"), deterministic=takes_turns)
        self.memory |= {name: torch.empty(shares, *k.shape) for name in ("dk_parts", "dv_parts")}
        for tensor in filter(torch.is_tensor, self.memory.values()):
            tensor.fill_(-7)
        found = [torch.empty_like(x) for x in self.inputs]
        keywords = self.memory | self.window | {"query_shares": 1, "scale": q.shape[-1] ** -0.5} | changes
        attention_backward(*self.inputs, *self.saved, self.dout, *found, **keywords)
        return found

    def check(self, found):
        assert max(map(relative_error, found, self.exact)) < 0.01


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.long(but="causal")
def test_every_grid_gives_the_same_gradients(reference, mask):
    problem = Problem(mask, lengths=(200, 270))
    problem.check(problem.run(interleave=3))
    problem.check(problem.run(shares=2, interleave=3, takes_turns=True))
    problem.check(problem.run(shares=3, query_shares=3, interleave=1))
    problem.check(problem.run(shares=4, query_shares=2, interleave=99, takes_turns=True))
    problem.check(problem.run(shares=4, query_shares=2, interleave=2, dq_sum=None))


@pytest.mark.parametrize("d", [128, pytest.param(256, marks=pytest.mark.long)])
@pytest.mark.long(but="^(?!80)")
def test_with_no_memory_for_dq_a_second_walk_sums_it(arch, d):
    problem = Problem("causal", batch=1, heads=(2, 1), lengths=(100, 140), d=d)
    problem.check(problem.run(shares=2, dq_sum=None))


def test_a_counter_ends_one_past_the_last_tile_of_keys_that_sees_its_block(reference):
    """Block b of 64 queries sees the keys from 64 b to 64 b + 142, in tiles of 128."""
    problem = Problem("window", batch=1, heads=(1, 1), d=128)
    problem.run(takes_turns=True)
    assert problem.memory["turns"][0, 0, :7].tolist() == [2, 2, 3, 3, 4, 4, 0]


def test_no_wrong_table_leaves_an_item_waiting(reference):
    problem = Problem("none", batch=1, heads=(1, 1), lengths=(40, 700))
    cu_q = torch.tensor([0, 10, 20, 40], dtype=torch.int32)
    for middle in itertools.permutations((-5, 130, 600, 900), 2):
        cu_k = torch.tensor([0, *middle, 700], dtype=torch.int32)
        is_sound = middle == (130, 600)
        assert problem.run(takes_turns=True, cu_q=cu_q, cu_k=cu_k)[0].isnan().all() != is_sound


@pytest.mark.long
def test_turns_give_the_same_bits_whichever_item_is_fastest(monkeypatch):
    """With a seed, the simulator looks for races, and every second launch draws its warps at random."""
    monkeypatch.setattr("turnout.sim.Simulator", partial(Simulator, multiprocessors=4, seed=0))
    simulated.cache_clear()
    problem, sums = Problem("causal", batch=1, heads=(1, 1), lengths=(70, 500), d=128), []
    for _ in range(2):
        problem.check(problem.run(takes_turns=True))
        sums.append(problem.memory["dq_sum"])
    simulated.cache_clear()
    assert torch.equal(*sums)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"shares": 3}, "query_shares times a divisor of the query heads"),
        ({"shares": 2, "query_shares": 4}, "query_shares times a divisor"),
        ({"query_shares": 0}, "query_shares must be from 1 to 32"),
        ({"interleave": 0}, "interleave must be at least 1"),
        ({"shares": 2, "dv_parts": None}, "must be given together"),
        ({"deterministic": "turns"}, "turns needs a counter for every 16"),
        ({"takes_turns": True, "deterministic": False}, "turns would be ignored"),
    ],
)
def test_a_grid_that_cannot_be_is_refused(reference, arguments, message):
    with pytest.raises(tn.ArgumentError, match=message):
        Problem("none", lengths=(8, 8)).run(**arguments)


@pytest.mark.parametrize(
    ("batch", "lengths", "heads", "right", "shares"),
    [
        (8, (2048, 2048), (32, 8), 0, (1, 1)),  # It fills the card as it is.
        (1, (8192, 8192), (16, 16), -1, (1, 1)),
        (1, (2048, 2048), (8, 1), -1, (8, 1)),  # 16 tiles of keys, for 132 multiprocessors
        (1, (4096, 77), (8, 8), -1, (16, 16)),  # Only the queries can be cut.
        (1, (32768, 32768), (32, 8), 0, (4, 1)),  # L2 holds the queries of no more than one head.
    ],
)
def test_shares_are_taken_only_where_they_pay(batch, lengths, heads, right, shares):
    q, k = (torch.empty(batch, length, count, 128, device="meta") for length, count in zip(lengths, heads))
    memory = working_memory(q, k, right=right)
    assert (1 if memory["dk_parts"] is None else len(memory["dk_parts"]), memory["query_shares"]) == shares
