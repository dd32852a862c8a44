"""Says on stderr what is going on, during work that may take seconds.

A thread does the showing, so that an import or a compiler needs to know nothing of it. A terminal
gets one line, which goes away. A pipe gets a new line about every second, but only from a command.
"""

import contextlib
import dataclasses
import functools
import itertools
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, TypeVar

from moefuse.dependencies import require
from moefuse.terminal import printable

_TICK_SECONDS = 0.25
_LINE_SECONDS = 1.0  # a native call may hold the interpreter for most of another second

_Item = TypeVar("_Item")


@dataclasses.dataclass(eq=False)
class Stage:
    label: str
    extent: str = ""  # how far it has come
    start: float = dataclasses.field(default_factory=time.monotonic)

    def __str__(self) -> str:
        extent = f": {self.extent}" * bool(self.extent)
        return printable(f"{self.label}{extent} ... {time.monotonic() - self.start:.0f} s")


_stages: list[Stage] = []  # the last is shown
_last_line: float | None = None  # its time, if pipes get any


def show_in_pipes() -> None:
    global _last_line
    _last_line = time.monotonic()


@contextlib.contextmanager
def stage(label: str) -> Iterator[Stage]:
    """Also a decorator. Nothing may be written to stdout meanwhile."""
    with contextlib.ExitStack() as stack:
        _stages.append(own := Stage(label))
        stack.callback(_stages.remove, own)
        if _stages[0] is own:
            stack.enter_context(_showing())
        yield own


def each_of(label: str, items: Iterator[_Item]) -> Iterator[_Item]:
    """A stage while each is made, so that it can be printed."""
    while True:
        with stage(label):
            made = list(itertools.islice(items, 1))
        if not made:
            return
        yield made[0]


@contextlib.contextmanager
def _showing() -> Iterator[None]:
    require("rich")
    from rich.console import Console  # not before, so that `--help` is quick
    from rich.live import Live

    console, ended = Console(stderr=True, markup=False, highlight=False), threading.Event()
    is_watched = console.is_interactive or console.is_jupyter
    if not is_watched and _last_line is None:
        yield
        return
    live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False)
    show = functools.partial(_redraw, live) if is_watched else _log
    thread = threading.Thread(target=show, args=[ended], name="moefuse-progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def _redraw(live: Any, ended: threading.Event) -> None:
    if ended.wait(_TICK_SECONDS):
        return
    with live:
        while not ended.is_set():
            live.update(str(_stages[-1]), refresh=True)
            ended.wait(_TICK_SECONDS)


def _log(ended: threading.Event) -> None:
    global _last_line
    with contextlib.suppress(OSError):  # nobody is reading
        while _last_line is not None:
            if ended.wait(max(0, _last_line + _LINE_SECONDS - time.monotonic())):
                return
            sys.stderr.write(f"{_stages[-1]}\n")
            _last_line = time.monotonic()
