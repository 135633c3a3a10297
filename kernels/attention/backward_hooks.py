"""The user's functions in the backward pass, which `attention_backward.bind` takes as `attention.bind` does."""

from collections.abc import Sequence

import turnout as tn
from turnout.kernels.attention.hooks import Hooks

Learned = Sequence[tuple[tn.View, tn.View]]
"""Tensors that the score function reads, each with the f32 tensor to which its gradient is added."""


class BackwardHooks(Hooks):
    learned: tn.Hook = None
    """`learned()` gives such pairs, from its own keyword-only parameters. The caller zeroes the gradients."""

    def learned_tensors(self) -> Learned:
        """Checks the pairs, so call it outside the launches."""
        if self.learned is None:
            return ()
        tn.require(self.score is not None, "learned needs a score function, since only what that reads has a gradient")
        pairs: Learned = list(self.learned())
        for tensor, gradient in pairs:
            for size, its_size in zip(tensor.shape, gradient.shape):
                tn.require(size == its_size, "each gradient that learned names must have the shape of its tensor")
        return pairs
