"""What Turnout sets out to reach on an H100 or an H200, as ratios to a library in the same run."""

from typing import NamedTuple


class Goal(NamedTuple):
    table: str
    branch: str
    peer: str
    mean: float  # geometric
    least: float = 0.0
    titles: tuple[str, ...] = ("",)  # how those of the problems that count begin


GOALS = (
    Goal("attention", "sm90", "cuDNN", 1.15, 1.0),
    Goal("backward", "sm90", "cuDNN", 1.10),
    Goal("custom", "sm90", "Flex", 1.4, 1.4),
    Goal("gemm", "sm90", "cuBLAS", 1.02, 0.97),
    Goal("skinny", "sm90", "cuBLAS", 0.9, 0.9),
    Goal("attention", "sm80", "FA2", 1.15, titles=("d=64 ", "d=128 ")),
)
