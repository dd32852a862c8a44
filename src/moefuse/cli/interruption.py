"""Ctrl-C ends the process at once, whatever it is doing.

KeyboardInterrupt cannot promise that. It waits for a native call to return, a finalizer prints and
drops it, and an import may turn it into another error. So a thread hears the signal and exits.
"""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator

_STATUS = 128 + signal.SIGINT
_UNWINDING_SECONDS = 2
_SHOW_CURSOR = b"\x1b[?25h"  # a progress bar hides it

before_exit: list[Callable[[int], None]] = []  # each is given the status
_ending = threading.RLock()
_is_unwinding = _was_raised = _is_raising = False


def watch() -> None:
    """Call once, from the main thread. It outranks any handler that is installed later."""
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:  # as in a shell's background job
        return
    heard, told = os.pipe()
    os.set_blocking(told, False)
    signal.set_wakeup_fd(told, warn_on_full_buffer=False)
    signal.signal(signal.SIGINT, _handle)
    threading.Thread(target=_listen, args=[heard], name="moefuse-ctrl-c", daemon=True).start()


def stop_watching() -> None:
    """For a process that is about to install a handler of its own."""
    signal.set_wakeup_fd(-1)


@contextlib.contextmanager
def unwinding() -> Iterator[None]:
    """For work that clears up after itself: Ctrl-C raises in it, and gives it a moment."""
    global _is_unwinding
    _is_unwinding = True
    try:
        yield
    finally:
        _is_unwinding = False
        if _was_raised:  # whatever became of the exception
            _end()


@contextlib.contextmanager
def raising() -> Iterator[None]:
    """For a main thread that only waits and prints: Ctrl-C raises in it, and ends nothing."""
    global _is_raising
    _is_raising = True
    try:
        yield
    finally:
        _is_raising = False


def _handle(*_: object) -> None:
    global _was_raised
    if _is_raising:
        raise KeyboardInterrupt
    if _is_unwinding and not _was_raised:
        _was_raised = True
        sys.unraisablehook = lambda _: None
        raise KeyboardInterrupt
    _end()


def _listen(heard: int) -> None:
    while os.read(heard, 1)[0] != signal.SIGINT or _is_raising:
        pass
    if _is_unwinding:
        time.sleep(_UNWINDING_SECONDS)
    _end()


def _end() -> None:
    with _ending:
        try:
            os.write(2, _SHOW_CURSOR * os.isatty(2) + b"\nmoefuse: interrupted\n")
            for call in before_exit:
                call(_STATUS)
        finally:
            os._exit(_STATUS)
