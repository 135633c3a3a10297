"""What Turnout sets out to reach on an H100 or an H200, as ratios to a library in the same run.

A share of a copy, or of another variant of ours, is stated by each problem as its yardstick's `target`.
"""

from typing import NamedTuple


class Goal(NamedTuple):
    table: str
    branch: str
    peer: str
    mean: float  # geometric
    least: float = 0.0
    titles: tuple[str, ...] = ("",)  # how those of the problems that count begin
    share_of_copy: float = 0.0  # It is also reached by this mean of a copy's rate.


GOALS = (
    *(Goal(table, "sm90", "cuDNN", 1.15, 1.0) for table in ("attention", "model-attention")),
    *(Goal(table, "sm90", "cuDNN", 1.10, 1.0) for table in ("backward", "model-backward")),
    *(Goal(table, "sm90", "cuDNN", 1.05, titles=("deepseek",)) for table in ("model-wide", "model-wide-backward")),
    *(Goal(table, "sm90", "cuBLAS", 1.02, 0.95) for table in ("gemm", "skinny", "model-gemm", "model-skinny")),
    *(Goal(table, "sm90", "Triton", 1.5, share_of_copy=0.5) for table in ("scan", "model-scan")),
    Goal("custom", "sm90", "Flex", 1.5, 1.4),
    Goal("custom-backward", "sm90", "Flex", 1.5),
    Goal("dropout", "sm90", "FA2", 1.3),
    Goal("attention", "sm80", "FA2", 1.15, titles=("d=64 ", "d=128 ")),
)
