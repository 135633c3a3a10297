"""Flash attention. Start with `forward.py`."""

from turnout.kernels.attention.forward import attention

__all__ = ["attention"]
