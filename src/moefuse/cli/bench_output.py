"""What the bench commands share: lists in flags, and where their results go."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

from typer import Option

from moefuse.dependencies import require

Json = Annotated[bool, Option("--json", help="Print JSON to stdout, and the table to stderr.")]
Plot = Annotated[Path | None, Option(metavar="FILE", help="Draw a chart: .png, .svg or .pdf.")]

_Item = TypeVar("_Item")


def parse_list(flag: str, text: str, parse: Callable[[str], _Item], wanted: str) -> list[_Item]:
    try:
        return [parse(item.strip()) for item in text.split(",")]
    except ValueError:
        raise ValueError(f"{flag} must be {wanted}, separated by commas, not {text!r}") from None


def parse_counts(flag: str, text: str) -> list[int]:
    def count(item: str) -> int:
        if int(item) < 1:
            raise ValueError(item)
        return int(item)

    return parse_list(flag, text, count, "positive integers")


class Output:
    """Checks at once that a chart can be drawn, so that no run is lost to a typing slip."""

    def __init__(self, as_json: bool, plot: Path | None) -> None:
        if plot is not None:
            require("matplotlib")
            if plot.suffix.lower() not in (".png", ".svg", ".pdf") or not plot.parent.is_dir():
                raise ValueError(
                    f"--plot must be a .png, .svg or .pdf file in an existing folder, not {plot}"
                )
        self._as_json = as_json
        self.rows: list[dict[str, Any]] = []

    def show(self, line: str) -> None:
        print(line, file=sys.stderr if self._as_json else sys.stdout, flush=True)

    def show_machine(self, machine: Any) -> None:
        self.show(
            f"{machine.name}: reads {machine.bytes_per_second / 1e9:,.1f} GB/s, "
            f"multiplies {machine.operations_per_second / 1e12:,.2f} TOP/s"
        )

    def finish(self, machine: Any, **context: Any) -> None:
        if self._as_json:
            print(json.dumps({"machine": vars(machine), **context, "rows": self.rows}))
