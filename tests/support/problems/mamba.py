"""Mamba's recurrence a step at a time in float64, and checks of the three functions against it, on any device."""

import itertools
import math
from functools import partial

import torch
from oracles import relative_error

from turnout import ops

# What rounding explains: of the result alone, and in the chunk scan of the matmuls' operands too.
ROUNDING = {torch.float32: 2e-5, torch.float16: 4e-4, torch.bfloat16: 3e-3}
ON_TENSOR_CORES = {torch.float16: 8e-4, torch.bfloat16: 6e-3}


def steps_of(dt, bias, softplus, dtype=torch.float64):
    step = dt.to(dtype) + (0 if bias is None else bias.to(dtype))
    return torch.nn.functional.softplus(step) if softplus else step


def finished(y, x, D, z):
    y = y if D is None else y + x.to(y.dtype) * D.to(y.dtype)
    return y if z is None else y * torch.nn.functional.silu(z.to(y.dtype))


def exact_chunk_scan(
    x, dt, A, B, C, D=None, z=None, dt_bias=None, initial_states=None, seq_idx=None, cu_seqlens=None,
    dt_softplus=False, dt_limit=(0.0, math.inf), dtype=torch.float64,
):  # fmt: skip
    """The output, the final states, and the state at each sequence's end."""
    (batch, time, heads, p), n = x.shape, B.shape[3]
    step = steps_of(dt, dt_bias, dt_softplus, dtype).clamp(*dt_limit)
    B, C = (mixer.to(dtype).repeat_interleave(heads // mixer.shape[2], 2) for mixer in (B, C))
    zeros = x.new_zeros((batch, heads, p, n), dtype=dtype)
    state = final = zeros if initial_states is None else initial_states[:batch].to(dtype)
    own = initial_states is not None and len(initial_states) != batch
    labels = x.new_zeros((batch, time)) if seq_idx is None else seq_idx
    same = labels == torch.nn.functional.pad(labels, (1, 0))[:, :-1]
    y, covered, ends = torch.zeros_like(x, dtype=dtype), x.new_zeros(time, dtype=torch.bool), []
    for number, (first, end) in enumerate(itertools.pairwise([0, time] if cu_seqlens is None else cu_seqlens.tolist())):
        is_given = own or (cu_seqlens is not None and number == 0)
        if own:
            state = initial_states[number, None].to(dtype)
        elif number and (seq_idx is None or first == time or not same[0, first]):
            state = zeros
        for t in range(first, end):
            state = state if is_given and t == first else torch.where(same[:, t, None, None, None], state, 0)
            gain = (step[:, t, :, None] * x[:, t])[..., None] * B[:, t, :, None]
            state = final = state * (step[:, t] * A.to(dtype)).exp()[..., None, None] + gain
            y[:, t], covered[t] = (state * C[:, t, :, None]).sum(-1), True
        ends.append(state[0])
    out = torch.where(covered[:, None, None], finished(y, x, D if D is None or D.dim() == 2 else D[:, None], z), 0)
    return out, final, torch.stack(ends) if ends else zeros[:0]


def exact_selective_scan(u, delta, A, B, C, D=None, z=None, delta_bias=None, delta_softplus=False, dtype=torch.float64):
    (batch, channels, time), n = u.shape, A.shape[1]
    step = steps_of(delta, None if delta_bias is None else delta_bias[:, None], delta_softplus, dtype)

    def by_channel(mixer):
        mixer = {2: lambda: mixer[None, :, :, None], 3: lambda: mixer[:, None], 4: lambda: mixer}[mixer.dim()]()
        return mixer.to(dtype).repeat_interleave(channels // mixer.shape[1], 1).expand(batch, channels, n, time)

    B, C, state, y = by_channel(B), by_channel(C), u.new_zeros((batch, channels, n)).to(dtype), u.to(dtype).clone()
    for t in range(time):
        state = state * (step[..., t, None] * A.to(dtype)).exp() + (step[..., t] * u[..., t])[..., None] * B[..., t]
        y[..., t] = (state * C[..., t]).sum(-1)
    return finished(y, u, None if D is None else D[:, None], z), state


def exact_update(state, x, dt, A, B, C, D=None, z=None, dt_bias=None, dt_softplus=False):
    step = steps_of(dt, dt_bias, dt_softplus)
    if state.dim() == 4:
        B, C = (mixer.repeat_interleave(x.shape[1] // mixer.shape[1], 1) for mixer in (B, C))
    state = state.double() * (step[..., None] * A).exp() + (step * x)[..., None] * B.unsqueeze(-2)
    return finished((state * C.unsqueeze(-2)).sum(-1), x, D, z), state


class Maker:
    """Random inputs like a real model's: slices of one projection, with steps of 0.01 to 0.5 after the softplus."""

    def __init__(self, dtype=torch.bfloat16, device="cpu", mean=0):
        self.dtype, self.device, self.mean = dtype, device, mean

    def randn(self, *shape, dtype=None):
        return torch.randn(shape, dtype=dtype or self.dtype, device=self.device) + self.mean

    def ints(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def rates(self, *shape):
        return -self.randn(*shape, dtype=torch.float32).abs()

    def chunk_scan(self, batch, time, heads, p, groups, n, gated=False):
        widths = [heads * p, heads * p, groups * n, groups * n, heads + -heads % 8]
        z, x, B, C, dt = self.randn(batch, time, sum(widths)).split(widths, -1)
        tensors = {"x": x.unflatten(2, (heads, p)), "dt": dt[..., :heads], "A": self.rates(heads)}
        tensors |= {"B": B.unflatten(2, (groups, n)), "C": C.unflatten(2, (groups, n)), "D": self.randn(heads)}
        tensors |= {"dt_bias": self.randn(heads) - 3, "dt_softplus": True}
        return tensors | {"z": z.unflatten(2, (heads, p))} if gated else tensors

    def packed(self, lengths):
        labels = [number for number, length in enumerate(lengths) for _ in range(length)]
        return {"seq_idx": self.ints(labels)[None], "cu_seqlens": self.ints([0, *itertools.accumulate(lengths)])}

    def selective_scan(self, batch, channels, time, n):
        u, z = self.randn(batch, 2 * channels, time).chunk(2, 1)
        B, C = self.randn(batch, time, 2 * n).mT.chunk(2, 1)
        D, bias = (self.randn(channels, dtype=torch.float32) for _ in range(2))
        tensors = {"u": u, "delta": self.randn(batch, channels, time), "A": self.rates(channels, n), "B": B, "C": C}
        return tensors | {"D": D, "z": z, "delta_bias": bias - 3, "delta_softplus": True}

    def update(self, batch, heads, p, groups, n, state_dtype=None):
        """As Mamba-2 calls it, with strides of 0."""
        tensors = {"state": self.randn(batch, heads, p, n, dtype=state_dtype), "x": self.randn(batch, heads, p)}
        tensors |= {"dt": self.randn(batch, heads, 1).expand(-1, -1, p), "A": self.rates(heads, 1, 1).expand(-1, p, n)}
        tensors |= {name: self.randn(batch, groups, n) for name in "BC"} | {"z": self.randn(batch, heads, p)}
        return tensors | {name: self.randn(heads, 1).expand(-1, p) for name in ("D", "dt_bias")} | {"dt_softplus": True}


def assert_near(got, want, dtype, tolerance):
    assert (got.shape, got.dtype) == (want.shape, dtype)
    assert relative_error(got, want) < tolerance


def check_chunk_scan(inputs, chunk_size=256):
    packed, dtype = "cu_seqlens" in inputs, inputs["x"].dtype
    got = ops.mamba_chunk_scan_combined(
        **inputs, chunk_size=chunk_size, return_final_states=True, return_varlen_states=packed
    )
    assert len(got) == 2 + packed
    for result, want, kind in zip(got, exact_chunk_scan(**inputs), (dtype, torch.float32, inputs["C"].dtype)):
        assert_near(result, want, kind, ON_TENSOR_CORES[dtype])
    return got


def check_selective_scan(inputs):
    got, dtype = ops.selective_scan_fn(**inputs, return_last_state=True), inputs["u"].dtype
    for result, want, kind in zip(got, exact_selective_scan(**inputs), (dtype, torch.float32), strict=True):
        assert_near(result, want, kind, ROUNDING[kind])


def check_update(inputs):
    want, state = exact_update(**inputs), inputs["state"]
    for result, exact, like in zip((ops.selective_state_update(**inputs), state), want, (inputs["x"], state)):
        assert_near(result, exact, like.dtype, ROUNDING[like.dtype])


def leaves_of(inputs):
    floats = {name: each for name, each in inputs.items() if torch.is_tensor(each) and each.is_floating_point()}
    return {name: each.detach().requires_grad_() for name, each in floats.items()}


def check_gradients(ours, exact, inputs, tolerance, pull=1):
    """Each error may be twice that of the recurrence in torch, in the dtype of the first input.

    Over many tokens that allows much. So it must also be as near as rounding explains.
    """
    leaves = leaves_of(inputs)
    dtype = next(iter(leaves.values())).dtype
    results = ours(**inputs | leaves)
    pulls = [torch.randn_like(result) * pull for result in results]

    def differentiated(results, leaves):
        loss = sum((result.double() * its_pull).sum() for result, its_pull in zip(results, pulls))
        return dict(zip(leaves, torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)))

    doubles = leaves_of({name: leaf.double() for name, leaf in leaves.items()})
    got, want = differentiated(results, leaves), differentiated(exact(**inputs | doubles), doubles)
    torchs = differentiated(exact(**inputs | leaves, dtype=dtype), leaves)
    for name, leaf in leaves.items():
        assert (got[name].shape, got[name].dtype) == (leaf.shape, leaf.dtype)
        if not want[name].any():
            assert not got[name].any(), name
            continue
        error, torch_s = relative_error(got[name], want[name]), relative_error(torchs[name], want[name])
        if leaf.numel() < 8:  # Of so few sums, ours may nearly cancel, or torch's may be nearly exact by luck.
            assert error <= max(4 * torch.finfo(dtype).eps, 2 * torch_s), name
        else:  # Torch's error may be NaN from an overflow. And the card's exponential is a few units of float32 off.
            assert error <= max(4 * torch.finfo(torch.float32).eps, 2 * torch_s) or math.isnan(torch_s), name
            assert error < tolerance[dtype], name
    return got


def check_chunk_scan_gradients(inputs, pull=1, gives_states=True):
    def ours(**inputs):
        asked = {"return_final_states": True, "return_varlen_states": "cu_seqlens" in inputs}
        return ops.mamba_chunk_scan_combined(**inputs, chunk_size=256, **asked)[: 3 if gives_states else 1]

    return check_gradients(ours, exact_chunk_scan, inputs, ON_TENSOR_CORES, pull)


def check_selective_scan_gradients(inputs):
    return check_gradients(
        partial(ops.selective_scan_fn, return_last_state=True), exact_selective_scan, inputs, ROUNDING
    )
