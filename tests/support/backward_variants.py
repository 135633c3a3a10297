"""The variant of attention's backward pass in which every axis is off."""

import turnout as tn
from turnout._kernel import definition_of
from turnout.kernels.attention.backward import attention_backward

AXES = definition_of(attention_backward).signature.axes
PLAIN_BACKWARD = {name: axis.off for name, axis in AXES.items()} | {"dtype": tn.bf16, "head_dim": 128}
