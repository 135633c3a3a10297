"""Mamba's scans, and its step for decoding. For each channel, all three compute this recurrence over the tokens:

    step  = dt + dt_bias, then softplus if asked
    state = exp(step * A) * state + step * B * x          a vector of n numbers
    out   = (C . state + D * x) * silu(z)

| File | Holds |
|---|---|
| `state_update` | the kernel for one token: the recurrence as it is written. Read it first. |
| `selective_scan` | Mamba-1's kernel, a parallel scan over time |
| `chunk_scan` | Mamba-2's kernel |
| `chunk_schedules` | how it runs on each card |
| `ssd` | its main loop, on tensor cores |
| `segments` | how it walks packed sequences |
| `spans` | how it cuts a few long rows in time, to fill the card |
| `f16_scaling` | how it keeps its operands within the range of f16 |
| `selective_backward` | the backward pass of `selective_scan` |
| `chunk_backward/` | that of `chunk_scan` |
| `check_inputs` | inputs of those two for `turnout check` |
| `steps` | what they all share |
"""
