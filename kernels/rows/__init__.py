"""Softmax and the norms, which work on one row at a time.

| File | Holds |
|---|---|
| `softmax`, `norms` | the forward kernels |
| `backward` | their backward kernels |
| `gated`, `gated_backward` | the gated norm of a Mamba-2 layer |
| `pieces` | how a block reads its rows: once if they fit in its registers, and otherwise a piece at a time |
| `axes` | the axes, and how a row of each length is laid over threads |
| `backward_schedules` | the same for the backward kernels |
"""
