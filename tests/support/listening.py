"""Hears which variants a thread's calls run."""

import contextlib

from turnout.runtime import dispatch


@contextlib.contextmanager
def variants_that_run(runs=True):
    """Gives a list that gets each call's kernel and axes. Without `runs`, calls are checked and then dropped."""
    variants = []

    def hear(planned, tensors, addresses):
        variants.append((planned.kernel, planned.choice))
        if runs:
            planned.run(addresses)

    token = dispatch.listener.set(hear)
    try:
        yield variants
    finally:
        dispatch.listener.reset(token)
