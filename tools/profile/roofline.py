"""The roofline plot: each launch at the best rate that its bound allows."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from turnout.tools.profile.cards import Card
from turnout.tools.profile.launch import LaunchProfile


def draw(launches: Sequence[LaunchProfile], card: Card, path: Path) -> None:
    """A launch that only moves data has no place in it."""
    points: dict[str, set[tuple[float, float]]] = {}
    for launch in launches:
        if launch.operations and launch.bytes:
            point = launch.operations / launch.bytes, launch.operations / launch.bound_us / 1e6
            points.setdefault(f"{launch.kernel}, {launch.source}", set()).add(point)

    peak = card.half_operations * card.multiprocessors * card.megahertz / 1e6  # TFLOP/s
    bandwidth = card.dram_gb_per_s / 1000  # TB/s
    intensities = [1, peak / bandwidth, *(intensity for some in points.values() for intensity, _ in some)]
    roof = np.array([min(intensities) / 4, peak / bandwidth, max(intensities) * 4])

    figure = Figure(figsize=(9, 5.5), layout="constrained")
    axes = figure.subplots()
    axes.loglog(roof, np.minimum(roof * bandwidth, peak), color="black", label="DRAM, then 16-bit tensor cores")
    for name, some in points.items():
        axes.scatter(*zip(*sorted(some)), label=name.replace("$", r"\$"), zorder=3)
    axes.set(xlabel="operations for each byte of DRAM", ylabel="TFLOP/s at most")
    axes.set_title(f"{card.title}: bounds from peak rates, not measurements")
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right", fontsize="small")
    figure.savefig(path)
