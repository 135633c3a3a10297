"""Flash attention. Start with `forward.py`, which says what the other files hold, and then `backward.py`."""

from turnout.kernels.attention.forward import attention

__all__ = ["attention"]
