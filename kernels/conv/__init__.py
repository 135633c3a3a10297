"""The short causal convolution of a Mamba layer. Each channel is convolved with its own last few tokens:

    out[t] = silu(bias + weight[0] * x[t - 3] + weight[1] * x[t - 2] + weight[2] * x[t - 1] + weight[3] * x[t])

| File | Holds |
|---|---|
| `update` | the kernel for decoding, which keeps the last tokens in a state. Read it first. |
| `forward`, `backward` | the kernels for whole sequences |
| `filters` | the weights, and the sum above |
| `runs` | how threads read and write runs of neighbouring tokens, in either order of memory |
| `sequences` | which earlier tokens a token sees, in a row of packed sequences |
| `axes`, `schedules` | the axes, and the tiles and their layouts |
"""
