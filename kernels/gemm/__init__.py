"""Matrix multiplication."""

from turnout.kernels.gemm.matmul import gemm

__all__ = ["gemm"]
