"""Charts of the benchmarks' rows."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from moefuse.dependencies import require

require("matplotlib")

from matplotlib.figure import Figure  # noqa: E402
from matplotlib.ticker import LogLocator, NullFormatter  # noqa: E402
from matplotlib.transforms import ScaledTranslation  # noqa: E402

Rows = list[dict[str, Any]]

_MOST_COLUMNS = 3
_LABELS_INCHES, _LEGEND_LINE_INCHES = 0.5, 0.21  # a legend lies below its panel's labels


def plot_layers(rows: Rows, machine: str, path: Path) -> None:
    """A panel for each shape: time over tokens, with each line's floor dotted in its colour."""
    panels: dict[str, dict[str, Rows]] = defaultdict(lambda: defaultdict(list))
    for row in sorted(rows, key=lambda row: row["tokens"]):
        words = dict.fromkeys([row["weights"], row["dtype"], row["mode"]])
        skew = f", skew {row['skew']:g}" if row["skew"] else ""
        panels[row["shape"]][", ".join(filter(None, words)) + skew].append(row)
    columns = min(len(panels), _MOST_COLUMNS)
    lines = -(-len(panels) // columns)
    height = 4.2 + _LEGEND_LINE_INCHES * (1 + max(map(len, panels.values())))
    figure = Figure(figsize=(1 + 5 * columns, height * lines), layout="constrained")
    figure.suptitle(f"One MoE layer on {machine}")
    for place, (shape, curves) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(lines, columns, place, xscale="log", yscale="log")
        for label, curve in curves.items():
            tokens = [row["tokens"] for row in curve]
            times = [row["microseconds"]["p50"] for row in curve]
            (line,) = axes.plot(tokens, times, marker="o", label=label)
            if curve[0]["weights"]:  # routing's floor is too far below to share an axis
                floors = [row["floor_microseconds"] for row in curve]
                axes.plot(tokens, floors, linestyle=":", marker=".", color=line.get_color())
        axes.plot([], [], linestyle=":", color="gray", label="floor")
        axes.set(title=shape, xlabel="tokens", ylabel="µs", xticks=tokens)
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter(NullFormatter())
        axes.grid(alpha=0.3)
        below = axes.transAxes + ScaledTranslation(0, -_LABELS_INCHES, figure.dpi_scale_trans)
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, 0), bbox_transform=below)
    figure.savefig(path, dpi=130)


def plot_latency(rows: Rows, title: str, path: Path) -> None:
    """A bar for each pair of lengths, split at the first token, with the floor marked."""
    figure = Figure(figsize=(8, 1.8 + 0.6 * len(rows)), layout="constrained")
    axes = figure.add_subplot(xlabel="seconds (median)")
    figure.suptitle(title)
    labels = [f"{row['input_len']} in, {row['output_len']} out" for row in rows]
    axes.barh(labels, [row["seconds"]["p50"] for row in rows], 0.6, label="whole answer")
    axes.barh(labels, [row["first_token_seconds"]["p50"] for row in rows], 0.6, label="first token")
    axes.scatter(
        [row["floor_seconds"] for row in rows], labels, s=400, c="k", marker="|", label="floor"
    )
    axes.invert_yaxis()
    figure.legend(loc="outside lower center", ncols=3, markerscale=0.6)
    figure.savefig(path, dpi=130)
