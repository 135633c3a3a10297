"""Torch's contracts, on every operator in the namespace `turnout` and on two of a user's.

The operators are read from torch's dispatcher. A new one fails here until a model in `operator_problems` calls it.
"""

import functools
import importlib
import pkgutil

import pytest
import torch
from problems.operators import (
    POWER,
    TALLY,
    hooked_attention,
    mamba_layer,
    padded_attention,
    problem,
    scans,
    serving,
    small,
    trainable,
)
from torch import func
from torch._library.custom_ops import OPDEFS
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import turnout as tn
from turnout import ops

for module in pkgutil.walk_packages(ops.__path__, "turnout.ops."):  # Some are imported only when they are first needed.
    importlib.import_module(module.name)
SHIPPED = sorted(name for name in torch._C._dispatch_get_all_op_names() if name.startswith("turnout::"))
SHIPPED.remove("turnout::no_backward")  # It only raises, as the tests of missing gradients see.
DIFFERENTIABLE = {f"turnout::{name}" for name in ("attention_over_spans", "flash_attn", "matmul", "norm", "softmax")}
DIFFERENTIABLE |= {f"turnout::{name}" for name in ("causal_conv1d", "gated_norm", "mamba_layer")}
DIFFERENTIABLE |= {f"turnout::{name}" for name in ("mamba_chunk_scan_combined", "selective_scan_fn")}
DIFFERENTIABLE |= {"turnout::attention_with_hooks", POWER._qualname}
pytestmark = [
    pytest.mark.usefixtures("reference"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
    pytest.mark.parametrize("name", [*SHIPPED, POWER._qualname, TALLY._qualname]),
]


def copies(values):
    return [each.detach().clone() if isinstance(each, torch.Tensor) else each for each in values]


@functools.cache
def calls():
    """For each operator, the arguments of the first call that the models make."""
    seen = {}

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace != "aten" and op.name() not in seen:
                seen[op.name()] = copies(args)
            return op(*args, **kwargs or {})

    with Watch():
        trainable(*(x.requires_grad_() for x in problem(1, 3))).sum().backward()
        padded_attention(problem(1, 3)[0].requires_grad_()).sum().backward()
        mamba_layer(*(x.requires_grad_() for x in problem(1, 3))).sum().backward()
        scans(*(x.requires_grad_() for x in problem(1, 3))).backward()
        hooked_attention(*(x.requires_grad_() for x in problem(1, 3))).sum().backward()
        serving(*problem(1, 3))
        TALLY(small(8, 16, dtype=torch.float32), torch.ones(16), torch.zeros(4), "f32")
    return seen


class Sample:
    """An operator as a function of one of its float inputs: by default, of the first that it only reads."""

    def __init__(self, name):
        assert name in calls(), f"no model in operator_problems.py calls {name}"
        self.op, self.arguments = OPDEFS[name]._opoverload, copies(calls()[name])
        self.mutated = [n for n, each in enumerate(self.op._schema.arguments) if each.is_write]
        self.floats = [n for n, x in enumerate(self.arguments) if isinstance(x, torch.Tensor) and x.is_floating_point()]
        self.first = next(n for n in self.floats if n not in self.mutated)
        self.x = self.arguments[self.first]

    def __call__(self, x, at=None):
        """Its results, and what it wrote."""
        arguments = list(self.arguments)
        for n in self.mutated:
            arguments[n] = arguments[n].clone()
        arguments[self.first if at is None else at] = x
        return [*tree_leaves(self.op(*arguments)), *(arguments[n] for n in self.mutated)]

    def few(self, x):
        """Two of its results' values, so that a Jacobian is quick."""
        return self(x)[0].flatten()[-2:].float()

    def loss(self, x):
        return self.few(x).square().sum()


@pytest.mark.long(but="^(?!.*over_spans)")
def test_opcheck(name):
    sample = Sample(name)
    sample.x.requires_grad_(name in DIFFERENTIABLE)
    torch.library.opcheck(sample.op, sample.arguments)


def test_reverse_mode_agrees_with_autograd_or_is_refused(name):
    sample = Sample(name)
    x, pull = sample.x, torch.tensor([1.0, -2.0])
    leaf = x.clone().requires_grad_()
    ways = [
        (lambda: func.grad(sample.loss)(x), lambda: torch.autograd.grad(sample.loss(leaf), leaf)[0]),
        (lambda: func.vjp(sample.few, x)[1](pull), lambda: torch.autograd.grad(sample.few(leaf), leaf, pull)),
        (lambda: func.jacrev(sample.few)(x), lambda: torch.autograd.functional.jacobian(sample.few, x)),
    ]
    for transformed, plain in ways:
        if name in DIFFERENTIABLE:
            want = plain()
            assert any(each.any() for each in tree_leaves(want))
            torch.testing.assert_close(transformed(), want, rtol=0, atol=0)
            continue
        for way in (transformed, plain):
            with pytest.raises(tn.Error, match=r"has no backward pass|torch\.func cannot differentiate it"):
                way()


def test_a_second_derivative_is_right_or_refused(name):
    sample = Sample(name)
    x = sample.x.requires_grad_()

    def with_autograd(loss):
        return torch.autograd.grad(torch.autograd.grad(loss(x), x, create_graph=True)[0].sum(), x)[0]

    def with_transforms(loss):
        return func.grad(lambda x: func.grad(loss)(x).sum())(x.detach())

    for second in (with_autograd, with_transforms):
        if name == "turnout::matmul":
            want = second(lambda a: (a.float() @ sample.arguments[1].float()).flatten()[-2:].square().sum())
            torch.testing.assert_close(second(sample.loss), want, rtol=1e-2, atol=1e-2)
        else:
            with pytest.raises(tn.Error, match=r"has no backward pass|torch\.func cannot differentiate it"):
                second(sample.loss)


def test_forward_mode_is_refused_for_every_input(name):
    sample = Sample(name)
    refused = functools.partial(pytest.raises, tn.Error, match="has no forward-mode derivative")
    for n in sample.floats:
        x = sample.arguments[n]
        with refused():
            func.jvp(functools.partial(sample, at=n), (x,), (torch.ones_like(x),))
        with forward_ad.dual_level(), torch.no_grad(), refused():
            sample(forward_ad.make_dual(x, torch.ones_like(x)), at=n)
    with refused():
        func.jacfwd(sample.few)(sample.x)
    with refused() if not sample.mutated else pytest.raises(tn.Error):
        func.hessian(sample.loss)(sample.x)


def test_forward_mode_passes_a_call_that_has_no_tangent(name):
    sample, one = Sample(name), torch.tensor(1.0)
    if sample.mutated:
        with forward_ad.dual_level():
            got = sample.few(sample.x)
    else:
        got = func.jvp(lambda gain: gain * sample.few(sample.x), (one,), (one,))[1]
    assert torch.equal(got, sample.few(sample.x))


def test_vmap_is_a_loop(name):
    sample = Sample(name)
    mapped = [sample.first, *sample.mutated]

    def call(*tensors):
        given = dict(zip(mapped, tensors))
        return sample.op(*(given.get(n, each) for n, each in enumerate(sample.arguments)))

    items = [[sample.arguments[n] * gain for n in mapped] for gain in (1, 0.5)]
    batches = [torch.stack(tensors) for tensors in zip(*items)]
    got = [*tree_leaves(func.vmap(call)(*batches)), *batches]
    for number, item in enumerate(items):
        want = [*tree_leaves(call(*item)), *item]
        torch.testing.assert_close([each[number] for each in got], want, rtol=0, atol=0)
    if sample.mutated:
        with pytest.raises(tn.Error, match=r"torch\.vmap must map over"):
            func.vmap(sample)(batches[0])


def test_functionalize(name):
    sample = Sample(name)
    if sample.mutated:  # As for any operator outside torch that writes an argument. torch.compile has its own way.
        with pytest.raises(RuntimeError, match="We only support functionalizing operators whose outputs do not"):
            func.functionalize(sample)(sample.x)
    else:
        torch.testing.assert_close(func.functionalize(sample)(sample.x), sample(sample.x), rtol=0, atol=0)


def test_a_lazily_negated_input(name):
    sample = Sample(name)
    torch.testing.assert_close(sample(torch._neg_view(-sample.x)), sample(sample.x), rtol=0, atol=0)
