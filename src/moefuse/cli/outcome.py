"""How a command's end reaches its user: a status, and one line for a failure."""

import logging
import os
import signal
import sys
import traceback
import warnings
from typing import Any, NoReturn

from moefuse.cli import ranks
from moefuse.dependencies import require
from moefuse.terminal import printable


def run_command(arguments: list[str]) -> None:
    warnings.formatwarning = _format_warning
    logging.setLogRecordFactory(_PrintableRecord)
    try:
        require("typer")
        from moefuse.cli.app import run

        run(arguments)
    except SystemExit as exit:
        ranks.finish(exit.code)
        raise
    except BrokenPipeError:
        os._exit(128 + signal.SIGPIPE)  # a normal exit would flush stdout, and fail again
    except Exception as error:
        if os.environ.get("MOEFUSE_TRACEBACK"):
            sys.stderr, sys.excepthook = ranks.error_stream(), _print_traceback
            raise
        _fail(error)


def _fail(error: Exception) -> NoReturn:
    message = printable(" ".join(str(error).split()))
    kind = type(error)
    if kind.__module__ != "moefuse" and not isinstance(error, (ValueError, ImportError, OSError)):
        message = f"{kind.__name__}: {message} (set MOEFUSE_TRACEBACK=1 to see where)"
    ranks.finish(message)
    sys.exit(f"moefuse: error: {message}")


def _format_warning(message: Warning | str, *where: Any, **more: Any) -> str:
    return f"moefuse: warning: {_printable_lines(str(message))}\n"


def _print_traceback(kind: type, error: BaseException, trace: Any) -> None:
    sys.stderr.write(_printable_lines("".join(traceback.format_exception(error))))


class _PrintableRecord(logging.LogRecord):
    """Libraries log what they find in a checkpoint's files."""

    def getMessage(self) -> str:
        return _printable_lines(super().getMessage())


def _printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))
