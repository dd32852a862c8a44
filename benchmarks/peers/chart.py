"""Time over tokens: a column of panels for each shape, and a row for each kind of weights."""

import math
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

from benchmarks.peers import rows
from benchmarks.peers.rows import ALL_OURS, OURS, ROUTING, Row

_OUR_STYLE = {"color": "#d55e00", "marker": "o", "markersize": 5, "linewidth": 2.4, "zorder": 3}
# Told apart by marker too, for print and for colour-blind readers.
_PEER_STYLES = [
    {"color": color, "marker": marker, "markersize": 4, "linewidth": 1.2}
    for color, marker in (("#0072b2", "s"), ("#009e73", "^"), ("#cc79a7", "v"), ("#777777", "D"))
]


def _panel(axes: Axes, cells: list[Row], names: list[str]) -> None:
    cells = sorted(cells, key=lambda row: row["tokens"])
    tokens = [row["tokens"] for row in cells]
    for place, name in enumerate(names):
        style = _OUR_STYLE if name == OURS else _PEER_STYLES[place % len(_PEER_STYLES)]
        times = [rows.correct_times(row).get(name, math.nan) for row in cells]  # NaN leaves a gap
        axes.plot(tokens, times, label=rows.label(name), **style)
    if cells[0]["weights"] != ROUTING:  # routing's floor is too far below to share an axis
        axes.plot(tokens, [row["floor"] for row in cells], "k:", label="floor")
    axes.set(xscale="log", yscale="log", xticks=tokens, xlabel="tokens")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_formatter("{x:g}")
        axis.set_minor_locator(NullLocator())
    axes.grid(alpha=0.25)


def draw(results: list[Row], path: Path) -> None:
    """`results` come from one card at one skew."""
    shapes = list(dict.fromkeys(row["shape"] for row in results))
    kinds = sorted({row["weights"] for row in results}, key=lambda kind: (kind != "int4", kind))
    size = max(6, 0.6 + 3.2 * len(shapes)), 0.5 + 3.6 * len(kinds)
    figure = Figure(figsize=size, layout="constrained")
    first = results[0]
    subject = "Routing" if first["weights"] == ROUTING else "One MoE layer"
    skew = f", skew {first['skew']:g}" if first["skew"] else ""
    figure.suptitle(f"{subject} on {first['card']}{skew} (lower is faster)")
    grid = figure.subplots(len(kinds), len(shapes), squeeze=False)
    for kind, panels in zip(kinds, grid, strict=True):
        of_kind = [row for row in results if row["weights"] == kind]
        names = [name for name in rows.contenders(of_kind) if name == OURS or name not in ALL_OURS]
        for shape, axes in zip(shapes, panels, strict=True):
            if cells := [row for row in of_kind if row["shape"] == shape]:
                _panel(axes, cells, names)
                axes.set_title(f"{shape}, {kind}", fontsize="medium")
            else:
                axes.set_visible(False)
        leftmost = next(axes for axes in panels if axes.get_visible())
        leftmost.set_ylabel("µs")
        leftmost.legend(fontsize="small", loc="upper left")
    figure.savefig(path, dpi=130)
