"""`custom_op`: the axes that a backward kernel gets, and kernels that change under `torch.compile`."""

from typing import Annotated

import pytest
import torch
from problems.operators import POWER, small
from torch._dynamo.utils import counters

import turnout as tn
from turnout import ops
from turnout.ops.library import custom

pytestmark = [
    pytest.mark.usefixtures("reference"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]
Vector, Result = Annotated[tn.In, tn.f32, "n"], Annotated[tn.Out, tn.f32, "n"]
BY_LENGTH = tn.Switch("gain", 2, 3, 4, pick=lambda x: {2: x.shape[0] <= 4, 3: True})


def scale(source, target, gain):
    for _ in tn.tiles(1):
        tn.store(target.tiled(16)[0], (tn.load(source.tiled(16)[0]) * gain).to(target.dtype))


@tn.kernel
def defaulted(x: Vector, y: Result, *, gain: Annotated[int, tn.Switch("gain", 2, 3, 4)] = 3):
    scale(x, y, gain)


@tn.kernel
def picked(x: Vector, y: Result, *, gain: Annotated[int, BY_LENGTH]):
    scale(x, y, gain)


@tn.kernel
def with_no_default(dy: Vector, dx: Result, *, gain: Annotated[int, tn.Switch("gain", 2, 3, 4)]):
    scale(dy, dx, gain)


@tn.kernel
def with_another_default(dy: Vector, dx: Result, *, gain: Annotated[int, tn.Switch("gain", 2, 3, 4)] = 4):
    scale(dy, dx, gain)


@tn.kernel
def with_another_pick(dy: Vector, dx: Result, *, gain: Annotated[int, tn.Switch("gain", 2, 3, 4, pick=lambda: 4)]):
    scale(dy, dx, gain)


@tn.kernel
def with_that_pick(x: Vector, dy: Vector, dx: Result, *, gain: Annotated[int, BY_LENGTH]):
    scale(dy, dx, gain)


@tn.kernel
def with_a_scalar(dy: Vector, dx: Result, gain: tn.i32 = 7):
    scale(dy, dx, gain.to(tn.f32))


def slopes(op, length, **axes):
    """Of a linear operator: what it makes of 1, and its gradient."""
    x = torch.ones(length, requires_grad=True)
    y = op(x, **axes)
    return y[0].item(), torch.autograd.grad(y.sum(), x)[0][0].item()


@pytest.mark.parametrize(
    "backward", [with_no_default, with_another_default, with_another_pick, with_that_pick, with_a_scalar]
)
@pytest.mark.parametrize(("forward", "short", "long"), [(defaulted, 3, 3), (picked, 2, 3)])
def test_a_backward_kernel_gets_the_forward_call_s_axes(forward, short, long, backward):
    op = ops.custom_op(forward, backward=backward)
    assert [slopes(op, 4), slopes(op, 8), slopes(op, 4, gain=4)] == [(short, short), (long, long), (4, 4)]


def test_a_pick_that_differs_between_a_card_s_two_branches_is_not_guessed(monkeypatch):
    by_feature = tn.Switch("gain", 2, 3, 4, pick=lambda arch: 3 if arch.has("fp8") else 2)

    @tn.kernel
    def by_card(x: Vector, y: Result, *, gain: Annotated[int, by_feature]):
        scale(x, y, gain)

    op = ops.custom_op(by_card, backward=with_no_default)
    assert slopes(op, 4) == (3, 3)
    monkeypatch.setenv("TURNOUT_ARCH", "89")
    assert slopes(op, 4, gain=3) == (3, 3)
    with pytest.raises(tn.UnsupportedError, match=r"differently on sm89 and on sm86.*pass gain by keyword"):
        slopes(op, 4)


@pytest.mark.parametrize(("backward", "graphs"), [(with_another_default, 2), (with_that_pick, 1)])
def test_a_compiled_backward_pass_follows_a_pick(backward, graphs):
    op = ops.custom_op(picked, backward=backward)
    torch.compiler.reset()
    counters.clear()
    compiled = torch.compile(lambda x: op(x), fullgraph=True, dynamic=True, backend="aot_eager")
    assert [slopes(compiled, 4), slopes(compiled, 8)] == [(2, 2), (3, 3)]
    assert counters["stats"]["unique_graphs"] == graphs


def test_a_dtype_that_only_the_gradient_has_comes_from_the_forward_call():
    dtype = tn.Switch("dtype", tn.f16, tn.bf16)

    @tn.kernel
    def widen(x: Annotated[tn.In, dtype, "n"], y: Result):
        scale(x, y, 2)

    @tn.kernel
    def widen_backward(dy: Vector, dx: Annotated[tn.Out, dtype, "n"]):
        scale(dy, dx, 2)

    x = torch.ones(8, dtype=torch.bfloat16, requires_grad=True)
    (ops.custom_op(widen, backward=widen_backward)(x) * 2.0**20).sum().backward()
    assert (x.grad == 2.0**21).all()


@pytest.mark.filterwarnings("ignore:Converting a tensor with requires_grad")
def test_a_tensor_that_stands_for_a_number_cannot_be_learned():
    gain, x, q = torch.tensor(0.5, requires_grad=True), small(3, 8), small(1, 3, 1, 16)
    for call in (lambda by: POWER(x, x, by), lambda by: ops.flash_attn_func(q, q, q, softmax_scale=by)):
        with pytest.raises(tn.Error, match="is read as a number, so it can have no gradient"):
            call(gain)
        with pytest.raises(tn.Error, match="no forward-mode derivative"):
            torch.func.jvp(call, (gain.detach(),), (gain.detach(),))
        assert torch.equal(call(gain.detach()), call(0.5))


def test_a_kernel_that_starts_to_write_an_argument_is_refused():
    writes = False

    @tn.kernel
    def sometimes(x: Annotated[tn.InOut, tn.f32, "n"], y: Result):
        scale(x, x if writes else y, 2)

    op = ops.custom_op(sometimes)
    writes = True
    with pytest.raises(tn.Error, match="sometimes now writes x, which it only read when its operator was made"):
        op(torch.ones(4))


def test_a_changed_closure_is_followed_unless_the_backward_pass_could_not():
    factor, limit = 1, 4
    axis = tn.Switch("gain", 2, 3, 4, pick=lambda x: {2: x.shape[0] <= limit, 3: True})

    @tn.kernel
    def tunable(x: Vector, y: Result, *, gain: Annotated[int, axis]):
        scale(x, y, gain * factor)

    op = ops.custom_op(tunable, backward=with_no_default)
    assert [op(torch.ones(8))[0] for _ in range(3)] == [3] * 3
    factor = 5
    assert op(torch.ones(8))[0] == 15
    limit = 8
    with pytest.raises(tn.Error, match="tunable now picks gain otherwise than when its operator was made"):
        op(torch.ones(8))


@tn.kernel
def backwards(x: Vector, y: Annotated[tn.Out, tn.f32, "m"]):
    """It reads elements that it has written, if the two overlap."""
    for _ in tn.tiles(1):
        for i in range(4):
            tn.store(y[i], tn.load(x[3 - i]))


def test_a_clone_that_inductor_drops_gives_no_wrong_result():
    op, x = ops.custom_op(backwards), torch.arange(4.0)
    try:
        torch.compile(lambda x: op(x.clone(), x), fullgraph=True)(x)
    except tn.Error as error:
        assert "y is written to, but it overlaps x" in str(error) and "torch.compile may drop a clone" in str(error)
    else:
        assert x.tolist() == [3, 2, 1, 0]


def release(dtype=tn.f16, gain=2, backward_reads_x=False):
    """What a script gives in a new process, with this version of its kernels: the result, and the gradient."""

    @tn.kernel
    def edited(x: Vector, y: Annotated[tn.Out, dtype, "n"]):
        scale(x, y, gain)

    def reads_dy(dy: Annotated[tn.In, dtype, "n"], dx: Result):
        scale(dy, dx, gain)

    def reads_x(x: Vector, dx: Result):
        scale(x, dx, gain)

    backward = reads_x if backward_reads_x else reads_dy
    backward.__name__ = "edited_backward"
    for name in ("turnout_kernels::edited", "turnout_kernels::edited_backward"):
        if name in custom._libraries:
            custom._libraries.pop(name)._destroy()
    op = ops.custom_op(edited, backward=tn.kernel(backward))
    torch.compiler.reset()
    counters.clear()
    x = torch.full((8,), 5.0, requires_grad=True)
    y = torch.compile(lambda x: op(x), fullgraph=True)(x)
    y.backward(torch.ones_like(y))
    return y.dtype, y[0].item(), x.grad[0].item(), counters["aot_autograd"]["autograd_cache_hit"]


def test_an_edited_kernel_is_not_served_from_the_disk_cache():
    release()
    assert release() == (torch.float16, 10, 2, 1)
    assert release(gain=3)[:3] == (torch.float16, 15, 3)
    assert release(dtype=tn.bf16)[:3] == (torch.bfloat16, 10, 2)
    assert release(backward_reads_x=True)[:3] == (torch.float16, 10, 10)
