"""Runs checks on two gloo processes and then on four: `python on_each_rank.py FOLDER SUITE`.

Each rank writes the outcome of each check into FOLDER. The ranks are forked, so that torch is imported only once.
"""

import datetime
import json
import multiprocessing
import runpy
import sys
import traceback
from functools import partial
from pathlib import Path

import pytest
import torch
from checkout import ROOT
from oracles import exact_attention, relative_error
from problems.gradients import check_against, plain_attention, randn
from torch import distributed
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

import turnout as tn
from turnout import ops

PATIENCE = datetime.timedelta(minutes=5)  # A rank that waits for one that has failed gives up after this.


def over_the_ring(q, k, v, group=None, **options):
    """The output and the log-sum-exp of the whole sequence. Every rank gets the whole gradients too."""
    shards = [ops.shard_sequence(x, group=group) for x in (q, k, v)]
    for x in (q, k, v):
        if x.requires_grad:
            x.register_hook(partial(summed, group=group))
    out, lse = ops.context_parallel_attention(*shards, group=group, return_attn_probs=True, **options)
    return ops.unshard_sequence(out, group=group), ops.unshard_sequence(lse, dim=2, group=group)


def summed(gradient, group):
    """Each rank has zeros but for its own tokens, so the sum rounds nothing."""
    total = gradient.float().contiguous()
    distributed.all_reduce(total, group=group)
    return total.to(gradient.dtype)


def compare(queries=48, keys=48, sizes=(16, 16), dtype=torch.bfloat16, group=None, **options):
    """Both passes against float64, with two query heads that share their keys."""
    d, dv = sizes
    shapes = (1, queries, 2, d), (1, keys, 1, d), (1, keys, 1, dv), (1, queries, 2, dv), (1, 2, queries)
    *inputs, pull, lse_pull = randn(*shapes, dtype=dtype)
    ours, plain = partial(over_the_ring, group=group, **options), partial(plain_attention, **options)
    out, lse = ours(*inputs)
    want, want_lse = plain(*(x.double() for x in inputs))
    assert relative_error(out, want) <= 2 * relative_error(plain(*inputs)[0], want)
    torch.testing.assert_close(lse.double(), want_lse, atol=1e-4, rtol=1e-5)
    check_against(ours, plain, inputs, [pull, lse_pull])


def causal():
    compare(causal=True)


def more_keys_than_queries():
    compare(queries=24, keys=56)


def values_with_a_head_size_of_their_own():
    compare(causal=True, sizes=(192, 128))


def a_scale_and_a_cap():
    compare(dtype=torch.float16, causal=True, softmax_scale=0.7, softcap=2.0, deterministic=True)


def groups_of_one_and_of_three():
    """A rank's number in its group is not its number in the world."""
    own, _ = distributed.new_subgroups_by_enumeration([[1], [0, 2, 3]], timeout=PATIENCE)
    compare(causal=True, group=own)


def one_token_and_none():
    ranks, rank = distributed.get_world_size(), distributed.get_rank()
    q, k, v = (x.requires_grad_() for x in randn(*[(1, ranks, 1, 16)] * 3, dtype=torch.bfloat16))
    out = ops.context_parallel_attention(*(x[:, rank : rank + 1] for x in (q, k, v)))
    assert relative_error(out, exact_attention(q, k, v)[0][:, rank : rank + 1]) < 1e-2
    out.sum().backward()
    assert relative_error(v.grad[:, rank], torch.autograd.grad(exact_attention(q, k, v)[0].sum(), v)[0][:, rank]) < 1e-2
    out, lse = ops.context_parallel_attention(q, k[:, :0], v[:, :0], return_attn_probs=True)
    assert not out.any() and lse.isneginf().all()
    assert not torch.autograd.grad(out.sum(), q)[0].any()


def each_transfer_starts_before_the_step_that_hides_it():
    ranks = distributed.get_world_size()
    q, k, v = (x.requires_grad_() for x in randn(*[(1, 4, 1, 16)] * 3, dtype=torch.bfloat16))
    names = {"batch_isend_irecv": "start", "_attend": "compute", "_differentiate": "compute", "wait": "wait"}
    events = []

    def note(frame, *_):
        """Python calls this as each function starts."""
        name = frame.f_code.co_name
        if name in names and (name != "wait" or frame.f_locals["self"].requests):
            events.append(names[name])

    sys.settrace(note)
    try:
        out = ops.context_parallel_attention(q, k, v, causal=True, compare_ranks=False)
        forward, events[:] = events[:], []
        out.sum().backward()
    finally:
        sys.settrace(None)
    hidden = ["start", "compute", "wait"]
    assert forward == hidden * (ranks - 1) + ["compute"]
    # With two ranks, the middle step has nothing to send: the other rank has its own keys.
    assert events == ([*hidden, "compute", *hidden] if ranks == 2 else hidden * (ranks + 1))


def a_mistake_on_one_rank_raises_on_all():
    """They can all go on afterwards, as the checks that follow show."""
    is_odd_one = distributed.get_rank() == 1
    x = torch.zeros(1, 8, 1, 16, dtype=torch.bfloat16)
    mistakes = [
        ({"k": x[:, :4], "v": x[:, :4]}, r"agree in the shape of k, but rank 0 has \(1, 8, 1, 16\) and rank 1"),
        ({"causal": True}, "agree in causal"),
        ({"q": x.clone().requires_grad_()}, "agree in whether the call needs a gradient"),
        ({"q": x.float()}, "float32"),
        ({"q": None}, "q must be a dense torch tensor"),
        ({"softcap": "high"}, "softcap must be a number"),
    ]
    for mistake, message in mistakes:
        with pytest.raises(tn.Error, match=message):
            ops.context_parallel_attention(**{"q": x, "k": x, "v": x} | (mistake if is_odd_one else {}))
    with pytest.raises(tn.Error, match="a shard is two equal chunks"):
        ops.context_parallel_attention(x[:, :3], x[:, :3], x[:, :3], causal=True)
    with pytest.raises(tn.Error, match="pad it"):
        ops.shard_sequence(x[:, :7])


def under_checkpointing_and_compiled():
    inputs = [
        x.requires_grad_() for x in randn(*[(1, 8, 1, 16)] * 3, dtype=torch.bfloat16, seed=distributed.get_rank())
    ]

    def layer(q, k, v):
        return ops.context_parallel_attention(2 * q, k, v, causal=True, deterministic=True).square().sum()

    want = torch.autograd.grad(layer(*inputs), inputs)
    checkpointed = partial(torch.utils.checkpoint.checkpoint, layer, use_reentrant=False)
    for wrapped in (checkpointed, torch.compile(layer, backend="eager")):
        torch.testing.assert_close(torch.autograd.grad(wrapped(*inputs), inputs), want, atol=0, rtol=0)


def dtensors():
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    cases = [(Shard(0), 2, True), (Shard(2), 2, True), (Shard(2), 3, False), (Shard(1), 2, False)]
    for placed, kv_heads, stays in cases:
        whole = [torch.randn(2, 10, heads, 16).half().requires_grad_() for heads in (6, kv_heads, kv_heads)]
        parts = [distribute_tensor(x.detach(), mesh, [placed]).requires_grad_() for x in whole]
        got, want = (ops.flash_attn_func(*inputs, causal=True) for inputs in (parts, whole))
        assert (got.placements == (placed,)) == stays, (placed, kv_heads, got.placements)
        for out in (got.redistribute(mesh, [Replicate()]).to_local(), want):
            out.square().sum().backward()
        torch.testing.assert_close(
            [x.full_tensor() for x in (got, *(x.grad for x in parts))], [want, *(x.grad for x in whole)]
        )
    with pytest.raises(tn.Error, match=r"q is a DTensor; pass this rank's own part, q\.to_local\(\)"):
        ops.context_parallel_attention(*parts)


def the_example():
    runpy.run_path(str(ROOT / "examples/context_parallel.py"))["main"](torch.device("cpu"))


# Each suite has its checks by the number of ranks.
SUITES = {
    "quick": {
        2: [a_mistake_on_one_rank_raises_on_all, causal, each_transfer_starts_before_the_step_that_hides_it, dtensors],
        4: [a_mistake_on_one_rank_raises_on_all, causal],
    },
    "long": {
        2: [
            more_keys_than_queries,
            one_token_and_none,
            values_with_a_head_size_of_their_own,
            a_scale_and_a_cap,
            under_checkpointing_and_compiled,
            the_example,
        ],
        4: [more_keys_than_queries, each_transfer_starts_before_the_step_that_hides_it, groups_of_one_and_of_three],
    },
    "simulated": {2: [causal]},
}


def run_rank(rank, ranks, checks, folder):
    store = f"file://{folder}/meeting-of-{ranks}"
    distributed.init_process_group("gloo", store, rank=rank, world_size=ranks, timeout=PATIENCE)
    outcomes = {}
    for check in checks:
        try:
            check()
            outcomes[check.__name__] = "passed"
        except (Exception, pytest.fail.Exception):
            outcomes[check.__name__] = traceback.format_exc()
    Path(folder, f"{rank}-of-{ranks}.json").write_text(json.dumps(outcomes))
    distributed.destroy_process_group()


def main(folder, suite):
    torch.set_num_threads(1)  # A forked process cannot use its parent's threads.
    # The ranks inherit what these calls trace or compile.
    inputs = [x.requires_grad_() for x in randn(*[(1, 8, heads, 16) for heads in (2, 1, 1)], dtype=torch.bfloat16)]
    for is_causal in (False, True):
        ops.flash_attn_func(*inputs, causal=is_causal).sum().backward()
    fork = multiprocessing.get_context("fork")
    for ranks, checks in SUITES[suite].items():
        processes = [fork.Process(target=run_rank, args=(rank, ranks, checks, folder)) for rank in range(ranks)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        assert [process.exitcode for process in processes] == [0] * ranks


if __name__ == "__main__":
    main(*sys.argv[1:])
