"""The functions that write an argument: what autograd learns of it, and which memory they refuse."""

import pytest
import torch
from problems.gradients import randn
from problems.operators import TALLY, small

import turnout as tn
from turnout import ops

pytestmark = [
    pytest.mark.usefixtures("reference"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]
CALLS = 4  # The last two are replayed, where a function can be.
LENGTHS = torch.tensor([1], dtype=torch.int32)


def append(kv, new):
    """`kv` is (1, 4, 2, 1, 16), with the keys and the values side by side."""
    q = torch.ones(1, 1, 1, 16, dtype=torch.float16)
    return ops.flash_attn_with_kvcache(q, *kv.unbind(2), new, torch.ones_like(q), cache_seqlens=LENGTHS)


def step(state, x):
    return ops.selective_state_update(state, x, torch.ones(1, 8), -torch.ones(8, 8), torch.ones(1, 8), torch.ones(1, 8))


def tally(total, x):
    return TALLY(x, total, torch.empty(4), to="f32")


def combine(out, parts):
    return ops.flash_attn_combine(parts, torch.zeros(1, 1, 1, 1), out=out)


# Each has the shapes of the tensor that it writes and of one that it reads, and their dtype.
WRITERS = {
    append: ((1, 4, 2, 1, 16), (1, 1, 1, 16), torch.float16),
    step: ((1, 8, 8), (1, 8), torch.float32),
    tally: ((16,), (8, 16), torch.float32),
    combine: ((1, 1, 1, 8), (1, 1, 1, 1, 8), torch.float32),
}
every_writer = pytest.mark.parametrize("write", WRITERS)


def tensors_for(write):
    *shapes, dtype = WRITERS[write]
    return randn(*shapes, dtype=dtype)


@every_writer
def test_a_write_bumps_the_version(write):
    target, source = tensors_for(write)
    weight = torch.ones((), requires_grad=True)
    for _ in range(CALLS):
        reads_target, reads_source = (weight * target).sum(), (weight * source).sum()
        write(target, source)
        reads_source.backward()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            reads_target.backward()


@every_writer
@pytest.mark.parametrize("learned", ["target", "source"])
@pytest.mark.parametrize("compiled", [False, True])
def test_no_gradient_flows_through_what_was_written(write, learned, compiled):
    def model(target, source):
        target = target * 2
        write(target, source)
        write(target, source)
        return target

    given = dict(zip(("target", "source"), tensors_for(write)))
    want = model(**given)
    given[learned].requires_grad_()
    torch.compiler.reset()
    got = (torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model)(**given)
    assert torch.equal(got, want)
    with pytest.raises(tn.Error, match="has no backward pass"):
        (got.sum() + given[learned].sum()).backward()


def test_a_compiled_function_gives_a_history_to_an_input_that_it_writes():
    state, x = tensors_for(step)
    torch.compile(step, fullgraph=True, backend="aot_eager")(state, x.requires_grad_())
    with pytest.raises(tn.Error, match="selective_state_update has no backward pass"):
        (state.sum() + x.sum()).backward()


def test_views_of_one_cache_serve_every_step_of_a_loop_that_leaves_gradients_on():
    kv, new = tensors_for(append)
    k, v = kv.unbind(2)
    new.requires_grad_()
    for filled in range(3):
        ops.flash_attn_with_kvcache(new, k, v, new, new, cache_seqlens=filled)
    assert (kv[:, :3] == new).all()


@pytest.mark.parametrize("learns", [False, True])
def test_a_cache_that_is_only_read_is_left_alone(learns):
    q, cache = randn((1, 1, 1, 16), (1, 4, 1, 16), dtype=torch.float16)
    for _ in range(CALLS):
        ops.flash_attn_with_kvcache(q.requires_grad_(learns), cache, cache, cache_seqlens=LENGTHS)
    assert (cache._version, cache.requires_grad) == (0, False)


def test_a_parameter_can_be_set_from_constants_only():
    total, x = torch.nn.Parameter(torch.zeros(16)), small(8, 16, dtype=torch.float32)
    tally(total, x)
    assert total.is_leaf and torch.equal(total, x.sum(0))
    with pytest.raises(RuntimeError, match="a leaf Variable that requires grad has been used in an in-place"):
        tally(total, x.requires_grad_())


@every_writer
def test_an_input_inside_what_is_written_is_refused_also_in_a_replay(write):
    target, source = tensors_for(write)
    memory = torch.cat([target.flatten(), source.flatten()])
    target, inside = memory[: target.numel()].view(target.shape), memory[: source.numel()].view(source.shape)
    for warm_calls in (0, CALLS):
        for _ in range(warm_calls):
            write(target, source)
        with pytest.raises(tn.Error, match=r"^\w+: \w+ is written to, but it overlaps \w+ in memory"):
            write(target, inside)
