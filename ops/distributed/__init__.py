"""Attention over a sequence that is shared out among the ranks of a `torch.distributed` group.

| File | Job |
|---|---|
| `functions.py` | the public functions, and their checks |
| `agreement.py` | lets the ranks compare their arguments, so that all of them raise or none does |
| `zigzag.py` | which tokens a rank holds, and which of them see another rank's |
| `ring.py` | moves tensors from each rank to the next |
| `passes.py` | the forward and the backward pass, a step at a time |
"""
