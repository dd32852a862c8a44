"""The `moefuse` command: argument parsing and printing only.

Commands import torch when they run, so that `--help` answers at once.
"""

import sys

from moefuse.cli import interruption


def main() -> None:
    interruption.watch()  # before any slow import
    from moefuse.cli.outcome import run_command

    run_command(sys.argv[1:])
