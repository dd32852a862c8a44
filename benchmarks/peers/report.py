"""Print rows from `compare` as Markdown tables, and draw them as one chart."""

import argparse
import statistics
from collections import defaultdict
from pathlib import Path

from benchmarks.peers import rows
from benchmarks.peers.chart import draw
from benchmarks.peers.rows import ALL_OURS, OURS, OURS_IN_8_BITS, ROUTING, Row

_MANY_TOKENS = 1024


def _markdown(heading: list[str], lines: list[list[str]], alignments: str) -> str:
    rule = ["---:" if side == "r" else "---" for side in alignments.ljust(len(heading), "r")]
    return "\n".join(f"| {' | '.join(line)} |" for line in (heading, rule, *lines))


def _times_table(cells: list[Row]) -> str:
    names = rows.contenders(cells)
    lines = []
    for row in cells:
        times, ratio = rows.correct_times(row), rows.speedup(row)
        shown = dict.fromkeys(row["us"], "wrong")
        for name, time in times.items():
            shown[name] = f"**{time:.1f}**" if time == min(times.values()) else f"{time:.1f}"
        start = [row["shape"], str(row["tokens"]), f"{row['floor']:.1f}"]
        end = f"{ratio:.2f}x" if ratio else "-"
        lines.append([*start, *(shown.get(name, "-") for name in names), end])
    return _markdown(["Shape", "Tokens", "Floor", *map(rows.label, names), "Speedup"], lines, "l")


def _mean(ratios: list[float]) -> str:
    return f"{statistics.geometric_mean(ratios):.2f}x" if ratios else "-"


def _summary_table(cells: list[Row], ours: str) -> str:
    lines = []
    for peer in None, *(name for name in rows.contenders(cells) if name not in ALL_OURS):
        counted = [(ratio, row) for row in cells if (ratio := rows.speedup(row, peer, ours))]
        if not counted:
            continue
        least, worst = min(counted, key=lambda pair: pair[0])
        place = f"{worst['shape']}, {worst['tokens']} token{'s' * (worst['tokens'] > 1)}"
        lines.append(
            [
                rows.label(peer) if peer else "the fastest peer in each cell",
                _mean([ratio for ratio, _ in counted]),
                f"{least:.2f}x ({place})",
                f"{len(counted)} of {len(cells)}",
                _mean([ratio for ratio, row in counted if row["tokens"] >= _MANY_TOKENS]),
            ]
        )
    if not lines:
        return f"No cell has correct results from both {ours} and a peer."
    heading = [f"{rows.label(ours)} against", "Geometric mean", "Worst cell", "Cells"]
    return _markdown([*heading, f"From {_MANY_TOKENS} tokens"], lines, "lrl")


def tables(results: list[Row]) -> str:
    """A section for each card, kind of weights and skew."""
    shapes = list(dict.fromkeys(row["shape"] for row in results))
    sections: dict[str, list[Row]] = defaultdict(list)
    for row in results:
        skew = f", skew {row['skew']:g}" if row["skew"] else ""
        sections[f"{row['card']}: {row['weights']}{skew}"].append(row)
    parts = ["Times are in microseconds. Speedup is the fastest peer's time over ours."]
    for title, cells in sections.items():
        cells.sort(key=lambda row: (shapes.index(row["shape"]), row["tokens"]))
        summed = [OURS, *{OURS_IN_8_BITS}.intersection(rows.contenders(cells))]
        parts += [f"### {title}", *(_summary_table(cells, ours) for ours in summed)]
        parts.append(_times_table(cells))
    return "\n\n".join(parts)


def _charted(results: list[Row]) -> list[Row]:
    """One card at one skew: the first card with our times, and its most even routing."""
    results = [row for row in results if row["weights"] != ROUTING] or results
    card = next((row for row in results if OURS in row["us"]), results[0])["card"]
    skew = min(row["skew"] for row in results if row["card"] == card)
    return [row for row in results if (row["card"], row["skew"]) == (card, skew)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="ROWS.jsonl")
    parser.add_argument("--card", default="", help="keep the cards whose name contains this")
    parser.add_argument("--skew", type=float, help="keep the rows with this skew")
    parser.add_argument("--plot", type=Path, help="default: the first file's name with .png")
    arguments = parser.parse_args()
    try:
        results = [
            row
            for row in rows.read(arguments.files)
            if arguments.card.lower() in row["card"].lower()
            and arguments.skew in (None, row["skew"])
        ]
        if not results:
            parser.error("no rows to report; check the files, --card and --skew")
        print(tables(results))
        draw(_charted(results), arguments.plot or arguments.files[0].with_suffix(".png"))
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
