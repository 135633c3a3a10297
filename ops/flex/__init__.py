"""Attention with a user's own score function and mask, in both passes.

custom.py       `custom_attention`, for functions that are written in Turnout
function.py     `flex_attention`, for functions that are written in torch. It takes three steps:
  symbols.py      the function runs on stand-ins, which record it as a `Formula` (formulas.py)
  spellings.py    says what each of torch's functions is, in a few operations
  hooks.py        turns a formula into hooks, by the table in operations.py
block_masks.py  from torch's `BlockMask` to the kernels' tables
kernels.py      the two kernels, bound to the hooks
operators.py    what both functions call
"""
