"""How the peers are given a matrix. Triton takes a descriptor to use TMA, and a pointer otherwise."""

import torch
from triton.tools.tensor_descriptor import TensorDescriptor


def operand(matrix: torch.Tensor, rows: int, columns: int, tma: bool) -> torch.Tensor | TensorDescriptor:
    return TensorDescriptor.from_tensor(matrix, [rows, columns]) if tma else matrix
