"""Kernels and `turnout.ops` as `torch.library` operators: opcheck, compile, export and autocast."""

import pytest
import torch
from problems.gradients import randn
from problems.operators import POWER, TALLY, power, power_backward, problem, serving, small, tally, trainable

import turnout as tn
from turnout import ops

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture(autouse=True)
def reference(monkeypatch):
    monkeypatch.setenv("TURNOUT_BACKEND", "reference")


def test_the_schema_follows_the_signature_and_the_stores():
    assert str(torch.ops.tests.tally.default._schema) == (
        "tests::tally(Tensor x, Tensor(a1!) total, Tensor(a2!) first, str? to=None) -> Tensor"
    )
    x, total, first = small(8, 16, dtype=torch.float32), torch.ones(16), torch.empty(3)
    turned = TALLY(x, total, first, to="f16")
    assert (turned.dtype, turned.stride()) == (torch.float16, (1, 16))
    assert torch.equal(turned, x.T) and torch.equal(total, 1 + x.sum(0)) and torch.equal(first, x[0, :3])
    torch.library.opcheck(TALLY, (x, total, first, "f32"))
    with pytest.raises(tn.Error, match="does not fix turned; give the keyword to"):
        TALLY(x, total, first)


def test_a_backward_kernel_is_matched_by_name(monkeypatch):
    monkeypatch.delenv("TURNOUT_BACKEND")
    x, offset = small(9, 72).requires_grad_(), small(9, 72)
    POWER(x, offset, cube=True).sum().backward()
    assert torch.equal(x.grad, 6 * x**2)
    with pytest.raises(tn.Error, match="offset of turnout_kernels::power has no backward pass"):
        POWER(x, offset.requires_grad_(), cube=True).sum().backward()


def test_a_user_s_operator_passes_opcheck_and_autocasts():
    torch.library.opcheck(POWER, (small(3, 8).requires_grad_(), small(3, 8), 0.5))
    x = small(3, 8, dtype=torch.float32).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        y = POWER(x, small(3, 8))
        assert ops.matmul(x, x.T).dtype is ops.scaled_dot_product_attention(x, x, x).dtype is torch.bfloat16
    assert y.dtype is torch.bfloat16
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], 4 * x)


def test_a_second_kernel_of_one_name_does_not_replace_the_first():
    again = ops.custom_op(tn.kernel(power._provider.definition.function))
    with pytest.raises(tn.Error, match=r"turnout_kernels::power_\d has no backward pass"):
        again(small(3, 8).requires_grad_(), small(3, 8)).sum().backward()
    POWER(small(3, 8).requires_grad_(), small(3, 8)).sum().backward()


@pytest.mark.parametrize(
    ("kernel", "options", "message"),
    [
        (abs, {}, "kernel must be a tn.Kernel"),
        (power, {"name": "power"}, "must be like 'mylib::myop'"),
        (power, {"name": "tests::tally"}, "there is an operator tests::tally already"),
        (tally, {"backward": power_backward}, "tally writes total"),
        (power, {"backward": power}, "power gives y, but the gradients are named dx, doffset"),
        (power_backward, {"backward": power}, "power takes offset, but a backward pass can take only"),
    ],
)
def test_refusals(kernel, options, message):
    with pytest.raises(tn.Error, match=message):
        ops.custom_op(kernel, **options)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
@pytest.mark.long
def test_inductor_accepts_the_results_strides():
    def model(q, w):
        return ops.rms_norm(ops.matmul(ops.flash_attn_func(q.transpose(1, 2), q.transpose(1, 2), q.transpose(1, 2)), w))

    inputs = [x.requires_grad_() for x in randn((2, 2, 5, 16), (16, 16), dtype=torch.float16)]
    got, want = torch.compile(model, fullgraph=True)(*inputs), model(*inputs)
    pull = torch.randn_like(want)
    torch.testing.assert_close(*((y, torch.autograd.grad(y, inputs, pull)) for y in (got, want)), atol=1e-2, rtol=1e-2)


@pytest.mark.long
def test_one_graph_serves_every_size_forward_and_backward():
    compiled = torch.compile(trainable, fullgraph=True, dynamic=True, backend="aot_eager")
    for number, sizes in enumerate([(3, 5), (4, 9)]):
        inputs = [x.requires_grad_() for x in problem(*sizes)]
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            got, want = compiled(*inputs), trainable(*inputs)
        torch.testing.assert_close(*((y, torch.autograd.grad(y.square().sum(), inputs)) for y in (got, want)))


@pytest.mark.long
def test_the_forward_only_functions_compile_with_their_writes():
    compiled = torch.compile(serving, fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*problem(3, 5)), serving(*problem(3, 5)), rtol=0, atol=0)


def test_compiled_autograd_takes_a_backward_pass():
    a, b = (x.requires_grad_() for x in randn((3, 8), (8, 8), dtype=torch.float16))
    loss = ops.matmul(a, b).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    torch.testing.assert_close(a.grad, b.sum(1).expand(3, 8))


def test_export():
    module = type("Model", (torch.nn.Module,), {"forward": lambda self, x, w: trainable(x, w)})()
    exported = torch.export.export(module, tuple(problem(3, 5)), dynamic_shapes=({1: torch.export.Dim.DYNAMIC}, None))
    assert "turnout.flash_attn" in str(exported)
    assert torch.equal(exported.module()(*problem(3, 7)), trainable(*problem(3, 7)))
