"""The parts of a Mamba layer around its scan, in plain torch, and checks of ours against them on any device."""

from functools import partial

import torch
from problems.gradients import check_against, randn
from problems.rows import assert_rounded
from torch.nn import functional

from turnout import ops

BF16 = torch.bfloat16


def plain_conv(x, weight, bias=None, initial_states=None, seq_idx=None, activation=None, return_final_states=False):
    time, past = x.shape[2], weight.shape[1] - 1
    tokens = functional.pad(x, (past, 0)) if initial_states is None else torch.cat([initial_states, x], 2)
    labels = torch.zeros_like(x[:, 0]) if seq_idx is None else seq_idx
    sequence = functional.pad((labels[:, 1:] != labels[:, :-1]).cumsum(1), (past + 1, 0))[:, None, : past + time]
    out = 0 if bias is None else bias[:, None]
    for k in range(past + 1):
        is_seen = (sequence[..., k : k + time] == sequence[..., past:]) & (labels[:, None] >= 0)
        out = out + weight[:, k, None] * torch.where(is_seen, tokens[..., k : k + time], 0)
    out = torch.where(labels[:, None] < 0, 0, functional.silu(out) if activation else out).to(x.dtype)
    return (out, tokens[..., time:]) if return_final_states else out


def plain_norm(x, weight, bias, z=None, eps=1e-6, group_size=None, norm_before_gate=True):
    gate = 1 if z is None else functional.silu(z)
    groups = (x if norm_before_gate else x * gate).unflatten(-1, (-1, group_size or x.shape[-1]))
    out = functional.rms_norm(groups, groups.shape[-1:], eps=eps).flatten(-2) * weight + (0 if bias is None else bias)
    return (out * gate if norm_before_gate else out).to(x.dtype)


def check_both_passes(ours, plain, inputs, backward=True):
    """Each result is float64's, rounded. Each gradient has at most twice the error of torch's."""
    results, wanted = ours(*inputs), plain(*(each.double() for each in inputs))
    if isinstance(results, torch.Tensor):
        results, wanted = [results], [wanted]
    for got, want in zip(results, wanted, strict=True):
        assert_rounded(got.contiguous(), want, inputs[0].dtype)
    if backward:
        pulls = randn(*(each.shape for each in results), dtype=inputs[0].dtype, device=inputs[0].device, seed=2)
        check_against(ours, plain, inputs, pulls, least=4 if inputs[0].dtype is torch.float32 else 0.5)


def check_conv(shape, width=4, major="channels", dtype=BF16, device="cpu", stateful=False, backward=True, **options):
    batch, channels, time = shape
    stored = (batch, time, channels) if major == "channels" else shape
    shapes = [stored, (channels, width), (channels,), *[(batch, channels, width - 1)] * stateful]
    x, *others = randn(*shapes, dtype=dtype, device=device, mean=0.5)
    options = {"activation": "silu", "return_final_states": stateful} | options

    def ours(x, weight, bias, initial_states=None):
        return ops.causal_conv1d_fn(x, weight, bias, initial_states=initial_states, **options)

    check_both_passes(ours, partial(plain_conv, **options), [x.mT if major == "channels" else x, *others], backward)


def check_conv_update(shape, width=4, length=4, dtype=BF16, device="cpu", ring=False):
    """After 5 tokens and then 6, 7 and so on, as the rows go."""
    batch, channels, time = shape
    shapes = shape, (batch, channels, length), (channels, width), (channels,)
    x, before, weight, bias = randn(*shapes, dtype=dtype, device=device, mean=0.5)
    counts = torch.arange(5, 5 + batch, dtype=torch.int32, device=device)

    def as_kept(tokens, counts):
        return torch.stack([row.roll(int(count) * ring, 1) for row, count in zip(tokens, counts)])

    state = as_kept(before, counts)
    out = ops.causal_conv1d_update(x, state, weight, bias, "silu", cache_seqlens=counts if ring else None)
    exact = (each.double() for each in (x, weight, bias, before[..., 1 - width :]))
    assert_rounded(out.contiguous(), plain_conv(*exact, activation="silu"), dtype)
    assert torch.equal(state, as_kept(torch.cat([before, x], 2)[..., -length:], counts + time))


def check_gated_norm(shape, gate="before", biased=False, dtype=BF16, device="cpu", backward=True, **options):
    x, weight, bias, z = randn(shape, shape[-1:], shape[-1:], shape, dtype=dtype, device=device, mean=0.5)
    given = {"bias": bias} if biased else {}
    given |= {} if gate == "none" else {"z": z}

    def call(function, x, weight, *others):
        tensors = {"bias": None} | dict(zip(given, others))
        return function(x, weight, **tensors, norm_before_gate=gate == "after", **options)

    check_both_passes(partial(call, ops.rmsnorm_fn), partial(call, plain_norm), [x, weight, *given.values()], backward)


def plain_layer(zxbcdt, conv1d_weight, conv1d_bias, dt_bias, A, D, headdim, ngroups=1, seq_idx=None, **options):
    """Its scan takes a token at a time, in float32 or wider. It gives the output and the final states."""
    heads, inner = len(A), len(A) * headdim
    mlp = (zxbcdt.shape[2] - inner - len(conv1d_weight) - heads) // 2
    mlp_gate, mlp_input, z, xBC, dt = zxbcdt.split([mlp, mlp, inner, len(conv1d_weight), heads], 2)
    xBC = plain_conv(xBC.mT, conv1d_weight, conv1d_bias, seq_idx=seq_idx, activation="silu").mT
    x = xBC[..., :inner].unflatten(2, (heads, headdim))
    B, C = xBC[..., inner:].unflatten(2, (2, ngroups, -1)).repeat_interleave(heads // ngroups, 3).unbind(2)
    wide = torch.promote_types(x.dtype, torch.float32)
    step = functional.softplus(dt + dt_bias).clamp(*options.get("dt_limit", (0, None))).to(wide)[..., None, None]

    state, ys = options.get("initial_states", 0), []
    for t in range(x.shape[1]):
        if seq_idx is not None and t:
            state = state * (seq_idx[:, t] == seq_idx[:, t - 1])[:, None, None, None]
        state = state * (step[:, t] * A[:, None, None]).exp() + step[:, t] * x[:, t, ..., None] * B[:, t, :, None]
        ys.append((state * C[:, t, :, None]).sum(3).to(x.dtype) + x[:, t] * D.view(heads, -1))
    y = torch.stack(ys, 1).flatten(2)

    if "rmsnorm_weight" in options:
        y = plain_norm(y, options["rmsnorm_weight"], None, z, 1e-6, inner // ngroups, options["norm_before_gate"])
    else:
        y = y * functional.silu(z)
    y = torch.cat([functional.silu(mlp_gate) * mlp_input, y], 2)
    if "outproj_weight" in options:
        y = functional.linear(y, options["outproj_weight"], options.get("outproj_bias"))
    return y, state
