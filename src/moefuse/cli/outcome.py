"""How a command's end reaches its user: a status, and one line for a failure."""

import os
import signal
import sys
import warnings
from typing import Any, NoReturn

from moefuse.cli import ranks
from moefuse.dependencies import require


def run_command(arguments: list[str]) -> None:
    warnings.formatwarning = _format_warning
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
            sys.stderr = ranks.error_stream()
            raise
        _fail(error)


def _fail(error: Exception) -> NoReturn:
    message = " ".join(str(error).split())
    kind = type(error)
    if kind.__module__ != "moefuse" and not isinstance(error, (ValueError, ImportError, OSError)):
        message = f"{kind.__name__}: {message} (set MOEFUSE_TRACEBACK=1 to see where)"
    ranks.finish(message)
    sys.exit(f"moefuse: error: {message}")


def _format_warning(message: Warning | str, *where: Any, **more: Any) -> str:
    return f"moefuse: warning: {message}\n"
