"""Matrix multiplication."""

from turnout.kernels.gemm.kernel import gemm

__all__ = ["gemm"]
