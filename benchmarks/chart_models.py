"""Draws docs/models.png from the table of whole models in docs/performance.md."""

import argparse
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"


def table() -> list[dict[str, str]]:
    section = (DOCS / "performance.md").read_text().partition("## Whole models")[2]
    block = next(each for each in section.split("\n\n") if each.startswith("|"))
    titles, _, *rows = ([cell.strip() for cell in line.split("|")] for line in block.splitlines())
    return [dict(zip(titles, row, strict=True)) for row in rows]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    rows, figure = table(), Figure(figsize=(8, 4.8), layout="constrained")
    axes, places = figure.subplots(), range(len(rows))
    rates = {
        key: [1000 / float(row[key]) for row in rows]
        for key in ("A token after 128", "After 4096", "Floor")
    }
    axes.barh(places, rates["Floor"], 0.8, color="0.88", label="Floor: reading the weights alone")
    for shift, key, tokens in (-0.2, "A token after 128", 128), (0.2, "After 4096", 4096):
        bars = axes.barh(
            [at + shift for at in places], rates[key], 0.4, label=f"After {tokens} tokens"
        )
        axes.bar_label(bars, fmt="%.0f", padding=2, fontsize=8)
    axes.set_yticks(places, [row["Model"] for row in rows])
    axes.set(xlabel="Tokens per second", title="One stream on an H100, int4-g128")
    axes.invert_yaxis()
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(DOCS / "models.png", dpi=110)


if __name__ == "__main__":
    main()
