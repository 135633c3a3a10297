"""Kernels and `turnout.ops` as `torch.library` operators: opcheck, compile, export and autocast."""

from typing import Annotated

import pytest
import torch
from gradient_problems import randn
from torch.utils._python_dispatch import TorchDispatchMode

import turnout as tn
from turnout import ops

DTYPE = tn.Switch("dtype", tn.f16, tn.bf16)
Matrix, Result = Annotated[tn.In, DTYPE, "m", "n"], Annotated[tn.Out, DTYPE, "m", "n"]
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture(autouse=True)
def reference(monkeypatch):
    monkeypatch.setenv("TURNOUT_BACKEND", "reference")


@tn.kernel
def power(x: Matrix, offset: Matrix, y: Result, gain: tn.f32 = 2.0, *, cube: bool):
    for i, j in tn.tiles(*x.tiled(8, 64).shape):
        tile, added = (tn.load(each.tiled(8, 64)[i, j]) for each in (x, offset))
        tn.store(y.tiled(8, 64)[i, j], (tile ** (2 + cube) * gain + added).to(y.dtype))


@tn.kernel
def power_backward(x: Matrix, dy: Matrix, dx: Result, gain: tn.f32, *, cube: bool):
    for i, j in tn.tiles(*x.tiled(8, 64).shape):
        tile, pull = (tn.load(each.tiled(8, 64)[i, j]) for each in (x, dy))
        tn.store(dx.tiled(8, 64)[i, j], (tile ** (1 + cube) * (2 + cube) * gain * pull).to(dx.dtype))


@tn.kernel
def tally(
    x: Annotated[tn.InOut, tn.f32, 8, "n"],
    total: Annotated[tn.InOut, tn.f32, "n"],
    turned: Annotated[tn.Out, tn.Switch("to", tn.f16, tn.f32), "n", 8, tn.Strides(unit=0)],
    first: Annotated[tn.Out, tn.f32, "some"],
):
    for _ in tn.tiles(1):
        tile = tn.load(x.tiled(8, 64)[0, 0])
        tn.store(total.tiled(64)[0], tile.sum(axis=0)[0], add=True)
        tn.store(turned.tiled(64, 8)[0, 0], tile.T.to(turned.dtype))
        tn.store(first.tiled(64)[0], tn.load(x[0].tiled(64)[0]))


POWER, TALLY = ops.custom_op(power, backward=power_backward), ops.custom_op(tally, name="tests::tally")


def small(*shape, dtype=torch.float16):
    return (torch.arange(torch.Size(shape).numel()) % 5 - 2).view(shape).to(dtype)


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
    with pytest.raises(tn.Error, match="offset of power has no backward pass"):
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


def trainable(x, w):
    """Of (batch, time, 32) and (32, 32). It uses every function that has a backward pass."""
    hidden, summed = ops.layer_norm(x, w[0], w[1], residual=x.float(), prenorm=True)
    q = ops.matmul(ops.rms_norm(hidden, w[2]), w).unflatten(2, (2, 16))
    dense = ops.flash_attn_func(q, q, q, window_size=(3, 0), softcap=5.0)
    starts = torch.arange(x.shape[0] + 1, dtype=torch.int32) * x.shape[1]
    packed = ops.flash_attn_varlen_func(*[dense.flatten(0, 1)] * 3, starts, starts, None, None).view(q.shape)
    mixed = ops.scaled_dot_product_attention(*[packed.transpose(1, 2)] * 3, is_causal=True).transpose(1, 2)
    return POWER(ops.softmax(mixed.reshape(-1, 32)), torch.ones_like(x).flatten(0, 1)).view(x.shape) + summed


def serving(x, w):
    """The functions that have none."""
    q, cache, state = x.unflatten(2, (2, 16)), x.new_zeros((2, len(x), 40, 2, 16)), x.new_ones((len(x), 32, 8))
    out, lse, *parts = ops.flash_attn_with_kvcache(
        q, *cache, q, q, cache_seqlens=3, num_splits=2, return_softmax_lse=True
    )
    merged = ops.flash_attn_combine(*(part.transpose(2, 3) for part in parts))
    masked = ops.scaled_dot_product_attention(x, x, x, x[0, :, :1] > 0)
    scanned = ops.mamba_chunk_scan_combined(q, q[..., 0], -w[0, :2].abs(), q, q, 64, return_final_states=True)
    walked = ops.selective_scan_fn(x.mT, x.mT.abs(), -w[:, :8].abs(), w[:, :8], w[:, 8:16], return_last_state=True)
    stepped = ops.selective_state_update(state, x[:, 0], x[:, 1], -w[:, :8].abs(), x[:, 0, :8], x[:, 1, :8])
    return out, lse, cache, *merged, masked, *scanned, *walked, stepped, state


def problem(batch, time):
    return [x / 4 for x in randn((batch, time, 32), (32, 32), dtype=torch.float16)]


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_inductor_accepts_the_results_strides():
    def model(q, w):
        return ops.rms_norm(ops.matmul(ops.flash_attn_func(q.transpose(1, 2), q.transpose(1, 2), q.transpose(1, 2)), w))

    inputs = [x.requires_grad_() for x in randn((2, 2, 5, 16), (16, 16), dtype=torch.float16)]
    got, want = torch.compile(model, fullgraph=True)(*inputs), model(*inputs)
    pull = torch.randn_like(want)
    torch.testing.assert_close(*((y, torch.autograd.grad(y, inputs, pull)) for y in (got, want)), atol=1e-2, rtol=1e-2)


def test_one_graph_serves_every_size_forward_and_backward():
    compiled = torch.compile(trainable, fullgraph=True, dynamic=True, backend="aot_eager")
    for number, sizes in enumerate([(3, 5), (4, 9)]):
        inputs = [x.requires_grad_() for x in problem(*sizes)]
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            got, want = compiled(*inputs), trainable(*inputs)
        torch.testing.assert_close(*((y, torch.autograd.grad(y.square().sum(), inputs)) for y in (got, want)))


def test_the_forward_only_functions_compile_with_their_writes():
    compiled = torch.compile(serving, fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*problem(3, 5)), serving(*problem(3, 5)), rtol=0, atol=0)


def test_export():
    module = type("Model", (torch.nn.Module,), {"forward": lambda self, x, w: trainable(x, w)})()
    exported = torch.export.export(module, tuple(problem(3, 5)), dynamic_shapes=({1: torch.export.Dim.DYNAMIC}, None))
    assert "turnout.flash_attn" in str(exported)
    assert torch.equal(exported.module()(*problem(3, 7)), trainable(*problem(3, 7)))


def test_every_shipped_operator_passes_opcheck():
    calls = {}

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "turnout":
                calls[op] = [x.detach().clone() if isinstance(x, torch.Tensor) else x for x in args]
            return op(*args, **kwargs or {})

    with Watch():
        trainable(*(x.requires_grad_() for x in problem(2, 5))).sum().backward()
        serving(*problem(2, 5))
    assert len(calls) == 13
    for op, arguments in calls.items():
        torch.library.opcheck(
            op, arguments, test_utils=("test_schema", "test_autograd_registration", "test_faketensor")
        )
