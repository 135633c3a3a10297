"""Attention's backward pass with the functions of hooked.py."""

from turnout.kernels.attention.backward import attention_backward
from turnout.tools.bench.hooked import alibi, in_prefix, prefix

backward_with_alibi = attention_backward.bind(score=alibi)
backward_with_prefix = attention_backward.bind(span=prefix)
backward_in_prefix = attention_backward.bind(visible=in_prefix)
