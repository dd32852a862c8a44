"""The `moefuse` command: argument parsing and printing only.

Commands import torch when they run, so that `--help` answers at once.
"""

import sys

from moefuse.cli import interruption


def main() -> None:
    interruption.watch()  # before any slow import
    import multiprocessing

    from moefuse import progress
    from moefuse.cli.outcome import run_command

    # We fork nothing. But under any other method, the default on macOS and from Python 3.14, the
    # lock of a library's progress bar is reported as leaked after an abrupt exit.
    multiprocessing.set_start_method("fork", force=True)
    progress.show_in_pipes()
    run_command(sys.argv[1:])
