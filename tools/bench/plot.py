"""A picture of a report: a bar for each problem, with its ratio to the fastest peer."""

from pathlib import Path

from matplotlib.figure import Figure

from turnout.tools.bench.report import Report


def draw(report: Report, path: Path) -> None:
    bars = [(f"{row.kernel}: {row.title} / {row.fastest_peer}", row.over_peer) for row in report.rows if row.over_peer]
    figure = Figure(figsize=(9, 1.5 + 0.22 * len(bars)), layout="constrained")
    axes, ratios = figure.subplots(), [ratio for _, ratio in bars]
    drawn = axes.barh([name for name, _ in bars], ratios, color=["C0" if ratio >= 1 else "C1" for ratio in ratios])
    axes.bar_label(drawn, fmt="%.2f", padding=2)
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.set(xlabel="Turnout's speed over the fastest peer's")
    axes.set_title(report.machine["card"], parse_math=False)
    figure.savefig(path)
