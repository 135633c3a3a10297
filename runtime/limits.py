"""Limits on a call."""

MAX_EXTENT = 2**31 - 2**20
"""The longest dimension, and the most work items. Indices are 32-bit, and need room for a tile past the edge."""

MAX_STRIDE_BYTES = 2**40
"""What a tensor map can hold."""

END_ROWS = 2**30
"""The length that a tensor map gives a dimension along which boxes stop short."""
