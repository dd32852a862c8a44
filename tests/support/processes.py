"""Starts programs as a terminal would."""

import os
import re
import signal
import subprocess
import sys

import pytest

MOEFUSE = sys.executable, "-m", "moefuse"
slow = pytest.mark.skipif(
    not os.environ.get("MOEFUSE_TEST_SLOW"), reason="slow; set MOEFUSE_TEST_SLOW=1"
)


def said(report):
    """The lines of a command's stderr, but for those of progress."""
    return [line for line in report.splitlines() if not re.search(r" \.\.\. \d+ s$", line)]


def start_process(*command, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A shell's background jobs ignore Ctrl-C, and children inherit that, but not a handler.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return subprocess.Popen(list(map(str, command)), **pipes | options)
    finally:
        signal.signal(signal.SIGINT, before)
