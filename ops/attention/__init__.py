"""The attention functions of `turnout.ops`. A call passes through these files, in this order:

| File | Job |
|---|---|
| `functions.py`, `sdpa.py` | the public functions, with FlashAttention-3's and torch's signatures; `ops.fa2` has more |
| `options.py`, `tensors.py` | check the arguments, and gather them into two records |
| `operators.py` | the `torch.library` operators, through which autograd and `torch.compile` see a call |
| `call.py`, `splits.py` | make copies, outputs and working memory, and call the kernel |
| `gradients.py` | does the same for the backward pass |
| `shares.py` | chooses the backward pass's grid |

`combine.py` is all of `flash_attn_combine`, and `sharding.py` has the rules for DTensor.
"""
