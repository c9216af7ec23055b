"""A sweep as a picture: a row of charts for each workload."""

from math import nan
from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from plait.bench.load import PERCENTILES, Point
from plait.protocol.errors import ConfigError, unknown_name

_BLUE = "#1d4f91"
_LINES = (("o-", _BLUE), ("s--", "#4f93d2"), (".:", "#d9731a"))  # so that each shows where they coincide


def check_plot_path(path: Path) -> None:
    """Before the load, so that its minutes are not lost to a slip."""
    if (ending := path.suffix[1:].lower()) not in (endings := FigureCanvasBase.get_supported_filetypes()):
        raise ConfigError(unknown_name("ending for --plot", ending, endings))
    if path.is_dir() or not path.parent.is_dir():
        raise ConfigError(f"--plot cannot write {path}; name a file in a folder that exists.")


def draw(points: list[Point]) -> Figure:
    workloads = list(dict.fromkeys(point.workload for point in points))
    figure = Figure(figsize=(14, 0.3 + 3.4 * len(workloads)), dpi=120, layout="constrained")
    for workload, panel in zip(workloads, figure.subfigures(len(workloads), squeeze=False).flat, strict=True):
        row = [point for point in points if point.workload == workload]
        panel.suptitle(f"{row[0].model}: {workload}", fontweight="bold", parse_math=False)
        throughput, *charts = panel.subplots(1, 4)
        bars = throughput.bar(range(len(row)), [point.tokens_per_second for point in row], 0.6, color=_BLUE)
        failed = [sum(point.failures.values()) for point in row]
        throughput.bar_label(bars, [f"{count} failed" if count else "" for count in failed], color="firebrick")
        throughput.set_title("output tokens/s")
        latencies = {
            "first token, ms": [point.first_token_ms for point in row],
            "between tokens, ms": [point.inter_token_ms for point in row],
            "end to end, ms": [point.end_to_end_ms for point in row],
        }
        for chart, (title, values) in zip(charts, latencies.items(), strict=True):
            for p, (style, shade) in zip(PERCENTILES, _LINES, strict=True):
                chart.plot([value.get(f"p{p}", nan) for value in values], style, color=shade, label=f"p{p}")
            chart.set_title(title)
        charts[0].legend(frameon=False, reverse=True)
        axis, ticks = _loads(row)
        for chart in (throughput, *charts):
            chart.set_xticks(range(len(row)), ticks)
            chart.set(xlabel=axis, ylim=(0, 1.05 * chart.get_ylim()[1]), axisbelow=True)
            chart.grid(axis="y", color="0.9")
            chart.spines[["top", "right"]].set_visible(False)
    return figure


def _loads(row: list[Point]) -> tuple[str, list[str]]:
    """The x axis's title, and its label for each point."""
    if row[0].rate is None:
        return "concurrency", [str(point.concurrency or "all") for point in row]
    if row[0].concurrency is None:
        return "arrivals/s", [f"{point.rate:g}" for point in row]
    return "arrivals/s, over concurrency", [f"{point.rate:g}\n{point.concurrency}" for point in row]
