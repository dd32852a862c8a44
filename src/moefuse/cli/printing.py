"""What the commands say besides their results."""

import sys


def report(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
