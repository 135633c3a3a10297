"""Softmax and the norms, which work on one row at a time."""
