"""The `moefuse` command: argument parsing and printing only.

Commands import torch when they run, so that `--help` answers at once.
"""

import os
import sys
import warnings
from typing import Any, NoReturn

from moefuse.cli import ranks
from moefuse.dependencies import require

_INTERRUPTED = 130
_PIPE_CLOSED = 141


def main() -> None:
    warnings.formatwarning = _format_warning
    try:
        require("typer")
        from moefuse.cli.app import run

        run(sys.argv[1:])
    except SystemExit as exit:
        ranks.finish(exit.code)
        raise
    except KeyboardInterrupt:
        print("\nmoefuse: interrupted", file=sys.stderr, flush=True)
        os._exit(_INTERRUPTED)  # a normal exit would wait for downloads to finish
    except BrokenPipeError:
        os._exit(_PIPE_CLOSED)  # a normal exit would flush stdout, and fail again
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
