"""`mamba_split_conv1d_scan_combined` against float64."""

from functools import partial

import pytest
import torch
from oracles import relative_error
from problems.gradients import check_against, randn
from problems.mamba_layer import BF16, plain_layer
from problems.operators import mamba_layer, problem

import turnout as tn
from turnout import ops

BATCH, TIME, HEADS, GROUPS = 2, 13, 8, 2
LABELS = torch.tensor([[0] * 5 + [1] * 2 + [2] * 6, [0] * 12 + [4]])
fused = partial(ops.mamba_split_conv1d_scan_combined, chunk_size=64)


def tensors(*optional, p=8, n=8, mlp=0, skips=()):
    inner = HEADS * p
    convolved = inner + 2 * GROUPS * n
    shapes = {"zxbcdt": (BATCH, TIME, 2 * mlp + inner + convolved + HEADS), "conv1d_weight": (convolved, 4)}
    shapes |= {"conv1d_bias": (convolved,), "dt_bias": (HEADS,), "A": (HEADS,), "D": (HEADS, *skips)}
    others = {"initial_states": (BATCH, HEADS, p, n), "rmsnorm_weight": (inner,)}
    others |= {"outproj_weight": (24, mlp + inner), "outproj_bias": (24,)}
    shapes |= {name: others[name] for name in optional}
    made = dict(zip(shapes, randn(*shapes.values(), dtype=BF16)))
    return made | {"A": -made["A"].abs(), "conv1d_weight": made["conv1d_weight"] / 2}


def check_layer(given, **options):
    def call(function, *values):
        return function(**dict(zip(given, values)), ngroups=GROUPS, return_final_states=True, **options)

    results = call(fused, *given.values())
    for got, want in zip(results, call(plain_layer, *(each.double() for each in given.values())), strict=True):
        assert got.shape == want.shape and relative_error(got, want) < 1e-2
    pulls = randn(*(each.shape for each in results), dtype=BF16, seed=1)
    check_against(partial(call, fused), partial(call, plain_layer), list(given.values()), pulls)


@pytest.mark.parametrize("backend", ["reference", pytest.param("90", marks=pytest.mark.long)], indirect=True)
def test_as_a_model_calls_it(backend):
    given = tensors("rmsnorm_weight", "outproj_weight", "outproj_bias")
    check_layer(given, headdim=8, norm_before_gate=False, seq_idx=LABELS)


@pytest.mark.long
def test_the_gate_in_the_scan_at_odd_sizes_beside_an_mlp(reference):
    check_layer(tensors("initial_states", p=3, n=5, mlp=7, skips=(3,)), headdim=3, dt_limit=(0.3, 2.0))


@pytest.mark.long
def test_the_result_may_be_changed_in_place_or_left_unused(reference):
    given = tensors()
    zxbcdt = given["zxbcdt"].requires_grad_()
    out, final = fused(**given, headdim=8, ngroups=GROUPS, return_final_states=True)
    out.mul_(2)
    (gradient,) = torch.autograd.grad(final.sum(), zxbcdt)
    assert not gradient[..., : HEADS * 8].any() and gradient[..., -HEADS:].any()  # z cannot reach the states.


@pytest.mark.long
def test_one_compiled_graph_serves_every_size(reference):
    compiled = torch.compile(mamba_layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for number, sizes in enumerate([(3, 5), (4, 9)]):
        inputs = [x.requires_grad_() for x in problem(*sizes)]
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            got, want = compiled(*inputs), mamba_layer(*inputs)
        torch.testing.assert_close(*((y, torch.autograd.grad(y.square().sum(), inputs)) for y in (got, want)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"headdim": None}, "headdim is needed, since D has one number for each head"),
        ({"headdim": 0}, "headdim must be a positive integer, not 0"),
        ({"headdim": 12}, r"conv1d_weight has 96 channels, but must have 96 for x and 4 \* n for B and C"),
        ({"ngroups": 3}, "the 8 heads must be a positive multiple of ngroups, which is 3"),
        ({"zxbcdt": torch.ones(2, 3, 160, dtype=BF16)}, "zxbcdt has 160 channels, but z, x, B, C and dt take 168"),
        ({"zxbcdt": torch.ones(2, 3, 168)}, "zxbcdt is float32"),
        ({"D": torch.ones(8, 4)}, "the head size of D or initial_states is 4, but must be 8"),
        ({"rmsnorm_weight": torch.ones(8)}, "the length of rmsnorm_weight is 8, but must be 64"),
        ({"outproj_bias": torch.ones(8)}, "outproj_bias needs outproj_weight"),
        ({"activation": "relu"}, "activation must be None"),
        ({"dt_limit": (2, 1)}, "dt_limit must be a pair of numbers"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises(tn.Error, match=f"mamba_split_conv1d_scan_combined: {message}"):
        fused(**tensors() | {"headdim": 8, "ngroups": GROUPS} | changes)
