"""A kernel that is called on torch's tensors directly never leaves autograd, or a tracer, with a wrong idea of them."""

import contextlib

import pytest
import torch
from bundles.samples import affine
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor

import turnout as tn

pytestmark = [pytest.mark.usefixtures("reference"), pytest.mark.filterwarnings("ignore::DeprecationWarning")]
CALLS = 3  # The first is checked in full, and the others are remembered.


def ones(**options):
    return torch.ones(4, 8, **options)


def applied(x):
    affine(x, y := torch.empty_like(x))
    return y


@pytest.mark.parametrize("call", [affine, lambda x, y: affine(y=y, x=x), lambda x, y: affine(x.numpy(), y[:])])
def test_a_write_bumps_the_version_and_a_read_does_not(call):
    x, y, weight = ones(), ones(), ones(requires_grad=True)
    for _ in range(CALLS):
        reads_x, reads_y = (weight * x).sum(), (weight * y).sum()
        call(x, y)
        assert torch.equal(torch.autograd.grad(reads_x, weight)[0], x)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            reads_y.backward()


def test_inference_tensors_have_no_version_to_bump():
    with torch.inference_mode():
        assert all((applied(ones()) == 3).all() for _ in range(CALLS))


@pytest.mark.parametrize("part", [lambda y: y[0], lambda y: y.unbind()[0], lambda y: y[0].view(4, 8)])
def test_no_gradient_flows_through_values_that_were_overwritten(part):
    leaf = torch.ones(2, 4, 8, requires_grad=True)
    for _ in range(CALLS):
        computed = leaf * 5
        earlier, written = computed.sum(), part(computed)
        affine(ones(), written)
        assert (written == 3).all()
        assert (torch.autograd.grad(earlier, leaf, retain_graph=True)[0] == 5).all()
        for tensor in (written, computed):
            with pytest.raises(tn.Error, match="affine overwrote a tensor that this backward pass goes through"):
                tensor.sum().backward(retain_graph=True)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad])
def test_a_parameter_can_be_set_and_stays_a_leaf(mode):
    weight = torch.nn.Parameter(ones())
    for _ in range(CALLS):
        with mode():
            affine(ones(), weight)
        assert (torch.autograd.grad(weight.square().sum(), weight)[0] == 6).all()
    computed = weight * 5  # A call like the remembered ones, but that the tensor has a history.
    affine(ones(), computed)
    with pytest.raises(tn.Error, match="affine overwrote"):
        computed.sum().backward()


class Affine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return applied(x)

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient

    jvp = backward


def test_a_tangent_is_refused_on_any_argument():
    for _ in range(CALLS):
        applied(ones())
    with forward_ad.dual_level():
        dual, scale = (forward_ad.make_dual(each, torch.ones_like(each)) for each in (ones(), torch.tensor(2.0)))
        assert (applied(ones()) == 3).all()
        for arguments in [(dual, ones()), (ones(), dual), (ones(), ones(), scale)]:
            with pytest.raises(tn.Error, match="affine has no forward-mode derivative"):
                affine(*arguments)
        assert (forward_ad.unpack_dual(Affine.apply(dual)).tangent == 2).all()


@pytest.mark.parametrize(
    ("transformed", "message"),
    [
        (lambda x: torch.func.jvp(applied, (x,), (x,)), "no forward-mode derivative"),
        (torch.func.jacfwd(applied), "no forward-mode derivative"),
        (torch.func.jacrev(applied), "x has no memory of its own: it is under a transform"),
        (torch.func.functionalize(applied), "x has no memory of its own: it is under a transform"),
        (lambda x: applied(TwoTensor(x, x)), "x has no memory of its own: it is a TwoTensor"),
        (lambda x: applied(torch._efficientzerotensor(x.shape)), "x has no memory of its own"),
        (lambda x: applied(torch._neg_view(x)), "lazily negated"),
        (lambda x: torch.jit.trace(applied, x), "affine is called while torch traces"),
        (lambda x: make_fx(applied)(x), "affine is called while torch traces"),
    ],
)
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_what_would_not_see_the_kernel_is_refused(transformed, message):
    for _ in range(CALLS):
        applied(ones())
    with pytest.raises(tn.Error, match=message):
        transformed(ones())


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_traced_autograd_function_calls_its_kernel_again():
    traced = torch.jit.trace(lambda x: Affine.apply(x), ones(), check_trace=False)
    assert (traced(2 * ones()) == 5).all()
